"""The simulator against a real server. Nothing here depends on how fast the machine is."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from queue import SimpleQueue

import numpy as np
import onnx
import psutil
import pytest

import workbench as wb
from tests.lab.simulation.models import asking_for, dense_network, ensemble, sleeper, streamer
from workbench._lab.load.settling import LoadTiming
from workbench._lab.recording import REASONS
from workbench._lab.simulation.engine import BatchSpeed, Device, Engine, Overheads
from workbench._lab.simulation.measured_model import PrivateServer
from workbench._lab.traffic import Traffic
from workbench._server.runtime import loader
from workbench._server.scheduling import Batcher

PORTS = {"http_port": 0, "grpc_port": 0, "metrics_port": 0}


def files(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def first_queued(recording):
    requests = recording._requests
    return [requests.queued[requests.batch == n].min() for n in np.unique(requests.batch)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    dense_network(root / "dense", [16, 8, 4])
    with wb.serve(root, **PORTS) as server:
        yield server["dense"]


@pytest.mark.parametrize(
    "settings",
    [
        {"max_queue_delay_microseconds": 0, "instance_count": 1},
        {"max_queue_delay_microseconds": 900, "preferred_batch_size": [3, 6], "instance_count": 2},
    ],
)
def test_replaying_a_live_trace_gives_the_same_batches(server, settings):
    def slow(x):
        time.sleep(0.002)
        return x

    live = server.add("slow", slow, example=np.zeros((1, 2), np.float32))
    live.configure(max_batch_size=8, **settings)
    inputs = [{"x": np.zeros((rows, 2), np.float32)} for rows in (1, 1, 2, 1, 3)]
    live.start_load(rate=900, seconds=0.4, warmup=0, inputs=inputs).result()
    server.unload("slow")  # so that every batch has been released
    recording = live.trace()
    requests, batches = recording._requests, recording._batches
    period = recording._periods[-1]

    # Requests arrive when they were queued, and each instance is held as long as it really was.
    arrivals = requests.queued.argsort()
    starts = np.lexsort((first_queued(recording), batches.assigned))
    held = iter((batches.released - batches.assigned)[starts].tolist())
    pace = BatchSpeed(lambda rows: next(held), slowdowns=[1] * 3, crowding=[0] * 3)
    engine = Engine(Batcher(period.settings), period.instances, Device(pace), Overheads())
    kinds = [(rows, (), 0, 0) for rows in requests.rows[arrivals].tolist()]
    engine.schedule(requests.queued[arrivals].tolist(), kinds)
    engine.run(len(recording))

    replayed = [
        (b.started_ns, b.instance, b.reason, [request.queued_ns for request in b.requests])
        for b in (execution.batch for execution in engine.executions)
    ]
    happened = [
        (
            batches.assigned[index],
            batches.instance[index],
            REASONS[batches.reason[index]],
            requests.queued[requests.batch == index].tolist(),
        )
        for index in starts
    ]
    assert len({reason for _, _, reason, _ in happened}) > 1
    assert sorted(replayed) == sorted(happened)


def test_predicting_and_measuring_leave_the_model_alone(model):
    before = files(model._server.repository), model.config, model.statistics()
    with wb.connect(model._server.http_url) as connection:
        list(connection)  # the server starts one of its own threads only when it is needed
    threads = set(threading.enumerate())
    curve = model.cost_curve()
    assert curve.measured
    assert {1, 32} <= curve.ms.keys()

    prediction = model.simulate(4, max_queue_delay_microseconds=50_000, preferred_batch_size=[4])
    assert prediction.batch_sizes.keys() == {4}
    comparison = prediction.measure(0.2).result()
    assert comparison.measured.settings.batching["preferred_batch_size"] == [4]
    expected = prediction.throughput / comparison.measured.throughput - 1
    assert comparison.error["throughput"] == pytest.approx(expected)
    assert len(comparison.measured.recording)

    stopped = prediction.measure(60)
    stopped.stop()
    with pytest.raises(wb.WorkbenchError, match="stopped"):
        stopped.result()
    assert (files(model._server.repository), model.config, model.statistics()) == before
    left = {thread.name for thread in set(threading.enumerate()) - threads}
    assert left <= {"workbench-measurement"}  # which may not quite have ended


def test_measurements_are_kept_while_only_the_batching_changes(model):
    first = model._simulator().result()
    model.configure(max_batch_size=16, instance_count=2)
    second = model._server["dense"]._simulator().result()
    assert second.overheads is first.overheads
    assert model.simulate(2).settings == {
        "max_queue_delay_microseconds": 0,
        "preferred_batch_size": [16],
        "max_batch_size": 16,
        "instance_count": 2,
    }
    typed = model.simulate(1, cost={1: 50})
    assert typed.latency_ms["p50"] > 50
    assert "typed-in cost and this server's overheads" in repr(typed)


def test_measurements_are_not_kept_for_other_weights_inputs_or_functions(server):
    def identity(name, **options):
        return server[name]._measured_model(options.get("inputs"), None).identity

    dense_network(server.repository / "dense", [4, 4])
    server.load("dense")
    seen = [identity("dense"), identity("dense", inputs="zero")]
    assert seen[0] == identity("dense")
    weights = server.repository / "dense/1/model.onnx"
    earlier, graph = weights.stat(), onnx.load(weights)
    graph.graph.initializer[0].raw_data = bytes(64)
    onnx.save(graph, weights)
    os.utime(weights, ns=(earlier.st_atime_ns, earlier.st_mtime_ns))
    server.load("dense")
    seen.append(identity("dense"))
    for function in (np.negative, np.square):
        server.add("function", lambda x, call=function: call(x), example=np.ones((1, 2), "f"))
        seen.append(identity("function"))
    assert len(set(seen)) == len(seen)


CALLER = """
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        calls = [
            pb_utils.InferenceRequest(
                model_name="dense", requested_output_names=["y"], inputs=each.inputs()
            )
            for each in requests
        ]
        return [pb_utils.InferenceResponse(call.exec().output_tensors()) for call in calls]
