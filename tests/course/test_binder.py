"""What the Binder files do once the package is installed."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.course.course import CHECKOUT, NOTEBOOKS

BINDER = CHECKOUT / "binder"


def start(prefix, *arguments, **variables):
    return subprocess.run(
        [BINDER / "start", sys.executable, *arguments],
        env=os.environ | {"NB_PYTHON_PREFIX": str(prefix)} | variables,
        capture_output=True,
        text=True,
    )


def test_a_failed_download_fails_the_build(tmp_path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        proxy = {"https_proxy": f"http://127.0.0.1:{deaf.getsockname()[1]}"}
        proxy |= {"no_proxy": "", "NO_PROXY": ""}
        step = start(tmp_path, BINDER / "prepare_mnist.py", WORKBENCH_MNIST_DIR="", **proxy)
    assert step.returncode == 1
    assert "MNIST could not be downloaded (the proxy did not connect)" in step.stderr


@pytest.mark.parametrize("app", ["LabApp", "JupyterNotebookApp"])
def test_it_opens_the_first_notebook(app):
    settings = json.loads((BINDER / "jupyter/jupyter_config.json").read_text())
    assert Path(settings[app]["default_url"]).parts[-2:] == NOTEBOOKS[0].parts[-2:]
