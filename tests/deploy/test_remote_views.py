from types import SimpleNamespace

import numpy as np
import pytest

import workbench as wb
from tests.triton.client.plain_server import wait_until
from workbench._api import remote as remote_module
from workbench._deploy.deployment import added_up


def report(requests, size, version="1", last=0):
    """As if each request took 3 ms: 1 in the queue and 2 in the model."""
    times = {"success": 3, "queue": 1, "compute_infer": 2}
    model = {
        "name": "m",
        "version": version,
        "last_inference": last,
        "inference_count": requests,
        "execution_count": requests // size,
        "inference_stats": {
            k: {"count": requests, "ns": requests * ms * 10**6} for k, ms in times.items()
        },
        "batch_stats": [{"batch_size": size, "compute_infer": {"count": requests // size}}],
    }
    return {"model_stats": [model]}


def test_activity_is_what_the_statistics_gained(monkeypatch):
    readings = {100: report(40, 4), 101: report(240, 4), 102: report(8, 4), 104: report(48, 4)}
    clock = SimpleNamespace(time=lambda: now)
    monkeypatch.setattr(remote_module, "time", clock)
    watch = remote_module.RemoteMonitor(SimpleNamespace(statistics=lambda name: readings[now]), "m")
    for now in readings:  # noqa: B007 - the clock reads it
        activity = watch.activity(4)
    assert [window["throughput"] for window in activity.windows] == [200] * 4 + [0] * 4 + [20] * 8
    figures = [activity.windows[0][key] for key in ("mean_ms", "queue_ms", "compute_ms", "p99_ms")]
    assert figures == [3, 1, 2, None]
    assert activity.batch_sizes == {4: 60}
    assert [change["time"] for change in activity.changes] == [102]
    assert repr(activity).startswith("240 requests in the last 4 s")


def test_replicas_add_up_by_version_and_batch_size():
    parts = [report(8, 4, last=5), report(4, 4, last=9), report(2, 2), report(1, 1, "2")]
    first, second = added_up(parts)["model_stats"]
    assert (first["inference_count"], first["last_inference"], second["version"]) == (14, 9, "2")
    assert first["inference_stats"]["queue"] == {"count": 14, "ns": 14_000_000}
    sizes = [(each["batch_size"], each["compute_infer"]["count"]) for each in first["batch_stats"]]
    assert sizes == [(2, 1), (4, 3)]


def test_panels_follow_a_remote_model_until_it_goes(server, monkeypatch):
    monkeypatch.setattr(remote_module, "_DESCRIPTION_SECONDS", 0)
    monkeypatch.setattr(remote_module, "_READING_SECONDS", 0)
    digits = wb.mnist.sample(1)
    server.add("sevens", lambda x: np.eye(10, dtype="f")[[7] * len(x)], example=digits)
    with wb.connect(server.http_url) as connection:
        model = connection["sevens"]
        draw, request, dashboard = model.draw(), model.request_panel(), model.dashboard()
        assert np.argmax(draw._on_sample()["readings"][0]["probabilities"]) == 7
        assert [each["declared"] for each in request._state["inputs"]] == ["FP32 [-1,28,28,1]"]
        assert model.probe().top()[0][0] == 7

        def charted():
            model.infer(digits)
            dashboard._receive({"watched": True}, [])
            return dashboard._state["traffic"]

        wait_until(charted)
        assert any(dashboard._state["traffic"]["latency"]["mean_ms"])
        server.unload("sevens")
        for panel in (draw, request, dashboard):
            panel._refresh()
            assert panel._state["model"]["state"] == "UNAVAILABLE"
            assert "sevens" in panel._state["model"]["reason"]
    dashboard._refresh()
    assert dashboard._state["stopped"]


def test_a_server_with_no_extensions_can_be_probed_but_not_charted():
    def refuse(*_):
        raise wb.WorkbenchError("Not Found")

    tensors = [{"name": "x", "datatype": "BYTES", "shape": [-1, 2]}]
    client = SimpleNamespace(
        metadata=lambda *_: {"inputs": tensors}, config=refuse, statistics=refuse
    )
    watch = remote_module.RemoteMonitor(client, "m")
    port = watch.description().contract.inputs["x"]
    assert (port.datatype, port.shape) == ("BYTES", (-1, 2))
    with pytest.raises(wb.WorkbenchError, match="gives no statistics"):
        watch.activity(1)


def test_an_array_reaches_an_input_that_was_renamed_since_the_last_call(tmp_path):
    row = np.ones((1, 2), np.float32)
    with wb.serve(tmp_path, http_port=0, grpc_port=None, metrics_port=None) as server:
        server.add("m", lambda x: {"y": x + 1}, example={"x": row})
        with wb.connect(server.http_url) as connection:
            remote = connection["m"]
            assert [remote.infer(row)["y"][0, 0] for _ in range(2)] == [2, 2]
            with pytest.raises(wb.WorkbenchError, match="FP64"):
                remote.infer(row.astype(np.float64))
            server.add("m", lambda z: {"y": z + 2}, example={"z": row})
            assert remote.infer(row)["y"][0, 0] == 3
