"""The notebooks and the example repository that ship with the package."""

from pathlib import Path

from workbench._models.repository import copy_missing

WORKING_COPY = "workbench-models"
_PACKAGE = Path(__file__).resolve().parents[1]


def examples_root() -> Path:
    """The folder that holds `notebooks` and `model_repository`: in the wheel, or the checkout."""
    packaged = _PACKAGE / "_examples"
    return packaged if packaged.is_dir() else _PACKAGE.parent


def working_copy(parent: Path) -> Path:
    """A repository that the user may change, stocked with each example that it lacks.

    Models are copied whole or not at all, so a version that the user deleted stays deleted.
    """
    target = parent / WORKING_COPY
    copy_missing(examples_root() / "model_repository", target)
    if not (ignore := target / ".gitignore").exists():
        ignore.write_text("*\n")
    return target
