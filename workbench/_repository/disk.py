"""Reading folders as people leave them, and writing so that a reader never sees half a result."""

import errno
import os
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from workbench._errors import WorkbenchError

_CLUTTER = {"__pycache__", "__MACOSX", "lost+found", "Thumbs.db", "desktop.ini"}
_SCRATCH_PREFIX = ".workbench-partial-"
_ABANDONED_SECONDS = 24 * 60 * 60
_ADVICE = {
    errno.ENOSPC: "the disk is full; free some space and try again",
    errno.EDQUOT: "your disk quota is used up; free some space and try again",
    errno.EROFS: "the file system is read-only; work on a copy in a folder that you can write to",
    errno.EACCES: "permission is denied; change the permissions or work on a copy",
    errno.EPERM: "permission is denied; change the permissions or work on a copy",
}


def is_clutter(name: str) -> bool:
    """Whether a name is hidden, or is something that tools leave behind."""
    return name.startswith(".") or name in _CLUTTER


@contextmanager
def explained(action: str) -> Iterator[None]:
    """Turn the operating system's refusal into "cannot ACTION: cause; fix"."""
    try:
        yield
    except OSError as error:
        cause = _ADVICE.get(error.errno or 0, str(error))
        raise WorkbenchError(f"cannot {action}: {cause}") from error


def subfolders(folder: Path) -> list[str]:
    """The names of the folders in `folder`, which need not exist."""
    with (
        explained(f"read {folder}"),
        suppress(FileNotFoundError, NotADirectoryError),
        os.scandir(folder) as entries,
    ):
        return sorted(each.name for each in entries if not is_clutter(each.name) and each.is_dir())
    return []


def walk(folder: Path, above: tuple[str, ...] = ()) -> Iterator[tuple[Path, os.stat_result]]:
    """The files below `folder`, in order. Links are followed, but not in circles."""
    # Beside a busy server each system call waits for the interpreter, so this makes few.
    above, entries = above or (os.path.realpath(folder),), []
    with suppress(OSError), os.scandir(folder) as listing:
        entries = [each for each in listing if not is_clutter(each.name)]
    for entry in sorted(entries, key=Path):
        path = Path(entry)
        with suppress(OSError):  # a dangling link, or a file that has just been removed
            if not entry.is_dir():
                yield path, path.stat()
                continue
            real = os.path.realpath(path) if entry.is_symlink() else str(Path(above[-1], path.name))
            if real not in above:
                yield from walk(path, (*above, real))


@contextmanager
def scratch(folder: Path) -> Iterator[Path]:
    """A free hidden name in `folder`. Whatever still has that name afterwards is removed."""
    for leftover in folder.glob(f"{_SCRATCH_PREFIX}*"):  # from a process that was killed
        with suppress(OSError):
            if time.time() - leftover.stat().st_mtime > _ABANDONED_SECONDS:
                _remove(leftover)
    path = folder / f"{_SCRATCH_PREFIX}{uuid.uuid4().hex[:12]}"
    try:
        yield path
    finally:
        _remove(path)


def _remove(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()


def flush(path: Path) -> None:
    """Wait until a file's content or a folder's entries are on the disk."""
    if os.name != "posix":  # Windows cannot flush a folder, nor a file opened for reading
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network drives cannot
            raise
    finally:
        os.close(descriptor)


def flush_tree(folder: Path) -> None:
    for path in (*folder.rglob("*"), folder):
        if not path.is_symlink():
            flush(path)


def replace_file(path: Path, content: bytes) -> None:
    """Write a file in one step, keeping its permissions and any link that leads to it."""
    path = Path(os.path.realpath(path))
    if path.exists() and not os.access(path, os.W_OK):  # a rename would ignore that
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))
    with scratch(path.parent) as draft:
        draft.touch()
        if path.exists():
            shutil.copymode(path, draft)
        draft.write_bytes(content)
        flush(draft)
        draft.replace(path)
    flush(path.parent)
