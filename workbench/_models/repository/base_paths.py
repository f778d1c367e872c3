"""Models given as TensorFlow Serving takes them: a name, and a folder of versions anywhere.

They come from flags or from a `--model_config_file`, which is simple_tensorflow_serving's JSON or
TensorFlow Serving's text. They are served from a repository of links, so that nothing is written
into the user's folders.
"""

import glob
import json
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from google.protobuf import text_format, wrappers_pb2

from workbench._base.errors import LoadError, NotFoundError, WorkbenchError
from workbench._base.files import as_path, explained
from workbench._models.repository import disk
from workbench._models.repository.folders import ModelFolder, Repository
from workbench._triton.config import ConfigError, parse, read_text, set_field
from workbench._triton.config.findings import brief, nearest, quoted
from workbench._triton.config.syntax import Value, error_at, outline

_READ = ("name", "base_path", "model_version_policy")
_IMPLIED = ("platform", "model_platform", "model_type")  # by the model's files
_WITHOUT_EFFECT = ("version_labels", "logging_config", "session_config", "custom_op_paths")
_REPEATED = ("config", "versions", "version_labels")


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
        """Update the links. One model's error is raised only after the others are updated."""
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


def read_model_list(file: Path) -> tuple[list[BasePath], list[str]]:
    """The models in a `--model_config_file`, and its settings that have no effect."""
    text = read_text(file)
    try:
        is_json = text.lstrip().startswith(("{", "[")) or '"model_config_list":' in text
        fields = _from_json(text) if is_json else _from_text(text, outline(text))
        listed = fields.get("model_config_list") if isinstance(fields, dict) else None
        entries = listed.get("config") if isinstance(listed, dict) else listed
        if not (isinstance(entries, list) and set(map(type, entries)) == {dict}):
            raise LoadError("it needs a model_config_list, with a name and base_path for each")
        # By default simple_tensorflow_serving loads every version, TensorFlow Serving the newest.
        usual: dict[str, object] = {"all": {}} if is_json else {"latest": {"num_versions": 1}}
        models = [_model(entry, usual) for entry in entries]
        names = [model.name for model in models]
        if twice := sorted({name for name in names if names.count(name) > 1}):
            raise LoadError(f"it lists {quoted(twice)} twice; give each model a name of its own")
    except ConfigError as error:
        raise ConfigError(error.findings, str(file)) from None
    except LoadError as error:
        raise LoadError(f"cannot use {file}: {error}") from None
    ignored = [key for key in _WITHOUT_EFFECT if any(entry.get(key) for entry in entries)]
    return models, [f"{key} in {file.name}" for key in ignored]


def _from_json(text: str) -> Any:
    try:
        # As in a config, a no-break space from a web page is a space, except inside a string.
        plain = re.sub(r'("(?:[^"\\]|\\.)*")|\xa0', lambda match: match[1] or " ", text)
        return json.loads(plain, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        raise ConfigError([error_at(text, error.pos, f"this is not JSON: {error.msg}")]) from None
    except (RecursionError, ValueError):
        raise LoadError("its JSON is nested too deeply, or holds a huge number") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields:
            raise LoadError(f"'{brief(key)}' is given twice in one block; keep one")
        fields[key] = value
    return fields


def _from_text(text: str, value: Value) -> Any:
    """What the same value would be in JSON."""
    if value.fields is None:
        word = text[value.start : value.end]
        if word[0] not in "\"'":
            return int(word) if re.fullmatch("[0-9]{1,18}", word) else word
        try:
            return text_format.Parse(f"value: {word}", wrappers_pb2.StringValue()).value
        except text_format.ParseError:
            message = "a backslash starts an escape here; write \\\\ or /"
            raise ConfigError([error_at(text, value.start, message)]) from None
    pairs = [
        (field.name, _from_text(text, each)) for field in value.fields for each in field.values
    ]
    fields = _without_repeats([pair for pair in pairs if pair[0] not in _REPEATED])
    for name, item in pairs:
        if name in _REPEATED:
            fields.setdefault(name, []).append(item)
    return fields


def _model(entry: dict[str, Any], usual_policy: dict[str, object]) -> BasePath:
    known = (*_READ, *_IMPLIED, *_WITHOUT_EFFECT)
    for key in entry:
        if key not in known:
            guess = nearest(key, known)
            hint = f"did you mean '{guess}'?" if guess else f"the usual ones are {quoted(_READ)}"
            raise LoadError(f"a model has no field '{brief(key)}'; {hint}")
    name, path = entry.get("name"), entry.get("base_path")
    if not (isinstance(name, str) and isinstance(path, str) and name and path):
        raise LoadError("each model needs a name and a base_path, both in quotes")
    policy = entry.get("model_version_policy")
    return base_path(name, path, _policy(name, policy) if policy else usual_policy)


def _policy(name: str, policy: object) -> dict[str, object]:
    match policy:
        case {"all": {}}:
            return {"all": {}}
        case {"latest": dict(latest)} if _are_numbers([count := latest.get("num_versions", 1)]):
            return {"latest": {"num_versions": min(max(1, count), 2**31)}}
        case {"specific": {"versions": list(versions)}} if _are_numbers(versions):
            return {"specific": {"versions": versions}}
    raise LoadError(
        f"the model_version_policy of '{name}' must be all {{}}, latest {{ num_versions: N }} or "
        "specific { versions: N }"
    )


def _are_numbers(items: list[Any]) -> bool:
    return bool(items) and all(type(item) is int and 0 <= item < 2**63 for item in items)


def base_path(name: str, location: str, version_policy: dict[str, object]) -> BasePath:
    if "://" in location or not location.isprintable():
        raise LoadError(f"{location!r} is not a folder on this machine; copy it here first")
    return BasePath(name, as_path(location).absolute(), version_policy)
