"""Versions, swaps and what a failed load leaves behind."""

import shutil

import numpy as np
import pytest

from tests.server.runtime.models import ROW, Gate, row, scaling, submit, write_onnx
from workbench._base.errors import ConflictError, LoadError, NotFoundError, WorkbenchError
from workbench._triton.config import ConfigError, parse

TENSORS = """max_batch_size: 8
input { name: "x" data_type: TYPE_FP32 dims: [2] }
output { name: "y" data_type: TYPE_FP32 dims: [2] }
"""


@pytest.fixture
def scale(server):
    write_onnx(server.repository, "scale", scaling(2), "# mine\n" + TENSORS)
    return server.load("scale")


def factor(model, **options):
    return model.infer([[1, 1]], **options)["y"][0, 0]


def test_a_model_with_no_config_is_completed_from_its_file(server):
    write_onnx(server.repository, "bare", scaling(2), config=None)
    config = server.load("bare").config
    assert (config["platform"], config["max_batch_size"]) == ("onnxruntime_onnx", 4)
    assert config["dynamic_batching"]["preferred_batch_size"] == [4]
    assert config["instance_group"][0]["count"] == 2
    assert server["bare"].configure(max_queue_delay_microseconds=70).summary == "delay 70 µs"


def test_default_model_filename(server):
    write_onnx(server.repository, "named", scaling(2), 'default_model_filename: "net.onnx"')
    folder = server.repository / "named/1"
    (folder / "model.onnx").rename(folder / "net.onnx")
    assert factor(server.load("named")) == 2


@pytest.mark.parametrize(
    ("policy", "served"),
    [
        ("", [3]),
        ("version_policy { latest { num_versions: 2 } }", [2, 3]),
        ("version_policy { all {} }", [1, 2, 3]),
        ("version_policy { specific { versions: [1, 7] } }", [1]),
    ],
)
def test_version_policy(server, policy, served):
    for version in (1, 2, 3):
        write_onnx(server.repository, "scale", scaling(version), TENSORS + policy, version)
    model = server.load("scale")
    assert model.versions == served
    assert [factor(model, version=version) for version in served] == served
    assert factor(model) == served[-1]


def test_a_retired_version_names_those_being_served(server, scale):
    write_onnx(server.repository, "scale", scaling(3), config=None, version=2)
    server.load("scale")
    with pytest.raises(NotFoundError, match=r"Request for unknown model.*\[2\].*version_policy"):
        factor(scale, version=1)
    (model,) = server.index().models
    assert [each["state"] for each in model["versions"]][1:] == ["READY"]


def test_a_gpu_that_is_not_there_is_a_notice_and_shows_in_the_served_config(server, scale):
    if server._core._runtime.route("scale", None).plan.backend.gpus():
        pytest.skip("this machine has a GPU")
    change = scale.apply(TENSORS + "instance_group { kind: KIND_GPU count: 3 }")
    assert [
        (warning.line, "runs on the CPU" in warning.message) for warning in change.warnings
    ] == [(4, True)]
    assert "runs on the CPU" in repr(scale)
    group = scale.config["instance_group"][0]
    assert (group["kind"], group["count"]) == ("KIND_CPU", 3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TENSORS.replace("max_batch_size", "max_bach_size"), "config.pbtxt:1.*max_batch_size"),
        (TENSORS.replace('"x"', '"input"'), "config.pbtxt:2"),
        (TENSORS + "dynamic_batching { preferred_batch_size: [9] }", "config.pbtxt:4"),
        (TENSORS + "backend: 'vllm'", "config.pbtxt:4.*onnxruntime"),
        (TENSORS + "instance_group { count: 100000 }", "1 to 256 instances"),
        (TENSORS + "version_policy { specific { versions: [5] } }", r"stored versions.*\[1\]"),
        (TENSORS.replace('"y"', '"y" label_filename: "no.txt"'), "config.pbtxt:3.*no.txt"),
    ],
)
def test_a_bad_config_changes_neither_the_file_nor_the_model(scale, text, message):
    before = scale.config_text, scale.config
    assert "error" in [finding.severity for finding in scale.check(text)]
    with pytest.raises(ConfigError, match=message):
        scale.apply(text)
    assert (scale.config_text, scale.config) == before
    assert (scale.state, scale.reason, factor(scale)) == ("READY", "", 2)


