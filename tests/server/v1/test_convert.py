"""`workbench convert`."""

import json
import shlex

import numpy as np
import pytest

from tests.server.v1.graphs import freeze, session
from tests.server.v1.test_tensorflow import scores
from workbench._cli import main
from workbench._models.adding.importers import graph

pytestmark = pytest.mark.slow
X = np.float32([[1, 2], [-1, 0.5]])


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """Each source's file, and the framework's own answer for X."""
    folder = tmp_path_factory.mktemp("sources")
    answers = {}
    with session() as (tf, _):
        scores(tf)
        config = tf.ConfigProto(allow_soft_placement=True)
        answers["frozen.pb"] = tf.Session(config=config).run("net/scores:0", {"input:0": X})
    freeze(folder / "frozen.pb", scores)
    with session() as (tf, opened):
        x, keep = tf.placeholder(tf.float32), tf.placeholder(tf.float32, name="keep_prob")
        labels, weights = tf.placeholder(tf.float32), tf.Variable(np.ones((2, 3), np.float32))
        logits = tf.matmul(tf.nn.dropout(x, rate=1 - keep), weights, name="logits")
        step = tf.train.AdamOptimizer(0.1).minimize(tf.reduce_sum(tf.square(logits - labels)))
        opened.run(tf.global_variables_initializer())
        opened.run(step, {x: X, keep: 1, labels: [[9, 0, 9]] * 2})
        answers["net.ckpt"] = opened.run(logits, {x: X, keep: 1})
        tf.train.Saver().save(opened, str(folder / "net.ckpt"))
    return folder, answers


@pytest.fixture
def convert(sources, server, capsys):
    def run(source, flags=""):
        folder = server.repository / "m"
        code = main(["convert", str(sources[0] / source), str(folder), *shlex.split(flags)])
        return code, "".join(capsys.readouterr())

    return run


CHECKPOINT = "--input image=Placeholder --output scores=logits --shape image=-1,2 --set keep_prob=1"


@pytest.mark.parametrize("kind", ["savedmodel", "onnx"])
@pytest.mark.parametrize(
    ("source", "flags"),
    [("frozen.pb", "--input image --output scores=net/scores:0"), ("net.ckpt", CHECKPOINT)],
    ids=["frozen", "checkpoint"],
)
def test_a_graph_is_served_under_the_given_names(convert, sources, server, source, flags, kind):
    code, printed = convert(source, f"{flags} --format {kind}")
    assert (code, "differ from the source's" in printed) == (0, True), printed
    assert (server.repository / f"m/1/model.{kind}").exists()
    answer = server.load("m").infer({"image": X})["scores"]
    np.testing.assert_allclose(answer, sources[1][source], rtol=1e-5)


@pytest.mark.parametrize("kind", ["savedmodel", "onnx"])
def test_a_graph_that_mixes_rows_is_not_batched_under_any_name(convert, sources, server, kind):
    def centred(tf):
        x = tf.placeholder(tf.float32, [None, 2], "x")
        tf.subtract(x, tf.reduce_mean(x, 0), "y")

    freeze(sources[0] / "centred.pb", centred)
    code, printed = convert("centred.pb", f"--input in=x:0 --output lambda=y --format {kind}")
    assert (code, "not batched" in printed) == (0, True), printed
    rows = np.float32([[0, 0]] * 50 + [[2, 2]] * 50)
    np.testing.assert_allclose(server.load("m").infer({"in": rows})["lambda"], rows - 1)


@pytest.mark.parametrize(("source", "kind"), [("a.h5", "savedmodel"), ("a.keras", "onnx")])
def test_a_keras_file(convert, sources, server, source, kind):
    import keras

    x = keras.Input([2])
    model = keras.Model(x, [keras.layers.Dense(3, name=name)(x) for name in "ab"])
    model.compile("adam", "mse")
    model.save(sources[0] / source)
    assert "give one --output for each" in convert(source, "--output only")[1]
    code, printed = convert(source, f"--input in --output scores=b --format {kind}")
    assert code == 0, printed
    answer = server.load("m").infer({"in": X})
    np.testing.assert_allclose([answer["a"], answer["scores"]], model(X), rtol=1e-4, atol=1e-6)


def test_the_settings_that_only_keras_2_has_are_dropped_if_harmless(convert, sources, server):
    import h5py
    import keras

    def save(time_major):
        model.save(sources[0] / "old.h5")
        with h5py.File(sources[0] / "old.h5", "r+") as file:
            written = json.loads(file.attrs["model_config"])
            *_, depthwise, recurrent = written["config"]["layers"]
            depthwise["config"]["groups"] = 1
            recurrent["config"]["layer"]["config"]["time_major"] = time_major
            file.attrs["model_config"] = json.dumps(written)

    layers = [keras.layers.DepthwiseConv1D(1), keras.layers.Bidirectional(keras.layers.GRU(2))]
    model = keras.Sequential([keras.Input([2, 2]), *layers])
    save(time_major=True)
    assert "time_major" in convert("old.h5")[1]
    save(time_major=False)
    code, printed = convert("old.h5", "--output y")
    assert code == 0, printed
    np.testing.assert_allclose(server.load("m").infer(X[None])["y"], model(X[None]), atol=1e-5)


def test_later_versions_keep_tensorflow_servings_layout(convert, server):
    assert convert("frozen.pb", "--layout tensorflow-serving")[0] == convert("frozen.pb")[0] == 0
    found = sorted(path.relative_to(server.repository) for path in server.repository.rglob("*.pb*"))
    assert list(map(str, found)) == ["m/1/saved_model.pb", "m/2/saved_model.pb"]


def test_a_keras_model_added_to_that_layout_keeps_its_clients_names(convert, server):
    import keras

    assert convert("frozen.pb", "--input x --output y --layout tensorflow-serving")[0] == 0
    model = keras.Sequential([keras.Input([2]), keras.layers.Dense(2)])
    np.testing.assert_allclose(server.add("m", model).infer({"x": X})["y"], model(X), rtol=1e-4)


def test_a_result_that_differs_from_the_source_is_not_kept(convert, server, monkeypatch):
    run = graph.Graph.run
    monkeypatch.setattr(
        graph.Graph, "run", lambda *given: {n: y + 0.1 for n, y in run(*given).items()}
    )
    code, printed = convert("frozen.pb")
    assert (code, "differs by 0.1" in printed) == (1, True), printed
    assert not list(server.repository.iterdir())


@pytest.mark.parametrize(
    ("source", "flags", "phrase"),
    [
        ("absent.pb", "", "there is no model at"),
        ("checkpoint", "", "is not a GraphDef"),
        ("frozen.pb", "--output y=net/score", "did you mean 'net/scores'"),
        ("frozen.pb", "--input x --output x --format onnx", "would be called 'x'"),
        ("frozen.pb", "--shape input=1x2", "write it like -1,28,28"),
        ("net.ckpt.meta", "", "The last layers are 'logits'"),
        (".", "--output logits", "--shape Placeholder="),
        ("net.ckpt.index", "--set keep=1", "no placeholder 'keep'"),
        ("net.ckpt", "--set keep_prob=all", "cannot be set to 'all'"),
    ],
)
def test_a_wrong_call_is_explained_and_writes_nothing(convert, server, source, flags, phrase):
    code, printed = convert(source, flags)
    assert (code, phrase in printed) == (1, True), printed
    assert not list(server.repository.iterdir())
