"""A batch axis that the user did not write is kept only if the model's rows are independent."""

import os
import shutil
import threading
import time

import numpy as np
import pytest

from tests.models.python_backend import models as python_models
from tests.server.protocol.rig import call
from tests.server.runtime.models import ROW, scaling, write_onnx
from tests.server.runtime.test_ensembles import step, write_ensemble
from tests.server.v1.graphs import session
from workbench import WorkbenchError
from workbench._cli import main
from workbench._models.backends.onnx import OnnxBackend, OnnxInstance
from workbench._models.loading import row_check
from workbench._models.loading.planning import plan_model
from workbench._triton.config import parse

RUNNING_SUM = "g (float[N, 2] x) => (float[N, 2] y) <int64 a = {0}> { y = CumSum(x, a) }"
SOFTMAX = "g (float[N] x) => (float[N] y) { y = Softmax(x) }"
ONES = np.ones((100, 2), np.float32)
SEEN = []


def load(server, graph, config=None, name="m"):
    write_onnx(server.repository, name, graph, config)
    return server.load(name)


def predict(server, rows, name="m"):
    return call(server.http_url, "POST", f"/v1/models/{name}:predict", {"instances": rows.tolist()})


@pytest.fixture
def copies(monkeypatch):
    """The source of each throwaway copy that is loaded."""
    loaded, load_copy = [], row_check._load_copy
    monkeypatch.setattr(row_check, "_load_copy", lambda *a: loaded.append(a[0]) or load_copy(*a))
    return loaded


def test_a_softmax_with_no_config_sums_to_one(server):
    model = load(server, SOFTMAX)
    assert model.infer(np.arange(10, dtype="f"))["y"].sum() == pytest.approx(1)
    assert sum(predict(server, np.arange(10)).json["predictions"]) == pytest.approx(1)
    assert "write max_batch_size: 4 in config.pbtxt" in model.notices[0]
    model.apply("max_batch_size: 4")
    assert (model.config["max_batch_size"], model.notices) == (4, [])
    assert "dynamic_batching" in model.config


@pytest.mark.parametrize(
    "config",
    [
        "dynamic_batching { max_queue_delay_microseconds: 5 }",
        'input { name: "x" dims: 2 }',
        'input { name: "x" data_type: TYPE_FP32 dims: 2 } model_warmup { name: "w" batch_size: 1'
        ' inputs { key: "x" value { data_type: TYPE_FP32 dims: 2 zero_data: true } } }',
    ],
)
def test_a_config_that_leaves_the_size_out_does_not_ask_for_batches(server, config):
    assert load(server, RUNNING_SUM, config).infer(ONES)["y"][-1].tolist() == [100, 100]


def test_sequences_that_would_mix_get_one_slot_each(server):
    assert load(server, RUNNING_SUM, "sequence_batching { }").config["max_batch_size"] == 1
    assert load(server, scaling(2), "sequence_batching { }", "fine").config["max_batch_size"] == 4


def test_the_check_runs_once_and_leaves_no_trace(server, copies):
    model = load(server, scaling(2))
    for delay in (1, 2):
        model.check(f"dynamic_batching {{ max_queue_delay_microseconds: {delay} }}")
        model.configure(max_queue_delay_microseconds=delay, instance_count=delay)
    assert model.statistics()["model_stats"][0]["execution_count"] == 0
    model.configure(max_batch_size=8)
    assert predict(server, ONES).json["predictions"] == (2 * ONES).tolist()
    assert len(copies) == 1


def test_a_replaced_file_is_checked_again(server):
    softmax = "g (float[N, 2] x) => (float[N, 2] y) {{ y = Softmax<axis = {}>(x) }}"
    assert load(server, softmax.format(1)).config["max_batch_size"] == 4
    file = server.repository / "m/1/model.onnx"
    before = file.stat()
    write_onnx(server.repository, "m", softmax.format(0), None)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert file.stat().st_size == before.st_size
    assert server.load("m").config["max_batch_size"] == 0


def test_a_model_that_hangs_on_the_test_loads_unbatched(server, monkeypatch):
    freed, execute = threading.Event(), OnnxInstance.execute

    def hang(self, inputs):
        return execute(self, inputs) if not inputs["x"].any() or freed.wait(60) else {}

    monkeypatch.setattr(OnnxInstance, "execute", hang)
    monkeypatch.setattr(row_check, "_SECONDS", 0.05)
    model = load(server, scaling(2))
    freed.set()
    assert model.config["max_batch_size"] == 0
    assert "takes over 0.05 s" in model.notices[0]


