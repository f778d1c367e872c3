import gc
import logging
import os
import shutil
import subprocess
import sys
import textwrap
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from workbench._base.errors import LoadError, ModelError, RequestError
from workbench._base.tensorflow import _import_quietly, import_tensorflow
from workbench._models.backends.base import ModelSource, Placement
from workbench._models.backends.tensorflow.savedmodel import SavedModelBackend, _session_config
from workbench._triton.config import complete, parse
from workbench._triton.tensors import Signature, TensorSpec

BACKEND = SavedModelBackend()
X = np.arange(6, dtype=np.float32).reshape(3, 2)
WORDS = np.array([[b"dog"], [b"cat"], [b"\xff\x00"]], dtype=object)


@pytest.fixture(scope="module")
def tf():
    return import_tensorflow()


@pytest.fixture(scope="module")
def stored(tf, tmp_path_factory):
    """A model with a variable, a table filled from an asset, and several signatures."""
    folder = tmp_path_factory.mktemp("savedmodel")
    vocabulary = folder / "words.txt"
    vocabulary.write_text("cat\ndog\n")
    module = tf.Module()
    module.scale = tf.Variable([2.0, 3.0])
    module.table = tf.lookup.StaticHashTable(
        tf.lookup.TextFileInitializer(str(vocabulary), tf.string, -2, tf.int64, -1), -1
    )
    floats, texts = tf.TensorSpec([None, 2]), tf.TensorSpec([None, 1], tf.string)

    def both(x, word):
        return {"scaled": x * module.scale, "id": module.table[word], "shout": word + "!"}

    def trace(function, *specs):
        return tf.function(function, autograph=False).get_concrete_function(*specs)

    signatures = {
        "serving_default": trace(both, floats, texts),
        "scalars": trace(lambda x: {"sum": tf.reduce_sum(x), "text": tf.constant("hi")}, floats),
        "any_rank": trace(lambda x: {"y": -x}, tf.TensorSpec(None)),
        "complex": trace(lambda x: {"y": tf.complex(x, x)}, floats),
        "picky": trace(lambda x: {"y": tf.debugging.check_numerics(x, "bad x")}, floats),
    }
    tf.saved_model.save(module, str(folder / "1/model.savedmodel"), signatures)
    vocabulary.unlink()
    return folder


@pytest.fixture
def copy(stored, tmp_path):
    shutil.copytree(stored / "1", tmp_path / "1")
    return tmp_path


def source(folder, text="", **parameters):
    config = parse(
        'name: "m" backend: "tensorflow" default_model_filename: "model.savedmodel" ' + text
    )
    for key, value in parameters.items():
        config.parameters[key].string_value = value
    return ModelSource(folder, 1, config)


def load(folder, text="", *, gpu=None, **parameters):
    written = source(folder, text, **parameters)
    config = complete(written.config, BACKEND.describe(written))
    return BACKEND.load(ModelSource(folder, 1, config), Placement("m_0", gpu=gpu))


def load_unchecked(folder, outputs, **parameters):
    text = 'input {name: "x"}' + "".join(f'output {{name: "{name}"}}' for name in outputs)
    return BACKEND.load(source(folder, text, **parameters), Placement("m_0"))


def assert_answers(instance):
    outputs = instance.execute({"word": WORDS, "x": X})
    np.testing.assert_array_equal(outputs["scaled"], X * [2, 3])
    assert outputs["id"].tolist() == [[1], [0], [-1]]
    assert outputs["shout"].tolist() == [[b"dog!"], [b"cat!"], [b"\xff\x00!"]]


def test_describes_the_default_signature(stored):
    assert BACKEND.describe(source(stored)) == Signature(
        (TensorSpec("word", "BYTES", (-1, 1)), TensorSpec("x", "FP32", (-1, 2))),
        (
            TensorSpec("id", "INT64", (-1, 1)),
            TensorSpec("scaled", "FP32", (-1, 2)),
            TensorSpec("shout", "BYTES", (-1, 1)),
        ),
    )
    assert BACKEND.describe(source(stored, TF_SIGNATURE_DEF="any_rank")).inputs[0].shape is None


