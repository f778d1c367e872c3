"""A real H2O node trains the models, and its own predictions are the answers."""

import importlib.metadata
import socket
import subprocess
import threading
from contextlib import suppress

import numpy as np
import pytest

import workbench as wb
from tests.models.backends.serving import inspected
from tests.models.tabular.tables import (
    AMOUNT,
    COLUMNS,
    SPECIES,
    X,
    assert_answers,
    first_rows,
    place,
)

pytestmark = pytest.mark.extra("h2o", "h2o", "jpype")


def two_free_ports():
    """H2O takes a port and the one after it."""
    while True:
        with socket.create_server(("127.0.0.1", 0)) as first, suppress(OSError):
            port = first.getsockname()[1]
            socket.create_server(("127.0.0.1", port + 1)).close()
            return port


@pytest.fixture(scope="module")
def h2o(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("h2o"), two_free_ports()
    (folder / "nodes").write_text(f"127.0.0.1:{port}\n")  # or it looks for others by multicast
    jar = importlib.metadata.distribution("h2o").locate_file("h2o/backend/bin/h2o.jar")
    command = ["java", "-Xmx512m", "-jar", jar]
    command += ["-ip", "127.0.0.1", "-web_ip", "127.0.0.1", "-port", str(port), "-nthreads", "2"]
    command += ["-flatfile", folder / "nodes", "-ice_root", folder]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as node:
        try:
            assert any(b"Cloud of size 1 formed" in line for line in node.stdout)
            threading.Thread(target=node.stdout.read, daemon=True).start()
            import h2o

            h2o.connect(url=f"http://127.0.0.1:{port}", verbose=False)
            h2o.no_progress()
            yield h2o
            h2o.connection().close()
        finally:
            node.kill()


def as_frame(h2o, columns):
    kinds = {name: "enum" if v.dtype == object else "real" for name, v in columns.items()}
    return h2o.H2OFrame({name: v.tolist() for name, v in columns.items()}, column_types=kinds)


def test_a_classifier_of_numbers_and_text_answers_as_h2o_does(server, h2o):
    own = h2o.estimators.H2OGradientBoostingEstimator(ntrees=3, min_rows=2, seed=1)
    own.train(y="y", training_frame=as_frame(h2o, COLUMNS | {"y": SPECIES}))
    own.download_mojo(str(place(server, "animals", "mojo.zip")))
    columns = {name: column.copy() for name, column in COLUMNS.items()}
    columns["colour"][2], columns["size"][5] = "blue", np.nan
    with pytest.warns(UserWarning, match="levels not trained on"):
        _, *rows = own.predict(as_frame(h2o, columns)).as_data_frame(use_pandas=False)
    labels, probabilities = [row[0] for row in rows], np.array([row[1:] for row in rows], float)
    model = server.load("animals")
    assert_answers(model, first_rows(columns), 1e-6, prediction=labels, probabilities=probabilities)


def test_a_regression_of_numbers_takes_a_matrix(server, h2o):
    frame = as_frame(h2o, {"a": X[:, 0], "b": X[:, 1], "c": X[:, 2], "y": AMOUNT})
    own = h2o.estimators.H2OGeneralizedLinearEstimator()
    own.train(y="y", training_frame=frame)
    own.download_mojo(str(place(server, "line", "mojo.zip")))
    _, *rows = own.predict(frame).as_data_frame(use_pandas=False)
    assert_answers(inspected(server, "line"), X, 1e-6, prediction=np.array(rows, float))


def test_a_damaged_file_is_named(server):
    place(server, "cut", "mojo.zip").write_bytes(b"PK\3\4")
    with pytest.raises(wb.WorkbenchError, match=r"cannot read .*mojo\.zip"):
        server.load("cut")
