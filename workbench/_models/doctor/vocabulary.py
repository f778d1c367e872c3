"""The words that the editor can complete."""

import contextlib
import functools
from collections.abc import Mapping
from typing import Any

from workbench._base.errors import WorkbenchError
from workbench._models.backends.registry import Backends
from workbench._models.loading import planning
from workbench._models.loading.options import RuntimeOptions
from workbench._models.repository import ModelFolder
from workbench._triton.config import ConfigError, ModelConfig, parse, validate
from workbench._triton.config.findings import raise_errors
from workbench._triton.config.proto import is_map, is_repeated

_CHOOSE_THE_GRAPH = ("backend", "platform", "default_model_filename")


def vocabulary(
    folder: ModelFolder,
    text: str,
    backends: Backends,
    options: RuntimeOptions,
    others: Mapping[str, ModelConfig | None],
) -> dict[str, Any]:
    """`others` has the served config of each other model."""
    stored = [backend for backend in backends if backend.filename]
    return {
        "blocks": _blocks(),
        "tensors": _model_tensors(folder, text, backends, options),
        "models": {name: _names(config) for name, config in others.items() if config},
        "name": folder.name,
        "backends": [backend.name for backend in stored],
        "platforms": [*backends.platforms(), "ensemble"],
    }


@functools.cache
def _blocks() -> dict[str, dict[str, Any]]:
    """The fields of each kind of block. "" is the config itself."""
    blocks: dict[str, dict[str, Any]] = {}
    queue = [("", ModelConfig.DESCRIPTOR)]
    for key, block in queue:
        if key not in blocks:
            blocks[key] = {field.name: _described(field) for field in block.fields}
            inner = [field.message_type for field in block.fields if field.message_type]
            queue += [(each.full_name, each) for each in inner]
    return blocks


def _described(field: Any) -> dict[str, Any]:
    is_list = is_repeated(field) and not is_map(field)
    if field.message_type is not None:
        return {"kind": "block", "list": is_list, "block": field.message_type.full_name}
    if field.enum_type is not None:
        values = [name for name in field.enum_type.values_by_name if name != "TYPE_INVALID"]
        return {"kind": "choice", "list": is_list, "values": values}
    if field.cpp_type == field.CPPTYPE_BOOL:
        return {"kind": "choice", "list": is_list, "values": ["true", "false"]}
    return {"kind": "text" if field.cpp_type == field.CPPTYPE_STRING else "number", "list": is_list}


def _model_tensors(
    folder: ModelFolder, text: str, backends: Backends, options: RuntimeOptions
) -> dict[str, list[str]]:
    """What the model file has: the config that lists no tensors is completed with all of them."""
    written = ModelConfig()
    with contextlib.suppress(ConfigError):
        written = parse(text)
    bare = ModelConfig(**{key: getattr(written, key) for key in _CHOOSE_THE_GRAPH})
    bare.parameters.MergeFrom(written.parameters)
    for config in (bare, ModelConfig()):
        with contextlib.suppress(WorkbenchError):
            raise_errors(validate(config, None))
            version = planning.versions_to_serve(folder, written)[0][-1]
            source, backend = planning.choose_source(folder, version, config, backends)
            return _names(planning.plan_version(source, backend, options).source.config)
    return _names(ModelConfig())


def _names(config: ModelConfig) -> dict[str, list[str]]:
    return {side: [each.name for each in getattr(config, side)] for side in ("input", "output")}
