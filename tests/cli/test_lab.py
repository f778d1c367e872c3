"""`workbench lab`, run from a built wheel outside the checkout."""

import json
import os
import socket
import subprocess
import sys
import time
import urllib.request
import zipfile
from urllib.parse import urlsplit

import pytest
from hatchling.builders.wheel import WheelBuilder

from tests.course.course import INDEX, NOTEBOOKS, copy_checkout
from tests.server.protocol.rig import eventually
from workbench._cli.lab import prepare

COURSE = [path.name for path in (INDEX, *NOTEBOOKS)]
FIRST = "notebooks/01-train-to-serve.ipynb"


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.fixture(scope="module")
def used_checkout(tmp_path_factory):
    """A copy of the checkout, in which someone has run the notebooks."""
    folder = copy_checkout(tmp_path_factory.mktemp("checkout"))
    (folder / "notebooks/lab-models").mkdir()
    (folder / "notebooks/lab-models/model.onnx").touch()
    return folder


@pytest.fixture(scope="module")
def installed(used_checkout, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    (wheel,) = WheelBuilder(str(used_checkout)).build(directory=str(folder), versions=["standard"])
    zipfile.ZipFile(wheel).extractall(folder / "site")
    return folder / "site"


def test_the_wheel_holds_every_file_and_no_working_copy(installed, used_checkout):
    packed = {str(path.relative_to(installed)) for path in installed.rglob("*") if path.is_file()}
    for path in (used_checkout / "workbench").rglob("*.*"):
        if path.suffix != ".pyc" and path.name != "top_level.py":  # that one is renamed
            assert str(path.relative_to(used_checkout)) in packed
    assert "workbench/_examples/model_repository/mnist/1/model.savedmodel/saved_model.pb" in packed
    assert "triton_python_backend_utils.py" in packed
    assert names_in(installed / "workbench/_examples/notebooks") == COURSE


def listens(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def test_it_copies_what_is_missing_and_opens_the_first_notebook(installed, tmp_path):
    mine = tmp_path / "course/model_repository/mnist/config.pbtxt"
    mine.parent.mkdir(parents=True)
    mine.write_text("# mine")
    environment = os.environ | {"PYTHONPATH": str(installed), "JUPYTER_TOKEN": "secret"}
    environment |= {f"JUPYTER_{kind}_DIR": str(tmp_path / kind) for kind in ("CONFIG", "RUNTIME")}
    command = [sys.executable, "-m", "workbench", "lab", "--port", "0", "course", "--no-browser"]
    log = tmp_path / "log"
    with log.open("w") as stream:
        lab = subprocess.Popen(command, cwd=tmp_path, env=environment, stderr=stream)
    try:
        while "is running at" not in log.read_text():
            assert lab.poll() is None, log.read_text()
            time.sleep(0.1)
        url = json.loads(next(tmp_path.glob("RUNTIME/jpserver-*.json")).read_text())["url"]
        eventually(lambda: listens(urlsplit(url).port))  # it logs that line just before it listens
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        opener.addheaders = [("Authorization", "token secret")]
        assert opener.open(url).url.rstrip("?").endswith(f"/lab/tree/{FIRST}")
        assert json.load(opener.open(f"{url}api/contents/{FIRST}"))["type"] == "notebook"
    finally:
        lab.terminate()
        lab.wait(30)
    assert mine.read_text() == "# mine"
    assert list(mine.parents[1].rglob("*")) == [mine.parent, mine]


def test_a_new_folder_gets_the_examples_and_keeps_later_edits(used_checkout, tmp_path, monkeypatch):
    monkeypatch.setattr("workbench._api.examples.examples_root", lambda: used_checkout)
    notebook = prepare(tmp_path / "new") / FIRST
    assert names_in(notebook.parent) == COURSE
    assert (tmp_path / "new/model_repository/mnist/1/model.savedmodel/saved_model.pb").exists()
    notebook.write_text("mine")
    prepare(tmp_path / "new")
    assert notebook.read_text() == "mine"
