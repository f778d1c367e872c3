"""`inspect` and the doctor on the kinds of file whose own tests do not ask them."""

import numpy as np
import pytest

from tests.models.backends.serving import inspected, version_folder
from workbench._base.tensorflow import import_tensorflow

X = np.arange(12, dtype=np.float32).reshape(4, 3)
Y = [0, 0, 1, 1]


def pickled(folder):
    import joblib
    from sklearn.tree import DecisionTreeClassifier

    joblib.dump(DecisionTreeClassifier().fit(X, Y), folder / "tree.pkl")


def boosted(folder):
    import xgboost

    settings = {"objective": "binary:logistic", "min_child_weight": 0}
    xgboost.train(settings, xgboost.DMatrix(X, Y)).save_model(folder / "model.json")


def frozen(folder):
    tf = import_tensorflow()
    with tf.Graph().as_default() as graph:
        rows = tf.compat.v1.placeholder(tf.float32, [None, 3], "rows")
        tf.cast(rows[:, :1] > 4, tf.int32, name="large")
    (folder / "net.graphdef").write_bytes(graph.as_graph_def().SerializeToString())


@pytest.mark.parametrize(
    "save",
    [
        pytest.param(pickled, marks=pytest.mark.extra("sklearn")),
        pytest.param(boosted, marks=pytest.mark.extra("xgboost")),
        frozen,
    ],
)
def test_inspect_writes_a_config_that_serves(server, save):
    save(version_folder(server))
    model = inspected(server)
    assert model.config["max_batch_size"] == 32
    assert Y in [output.ravel().tolist() for output in model.infer(X.tolist()).values()]
    assert model.doctor().ok