def test_the_direct_call_serves_variables_tables_and_strings(tf, stored, monkeypatch):
    monkeypatch.setattr(tf.compat.v1.Session, "make_callable", None)
    assert_answers(load(stored))
    assert tf.executing_eagerly()


def refuse(*_):
    raise TypeError("the arguments have changed")


@pytest.mark.parametrize("private_call", [None, refuse], ids=["absent", "refusing"])
def test_the_public_call_gives_the_same_answers(tf, stored, monkeypatch, private_call):
    if private_call is None:
        owner = next(c for c in tf.compat.v1.Session.__mro__ if c.__name__ == "BaseSession")
        monkeypatch.delattr(owner, "_make_callable_from_options")
    else:
        monkeypatch.setattr(tf.compat.v1.Session, "_make_callable_from_options", private_call)
    assert_answers(load(stored))


def test_a_config_may_list_only_some_outputs(stored):
    instance = load(stored, 'max_batch_size: 4 output {name: "id" data_type: TYPE_INT64 dims: 1}')
    assert list(instance.execute({"word": WORDS, "x": X})) == ["id"]


def test_tensors_that_only_the_server_sees_are_fed_and_fetched(stored):
    text = """input {name: "word"} output {name: "id"}
        sequence_batching { state { input_name: "x" output_name: "scaled" } }"""
    instance = BACKEND.load(source(stored, text), Placement("m_0"))
    np.testing.assert_array_equal(instance.execute({"word": WORDS, "x": X})["scaled"], X * [2, 3])
    with pytest.raises(RequestError, match="input 'word' is missing"):
        instance.execute({"x": X})


def test_scalars_come_back_as_arrays(stored):
    outputs = load_unchecked(stored, ["sum", "text"], TF_SIGNATURE_DEF="scalars").execute({"x": X})
    assert (outputs["sum"].shape, outputs["sum"].dtype, outputs["sum"]) == ((), np.float32, 15)
    assert (outputs["text"].dtype, outputs["text"].item()) == (object, b"hi")


def test_takes_read_only_unaligned_and_strided_inputs(stored):
    instance = load_unchecked(stored, ["y"], TF_SIGNATURE_DEF="any_rank")
    for x in (np.frombuffer(b"." + X.tobytes(), np.float32, offset=1), X.T, X[:0], X.copy()):
        before = x.copy()
        np.testing.assert_array_equal(instance.execute({"x": x})["y"], -before)
        np.testing.assert_array_equal(x, before)


def test_instances_load_and_run_on_any_thread(stored):
    with ThreadPoolExecutor(3) as pool:
        instances = list(pool.map(load, [stored] * 3))
        list(pool.map(assert_answers, reversed(instances)))


def save_graph(tf, folder, build, tags=("serve",), key="predict"):
    """Save a model as TensorFlow 1 did."""
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.float32, [None, 2])
        signature = v1.saved_model.predict_signature_def({"x": x}, build(x))
        session.run(v1.global_variables_initializer())
        builder = v1.saved_model.Builder(str(folder / "1/model.savedmodel"))
        builder.add_meta_graph_and_variables(session, tags, {key: signature} if key else {})
        builder.save()


@pytest.mark.skipif(sys.platform == "win32", reason="needs a named pipe")
def test_a_running_instance_releases_the_gil(tf, tmp_path):
    # The graph waits on a pipe that only another Python thread can fill.
    pipe = tmp_path / "pipe"
    save_graph(tf, tmp_path, lambda x: {"y": wait_for_reader(tf, x, pipe)})
    os.mkfifo(pipe)
    instance = load(tmp_path)
    running = threading.Thread(target=instance.execute, args=({"x": X},), daemon=True)
    running.start()
    assert pipe.read_bytes() == b"." * 2**20
    running.join()


