import importlib.metadata
import shlex
import sys
import tomllib
from pathlib import Path

import pytest

from workbench._base import frameworks
from workbench._models.backends.base import NoHost
from workbench._models.backends.registry import Backends

CLONE = Path(__file__).resolve().parents[3]


def test_each_backends_extra_exists():
    project = tomllib.loads((CLONE / "pyproject.toml").read_text())["project"]
    named = {backend.extra[0] for backend in Backends(NoHost()) if backend.extra}
    assert {"torch", "dali"} <= named <= set(project["optional-dependencies"])


@pytest.mark.parametrize("module", ["absent", "absent.too", "json.absent"])
def test_a_missing_one_gives_the_command_for_this_clone(module):
    with pytest.raises(frameworks.MissingExtraError) as raised:
        frameworks.require("torch", "json", module)
    command = shlex.split(str(raised.value).partition("run: ")[2])
    assert command == [sys.executable, "-m", "pip", "install", "-e", f"{CLONE}[torch]"]


def test_with_no_clone_the_command_names_the_packages(tmp_path, monkeypatch):
    listed = [
        "numpy",
        "a>=1; extra == 'x'",
        'b; os_name == "posix" and extra == "x"',
        "c; extra == 'y'",
    ]
    monkeypatch.setattr(frameworks, "_CLONE", tmp_path)
    monkeypatch.setattr(importlib.metadata, "requires", lambda name: listed)
    assert frameworks.install_command("x").endswith("-m pip install 'a>=1' b")
    assert frameworks.install_command().endswith("-m pip install numpy")
