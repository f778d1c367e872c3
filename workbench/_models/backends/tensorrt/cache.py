"""Built plans, kept on disk under a hash of everything that went into them."""

import hashlib
import json
import logging
import os
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from workbench._base.errors import WorkbenchError
from workbench._base.files import write_file
from workbench._models.backends.base import ModelSource
from workbench._models.backends.parameters import text_parameter
from workbench._models.backends.tensorrt.settings import BuildSettings

_FORMAT = 3  # raise it when the same model and settings would give another engine
_MAX_BYTES = 8 << 30
_log = logging.getLogger("workbench")


def folder() -> Path:
    root = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(root, "inference-workbench", "engines")


def key_of(source: ModelSource, settings: BuildSettings, *machine: object) -> str:
    """`machine` tells the TensorRT version and the GPU. The model's name and place are left out."""
    # A model's weights may lie beside its file, so the whole of that folder counts.
    root = source.file if source.file.is_dir() else source.file.parent
    files = {}
    for parent, _, names in os.walk(root, followlinks=True):
        for path in (Path(parent, name) for name in names if not name.startswith(".")):
            with path.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()
            files[path.relative_to(root).as_posix()] = digest
    graph = [text_parameter(source.config, key) for key in ("TF_GRAPH_TAG", "TF_SIGNATURE_DEF")]
    facts = [_FORMAT, files, source.file.name, graph, asdict(settings), machine]
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()


def read(key: str) -> bytes | None:
    """A file holds its plan's SHA-256, then the plan: TensorRT may crash on a damaged one."""
    path = folder() / f"{key}.engine"
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    with suppress(OSError):
        path.touch()  # the least recently used go first
    digest, plan = stored[:32], stored[32:]
    return plan if hashlib.sha256(plan).digest() == digest else None


def write(key: str, plan: bytes) -> None:
    """A cache that cannot be written costs only the next build."""
    try:
        folder().mkdir(parents=True, exist_ok=True)
        write_file(folder() / f"{key}.engine", hashlib.sha256(plan).digest() + plan)
        _trim()
    except (OSError, WorkbenchError) as error:
        _log.warning("the engine will be built again next time: cannot store it: %s", error)


def _trim() -> None:
    stored = [(path.stat(), path) for path in folder().glob("*.engine")]
    total = 0
    for status, path in sorted(stored, key=lambda each: -each[0].st_mtime_ns):
        if total and total + status.st_size > _MAX_BYTES:
            path.unlink(missing_ok=True)
        total += status.st_size
