"""Which kind of model a file is, whatever it is called. A kind is the name that it should have."""

import functools
from pathlib import Path

from workbench._models.backends.base import NoHost
from workbench._models.backends.formats import format_of, holds
from workbench._models.backends.registry import Backends
from workbench._models.backends.tensorflow.savedmodel_files import PROTO_FILES

SAVED_MODEL = "model.savedmodel"
# Any file may have one of these suffixes, so only its content can make it a model.
_COMMON_SUFFIXES = (".json", ".xml", ".zip", ".py", ".pb", ".pbtxt", ".savedmodel")


@functools.cache
def backend_names() -> dict[str, str]:
    """The backend for each kind."""
    files = Backends(NoHost()).files()
    return {kind: each.name for kind, each in files.items() if kind not in PROTO_FILES}


def kind_of(file: Path) -> str:
    """Empty if it does not look like a model that a backend reads."""
    if file.name in PROTO_FILES:
        return SAVED_MODEL
    suffix = file.suffix.lower()
    kinds = [kind for kind in backend_names() if Path(kind).suffix == suffix]
    if suffix in _COMMON_SUFFIXES:
        kinds = [kind for kind in kinds if holds(file, kind)]
    kind, known = kinds[0] if kinds else "", format_of(file)
    if known is None or backend_names().get(kind) in known.readers:
        return kind
    return known.filename  # its content says otherwise than its name
