"""Building an ensemble from served models and functions."""

import numpy as np
import onnx.parser
import pytest

import workbench as wb

FREE = {"http_port": 0, "grpc_port": 0, "metrics_port": 0}
ROW = np.float32([[1, 2]])


def graph(text):
    return onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> {text}')


def times(factor, takes="x", gives="y"):
    return graph(
        f"g (float[N, 2] {takes}) => (float[N, 2] {gives}) <float k = {{{factor}}}> "
        f"{{ {gives} = Mul({takes}, k) }}"
    )


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with wb.serve(tmp_path_factory.mktemp("models"), **FREE) as running:
        running.add("double", times(2))
        running.add("triple", times(3))
        running.add("tenfold", times(10, "u", "v"))
        running.add(
            "square", graph("g (int64[N, L] ids) => (int64[N, L] sq) { sq = Mul(ids, ids) }")
        )
        yield running


def answers(model, inputs=ROW):
    return {name: array.tolist() for name, array in model.infer(inputs).items()}


def test_served_models_become_a_stored_ensemble_that_another_server_loads(server, tmp_path):
    chain = server.add_pipeline("chain", ["double", server["tenfold"]])
    assert answers(chain) == {"v": [[20, 40]]}
    assert chain.notices == ["'tenfold.u' reads 'double.y'."]
    server.export(tmp_path / "out", models=["chain"])
    with wb.serve(tmp_path / "out" / "model_repository", **FREE) as other:
        assert answers(other["chain"]) == {"v": [[20, 40]]}


def test_functions_that_share_a_parameter_name_are_chained_and_not_stored(server):
    steps = [lambda x: x + 1, lambda x: x * x, "double", np.negative]
    assert answers(server.add_pipeline("maths", steps, example=ROW)) == {"output": [[-8, -18]]}
    assert not (server.repository / "maths").exists()


def test_a_function_after_a_model_needs_no_example_and_a_second_call_replaces_it(server):
    assert answers(server.add_pipeline("top", ["double", lambda y: y.max(axis=1)])) == {
        "output": [[4]]
    }
    assert answers(server.add_pipeline("top", ["triple", lambda y: y.min(axis=1)])) == {
        "output": [[3]]
    }


@pytest.mark.parametrize("process", [False, True])
@pytest.mark.parametrize("used", ["inner", "inner_step2"])
def test_a_rebuild_that_would_break_another_ensemble_needs_force(tmp_path, process, used):
    with wb.serve(tmp_path, process=process, **FREE) as server:
        server.add("double", times(2))
        inner = server.add_pipeline("inner", ["double", lambda y: y + 1])
        server.add("tenfold", times(10, "u", "v"))
        outer = server.add_pipeline("outer", [used, "tenfold"])
        server.add_pipeline("inner", ["double", lambda y: y + 2])  # the same tensors
        before = answers(inner), answers(outer), inner.config_text
        assert before[0] == {"output": [[4, 6]]}

        steps = ["double", lambda y: y.astype("int64")]
        with pytest.raises(wb.WorkbenchError, match=r"(?s)'outer' would fail.*force=True"):
            server.add_pipeline("inner", steps)
        assert (answers(inner), answers(outer), inner.config_text) == before
        assert server.add_pipeline("inner", steps, force=True).infer(ROW)["output"].dtype == "int64"


def test_a_join_reads_its_branches_by_their_names_or_by_wires(server):
    def join(double, triple):
        return {"gap": triple - double}

    assert answers(server.add_pipeline("join", ["double", "triple", join])) == {"gap": [[1, 2]]}
    steps = ["double", "triple", lambda a, b: a - b]
    with pytest.raises(wb.WorkbenchError, match=r"not clear what 'step3\.a'.*wires="):
        server.add_pipeline("wired", steps)
    assert "wired" not in server
    assert "wired_step3" not in server
    wired = server.add_pipeline("wired", steps, wires={"a": "double.y", "step3.b": "triple"})
    assert answers(wired) == {"output": [[-1, -2]]}


def test_two_models_with_the_same_names_are_never_guessed_at(server):
    with pytest.raises(wb.WorkbenchError, match=r"nothing reads 'double\.y' or 'triple\.y'"):
        server.add_pipeline("two", ["double", "triple"])
    chained = server.add_pipeline("two", ["double", "triple"], wires={"triple.x": "double.y"})
    assert answers(chained) == {"y": [[6, 12]]}
    both = server.add_pipeline("two", ["double", "triple"], outputs={"a": "double", "b": "triple"})
    assert answers(both) == {"a": [[2, 4]], "b": [[3, 6]]}


