"""A `--model_config_file`: simple_tensorflow_serving's JSON, or TensorFlow Serving's text."""

import json
import re
from pathlib import Path
from typing import Any

from google.protobuf import text_format, wrappers_pb2

from workbench._base.errors import LoadError
from workbench._base.files import as_path
from workbench._models.repository.base_paths import BasePath
from workbench._triton.config import ConfigError, read_text
from workbench._triton.config.findings import brief, nearest, quoted
from workbench._triton.config.syntax import Value, error_at, outline

_READ = ("name", "base_path", "model_version_policy")
_IMPLIED = ("platform", "model_platform", "model_type")  # by the model's files
_WITHOUT_EFFECT = ("version_labels", "logging_config", "session_config", "custom_op_paths")
_REPEATED = ("config", "versions", "version_labels")


def read_model_list(file: Path) -> tuple[list[BasePath], list[str]]:
    """The models, and the settings that have no effect."""
    text = read_text(file)
    try:
        is_json = text.lstrip().startswith(("{", "[")) or '"model_config_list":' in text
        fields = _from_json(text) if is_json else _from_text(text, outline(text))
        listed = fields.get("model_config_list") if isinstance(fields, dict) else None
        entries = listed.get("config") if isinstance(listed, dict) else listed
        if not (isinstance(entries, list) and set(map(type, entries)) == {dict}):
            raise LoadError("it needs a model_config_list, with a name and base_path for each")
        # With no policy, the one server loads every version, and the other the newest.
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
