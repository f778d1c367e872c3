"""TensorFlow models that change their own state, or never get it."""

from functools import partial

import numpy as np
import pytest

import workbench as wb
from workbench._base.errors import WorkbenchError
from workbench._base.tensorflow import import_tensorflow
from workbench._models.backends.tensorflow.sessions import changes_state

ONE = np.float32([1])


@pytest.fixture(scope="module")
def tf():
    return import_tensorflow()


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    root = tmp_path_factory.mktemp("state")
    with wb.serve(root, http_port=0, grpc_port=0, metrics_port=0) as server:
        yield server


def save(tf, server, name, state, function, config=None):
    module, folder = tf.Module(), server.repository / name
    module.state = state
    traced = tf.function(lambda x: {"y": function(x)}, autograph=False)
    signature = traced.get_concrete_function(tf.TensorSpec([None], name="x"))
    tf.saved_model.save(module, str(folder / "1/model.savedmodel"), signature)
    if config:
        (folder / "config.pbtxt").write_text(config)
    return server.load(name)


def counter(tf, server, name, config=None):
    calls = tf.Variable(0.0)
    return save(tf, server, name, calls, lambda x: calls.assign_add(1.0) * x, config)


def answers(model, count):
    return [model.infer(ONE)["y"].item() for _ in range(count)]


def instances(model):
    return model.config["instance_group"][0]["count"]


def on_state(model):
    return [each for each in model.doctor().findings if each.field == "instance_group"]


def test_a_counter_counts_its_requests_and_nothing_else(tf, served):
    model = counter(tf, served, "counter")
    assert answers(model, 4) == [1, 2, 3, 4]
    model.check(model.config_text)
    [finding] = on_state(model)
    assert "Triton would start two" in finding.message
    assert answers(model, 2) == [5, 6]

    stateless = save(tf, served, "counter", None, lambda x: -x)  # the same path, another answer
    assert instances(stateless) == 2


def test_written_instances_are_obeyed_and_reported(tf, served):
    model = counter(tf, served, "three", "instance_group { count: 3 }")
    assert instances(model) == 3
    [finding] = on_state(model)
    assert "each of its 3 instances keeps a state of its own" in finding.message
    model.doctor().fix(finding.fixes[0])
    assert (instances(model), on_state(model)) == (1, [])


def test_a_mutable_table_is_one_state(tf, served):
    table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, 0.0)

    def tally(x):
        keys = tf.zeros_like(x, tf.int64)
        table.insert(keys, table.lookup(keys) + 1)
        return table.lookup(keys)

    assert answers(save(tf, served, "table", table, tally), 4) == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("writes", "use"),
    [
        (False, lambda tf, v, x: v * x),
        (False, lambda tf, v, x: tf.tensor_scatter_nd_add(v, [[0]], x)),
        (False, lambda tf, v, x: tf.scatter_nd([[0]], x, [1])),
        (False, lambda tf, v, x: [v.assign(x), v * x][1]),  # a training step that is never run
        (True, lambda tf, v, x: v.assign(x)),
        (True, lambda tf, v, x: tf.compat.v1.scatter_add(v, [0], x)),
        (True, lambda tf, v, x: v[:1].assign(x)),
    ],
)
@pytest.mark.parametrize("resource", [True, False])
def test_only_a_write_that_an_output_needs_counts(tf, writes, use, resource):
    with tf.Graph().as_default() as graph:
        variable = tf.compat.v1.Variable([0.0], use_resource=resource)
        output = tf.identity(use(tf, variable, tf.compat.v1.placeholder(tf.float32, [1])))
    assert changes_state(graph.as_graph_def(), [output.name]) is writes


def test_a_model_that_draws_random_numbers_repeats_no_draw(tf, served):
    model = save(tf, served, "noisy", None, lambda x: tf.random.normal(tf.shape(x), seed=1))
    assert instances(model) == 1
    assert len(set(answers(model, 6))) == 6


def test_a_write_in_a_branch_counts(tf, served):
    best = tf.Variable([0.0])
    model = save(
        tf, served, "best", best, lambda x: tf.cond(x > best, lambda: best.assign(x), lambda: x)
    )
    assert instances(model) == 1


def test_a_keras_model_from_saved_model_save_is_refused_until_it_is_exported(tf, served):
    import keras

    net = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    path, x = served.repository / "keras/1/model.savedmodel", np.ones((1, 2), np.float32)
    tf.saved_model.save(net, str(path))
    with pytest.raises(WorkbenchError, match=r"Keras 3.*model\.export\(path\)"):
        served.load("keras")
    report = served["keras"].doctor()
    assert (served["keras"].state, report.ok) == ("UNAVAILABLE", False)
    assert repr(report).count("model.export") == 1
    net.export(path, verbose=False)
    [y] = served.load("keras").infer(x).values()
    np.testing.assert_allclose(y, net(x), atol=1e-6)


def test_a_table_that_nothing_fills_is_refused_until_it_has_its_main_op(tf, served):
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.int64, [1])
        pairs = tf.lookup.KeyValueTensorInitializer([1], [7], tf.int64, tf.int64)
        y = v1.lookup.StaticHashTable(pairs, -1).lookup(x)
        signature = v1.saved_model.predict_signature_def({"x": x}, {"y": y})
        for name, main_op in (("unfilled", None), ("filled", v1.tables_initializer())):
            builder = v1.saved_model.Builder(str(served.repository / name / "1"))
            builder.add_meta_graph_and_variables(
                session, ["serve"], {"serving_default": signature}, main_op=main_op
            )
            builder.save()
    with pytest.raises(WorkbenchError, match=r"main_op=tf\.compat\.v1\.tables_initializer\(\)"):
        served.load("unfilled")
    assert served.load("filled").infer([1])["y"].tolist() == [7]


def test_a_scalar_input_is_served_with_a_warning_of_triton(tf, served):
    signature = tf.function(lambda x: {"y": x[None]}).get_concrete_function(tf.TensorSpec([]))
    tf.saved_model.save(
        tf.Module(), str(served.repository / "scalar/1/model.savedmodel"), signature
    )
    model = served.load("scalar")
    assert answers(model, 1) == [1]
    assert "input 'x' is a scalar" in repr(model.doctor())


@pytest.mark.slow
@pytest.mark.parametrize("training", [False, True])
def test_a_dropout_seed_counts_as_state_only_if_its_mask_is_used(tf, served, training, tmp_path):
    layers, pixels = tf.keras.layers, tf.keras.Input((5, 2))
    network = tf.keras.Model(pixels, layers.LSTM(3, dropout=0.2)(pixels, training=training))
    name = f"lstm_{training}"
    if training:
        archive = tf.keras.export.ExportArchive()
        archive.track(network)
        draw = partial(network, training=True)
        archive.add_endpoint("serve", lambda x: draw(x), [tf.TensorSpec([None, 5, 2])])
        archive.write_out(str(served.repository / name / "1/model.savedmodel"), verbose=False)
    model = served.load(name) if training else served.add(name, network)
    assert model.config["max_batch_size"] == (0 if training else 32)
    if not training:
        assert served.export(tmp_path / "out", models=[name]).repository.exists()