def test_a_file_changed_on_disk_is_not_overwritten_in_silence(server, scale):
    path = server.repository / "scale/config.pbtxt"
    path.write_text("# theirs\n" + TENSORS)
    with pytest.raises(ConflictError, match="changed on disk"):
        scale.apply("# ours\n" + TENSORS)
    assert path.read_text().startswith("# theirs")
    scale.configure(instance_count=1)  # edits the file as it is now, so it loses nothing
    assert path.read_text().startswith("# theirs")
    path.write_text(TENSORS)
    scale.apply("# ours\n" + TENSORS, overwrite=True)
    assert path.read_text().startswith("# ours")


def test_a_config_that_appeared_on_disk_is_not_overwritten_either(server):
    write_onnx(server.repository, "bare", scaling(2), config=None)
    model = server.load("bare")
    (server.repository / "bare/config.pbtxt").write_text("# theirs")
    with pytest.raises(ConflictError):
        model.apply(TENSORS)


def test_a_file_that_cannot_be_written_leaves_the_model_as_it_was(scale, monkeypatch):
    def full_disk(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(WorkbenchError, match=r"(?i)space|full"):
        scale.configure(instance_count=5)
    assert scale.config["instance_group"][0]["count"] == 2
    assert "instance_group" not in scale.config_text


def test_a_half_copied_version_leaves_the_old_one_serving(server, scale):
    (server.repository / "scale/2").mkdir()
    with pytest.raises(LoadError, match=r"model\.onnx"):
        server.load("scale")
    assert (scale.versions, factor(scale)) == ([1], 2)
    assert "model.onnx" in scale.reason
    write_onnx(server.repository, "scale", scaling(3), config=None, version=2)
    assert (factor(server.load("scale")), scale.reason) == (3, "")


def test_a_model_that_failed_to_load_can_be_mended_by_applying_a_config(server):
    write_onnx(server.repository, "scale", scaling(2), "max_batch_size: eight")
    with pytest.raises(ConfigError):
        server.load("scale")
    model = server["scale"]
    assert (model.state, server._core._runtime.ready) == ("UNAVAILABLE", False)
    model.apply(TENSORS)
    assert (model.state, factor(model), server._core._runtime.ready) == ("READY", 2, True)


def test_a_batching_change_keeps_statistics_and_a_reload_restarts_them(scale):
    factor(scale)
    scale.configure(max_queue_delay_microseconds=5, max_batch_size=16, instance_count=3)
    assert scale.statistics()["model_stats"][0]["inference_count"] == 1
    assert scale.infer(np.ones((16, 2), np.float32))["y"].sum() == 64
    scale.apply(scale.config_text + 'parameters { key: "a" value { string_value: "b" } }')
    assert scale.statistics()["model_stats"][0]["inference_count"] == 0
    assert [change["summary"] for change in scale.activity().changes] == [
        "delay 5 µs, preferred [16], max batch 16, instances 3",
        "reloaded",
    ]


def test_a_shorter_delay_frees_a_request_that_is_already_waiting(server, scale):
    scale.configure(max_queue_delay_microseconds=600_000_000)
    waiting = submit(server, "scale", row(1))
    scale.configure(max_queue_delay_microseconds=0)
    assert waiting.result(20)["y"][0, 0] == 2


def test_unloading_answers_what_is_queued(server, scale):
    scale.configure(max_queue_delay_microseconds=600_000_000)
    waiting = submit(server, "scale", row(1))
    server.unload("scale")
    assert waiting.result(0)["y"][0, 0] == 2
    assert (scale.state, scale.reason) == ("UNAVAILABLE", "unloaded")
    with pytest.raises(NotFoundError, match="unloaded"):
        factor(scale)


def test_a_busy_instance_finishes_its_batch_before_it_is_retired(server):
    gate = Gate(server)
    gate.model.configure(instance_count=2, max_queue_delay_microseconds=0)
    futures = [submit(server, "gate", row(value)) for value in range(4)]
    gate.model.configure(instance_count=1)
    gate.opened.set()
    assert [future.result(20)["output"][0, 0] for future in futures] == [0, 1, 2, 3]


def test_polling_follows_the_repository(server, scale):
    write_onnx(server.repository, "scale", scaling(3), config=None, version=2)
    write_onnx(server.repository, "other", scaling(5))
    server._core._runtime._watcher.poll()
    assert (factor(scale), factor(server["other"])) == (3, 5)
    shutil.rmtree(server.repository / "scale/2")
    shutil.rmtree(server.repository / "other")
    server._core._runtime._watcher.poll()
    assert (factor(scale), list(server)) == (2, ["scale"])


WARMUP = """model_warmup {{ name: "w" batch_size: 3 count: 2
    inputs {{ key: "x" value {{ data_type: TYPE_FP32 dims: [2] {} }} }} }}"""


def test_warm_up_runs_on_each_instance_before_it_serves(server):
    batches = []
    model = server.add("warm", lambda x: batches.append(x.tolist()) or x, example=ROW)
    model.configure(instance_count=2)
    folder = server._core._runtime.folder("warm").path / "warmup"
    folder.mkdir()
    (folder / "row").write_bytes(np.float32([7, 8]).tobytes())
    model.apply(model.config_text + WARMUP.format('input_data_file: "row"'))
    assert batches[1:] == [[[7, 8]] * 3] * 4
    assert model.statistics()["model_stats"][0]["execution_count"] == 4


def test_a_failed_warm_up_fails_the_load(server):
    model = server.add("cold", lambda x: x if len(x) == 1 else 1 / 0, example=ROW)
    model.configure(max_batch_size=32)
    with pytest.raises(LoadError, match=r"warm-up sample 'w' failed.*ZeroDivisionError"):
        model.apply(model.config_text + WARMUP.format("zero_data: true"))
    assert model.infer([[1, 2]])["output"].tolist() == [[1, 2]]


@pytest.mark.parametrize(
    "saved", [b"cat\ndog\n", b"cat\r\ndog\r\n", b"\xef\xbb\xbfcat\r\ndog", b"cat\ndog\n\n"]
)
def test_label_files_as_people_save_them(server, scale, saved):
    (server.repository / "scale/labels.txt").write_bytes(saved)
    scale.apply(TENSORS.replace('"y"', '"y" label_filename: "labels.txt"'))
    inputs = {"x": np.float32([[0.25, 0.5]])}
    answer = submit(server, "scale", inputs, outputs={"y": {"classification": 5}}).result(20)
    assert answer["y"].tolist() == [[b"1.000000:1:dog", b"0.500000:0:cat"]]


def test_a_replaced_copy_has_no_time_limit_but_an_unloaded_one_has(server):
    loader = server._core._runtime.loader
    loader._drain_seconds = 0
    gate = Gate(server)
    held = submit(server, "gate", row(1))
    gate.wait_until_entered()
    gate.model.apply(gate.model.config_text + 'metric_tags { key: "a" value: "b" }')
    (drain,) = loader._drains_of(server._core._runtime.entry("gate"))
    assert not loader._out_of_time(drain)
    server.unload("gate")
    assert loader._out_of_time(drain)
    assert "still busy when it had to be unloaded" in str(held.exception(20))
    gate.opened.set()


def test_preferred_sizes_fit_a_maximum_that_was_only_completed(server):
    write_onnx(server.repository, "bare", scaling(2), config=None)
    assert server.load("bare").configure(preferred_batch_size=[2]).summary == "preferred [2]"


def test_a_config_saved_under_another_name_gets_a_notice(server):
    write_onnx(server.repository, "bare", scaling(2), config=None)
    (server.repository / "bare/config.pbtxt.txt").write_text(TENSORS)
    assert server.load("bare").notices == ["config.pbtxt.txt is not read; name it config.pbtxt."]


def test_loading_from_python_drops_a_clients_override(server, scale):
    server._core._runtime.load("scale", parse(TENSORS.replace(": 8", ": 16")))
    assert (scale.config["max_batch_size"], server.load("scale").config["max_batch_size"]) == (
        16,
        8,
    )
