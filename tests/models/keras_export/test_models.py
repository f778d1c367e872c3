"""Every kind of Keras model, in both formats, against the live model."""

import logging

import numpy as np
import pytest

from tests.models.keras_export.serving import serve
from workbench._base.errors import WorkbenchError
from workbench._base.tensorflow import import_tensorflow
from workbench._models.adding.sources import export_keras
from workbench._triton.config import parse

both_formats = pytest.mark.parametrize("kind", ["savedmodel", "onnx"])
RANDOM = np.random.default_rng(0)


def floats(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


def logged(caplog):
    return [record.getMessage() for record in caplog.records]


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@both_formats
def test_dropout_and_batch_norm_are_in_inference_mode(keras, folder, kind, capfd, caplog, recwarn):
    layers = keras.layers
    model = keras.Sequential(
        [
            keras.Input((None, None, 1)),
            layers.RandomTranslation(0.2, 0.2),
            layers.Conv2D(3, 3, activation="gelu"),
            layers.BatchNormalization(moving_mean_initializer="ones"),
            layers.Dropout(0.5),
            layers.GlobalAveragePooling2D(),
        ]
    )
    exported = export_keras(model, folder, format=kind)
    assert capfd.readouterr() == ("", "")
    assert logged(caplog) == []
    assert [str(w.message) for w in recwarn if w.category is not DeprecationWarning] == []
    assert (exported.version, exported.path) == (1, folder.path / "1")
    assert (exported.path / f"model.{kind}").exists()
    assert exported.max_difference < 1e-4
    assert parse(folder.read_config()).input[0].dims == [-1, -1, 1]
    x = floats(2, 9, 7, 1)
    [y] = serve(folder, exported, {"random_translation_input": x}).values()
    assert_close(y, model(x, training=False))


@both_formats
def test_dict_inputs_of_strings_integers_and_floats(keras, folder, kind):
    layers = keras.layers
    word = keras.Input((1,), dtype="string", name="word")
    ids = keras.Input((3,), dtype="int32", name="ids")
    price = keras.Input((), name="price")
    index = layers.StringLookup(vocabulary=["cat", "dög"])(word)
    score = keras.ops.sum(layers.Embedding(5, 2)(ids), axis=(1, 2)) + price
    model = keras.Model({"word": word, "ids": ids, "price": price}, {"n": index, "score": score})
    exported = export_keras(model, folder, format=kind)
    inputs = {
        "word": np.array([["dög".encode()], [b"emu"]], dtype=object),
        "ids": np.int32([[0, 1, 2], [4, 4, 3]]),
        "price": floats(2),
    }
    outputs = serve(folder, exported, inputs)
    assert outputs["n"].tolist() == [[2], [0]]
    assert_close(outputs["score"], model(inputs)["score"])


@both_formats
def test_many_inputs_and_outputs_keep_their_places(keras, folder, kind):
    inputs = [keras.Input((1,)) for _ in range(11)]
    model = keras.Model(inputs, [x * (n + 1) for n, x in enumerate(inputs)])
    exported = export_keras(model, folder, format=kind)
    outputs = serve(folder, exported, {f"input_{n}": np.float32([[n]]) for n in range(1, 12)})
    assert [y.item() for y in outputs.values()] == [n * n for n in range(1, 12)]


@both_formats
def test_any_name_in_the_config_is_kept(keras, folder, kind):
    folder.path.mkdir()
    folder.write_config(
        f"""backend: "{"onnxruntime" if kind == "onnx" else "tensorflow"}" max_batch_size: 4
        input {{name: "gpu_0/Data In:0" data_type: TYPE_FP32 dims: 2}}
        output {{name: "OUTPUT__0/é:0" data_type: TYPE_FP32 dims: 1}}"""
    )
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    x = floats(3, 2)
    outputs = serve(folder, export_keras(model, folder), {"gpu_0/Data In:0": x})
    assert_close(outputs["OUTPUT__0/é:0"], model(x))


def test_a_subclassed_model_exports_once_it_is_called(keras, folder):
    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense, self.dropout = keras.layers.Dense(2), keras.layers.Dropout(0.9)

        def call(self, x, training=True):
            return self.dropout(self.dense(x), training=training)

    model, x = Net(), floats(3, 4)
    with pytest.raises(WorkbenchError, match=r"not built.*model\(batch\)"):
        export_keras(model, folder)
    model(x)
    outputs = serve(folder, export_keras(model, folder), {"input_1": x})
    assert_close(outputs["output_1"], model(x, training=False))


def test_text_goes_into_a_savedmodel_and_onnx_names_what_it_lacks(keras, folder, capfd, caplog):
    vectorize = keras.layers.TextVectorization(output_sequence_length=3, vocabulary=["a", "b"])
    model = keras.Sequential([keras.Input((1,), dtype="string", name="text"), vectorize])
    with pytest.raises(WorkbenchError, match='format="savedmodel"'):
        export_keras(model, folder, format="onnx")
    assert (capfd.readouterr(), logged(caplog)) == (("", ""), [])
    text = np.array([[b"B, a z"]], dtype=object)
    [ids] = serve(folder, export_keras(model, folder), {"text": text}).values()
    assert ids.tolist() == [[3, 2, 1]]


def test_names_may_differ_only_in_case_and_tables_may_sit_in_lists(keras, folder):
    tf = import_tensorflow()

    class Lookup(keras.layers.Layer):
        def __init__(self):
            super().__init__()
            pairs = tf.lookup.KeyValueTensorInitializer(np.int64([1]), np.int64([50]))
            self.tables = [tf.lookup.StaticHashTable(pairs, -1)]

        def call(self, x):
            return self.tables[0].lookup(x)

    upper, lower = (keras.Input((1,), dtype="int64", name=name) for name in "Xx")
    exported = export_keras(keras.Model([upper, lower], Lookup()(upper) - lower), folder)
    [y] = serve(folder, exported, {"X": np.int64([[1]]), "x": np.int64([[8]])}).values()
    assert y.item() == 42


def test_an_export_leaves_the_logs_quiet(keras, folder, caplog):
    export_keras(keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)]), folder)
    for name in ("absl", "tensorflow"):
        logging.getLogger(name).warning("noise")
    assert logged(caplog) == []