def wait_for_reader(tf, x, pipe):
    with tf.control_dependencies([tf.io.write_file(str(pipe), b"." * 2**20)]):
        return tf.identity(x)


def test_serves_a_tensorflow_1_model_whose_outputs_repeat_tensors(tf, tmp_path):
    def build(x):
        y = x * tf.Variable(2.0)
        return {"a": y, "b": y, "same": x}

    save_graph(tf, tmp_path, build, tags=("serve", "gpu"))
    with pytest.raises(LoadError, match=r"no graph tagged 'serve'.*TF_GRAPH_TAG.*'serve,gpu'"):
        BACKEND.describe(source(tmp_path))
    outputs = load(tmp_path, TF_GRAPH_TAG="gpu, serve").execute({"x": X})
    np.testing.assert_array_equal([outputs[k] for k in ("a", "b", "same")], [2 * X, 2 * X, X])


def test_a_model_without_signatures_is_refused(tf, tmp_path):
    save_graph(tf, tmp_path, lambda x: {"y": x * tf.Variable(2.0)}, key=None)
    with pytest.raises(LoadError, match="no signature to serve"):
        BACKEND.describe(source(tmp_path))


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"TF_SIGNATURE_DEF": "nope"}, "no signature 'nope'.*: 'any_rank', .*'serving_default'$"),
        ({"TF_SIGNATURE_DEF": "__saved_model_init_op"}, "no signature"),
        ({"TF_SIGNATURE_DEF": "complex"}, "'y' has the type complex64"),
        ({"TF_NUM_INTRA_THREADS": "two"}, "TF_NUM_INTRA_THREADS.*whole number.*'two'"),
        ({"TF_NUM_INTER_THREADS": "-1"}, "TF_NUM_INTER_THREADS.*whole number"),
        ({"TF_NUM_INTRA_THREADS": "1000000"}, "from 0 to 1024"),
    ],
)
def test_bad_parameters_are_explained(stored, parameters, message):
    with pytest.raises(LoadError, match=message):
        BACKEND.describe(source(stored, **parameters))


@pytest.mark.parametrize(
    ("path", "content", "message"),
    [
        ("notes.txt", b"", "model.savedmodel is missing"),
        ("model.keras", b"PK\x03\x04", "model.keras is a Keras file.*server.add"),
        ("model.savedmodel/model.h5", b"\x89HDF", "model.h5 is a Keras file"),
        ("model.savedmodel", b"PK\x03\x04", "Keras file, not a SavedModel folder"),
        ("model.savedmodel", b"\x89HDF\r\n", "Keras file, not a SavedModel folder"),
        ("model.savedmodel", b"", "is a file, but a SavedModel is a folder"),
        ("saved_model.pb", b"", "move the SavedModel there from"),
        ("model.savedmodel/saved_model.pb", b"", "cut short"),
        ("model.savedmodel/saved_model.pbtxt", b"\xff {", "cut short"),
    ],
)
def test_a_wrong_file_is_explained(tmp_path, path, content, message):
    file = tmp_path / "1" / path
    file.parent.mkdir(parents=True)
    file.write_bytes(content)
    with pytest.raises(LoadError, match=message):
        BACKEND.describe(source(tmp_path))


@pytest.mark.parametrize(
    "pattern", ["saved_model.pb", "variables/*.index", "variables/*.data-*", "assets/*"]
)
def test_a_damaged_file_is_a_short_load_error(copy, pattern, capfd):
    [file] = (copy / "1/model.savedmodel").glob(pattern)
    if pattern == "assets/*":
        file.unlink()
    else:
        file.write_bytes(file.read_bytes()[:5])
    with pytest.raises(LoadError, match="export") as raised:
        load(copy)
    assert len(str(raised.value)) < 700
    assert capfd.readouterr() == ("", "")


def test_a_failing_graph_is_a_model_error_and_the_instance_lives_on(stored):
    instance = load(stored, TF_SIGNATURE_DEF="picky")
    with pytest.raises(ModelError, match=r"^TensorFlow failed: bad x : Tensor had NaN values$"):
        instance.execute({"x": X * np.nan})
    np.testing.assert_array_equal(instance.execute({"x": X})["y"], X)


