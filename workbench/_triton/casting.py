"""Converts a user's values to arrays of Triton's data types, and refuses to lose any value."""

import math
from collections.abc import Mapping, Sequence
from decimal import Decimal
from numbers import Real

import numpy as np

from workbench._base.errors import RequestError
from workbench._triton.tensors import (
    DTYPES,
    Array,
    Tensors,
    as_array,
    as_bytes_tensor,
    datatype_of,
    dtype_of,
    format_shape,
    is_missing,
)


def wire_tensors(inputs: Mapping[str, object]) -> Tensors:
    if not isinstance(inputs, Mapping) or not all(isinstance(name, str) for name in inputs):
        raise RequestError("give the inputs as a dict of arrays, keyed by the inputs' names")
    return {name: wire_array(name, value) for name, value in inputs.items()}


def wire_array(name: str, value: object) -> Array:
    """`value` as an array of one of the protocol's types."""
    array = _array(name, value)
    if array.dtype.kind in "OSUT":
        if not all(isinstance(item, str | bytes) for item in array.flat):
            _check_none_missing(name, array)
            raise RequestError(f"input '{name}' must hold only numbers, or only text or bytes")
        return as_bytes_tensor(array)
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    if datatype_of(array.dtype) not in DTYPES:
        raise RequestError(
            f"input '{name}' is of type {array.dtype}, which the protocol cannot carry; "
            f"convert it to one of {', '.join(DTYPES)}"
        )
    return array


def cast(name: str, datatype: str, value: object, *, tabular: bool = False) -> Array:
    """`value` as that type, provided that only precision is lost.

    For a `tabular` model, a missing value becomes NaN or empty text.
    """
    given, dtype = _array(name, value), dtype_of(datatype, name)
    if given.dtype == object and tabular:
        given = _with_gaps_filled(given, b"" if datatype == "BYTES" else np.nan)
    # Beside a float or a small integer, NumPy rounds a large integer.
    if given.dtype.kind == "f" and dtype.itemsize == 8 and dtype.kind in "iu":
        given = np.array(value, object) if isinstance(value, list | tuple) else given
    if given.dtype == object and datatype != "BYTES" and _are_numbers(given):
        return _cast_objects(name, datatype, given)
    given = wire_array(name, given)
    if given.size and (given.dtype == object) != (datatype == "BYTES"):
        held = "text" if given.dtype == object else "numbers"
        raise RequestError(f"input '{name}' is {datatype}, but its data is {held}")
    with np.errstate(all="ignore"):
        array = given.astype(dtype, copy=False)
    if array is not given and given.size:
        exact = array.dtype.kind in "biu"
        lost = array != given if exact else np.isfinite(given) & ~np.isfinite(array)
        if lost.any():
            raise RequestError(f"input '{name}' is {datatype}, which cannot hold {given[lost][0]}")
    return array


def arranged(name: str, flat: Array, shape: Sequence[int]) -> Array:
    """The values in `shape`, which may have one variable axis."""
    try:
        return flat.reshape(shape)
    except ValueError:
        raise RequestError(
            f"input '{name}' of shape {format_shape(shape)} takes "
            f"{'a multiple of ' * (-1 in shape)}{abs(math.prod(shape)):,} values, "
            f"but has {flat.size:,}"
        ) from None


def _array(name: str, value: object) -> Array:
    try:
        return as_array(value)
    except (ValueError, TypeError) as error:
        why: object = error
        if isinstance(value, list) and len({len(r) for r in value if isinstance(r, list)}) > 1:
            why = "its rows differ in length; pad them, as a tokenizer does with padding=True"
        raise RequestError(f"input '{name}' is not an array: {why}") from None


def _check_none_missing(name: str, array: Array) -> None:
    for index, item in np.ndenumerate(array):
        if is_missing(item):
            raise RequestError(
                f"input '{name}' has no value at {list(index)}, which is {item} or masked. Only a "
                "tabular model takes missing values; put in a value, such as float('nan') or ''"
            )


def _with_gaps_filled(array: Array, filler: object) -> Array:
    """pandas also marks a gap in text with NaN."""
    items = (
        filler if is_missing(item) or (isinstance(item, float) and np.isnan(item)) else item
        for item in array.flat
    )
    return np.fromiter(items, object, array.size).reshape(array.shape)


def _are_numbers(array: Array) -> bool:
    return all(issubclass(kind, Real | Decimal | np.bool_) for kind in set(map(type, array.flat)))


def _cast_objects(name: str, datatype: str, numbers: Array) -> Array:
    """For numbers that NumPy has no common type for, such as Decimals or very large integers."""
    dtype = DTYPES[datatype]
    try:
        array = numbers.astype(dtype if dtype.kind in "biu" else np.float64)
    except (ArithmeticError, ValueError) as error:
        raise RequestError(
            f"input '{name}' is {datatype}, which cannot hold one of these values: {error}"
        ) from None
    if dtype.kind in "biu" and (lost := array.astype(object) != numbers).any():
        raise RequestError(f"input '{name}' is {datatype}, which cannot hold {numbers[lost][0]}")
    return cast(name, datatype, array)
