"""What `Model.stored_versions` returns: each version on disk, and why it is served or not."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from numbers import Integral
from typing import Any

from workbench._base.display import Table, TableOf
from workbench._base.errors import NotFoundError, RequestError, WorkbenchError
from workbench._models.loading.versions import model_file
from workbench._models.repository import ModelFolder, disk, select_versions, training_record
from workbench._server import ModelStatus
from workbench._triton.config import ModelConfig, parse


@dataclass(frozen=True)
class StoredVersion:
    """One version of a model.

    `version` is its number, and `state` and `reason` say whether it is served and why not. `format`
    is such as "SavedModel" or "ONNX", `saved` is when its files were last written, and `size` is
    their bytes. `network` and `accuracy` are None unless `workbench.mnist.train` made the model.
    """

    version: int
    state: str
    reason: str
    format: str
    saved: datetime | None
    size: int
    network: str | None
    accuracy: float | None


class StoredVersions(TableOf[StoredVersion]):
    """A sequence of a model's versions, oldest first, shown as one table."""

    def _table(self) -> Table:
        rows = [
            (
                each.version,
                each.state,
                each.format,
                f"{each.saved:%Y-%m-%d %H:%M}" if each.saved else "",
                f"{each.size:,}",
                each.network or "",
                "" if each.accuracy is None else f"{each.accuracy:.1%}",
            )
            for each in self
        ]
        header = ["version", "state", "format", "saved", "bytes", "network", "accuracy"]
        notes = [f"Version {each.version}: {each.reason}" for each in self if each.reason]
        return Table(header, rows, notes=notes)


def stored_versions(folder: ModelFolder, status: ModelStatus) -> StoredVersions:
    written, stored = ModelConfig(), []
    with suppress(WorkbenchError):  # the model's own reason says what is wrong with its files
        stored = folder.versions()
        written = parse(folder.read_config() or "")
    selected = select_versions(written, stored)

    def describe(number: int) -> StoredVersion:
        config = status.configs.get(number, written)
        file = model_file(folder, number, config)
        if number in status.version_states and number not in status.unloaded:
            state, reason = status.version_states[number]
        elif not status.configs:
            state, reason = "UNAVAILABLE", status.reason
        elif file and not file.fits:
            state, reason = "UNAVAILABLE", "config.pbtxt is for another format"
        elif number in selected:
            state, reason = "UNAVAILABLE", "not loaded yet; reload the model to serve it"
        else:
            state, reason = "UNAVAILABLE", "not selected by version_policy"
        path = folder.path / str(number)
        files = [each for _, each in disk.walk(path)]
        newest = max((each.st_mtime for each in files), default=None)
        record = training_record.read(path)
        return StoredVersion(
            number,
            state,
            reason,
            file.title if file else "",
            None if newest is None else datetime.fromtimestamp(newest).astimezone(),
            sum(each.st_size for each in files),
            record.network if record else None,
            record.accuracy if record else None,
        )

    return StoredVersions(map(describe, sorted({*stored, *status.configs})))


def checked_choice(versions: object, folder: ModelFolder) -> list[int] | str:
    """What `serve_versions` was given, as "latest", "all" or numbers that are stored."""
    if isinstance(versions, str) and versions in ("latest", "all"):
        return versions
    given: list[Any] = list(versions) if isinstance(versions, Iterable) else [versions]
    if not given or any(isinstance(n, bool) or not isinstance(n, Integral) for n in given):
        raise RequestError(
            f'give a version number, a list of them, "latest" or "all", not {versions!r:.80}'
        )
    numbers, stored = sorted(set(map(int, given))), folder.versions()
    if absent := [number for number in numbers if number not in stored]:
        raise NotFoundError(f"'{folder.name}' has no version {absent[0]}; it has {stored}")
    return numbers
