import io
import json

import numpy as np
import onnx.parser
import pytest
from PIL import Image

import workbench as wb
from workbench._lab.load.inputs import build_requests
from workbench._triton.config.contract import Contract
from workbench._triton.samples import sample_picture
from workbench.mnist import normalize

ROWS = [[1.0, 2.0], [3.0, 4.0, 5.0], [6.0]]
GRAPH = """<ir_version: 8, opset_import: ["" : 17]>
    g (float[N, L] x) => (float[N, L] y) { y = Add(x, x) }"""
BERT = """<ir_version: 8, opset_import: ["" : 17]>
    g (int64[N, L] input_ids, int64[N, L] token_type_ids, int64[N, L] attention_mask)
      => (float[N, L] y) <float[2] table = {0.5, 1.5}> {
        ids = Add(input_ids, token_type_ids)
        kept = Mul(ids, attention_mask)
        y = Gather(table, kept)
    }"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with wb.serve(tmp_path_factory.mktemp("m"), http_port=0, grpc_port=0, metrics_port=0) as server:
        server.add("twice", onnx.parser.parse_model(GRAPH))
        yield server


def contract(max_batch_size, **inputs):
    batch = [-1] if max_batch_size else []
    listed = [{"name": n, "datatype": t, "shape": batch + d} for n, (t, *d) in inputs.items()]
    return Contract.from_metadata({"inputs": listed}, {"max_batch_size": max_batch_size})


@pytest.fixture(params=["rows", "dict", "arrays", "requests", "bare requests", "file", "frame"])
def uneven(request, tmp_path):
    if request.param == "frame":
        return pytest.importorskip("pandas").DataFrame({"label": [0, 1, 0], "x": ROWS})
    (file := tmp_path / "data.json").write_text(json.dumps({"data": [{"x": r} for r in ROWS]}))
    return {
        "rows": ROWS,
        "dict": {"x": ROWS},
        "arrays": [np.array([row]) for row in ROWS],
        "requests": [{"x": np.float32([row])} for row in ROWS],
        "bare requests": [{"x": row} for row in ROWS],
        "file": file,
    }[request.param]


def test_every_form_gives_the_same_requests(uneven):
    requests = build_requests(contract(4, x=("FP32", -1)), uneven)
    assert [request["x"].tolist() for request in requests] == [[row] for row in ROWS]


def test_every_form_is_compared_row_by_row(server, uneven):
    comparison = wb.compare_answers(server["twice"], lambda x: 3 * x, uneven)
    assert comparison.errors.tolist() == [2, 5, 6]
    assert comparison.outputs["y"].mean_error == pytest.approx(3.5)
    assert comparison.predictions is None
    assert "input 2" in comparison._repr_html_()


def test_a_probe_sends_the_first_request_of_every_form(server, uneven):
    probe = server["twice"].probe(uneven)
    assert probe["y"].tolist() == [[2, 4]]
    assert probe.notes == ["This is the first of 3 requests."]


def test_one_request_with_rows_of_different_lengths_is_told_to_pad(server):
    with pytest.raises(wb.WorkbenchError, match="rows differ in length; pad them"):
        server["twice"].infer(ROWS)


def test_an_answer_of_another_length_differs_even_if_it_ends_in_zeros():
    data = [{"x": np.float32([row])} for row in ([1, 0], [1, 2, 3])]
    comparison = wb.compare_answers(lambda x: x, lambda x: x[:, x[0] > 0], data)
    assert comparison.errors.tolist() == [np.inf, 0]


@pytest.mark.parametrize(
    ("max_batch_size", "declared", "data", "shape"),
    [
        (4, ("FP32", 2), np.ones((9, 2)), (1, 2)),
        (4, ("FP32", 2, 2, 1), np.ones((9, 2, 2)), (1, 2, 2, 1)),
        (4, ("BYTES", 1), ["some text"] * 9, (1, 1)),
        (32, ("BYTES", 1), ["some text"] * 9, (1, 1)),
        (0, ("BYTES", 1), ["some text"] * 9, (1,)),
        (0, ("FP32", 2), np.ones((9, 2)), (2,)),
        (0, ("FP32", 1, 2), np.ones((9, 2)), (1, 2)),
    ],
)
def test_each_of_many_rows_is_a_request(max_batch_size, declared, data, shape):
    requests = build_requests(contract(max_batch_size, x=declared), data)
    assert [request["x"].shape for request in requests] == [shape] * 9


def test_a_bad_row_is_named():
    with pytest.raises(wb.WorkbenchError, match=r"row 1: input 'x' is INT32.*0\.5"):
        build_requests(contract(4, x=("INT32", -1)), [[1], [2, 0.5]])


def test_probe_takes_the_first_request_and_infer_refuses_several(server):
    data = [{"x": row} for row in ROWS]
    assert server["twice"].probe(data).outputs["y"].tolist() == [[2, 4]]
    with pytest.raises(wb.WorkbenchError, match="sends one request"):
        server["twice"].infer(data)


def test_samples_suit_a_text_model(server):
    model = server.add("bert", onnx.parser.parse_model(BERT))
    probe, [request] = model.probe(), build_requests(model._panel_contract(), None)
    assert probe.error is None
    for inputs in (probe.inputs, request):
        assert model.infer(inputs)["y"].shape == (1, 16)
        assert inputs["attention_mask"].all()
        assert not inputs["token_type_ids"].any()


def test_a_picture_model_gets_a_picture():
    [request] = build_requests(contract(1, IMAGE=("BYTES", 1), png=("UINT8", -1)), None)
    assert normalize(request["IMAGE"][0, 0]).max() == 1
    assert Image.open(io.BytesIO(request["png"].tobytes())).format == "PNG"


def test_every_form_is_checked_against_a_reference(uneven):
    assert wb.check_inputs(uneven, ROWS).findings == []
    assert wb.check_inputs(ROWS, uneven).findings == []
    check = wb.check_inputs([[1, np.nan, 2], [np.inf]], uneven)
    assert [(each.kind, "1 NaN, 1 infinite" in each.message) for each in check.findings] == [
        ("nan", True)
    ]
    assert [row.tolist() for row in check.mended] == [[1, 0, 2], [0]]
    [finding] = wb.check_inputs(uneven, np.float32([[1, 2], [5, 6]])).findings
    assert "Row 1 has the shape [3], and the reference's rows have [2]" in finding.message


def test_a_file_needs_no_served_model(server, tmp_path):
    (file := tmp_path / "data.json").write_text(json.dumps({"data": [{"x": r} for r in ROWS]}))
    assert wb.compare_answers(lambda x: x, lambda x: 2 * x, file).errors.tolist() == [2, 5, 6]
    pipeline = server.add_pipeline("negated", [lambda x: -x], example=str(file))
    assert pipeline.infer([[1, 2, 3, 4]])["output"].tolist() == [[-1, -2, -3, -4]]


@pytest.fixture(scope="module")
def sizer(server):
    def width(INPUT):  # noqa: N803
        return np.array([[Image.open(io.BytesIO(each)).width] for each in INPUT.flat])

    return server.add("sizer", width, example=np.array([[sample_picture("")]], object))


def test_a_load_sends_a_picture_to_a_model_that_fails_on_words(sizer):
    run = sizer.start_load(1, seconds=0.05, warmup=0).result()
    assert (run.requests > 0, run.errors) == (True, 0)


def test_a_prediction_runs_such_a_model_on_a_picture(sizer):
    assert sizer._measured_model(None, None).requests[0]["INPUT"].item() == sample_picture("")


def test_a_model_that_takes_words_keeps_them(server):
    model = server.add("echo", lambda INPUT: INPUT, example=np.array([[b"a"]], object))  # noqa: N803
    assert model._measured_model(None, None).requests[0]["INPUT"].item().isalpha()


def test_a_pipeline_takes_an_example_of_more_rows_than_a_batch(server):
    pipeline = server.add_pipeline(
        "more", ["twice", lambda y: y + 1], example=np.ones((99, 2), "f")
    )
    assert pipeline.infer([[1, 2]])["output"].tolist() == [[3, 5]]


def test_functions_are_compared_on_a_data_frame_of_rows():
    frame = pytest.importorskip("pandas").DataFrame({"x": ROWS})
    assert wb.compare_answers(lambda x: x, lambda x: 2 * x, frame).errors.tolist() == [2, 5, 6]


@pytest.mark.slow
def test_an_export_samples_such_a_model_with_a_picture(server, sizer, tmp_path):
    assert "UNCHECKED" not in repr(server.export(tmp_path / "out", models=["sizer"]))


def test_requests_with_text_need_no_served_model():
    requests = [{"text": text, "x": [0.5, np.nan]} for text in ("one", "three")]
    check = wb.check_inputs(requests, {"text": ["a", "b"], "x": [[0, 1], [0.5, 0.2]]})
    assert [finding.kind for finding in check.findings] == ["nan"]
    assert "'text' is text, which is not checked." in check.unsure
    assert check.mended["text"].tolist() == [b"one", b"three"]


@pytest.mark.parametrize("form", ["requests", "frame"])
def test_a_table_with_text_needs_no_served_model(form):
    data = [{"text": "a", "x": 1.0}, {"text": "bb", "x": 2.0}]
    if form == "frame":
        data = pytest.importorskip("pandas").DataFrame(data)
    comparison = wb.compare_answers(lambda text, x: x, lambda text, x: 3 * x, data)
    assert comparison.errors.tolist() == [2, 4]
    assert wb.check_inputs(data, data).findings == []


def test_the_caption_of_a_picture_is_text():
    model = contract(1, image_caption=("BYTES", 1), query_image=("BYTES", 1))
    [request] = build_requests(model, None)
    assert request["image_caption"].item().isalpha()
    assert request["query_image"].item() == sample_picture("")
