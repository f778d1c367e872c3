"""Evenly nested lists of numbers, read without making the lists.

A 28x28x1 picture is 813 lists, and making them takes ten times as long as reading its numbers.
"""

import math
import re
from dataclasses import dataclass
from typing import Any

import orjson

from workbench._triton.protocol import json_pieces

_AS_DIGITS = bytes.maketrans(b"123456789.+-eE", b"0" * 14)
_AS_SPACES = bytes.maketrans(b"[]", b"  ")
# A search is three times as quick as `in`, provided that its pattern starts with the bracket.
_AFTER_END, _AFTER_START = re.compile(rb"\]0"), re.compile(rb"\[0")


@dataclass(slots=True)
class Grid:
    text: bytes
    shape: list[int]
    numbers: list[Any]

    @classmethod
    def of(cls, text: bytes, most_axes: int) -> "Grid | None":
        """None for any other text, valid JSON or not."""
        plain = text.translate(_AS_DIGITS, b" \t\r\n")
        has_stray_number = _AFTER_END.search(plain) or _AFTER_START.search(plain[::-1])
        if has_stray_number or json_pieces.is_long(text):
            return None
        if not (shape := _shape_of(plain.translate(None, b"0"), most_axes)):
            return None
        try:
            numbers = orjson.loads(b"[%b]" % text.translate(_AS_SPACES))
        except orjson.JSONDecodeError:
            return None
        return cls(text, shape, numbers) if len(numbers) == math.prod(shape) else None


def _shape_of(marks: bytes, most_axes: int) -> list[int]:
    """The shape whose brackets and commas these are, or an empty list."""
    axes = len(marks) - len(marks.lstrip(b"["))
    if axes > most_axes:
        return []
    shape, first = list[int](), b""  # the first list of each axis, from the last axis outward
    for closing in range(1, axes + 1):
        length = marks.find(b"]" * closing) + closing - (axes - closing)
        shape.insert(0, (length - 1) // (len(first) + 1))
        first = b"[%b]" % ((first + b",") * shape[0])[:-1]
    return shape if first == marks else []
