"""How a version was trained: `training.json`, which lies beside the model and which Triton ignores.

A record is believed only of the weights that it was made for. So it is dropped once a live model
has trained further, or a version's files have been replaced.
"""

import hashlib
import json
from collections.abc import Hashable
from dataclasses import asdict, dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from workbench._base.files import file_identity
from workbench._models.repository import disk

FILE = "training.json"
_VERSION = 1  # a record of any other version is ignored


@dataclass(frozen=True)
class TrainingRecord:
    network: str
    accuracy: float  # on the test data, from 0 to 1


_by_model: WeakKeyDictionary[Any, tuple[TrainingRecord, str]] = WeakKeyDictionary()


def attach(record: TrainingRecord, keras_model: Any) -> None:
    _by_model[keras_model] = record, _weights_digest(keras_model)


def of_model(keras_model: Any) -> TrainingRecord | None:
    record, digest = _by_model.get(keras_model, (None, ""))
    return record if record and digest == _weights_digest(keras_model) else None


def write(record: TrainingRecord, version_folder: Path) -> None:
    content = {"version": _VERSION, **asdict(record), "sha256": _files_digest(version_folder)}
    (version_folder / FILE).write_text(json.dumps(content, indent=2) + "\n")


def read(version_folder: Path) -> TrainingRecord | None:
    """None if there is no record, or none that can be believed."""
    files = tuple((path, file_identity(status)) for path, status in disk.walk(version_folder))
    return _read(version_folder, files)


@lru_cache(maxsize=256)  # panels ask every second, and a digest reads every file
def _read(version_folder: Path, _files: Hashable) -> TrainingRecord | None:
    try:
        content = json.loads((version_folder / FILE).read_bytes())
        if content["version"] == _VERSION and content["sha256"] == _files_digest(version_folder):
            return TrainingRecord(str(content["network"]), float(content["accuracy"]))
    except (OSError, ValueError, LookupError, TypeError):
        pass
    return None


def _weights_digest(keras_model: Any) -> str:
    return hashlib.sha256(b"".join(w.tobytes() for w in keras_model.get_weights())).hexdigest()


def _files_digest(version_folder: Path) -> str:
    digest = hashlib.sha256()
    for path, _ in disk.walk(version_folder, lambda name: name != FILE):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()
