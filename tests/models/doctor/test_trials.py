"""What shows only when a model runs, or only on Triton."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import workbench as wb
from tests.models.backends.serving import tensor
from tests.models.doctor.patients import CONFIG, diagnose, onnx_model, store, with_changes
from workbench._base.errors import WorkbenchError

PAIRS = "max_batch_size: 2 dynamic_batching { max_queue_delay_microseconds: 200000000 }\n"
TENSORS = tensor("input", "x", [3]) + tensor("output", "y", [3])
ROW = np.float32([[1, 2, 3]])


def graph(*nodes, shape=("n", 3), **constants):
    ends = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)] for name in "xy"]
    weights = [numpy_helper.from_array(np.array(value), name) for name, value in constants.items()]
    steps = [helper.make_node(op, inputs.split(), [output]) for op, inputs, output in nodes]
    made = helper.make_graph(steps, "g", *ends, weights)
    return helper.make_model(made, ir_version=9, opset_imports=[helper.make_opsetid("", 17)])


RUNNING_SUM = graph(("CumSum", "x axis", "y"), axis=0)
FIRST_ROW = graph(
    ("Shape", "x", "shape"),
    ("Min", "shape most", "end"),
    ("Slice", "x start end", "y"),
    start=[0, 0],
    most=[1, 3],
)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    root = tmp_path_factory.mktemp("trials")
    with wb.serve(root, http_port=0, grpc_port=0, metrics_port=0) as server:
        yield server


def loaded(server, name, model, config):
    store(server.repository / name, {"1/model.onnx": model, "config.pbtxt": config})
    return server.load(name)


def twice_at_once(model):
    with ThreadPoolExecutor(2) as pool:
        return [pool.submit(model.infer, ROW) for _ in range(2)]


@pytest.mark.parametrize("choice", [0, 1])
def test_rows_that_depend_on_each_other_are_reported_and_each_option_parts_them(served, choice):
    model = loaded(served, f"sum{choice}", RUNNING_SUM, PAIRS + TENSORS)
    report = model.doctor()
    [finding] = report.findings
    assert (finding.severity, finding.line) == ("warning", 1)
    assert "changes with the other rows" in finding.message
    assert diagnose(served.repository / model.name).findings[0].message == finding.message
    assert model.statistics()["model_stats"][0]["execution_count"] == 0
    assert not report.fix().changes  # the user wrote it, so it is the user's choice
    assert report.fix(finding.fixes[choice]).findings == []
    assert [each.result()["y"].tolist() for each in twice_at_once(model)] == [ROW.tolist()] * 2


def test_one_row_for_many_requests_names_the_merging_and_a_way_out(served):
    model = loaded(served, "first", FIRST_ROW, PAIRS)
    said = str(twice_at_once(model)[0].exception())
    assert "dynamic_batching merged 2 requests" in said
    assert said.endswith("write max_batch_size: 1")
    report = model.doctor()
    [finding] = report.findings
    assert "Requests that are merged fail" in finding.message
    assert report.fix(finding.fixes[0]).findings == []
    assert [each.result()["y"].tolist() for each in twice_at_once(model)] == [ROW.tolist()] * 2


def test_dims_that_the_model_file_cannot_refute_are_found_by_a_trial(served):
    config = tensor("input", "x", [3]) + tensor("output", "y", [5])
    model = loaded(served, "any_rank", graph(("Neg", "x", "y"), shape=None), config)
    [finding] = model.doctor().findings
    assert finding.message.endswith("if the model is right, write dims: [ 3 ]")
    assert any("write dims: [ 3 ]" in notice for notice in model.notices)
    model.apply(with_changes(config, "[5]", "[3]"))
    assert model.doctor().findings == []


def test_a_batcher_without_a_batch_size_is_reported(tmp_path):
    config = tensor("input", "pixels", [-1, 3]) + tensor("output", "scores", [-1, 2])
    files = {"1/model.onnx": onnx_model(), "config.pbtxt": config + "dynamic_batching { }"}
    [finding] = diagnose(store(tmp_path / "m", files)).findings
    assert (finding.line, "merges nothing" in finding.message) == (3, True)


@pytest.mark.parametrize(
    ("file", "encoding", "newline", "words"),
    [
        (
            "config.pbtxt",
            "utf-16",
            "\r\n",
            "UTF-16; the workbench reads it, but Triton would refuse",
        ),
        ("config.pbtxt", "utf-8-sig", "\n", "byte-order mark; the workbench reads it, but Triton"),
        ("labels.txt", "utf-16", "\r\n", "garble every label"),
        ("labels.txt", "utf-8-sig", "\n", "into the first label"),
        ("labels.txt", "utf-8", "\r\n", "carriage return"),
    ],
)
def test_text_that_triton_misreads_is_saved_again(tmp_path, file, encoding, newline, words):
    config = with_changes(CONFIG, '"scores"', '"scores" label_filename: "labels.txt"')
    files = {"1/model.onnx": onnx_model(), "config.pbtxt": config, "labels.txt": "猫\nb\n"}
    folder = store(tmp_path / "m", files)
    (folder / file).write_text(files[file], encoding, newline=newline)
    report = diagnose(folder)
    [finding] = report.findings
    assert (finding.severity, finding.file) == ("warning", folder / file)
    assert words in finding.message
    assert report.fix().findings == []
    kept = newline if file == "config.pbtxt" else "\n"
    assert (folder / file).read_bytes() == files[file].replace("\n", kept).encode()

    (folder / file).write_text("# theirs", encoding)
    with pytest.raises(WorkbenchError, match="has changed since"):
        report.fix(finding.fixes[0])
