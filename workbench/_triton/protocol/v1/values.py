"""Tensors as nested JSON lists. The nesting gives the shape, and the model gives the type."""

import base64
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np

from workbench._base.errors import RequestError
from workbench._triton.config.findings import brief, quoted
from workbench._triton.protocol import json_values
from workbench._triton.protocol.json_pieces import LISTS, LongList, pieces
from workbench._triton.protocol.limits import Limits
from workbench._triton.tensors import (
    DTYPES,
    MAX_AXES,
    PIECE_ELEMENTS,
    Array,
    Tensors,
    TensorSpec,
    append,
    bytes_elements,
    datatype_of,
    format_shape,
    joined,
    with_shape,
)

_EXACT = 2**53  # a larger float may not be the number that was written
_FROM_URL_SAFE = str.maketrans("-_", "+/", "\r\n")


class _UnevenError(RequestError):
    def __init__(self, name: str, shape: Sequence[int]) -> None:
        super().__init__(
            f"input '{name}' is uneven: it starts like the shape {format_shape(shape)}, but its "
            "lists differ in length or depth. Pad them to one size"
        )
        self.name, self.shape = name, shape


def read_inputs(specs: Sequence[TensorSpec], given: object, limits: Limits) -> Tensors:
    """From an object of tensors by name or, if the model has one input, from that tensor."""
    named = by_name(specs, given)
    check_names(specs, named)
    return {spec.name: read(spec, named[spec.name], limits) for spec in specs if spec.name in named}


def by_name(specs: Sequence[TensorSpec], given: object) -> Mapping[str, Any]:
    if isinstance(given, dict) and not (is_b64(given) and all(s.name != "b64" for s in specs)):
        return given
    needed = [spec for spec in specs if not spec.optional] or specs
    if len(needed) != 1:
        raise RequestError(
            f"the model's inputs are {quoted(spec.name for spec in specs)}, so send an object "
            f"that names each, not {json_values.brief(given)}"
        )
    return {needed[0].name: given}


def check_names(specs: Sequence[TensorSpec], names: Iterable[str]) -> None:
    known, given = [spec.name for spec in specs], dict.fromkeys(names)
    for name in given:
        if name not in known:
            raise RequestError(
                f"the model has no input '{brief(name)}'; its inputs are {quoted(known)}"
            )
    if missing := [spec.name for spec in specs if not spec.optional and spec.name not in given]:
        raise RequestError(f"the model also needs {quoted(missing)}")


def read_rows(
    rows: list[Any] | LongList, read_some: Callable[[list[Any], int], Tensors], limits: Limits
) -> Tensors:
    """`read_some` makes the tensors of a list of rows, given the index of the first."""
    if isinstance(rows, list):
        return read_some(rows, 0)
    flats: Tensors = {}
    shapes: dict[str, list[int]] = {}
    start = 0
    for piece in pieces(rows):
        try:
            tensors = read_some(piece, start)
        except _UnevenError as error:  # which tells of this piece alone
            whole = shapes.get(error.name, [len(rows), *error.shape[1:]])
            raise _UnevenError(error.name, whole) from None
        if len(piece) == len(rows):
            return tensors
        for name, array in tensors.items():
            shape = [len(rows), *array.shape[1:]]
            if name not in flats:
                limits.check_tensor(name, datatype_of(array.dtype), shape)
                flats[name], shapes[name] = np.empty(0, array.dtype), shape
            if shape != shapes[name]:
                raise _UnevenError(name, shapes[name])
            append(flats[name], array)
        start += len(piece)
    return {name: with_shape(name, flat, shapes[name]) for name, flat in flats.items()}


def read(spec: TensorSpec, value: object, limits: Limits) -> Array:
    name, datatype = spec.name, spec.datatype
    shape, is_long = _shape_of(name, value)
    limits.check_tensor(name, datatype, shape)
    if not is_long:
        return with_shape(name, _elements(spec, [value], shape, 0), shape)
    return with_shape(name, joined(_in_pieces(spec, value, shape, 0), DTYPES[datatype]), shape)


