"""Run any kind of model on a data set, for `compare_answers`.

An `Adapter` gives served models, ONNX files, Keras models and functions one interface. A `Runner`
fits the data to an adapter's input names, types and layout, and notes each change that it makes.
"""

import math
from bisect import bisect
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from workbench._base.errors import LoadError, ModelError, RequestError, WorkbenchError
from workbench._models.backends import onnx
from workbench._models.backends.base import ModelSource, Placement
from workbench._server import ServedModel, ServerCore
from workbench._triton.casting import cast
from workbench._triton.client import Client, describe
from workbench._triton.config import ModelConfig, signature_of
from workbench._triton.config.contract import Contract
from workbench._triton.tensors import (
    Array,
    Tensors,
    TensorSpec,
    as_array,
    as_bytes_tensor,
    datatype_of,
    format_shape,
    shape_fits,
)

_MAX_BATCH_SIZE = 64
Shapes = Mapping[str, Sequence[int] | None]  # of one row


@dataclass
class Adapter:
    """One of the two models in a comparison."""

    name: str
    inputs: Sequence[TensorSpec] | None  # None if it takes the data as it comes
    run: Callable[[Tensors], Mapping[str, Array]]
    max_batch_size: int = 0  # 0 if it has none, or does not say
    graph: Path | None = None  # its ONNX file
    labels: Mapping[str, Sequence[str]] = field(default_factory=dict)
    served: Contract | None = None

    @property
    def contract(self) -> Contract | None:
        """What it takes, if it says enough to read a data set by."""
        if self.served or not self.inputs or any(spec.shape is None for spec in self.inputs):
            return self.served
        inputs = [vars(spec) | {"shape": list(spec.shape or ())} for spec in self.inputs]
        return Contract.from_metadata({"name": self.name, "inputs": inputs}, {})

    @property
    def batch_size(self) -> int:
        return min(self.max_batch_size or _MAX_BATCH_SIZE, _MAX_BATCH_SIZE)


def for_served(client: Client, model: str, version: int | None, where: str = "") -> Adapter:
    contract = describe(client, model, version).contract
    return Adapter(
        model + ("" if version is None else f" v{version}") + where,
        list(contract.inputs.values()),
        lambda inputs: client.infer(model, inputs, version=version),
        contract.max_batch_size or int(contract.batched),  # one row is safe if no limit is known
        served=contract,
    )


def for_stored(core: ServerCore, plan: ServedModel, text: str, cleanup: ExitStack) -> Adapter:
    """Load a version that is not being served, for this comparison alone."""
    config = plan.config
    instances = core.open_instances(config.name, plan.version, text, 1)
    cleanup.callback(core.close, instances)
    name, run = f"{config.name} v{plan.version}", partial(core.run_once, instances)
    return Adapter(
        name, signature_of(config).inputs, run, config.max_batch_size, served=plan.contract
    )


def for_onnx(path: Path) -> Adapter:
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
    return Adapter(path.name, signature.inputs, instance.execute, graph=path)


def for_keras(model: Any, keras: Any) -> Adapter:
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

    return Adapter(f"Keras model {model.name}", inputs, run)


def for_function(call: Callable[..., Any]) -> Adapter:
    def run(tensors: Tensors) -> Tensors:
        return _named(call(**tensors) if len(tensors) > 1 else call(*tensors.values()), ())

    return Adapter(getattr(call, "__name__", type(call).__name__), None, run)


def _named(results: Any, names: Sequence[str]) -> Tensors:
    if not isinstance(results, Mapping):
        results = results if isinstance(results, list | tuple) else [results]
        if len(names) != len(results):
            names = [f"output_{index}" for index in range(len(results))]
        results = dict(zip(names, results, strict=True))
    arrays = {name: as_array(value) for name, value in results.items()}
    return {n: as_bytes_tensor(a) if a.dtype.kind in "OSUT" else a for n, a in arrays.items()}