@pytest.mark.parametrize("process", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_text_of_any_length_passes_through_a_pipeline_learnt_from_one_word(tmp_path, process):
    def tokenize(text):
        width = max(map(len, text.flat))
        ids = np.int64([list(each.ljust(width, b"\0")) for each in text.flat])
        return {"ids": ids, "mask": ids > 0}

    def count(same, mask, scale=2):
        return (mask * (same > 0)).sum(axis=1) * scale

    with wb.serve(tmp_path, process=process, **FREE) as server:
        server.add("copy", graph("g (int64[N, L] ids) => (int64[N, L] y) { y = Identity(ids) }"))
        pipeline = server.add_pipeline("letters", [tokenize, "copy", count], example="hi")
        assert answers(pipeline, ["a longer text", "abc"]) == {"output": [[26], [6]]}
        assert answers(pipeline, "four") == {"output": [[8]]}


def test_a_function_gets_an_unbatched_answer_as_one_row(server):
    server.add("flat", graph("g (float[2] a) => (float[2] b) { b = Neg(a) }"))
    pipeline = server.add_pipeline("after_flat", ["flat", lambda b: b.sum(axis=1)])
    assert answers(pipeline, [1, 2]) == {"output": [[-3]]}


def test_several_examples_show_which_axes_vary(server):
    examples = [{"picture": np.ones((1, size, 2), np.float32)} for size in (3, 5)]
    steps = [lambda picture: picture.sum(axis=1), "double"]
    pipeline = server.add_pipeline("sizes", steps, example=examples)
    assert pipeline.metadata()["inputs"][0]["shape"] == [-1, -1, 2]
    assert answers(pipeline, np.ones((1, 7, 2), np.float32)) == {"y": [[14, 14]]}


@pytest.mark.parametrize("example", [[[1, 2, 3], [4]], {"ids": [[1, 2, 3], [4]]}])
def test_rows_of_different_lengths_are_an_example(server, example):
    pipeline = server.add_pipeline("ragged", [lambda ids: ids + 1, "square"], example=example)
    assert answers(pipeline, [[1, 2]]) == {"sq": [[4, 9]]}
    with pytest.raises(wb.WorkbenchError, match="rows of different lengths"):
        server.add("ragged_function", lambda ids: ids, example=example)


@pytest.mark.extra("sklearn", "pandas")
def test_a_data_frame_with_a_column_for_each_input_is_an_example(server):
    import pandas as pd

    frame = pd.DataFrame({"a": ["x", "y"], "b": ["u", "v"], "label": [0, 1]}, index=[7, 3])
    pipeline = server.add_pipeline("columns", [lambda a, b: a + b], example=frame)
    assert answers(pipeline, frame) == {"output": [[b"xu"], [b"yv"]]}


def test_wires_call_a_repeated_model_what_its_trace_does(server):
    wires = {"double (2).x": "double (1)"}
    twice = server.add_pipeline("twice", ["double", "double"], wires=wires)
    assert answers(twice) == {"y": [[4, 8]]}
    assert list(twice.trace().steps) == ["double (1)", "double (2)"]


@pytest.mark.parametrize(
    ("name", "steps", "options", "message"),
    [
        ("bad", [], {}, "must be a list"),
        ("bad", ["double", 3], {}, "step 2 must be a function or a model"),
        ("bad", ["dubble"], {}, "no model 'dubble'"),
        ("bad", ["double", "square"], {}, r"takes 'ids' \(INT64.*nothing before it fits"),
        ("bad", ["double", "square"], {"wires": {"ids": "y"}}, "does not fit 'double.y'"),
        ("bad", ["double"], {"wires": {"z": "y"}}, "'z', which no step takes"),
        ("bad", ["double", "tenfold"], {"wires": {"u": "double.z"}}, "no tensor 'double.z'"),
        ("bad", ["double"], {"outputs": "z"}, "no tensor 'z'"),
        ("bad", ["double"], {"wires": ["x"]}, "wires must be a dict"),
        ("bad", ["double"], {"example": {"X": ROW}}, "no step reads the example's 'X'"),
        ("bad", [lambda x: np.float64(x), "double"], {"example": ROW}, "nothing before it fits"),
        ("bad", ["double", lambda y: np.float64(y), "tenfold"], {}, "nothing before it fits"),
        ("bad", ["square", lambda ids: ids], {}, r"not clear whether 'step2\.ids'.*'square\.sq'"),
        ("bad", [lambda x: x], {}, "example= must hold it"),
        ("double", ["triple"], {}, "did not write; choose another name"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(server, name, steps, options, message):
    before = list(server)
    with pytest.raises(wb.WorkbenchError, match=message):
        server.add_pipeline(name, steps, **options)
    assert list(server) == before
    assert answers(server["double"]) == {"y": [[2, 4]]}
