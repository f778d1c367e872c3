"""What `infer` makes of lists and data frames, for a model served here and a remote one."""

from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest

import workbench as wb
from tests.models.python_backend.models import write
from tests.server.protocol.rig import call
from tests.server.runtime.models import write_onnx
from tests.triton.client.plain_server import PlainServer
from workbench._models.backends.tabular.table import TabularBackend
from workbench._triton.casting import cast
from workbench._triton.config.contract import TABULAR_BACKENDS, Contract

TENSOR = {"name": "x", "datatype": "FP32", "shape": [1, 2]}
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


def test_only_the_first_call_asks_for_the_tensors(models, monkeypatch):
    model = models["sum"]
    model.infer({"a": [[1]], "b": [[2]]})
    monkeypatch.delattr(type(model).__base__, "_contract")
    monkeypatch.delattr(type(model), "_contract", raising=False)
    assert models["sum"].infer({"a": [[3]], "b": [[4]]})["y"].tolist() == [[7]]


def test_values_follow_a_change_of_the_tensors(served, models):
    for name, kind, value in (("x", "int32", 1), ("x", "float", 0.5), ("z", "int64", 3)):
        graph = f"g ({kind}[N, 1] {name}) => ({kind}[N, 1] y) {{ y = Neg({name}) }}"
        write_onnx(served.repository, "changing", graph)
        served.load("changing")
        assert models["changing"].infer([[value]])["y"].tolist() == [[-value]]
    with pytest.raises(wb.WorkbenchError, match="input 'z' is INT64, which cannot hold"):
        models["changing"].infer([[0.5]])


def test_a_request_that_is_refused_is_sent_once(models, monkeypatch):
    models["two"].infer([[1, 2]])
    sent, infer = [], models._client.infer
    monkeypatch.setattr(
        models._client, "infer", lambda *given, **named: sent.append(1) or infer(*given, **named)
    )
    with pytest.raises(wb.WorkbenchError, match="unexpected shape"):
        models["two"].infer([[1, 2, 3]])
    assert sent == [1]


def test_the_only_required_input_needs_no_name(models):
    assert models["optional"].infer([1, 2])["Y"].tolist() == [1, 2]
    with pytest.raises(wb.WorkbenchError, match=r"has the inputs \['a', 'b'\]; pass a dict"):
        models["sum"].infer([[1]])


@pytest.mark.parametrize(("version", "value"), [(1, 0.5), (1, 2**31), (2, 1e99)])
def test_a_value_that_the_type_cannot_hold_is_refused(models, version, value):
    with pytest.raises(wb.WorkbenchError, match="input 'x'"):
        models["two"].infer([[1, value]], version=version)


MASKED = np.ma.masked_equal(np.float32([[1, 2]]), 2)


@pytest.mark.parametrize(
    "given",
    [[[1, None]], np.array([[1, None]]), MASKED, list(MASKED), [[1, np.ma.masked]], {"x": MASKED}],
    ids=["list", "objects", "masked", "masked rows", "masked element", "by name"],
)
def test_a_missing_value_is_refused_with_its_place(models, given):
    for send in (models["two"].infer, models["two"].probe):
        with pytest.raises(wb.WorkbenchError, match=r"input 'x' has no value at \[0, 1\]"):
            send(given)


@pytest.mark.parametrize("typed", ["1,,2", "1; ;2", "[1, None]", "1 null"])
def test_a_gap_in_typed_values_is_not_closed_up(served, typed):
    with pytest.raises(wb.WorkbenchError, match=r"has no value at \[1\]"):
        served["two"].probe(typed)


@pytest.mark.parametrize("value", ["2", b"2", "nan", 2j, np.complex64(2j), np.datetime64(2, "s")])
def test_what_is_not_a_real_number_is_not_made_into_one(models, value):
    with pytest.raises(wb.WorkbenchError, match="input 'x'"):
        models["two"].infer([[value, value]])


def test_every_kind_of_real_number_is_taken(models):
    sent = [[Decimal("0.5"), Fraction(1, 4)], [2**70, float("nan")]]
    np.testing.assert_array_equal(
        models["two"].infer(sent)["y"], [[-0.5, -0.25], [-(2.0**70), np.nan]]
    )
    assert models["two"].infer(np.ma.array(np.float32([[1, 2]])))["y"].tolist() == [[-1, -2]]


def test_large_integers_stay_exact_beside_other_numbers():
    assert cast("x", "UINT64", [2**64 - 1, 1]).tolist() == [2**64 - 1, 1]
    assert cast("x", "INT64", [2**53 + 1, 1.0]).tolist() == [2**53 + 1, 1]
    for misfit in (-1, 0.5, Fraction(1, 2), float("nan"), 2**64):
        with pytest.raises(wb.WorkbenchError, match="cannot hold"):
            cast("x", "UINT64", [2**63, misfit])


