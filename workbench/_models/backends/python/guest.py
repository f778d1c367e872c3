"""The script that starts a model's process on a Python which has no workbench installed.

Any Python 3 must be able to run it as far as the check of its version.
"""

import importlib.util
import sys
from pathlib import Path

_OLDEST_PYTHON = (3, 10)


def _check_environment() -> None:
    where = "the environment in EXECUTION_ENV_PATH"
    if sys.version_info < _OLDEST_PYTHON:
        found, oldest = sys.version.split()[0], ".".join(map(str, _OLDEST_PYTHON))
        sys.exit(where + " has Python " + found + "; make it with " + oldest + " or later")
    if not importlib.util.find_spec("numpy"):
        sys.exit(where + " has no NumPy; install numpy in it")


def _import_workbench() -> None:
    """Only this package: those installed beside it belong to the server's Python."""
    file = Path(__file__).parents[3] / "__init__.py"
    spec = importlib.util.spec_from_file_location("workbench", file)
    assert spec and spec.loader
    sys.modules["workbench"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["workbench"])


if __name__ == "__main__":
    # Or a model's `import metrics` would find the module beside this one.
    sys.path[:] = [each for each in sys.path if Path(each) != Path(__file__).resolve().parent]
    _check_environment()
    _import_workbench()
    from workbench._models.backends.python.stub import main

    main()
