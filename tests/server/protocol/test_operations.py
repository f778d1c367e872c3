"""Everything besides inference, over both protocols."""

import json
import logging

import numpy as np
import pytest
from prometheus_client import Metric
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.utils import InferenceServerException

from tests.server.protocol.rig import A, B, call, eventually, onnx_doubler, store_doubler

ROW = np.float32([[1, 2, 3]])


def test_health_and_metadata(common, triton):
    client = triton(common)
    assert client.is_server_live()
    assert client.is_server_ready()
    assert client.is_model_ready("pair", "1")
    assert not client.is_model_ready("pair", "2")
    assert not client.is_model_ready("absent")
    server = client.get_server_metadata(**triton.as_json)
    assert server["name"] == "triton"
    assert "statistics" in server["extensions"]
    model = client.get_model_metadata("double", **triton.as_json)
    assert (model["versions"], model["platform"]) == (["1"], "onnxruntime_onnx")
    assert [int(size) for size in model["inputs"][0]["shape"]] == [-1, 3]
    config = client.get_model_config("double", **triton.as_json)
    assert config.get("config", config)["max_batch_size"] == 4


def test_statistics_count_rows_requests_and_batches(fresh, triton):
    client = triton(fresh)
    for _ in range(3):
        client.infer("pair", triton.inputs(a=A, b=B))
    with pytest.raises(InferenceServerException):
        client.infer("pair", triton.inputs(a=A))
    for name in ("pair", ""):
        (stats,) = client.get_inference_statistics(name, **triton.as_json)["model_stats"]
        assert (int(stats["inference_count"]), int(stats["execution_count"])) == (6, 3)
        assert int(stats["inference_stats"]["success"]["count"]) == 3
        assert not stats["inference_stats"]["fail"].get("count")
        assert {"cache_hit", "cache_miss"} <= stats["inference_stats"].keys()
        assert [int(row["batch_size"]) for row in stats["batch_stats"]] == [2]


def scrape(server):
    text = call(server.metrics_url, "GET", "/metrics").body.decode()
    families = text_string_to_metric_families(text)
    return text, {family.name: family for family in families}


def test_metrics_have_tritons_names_and_go_with_their_model(fresh, triton):
    triton(fresh).infer("pair", triton.inputs(a=A, b=B))
    text, families = scrape(fresh)
    assert "# TYPE nv_inference_count counter\nnv_inference_count{" in text
    (rows,) = families["nv_inference_count"].samples
    assert (rows.labels, rows.value) == ({"model": "pair", "version": "1"}, 2)
    buckets = {s.labels.get("le"): s.value for s in families["workbench_batch_size"].samples}
    assert (buckets["1"], buckets["2"], buckets["+Inf"]) == (0, 1, 1)
    assert families["workbench_request_duration_seconds"].type == "histogram"
    fresh.unload("pair")
    assert "pair" not in scrape(fresh)[0]


def test_a_models_own_metrics_keep_their_names(fresh, monkeypatch):
    own = [Metric("words_total", "Words", "counter"), Metric("rooms_total", "Rooms", "gauge")]
    monkeypatch.setattr(fresh._core._runtime.backends.functions, "metrics", lambda: own)
    text, _ = scrape(fresh)
    assert "# HELP words_total Words\n# TYPE words_total counter\n" in text
    assert "# HELP rooms_total Rooms\n# TYPE rooms_total gauge\n" in text


def index(client, triton):
    rows = client.get_model_repository_index(**triton.as_json)
    return {row.pop("name"): row for row in (rows["models"] if triton.as_json else rows)}