def pair_names(ours: Shapes, theirs: Shapes) -> dict[str, tuple[str, str]]:
    """Match our tensors to theirs. Each matched name maps to its partner and how it was chosen."""
    pairs = {name: (name, "") for name in ours if name in theirs}
    left = {name: _size(shape) for name, shape in ours.items() if name not in pairs}
    right = {name: _size(shape) for name, shape in theirs.items() if name not in pairs}
    if len(left) == len(right) == 1:
        return pairs | {next(iter(left)): (next(iter(right)), "as the only candidate")}
    for name, size in list(left.items()):
        alike = [other for other, each in right.items() if each == size]
        if size and len(alike) == 1 and list(left.values()).count(size) == 1:
            pairs[name] = (alike[0], "by size")
            del left[name], right[alike[0]]
    if len(left) == len(right):
        pairs |= {a: (b, "by order, so check that") for a, b in zip(left, right, strict=True)}
    return pairs


def _size(shape: Sequence[int] | None) -> int | None:
    return None if shape is None or -1 in shape else math.prod(shape)


def fit_rows(rows: Array, dims: Sequence[int]) -> tuple[Array, str] | None:
    """Give the rows the shape `dims` and say how, or return None if they would lose meaning."""
    shape = rows.shape[1:]
    if shape_fits(shape, dims):
        return rows, ""
    long_ours, long_theirs = ([size for size in each if size != 1] for each in (shape, dims))
    if shape_fits(long_ours, long_theirs):
        sizes = iter(long_ours)
        fitted = rows.reshape(len(rows), *(1 if size == 1 else next(sizes) for size in dims))
        return fitted, f"reshaped to {format_shape(fitted.shape[1:])}"
    if len(shape) == 3:
        for source, target, where in ((3, 1, "first"), (1, 3, "last")):
            moved = np.moveaxis(rows, source, target)
            if rows.shape[source] <= 4 and shape_fits(moved.shape[1:], dims):
                return moved, f"with channels moved {where}"
    if 1 in (len(long_ours), len(long_theirs)) and math.prod(shape) == _size(dims):
        return rows.reshape(len(rows), *dims), f"reshaped to {format_shape(dims)}"
    return None


class Rows:
    """A data set in parts, each with rows of one shape. Rows are numbered across the parts."""

    def __init__(self, parts: Sequence[Tensors]) -> None:
        self.parts = parts
        self._starts = [0, *accumulate(len(next(iter(part.values()))) for part in parts)]
        self.count = self._starts[-1]

    def locate(self, row: int) -> tuple[Tensors, int, int]:
        """The part that holds a row, the row's index in it, and the part's length."""
        index = bisect(self._starts, row) - 1
        first, end = self._starts[index : index + 2]
        return self.parts[index], row - first, end - first