def test_close_frees_the_session(stored):
    instance = load(stored)
    graph = weakref.ref(instance._session.graph)
    instance.close()
    instance.close()
    gc.collect()
    assert graph() is None
    with pytest.raises(ModelError, match="unloaded"):
        instance.execute({"word": WORDS, "x": X})


def test_a_gpu_instance_asks_for_its_gpu(tf, stored):
    assert len(BACKEND.gpus()) == len(tf.config.list_physical_devices("GPU"))
    instance = load(stored, gpu=0)
    assert instance._session.graph.get_operation_by_name("serving_default_x").device.endswith(
        "GPU:0"
    )
    assert_answers(instance)


@pytest.mark.parametrize(("level", "after"), [("INFO", "ERROR"), ("DEBUG", "DEBUG")])
def test_it_is_quiet_in_a_notebook_that_imported_keras_first(monkeypatch, caplog, level, after):
    import_tensorflow()
    monkeypatch.setattr(sys, "ps1", ">>> ", raising=False)
    caplog.set_level(level, "tensorflow")  # INFO is what TensorFlow itself sets there
    _import_quietly.__wrapped__()
    assert logging.getLevelName(logging.getLogger("tensorflow").level) == after


@pytest.mark.skipif(sys.platform != "linux", reason="reads thread names from /proc")
@pytest.mark.slow
def test_a_fresh_process_is_quiet_and_keeps_serving_and_training_threads_apart(stored):
    script = f"""
        import logging, pathlib, sys, time
        from concurrent.futures import ThreadPoolExecutor
        from tests.models.backends.test_savedmodel import *

        def compute_threads():
            time.sleep(0.2)  # a thread names itself once it runs
            names = pathlib.Path("/proc/self/task").glob("*/comm")
            return sum(not name.read_text().startswith("tf_") for name in names) - others

        sys.ps1 = ">>> "  # as in a notebook
        logging.getLogger("tf2onnx").setLevel(logging.DEBUG)
        assert "tensorflow" not in sys.modules
        with ThreadPoolExecutor(3) as pool:
            [tf] = set(pool.map(lambda _: import_tensorflow(), range(3)))
        assert logging.getLogger("tf2onnx").level == logging.DEBUG

        folder = pathlib.Path({str(stored)!r})
        others = 0
        others = compute_threads()
        first = load(folder)
        assert compute_threads() == 1, compute_threads()
        tf.config.threading.set_intra_op_parallelism_threads(3)
        tf.ones([2, 2]) @ tf.ones([2, 2])
        assert compute_threads() == 1 + 3, compute_threads()
        second = load(folder, TF_NUM_INTRA_THREADS="5", TF_NUM_INTER_THREADS="2")
        assert compute_threads() == 1 + 3 + 5, compute_threads()
        assert_answers(second)
        second.close()
        assert compute_threads() == 1 + 3, compute_threads()
        print("still shown", file=sys.stderr)
    """
    environment = {key: value for key, value in os.environ.items() if not key.startswith("TF_")}
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(script)],
        capture_output=True,
        text=True,
        env=environment,
        cwd=Path(__file__).parents[3],
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "still shown\n")


def test_square_brackets_in_the_path_are_named_as_the_cause(stored, server):
    shutil.copytree(stored, server.repository / "m[old]")
    with pytest.raises(LoadError, match="square brackets"):
        server.load("m[old]")


def test_a_gpu_session_takes_the_gpus_that_tf_config_chose(tf, monkeypatch):
    """The choice is made up, so this shows only that the options are handed on."""
    from tensorflow.python.eager.context import Context

    chosen = tf.compat.v1.GPUOptions(visible_device_list="1", allow_growth=True)
    monkeypatch.setattr(Context, "_compute_gpu_options", lambda self: chosen)
    assert _session_config(parse(""), Placement("m_0", gpu=0)).gpu_options == chosen
