"""How much one request may hold. Each check comes before the memory is taken."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from workbench._base.errors import RequestError
from workbench._base.images import MAX_PIXELS
from workbench._triton.tensors import Array, dtype_of, format_shape

LARGE_BYTES = 1 << 20  # more JSON or strings are decoded in pieces, away from the event loop
_DEEPEST_COMMA = 255
_FILLER = bytes(set(range(256)) - set(b'[]{}"'))
_STEPS = np.zeros(256, np.int8)
_STEPS[list(b"[{")], _STEPS[list(b"]}")] = 1, -1
_PIECE_BYTES = 32 << 10


@dataclass(frozen=True, kw_only=True)
class Limits:
    max_input_bytes: int = 64 << 20  # an HTTP body, before and after decompression
    max_grpc_bytes: int = 1 << 30
    max_header_bytes: int = 64 << 10
    max_json_depth: int = 100
    max_tensor_bytes: int = 1 << 30
    max_image_pixels: int = MAX_PIXELS

    def check_tensor(self, name: str, datatype: object, shape: Sequence[int]) -> None:
        size = math.prod(shape) * dtype_of(datatype, name).itemsize
        if size > self.max_tensor_bytes:
            raise RequestError(
                f"input '{name}' has shape {format_shape(shape)} of {datatype}, which is over "
                f"{self.max_tensor_bytes} bytes; send less, or raise --max-tensor-size"
            )

    def check_json(self, text: bytes) -> None:
        limit = self.max_json_depth
        if _opens_more_than(limit, text) and _nests_deeper_than(limit, text):
            raise RequestError(
                f"the request JSON is nested over {limit} deep; flatten it, or raise "
                "--max-json-depth"
            )


def _opens_more_than(limit: int, text: bytes) -> bool:
    """Settles most requests. `replace` skips through numbers many times faster than `count`."""
    lists = len(text) - len(text.replace(b"[", b"", limit + 1))
    return lists + len(text) - len(text.replace(b"{", b"", limit + 1)) > limit


def _nests_deeper_than(limit: int, text: bytes) -> bool:
    return any(depths.max(initial=0) > limit for _, _, depths in _nesting(text, _FILLER))


def comma_depths(text: bytes) -> bytearray:
    """For each byte of JSON, the number of brackets around it if it divides values, and else 0."""
    found, filler = bytearray(), _FILLER.replace(b",", b"")
    for piece, marks, depths in _nesting(text, filler):
        if depths.max(initial=0) > _DEEPEST_COMMA:
            raise RequestError(
                f"a request of this size may be nested {_DEEPEST_COMMA} deep; flatten its JSON"
            )
        commas = np.frombuffer(piece, np.uint8) == ord(",")
        levels = np.zeros(len(piece), np.uint8)
        levels[commas.nonzero()] = depths[marks == ord(",")].clip(0)
        found += levels.data
    return found


def _nesting(text: bytes, filler: bytes) -> Iterator[tuple[bytes, Array, Array]]:
    """Each piece of JSON, its bytes that are not filler, and their depths, or 0 within a string."""
    depth, quoted, escaped = 0, False, False
    for start in range(0, len(text), _PIECE_BYTES):
        piece = plain = text[start : start + _PIECE_BYTES]
        if escaped and piece[0] in b'\\"':
            plain = piece[1:]
        if b"\\" in plain:
            plain = plain.replace(b"\\\\", b"__").replace(b'\\"', b"__")
        escaped = plain.endswith(b"\\")
        marks = np.frombuffer(plain.translate(None, filler), np.uint8)
        in_string = np.logical_xor.accumulate(marks == ord('"')) ^ quoted
        depths = depth + np.cumsum(_STEPS.take(marks) * ~in_string, dtype=np.int32)
        if marks.size:
            depth, quoted = depths[-1], in_string[-1]
        yield piece, marks, depths * ~in_string
