"""A model file's signature, and a config that fits it."""

import textwrap
from dataclasses import dataclass, replace
from pathlib import Path

from workbench._base.display import Table
from workbench._base.errors import NotFoundError, RequestError
from workbench._base.files import as_path
from workbench._models.backends.base import Backend, ModelSource, NoHost
from workbench._models.backends.bindings import Binding, with_ragged_inputs
from workbench._models.backends.formats import why_unreadable
from workbench._models.backends.registry import Backends
from workbench._models.doctor import layout
from workbench._models.doctor.layout import SAVED_MODEL, backend_names, kind_of
from workbench._models.loading.planning import unbatched_note
from workbench._models.loading.row_check import check_rows
from workbench._models.repository import ModelFolder
from workbench._triton.config import ModelConfig, config_for, parse, set_field, to_text
from workbench._triton.config.batching import BATCH_SIZE
from workbench._triton.config.proto import config_type
from workbench._triton.tensors import Signature, TensorSpec, format_shape

_COMMENT_WIDTH = 98
_GUESSES = "# The model file leaves types or shapes open. Correct each data_type and dims below.\n"


@dataclass(frozen=True)
class Inspection:
    file: Path
    kind: str
    backend: Backend
    signature: Signature

    def table(self) -> Table:
        rows = [
            (side, spec.name, _type(spec.datatype), _shape(spec.shape))
            for side, specs in (
                ("input", self.signature.inputs),
                ("output", self.signature.outputs),
            )
            for spec in specs
        ]
        return Table(["tensor", "name", "type", "shape"], rows, title=str(self.file))

    def config(self) -> str:
        """With no name, so that it suits whichever folder it is put in."""
        text = self._config(BATCH_SIZE)
        config = parse(text)
        if not config.max_batch_size:
            return text
        config.name = config.default_model_filename = self.file.name
        config.backend = self.backend.name
        source = ModelSource(self.file.parent, 1, config, staged=self.file.parent)
        verdict = check_rows(source, self.backend)
        if verdict.independent:
            return text
        note = textwrap.indent(textwrap.fill(unbatched_note(verdict), _COMMENT_WIDTH), "# ")
        return f"{note}\n{self._config(0)}"

    def _config(self, max_batch_size: int) -> str:
        inputs, outputs = self.signature.inputs, self.signature.outputs
        guessed = Signature(tuple(map(_guessed, inputs)), tuple(map(_guessed, outputs)))
        platform = self.backend.files()[self.kind]
        text = config_for("", guessed, platform=platform, max_batch_size=max_batch_size)
        if not platform:
            text = to_text(ModelConfig(backend=self.backend.name)) + text
        if self.file.parent.name.isdecimal() and self.file.name != self.kind:
            text = set_field(text, "default_model_filename", self.file.name)
        text = with_ragged_inputs(text, self.signature)
        return text if guessed == self.signature else _GUESSES + text


def inspect(given: Path) -> Inspection:
    file, kind = _model_in(as_path(given).absolute())
    backend = Backends(NoHost()).files()[kind]
    backend.require()
    config = ModelConfig(name=file.name, default_model_filename=file.name)
    config.platform = backend.files()[kind]
    signature = backend.describe(ModelSource(file.parent, 1, config, staged=file.parent))
    return Inspection(file, kind, backend, signature)


def _model_in(path: Path) -> tuple[Path, str]:
    if not path.exists():
        raise NotFoundError(f"there is no {path}; name a model's file or folder")
    place = path
    if path.is_dir():
        versions = ModelFolder(path).versions()
        place = path / str(versions[-1]) if versions else path
        found = layout.model_files(place)
    else:
        found = {path: kind_of(path)}
    readable = [(file, kind) for file, kind in found.items() if kind not in ("", "model.py")]
    if len(readable) > 1:
        names = ", ".join(file.name for file, _ in readable)
        raise RequestError(f"{path} holds several models ({names}); name one of them")
    if not readable:
        kinds = ", ".join(kind for kind in backend_names() if kind != "model.py")
        raise RequestError(
            why_unreadable(place, path if path.is_dir() else None)
            or f"{path} is neither a model file that tells its inputs and outputs nor a folder "
            f"with one; such files are like {kinds}"
        )
    file, kind = readable[0]
    return (file.parent if kind == SAVED_MODEL and file.is_file() else file), kind


def _guessed(spec: TensorSpec) -> TensorSpec:
    """A slot may lack what a config needs. The likeliest tensor is a batch of FP32 rows."""
    if not isinstance(spec, Binding):
        return spec
    shape = (-1, -1) if spec.shape is None else spec.shape
    return replace(spec, datatype=spec.datatype or "FP32", shape=shape)


def _type(datatype: str) -> str:
    return config_type(datatype) if datatype else "not given"


def _shape(shape: tuple[int, ...] | None) -> str:
    return "not given" if shape is None else format_shape(shape)
