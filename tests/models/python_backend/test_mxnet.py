"""Real MXNet, from the conda-pack archive that scripts/install-mxnet makes."""

import os
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests.models.python_backend.models import log_of
from tests.models.tabular.tables import assert_answers

pytestmark = pytest.mark.reference

DOCS = Path(__file__).parents[3] / "docs/reference/backends.md"
MAKE = """
import mxnet as mx, numpy as np
mx.random.seed(0)
net = mx.gluon.nn.HybridSequential()
net.add(mx.gluon.nn.Dense(8, activation="relu"), mx.gluon.nn.Dense(3))
net.initialize(mx.init.Normal(1))
net.hybridize()
x = np.random.default_rng(0).random((8, 4), np.float32)
np.savez("answers.npz", x=x, y=net(mx.nd.array(x)).asnumpy())
net.export("net")
"""


def example(holding):
    """The block of code in the docs that holds this text."""
    blocks = re.findall(r"```\w+\n(.*?)```", DOCS.read_text(), re.DOTALL)
    (block,) = [block for block in blocks if holding in block]
    return block


@pytest.fixture(scope="module")
def peers():
    folder = Path(os.environ.get("WORKBENCH_PEERS", ""))
    if not (folder / "mxnet.tar.gz").exists():
        pytest.skip("run scripts/install-mxnet FOLDER and set WORKBENCH_PEERS=FOLDER")
    return folder.absolute()


@pytest.fixture(scope="module")
def version(server, peers):
    """A version folder with MXNet's files, their ONNX export and MXNet's own answers."""
    folder = server.repository / "net/1"
    folder.mkdir(parents=True)
    code = MAKE + example("mx.onnx.export_model")
    subprocess.run([peers / "mxnet/bin/python", "-c", code], cwd=folder, check=True)
    return folder


def check_one_batch(model, version):
    answers = np.load(version / "answers.npz")
    (output,) = model.metadata()["outputs"]
    assert_answers(model, answers["x"], 1e-5, **{output["name"]: answers["y"]})


def test_mxnet_serves_from_its_own_environment(server, peers, version):
    (version.parent / "mxnet.tar.gz").symlink_to(peers / "mxnet.tar.gz")
    (version.parent / "config.pbtxt").write_text(example("EXECUTION_ENV_PATH"))
    report = "import sys; print('Python', sys.version[:4], 'and NumPy', np.__version__)\n"
    (version / "model.py").write_text(example("TritonPythonModel") + report)
    model = server.load("net")
    check_one_batch(model, version)
    assert "Python 3.10 and NumPy 1.23.5" in log_of(server, "net")


def test_mxnets_onnx_export_is_served(server, version):
    check_one_batch(server.add("exported", version / "model.onnx"), version)
