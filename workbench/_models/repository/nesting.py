"""Notices that a server was given a folder above or below its model repository."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from workbench._base.errors import LoadError, WorkbenchError
from workbench._models.repository import disk
from workbench._models.repository.folders import ModelFolder

_MAX_DEPTH = 2  # of the search for a repository


def refuse_repository(folder: Path) -> None:
    """For a folder that was taken for a model and has no version. Raises if it is no model."""
    given = folder.parent
    if ModelFolder(folder).config_path.exists():
        return
    if folder.name.isdecimal() and not any(_repositories(given, 1)):
        raise LoadError(
            f"{folder} looks like a version, so {given} is one model and not a repository; "
            f"serve {given.parent}"
        )
    if repository := next(_repositories(folder, _MAX_DEPTH), None):
        raise LoadError(
            f"{repository} is a model repository, and the server was given a folder above it, "
            f"{given}; serve {repository} instead, or move its models up into {given}"
        )


def _repositories(folder: Path, depth: int) -> Iterator[Path]:
    with suppress(WorkbenchError):  # a folder that cannot be read is not the one that was meant
        children = [folder / name for name in disk.subfolders(folder)]
        if any(ModelFolder(child).versions() for child in children):
            yield folder
        elif depth > 1:
            for child in children:
                yield from _repositories(child, depth - 1)
