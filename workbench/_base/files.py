"""Reading users' files, and writing them so that a failure never leaves half a result."""

import errno
import json
import os
import shutil
import stat
import tempfile
import time
import uuid
import weakref
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import ClassVar

from workbench._base.errors import RequestError, WorkbenchError

FilePath = str | os.PathLike[str]
_SCRATCH_PREFIX = ".workbench-partial-"
_ABANDONED_SECONDS = 24 * 60 * 60
_STDOUT, _STDERR = 1, 2
_ADVICE = {
    errno.ENOSPC: "the disk is full; free some space and try again",
    errno.EDQUOT: "your disk quota is used up; free some space and try again",
    errno.EROFS: "the file system is read-only; work on a copy in a folder that you can write to",
    errno.EACCES: "permission is denied; change the permissions or work on a copy",
    errno.EPERM: "permission is denied; change the permissions or work on a copy",
}


def as_path(given: object) -> Path:
    if not isinstance(given, str | os.PathLike):
        raise RequestError(f"give a path, not {type(given).__name__}")
    return Path(os.path.expanduser(given))  # noqa: PTH111 - Path's raises on ~typo


def as_output_path(given: FilePath) -> Path:
    """The path of a file to write. A final slash is refused here, because Path would drop it."""
    path = as_path(given)
    if os.fspath(given).endswith(("/", os.sep)) and not path.is_dir():
        raise RequestError(f"cannot write {given}: that names a folder; name a file in it")
    return path


def encoding_of(content: bytes) -> str:
    """The codec that a byte-order mark names, such as "utf-8-sig" or "utf-16", or else "utf-8"."""
    return json.detect_encoding(content)


def decode_text(content: bytes, errors: str = "strict") -> str:
    """A file's text without its byte-order mark. Line ends stay as they are."""
    return content.decode(encoding_of(content), errors)


def file_identity(status: os.stat_result) -> Hashable:
    """A value that changes when a file is written or replaced.

    `cp -p` and unzip can keep the size and the modification time, but not the change time.
    """
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


@contextmanager
def explained(action: str) -> Iterator[None]:
    """Turn the operating system's refusal into "cannot ACTION: cause; fix"."""
    try:
        yield
    except OSError as error:
        cause = _ADVICE.get(error.errno or 0, str(error))
        raise WorkbenchError(f"cannot {action}: {cause}") from error


def write_file(path: FilePath, content: bytes) -> None:
    """Replace a regular file in one step, so that a failure leaves the earlier one whole.

    A symbolic link is followed and stays a link. A pipe, a device or this process's own output is
    written to as it is.
    """
    target = as_output_path(path)
    with explained(f"write {target}"):
        status = target.stat() if target.exists() else None
        if status and stat.S_ISDIR(status.st_mode):
            raise WorkbenchError(f"cannot write {target}: it is a folder; name a file in it")
        if status and (output := _own_output(status)):
            with open(output, "wb", closefd=False) as stream:
                stream.write(content)
        elif status and not stat.S_ISREG(status.st_mode):
            target.write_bytes(content)
        else:
            _replace(Path(os.path.realpath(target)), status, content)


def _own_output(status: os.stat_result) -> int | None:
    """With `> log`, /dev/stdout is a regular file, and replacing it would lose all other output."""
    for descriptor in (_STDOUT, _STDERR):
        with suppress(OSError):  # it is closed
            if os.path.samestat(status, os.fstat(descriptor)):
                return descriptor
    return None


def _replace(path: Path, earlier: os.stat_result | None, content: bytes) -> None:
    if not path.parent.is_dir():
        raise WorkbenchError(f"cannot write {path}: make the folder {path.parent} first")
    if earlier and not os.access(path, os.W_OK):  # a rename would ignore that
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))
    with scratch(path.parent) as draft:
        with draft.open("xb") as file:
            if earlier:
                with suppress(OSError, AttributeError):  # only root may give a file away
                    os.chown(draft, earlier.st_uid, earlier.st_gid)
                shutil.copymode(path, draft)
            file.write(content)
        flush(draft)
        draft.replace(path)
    flush(path.parent)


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


class TemporaryFolder:
    """Like `tempfile.TemporaryDirectory`, but a forked child leaves it in place when it exits."""

    # None is the system's temporary folder. A server's own process is killed and cannot clean up,
    # so there this is set to a folder that the kernel removes.
    default_parent: ClassVar[str | None] = None

    def __init__(self, prefix: str, parent: str | None = None) -> None:
        self.path = Path(tempfile.mkdtemp(prefix=prefix, dir=parent or self.default_parent))
        self.remove = weakref.finalize(self, _remove_if_creator, self.path, os.getpid())


def _remove_if_creator(folder: Path, creator: int) -> None:
    if os.getpid() == creator:
        _remove(folder)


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
