"""The course's notebooks, as the tests and `benchmarks/memory.py` run them."""

import re
import shutil
from pathlib import Path

import nbformat

CHECKOUT = Path(__file__).resolve().parents[2]
INDEX, *NOTEBOOKS = sorted((CHECKOUT / "notebooks").glob("*.ipynb"))
# The notebooks take 8000 to 8002 when they can; a test must not.
FREE_PORTS = "import workbench._api.serving as s; s._USUAL_PORTS = (0, 0, 0)"


def copy_checkout(folder):
    """All that a wheel is built from, as in a new clone."""
    for name in ("workbench", "model_repository"):
        shutil.copytree(CHECKOUT / name, folder / name)
    (folder / "notebooks").mkdir()
    for path in (INDEX, *NOTEBOOKS):
        shutil.copy(path, folder / "notebooks")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(CHECKOUT / name, folder)
    return folder


def read(path):
    return nbformat.read(path, as_version=4)


def prose(path):
    return "\n".join(cell.source for cell in read(path).cells if cell.cell_type == "markdown")


def with_answers(path):
    """The notebook on free ports, with the code of its exercises' answers as its last cells."""
    answers = [
        code
        for answer in re.findall(r"<details>(.*?)</details>", prose(path), re.DOTALL)
        for code in re.findall(r"```python\n(.*?)```", answer, re.DOTALL)
    ]
    notebook = read(path)
    first, *last = map(nbformat.v4.new_code_cell, [FREE_PORTS, *answers])
    notebook.cells = [first, *notebook.cells, *last]
    return notebook
