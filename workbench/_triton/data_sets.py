"""The one kind of data set that every call takes, and how it becomes a model's requests.

A data set is an array whose first axis counts its rows, a dict of such arrays by input name, a
data frame, a list of requests, or the path of perf_analyzer's input data. Rows of different
lengths may be given as a list in place of an array, as a tokenizer gives them.
"""

import os
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, TypeAlias, TypeGuard

import numpy as np

from workbench._base.errors import RequestError
from workbench._base.files import as_path
from workbench._triton.casting import cast, wire_array
from workbench._triton.config.contract import Contract, TensorConfig
from workbench._triton.input_data import (
    Shapes,
    check_complete,
    check_shape,
    read_samples,
    read_streams,
)
from workbench._triton.tensors import Array, Tensors, shape_fits

# `Any` is for a data frame, since pandas is optional.
DataSet: TypeAlias = str | os.PathLike[str] | Array | Mapping[str, Any] | Sequence[Any] | Any


def requests_of(model: Contract, data: DataSet, shapes: Shapes | None = None) -> list[Tensors]:
    """The data set as requests in the model's types, with a batch axis if the model has one.

    Each row is a request, except that arrays which fit in one request stay whole.
    """
    if paths := paths_in(data):
        return [request for stream in streams_of(model, paths, shapes or {}) for request in stream]
    if shapes:
        raise RequestError("arrays have their own shapes; leave out shapes")
    if is_request_list(data):
        return _each(model, data, "request")
    columns = model.name_values(data)
    are_arrays = all(isinstance(values, np.ndarray) for values in columns.values())
    if any(map(is_ragged, columns.values())):
        return _each(model, split_rows(columns), "row")
    arrays = {name: _cast(model, name, values) for name, values in columns.items()}
    if model.batched:
        request = _request(model, arrays)
        rows = rows_in(model, request)
        if are_arrays and rows <= (model.max_batch_size or rows):
            return [request]
        return [{name: a[row : row + 1] for name, a in request.items()} for row in range(rows)]
    if all(
        shape_fits(a.shape, model.inputs[name].dims) or not a.ndim for name, a in arrays.items()
    ):
        return [_request(model, arrays)]
    return _each(model, split_rows(arrays), "row")


def columns_of(data: Any, other: DataSet = None) -> Any:
    """The data set where there is no model: its rows, or a dict of them by input name.

    Rows are an array, or a list of arrays if their shapes differ. `other` is a data set of the same
    inputs, which settles what `data` leaves open, such as the shape of a file's flat values.
    """

    @cache
    def row_like(name: str) -> Array | None:
        rows = None if other is None or (paths_in(other) and paths_in(data)) else columns_of(other)
        rows = rows.get(name) if isinstance(rows, Mapping) else rows
        return rows[0, ...] if isinstance(rows, np.ndarray) and rows.ndim and len(rows) else None

    if paths := paths_in(data):
        samples = [each for path in paths for each in read_samples(path, row_like)]
        return {name: _stacked(name, rows) for name, rows in _by_name(samples).items()}
    if is_request_list(data):
        return {
            name: _stacked(name, _rows_in(name, values, row_like(name)))
            for name, values in _by_name(data).items()
        }
    if hasattr(data, "columns"):
        names = other.keys() if isinstance(other, Mapping) else ()
        named = [n for n in data.columns if n in names or is_ragged(np.asarray(data[n]))]
        if not named and any(
            isinstance(row, str | bytes) for n in data.columns for row in data[n][:1]
        ):
            named = list(data.columns)  # text and numbers make no array together
        if named:
            data = {name: list(data[name]) for name in named}
    if isinstance(data, Mapping):
        return {name: _as_rows(name, values) for name, values in data.items()}
    return _as_rows("x", data)


def _by_name(requests: Sequence[Any]) -> dict[str, list[Any]]:
    for index, request in enumerate(requests):
        if not isinstance(request, Mapping) or request.keys() != requests[0].keys():
            raise RequestError(
                f"request {index} must be a dict of the inputs {list(requests[0])}, as the first is"
            )
    return {name: [request[name] for request in requests] for name in requests[0]}


