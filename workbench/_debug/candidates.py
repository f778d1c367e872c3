"""The things whose answers can be compared, each behind the same few facts."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from workbench._base.errors import LoadError
from workbench._models.backends import onnx
from workbench._models.backends.base import ModelSource, Placement
from workbench._server import ServedModel, ServerCore
from workbench._triton.client import Client
from workbench._triton.client.description import describe
from workbench._triton.config import ModelConfig, signature_of
from workbench._triton.tensors import (
    Array,
    Tensors,
    TensorSpec,
    as_array,
    as_bytes_tensor,
    datatype_of,
)

_ROWS_AT_ONCE = 64


@dataclass
class Side:
    name: str
    inputs: Sequence[TensorSpec] | None  # None if it takes the data as it comes
    run: Callable[[Tensors], Mapping[str, Array]]
    max_batch_size: int = 0  # 0 if it has none, or does not say
    graph: Path | None = None  # its ONNX file
    labels: Mapping[str, Sequence[str]] = field(default_factory=dict)

    @property
    def rows_at_once(self) -> int:
        return min(self.max_batch_size or _ROWS_AT_ONCE, _ROWS_AT_ONCE)


def served_side(client: Client, model: str, version: int | None, where: str = "") -> Side:
    description = describe(client, model, version)
    return Side(
        model + ("" if version is None else f" v{version}") + where,
        description.inputs,
        lambda inputs: client.infer(model, inputs, version=version),
        description.max_batch_size,
    )


def stored_side(core: ServerCore, plan: ServedModel, text: str, cleanup: ExitStack) -> Side:
    """A version that is not being served, loaded for this comparison alone."""
    config = plan.config
    instances = core.open_instances(config.name, plan.version, text, 1)
    cleanup.callback(core.close, instances)
    name, run = f"{config.name} v{plan.version}", partial(core.run_once, instances)
    return Side(name, signature_of(config).inputs, run, config.max_batch_size)


def onnx_side(path: Path) -> Side:
    if not path.is_file():
        raise LoadError(f"there is no ONNX file at {path}; a served model is given as server[name]")
    backend = onnx.OnnxBackend()
    config = ModelConfig(name="file", default_model_filename=path.name)
    source = ModelSource(path.parent, 1, config, staged=path.parent)
    signature = backend.describe(source)
    for tensor in signature.inputs:
        config.input.add(name=tensor.name)
    for tensor in signature.outputs:
        config.output.add(name=tensor.name)
    instance = backend.load(source, Placement(path.name, None, 1))
    return Side(path.name, signature.inputs, instance.execute, graph=path)


def keras_side(model: Any, keras: Any) -> Side:
    declared = getattr(model, "inputs", None)  # a subclassed model has none
    inputs = declared and [
        TensorSpec(
            tensor.name,
            "BYTES" if tensor.dtype == "string" else datatype_of(np.dtype(tensor.dtype)),
            tuple(-1 if size is None else size for size in tensor.shape),
        )
        for tensor in declared
    ]

    sequential = isinstance(model, keras.Sequential)
    names = [model.layers[-1].name] if sequential else getattr(model, "output_names", ())

    def run(tensors: Tensors) -> Tensors:
        arguments: Any = tensors if len(tensors) > 1 else next(iter(tensors.values()))
        if inputs and not sequential:
            arguments = keras.tree.pack_sequence_as(model.input, [tensors[t.name] for t in inputs])
        arguments = keras.tree.map_structure(keras.ops.convert_to_tensor, arguments)
        return _named(model(arguments, training=False), names)

    return Side(f"Keras model {model.name}", inputs, run)


def function_side(call: Callable[..., Any]) -> Side:
    def run(tensors: Tensors) -> Tensors:
        return _named(call(**tensors) if len(tensors) > 1 else call(*tensors.values()), ())

    return Side(getattr(call, "__name__", type(call).__name__), None, run)


def _named(results: Any, names: Sequence[str]) -> Tensors:
    if not isinstance(results, Mapping):
        results = results if isinstance(results, list | tuple) else [results]
        if len(names) != len(results):
            names = [f"output_{index}" for index in range(len(results))]
        results = dict(zip(names, results, strict=True))
    arrays = {name: as_array(value) for name, value in results.items()}
    return {n: as_bytes_tensor(a) if a.dtype.kind in "OSUT" else a for n, a in arrays.items()}
