"""What `infer` makes of lists and data frames, for a model served here and a remote one."""

import numpy as np
import pytest

import workbench as wb
from tests.python_backend.models import write
from tests.runtime.models import write_onnx

OPTIONAL = """backend: "python" input [
  { name: "X" data_type: TYPE_INT32 dims: 2 },
  { name: "K" data_type: TYPE_INT32 dims: 2 optional: true }
] output { name: "Y" data_type: TYPE_INT32 dims: 2 }"""
ECHO = """
class TritonPythonModel:
    def execute(self, requests):
        return [pb.InferenceResponse([pb.Tensor("Y", r.inputs()[0].as_numpy())]) for r in requests]
"""


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for version, kind in enumerate(["int32", "float"], 1):
        graph = f"g ({kind}[N, 2] x) => ({kind}[N, 2] y) {{ y = Neg(x) }}"
        write_onnx(root, "two", graph, "version_policy { all {} }", version)
    write(root, "optional", ECHO, OPTIONAL)
    write_onnx(root, "sum", "g (float[N, 1] a, float[N, 1] b) => (float[N, 1] y) { y = Add(a, b) }")
    with wb.serve(root, http_port=0, grpc_port=0, metrics_port=0) as server:
        yield server


@pytest.fixture(params=["here", "remote"])
def models(served, request):
    with wb.connect(served.http_url) as connection:
        yield served if request.param == "here" else connection


def test_a_list_takes_the_type_of_the_version_that_it_is_for(models):
    answers = [models["two"].infer([[1, 2]], version=version)["y"] for version in (1, "1", 2, None)]
    assert [each.dtype.name for each in answers] == ["int32", "int32", "float32", "float32"]


def test_a_version_may_be_given_as_the_metadata_lists_it(served, models):
    model = models["two"]
    first = model.metadata()["versions"][0]
    assert model.probe(version=first).version == 1
    assert served["two"].logs().requests[0].send(version=first).version == 1
    assert wb.compare_answers((model, first), model, [[1, 2]], node_inputs=0).max_error == 0


def test_the_only_required_input_needs_no_name(models):
    assert models["optional"].infer([1, 2])["Y"].tolist() == [1, 2]
    with pytest.raises(wb.WorkbenchError, match=r"has the inputs \['a', 'b'\]; pass a dict"):
        models["sum"].infer([[1]])


@pytest.mark.parametrize(("version", "value"), [(1, 0.5), (1, 2**31), (2, 1e99)])
def test_a_value_that_the_type_cannot_hold_is_refused(models, version, value):
    with pytest.raises(wb.WorkbenchError, match="input 'x'"):
        models["two"].infer([[1, value]], version=version)


def test_none_is_a_missing_number(models):
    assert np.isnan(models["two"].infer([[1, None]])["y"]).tolist() == [[False, True]]


@pytest.mark.extra("sklearn", "pandas")
def test_a_data_frame_has_a_column_for_each_input(models):
    import pandas

    frame = pandas.DataFrame({"b": [1, 2], "unused": "text", "a": [10, 20]})
    assert models["sum"].infer(frame)["y"].tolist() == [[11], [22]]