def _rows_in(name: str, values: Sequence[Any], like: Array | None) -> list[Array]:
    """The rows of one input in several requests, each of which may lack its batch axis."""
    arrays = [wire_array(name, each) for each in values]
    shapes = {array.shape for array in arrays}
    are_rows = () in shapes or (like is not None and shapes == {like.shape})
    if are_rows or (all(len(shape) == 1 for shape in shapes) and (like is None or like.ndim)):
        return arrays
    return [row for array in arrays for row in array]


def _as_rows(name: str, values: Any) -> Array | list[Array]:
    if not is_ragged(values):
        return wire_array(name, values)
    rows = [wire_array(name, row) for row in values]
    has_batch_axes = all(row.ndim > 1 and len(row) == 1 for row in rows)
    return _stacked(name, [row[0] for row in rows] if has_batch_axes else rows)


def _stacked(name: str, rows: list[Array]) -> Array | list[Array]:
    return rows if len({np.shape(row) for row in rows}) > 1 else wire_array(name, np.stack(rows))


def streams_of(model: Contract, paths: Sequence[Path], shapes: Shapes) -> list[list[Tensors]]:
    """The requests in perf_analyzer's files, grouped into the sequences that the files give."""
    return [
        [{name: a[None] if model.batched else a for name, a in row.items()} for row in stream]
        for path in paths
        for stream in read_streams(path, model, shapes)
    ]


def paths_in(data: DataSet) -> list[Path]:
    """The files that `data` names. In a list, only path objects count: text there is data."""
    if isinstance(data, str | os.PathLike):
        return [as_path(data)]
    if isinstance(data, list | tuple) and all(isinstance(item, os.PathLike) for item in data):
        return [as_path(item) for item in data]
    return []


def is_request_list(data: DataSet) -> TypeGuard[Sequence[Mapping[str, Any]]]:
    return isinstance(data, list | tuple) and bool(data) and isinstance(data[0], Mapping)


def is_ragged(values: Any) -> bool:
    """Whether these are rows that cannot be read as one array."""
    holds_objects = getattr(values, "dtype", None) == np.dtype(object) and values.ndim == 1
    if not (holds_objects or isinstance(values, list | tuple)):
        return False
    shapes = {
        len(row) if isinstance(row, list | tuple) else getattr(row, "shape", ()) for row in values
    }
    return bool(shapes - {()}) if holds_objects else len(shapes) > 1


def rows_in(model: Contract, request: Tensors) -> int:
    return len(next(iter(request.values()))) if model.batched else 1


def split_rows(columns: Mapping[str, Any]) -> list[dict[str, Any]]:
    counts = {
        name: len(values) if isinstance(values, list | tuple) or np.ndim(values) else 0
        for name, values in columns.items()
    }
    _check_counts(counts)
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _each(model: Contract, items: Sequence[Any], kind: str) -> list[Tensors]:
    requests = []
    for index, item in enumerate(items):
        try:
            requests.append(_request(model, model.name_values(item)))
        except RequestError as error:
            raise RequestError(f"{kind} {index}: {error}") from None
    return requests


def _request(model: Contract, values: Mapping[str, Any]) -> Tensors:
    request = {
        name: _shaped(model.input(name), _cast(model, name, value))
        for name, value in values.items()
    }
    check_complete(model, request)
    if model.batched:
        _check_counts({name: len(array) for name, array in request.items()})
    return request


def _cast(model: Contract, name: str, value: Any) -> Array:
    return cast(name, model.input(name).datatype, value, tabular=model.tabular)


def _shaped(tensor: TensorConfig, array: Array) -> Array:
    """The array with any axis of size 1 that it lacks: the batch axis, or a last one."""
    given = array.shape
    choices = [given, (1, *given)]
    if tensor.shape[-1:] == (1,):
        choices += [(*given, 1), (1, *given, 1)]
    shape = next((each for each in choices if shape_fits(each, tensor.shape)), given)
    check_shape(tensor, shape[1:] if tensor.batched and len(shape) > len(tensor.dims) else shape)
    return array.reshape(shape)


def _check_counts(rows: Mapping[str, int]) -> None:
    if len(set(rows.values())) > 1 or 0 in rows.values():
        raise RequestError(f"the inputs need the same number of rows, at least 1, not {rows}")
