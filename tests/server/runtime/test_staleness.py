"""No cache or fingerprint outlives what its answer came from."""

import gc
import os
import py_compile
import weakref

import numpy as np
import pytest

from tests.models.python_backend.models import NUMBERS, ask, number, serve, write
from tests.server.runtime.models import ROW, scaling, submit, write_onnx
from workbench._base.errors import LoadError

CACHED = "response_cache { enable: true }\n"


def keeping_size_and_time(file, old, new):
    status, content = file.stat(), file.read_bytes()
    assert old in content and len(old) == len(new)
    file.write_bytes(content.replace(old, new))
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))


def hits(model):
    return model.statistics()["model_stats"][0]["inference_stats"]["cache_hit"]["count"]


def ensemble(server, name, member, more=""):
    (server.repository / name / "1").mkdir(parents=True)
    (server.repository / name / "config.pbtxt").write_text(f"""
        platform: "ensemble" max_batch_size: 2 {more}
        input {{ name: "x" data_type: TYPE_FP32 dims: 2 }}
        output {{ name: "y" data_type: TYPE_FP32 dims: 2 }}
        ensemble_scheduling {{ step {{ model_name: "{member}" model_version: -1
            input_map {{ key: "x" value: "x" }} output_map {{ key: "y" value: "y" }} }} }}""")
    return server.load(name)


def test_a_cached_ensemble_follows_a_member_of_a_member(server):
    write_onnx(server.repository, "net", scaling(2), "max_batch_size: 4")
    ensemble(server, "inner", "net")
    outer = ensemble(server, "outer", "inner", CACHED)
    assert outer.infer([[1, 1]])["y"][0, 0] == 2
    server["net"].configure(max_queue_delay_microseconds=10)
    assert (outer.infer([[1, 1]])["y"][0, 0], hits(outer)) == (2, 1)
    write_onnx(server.repository, "net", scaling(10), None, version=2)
    server.load("net")
    assert outer.infer([[1, 1]])["y"][0, 0] == 10


def test_a_graphs_cache_outlasts_changes_to_other_models(server):
    write_onnx(server.repository, "net", scaling(2), CACHED)
    model = server.load("net")
    model.infer([[1, 1]])
    server.add("other", lambda x: x, example=ROW)
    model.infer([[1, 1]])
    assert hits(model) == 1


def test_a_cached_python_model_follows_its_parameters_and_the_model_that_it_calls(server):
    code = """
    import json
    class TritonPythonModel:
        def execute(self, requests):
            (request,) = requests
            x = pb.Tensor("x", request.inputs()[0].as_numpy()[None])
            call = pb.InferenceRequest(model_name="f", inputs=[x], requested_output_names=[])
            y = call.exec().output_tensors()[0].as_numpy()[0]
            plus = json.loads(request.parameters()).get("plus", 0)
            return [pb.InferenceResponse([pb.Tensor("Y", y + plus)], parameters={"plus": plus})]
    """
    server.add("f", lambda x: 2 * x, example=np.int32([[1]]))
    model = serve(server, "caller", code, NUMBERS + CACHED)
    asked = [{}, {"plus": 5}, {"plus": 5, "priority": 1}]
    answers = [ask(server, "caller", 1, parameters=each) for each in asked]
    assert (list(map(number, answers)), hits(model)) == ([2, 7, 7], 1)
    assert answers[2].parameters == {"plus": 5}
    server.add("f", lambda x: 3 * x, example=np.int32([[1]]))
    assert number(ask(server, "caller", 1)) == 3


@pytest.mark.parametrize("place", ["1/model.onnx", "shared.onnx"])
def test_load_reads_weights_that_kept_their_size_and_time(server, place):
    write_onnx(server.repository, "net", scaling(3))
    file = (server.repository / "net/1/model.onnx").rename(server.repository / "net" / place)
    if place == "shared.onnx":
        (server.repository / "net/1/model.onnx").symlink_to(file)
    assert server.load("net").infer([[1, 1]])["y"][0, 0] == 3
    keeping_size_and_time(file, np.float32(3).tobytes(), np.float32(5).tobytes())
    assert server.load("net").infer([[1, 1]])["y"][0, 0] == 5


def test_load_reads_code_that_kept_its_size_and_time_beside_its_bytecode(server):
    code = """
    import helper
    class TritonPythonModel:
        def execute(self, requests):
            return [pb.InferenceResponse([pb.Tensor("Y", np.int32([10 + helper.UNITS]))])]
    """
    file = write(server.repository, "code", code, helper="UNITS = 1")
    for each in file.parent.glob("*.py"):
        py_compile.compile(each, invalidation_mode=py_compile.PycInvalidationMode.TIMESTAMP)
    server.load("code")
    assert number(ask(server, "code", 0)) == 11
    keeping_size_and_time(file, b"10", b"20")
    keeping_size_and_time(file.with_name("helper.py"), b"1", b"2")
    server.load("code")
    assert number(ask(server, "code", 0)) == 22


def test_load_runs_a_python_model_again_for_what_it_reads_from_elsewhere(server, tmp_path):
    weights = tmp_path / "weights.txt"
    code = f"""
    K = int(open({str(weights)!r}).read())
    class TritonPythonModel:
        def execute(self, requests):
            return [pb.InferenceResponse([pb.Tensor("Y", np.int32([K]))])]
    """
    weights.write_text("2")
    serve(server, "code", code)
    weights.write_text("70")
    server.load("code")
    assert number(ask(server, "code", 0)) == 70
    weights.write_text("broken")
    with pytest.raises(LoadError):
        server.load("code")
    server._core._runtime.load("code", rebuild=False)  # as polling does
    assert number(ask(server, "code", 0)) == 70


def test_load_forgets_the_cached_answers_of_a_function_but_a_batching_change_does_not(server):
    factor = [2]
    model = server.add("f", lambda x: x * factor[0], example=ROW)
    model.apply(model.config_text + CACHED)
    model.infer(ROW + 1)
    factor[0], before = 5, server._core.served("f").source.fingerprint
    assert server.load("f").infer(ROW + 1)["output"][0, 0] == 5
    assert server._core.served("f").source.fingerprint != before  # the lab measures it again
    model.configure(max_queue_delay_microseconds=10)
    assert (model.infer(ROW + 1)["output"][0, 0], hits(model)) == (5, 1)


@pytest.mark.parametrize("end", [lambda server: server.unload("f"), lambda server: server.stop()])
def test_kept_requests_and_cached_answers_go_with_their_model(server, end):
    model = server.add("f", lambda x: x + 1, example=ROW)
    model.apply(model.config_text + CACHED)
    sent = weakref.ref(array := np.ones((1, 2), np.float32))
    submit(server, "f", {"x": array}).result(20)
    del array
    gc.collect()
    assert sent() is not None
    end(server)
    gc.collect()
    assert sent() is None
    assert not server._core._runtime.loader._cache._entries
