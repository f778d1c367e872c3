"""Triton's functions are written in C++ and convert few arguments. These refuse what they refuse.

Code that runs here must not fail there, so nothing is converted that Triton would not convert.
"""

import operator
from collections.abc import Mapping
from typing import Any, NoReturn, TypeVar

Kind = TypeVar("Kind")


class Native:
    """Like Triton's objects, it takes no new attributes, and cannot be copied or pickled."""

    __slots__ = ("__weakref__",)

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"cannot pickle or copy a {type(self).__name__}; use the arrays in it")


def wrong_type(what: str, wanted: str, value: object, advice: str = "") -> TypeError:
    given = "None" if value is None else type(value).__name__
    return TypeError(f"{what} must be {wanted}, not {given}" + (advice and f"; {advice}"))


def text(what: str, value: object) -> str:
    if isinstance(value, str):
        return str(value)
    if isinstance(value, bytes | bytearray):
        return value.decode(errors="backslashreplace")
    raise wrong_type(what, "text", value, "convert it with str()")


def whole_number(what: str, value: Any, lowest: int = 0, bits: int = 64) -> int:
    if not hasattr(value, "__index__"):
        raise wrong_type(what, "a whole number", value, "convert it with int()")
    if not lowest <= (number := operator.index(value)) < 2**bits:
        raise TypeError(f"{what} must be from {lowest} to {2**bits - 1}, not {number}")
    return number


def number(what: str, value: Any) -> float:
    if not hasattr(value, "__float__"):
        raise wrong_type(what, "a number", value, "convert it with float()")
    return float(value)


def flag(what: str, value: object) -> bool:
    if not hasattr(value, "__bool__"):
        raise wrong_type(what, "True or False", value)
    return bool(value)


def instance(what: str, value: object, kind: type[Kind], wanted: str) -> Kind:
    if not isinstance(value, kind):
        raise wrong_type(what, wanted, value)
    return value


def listed(what: str, values: Any) -> list[Any]:
    if isinstance(values, str | bytes | Mapping) or not hasattr(values, "__getitem__"):
        is_many = hasattr(values, "__iter__") and not isinstance(values, str | bytes)
        advice = "convert it with list()" if is_many else "put its items in [ ]"
        raise wrong_type(what, "a list", values, advice)
    return list(values)
