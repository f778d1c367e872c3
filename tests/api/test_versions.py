"""Seeing the stored versions, and choosing which to serve."""

import json
import shutil

import pytest

import workbench as wb
from tests.server.runtime.models import scaling, write_onnx
from workbench._triton.config import parse

CONFIG = """# mine
platform: "onnxruntime_onnx"
max_batch_size: 8
input { name: "x" data_type: TYPE_FP32 dims: [2] }
output { name: "y" data_type: TYPE_FP32 dims: [2] }
version_policy { latest { num_versions: 1 } }
"""
PYTHON = """import triton_python_backend_utils as pb

class TritonPythonModel:
    def execute(self, requests):
        rows = [pb.get_input_tensor_by_name(each, "x").as_numpy() for each in requests]
        return [pb.InferenceResponse([pb.Tensor("y", 7 * x)]) for x in rows]
"""


@pytest.fixture
def scale(server):
    """Version N multiplies by N."""
    for version in (1, 2, 3):
        write_onnx(server.repository, "scale", scaling(version), CONFIG, version)
    return server.load("scale")


def factor(model, **options):
    return model.infer([[1, 1]], **options)["y"][0, 0]


def test_one_call_rolls_back_serves_several_and_returns_to_the_same_config(scale):
    assert scale.serve_versions(1).summary == "serving version 1"
    assert factor(scale) == 1
    scale.serve_versions([2, 1, 2])
    assert (scale.versions, factor(scale), factor(scale, version=1)) == ([1, 2], 2, 1)
    scale.serve_versions("all")
    assert scale.versions == [1, 2, 3]
    scale.serve_versions("latest")
    assert (scale.versions, parse(scale.config_text)) == ([3], parse(CONFIG))
    assert scale.config_text.startswith("# mine")


@pytest.mark.parametrize("choice", [[], 4, [1, 9], "1", "newest", True, 1.0, None])
def test_a_bad_choice_changes_nothing(scale, choice):
    with pytest.raises(wb.WorkbenchError, match=r"it has \[1, 2, 3\]|give a version number"):
        scale.serve_versions(choice)
    assert (scale.versions, scale.config_text) == ([3], CONFIG)


def test_each_version_has_its_own_reason_for_not_serving(server, scale):
    folder = server.repository / "scale"
    (folder / "2/model.onnx").unlink()
    (folder / "2/model.py").write_text(PYTHON)
    write_onnx(server.repository, "scale", scaling(4), config=None, version=4)
    assert [(each.format, each.reason) for each in scale.stored_versions] == [
        ("ONNX", "not selected by version_policy"),
        ("python", "config.pbtxt is for another format"),
        ("ONNX", ""),
        ("ONNX", "not loaded yet; reload the model to serve it"),
    ]
    status, second = (folder / "2/model.py").stat(), scale.stored_versions[1]
    assert second.size == len(PYTHON)
    assert second.saved.timestamp() == pytest.approx(status.st_mtime, abs=0.001)
    assert server.index().models[0]["versions"][1]["format"] == "python"


def test_the_config_follows_the_format_and_file_name_of_the_chosen_version(server, scale):
    folder = server.repository / "scale"
    (folder / "1/model.onnx").rename(folder / "1/net.onnx")
    (folder / "2/model.onnx").unlink()
    (folder / "2/model.py").write_text(PYTHON)
    with pytest.raises(wb.WorkbenchError, match="version 2 is python, version 3 is ONNX"):
        scale.serve_versions([2, 3])
    assert scale.config_text == CONFIG
    for version, expected in [(2, 7), (1, 1), (3, 3)]:
        scale.serve_versions(version)
        assert factor(scale) == expected


def test_a_trained_version_keeps_its_record_only_while_it_is_true(server):
    training = wb.mnist.train(epochs=1)
    model = server.add("digits", training)
    network = training.result()
    network.set_weights([0.5 * weights for weights in network.get_weights()])
    server.add("digits", network)
    records = [(each.network, each.accuracy) for each in model.stored_versions]
    assert records == [("tutorial", training.accuracy), (None, None)]

    folder = server.repository / "digits"
    shutil.copytree(folder / "1", folder / "3")
    assert model.stored_versions[2].accuracy == training.accuracy
    shutil.copytree(folder / "2", folder / "3", dirs_exist_ok=True)
    assert model.stored_versions[2].accuracy is None
    record = json.loads((folder / "1/training.json").read_text())
    for text in (json.dumps(record | {"version": 2}), "[]", "{"):
        (folder / "1/training.json").write_text(text)
        assert model.stored_versions[0].network is None


def test_the_notice_of_an_unserved_export_ends_when_it_is_served(server, scale):
    scale.serve_versions(1)
    server.add("scale", server.repository / "scale/2/model.onnx")
    assert "version_policy leaves version 4 unserved." in scale.notices
    (server.repository / "scale/config.pbtxt").write_text(CONFIG)
    assert server.load("scale").versions == [4]
    assert "unserved" not in str(scale.notices)