@pytest.mark.parametrize("route", ["infer", "generate", ":predict", ":regress", "/"])
def test_json_null_is_refused_on_every_route(served, route):
    row = [1, None]
    path, fields = {
        "infer": ("/v2/models/two/infer", {"inputs": [TENSOR | {"data": row}]}),
        "generate": ("/v2/models/two/generate", {"x": row}),
        ":predict": ("/v1/models/two:predict", {"instances": [row]}),
        ":regress": ("/v1/models/two:regress", {"examples": [{"x": row}]}),
        "/": ("/", {"model_name": "two", "data": {"x": [row]}}),
    }[route]
    reply = call(served.http_url, "POST", path, fields)
    assert (reply.status, "input 'x' holds null" in reply.json["error"]) == (400, True)


def test_the_tabular_backends_are_all_listed(served):
    tabular = [
        each.name for each in served._core._runtime.backends if isinstance(each, TabularBackend)
    ]
    assert sorted(tabular) == list(TABULAR_BACKENDS)


@pytest.mark.extra("sklearn", "pandas")
def test_a_named_frame_is_never_matched_by_position_to_a_named_model(served, models):
    import pandas
    from sklearn.linear_model import LinearRegression

    people = pandas.DataFrame({"age": [20.0, 30, 50], "income": [9.0, 1, 4]})
    served.add("age", LinearRegression().fit(people, people["age"]))
    for frame in (pandas.DataFrame({"income": [100], "age": [30]}), pandas.DataFrame([[30, 100]])):
        assert models["age"].infer(frame)["prediction"].item() == pytest.approx(30)
    with pytest.raises(wb.WorkbenchError, match=r"lacks the columns \['age', 'income'\]"):
        models["age"].infer(pandas.DataFrame({"Income": [100], "Age": [30]}))


@pytest.mark.extra("sklearn", "pandas")
def test_none_means_missing_to_a_tabular_model(served, models):
    import pandas
    from sklearn.tree import DecisionTreeRegressor

    tree = DecisionTreeRegressor().fit([[1, 2], [1, 3], [1, np.nan]], [5, 6, 7])
    served.add("tree", tree)
    frame = pandas.DataFrame({"a": [1], "b": pandas.array([None], "Int64")})
    for given in ([[1, None]], np.array([[1, None]]), MASKED, frame):
        assert models["tree"].infer(given)["prediction"].tolist() == [[7]]
    assert models["tree"].probe([1, None])["prediction"].tolist() == [[7]]
    with pytest.raises(wb.WorkbenchError, match="input 'b' has no value"):
        models["sum"].infer(frame)


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_a_function_keeps_trailing_zeros(served, protocol):
    def padded(x):
        return {"raw": [[row[0] + b"\0"] for row in x], "text": [["é\0"] for _ in x]}

    model = served.add("padded", padded, example=[[b"a\0"]])
    result = model.infer([[b"\0"], [b"long\0\0"]], protocol=protocol)
    assert result["raw"].tolist() == [[b"\0\0"], [b"long\0\0\0"]]
    assert result["text"].tolist() == [["é\0".encode()]] * 2
    assert model.probe([b"b\0"])["raw"].tolist() == [[b"b\0\0"]]
    same = wb.compare_answers(model, padded, [[b"c\0"]], node_inputs=0)
    assert same.max_error == 0


@pytest.mark.parametrize(
    "spoiled",
    [[["a"], [None]], np.ma.masked_equal([["a"], ["b"]], "b"), [["a"], ["b", "c"]]],
    ids=["None", "masked", "uneven"],
)
def test_a_function_cannot_return_a_gap_as_text(served, spoiled):
    def answer(x):
        return spoiled if x.flat[0] == 99 else [["fine"]] * len(x)

    model = served.add("gaps", answer, example=[[1]])
    with pytest.raises(wb.WorkbenchError, match=r"output 'output' holds (None|a list)"):
        model.infer([[99], [1]])
    with pytest.raises(wb.WorkbenchError, match=r"output 'output' holds (None|a list)"):
        served.add("never", answer, example=[[99], [1]])


@pytest.mark.extra("sklearn", "pandas")
def test_a_data_frame_has_a_column_for_each_input(models):
    import pandas

    frame = pandas.DataFrame({"b": [1, 2], "unused": "text", "a": [10, 20]})
    assert models["sum"].infer(frame)["y"].tolist() == [[11], [22]]


def test_the_tensors_are_asked_for_again_after_any_failure(monkeypatch):
    with PlainServer() as plain, wb.connect(plain.endpoint.http_url) as connection:
        model = connection["echo"]
        model.infer([[1, 2]])
        echo, plain.answer = plain.answer, lambda request: (500, {"error": "no input x"})
        with pytest.raises(wb.WorkbenchError, match="no input x"):
            model.infer([[1, 2]])
        renamed = Contract.from_metadata({"inputs": [TENSOR | {"name": "z"}]}, {})
        monkeypatch.setattr(model, "_contract", lambda version: renamed)
        plain.answer = echo
        assert list(model.infer([[1, 2]])) == ["z"]


def test_a_remote_model_says_what_needs_a_server_of_your_own(served):
    with wb.connect(served.http_url) as connection:
        with pytest.raises(AttributeError, match=r"'simulate' needs .* wb\.serve"):
            connection["sum"].simulate(2)
        with pytest.raises(AttributeError, match="no attribute 'simulat'"):
            connection["sum"].simulat(2)
