"""Tensors and parameters as JSON."""

import json
import reprlib
import struct
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from io import BytesIO
from itertools import chain
from typing import Any

import numpy as np
import orjson

from workbench._base.errors import RequestError
from workbench._triton.messages import Parameters
from workbench._triton.protocol import json_pieces
from workbench._triton.protocol.json_pieces import LISTS, LongList, pieces
from workbench._triton.protocol.limits import Limits
from workbench._triton.tensors import (
    DTYPES,
    MAX_AXES,
    PIECE_ELEMENTS,
    Array,
    bytes_elements,
    datatype_of,
    dtype_of,
    joined,
    with_shape,
)

# `struct` is quick, and unlike NumPy it refuses text, null, 1.5 for an integer and 300 for a byte.
_STRUCT_CODES = {
    "UINT8": "B",
    "UINT16": "H",
    "UINT32": "I",
    "UINT64": "Q",
    "INT8": "b",
    "INT16": "h",
    "INT32": "i",
    "INT64": "q",
    "FP32": "f",
    "FP64": "d",
}
_BINARY_ONLY = ("FP16", "BF16")
_USUAL_LIMITS = Limits()


def loads(text: bytes, limits: Limits = _USUAL_LIMITS, tensors: bool = False) -> dict[str, Any]:
    """A request's fields. If it may hold `tensors`, any list in it may come as a `LongList`."""
    is_long = json_pieces.is_long(text)
    if is_long and not tensors:
        raise RequestError("the request JSON has far more values than this call takes; send less")
    limits.check_json(text)
    try:
        value = json_pieces.parse_long(text) if is_long else json_pieces.parse(text)
    except (orjson.JSONDecodeError, UnicodeError) as error:
        raise RequestError(f"failed to parse the request JSON buffer: {error}") from None
    if not isinstance(value, dict):
        raise RequestError("the request JSON must be an object, in braces")
    return value


def dumps(value: object) -> bytes:
    text = orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY)
    # That is orjson's spelling of NaN and Infinity, which Triton sends bare.
    if b"null" not in text or isinstance(value, orjson.Fragment):
        return text
    try:
        return json.dumps(value, separators=(",", ":"), default=np.ndarray.tolist).encode()
    except TypeError:  # it holds a list that `write_rows` has written
        if isinstance(value, dict):
            return orjson.dumps({key: orjson.Fragment(dumps(each)) for key, each in value.items()})
        assert isinstance(value, list)
        return orjson.dumps([orjson.Fragment(dumps(each)) for each in value])