def test_a_written_size_is_obeyed_but_never_used_to_cut_a_request(server, copies):
    model = load(server, RUNNING_SUM, "max_batch_size: 8")
    assert predict(server, ONES[:8]).json["predictions"][-1] == [8, 8]
    assert (model.config["max_batch_size"], copies) == (8, [])
    write_ensemble(server, [step("m", {"x": "x"}, {"y": "out"})])
    server.load("flow")
    for name in ("m", "flow"):
        reply = predict(server, ONES, name)
        assert (reply.status, "cutting it would change" in reply.json["error"]) == (400, True)


@pytest.mark.slow
def test_a_python_model_is_cut_only_if_that_is_harmless(server):
    code = """
    class TritonPythonModel:
        def execute(self, requests):
            xs = [pb.get_input_tensor_by_name(each, "X").as_numpy() for each in requests]
            return [pb.InferenceResponse([pb.Tensor("Y", ANSWER)]) for x in xs]
    """
    config = python_models.NUMBERS + "max_batch_size: 4"
    python_models.serve(server, "double", code.replace("ANSWER", "2 * x"), config)
    python_models.serve(server, "shift", code.replace("ANSWER", "x - x.min()"), config)
    assert predict(server, np.arange(9), "double").json["predictions"] == list(range(0, 18, 2))
    assert predict(server, np.arange(9), "shift").status == 400


def test_an_ensemble_runs_on_a_member_that_is_not_batched(server):
    write_onnx(server.repository, "m", RUNNING_SUM, None)
    write_ensemble(server, [step("m", {"x": "x"}, {"y": "out"})])
    assert server.load("flow").infer(ONES[:4])["out"][-1].tolist() == [4, 4]


def test_an_ensemble_says_that_its_member_is_not_batched(server):
    write_onnx(server.repository, "m", SOFTMAX, None)
    write_ensemble(server, [step("m", {"x": "x"}, {"y": "out"})], dims="1")
    with pytest.raises(WorkbenchError, match=r"step 'm': .*is not batched"):
        server.load("flow").infer([[1], [2]])


def test_add_writes_a_size_only_while_each_version_bears_it_out(server, tmp_path):
    write_onnx(tmp_path, "fine", scaling(2))
    write_onnx(tmp_path, "sum", RUNNING_SUM)
    assert server.add("m", tmp_path / "fine/1").config["max_batch_size"] == 32
    server["m"].configure(max_queue_delay_microseconds=7)
    for name in ("m", "new"):
        model = server.add(name, tmp_path / "sum/1")
        assert model.infer(ONES)["y"][-1].tolist() == [100, 100]
        assert any("max_batch_size: 32" in notice for notice in model.notices)
    assert "max_queue_delay_microseconds: 7" in server["m"].config_text
    model.configure(max_batch_size=32)
    assert model.infer(ONES[:3])["y"].shape == (3, 2)
    assert server.add("new", tmp_path / "sum/1").config["max_batch_size"] == 32  # now the user's


@pytest.mark.parametrize("version", [1, 2])
def test_a_size_from_add_is_tested_again_for_other_files(server, tmp_path, copies, version):
    write_onnx(tmp_path, "fine", scaling(2))
    write_onnx(tmp_path, "sum", RUNNING_SUM)
    model = server.add("m", tmp_path / "fine/1")
    model.configure(max_queue_delay_microseconds=7)
    assert (model.config["max_batch_size"], copies) == (32, [])
    shutil.copytree(tmp_path / "sum/1", server.repository / f"m/{version}", dirs_exist_ok=True)
    assert server.load("m").infer(ONES)["y"][-1].tolist() == [100, 100]
    assert any("configure(max_batch_size=32)" in notice for notice in model.notices)
    exported = server.export(tmp_path / "out").repository / "m/config.pbtxt"
    assert parse(exported.read_text()).max_batch_size == 0
    model.configure(max_batch_size=32)
    assert model.config["max_batch_size"] == 32


def test_a_random_output_does_not_hide_a_dependent_one(server):
    def timed(x):
        return {"at": np.full((len(x), 1), time.perf_counter()), "y": x - x.mean()}

    assert "a row's 'y' changes" in server.add("m", timed, example=ROW).notices[0]


def test_inspect_and_export_write_no_size_for_dependent_rows(server, tmp_path, capsys):
    load(server, SOFTMAX)
    assert main(["inspect", str(server.repository / "m")]) == 0
    printed = capsys.readouterr().out
    server.export(tmp_path / "out")
    [exported] = (tmp_path / "out").rglob("config.pbtxt")
    for config in (parse(printed), parse(exported.read_text())):
        assert (config.max_batch_size, config.input[0].dims) == (0, [-1])
    assert "not batched" in printed


