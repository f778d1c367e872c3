"""Turns what a person passes to `infer` into the model's input tensors."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from workbench._client.arguments import Declared, by_name
from workbench._errors import RequestError
from workbench._tensors import Array, Tensors, dtype_of


def as_inputs(
    model: str,
    inputs: Collection[Declared],
    given: Any,
    columns: Callable[[], Sequence[str]] = tuple,
) -> Tensors:
    """`columns` gives the names of a table model's columns. Only a data frame needs them."""
    if hasattr(given, "columns"):
        given = _from_frame(given, inputs, columns())
    datatypes = {each.name: each.datatype for each in inputs}
    named = by_name(model, inputs, given)
    return {name: _array(name, value, datatypes.get(name)) for name, value in named.items()}


def _from_frame(frame: Any, inputs: Collection[Declared], columns: Sequence[str]) -> Any:
    """A column for each input, or else one matrix, which the model reads by position."""
    missing = [name for name in columns if name not in frame.columns]
    if len(missing) < len(columns):  # otherwise the model or the frame has no names to go by
        if missing:
            raise RequestError(f"the data frame lacks the columns {missing}; add or rename them")
        frame = frame[list(columns)]
    if all(each.name in frame.columns for each in inputs):
        return {each.name: _column(frame[each.name], each.datatype) for each in inputs}
    return frame


def _column(series: Any, datatype: str) -> list[list[Any]]:
    gap = "" if datatype == "BYTES" else np.nan
    return [[value] for value in series.to_numpy(object, na_value=gap)]


def _array(name: str, value: Any, datatype: str | None) -> Array:
    """Lists take the model's type. Arrays keep theirs, so the server says what Triton would."""
    try:
        if hasattr(value, "dtype") or datatype is None:
            return np.asarray(value)
        with np.errstate(over="raise"):
            array = np.array(value, dtype_of(datatype, name))
    except (ValueError, TypeError, ArithmeticError) as error:
        raise RequestError(f"cannot make a tensor of input '{name}': {error}") from None
    if array.dtype.kind in "iub" and not np.array_equal(array, value):
        raise RequestError(f"input '{name}' is {datatype}, which cannot hold these values")
    return array
