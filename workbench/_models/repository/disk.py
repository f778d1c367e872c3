"""Reading folders as people leave them."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from workbench._base.files import explained

_CLUTTER = {"__pycache__", "__MACOSX", "lost+found", "Thumbs.db", "desktop.ini"}


def is_clutter(name: str) -> bool:
    """Whether a name is hidden, or is something that tools leave behind."""
    return name.startswith(".") or name in _CLUTTER


def subfolders(folder: Path) -> list[str]:
    """The names of the folders in `folder`, which need not exist."""
    with (
        explained(f"read {folder}"),
        suppress(FileNotFoundError, NotADirectoryError),
        os.scandir(folder) as entries,
    ):
        return sorted(each.name for each in entries if not is_clutter(each.name) and each.is_dir())
    return []


def walk(
    folder: Path, wanted: Callable[[str], bool] = bool, above: tuple[str, ...] = ()
) -> Iterator[tuple[Path, os.stat_result]]:
    """The files below `folder`, in order. `wanted` chooses among the names at its top.

    Links are followed, but not in circles.
    """
    # Beside a busy server each system call waits for the interpreter, so this makes few.
    above, entries = above or (os.path.realpath(folder),), []
    with suppress(OSError), os.scandir(folder) as listing:
        entries = [each for each in listing if wanted(each.name) and not is_clutter(each.name)]
    for entry in sorted(entries, key=Path):
        path = Path(entry)
        with suppress(OSError):  # a dangling link, or a file that has just been removed
            if not entry.is_dir():
                yield path, path.stat()
                continue
            real = os.path.realpath(path) if entry.is_symlink() else str(Path(above[-1], path.name))
            if real not in above:
                yield from walk(path, above=(*above, real))
