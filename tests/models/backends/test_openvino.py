import subprocess
import sys

import numpy as np
import onnx
import pytest

from tests.models.backends.serving import (
    FULL_BATCHES,
    in_one_batch,
    inspected,
    parameter,
    tensor,
    version_folder,
)
from tests.models.doctor.patients import onnx_model
from workbench import WorkbenchError
from workbench._models.backends.openvino import OpenVinoInstance, runtime

pytestmark = pytest.mark.extra("openvino")

X = np.random.default_rng(0).normal(size=(4, 3)).astype(np.float32)
WEIGHTS = np.random.default_rng(1).normal(size=(3, 20)).astype(np.float32)
ACCELERATED = (
    'optimization { execution_accelerators { cpu_execution_accelerator { name: "openvino" } } }'
)


def save(file, rows=-1, names=("scores",)):
    ov = runtime()
    x = ov.opset13.parameter([rows, 3], np.float32, name="x")
    y = ov.opset13.softmax(ov.opset13.matmul(x, WEIGHTS, False, False), 1)
    model = ov.Model([y], [x])
    model.output().get_tensor().set_names(set(names))
    ov.save_model(model, file, compress_to_fp16=False)
    return ov.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})


def test_ir_is_batched_and_answers_as_openvino(server):
    own = save(version_folder(server, FULL_BATCHES) / "model.xml")
    model = server.load("m")
    results = in_one_batch(model, [X[:1], X[1:]])
    np.testing.assert_allclose(np.concatenate([r["scores"] for r in results]), own(X)[0], atol=1e-6)
    assert model.config["backend"] == "openvino"
    assert model.notices == model.doctor().findings == []


@pytest.mark.parametrize(("names", "name"), [((), "output_0"), (("a", "b"), "b")])
def test_a_tensor_with_no_name_or_several(server, names, name):
    config = "max_batch_size: 4 " + tensor("output", name, [20])
    own = save(version_folder(server, config) / "model.xml", names=names)
    np.testing.assert_allclose(server.load("m").infer(X)[name], own(X)[0], atol=1e-6)


def test_a_fixed_batch_is_refused_unless_it_is_reshaped(server):
    config = FULL_BATCHES + tensor("input", "x", [3]) + tensor("output", "scores", [20])
    own = save(version_folder(server, config) / "model.xml", rows=1)
    with pytest.raises(WorkbenchError, match="fixed first axis"):
        server.load("m")
    version_folder(server, config + parameter("RESHAPE_IO_LAYERS", "YES"))
    scores = server.load("m").infer(X)["scores"]
    np.testing.assert_allclose(scores[3:], own(X[3:])[0], atol=1e-6)


def test_inspect_and_broken_files(server):
    folder = version_folder(server)
    own = save(folder / "net.xml")
    model = inspected(server)
    (folder / "net.bin").write_bytes(b"")  # what is served does not depend on the file
    np.testing.assert_allclose(model.infer(X)["scores"], own(X)[0], atol=1e-6)
    with pytest.raises(WorkbenchError, match="OpenVINO cannot read"):
        server.load("m")
    (folder / "net.bin").unlink()
    with pytest.raises(WorkbenchError, match=r"net\.bin is missing"):
        server.load("m")


def test_it_accelerates_an_onnx_model(server, monkeypatch):
    batches, execute = [], OpenVinoInstance.execute

    def spy(self, inputs):
        batches.append(len(inputs["pixels"]))
        return execute(self, inputs)

    monkeypatch.setattr(OpenVinoInstance, "execute", spy)
    onnx.save(onnx_model(), version_folder(server, FULL_BATCHES + ACCELERATED) / "model.onnx")
    model = server.load("m")
    results = in_one_batch(model, [X[:2], X[2:]])
    scores = np.concatenate([result["scores"] for result in results])
    np.testing.assert_allclose(scores, X @ np.ones((3, 2)), atol=1e-6)
    assert (batches[-1], model.notices) == (4, [])
    [block] = model.config["optimization"]["execution_accelerators"]["cpu_execution_accelerator"]
    assert block["name"] == "openvino"


def test_without_the_extra_onnx_runtime_serves_and_says_so(server, monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino", None)
    onnx.save(onnx_model(), version_folder(server, FULL_BATCHES + ACCELERATED) / "model.onnx")
    model = server.load("m")
    np.testing.assert_allclose(model.infer(X)["scores"], X @ np.ones((3, 2)), atol=1e-6)
    assert "[openvino]" in model.notices[0]


def test_its_telemetry_is_never_imported():
    code = """
from workbench._models.backends.openvino import runtime
import sys
runtime()
print(sys.modules["openvino.tools.ovc.telemetry_utils"].tm.__name__)
"""
    printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert printed == "openvino.tools.ovc.telemetry_stub\n"


def test_add_takes_an_ir_with_its_weights(server, tmp_path):
    own = save(tmp_path / "My net.xml")
    model = server.add("m", tmp_path / "My net.xml")
    np.testing.assert_allclose(model.infer(X)["scores"], own(X)[0], atol=1e-6)
    (tmp_path / "My net.bin").unlink()
    with pytest.raises(WorkbenchError, match=r"My net\.bin is missing"):
        server.add("m", tmp_path / "My net.xml")


def test_a_stateful_model_starts_fresh_and_is_not_batched(server):
    ov = runtime()
    x = ov.opset13.parameter([-1, 1], np.float32, name="x")
    count = ov.opset6.read_value(ov.opset13.constant(np.float32([0])), "count")
    counted = ov.opset13.add(count, np.float32([1]))
    y = ov.opset13.result(ov.opset13.add(x, counted))
    model = ov.Model([y], [ov.opset6.assign(counted, "count")], [x])
    ov.save_model(model, version_folder(server) / "model.xml")
    served = server.load("m")
    assert [next(iter(served.infer([[0]]).values())).item() for _ in range(3)] == [1, 2, 3]
    assert served.config["max_batch_size"] == 0