def test_load_override_and_unload(fresh, triton):
    client = triton(fresh)
    store_doubler(fresh.repository, config="max_batch_size: 8")
    assert index(client, triton)["double"] == {}
    client.load_model("double")
    assert index(client, triton)["double"] == {"version": "1", "state": "READY"}
    with pytest.raises(InferenceServerException, match="failed to load"):
        client.load_model("double", config='"parameters": {"config": {{"max_batch_size": "16"}}}')
    client.load_model("double", config='{"max_batch_size":"16"}')
    assert fresh["double"].config["max_batch_size"] == 16
    client.unload_model("double")
    assert not client.is_model_ready("double")
    unloaded = {"version": "1", "state": "UNAVAILABLE", "reason": "unloaded"}
    eventually(lambda: index(client, triton)["double"] == unloaded)
    ready = call(fresh.http_url, "POST", "/v2/repository/index", {"ready": True}).json
    assert [row["name"] for row in ready] == ["pair"]
    client.load_model("double")
    assert fresh["double"].config["max_batch_size"] == 8
    client.unload_model("absent")


def test_a_load_error_reaches_the_caller(fresh, triton):
    client = triton(fresh)
    store_doubler(fresh.repository, config="\nmax_batch: 8")
    with pytest.raises(
        InferenceServerException, match=r"failed to load.*config.pbtxt:2.*max_batch"
    ):
        client.load_model("double")
    with pytest.raises(InferenceServerException, match="failed to poll from model repository"):
        client.load_model("absent")


def test_uploaded_files_are_served_and_stay_out_of_the_repository(fresh, triton):
    client = triton(fresh)
    client.load_model("sent", config="{}", files={"file:3/model.onnx": onnx_doubler()})
    result = client.infer("sent", triton.inputs("FP32", x=ROW), "3")
    assert result.as_numpy("y").tolist() == [[2, 4, 6]]
    assert not list(fresh.repository.iterdir())


@pytest.mark.parametrize(
    ("config", "path", "phrase"),
    [
        (None, "1/model.onnx", "need the parameter 'config'"),
        ("{}", "../beside", "outside the model's folder"),
        ("{}", "A" * 256, "Invalid file path"),
    ],
    ids=["no config", "outside", "too long"],
)
def test_a_bad_upload_is_the_clients_mistake(fresh, triton, config, path, phrase):
    with pytest.raises(InferenceServerException, match=phrase) as raised:
        triton(fresh).load_model("sent", config=config, files={f"file:{path}": b"x"})
    assert raised.value.status() in ("400", "StatusCode.INVALID_ARGUMENT")


def test_uploads_are_off_unless_allowed(common, triton):
    with pytest.raises(InferenceServerException, match="--allow-model-upload"):
        triton(common).load_model("sent", config="{}", files={"file:1/model.onnx": b"x"})


def test_a_models_trace_settings_follow_the_servers_until_set(fresh, triton):
    client = triton(fresh)

    def rate(settings):
        return (
            settings["settings"]["trace_rate"]["value"][0]
            if triton.as_json
            else settings["trace_rate"]
        )

    def update(model, value):
        return rate(client.update_trace_settings(model, {"trace_rate": value}, **triton.as_json))

    assert update(None, "5") == "5"
    assert update("pair", "7") == "7"
    assert rate(client.get_trace_settings(**triton.as_json)) == "5"
    assert update("pair", None) == "5"
    with pytest.raises(InferenceServerException, match="whole number"):
        update("pair", "often")


def test_verbose_logging_shows_each_request_only_while_it_is_on(fresh, triton, caplog):
    client = triton(fresh)
    with caplog.at_level(logging.DEBUG, "workbench"):
        client.infer("pair", triton.inputs(a=A, b=B))
        assert not caplog.messages
        client.update_log_settings({"log_verbose_level": 1})
        client.infer("pair", triton.inputs(a=A, b=B))
        with pytest.raises(InferenceServerException):
            client.infer("pair", triton.inputs(a=A))
    served, refused = caplog.messages
    assert "pair" in served
    assert served.endswith((": 200", ": OK"))
    assert "missing required input(s) ['b']" in refused
    assert "log_verbose_level" in json.dumps(client.get_log_settings(**triton.as_json))


def test_the_log_file_cannot_be_moved_by_a_client(common, triton):
    with pytest.raises(InferenceServerException, match="can not be updated"):
        triton(common).update_log_settings({"log_file": "elsewhere.log"})
