"""The requests that a load sends in turn: made up, given as arrays, or read from files."""

import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from workbench._base.errors import RequestError
from workbench._base.files import as_path
from workbench._base.ranges import whole_number
from workbench._lab.load.declared import Input, ModelInputs, check_size
from workbench._lab.load.input_data import Shapes, parse_shape, read_samples
from workbench._triton.client.arguments import by_name
from workbench._triton.tensors import Array, Tensors

Inputs: TypeAlias = str | os.PathLike[str] | Array | Mapping[str, Any] | Sequence[Any] | None
_STRING_LENGTH = 128  # as in perf_analyzer


def build_requests(
    model: ModelInputs,
    inputs: Inputs,
    shapes: Mapping[str, Sequence[int]] | None = None,
    batch_size: int | None = None,
) -> list[Tensors]:
    if not isinstance(shapes, Mapping | None):
        raise RequestError(f"shapes must be a dict such as {{'INPUT': [3, 224]}}, not {shapes!r}")
    chosen = {name: parse_shape(model, name, shape) for name, shape in (shapes or {}).items()}
    rows = 1 if batch_size is None else whole_number("batch_size", batch_size, 1, 2**20)
    model.check_rows(rows)
    source = "random" if inputs is None else inputs
    if isinstance(source, str) and source in ("random", "zero"):
        return [_made_up(model, chosen, rows, zero=source == "zero")]
    if paths := _paths(source):
        samples = [sample for path in paths for sample in read_samples(path, model, chosen)]
        return _batched(model, samples, rows)
    if chosen:
        raise RequestError("arrays have their own shapes; leave out shapes")
    several = isinstance(source, list | tuple) and source and isinstance(source[0], Mapping)
    given: Any = source if several else [source]
    requests = [_from_arrays(model, arrays) for arrays in given]
    if batch_size is not None and model.batches:
        samples = [
            {name: array[row, ...] for name, array in request.items()}
            for request in requests
            for row in range(model.rows(request))
        ]
        return _batched(model, samples, rows)
    model.check_rows(max(map(model.rows, requests)))
    check_size(sum(map(_size, requests)), "these arrays")
    return requests


def _paths(source: object) -> list[Path]:
    """The files that `source` names. In a list, only path objects count: text there is data."""
    if isinstance(source, str | os.PathLike):
        return [as_path(source)]
    if isinstance(source, list | tuple) and all(isinstance(item, os.PathLike) for item in source):
        return [as_path(item) for item in source]
    return []


def _size(tensors: Tensors) -> int:
    return sum(
        array.nbytes + (sum(map(len, array.flat)) if array.dtype == object else 0)
        for array in tensors.values()
    )


def _made_up(model: ModelInputs, shapes: Shapes, rows: int, *, zero: bool) -> Tensors:
    everything = list(model.inputs.values())
    wanted = [tensor for tensor in everything if not tensor.optional or tensor.name in shapes]
    chance, request, size = np.random.default_rng(0), {}, 0
    for tensor in wanted or everything:
        dims = shapes.get(tensor.name, tensor.dims)
        if -1 in dims:
            raise tensor.shape_needed()
        shape = (rows, *dims) if model.batches else dims
        width = _STRING_LENGTH if tensor.datatype == "BYTES" else tensor.dtype.itemsize
        size += math.prod(shape) * width
        check_size(size, f"input '{tensor.name}'")
        if zero:
            nothing = b"0" if tensor.datatype == "BYTES" else 0
            request[tensor.name] = np.full(shape, nothing, tensor.dtype)
        else:
            request[tensor.name] = _random(tensor, math.prod(shape), chance).reshape(shape)
    return request


def _random(tensor: Input, count: int, chance: np.random.Generator) -> Array:
    if tensor.datatype == "BYTES":
        letters = chance.integers(ord("a"), ord("z") + 1, count * _STRING_LENGTH, np.uint8)
        return letters.view(f"S{_STRING_LENGTH}").astype(object)
    if tensor.dtype.kind in "biu":
        # Integers are often token ids or masks, for which 0 and 1 are always valid.
        return chance.integers(0, 2, count, np.uint8).astype(tensor.dtype)
    return chance.random(count, np.float32).astype(tensor.dtype)


def _from_arrays(model: ModelInputs, arrays: Any) -> Tensors:
    request = {}
    for name, value in by_name(model.model, model.inputs.values(), arrays).items():
        tensor = model.named(name)
        array = tensor.cast(value)
        if model.batches and array.ndim <= len(tensor.dims):
            tensor.check_shape(array.shape)
            array = array[np.newaxis]
        tensor.check_shape(array.shape[model.batches :])
        request[name] = array
    model.check_complete(request)
    if model.batches:
        rows = {name: len(array) for name, array in request.items()}
        if len(set(rows.values())) > 1 or 0 in rows.values():
            raise RequestError(f"the inputs need the same number of rows, at least 1, not {rows}")
    return request


def _batched(model: ModelInputs, samples: list[Tensors], rows: int) -> list[Tensors]:
    """Consecutive samples as requests of `rows` rows, going round again to fill the last."""
    count = math.ceil(len(samples) / rows)
    check_size(sum(map(_size, samples)) * count * rows / len(samples), "these samples")
    if not model.batches:
        return samples
    requests = []
    for first in range(0, len(samples), rows):
        group = [samples[(first + row) % len(samples)] for row in range(rows)]
        forms = [{name: array.shape for name, array in sample.items()} for sample in group]
        if other := next((form for form in forms if form != forms[0]), None):
            raise RequestError(
                f"samples of the shapes {forms[0]} and {other} cannot share a request; "
                "use a batch size of 1"
            )
        requests.append({name: np.stack([sample[name] for sample in group]) for name in group[0]})
    return requests
