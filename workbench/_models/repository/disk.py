"""Lists and copies folders, skipping hidden files and those that tools leave behind."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from workbench._base.files import explained, scratch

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


def copy_missing(
    source: str | os.PathLike[str], target: str | os.PathLike[str], only: str = "*"
) -> list[Path]:
    """Copy each entry of `source` that matches `only` and that `target` lacks; give the new files.

    A folder is copied whole or not at all, so nothing is mixed into the user's own. Copies are
    writable, whatever the source's permissions.
    """
    with explained(f"copy {source} to {target}"):
        originals = [each for each in _contents(Path(source)) if each.match(only)]
        Path(target).mkdir(parents=True, exist_ok=True)
        return [file for each in originals for file in _copy(each, Path(target) / each.name)]


def _contents(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not is_clutter(path.name))


def _copy(source: Path, target: Path) -> list[Path]:
    if os.path.lexists(target):
        return []
    with scratch(target.parent) as draft:
        if source.is_dir():
            files = [target / file.relative_to(draft) for file in copy_missing(source, draft)]
        else:
            shutil.copyfile(source, draft)
            files = [target]
        try:
            if not os.path.lexists(target):
                draft.rename(target)
                return files
        except OSError:
            if not os.path.lexists(target):
                raise
    return []  # another kernel copied it meanwhile