def test_a_random_model_has_one_instance_and_so_repeats_no_draw(server):
    model = load(server, "g (float[N, 2] x) => (float[N, 2] y) { y = RandomUniformLike(x) }")
    assert len({model.infer(ROW)["y"].tobytes() for _ in range(8)}) == 8
    assert model.config["instance_group"][0]["count"] == 1


def test_a_model_with_state_takes_one_gpu_unless_more_are_written(server, monkeypatch):
    load(server, "g (float[N, 2] x) => (float[N, 2] y) { y = RandomUniformLike(x) }")
    monkeypatch.setattr(OnnxBackend, "gpus", lambda self: (0, 1))
    runtime = server._core._runtime
    for config, gpus in (("", [0]), ("instance_group { kind: KIND_GPU gpus: [0, 1] }", [0, 1])):
        [plan] = plan_model(runtime.folder("m"), parse(config), runtime.backends, runtime.options)
        assert [placement.gpu for placement in plan.placements] == gpus


def test_a_function_that_mixes_rows_is_not_batched_until_it_is_mended(server):
    lock = threading.Lock()

    def centred(x):
        with lock:
            time.sleep(float(x[0, 0]) / 100 + 0.001)
            return x - x.mean()

    model = server.add("m", centred, example=ROW)
    assert (model.config["max_batch_size"], "dynamic_batching" in model.config) == (0, False)
    assert predict(server, np.arange(200).reshape(100, 2)).json["predictions"][0] == [-99.5, -98.5]
    model = server.add("m", lambda x: x - x.mean(1, keepdims=True), example=ROW)
    assert (model.config["max_batch_size"], model.notices) == (32, [])
    assert server.add("m", centred, example=ROW).config["max_batch_size"] == 0


def test_a_function_of_one_axis_can_be_batched_on_request(server):
    model = server.add("m", lambda x: np.cumsum(x), example=[1.0])
    model.configure(max_batch_size=8)
    assert predict(server, np.ones(3)).json["predictions"] == [1, 2, 3]


def counting(x):
    SEEN.append(len(x))
    print("called")
    return x


def test_a_function_does_not_notice_the_check(server, capsys):
    calls = []
    SEEN.clear()
    server.add("closure", lambda x: calls.append(len(x)) or x, example=ROW)
    model = server.add("global", counting, example=ROW)
    assert (calls, SEEN, capsys.readouterr().out) == ([1], [1], "called\n")
    assert (model.config["max_batch_size"], model.notices) == (32, [])


def test_a_function_with_outside_effects_gets_no_made_up_rows(server, tmp_path):
    log, gate = str(tmp_path / "log"), threading.Event()

    def logging_rows(x):
        with open(log, "a") as file:  # noqa: PTH123 - the built-in is what is looked for
            file.write("call\n")
        return x

    for function in (logging_rows, lambda x: x * (not x.any() or gate.wait())):
        model = server.add("m", function, example=ROW)
        assert model.config["max_batch_size"] == 0
        assert "configure(max_batch_size=32)" in model.notices[0]
    assert (tmp_path / "log").read_text() == "call\n"


@pytest.mark.slow
def test_another_signature_is_cut_only_if_its_own_rows_are_independent(server):
    with session() as (tf, opened):
        x = tf.placeholder(tf.float32, [None, 2])
        answers = {"serving_default": -x, "double": 2 * x, "sum": tf.cumsum(x)}
        made = tf.saved_model.predict_signature_def
        builder = tf.saved_model.Builder(str(server.repository / "m/1"))
        signatures = {name: made({"x": x}, {"y": y}) for name, y in answers.items()}
        builder.add_meta_graph_and_variables(opened, ["serve"], signatures)
        builder.save()
    model = server.load("m")
    for name, last, requests in (("sum", 100, 1), ("double", 2, 26)):
        body = {"signature_name": name, "instances": ONES.tolist()}
        reply = call(server.http_url, "POST", "/v1/models/m:predict", body)
        assert reply.json["predictions"][-1] == [last, last]
        counts = model.statistics()["model_stats"][0]["inference_stats"]
        assert counts["success"]["count"] == requests


def test_an_unbatched_function_takes_the_shapes_and_the_load_that_a_batched_one_does(server):
    model = server.add("centred", lambda x: x - x.mean(), example=np.float32([1, 2]))
    assert model.config["max_batch_size"] == 0
    assert model.infer([[1], [3]])["output"].tolist() == [[-1], [1]]
    assert list(model.cost_curve().ms) == [1]
    (run,) = model.benchmark(1, seconds=0.2).result()
    assert any("were made up: 'x' as [1," in notice for notice in run.notices)
