"""A model's earlier configs, in a hidden file beside config.pbtxt that servers and exports skip."""

import json
import stat
import time
from collections.abc import Iterable
from dataclasses import asdict, dataclass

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
    path = folder.path / _FILE
    with explained(f"read {path}"):
        content = path.read_bytes() if path.exists() else b""
    if not content:
        return []
    try:
        stored = json.loads(decode_text(content))
        if stored["version"] > _FORMAT_VERSION:
            raise WorkbenchError(f"{path} is from a newer workbench; upgrade to use the history")
        return [
            StoredRevision(int(r["number"]), float(r["time"]), str(r["summary"]), str(r["text"]))
            for r in stored["revisions"]
        ]
    except (ValueError, KeyError, TypeError):
        raise WorkbenchError(f"{path} is damaged; delete it to start a new history") from None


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
    path, config = folder.path / _FILE, folder.config_path
    stored = {"version": _FORMAT_VERSION, "revisions": list(map(asdict, revisions))}
    with explained(f"write {path}"):
        if config.exists() and not path.exists():  # a config may hold secrets
            path.touch(stat.S_IMODE(config.stat().st_mode) | stat.S_IWUSR)
    write_file(path, json.dumps(stored, indent=1).encode())


def _changed_fields(before: str, after: str) -> str:
    try:
        old, new = ({f.name: v for f, v in parse(text).ListFields()} for text in (before, after))
    except ConfigError:
        return "changed its syntax"
    changed = [name for name in new | old if old.get(name) != new.get(name)]
    return f"changed {', '.join(changed) or 'comments or layout'}"
