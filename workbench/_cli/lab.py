"""`workbench lab`: JupyterLab, open on the first notebook."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

from workbench._base.errors import WorkbenchError
from workbench._base.files import as_path

_FIRST_NOTEBOOK = "notebooks/01-train-to-serve.ipynb"
_DEFAULT_FOLDER = "workbench-lab"
_VALUED_FLAGS = ("port", "ip", "browser")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder",
        nargs="?",
        type=as_path,
        metavar="DIR",
        help=f"gets the notebooks and examples that it lacks (default: ./{_DEFAULT_FOLDER}, or "
        "the current folder if it has them)",
    )
    for flag in _VALUED_FLAGS:  # or their values would be taken for DIR
        parser.add_argument(f"--{flag}", help=f"JupyterLab's --{flag}")
    parser.epilog = "Other flags go to JupyterLab: --no-browser, or any written as --name=value."


def run(args: argparse.Namespace) -> int:
    root = prepare(args.folder)
    command = [sys.executable, "-m", "jupyterlab", f"--ServerApp.root_dir={root}"]
    command += [f"--LabApp.default_url=/lab/tree/{_FIRST_NOTEBOOK}", *args.passed_on]
    command += [f"--{flag}={value}" for flag in _VALUED_FLAGS if (value := vars(args)[flag])]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        command.append("--allow-root")
    if sys.platform == "win32":
        return subprocess.call(command)
    sys.stdout.flush()
    os.execv(sys.executable, command)  # so that Ctrl-C and signals reach JupyterLab itself


def prepare(folder: Path | None) -> Path:
    from workbench._api.examples import examples_root
    from workbench._models.repository import copy_missing

    if folder is None:
        folder = Path() if Path(_FIRST_NOTEBOOK).exists() else Path(_DEFAULT_FOLDER)
    root = folder.resolve()
    if root.is_file():
        raise WorkbenchError(f"{root} is a file; name a folder for the notebooks")
    copied = copy_missing(examples_root() / "notebooks", root / "notebooks", only="*.ipynb")
    if not (root / "model_repository").exists():  # the user's own may be what Triton serves
        copied += copy_missing(examples_root() / "model_repository", root / "model_repository")
    if copied:
        print(f"Copied the notebooks and example models to {root}")
    return root
