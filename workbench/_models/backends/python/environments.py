"""A model's own Python, which its config names in the parameter EXECUTION_ENV_PATH."""

import os
import subprocess
import threading
from collections.abc import Hashable
from pathlib import Path

from workbench._base.errors import LoadError
from workbench._base.files import TemporaryFolder, file_identity
from workbench._models.backends.base import ModelSource
from workbench._models.backends.parameters import text_parameter
from workbench._triton.config import ConfigError, Finding
from workbench._triton.config.paths import keyed

PARAMETER = "EXECUTION_ENV_PATH"
_MODEL_FOLDER = "$$TRITON_MODEL_DIRECTORY"
# Any Python 3 must be able to run this.
_CHECK = """
import importlib.util, sys
where = "the environment in EXECUTION_ENV_PATH"
if sys.version_info < (3, 10):
    sys.exit(where + " has Python " + sys.version.split()[0] + "; make it with 3.10 or later")
if not importlib.util.find_spec("numpy"):
    sys.exit(where + " has no NumPy; install numpy in it")
"""
# As in Triton, the environment is activated, and its libraries come first. The function hides
# Python's arguments from the activation script.
_LAUNCH = """
activate() { . "$0/bin/activate"; }
if [ -f "$0/bin/activate" ]; then activate; fi
unset PYTHONHOME PYTHONPATH
export PYTHONNOUSERSITE=1 PATH="$0/bin:$PATH"
export LD_LIBRARY_PATH="$0/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
"$0/bin/python" -I -c "$1" && shift && exec "$0/bin/python" "$@"
"""


class Environment:
    """A folder with bin/python. One that was unpacked is deleted when nothing holds this."""

    def __init__(self, path: Path) -> None:
        self._root = path
        if not path.is_dir():
            self._unpacked = TemporaryFolder("workbench-env-")
            self._root = self._unpacked.path
            _unpack(path, self._root)
        if not os.access(self._root / "bin/python", os.X_OK):
            raise LoadError(
                f"{PARAMETER} names {path}, which has no working bin/python at its top; it must "
                "be a virtual or conda environment, or an archive of one from conda-pack"
            )

    @property
    def command(self) -> list[str]:
        """Checks this Python, then runs it with the arguments that are added to the command."""
        return ["bash", "-c", _LAUNCH, str(self._root), _CHECK]


class Environments:
    """One server's. An archive is unpacked once, and again when it has changed."""

    def __init__(self) -> None:
        self._unpacked: dict[Path, tuple[Hashable, Environment]] = {}
        self._locks: dict[Path, threading.Lock] = {}

    def of(self, source: ModelSource) -> Environment | None:
        """None for a model that runs on the server's Python."""
        path = environment_path(source)
        if path is None:
            return None
        if path.is_dir():
            return Environment(path)
        with self._locks.setdefault(path, threading.Lock()):
            stamp = file_identity(path.stat())
            if path not in self._unpacked or self._unpacked[path][0] != stamp:
                self._unpacked[path] = stamp, Environment(path)
            return self._unpacked[path][1]


def environment_path(source: ModelSource) -> Path | None:
    written = text_parameter(source.config, PARAMETER)
    if not written:
        return None
    path = Path(written.replace(_MODEL_FOLDER, str(source.folder.absolute()))).absolute()
    if not os.path.exists(path):  # noqa: PTH110 - Path.exists raises for a name that is too long
        message = (
            f"{PARAMETER} names {path}, which does not exist; give the full path of an "
            f"environment's folder or archive, or start it with {_MODEL_FOLDER}/"
        )
        raise ConfigError([Finding("error", message, keyed("parameters", PARAMETER))])
    return path.resolve()


def environment_identity(source: ModelSource) -> Hashable:
    """A value that changes when the archive does, which may lie outside the model's folder."""
    path = environment_path(source)
    return file_identity(path.stat()) if path and path.is_file() else path


def _unpack(archive: Path, folder: Path) -> None:
    command = ["tar", "-xf", str(archive), "-C", str(folder)]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode:
        cause = done.stderr.strip().partition("\n")[0]
        raise LoadError(
            f"{PARAMETER} names {archive}, which cannot be unpacked ({cause}); name an "
            "environment's folder, or a .tar.gz from conda-pack"
        )
