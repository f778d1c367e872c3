"""How much one request may hold. Each check comes before the memory is taken."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from workbench._errors import RequestError
from workbench._images import MAX_PIXELS
from workbench._tensors import dtype_of, format_shape

_ESCAPE = re.compile(rb"\\.")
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
    """Settles most requests. `find` skips through numbers many times faster than `count`."""
    for bracket in b"[{":
        at = text.find(bracket)
        while at >= 0:
            if (limit := limit - 1) < 0:
                return True
            at = text.find(bracket, at + 1)
    return False


def _nests_deeper_than(limit: int, text: bytes) -> bool:
    if b"\\" in text:
        text = _ESCAPE.sub(b"", text)
    depth = quotes = 0
    for start in range(0, len(text), _PIECE_BYTES):
        marks = np.frombuffer(text[start : start + _PIECE_BYTES].translate(None, _FILLER), np.uint8)
        if marks.size:
            quoted = quotes + np.cumsum(marks == ord('"'))
            depths = depth + np.cumsum(_STEPS[marks] * (quoted % 2 == 0))
            if depths.max() > limit:
                return True
            depth, quotes = depths[-1], quoted[-1]
    return False
