import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper, parser

from workbench._base.errors import LoadError, ModelError, RequestError
from workbench._models.backends.base import ModelSource, Placement
from workbench._models.backends.onnx import OnnxBackend
from workbench._triton.config import complete, parse
from workbench._triton.tensors import Signature, TensorSpec

BACKEND = OnnxBackend()
X = np.arange(6, dtype=np.float32).reshape(3, 2)
WORDS = np.array([[b"dog"], ["é\0x".encode()], [b""]], dtype=object)


def build(graph):
    return parser.parse_model('<ir_version: 9, opset_import: ["" : 20]>' + graph)


def save(model, folder, path="model.onnx", **options):
    file = folder / "1" / path
    file.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, file, **options)
    return file


@pytest.fixture
def model():
    # Older exporters list their weights among the inputs, as `scale` is here.
    built = build("""
        g (float[N,2] x, string[N,1] word, float[2] scale) => (float[N,2] scaled, string[N,1] twice)
        { scaled = Mul(x, scale)  twice = StringConcat(word, word) }
    """)
    built.graph.initializer.append(numpy_helper.from_array(np.float32([2, 3]), "scale"))
    return built


@pytest.fixture
def stored(model, tmp_path):
    save(model, tmp_path)
    return tmp_path


def source(folder, text="", **parameters):
    config = parse('name: "m" backend: "onnxruntime" default_model_filename: "model.onnx" ' + text)
    for key, value in parameters.items():
        config.parameters[key].string_value = value
    return ModelSource(folder, 1, config)


def load(folder, text="", *, gpu=None, threads=1, **parameters):
    written = source(folder, text, **parameters)
    config = complete(written.config, BACKEND.describe(written))
    return BACKEND.load(ModelSource(folder, 1, config), Placement("m_0", gpu, threads))


def assert_answers(instance):
    outputs = instance.execute({"x": X, "word": WORDS})
    np.testing.assert_array_equal(outputs["scaled"], X * [2, 3])
    assert outputs["twice"].tolist() == (WORDS + WORDS).tolist()


def test_describes_tensors_and_leaves_out_initializers(stored):
    assert BACKEND.describe(source(stored)) == Signature(
        (TensorSpec("x", "FP32", (-1, 2)), TensorSpec("word", "BYTES", (-1, 1))),
        (TensorSpec("scaled", "FP32", (-1, 2)), TensorSpec("twice", "BYTES", (-1, 1))),
    )


def test_serves_numbers_and_strings_quietly(stored, capfd):
    assert_answers(load(stored))
    assert capfd.readouterr() == ("", "")


def test_a_config_may_list_only_some_outputs(stored):
    instance = load(stored, 'max_batch_size: 4 output {name:"scaled" data_type:TYPE_FP32 dims:2}')
    assert list(instance.execute({"x": X, "word": WORDS})) == ["scaled"]


def test_takes_read_only_unaligned_and_strided_inputs(tmp_path):
    save(build("g (float[N,M] x) => (float[N,M] y) { y = Neg(x) }"), tmp_path)
    instance = load(tmp_path)
    for x in (np.frombuffer(b"." + X.tobytes(), np.float32, offset=1).reshape(3, 2), X.T):
        np.testing.assert_array_equal(instance.execute({"x": x})["y"], -x)


def test_a_later_batch_does_not_overwrite_an_earlier_answer(stored):
    instance = load(stored)
    first = instance.execute({"x": X, "word": WORDS})["scaled"]
    instance.execute({"x": -X, "word": WORDS})
    instance.close()
    np.testing.assert_array_equal(first, X * [2, 3])


def test_bytes_that_are_not_text_are_the_senders_fault(stored):
    with pytest.raises(RequestError, match="'word' is not UTF-8"):
        load(stored).execute({"x": X[:1], "word": np.array([[b"\xff"]], dtype=object)})


def test_serves_a_folder_with_external_data(tmp_path):
    model = build("g (float[N,2] x) => (float[N,2] y) { y = Mul(x, scale) }")
    model.graph.initializer.append(numpy_helper.from_array(np.float32([2, 3]), "scale"))
    external = {"save_as_external_data": True, "location": "weights.bin", "size_threshold": 0}
    file = save(model, tmp_path, "model.onnx/model.onnx", **external)
    np.testing.assert_array_equal(load(tmp_path).execute({"x": X})["y"], X * [2, 3])
    (file.parent / "weights.bin").unlink()
    with pytest.raises(LoadError, match=r"weights\.bin"):
        load(tmp_path)


