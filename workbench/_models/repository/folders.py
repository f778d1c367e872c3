"""A model repository, the folders of its models, and which of their versions are served."""

import os
import re
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from workbench._base.errors import LoadError, WorkbenchError
from workbench._base.files import (
    as_path,
    explained,
    file_identity,
    flush,
    flush_tree,
    scratch,
    write_file,
)
from workbench._models.repository import disk
from workbench._triton.config import ModelConfig, read_text

_VERSION = re.compile(r"0|[1-9][0-9]{0,17}")  # no leading zeros, and within the protocol's int64
_CONFIG = "config.pbtxt"
_MAX_DEPTH = 2  # of the search for a repository


@dataclass
class StagedVersion:
    """A version that is being written. Once it is published, the fields say where it went."""

    number: int
    path: Path
    config: str | None = None  # set this to publish a config.pbtxt along with the version


@dataclass(frozen=True)
class ModelFolder:
    """One model's folder, which need not exist yet."""

    path: Path

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def config_path(self) -> Path:
        return self.path / _CONFIG

    @property
    def exists(self) -> bool:
        with explained(f"read {self.path}"):
            return self.path.is_dir()

    def versions(self) -> list[int]:
        return sorted(int(name) for name in disk.subfolders(self.path) if _VERSION.fullmatch(name))

    def read_config(self) -> str | None:
        with explained(f"read {self.config_path}"):
            is_there = self.config_path.is_symlink() or self.config_path.exists()
        return read_text(self.config_path) if is_there else None

    def write_config(self, text: str) -> None:
        content = _encoded(text)
        with explained(f"write {self.config_path}"):
            if self.exists:
                write_file(self.config_path, content)
                return
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with scratch(self.path.parent) as draft:
                draft.mkdir()
                write_file(draft / _CONFIG, content)
                draft.rename(self.path)
            flush(self.path.parent)

    def fingerprint(self, version: int) -> Hashable:
        """A value that changes when a file of the version does, or one that all versions share.

        config.pbtxt does not count, nor do backups of it: configs are compared by their content.
        """

        def counts(top: str) -> bool:
            return top == str(version) or not (top.isdecimal() or top.startswith(_CONFIG))

        return tuple((path, file_identity(status)) for path, status in disk.walk(self.path, counts))

    def files(self) -> list[tuple[str, int]]:
        """Each file's path from the model's folder, and its size in bytes."""
        return [
            (path.relative_to(self.path).as_posix(), status.st_size)
            for path, status in disk.walk(self.path)
        ]

    @contextmanager
    def new_version(self) -> Iterator[StagedVersion]:
        """A hidden folder that becomes the next version if the block ends without an error.

        A new model is staged whole, so its folder never appears without a version in it.
        """
        with explained(f"write a new version of '{self.name}' in {self.path.parent}"):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with scratch(self.path if self.exists else self.path.parent) as draft:
                number = self._next_number()
                staged = StagedVersion(number, draft / str(number))
                staged.path.mkdir(parents=True)
                yield staged
                if staged.config is not None:
                    (draft / _CONFIG).write_bytes(_encoded(staged.config))
                flush_tree(draft)
                if not self._publish_model(draft):
                    self._publish_version(staged)
                staged.path = self.path / str(staged.number)

    def _next_number(self) -> int:
        number = max(self.versions(), default=0) + 1
        while os.path.lexists(self.path / str(number)):  # a stray file has the name
            number += 1
        return number

    def _publish_model(self, draft: Path) -> bool:
        if self.exists:
            return False
        try:
            draft.rename(self.path)
        except OSError:
            if self.exists:  # another export made it just now
                return False
            raise
        flush(self.path.parent)
        return True

    def _publish_version(self, staged: StagedVersion) -> None:
        while True:
            staged.number = self._next_number()
            target = self.path / str(staged.number)
            try:
                staged.path.rename(target)
                break
            except OSError:
                if not target.exists():  # otherwise another export took the number just now
                    raise
        try:
            if staged.config is not None:
                self.write_config(staged.config)
        except BaseException:
            target.rename(staged.path)
            raise
        flush(self.path)


def _encoded(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise WorkbenchError(f"the config cannot be saved as UTF-8: {error}") from None


class Repository:
    """A folder of models, which need not exist yet."""

    def __init__(self, root: str | os.PathLike[str]) -> None:
        # Absolute, so that a later change of the working directory does not move it.
        self.root = as_path(root).resolve()

    def names(self) -> list[str]:
        return [name for name in disk.subfolders(self.root) if _is_model_name(name)]

    def model(self, name: str) -> ModelFolder:
        if not _is_model_name(name):
            raise WorkbenchError(
                f"{name!r:.80} cannot be a model's name: it must be the name of one ordinary "
                "folder, such as 'mnist', with no slash and no leading dot"
            )
        return ModelFolder(self.root / name)


def _is_model_name(name: object) -> bool:
    return (
        isinstance(name, str)
        and bool(name.strip())
        and not re.search(r"[/\\\x00-\x1f\ud800-\udfff]", name)
        and len(name.encode()) <= 255
        and not disk.is_clutter(name)
        and not Path(name).drive
    )


def select_versions(config: ModelConfig, available: Iterable[int]) -> list[int]:
    """The versions that `version_policy` picks, ascending. With no policy that is the highest."""
    versions = sorted(set(available))
    policy = config.version_policy
    if not config.HasField("version_policy"):
        return versions[-1:]
    match policy.WhichOneof("policy_choice"):
        case "specific":
            return [version for version in versions if version in policy.specific.versions]
        case "latest":
            return versions[max(0, len(versions) - policy.latest.num_versions) :]
    return versions  # `all`, which is also how Triton reads an empty policy


def check_repository_level(folder: Path) -> None:
    """Raise if a model folder with no versions shows that the server was given the wrong folder.

    That is a folder above the repository, or one model's folder.
    """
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
