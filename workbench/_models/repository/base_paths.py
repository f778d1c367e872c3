"""Models given as TensorFlow Serving takes them: a name, and a folder of versions anywhere.

They are served from a repository of links, so that nothing is written into the user's folders.
"""

import glob
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from workbench._base.errors import LoadError, NotFoundError, WorkbenchError
from workbench._base.files import explained
from workbench._models.repository import disk
from workbench._models.repository.folders import ModelFolder, Repository
from workbench._triton.config import parse, set_field


@dataclass(frozen=True)
class BasePath:
    name: str
    path: Path
    version_policy: Mapping[str, object]  # as in a config; one in the folder's own config wins

    def versions(self) -> dict[str, Path]:
        """By number. TensorFlow Serving's own examples write leading zeros."""
        names = [name for name in disk.subfolders(self.path) if name.isascii() and name.isdecimal()]
        return {str(int(n)): self.path / n for n in names if any((self.path / n).iterdir())}

    def check(self) -> None:
        path = self.path
        with explained(f"read {path}"):
            if not path.exists():
                raise NotFoundError(f"there is no {path}; name the folder that holds the versions")
            if path.is_file() or self.versions():
                return
            if any(path.glob("saved_model.pb*")):
                fix = f"name {path.parent}" if path.name.isdecimal() else f"move it to {path / '1'}"
                raise LoadError(f"{path} is one SavedModel, not a folder of versions; {fix}")
            for name in disk.subfolders(path):
                if BasePath(name, path / name, {}).versions():
                    raise LoadError(
                        f"{path} holds models, not versions; name {path / name}, or serve them "
                        "all with --model-repository"
                    )


class LinkedRepository:
    def __init__(self, root: Path, models: Sequence[BasePath]) -> None:
        self.root = root
        self._models = [(model, Repository(root).model(model.name)) for model in models]

    def refresh(self) -> None:
        """One model's fault is raised only after the others have been seen to."""
        faults = []
        for model, folder in self._models:
            try:
                with explained(f"link to {model.path}"):
                    _follow(model, folder)
            except WorkbenchError as error:
                faults.append(error)
        if faults:
            raise faults[0]

    def as_given(self, text: str) -> str:
        """With the user's own paths in place of the links to them."""
        paths: dict[Path, Path] = {}
        for model, folder in self._models:
            if model.path.is_file():
                paths |= {folder.path / "1": model.path.parent, folder.config_path: model.path}
                continue
            paths[folder.path] = model.path
            with suppress(OSError):  # the folder may be changing
                paths |= {folder.path / n: path for n, path in model.versions().items()}
        for link in sorted(paths, key=lambda path: -len(str(path))):
            text = text.replace(str(link), str(paths[link]))
        return text


def _follow(model: BasePath, folder: ModelFolder) -> None:
    if model.path.is_file():  # simple_tensorflow_serving names the file for most frameworks
        # Its weights may lie beside it, as model.bin does beside model.xml.
        beside = model.path.parent.glob(f"{glob.escape(model.path.stem)}.*")
        links = {f"1/{path.name}": path for path in (model.path, *beside)}
        text = set_field("", "default_model_filename", model.path.name)
    elif links := model.versions():
        shared = [path for path in model.path.iterdir() if not path.name.isdecimal()]
        links |= {path.name: path for path in shared if path.name != folder.config_path.name}
        text = ModelFolder(model.path).read_config() or ""
    else:  # the last version to go is kept, in case the disk is only away
        return
    written = parse(text, ModelFolder(model.path).config_path)
    text = set_field(text, "name", None)
    if not written.HasField("version_policy"):
        text = set_field(text, "version_policy", model.version_policy)
    if text != folder.read_config():
        folder.write_config(text)
    for link in folder.path.iterdir():
        if link.is_symlink() and links.get(link.name) != link.readlink():
            link.unlink()
    for name, target in links.items():
        if not os.path.lexists(link := folder.path / name):
            link.parent.mkdir(exist_ok=True)
            link.symlink_to(target)
