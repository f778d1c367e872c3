"""A write that is killed or runs out of room, and files that cannot be read."""

import subprocess
import sys

import pytest

from tests.server.runtime.models import scaling, write_onnx
from workbench._base.errors import WorkbenchError

# Forks a writer for each call into C that the write makes, and kills it at that call. Prints what
# a server would then find. The process has no threads, so it is safe to fork.
KILLED_WRITES = """
import itertools, os, shutil, signal, sys
from pathlib import Path
from workbench._models.repository import Repository

folder = Repository(sys.argv[1]).model("m")

def export():
    with folder.new_version() as staged:
        for name in "ab":
            (staged.path / name).write_text("new")
        staged.config = "new"

def die_at(step):
    steps = itertools.count()
    def watch(frame, event, function):
        is_io = event == "c_call" and function.__name__ in {
            "open", "write", "close", "__exit__", "mkdir", "fsync", "rename", "replace", "chmod"
        }
        if is_io and next(steps) == step:
            os.kill(os.getpid(), signal.SIGKILL)
    sys.setprofile(watch)

for step in itertools.count():
    shutil.rmtree(folder.path, ignore_errors=True)
    (folder.path / "1").mkdir(parents=True)
    (folder.path / "1/a").write_text("old")
    folder.config_path.write_text("old")
    if not (pid := os.fork()):
        die_at(step)
        export() if sys.argv[2] == "export" else folder.write_config("new")
        os._exit(0)
    killed = os.waitpid(pid, 0)[1]
    print(*(f"{name}={(folder.path / name).read_text()}" for name, _ in folder.files()))
    if not killed:
        break
"""
OLD = "1/a=old config.pbtxt=old"
STATES = {
    "apply": [OLD, "1/a=old config.pbtxt=new"],
    "export": [OLD, *(f"1/a=old 2/a=new 2/b=new config.pbtxt={text}" for text in ("old", "new"))],
}


@pytest.mark.skipif(sys.platform == "win32", reason="it forks")
@pytest.mark.parametrize("write", ["apply", pytest.param("export", marks=pytest.mark.slow)])
def test_a_kill_at_any_step_of_a_write_leaves_every_file_whole(tmp_path, write):
    command = [sys.executable, "-c", KILLED_WRITES, tmp_path, write]
    found = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    assert list(dict.fromkeys(found)) == STATES[write]
    assert len(found) > 8


def cut_short(file):
    file.write_bytes(file.read_bytes()[:40])


def make_unreadable(file):
    """A link to itself, since permissions would not bind root."""
    file.unlink()
    file.symlink_to(file)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("2/model.onnx", cut_short),
        ("2/model.onnx", make_unreadable),
        ("config.pbtxt", make_unreadable),
    ],
)
def test_a_damaged_file_is_named_and_the_earlier_model_serves_on(server, name, damage):
    write_onnx(server.repository, "scale", scaling(2), 'backend: "onnxruntime"')
    model = server.load("scale")
    write_onnx(server.repository, "scale", scaling(3), None, version=2)
    damage(server.repository / "scale" / name)
    with pytest.raises(WorkbenchError, match=name):
        server.load("scale")
    assert model.infer([[1, 1]])["y"].tolist() == [[2, 2]]
    assert (model.state, name in model.reason) == ("READY", True)