def _in_pieces(spec: TensorSpec, rows: Any, shape: list[int], axis: int) -> Iterator[Array]:
    if shape[axis : axis + 1] != [len(rows)]:
        raise _UnevenError(spec.name, shape)
    for piece in pieces(rows):
        if isinstance(piece[0], LongList):
            yield from _in_pieces(spec, piece[0], shape, axis + 1)
        else:
            yield _elements(spec, piece, shape, axis + 1)


def _elements(spec: TensorSpec, items: list[Any], shape: list[int], axis: int) -> Array:
    """A flat array of items that must each have the shape from `axis` on."""
    name, datatype = spec.name, spec.datatype
    for size in shape[axis:]:
        if set(map(type, items)) != {list} or set(map(len, items)) != {size}:
            raise _UnevenError(name, shape)
        items = list(chain.from_iterable(items))
    kinds = set(map(type, items))
    if list in kinds:
        raise _UnevenError(name, shape)
    if datatype == "BYTES":
        return bytes_elements(read_bytes(name, item) for item in items)
    if bool in kinds and datatype != "BOOL":
        raise RequestError(f"input '{name}' holds true or false, but {datatype} takes numbers")
    if float in kinds and "INT" in datatype:  # simple_tensorflow_serving's clients write 1.0
        items = [int(item) if _is_whole(item) else item for item in items]
    if datatype not in ("FP16", "BF16"):
        return json_values.read_elements(name, datatype, items)
    wide = json_values.read_elements(name, "FP64", items)
    with np.errstate(over="ignore"):
        narrow = wide.astype(DTYPES[datatype])
    if (lost := np.isinf(narrow) & np.isfinite(wide)).any():
        raise RequestError(f"input '{name}' holds {wide[lost][0]}, too large for {datatype}")
    return narrow


def _is_whole(item: object) -> bool:
    return isinstance(item, float) and item.is_integer() and abs(item) < _EXACT


def _shape_of(name: str, value: object) -> tuple[list[int], bool]:
    """The shape that its first items have, and whether it comes in pieces."""
    shape: list[int] = []
    is_long = False
    while isinstance(value, LISTS):
        if len(shape) == MAX_AXES:
            raise RequestError(f"input '{name}' has more than {MAX_AXES} axes")
        shape.append(len(value))
        is_long |= isinstance(value, LongList)
        value = next(iter(value), None)
    return shape, is_long


def is_b64(value: object) -> bool:
    return isinstance(value, dict) and len(value) == 1 and "b64" in value


def read_bytes(name: str, item: Any) -> bytes:
    if isinstance(item, str):
        return item.encode()
    if not (is_b64(item) and isinstance(item["b64"], str)):
        raise RequestError(
            f'\'{name}\' holds {json_values.brief(item)}, but takes strings or {{"b64": "..."}}'
        )
    text = item["b64"].translate(_FROM_URL_SAFE)
    try:
        return base64.b64decode(text + "=" * (-len(text) % 4), validate=True)
    except ValueError as error:
        raise RequestError(f"a 'b64' value of '{name}' is not base64: {error}") from None


def write(name: str, array: Array) -> Any:
    """In a form that `json_values.dumps` takes."""
    if array.size > PIECE_ELEMENTS:
        write_some = rows_of if array[:1].size > PIECE_ELEMENTS else write
        return json_values.write_rows(len(array), array.size, lambda s: write_some(name, array[s]))
    if array.dtype.kind == "f" and array.ndim and array.size:
        return array.astype(np.float64, order="C")  # orjson writes it with no lists in between
    return listed(name, array)


def rows_of(name: str, array: Array) -> Any:
    """As `write`, but a plain list."""
    if array[:1].size <= PIECE_ELEMENTS:
        return listed(name, array)
    return [write(name, row) for row in array]


def listed(name: str, array: Array) -> Any:
    if array.dtype != object:
        return array.tolist()
    items = np.empty(array.size, object)
    items[:] = [_write_bytes(item, name.endswith("_bytes")) for item in array.flat]
    return items.reshape(array.shape).tolist()


def _write_bytes(item: bytes, binary: bool) -> str | dict[str, str]:
    if not binary:
        try:
            return item.decode()
        except UnicodeDecodeError:
            pass
    return {"b64": base64.b64encode(item).decode()}


def write_all(outputs: Tensors) -> dict[str, Any]:
    return {name: write(name, array) for name, array in outputs.items()}
