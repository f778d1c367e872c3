"""Each backend's models are either carried or refused with a reason."""

import shutil
import zipfile

import numpy as np
import onnx
import onnx.parser
import pytest

import workbench as wb
from tests.deploy.models import ECHO, ECHO_CODE, EXAMPLES, contents, store
from tests.server.runtime.models import write_onnx
from workbench._base.tensorflow import import_tensorflow
from workbench._deploy import onnx_conversion
from workbench._deploy.export import export
from workbench._models.backends.base import NoHost
from workbench._models.backends.registry import Backends
from workbench._triton.config import parse

CARRIED = {"tensorflow", "onnxruntime", "tensorrt", "pytorch", "openvino", "dali", "python", "fil"}


def exported(root, **options):
    return export([root], root.parent / "out", "triton", **options)


def test_every_other_backend_is_refused_by_name(tmp_path):
    others = [each for each in Backends(NoHost()) if each.name not in {*CARRIED, "function"}]
    for backend in others:
        config = ECHO.replace("python", backend.name)
        store(tmp_path / "stored", backend.name, config, {f"1/{backend.filename}": ""})
    program = store(tmp_path / "stored", "program", ECHO.replace("python", "pytorch"), {"1/a": ""})
    with zipfile.ZipFile(program / "1/model.pt", "w") as archive:
        archive.writestr("model/models/model.json", "{}")
    with pytest.raises(wb.WorkbenchError, match="program: Triton reads a ") as refusal:
        exported(tmp_path / "stored")
    assert others
    for backend in others:
        assert f"{backend.name}: Triton's image has no {backend.name} backend" in str(refusal.value)


def test_a_saved_model_that_changes_itself_is_not_frozen(tmp_path):
    tf = import_tensorflow()
    counter = tf.Module()
    counter.total = tf.Variable(0.0)
    add = tf.function(lambda x: {"total": counter.total.assign_add(x[0])[None]})
    signature = add.get_concrete_function(tf.TensorSpec([1], name="x"))
    tf.saved_model.save(counter, str(tmp_path / "stored/counter/1/model.savedmodel"), signature)
    with pytest.raises(wb.WorkbenchError, match="counter: it changes its own variables"):
        exported(tmp_path / "stored")


def test_a_guessed_batch_axis_is_exported_only_if_its_rows_are_independent(tmp_path):
    graph = "g (float[N] x) => (float[N] y) { y = Softmax<axis = 0>(x) }"
    write_onnx(tmp_path / "stored", "softmax", graph, None)
    result = exported(tmp_path / "stored")
    assert not parse((result.repository / "softmax/config.pbtxt").read_text()).max_batch_size
    assert "not batched" in result.notes[0]


def test_onnx_that_is_too_new_for_the_image_is_converted_or_refused(tmp_path, monkeypatch):
    graph = onnx.parser.parse_model("""<ir_version: 14, opset_import: ["" : 27]>
        g (float[N, 2] x) => (float[N, 2] y) { y = Add(x, w) }""")
    graph.graph.initializer.append(onnx.numpy_helper.from_array(np.float32([1, 2]), "w"))
    version = store(tmp_path / "stored", "m", "max_batch_size: 4", {"1/training.json": "{}"}) / "1"
    (version.parent / ".config-history.json").write_text("{}")
    onnx.save(
        graph, version / "model.onnx", save_as_external_data=True, location="w", size_threshold=0
    )
    result = exported(tmp_path / "stored")
    copy = onnx.load(result.repository / "m/1/model.onnx")
    assert (copy.ir_version, copy.opset_import[0].version) == (13, 26)
    assert onnx.numpy_helper.to_array(copy.graph.initializer[0]).tolist() == [1, 2]
    assert "differ by at most 0" in result.notes[0]
    assert set(contents(result.repository)) == {"m/config.pbtxt", "m/1/model.onnx", "m/1/w"}

    # An operator that the image's runtime does not have.
    monkeypatch.setitem(onnx_conversion._OPSETS, "", 17)
    newer = """<ir_version: 9, opset_import: ["" : 20]>
        g (float[N, 2] x) => (float[N, 2] y) { y = Gelu(x) }"""
    onnx.save(onnx.parser.parse_model(newer), version / "model.onnx")
    with pytest.raises(
        wb.WorkbenchError, match=r"m: its file has .* opset 20.* cannot be converted"
    ):
        exported(tmp_path / "stored", overwrite=True)


def test_a_plan_travels_only_to_a_gpu(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "workbench._models.backends.tensorrt.backend.TensorRTBackend.gpus", lambda _: ()
    )
    config = ECHO.replace('backend: "python"', "")
    store(tmp_path / "stored", "m", config, {"1/model.plan": "engine"})
    with pytest.raises(wb.WorkbenchError, match="plan needs a GPU"):
        exported(tmp_path / "stored", gpu=False)
    result = exported(tmp_path / "stored")
    assert contents(result.repository)["m/1/model.plan"] == b"engine"
    assert "Copied unchecked" in result.notes[0]
    assert "driver: nvidia" in (result.path / "compose.yaml").read_text()


def test_a_packed_environment_travels_in_place_of_requirements(tmp_path):
    path = "$$TRITON_MODEL_DIRECTORY/env.tar.gz"
    config = ECHO + f'parameters {{ key: "EXECUTION_ENV_PATH" value {{ string_value: "{path}" }} }}'
    files = {"1/model.py": "import PIL\n" + ECHO_CODE, "env.tar.gz": "packed"}
    store(tmp_path / "stored", "m", config, files)
    result = exported(tmp_path / "stored")
    assert contents(result.repository)["m/env.tar.gz"] == b"packed"
    assert not (result.path / "requirements.txt").exists()


def test_a_bare_savedmodel_and_a_frozen_graph_become_onnx(tmp_path):
    root, tf = tmp_path / "stored", import_tensorflow()
    shutil.copytree(EXAMPLES / "mnist/1/model.savedmodel", root / "bare/3")
    with tf.Graph().as_default() as graph:
        tf.identity(2 * tf.compat.v1.placeholder(tf.float32, [None, 3], "x"), "x_out")
    frozen = store(root, "frozen", ECHO.replace("python", "tensorflow"), {"1/notes.txt": ""})
    (frozen / "1/model.graphdef").write_bytes(graph.as_graph_def().SerializeToString())
    result = exported(root)
    models = {name for name in contents(result.repository) if not name.endswith(".pbtxt")}
    assert models == {"bare/3/model.onnx", "frozen/1/model.onnx"}
    assert parse((result.repository / "bare/config.pbtxt").read_text()).max_batch_size == 4
    with wb.serve(result.repository, http_port=0, grpc_port=0, metrics_port=0) as server:
        assert server["frozen"].infer({"x": [[1, 2, 3]]})["x_out"].tolist() == [[2, 4, 6]]
        assert np.argmax(server["bare"].infer(wb.mnist.sample(4))["dense_1"][3]) == 3


@pytest.mark.extra("torch")
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript_is_copied(tmp_path):
    import torch

    config = ECHO.replace("python", "pytorch").replace('"x"', '"x__0"').replace("x_out", "y__0")
    folder = store(tmp_path / "stored", "m", config, {"notes.txt": ""})
    torch.jit.trace(torch.nn.ReLU(), torch.ones(1, 3)).save(folder / "1/model.pt")
    files = contents(exported(tmp_path / "stored").repository)
    assert files["m/1/model.pt"] == (folder / "1/model.pt").read_bytes()
    assert parse(files["m/config.pbtxt"].decode()).platform == "pytorch_libtorch"
