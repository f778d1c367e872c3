"""`add` with an ONNX model or a path. The guarantees that all kinds share are tested here too."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper, parser

import workbench as wb
from tests.models.python_backend.models import HEADER, NUMBERS
from tests.server.v1.graphs import freeze
from workbench._models.loading.planning import read_label_file
from workbench._models.repository.base_paths import read_model_list

X = np.float32([[1, 2], [3, 4]])
ADDER = """
from helper import AMOUNT

class TritonPythonModel:
    def execute(self, requests):
        x = pb.get_input_tensor_by_name(requests[0], "X").as_numpy()
        return [pb.InferenceResponse([pb.Tensor("Y", x + AMOUNT)])]
"""


def scaling(factor, kind="float"):
    graph = f"g ({kind}[N,2] X) => ({kind}[N,2] Y) {{ Y = Mul(X, factor) }}"
    model = parser.parse_model('<ir_version: 9, opset_import: ["" : 20]>' + graph)
    dtype = np.float32 if kind == "float" else np.int32
    model.graph.initializer.append(numpy_helper.from_array(np.full(2, factor, dtype), "factor"))
    return model


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_each_onnx_model_is_the_next_version_under_the_same_config(server):
    model = server.add("graph", scaling(2))
    assert model.infer(X)["Y"].tolist() == (2 * X).tolist()
    assert model.config["max_batch_size"] == 32
    text = "# mine\n" + model.config_text + 'default_model_filename: "net.onnx"\n'
    (server.repository / "graph/config.pbtxt").write_text(text)
    server.add("graph", scaling(3))
    assert (model.versions, model.config_text) == ([2], text)
    assert model.infer(X)["Y"].tolist() == (3 * X).tolist()


def test_a_file_brings_its_weights(server, tmp_path):
    file = tmp_path / "My Net.ONNX"
    onnx.save(scaling(4), file, save_as_external_data=True, location="w.bin", size_threshold=0)
    model = server.add("file", str(file))
    (tmp_path / "w.bin").unlink()
    assert server.load("file").infer(X)["Y"].tolist() == (4 * X).tolist()
    assert "not compared" in model.notices[0]
    with pytest.raises(wb.WorkbenchError, match=r"keeps its weights in 'w\.bin'"):
        server.add("file", file)


def test_a_file_brings_the_weights_of_its_constant_nodes(server, tmp_path):
    graph = scaling(4)
    factor = graph.graph.initializer.pop()
    graph.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["factor"], value=factor))
    file = tmp_path / "net.onnx"
    onnx.save(graph, file, save_as_external_data=True, size_threshold=0, convert_attribute=True)
    assert len(list(tmp_path.iterdir())) > 1
    assert server.add("constant", file).infer(X)["Y"].tolist() == (4 * X).tolist()


def test_a_version_that_the_policy_leaves_out_gets_a_note(server):
    model = server.add("pinned", scaling(2))
    model.apply(model.config_text + "version_policy { specific { versions: 1 } }")
    assert "does not serve version 2" in " ".join(server.add("pinned", scaling(3)).notices)


def test_a_folder_of_python_is_copied_and_onnx_can_replace_it(server, tmp_path):
    (tmp_path / "model.py").write_text(HEADER + ADDER)
    (tmp_path / "helper.py").write_text("AMOUNT = 5")
    with pytest.raises(wb.WorkbenchError, match=r"Write .*code/config\.pbtxt first"):
        server.add("code", tmp_path)
    (server.repository / "code").mkdir()
    config = NUMBERS.replace("dims: 1", "dims: 2") + "max_batch_size: 2\n"
    (server.repository / "code/config.pbtxt").write_text(config + "version_policy { all {} }")
    model = server.add("code", tmp_path)
    assert model.infer([[1, 2]])["Y"].tolist() == [[6, 7]]

    with pytest.raises(wb.WorkbenchError, match="still serves version 1"):
        server.add("code", scaling(2, "int32"))
    model.apply(config)
    assert server.add("code", scaling(2, "int32")).infer([[1, 2]])["Y"].tolist() == [[2, 4]]
    assert model.config_text == config.replace('"python"', '"onnxruntime"')


def test_what_is_refused_changes_nothing(server, tmp_path):
    model = server.add("kept", scaling(2))
    (tmp_path / "cut.onnx").write_bytes(scaling(3).SerializeToString()[:-9])
    (tmp_path / "notes.txt").touch()
    (tmp_path / "empty.onnx").touch()
    (tmp_path / "net.ckpt.meta").touch()
    onnx.save(scaling(3), tmp_path / "model.onnx")
    before = contents(server.repository)
    refused = [
        (scaling(3, "int32"), {}, "does not fit config.pbtxt"),
        (tmp_path / "cut.onnx", {}, "cut short"),
        (tmp_path / "notes.txt", {}, r"must end in one of .*\.onnx"),
        (tmp_path / "empty.onnx", {}, r"/empty\.onnx"),  # and not its staged copy
        (tmp_path / "net.ckpt.meta", {}, "run workbench convert"),
        (server.repository / "kept", {}, "holds versions; name one, such as .*kept/1"),
        (tmp_path / "gone.onnx", {}, "there is no file or folder"),
        (server.repository, {}, "holds none of"),
        (scaling(3), {"format": "savedmodel"}, "format= is for Keras"),
        (scaling(3), {"example": X}, "example= is for"),
        (7, {}, "not int"),
    ]
    for source, options, cause in refused:
        with pytest.raises(wb.WorkbenchError, match=cause):
            server.add("kept", source, **options)
    with pytest.raises(wb.WorkbenchError, match="cut short"):
        server.add("new", tmp_path / "cut.onnx")
    assert contents(server.repository) == before
    assert model.infer(X)["Y"].tolist() == (2 * X).tolist()


@pytest.mark.slow
def test_keras_files_and_savedmodels(server, tmp_path):
    import keras

    own = keras.Sequential([keras.Input((2,)), keras.layers.Dense(3)])
    own.save(tmp_path / "net.keras")
    server.add("keras", tmp_path / "net.keras")
    saved = server.repository / "keras/1/model.savedmodel"
    own.save(tmp_path / "net.h5")
    for path in (saved, saved / "saved_model.pb", saved.parent, tmp_path / "net.h5"):
        (answer,) = server.add("copy", path).infer(X).values()
        np.testing.assert_allclose(answer, own(X), rtol=1e-5, atol=1e-6)


@pytest.mark.slow
def test_a_frozen_graph(server, tmp_path):
    def double(tf):
        tf.multiply(tf.placeholder(tf.float32, [None, 2], "x"), 2, "twice")

    model = server.add("frozen", freeze(tmp_path / "frozen.pb", double))
    assert model.infer(X)["twice"].tolist() == (2 * X).tolist()


def test_a_scalar_input_needs_no_config(server):
    graph = "g (float[2] X, float k) => (float[2] Y) { Y = Mul(X, k) }"
    model = server.add(
        "scalar", parser.parse_model('<ir_version: 9, opset_import: ["" : 20]>' + graph)
    )
    assert model.infer({"X": X[0], "k": [3]})["Y"].tolist() == [3, 6]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_labels_and_model_lists_read_alike_in_any_marked_encoding(tmp_path, encoding):
    file = tmp_path / "text"
    file.write_text("cat\nnaïve\n", encoding, newline="\r\n")
    assert read_label_file(tmp_path, "text", 0) == ["cat", "naïve"]
    file.write_text('{"model_config_list": [{"name": "é", "base_path": "/m"}]}', encoding)
    assert read_model_list(file)[0][0].name == "é"