class Runner:
    """Runs one model on a data set, in the batches and the layout that the model takes."""

    def __init__(self, model: Adapter, data: Rows) -> None:
        self.model = model
        self.notes: list[str] = []
        self.sizes: dict[str, Array] = {}  # the values in each row of an output that varies
        self._step, self._padded, self._batch_axis = model.batch_size, False, True
        if model.inputs is not None:
            data = Rows([self._fitted(model.inputs, part) for part in data.parts])
        self._rows = data

    def request(self, row: int, count: int = 1) -> Tensors:
        part, start, length = self._rows.locate(row)
        if not self._batch_axis:
            return {name: rows[start, ...] for name, rows in part.items()}
        stop = start + self._step if self._padded else min(start + count, length)
        chosen = np.arange(start, stop).clip(max=length - 1)
        return {name: rows[chosen] for name, rows in part.items()}

    def answers(self) -> Tensors:
        """Each output for the whole data set, one row for each input. Short rows end in zeros."""
        parts, row = [], 0
        while row < self._rows.count:
            _, start, length = self._rows.locate(row)
            count = min(self._step, length - start)
            parts.append({name: rows[:count] for name, rows in self._answer(row, count).items()})
            row += count
        try:
            return {name: self._joined(name, [part[name] for part in parts]) for name in parts[0]}
        except (ValueError, KeyError):
            raise ModelError(
                f"the outputs of {self.model.name} change their names or their number of axes "
                "from one input to the next, so they cannot be compared row by row"
            ) from None

    def _joined(self, name: str, parts: list[Array]) -> Array:
        shapes = np.array([part.shape[1:] for part in parts], int)
        if (shapes == shapes[0]).all():
            return np.concatenate(parts)
        self.sizes[name] = np.repeat(shapes.prod(axis=1), [len(part) for part in parts])
        gaps = [[(0, 0), *((0, n) for n in shapes.max(axis=0) - shape)] for shape in shapes]
        return np.concatenate([np.pad(part, gap) for part, gap in zip(parts, gaps, strict=True)])

    def _answer(self, start: int, count: int) -> Tensors:
        request = self.request(start, count)
        try:
            outputs = dict(self.model.run(request))
        except WorkbenchError as error:
            rows = f"{start} to {start + count - 1}"
            raise type(error)(f"{self.model.name} failed on inputs {rows}: {error}") from None
        if not self._batch_axis:
            return {name: array[None] for name, array in outputs.items()}
        sent = len(next(iter(request.values())))
        for name, array in outputs.items():
            if array.shape[:1] != (sent,):
                raise ModelError(
                    f"output '{name}' of {self.model.name} has the shape "
                    f"{format_shape(array.shape)} for {sent} inputs; it needs a row for each"
                )
        return outputs

    def _fitted(self, inputs: Sequence[TensorSpec], data: Tensors) -> Tensors:
        specs = {spec.name: spec for spec in inputs if not spec.optional or spec.name in data}
        wanted = {name: spec.shape and spec.shape[1:] for name, spec in specs.items()}
        pairs = pair_names(wanted, {name: rows.shape[1:] for name, rows in data.items()})
        if missing := [name for name in specs if name not in pairs]:
            raise RequestError(
                f"{self.model.name} has the inputs {list(specs)}, and nothing in the data is "
                f"clearly '{missing[0]}'; give the data as a dict of arrays under those names"
            )
        return {name: self._fit(specs[name], *pairs[name], data) for name in specs}

    def _fit(self, spec: TensorSpec, source: str, why: str, data: Tensors) -> Array:
        given = data[source]
        rows, change = given, ""
        if spec.shape is not None:
            rows, change = self._fit_shape(spec.name, spec.shape, given)
        rows = cast(spec.name, spec.datatype, rows)
        changes = [change, f"as {spec.datatype}" * (rows.dtype != given.dtype)]
        if len(data) > 1 and why:
            changes.insert(0, f"from '{source}', paired {why}")
        if any(changes):
            how = ", ".join(filter(None, changes))
            if (said := f"{self.model.name} got its input '{spec.name}' {how}.") not in self.notes:
                self.notes.append(said)
        return rows

    def _fit_shape(self, name: str, shape: Sequence[int], rows: Array) -> tuple[Array, str]:
        may_lack_axis = not self.model.max_batch_size
        if may_lack_axis and shape_fits(rows.shape[1:], shape):
            self._step, self._batch_axis = 1, False
            return rows, ""
        if shape and (fitted := fit_rows(rows, shape[1:])):
            if shape[0] != -1:
                self._step, self._padded = shape[0], True
            return fitted
        if may_lack_axis and (fitted := fit_rows(rows, shape)):
            self._step, self._batch_axis = 1, False
            return fitted
        raise RequestError(
            f"input '{name}' of {self.model.name} has the shape {format_shape(shape)}, and the "
            f"data is {format_shape(rows.shape)}; the data's first axis must count its "
            "inputs"
        )
