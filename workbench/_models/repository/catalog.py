"""Where a server's models are stored: its repositories, and a scratch one that ends with it."""

import shutil
import tempfile
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path

from workbench._base.errors import ConflictError, LoadError, NotFoundError, RequestError
from workbench._base.files import TemporaryFolder, file_identity
from workbench._models.repository import ModelFolder, Repository


class Catalog:
    def __init__(self, roots: Sequence[Path]) -> None:
        for root in roots:
            if not root.is_dir():
                raise NotFoundError(
                    f"the model repository {root} is not a folder; name the folder that holds "
                    "one folder for each model"
                )
            if (root / "config.pbtxt").exists() and ModelFolder(root).versions():
                raise LoadError(f"{root} is one model; its repository is {root.parent}")
        self._temporary = TemporaryFolder("workbench-")
        self.repositories = [Repository(root) for root in roots]
        # Functions cannot be stored, so their configs must not outlast the server either.
        self.scratch = self._new_repository()

    def names(self) -> list[str]:
        return sorted(
            {name for each in (*self.repositories, self.scratch) for name in each.names()}
        )

    def find(self, name: str) -> ModelFolder | None:
        folders = [each.model(name) for each in (*self.repositories, self.scratch)]
        found = [folder for folder in folders if folder.exists]
        if len(found) > 1:
            raise LoadError(
                f"model '{name}' is in both {found[0].path.parent} and {found[1].path.parent}; "
                "rename one of the two folders"
            )
        return found[0] if found else None

    def destination(self, name: str) -> ModelFolder:
        """Where a new version of a stored model goes."""
        if self.scratch.model(name).exists:
            raise ConflictError(f"'{name}' is a function on this server; choose another name")
        return self.find(name) or self.repositories[0].model(name)

    def function_folder(self, name: str) -> ModelFolder:
        folder = self.scratch.model(name)
        if (stored := self.find(name)) and stored.path != folder.path:
            raise ConflictError(f"'{name}' is a model in {stored.path.parent}; choose another name")
        return folder

    def store_upload(self, name: str, files: Mapping[str, bytes]) -> ModelFolder:
        repository = self._new_repository()
        try:
            folder = repository.model(name)
            for relative, content in files.items():
                _store(folder, relative, content)
        except BaseException:
            shutil.rmtree(repository.root, ignore_errors=True)
            raise
        return folder

    def close(self) -> None:
        self._temporary.remove()

    def _new_repository(self) -> Repository:
        return Repository(tempfile.mkdtemp(dir=self._temporary.path))


def _store(folder: ModelFolder, relative: str, content: bytes) -> None:
    path = (folder.path / relative.lstrip("/")).resolve()
    if folder.path.resolve() not in path.parents:
        raise RequestError(f"the file '{relative}' would lie outside the model's folder")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


def stamp(folder: ModelFolder) -> Hashable:
    """Differs whenever a file that a load would read does."""
    config = folder.config_path.stat() if folder.config_path.exists() else None
    versions = [(version, folder.fingerprint(version)) for version in folder.versions()]
    return config and file_identity(config), *versions
