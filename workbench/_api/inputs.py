"""Turns what a person passes to `infer` into the model's input tensors."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from workbench._base.errors import RequestError
from workbench._triton.client.arguments import TABULAR_BACKENDS, Declared, by_name, cast, wire_array
from workbench._triton.tensors import Array, Tensors


def as_inputs(
    model: str,
    inputs: Collection[Declared],
    given: Any,
    columns: Callable[[], Sequence[str]] = tuple,
    backend: str = "",
) -> Tensors:
    """`columns` gives the names of a table model's columns. Only a data frame needs them."""
    if hasattr(given, "columns"):
        given = _from_frame(given, inputs, columns())
    datatypes = {each.name: each.datatype for each in inputs}
    named = by_name(model, inputs, given)
    tabular = backend in TABULAR_BACKENDS
    return {
        name: _array(name, value, datatypes.get(name), tabular) for name, value in named.items()
    }


def _from_frame(frame: Any, inputs: Collection[Declared], columns: Sequence[str]) -> Any:
    """A column for each input, or else one matrix, which the model reads by position."""
    missing = [name for name in columns if name not in frame.columns]
    if len(missing) < len(columns):  # otherwise the model or the frame has no names to go by
        if missing:
            raise RequestError(f"the data frame lacks the columns {missing}; add or rename them")
        frame = frame[list(columns)]
    if all(each.name in frame.columns for each in inputs):
        return {
            each.name: np.asarray(frame[each.name], object)[:, None].tolist() for each in inputs
        }
    return frame


def _array(name: str, value: Any, datatype: str | None, tabular: bool) -> Array:
    """Lists take the model's type. Arrays keep theirs, so the server says what Triton would."""
    may_have_gaps = tabular and (np.ma.is_masked(value) or getattr(value, "dtype", None) == "O")
    if datatype is None or (hasattr(value, "dtype") and not may_have_gaps):
        return wire_array(name, value)
    return cast(name, datatype, value, tabular=tabular)