"""


def test_a_change_to_a_model_that_is_called_outdates_only_its_caller(server, brief):
    dense_network(server.repository / "dense", [16, 16])
    dense_network(server.repository / "bystander", [4, 4])
    sleeper(server.repository / "caller", 0, 0)
    (server.repository / "caller/1/model.py").write_text(CALLER)
    dense, bystander, caller = map(server.load, ("dense", "bystander", "caller"))
    prediction, _ = caller.simulate(1), bystander.simulate(1)
    bystander.configure(max_queue_delay_microseconds=1)
    assert caller._is_calibrated()
    dense.configure(max_queue_delay_microseconds=20_000)
    assert bystander._is_calibrated()
    assert not caller._is_calibrated()
    assert "simulate again" in repr(prediction.measure(0.1).result())
    assert caller.simulate(1).latency_ms["p50"] > 15


def test_a_change_to_a_model_that_a_stream_calls_outdates_its_times(server, brief):
    dense_network(server.repository / "dense", [1, 1])
    streamer(server.repository / "caller", 0, 0, continuous=False, places=1)
    source = server.repository / "caller/1/model.py"
    arguments = "model_name='dense', requested_output_names=['y'], inputs=requests[0].inputs()"
    call = f"pb_utils.InferenceRequest({arguments}).exec(); "
    source.write_text(source.read_text().replace("time.sleep", call + "time.sleep"))
    dense, caller = map(server.load, ("dense", "caller"))
    inputs = asking_for([3])
    caller.simulate(1, inputs=inputs)
    dense.configure(max_queue_delay_microseconds=20_000)
    assert caller.simulate(1, inputs=inputs).latency_ms["p50"] > 45


def test_measuring_a_prediction_says_if_the_files_have_changed_since(server, brief):
    dense_network(server.repository / "dense", [4, 4])
    prediction = server.load("dense").simulate(1)
    assert "simulate again" not in repr(prediction.measure(0.1).result())
    shutil.rmtree(server.repository / "dense")
    dense_network(server.repository / "dense", [4, 8, 4])
    assert "simulate again" in repr(prediction.measure(0.1).result())


def test_measurements_that_overlap_say_so(server, brief):
    dense_network(server.repository / "dense", [4, 4])
    model = server.load("dense")
    prediction = model.simulate(1)
    with model._measured_model(None, None).open_private_server():
        assert "Another measurement ran" in repr(model.cost_curve())
        assert "shared" in prediction.measure(0.1).result().measured.marks
    assert "shared" not in prediction.measure(0.1).result().measured.marks


def test_a_cost_curve_is_that_of_the_instances_and_batch_sizes_being_served(model):
    def kept():
        return model._measurement_cache.is_ready_for(model._measured_model(None, None))

    curves = {}
    for count in (1, 2):
        model.configure(instance_count=count)
        curves[model._measured_model(None, None).threads] = model._simulator().result().curve
    assert len(set(curves.values())) == len(curves)
    assert kept()
    model.configure(max_batch_size=128)
    assert not kept()
    model.configure(max_batch_size=16)


def served_delay(model):
    return (
        model._measured_model(None, None)
        .base_config.changed({})
        .settings["max_queue_delay_microseconds"]
    )


def test_a_prediction_begun_as_a_config_goes_live_is_about_that_config(server, monkeypatch):
    dense_network(server.repository / "dense", [4, 4])
    model, seen = server.load("dense"), []
    watcher = threading.Thread(target=lambda: seen.append(served_delay(model)))
    swap = loader._go_live

    def swap_and_linger(*arguments):
        summary = swap(*arguments)
        watcher.start()
        watcher.join(0.2)
        return summary

    monkeypatch.setattr(loader, "_go_live", swap_and_linger)
    model.configure(max_queue_delay_microseconds=700)
    watcher.join()
    assert seen == [700]


def test_a_config_that_failed_to_load_is_not_the_one_predicted(server):
    dense_network(server.repository / "dense", [4, 4])
    model = server.load("dense")
    model.configure(max_queue_delay_microseconds=700)
    broken = model.config_text.replace("700", "900") + "max_batch: 1"
    (server.repository / "dense/config.pbtxt").write_text(broken)
    with pytest.raises(wb.WorkbenchError, match="max_batch"):
        server.load("dense")
    assert served_delay(model) == 700


def test_the_tuner_measures_its_finalists_and_applies_the_winner(model, monkeypatch):
    monkeypatch.setattr("workbench._lab.tuning.tuner._MEASURE_SECONDS", (0.1, 0.1))
    monkeypatch.setattr("workbench._lab.tuning.tuner._SEARCH_REQUESTS", 200)
    model.configure(max_queue_delay_microseconds=600_000)
    text = model.config_text
    result = model.tune(p99_ms=500, concurrency=2).result()
    assert result.current.measured.latency_ms["p99"] > 600
    assert result.verdict.startswith("Measured")
    assert model.config_text == text
    assert result.apply().diff == result.diff
    assert model.simulate(2).settings == result.winner.settings


def test_queue_limits_in_the_config_are_simulated(model):
    text = model.config_text
    limit = "dynamic_batching { default_queue_policy { max_queue_size: 2 }"
    model.apply(text.replace("dynamic_batching {", limit))
    try:
        prediction = model.simulate(rate=1000, cost={1: 50, 32: 50}, instance_count=1)
    finally:
        model.apply(text)
    assert prediction.throughput == pytest.approx(2 / 0.05, rel=0.15)
    assert prediction.errors > 20 * prediction.requests


@pytest.mark.parametrize("name", ["impatient", "chain"])
def test_queue_limits_do_not_apply_while_a_model_is_timed(server, brief, monkeypatch, name):
    sleeper(server.repository / "impatient", batch_ms=1, request_ms=0)
    ensemble(server.repository / "chain", impatient="x")
    config = server.repository / "impatient/config.pbtxt"
    limits = "{ default_queue_policy { default_timeout_microseconds: 3000 } }"
    config.write_text(config.read_text().replace("{ }", limits))
    timed, measure = [], PrivateServer.measure

    def watch(self, variant, *rest):
        timed.append(variant.models["impatient"].batching.queue_policy.timeout_ns)
        return measure(self, variant, *rest)

    monkeypatch.setattr(PrivateServer, "measure", watch)
    server.load("impatient")
    delay = {"max_queue_delay_microseconds": 50_000}
    settings = {"steps": {"impatient": delay}} if name == "chain" else delay
    assert not server.load(name).simulate(1, **settings).requests
    assert set(timed) == {0}


def test_a_model_that_fails_on_made_up_inputs_says_what_to_give(server):
    def picky(x):
        if x.max() < 5:
            raise ValueError("too small")
        return x

    example = np.full((1, 2), 9, np.float32)
    model = server.add("picky", picky, example=example)
    with pytest.raises(wb.WorkbenchError, match=r"(?s)too small.*inputs="):
        model.cost_curve()
    assert model.cost_curve(inputs=example).measured


def test_an_interrupted_cost_curve_closes_its_private_instances(model, monkeypatch):
    opened, closed, core = [], SimpleQueue(), model._core
    open_instances, close = core.open_instances, core.close

    def interrupted_before_the_answer(*arguments):
        opened.append(open_instances(*arguments))
        if len(opened) == 1:
            signal.raise_signal(signal.SIGINT)
        return opened[-1]

    monkeypatch.setattr(core, "open_instances", interrupted_before_the_answer)
    monkeypatch.setattr(core, "close", lambda handle: (close(handle), closed.put(handle)))
    with pytest.raises(KeyboardInterrupt):
        model.cost_curve()
    assert closed.get(timeout=30) == opened[0]
    for job in list(model._server._jobs):
        job.stop()
        with contextlib.suppress(wb.WorkbenchError):
            job.result()


def run_command(*arguments):
    command = [sys.executable, "-m", "workbench", "simulate", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.slow
def test_the_command_prints_only_json_and_touches_only_its_model(tmp_path):
    sleeper(tmp_path / "sleeper", batch_ms=4, request_ms=0)
    sleeper(tmp_path / "other", batch_ms=4, request_ms=0)
    source = tmp_path / "sleeper/1/model.py"
    source.write_text(f"print('noise')\n{source.read_text()}")
    (tmp_path / "other/1/model.py").write_text(f"open({str(tmp_path / 'loaded')!r}, 'w')")
    before = files(tmp_path)
    done = run_command(tmp_path / "sleeper", "--concurrency", 3, "--json")
    assert done.returncode == 0, done.stderr
    figures = json.loads(done.stdout)
    latency = figures["latency_ms"]
    assert 4 < latency["p50"] <= latency["p99"]
    assert figures["throughput"] * latency["mean"] / 1000 == pytest.approx(3, rel=0.02)
    assert files(tmp_path) == before

    refused = run_command(tmp_path, "--concurrency", 3, "--json")
    assert (refused.returncode, refused.stdout) == (1, "")
    assert f"try {tmp_path / 'other'}" in refused.stderr


def test_a_private_server_sends_its_loads_from_one_process(model):
    measured, stopping = model._measured_model(None, None), threading.Event()
    variant, timing = measured.base_config.changed({}), LoadTiming(warmup=0, seconds=0.05)
    before, started = set(psutil.Process().children()), set()
    with measured.open_private_server() as server:
        for traffic in (Traffic._of(rate=400), Traffic._of(concurrency=3)):
            run = server.measure(variant, traffic, timing, stopping)
            assert run.requests
            assert not run.errors
            started |= set(psutil.Process().children()) - before
    [generator] = started
    assert not generator.is_running()
