"""Traces, explanations and kept runs of a live server, and the same server through `connect`."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import workbench as wb
from tests.models.python_backend.models import Call
from workbench._base.errors import NotFoundError
from workbench._notebook.panels import timeline

ONE = np.float32([[1, 2]])


def nap(x):
    time.sleep(0.002)
    return {"y": x}


@pytest.fixture
def model(server):
    model = server.add("nap", nap, example={"x": ONE})
    model.configure(max_batch_size=8, preferred_batch_size=[8], max_queue_delay_microseconds=5000)
    return model


def test_a_trace_has_each_request_in_order_and_the_settings_of_its_time(model):
    assert len(model.trace()) == 0
    model.infer(ONE)
    model.configure(max_queue_delay_microseconds=0, instance_count=2)
    model.infer(np.repeat(ONE, 8, axis=0), protocol="grpc")
    trace = model.trace()
    requests, batches = trace.requests, trace.batches
    assert batches["reason"].tolist() == ["delay", "full"]
    assert requests["rows"].tolist() == batches["rows"].tolist() == [1, 8]
    path = [requests["received_ms"], requests["queued_ms"], batches["started_ms"]]
    assert (np.diff([*path, batches["ended_ms"], requests["replied_ms"]], axis=0) > 0).all()
    assert trace._batches.assigned[0] - trace._requests.queued[0] == 5_000_000
    assert [(p.settings.delay_ns, p.instances) for p in trace._periods] == [(5_000_000, 1), (0, 2)]
    assert trace._shapes == ((("x", (2,)),),)
    assert "delay ran out" in repr(trace)


def test_a_lone_client_is_explained(model):
    for _ in range(5):
        model.infer(ONE)
    first = model.explain()[0]
    assert (first.kind, "the 5 ms delay" in first.text) == ("lone_client", True)


def test_unequal_shapes_are_explained_by_name(model):
    model.apply(model.config_text.replace("[ 2 ]", "[ -1 ]"))
    model.configure(max_queue_delay_microseconds=300_000)
    with ThreadPoolExecutor(6) as clients:
        list(clients.map(lambda width: model.infer(np.zeros((1, width), "f4")), range(1, 7)))
    assert "input 'x' came in 6 shapes" in model.explain()[0].text


def test_a_run_carries_its_own_requests_and_no_earlier_ones(model, tmp_path):
    model.infer(np.repeat(ONE, 3, axis=0))
    run = model.start_load(arrivals=np.linspace(0, 0.05, 20), binary=False).result()
    assert run.recording.requests["rows"].tolist() == [1] * 20
    assert run.recording._encoding == "json"
    assert len(model.trace()) == 21
    run.save(tmp_path / "run")
    assert repr(wb.read(tmp_path / "run").explain()) == repr(run.explain())


def test_a_live_timeline_sends_the_latest_requests_and_a_pause_the_rest(model, monkeypatch):
    def requests_sent():
        length = int.from_bytes(panel._picture[:8], "little")
        return json.loads(panel._picture[8 : 8 + length])["columns"][0][3]

    monkeypatch.setattr(timeline, "_LIVE_REQUESTS", 2)
    monkeypatch.setattr(timeline, "_IDLE_NS", 10**12)
    monkeypatch.setattr(timeline, "_REPLYING_NS", 0)
    panel = model.timeline()
    for _ in range(5):
        model.infer(ONE)
    assert panel._picture == b""  # nobody is looking yet
    panel._repr_mimebundle_()
    assert requests_sent() == 2
    shown = panel._state["serial"]
    model.infer(ONE)
    panel._refresh()
    panel._on_pause(shown)
    assert requests_sent() == 5
    panel.close()


def test_benchmarks_are_kept_by_name_without_their_warm_up(server, model):
    quick = {"seconds": 0.1, "warmup": 0.1}
    first = model.benchmark(2, **quick).result()
    assert 0 < len(first[0].recording) < len(model.trace())
    second = model.benchmark(2, name="again", **quick)
    assert [run.name for run in wb.compare({"a": first, "b": second})] == ["a", "b"]
    assert [run.name for run in server["nap"].runs] == ["delay 5 ms, max batch 8", "again"]


def ensemble_of(server, name, member):
    """It calls `member` twice for each request."""
    steps = [
        f"""{{ model_name: "{member}" model_version: -1
        input_map {{ key: "x" value: "{source}" }} output_map {{ key: "y" value: "{target}" }} }}"""
        for source, target in (("x", "between"), ("between", "y"))
    ]
    (server.repository / name / "1").mkdir(parents=True)
    (server.repository / name / "config.pbtxt").write_text(
        f"""platform: "ensemble" max_batch_size: 8
        input {{ name: "x" data_type: TYPE_FP32 dims: 2 }}
        output {{ name: "y" data_type: TYPE_FP32 dims: 2 }}
        ensemble_scheduling {{ step [{", ".join(steps)}] }}"""
    )
    return server.load(name)


def test_other_traffic_to_a_nested_member_marks_an_ensembles_run(server, model):
    ensemble_of(server, "inner", "nap")
    outer = ensemble_of(server, "outer", "inner")
    quick = {"seconds": 0.1, "warmup": 0}
    assert "shared" not in outer.start_load(1, **quick).result().marks
    load = outer.start_load(1, **quick)
    while not load.done:
        model.infer(ONE)
    assert "shared" in load.result().marks
    assert "member 'nap' had other traffic" in repr(load.result())


@pytest.mark.parametrize(("inputs", "marked"), [(None, True), (ONE, False)])
def test_a_run_tells_of_cache_hits_and_is_marked_if_its_inputs_were_made_up(model, inputs, marked):
    model.apply(model.config_text + "\nresponse_cache { enable: true }\n")
    run = model.start_load(1, inputs=inputs, seconds=0.1).result()
    assert ("cached" in run.marks) == marked
    assert "% of its requests from its cache" in repr(run)


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_connect_offers_what_a_local_model_does(server, model, protocol):
    with wb.connect(f"{protocol}://{getattr(server, f'{protocol}_url')}") as connection:
        assert list(connection) == ["nap"]
        remote = connection["nap"]
        assert remote.metadata() == model.metadata()
        assert remote.config["max_batch_size"] == 8
        for inputs in (ONE, [[1, 2]], {"x": [[1, 2]]}):
            assert remote.infer(inputs)["y"].tolist() == [[1, 2]]
        assert remote.statistics()["model_stats"][0]["inference_count"] == 3
        assert "x FP32 [-1,2]" in repr(remote).replace(", ", ",")
        (run,) = remote.benchmark(2, seconds=0.1, warmup=0).result()
        assert (run.settings.protocol, run.errors, run.recording) == (protocol, 0, None)
        with pytest.raises(NotFoundError):
            connection["other"]
        load = remote.start_load(1)
    assert load.result().errors == 0


def test_a_server_that_has_gone_is_reported_and_not_a_crash_in_the_display(server, model):
    connection = wb.connect(server.http_url)
    remote = connection["nap"]
    server.stop()
    with pytest.raises(wb.WorkbenchError, match=r"127\.0\.0\.1"):
        remote.infer(ONE)
    assert "could not be listed" in repr(connection)
    assert "127.0.0.1" in remote._repr_html_()
    connection.close()


@pytest.mark.parametrize("change", ["", "\nparameters { key: 'a' value { string_value: 'b' } }"])
def test_a_batch_is_judged_by_the_settings_under_which_it_formed(server, change):
    gate = threading.Event()
    gate.set()
    model = server.add("gated", lambda x: gate.wait(30) and {"y": x}, example=ONE)
    model.configure(max_batch_size=2, max_queue_delay_microseconds=200_000)
    gate.clear()
    calls = [Call(server, "gated", {"x": ONE}) for _ in range(5)]
    model.apply(model.config_text.replace("max_batch_size: 2", "max_batch_size: 32") + change)
    gate.set()
    model.infer(np.repeat(ONE, 32, axis=0))
    assert all(call.next().error is None for call in calls)
    trace = model.trace()
    limits = np.array([period.settings.max_batch_size for period in trace._periods])
    full = trace.batches["reason"] == "full"
    assert full.sum() >= 2
    assert (trace.batches["rows"] == limits[trace._formed_in])[full].all()