def test_an_output_that_is_no_tensor_can_be_left_out(tmp_path):
    graph = """g (float[N,2] x) => (float[N,2] y, seq(float[N,2]) list)
        { y = Neg(x)  list = SequenceConstruct(x) }"""
    save(build(graph), tmp_path)
    with pytest.raises(LoadError, match=r"'list' has the ONNX type seq.*list the others"):
        load(tmp_path)
    instance = load(tmp_path, 'max_batch_size: 4 output {name: "y" data_type: TYPE_FP32 dims: 2}')
    np.testing.assert_array_equal(instance.execute({"x": X})["y"], -X)


def test_threads_follow_the_placement_unless_parameters_say_otherwise(stored):
    options = load(stored, threads=2)._session.get_session_options()
    assert (options.intra_op_num_threads, options.execution_mode.name) == (2, "ORT_SEQUENTIAL")
    assert options.get_session_config_entry("session.intra_op.allow_spinning") == "0"
    instance = load(
        stored, intra_op_thread_count="3", inter_op_thread_count="4", execution_mode="1"
    )
    options = instance._session.get_session_options()
    assert (options.intra_op_num_threads, options.inter_op_num_threads) == (3, 4)
    assert options.execution_mode.name == "ORT_PARALLEL"
    assert_answers(instance)


@pytest.mark.parametrize(
    ("key", "value"), [("execution_mode", "2"), ("intra_op_thread_count", "1.5")]
)
def test_bad_parameters_are_explained(stored, key, value):
    with pytest.raises(LoadError, match=f"'{key}' must be a whole number.*'{value}'"):
        BACKEND.describe(source(stored, **{key: value}))


@pytest.mark.parametrize("keep", [0, 40], ids=["empty", "cut"])
def test_a_damaged_file_is_explained(stored, keep, capfd):
    file = stored / "1/model.onnx"
    file.write_bytes(file.read_bytes()[:keep])
    with pytest.raises(LoadError, match="cut short or is not an ONNX model"):
        load(stored)
    assert capfd.readouterr() == ("", "")


def test_a_missing_or_misnamed_file_is_explained(model, tmp_path):
    with pytest.raises(LoadError, match=r"model\.onnx is missing"):
        load(tmp_path)
    save(model, tmp_path, "resnet.onnx")
    with pytest.raises(LoadError, match=r'default_model_filename: "resnet\.onnx"'):
        load(tmp_path)


def test_an_unknown_operator_is_named(tmp_path):
    save(build("g (float[N] x) => (float[N] y) { y = Frobnicate(x) }"), tmp_path)
    with pytest.raises(LoadError, match="Frobnicate"):
        load(tmp_path)


def test_a_failing_graph_is_a_quiet_model_error(tmp_path, capfd):
    save(build("g (float[N,A] a, float[N,B] b) => (float[N,A] y) { y = Add(a, b) }"), tmp_path)
    with pytest.raises(ModelError, match=r"ONNX Runtime failed: .*Add"):
        load(tmp_path).execute({"a": X, "b": np.ones((3, 5), np.float32)})
    assert capfd.readouterr() == ("", "")


def test_every_listed_gpu_works_and_the_next_is_refused(stored, capfd):
    gpus = BACKEND.gpus()
    for gpu in gpus:
        assert_answers(load(stored, gpu=gpu))
    with pytest.raises(LoadError):
        load(stored, gpu=len(gpus))
    assert capfd.readouterr() == ("", "")


def test_serving_imports_no_other_framework_and_sends_no_telemetry(stored):
    script = f"""
        import os, pathlib, sys
        os.environ.pop("ORT_DISABLE_TELEMETRY", None)
        from workbench._models.backends.base import ModelSource, Placement
        from workbench._models.backends.onnx import OnnxBackend
        from workbench._triton.config import parse

        assert "onnxruntime" not in sys.modules
        config = parse('default_model_filename: "model.onnx"')
        source, backend = ModelSource(pathlib.Path({str(stored)!r}), 1, config), OnnxBackend()
        backend.describe(source), backend.gpus(), backend.load(source, Placement("m_0"))
        assert not {{"onnx", "tensorflow"}} & set(sys.modules)
        assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
    """
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(script)],
        capture_output=True,
        text=True,
        cwd=Path(__file__).parents[3],
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
