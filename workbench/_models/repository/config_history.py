"""A model's earlier configs, in a hidden file beside config.pbtxt that servers and exports skip."""

import json
import stat
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from workbench._base.errors import WorkbenchError
from workbench._base.files import decode_text, explained, write_file
from workbench._models.repository.folders import ModelFolder
from workbench._triton.config import ConfigError, parse

_FILE = ".config-history.json"
_FORMAT_VERSION = 1
_MAX_REVISIONS, _MAX_CHARACTERS = 100, 3_000_000


@dataclass(frozen=True)
class StoredRevision:
    number: int
    time: float  # seconds since the epoch
    summary: str
    text: str


def read_history(folder: ModelFolder) -> list[StoredRevision]:
    """Oldest first."""
    try:
        return [
            StoredRevision(int(r["number"]), float(r["time"]), str(r["summary"]), str(r["text"]))
            for r in read_hidden(folder, _FILE).get("revisions", [])
        ]
    except (ValueError, KeyError, TypeError):
        raise _damaged(folder, _FILE) from None


def record(folder: ModelFolder, texts: Iterable[str]) -> None:
    """Add the configs that followed one another, leaving out repeats."""
    revisions = read_history(folder)
    for text in texts:
        if not revisions:
            revisions.append(StoredRevision(1, time.time(), "as it was found", text))
        elif text != (last := revisions[-1]).text:
            summary = _changed_fields(last.text, text)
            revisions.append(StoredRevision(last.number + 1, time.time(), summary, text))
    # The first stays, as it is the only one that was not made here.
    while len(revisions) > _MAX_REVISIONS or (
        len(revisions) > 3 and sum(len(each.text) for each in revisions) > _MAX_CHARACTERS
    ):
        del revisions[1]
    write_hidden(folder, _FILE, {"revisions": list(map(vars, revisions))})


def read_hidden(folder: ModelFolder, name: str) -> dict[str, Any]:
    """What `write_hidden` stored; empty if nothing."""
    path = folder.path / name
    with explained(f"read {path}"):
        content = path.read_bytes() if path.exists() else b""
    try:
        stored: dict[str, Any] = json.loads(decode_text(content)) if content else {}
        if content and stored["version"] > _FORMAT_VERSION:
            raise WorkbenchError(f"{path} is from a newer workbench; upgrade to read it")
    except (ValueError, KeyError, TypeError):
        raise _damaged(folder, name) from None
    return stored


def write_hidden(folder: ModelFolder, name: str, content: dict[str, Any]) -> None:
    """It gets the permissions of config.pbtxt, which may hold secrets."""
    path, config = folder.path / name, folder.config_path
    with explained(f"write {path}"):
        if config.exists() and not path.exists():
            path.touch(stat.S_IMODE(config.stat().st_mode) | stat.S_IWUSR)
    write_file(path, json.dumps({"version": _FORMAT_VERSION, **content}).encode())


def _damaged(folder: ModelFolder, name: str) -> WorkbenchError:
    return WorkbenchError(f"{folder.path / name} is damaged; delete it to start a new one")


def _changed_fields(before: str, after: str) -> str:
    try:
        old, new = ({f.name: v for f, v in parse(text).ListFields()} for text in (before, after))
    except ConfigError:
        return "changed its syntax"
    changed = [name for name in new | old if old.get(name) != new.get(name)]
    return f"changed {', '.join(changed) or 'comments or layout'}"
