"""Checks on what a caller puts in a request, shared by both protocols."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, Protocol

import numpy as np

from workbench._errors import RequestError
from workbench._tensors import DTYPES, Array, Tensors, as_bytes_tensor, datatype_of, dtype_of

Version = int | str | None


class Declared(Protocol):
    """An input of a model."""

    @property
    def name(self) -> str: ...

    @property
    def datatype(self) -> str: ...

    @property
    def optional(self) -> bool: ...


def model_name(model: object) -> str:
    if not isinstance(model, str) or not model:
        raise RequestError(f"give the model's name as text, not {model!r}")
    return model


def version_number(version: Version) -> int | None:
    """Text will do, since a model's metadata lists its versions so. None is the newest."""
    if version is None:
        return None
    if not re.fullmatch(r"[0-9]+", str(version)):
        raise RequestError(f"version must be a whole number such as 1, not {version!r}")
    return int(version)


def version_text(version: Version) -> str:
    """The version as the protocol writes it, where empty means the newest."""
    return "" if version is None else str(version_number(version))


def by_name(model: str, inputs: Iterable[Declared], given: object) -> Mapping[str, Any]:
    """A value with no name is for the model's one required input."""
    if isinstance(given, Mapping):
        return given
    optional = {each.name: each.optional for each in inputs}
    names = [name for name in optional if not optional[name]] or list(optional)
    if len(names) != 1:
        raise RequestError(f"model '{model}' has the inputs {list(optional)}; pass a dict by name")
    return {names[0]: given}


def wire_tensors(inputs: Mapping[str, object]) -> Tensors:
    if not isinstance(inputs, Mapping) or not all(isinstance(name, str) for name in inputs):
        raise RequestError("give the inputs as a dict of arrays, keyed by the inputs' names")
    return {name: wire_array(name, value) for name, value in inputs.items()}


def wire_array(name: str, value: object) -> Array:
    """`value` as an array of one of the protocol's types."""
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise RequestError(f"input '{name}' is not an array: {error}") from None
    if array.dtype.kind in "SU" and not isinstance(value, np.ndarray):
        array = np.array(value, dtype=object)  # NumPy's fixed-width types drop trailing zero bytes
    if array.dtype.kind in "OSUT":
        if not all(isinstance(item, str | bytes) for item in array.flat):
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


def cast(name: str, datatype: str, value: object) -> Array:
    """`value` as that type, provided that only precision is lost."""
    given = wire_array(name, value)
    if given.size and (given.dtype == object) != (datatype == "BYTES"):
        held = "text" if given.dtype == object else "numbers"
        raise RequestError(f"input '{name}' is {datatype}, but its data is {held}")
    with np.errstate(all="ignore"):
        array = given.astype(dtype_of(datatype, name), copy=False)
    if array is not given and given.size:
        exact = array.dtype.kind in "biu"
        lost = array != given if exact else np.isfinite(given) & ~np.isfinite(array)
        if lost.any():
            raise RequestError(f"input '{name}' is {datatype}, which cannot hold {given[lost][0]}")
    return array