def test_the_optimizer_is_left_out(keras, folder):
    model = keras.Sequential([keras.Input((300,)), keras.layers.Dense(300)])
    model.compile("adam", "mse")
    model.optimizer.build(model.trainable_variables)
    export_keras(model, folder)
    assert sum(size for _, size in folder.files()) < 1.2 * 4 * model.count_params()


def test_a_random_output_is_exported_with_a_note(keras, folder):
    x = keras.Input((50,))
    model = keras.Model(x, {"noisy": keras.layers.Dropout(0.5)(x, training=True), "plain": x + 1})
    notes = " ".join(export_keras(model, folder).notes)
    assert "Only the shape of 'noisy'" in notes
    assert "plain" not in notes


def test_what_cannot_be_exported_is_explained(keras, folder):
    class Eager(keras.layers.Layer):
        def call(self, x):
            return x.numpy()

        def compute_output_shape(self, shape):
            return shape

    diverged = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, name="last")])
    diverged.set_weights([np.float32([[np.nan]]), np.float32([0])])
    sparse = keras.Input((2,), sparse=True, name="bag")
    steps = keras.Input(batch_shape=(1, 2, 1))
    for model, message in [
        ("model.keras", "expected a Keras 3 model, not a str"),
        (keras.Sequential([keras.layers.Dense(1)]), "not built"),
        (diverged, "'.*last/kernel' holds NaN.*lower learning rate"),
        (keras.Sequential([keras.Input((1,)), Eager()]), "cannot run as a graph"),
        (keras.Model(sparse, keras.layers.Dense(1)(sparse)), "'bag' is sparse"),
        (keras.Sequential([steps, keras.layers.SimpleRNN(1, stateful=True)]), "is stateful"),
    ]:
        with pytest.raises(WorkbenchError, match=message):
            export_keras(model, folder)
    assert not folder.path.exists()


def test_the_weights_are_copied_for_each_pass_only_after_one_has_failed(keras, folder, monkeypatch):
    from tf2onnx import graph, optimizer

    def fail(*_):
        raise ValueError("a pass went wrong")

    copies = []
    monkeypatch.setattr(graph.Graph, "__getstate__", lambda g: copies.append(1) or vars(g), False)
    model, x = keras.Sequential([keras.Input((2,), name="x"), keras.layers.Dense(3)]), floats(2, 2)
    export_keras(model, folder, format="onnx")
    assert not copies
    monkeypatch.setattr(optimizer.TransposeOptimizer, "optimize", fail)
    exported = export_keras(model, folder)
    assert copies
    assert_close(serve(folder, exported, {"x": x})["dense"], model(x))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["savedmodel", "onnx"])
def test_a_model_that_mixes_rows_is_not_batched(keras, server, kind):
    x = keras.Input([2])
    model = server.add("m", keras.Model(x, keras.layers.Softmax(axis=0)(x)), format=kind)
    [answer] = model.infer(np.ones((50, 2), np.float32)).values()
    np.testing.assert_allclose(answer.sum(0), 1, rtol=1e-5)
    assert any("not batched" in notice for notice in model.notices)
