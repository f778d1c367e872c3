"""Which kind of model a file holds. A kind is the name that the file has in a version folder."""

import zipfile
from pathlib import Path

_HEAD_BYTES = 4096
_IN_HEAD = {"model.json": b'"base_code"', "xgboost.json": b'"learner"', "model.xml": b"<net "}
# The suffix of the weights that lie beside a model and share its stem.
WEIGHTS = {"model.xml": ".bin", "model.pdmodel": ".pdiparams", "model.json": ".pdiparams"}


def holds(file: Path, kind: str) -> bool:
    """For the kinds whose suffix any other file may have too."""
    try:
        if not file.is_file():
            return False
        if kind == "model.py":
            return b"class TritonPythonModel" in file.read_bytes()
        if kind == "mojo.zip":
            with zipfile.ZipFile(file) as archive:
                return "model.ini" in archive.namelist()
        with file.open("rb") as opened:
            return kind in _IN_HEAD and _IN_HEAD[kind] in opened.read(_HEAD_BYTES)
    except (OSError, zipfile.BadZipFile):
        return False
