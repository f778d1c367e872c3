"""Small TensorFlow 1 models."""

from contextlib import contextmanager

from workbench._base.tensorflow import import_tensorflow


@contextmanager
def session():
    v1 = import_tensorflow().compat.v1
    with v1.Graph().as_default(), v1.Session() as opened:
        yield v1, opened


def save_half_plus(folder, offset):
    """x / 2 + offset, with a signature of each kind."""
    with session() as (tf, opened):
        half, plus = tf.Variable(0.5), tf.Variable(float(offset))
        x, serialized = tf.placeholder(tf.float32, [None]), tf.placeholder(tf.string, [None])
        features = {
            "x": tf.FixedLenFeature([], tf.float32),
            "times": tf.FixedLenFeature([], tf.int64, 1),
            "word": tf.FixedLenFeature([], tf.string, "high"),
        }
        parsed = tf.parse_example(serialized, features)
        y = (half * parsed["x"] + plus) * tf.cast(parsed["times"], tf.float32)
        classes = tf.stack([parsed["word"], parsed["word"] + "?"], 1)
        made = tf.saved_model
        signatures = {
            "serving_default": made.predict_signature_def({"x": x}, {"y": half * x + plus}),
            "negate": made.predict_signature_def({"x": x}, {"y": -x}),
            "total": made.predict_signature_def({"x": x}, {"y": tf.reduce_sum(x)}),
            "regress": made.regression_signature_def(serialized, y),
            "classify": made.classification_signature_def(
                serialized, classes, tf.stack([y, -y], 1)
            ),
        }
        opened.run(tf.global_variables_initializer())
        builder = made.Builder(str(folder))
        builder.add_meta_graph_and_variables(opened, ["serve"], signatures)
        builder.save()


def freeze(file, build, as_text=False):
    with session() as (tf, opened):
        build(tf)
        tf.io.write_graph(opened.graph_def, str(file.parent), file.name, as_text=as_text)
    return file