def write_rows(count: int, elements: int, write: Callable[[slice], object]) -> object:
    """A list for `dumps`, whose rows `write` makes. A long one is made a piece at a time."""
    if elements <= PIECE_ELEMENTS:
        return write(slice(None))
    step = max(1, PIECE_ELEMENTS * count // elements)
    text = BytesIO()
    for start in range(0, count, step):
        text.write(b"," if start else b"[")
        text.write(dumps(write(slice(start, start + step)))[1:-1])
    text.write(b"]")
    return orjson.Fragment(text.getvalue())


def read_parameters(owner: dict[str, Any], where: str) -> Parameters:
    parameters = owner.get("parameters")
    if parameters is None:
        return {}
    if not isinstance(parameters, dict):
        raise RequestError(f"'parameters' of {where} must be an object")
    for name, value in parameters.items():
        if not isinstance(value, str | int | float):
            raise RequestError(
                f"parameter '{name}' has invalid type, in {where}; use a string, number or boolean"
            )
    return parameters


def read_flag(fields: dict[str, Any], name: str) -> bool:
    value = fields.get(name, False)
    if not isinstance(value, bool):
        raise RequestError(f"'{name}' must be true or false, got {brief(value)}")
    return value


def read_shape(name: str, shape: object) -> list[int]:
    if isinstance(shape, list) and len(shape) <= MAX_AXES:
        for size in shape:
            if type(size) is not int or size < 0:
                break
        else:
            return shape
    raise RequestError(
        f"input '{name}' needs a 'shape' that lists its real sizes as whole numbers from 0, "
        f"got {brief(shape)}"
    )


def read_tensor(name: str, datatype: str, shape: Sequence[int], data: object) -> Array:
    return with_shape(name, read_flat(name, datatype, data), shape)


def read_flat(name: str, datatype: str, data: object) -> Array:
    dtype = dtype_of(datatype, name)
    if datatype in _BINARY_ONLY:
        raise RequestError(
            f"receiving {datatype} data via JSON is not supported. Please use the binary data "
            f"format for input {name}"
        )
    if isinstance(data, list):
        return read_elements(name, datatype, data)
    if not isinstance(data, LongList):
        raise RequestError(f"'data' of input '{name}' must be a list")
    return joined((read_elements(name, datatype, piece) for piece in _plain_pieces(data)), dtype)


def read_elements(name: str, datatype: str, data: list[Any]) -> Array:
    """Nested lists as a flat array."""
    dtype, code = DTYPES[datatype], _STRUCT_CODES.get(datatype)
    # `struct` takes a boolean as 0 or 1. Looking past the first element would triple the cost.
    if code and data and type(data[0]) is not bool and (raw := _pack(code, data)):
        return np.frombuffer(raw, dtype)
    items, kinds = _flatten(data)
    if code:
        if bool not in kinds and (raw := _pack(code, items)) is not None:
            return np.frombuffer(raw, dtype)
        misfit = next(item for item in items if type(item) is bool or not _pack(code, [item]))
        raise _misfit(name, datatype, misfit)
    kind = bool if datatype == "BOOL" else str
    if kinds - {kind}:
        raise _misfit(name, datatype, next(item for item in items if type(item) is not kind))
    if datatype == "BYTES":
        return bytes_elements(item.encode() for item in items)
    return np.array(items, dtype)


def _plain_pieces(data: LongList) -> Iterator[list[Any]]:
    """Nested lists with no `LongList` among them, which hold the elements in order."""
    for piece in pieces(data):
        if isinstance(piece[0], LongList):
            yield from _plain_pieces(piece[0])
        else:
            yield piece


def write_tensor(name: str, array: Array) -> object:
    """Flat, and in a form that `dumps` takes."""
    if array.size <= PIECE_ELEMENTS:
        return write_elements(name, array)
    flat = array.ravel()
    return write_rows(flat.size, flat.size, lambda rows: write_elements(name, flat[rows]))


def write_elements(name: str, array: Array) -> Array | list[str]:
    datatype = datatype_of(array.dtype)
    if datatype in _BINARY_ONLY:
        raise RequestError(
            f"sending {datatype} data via JSON is not supported. Please use the binary data "
            f"format for output '{name}': ask for binary_data"
        )
    if datatype == "FP32":
        return array.astype(np.float64, order="C").ravel()  # Triton prints it as a double
    if datatype != "BYTES":
        return array.ravel()
    try:
        return [item.decode() for item in array.flat]
    except UnicodeDecodeError:
        raise RequestError(
            f"output '{name}' is not UTF-8 text, so it cannot be sent as JSON; ask for binary_data"
        ) from None


def _flatten(data: list[Any]) -> tuple[list[Any], set[type]]:
    """The elements of nested lists, even uneven ones, and the types among them."""
    while list in (kinds := set(map(type, data))):
        rows = data if len(kinds) == 1 else [x if type(x) is list else [x] for x in data]
        data = list(chain.from_iterable(rows))
    return data, kinds


def _pack(code: str, items: list[Any]) -> bytes | None:
    try:
        return _packer(code, len(items))(*items)
    except (struct.error, OverflowError):
        return None


@lru_cache(256)
def _packer(code: str, count: int) -> Callable[..., bytes]:
    return struct.Struct(f"<{count}{code}").pack


def _misfit(name: str, datatype: str, item: object) -> RequestError:
    wanted = {"BOOL": "true or false", "BYTES": "strings"}.get(datatype, "numbers in its range")
    if "INT" in datatype:
        limits = np.iinfo(dtype_of(datatype, name))
        wanted = f"whole numbers from {limits.min} to {limits.max}"
    return RequestError(f"input '{name}' holds {brief(item)}, but {datatype} takes {wanted}")


def brief(value: object) -> str:
    """A client's value, short enough for a message."""
    return reprlib.repr(value) if isinstance(value, (dict, *LISTS)) else json.dumps(value)[:60]
