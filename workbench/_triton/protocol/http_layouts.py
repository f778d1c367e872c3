"""A quick way through requests whose JSON has been seen before.

A client sends the same JSON with each request, apart from the id that it puts first and the
numbers of a tensor. Checking that JSON costs more than running a small model, so it is done once.
"""

import re
from typing import Any, NamedTuple

import numpy as np
import orjson

from workbench._base.errors import RequestError
from workbench._triton.messages import InferRequest, Parameters
from workbench._triton.protocol import http_infer
from workbench._triton.protocol.http_infer import Decoded
from workbench._triton.protocol.json_values import read_tensor
from workbench._triton.protocol.limits import LARGE_BYTES, Limits
from workbench._triton.protocol.shared_memory import SharedMemory
from workbench._triton.tensors import Tensors, datatype_of

_REMEMBERED, _LONGEST_JSON = 256, 4096
_LEADING_ID = re.compile(rb'\{"id":"([ !#-\[\]-~]*)",')
_DATA = re.compile(rb'"data"\s*:\s*(?=\[)')
# Another id, a region that may go away, or an escape or UTF-16, which could hide either.
_CHANGEABLE = re.compile(rb'"id"|shared_memory|\\|\0')


class _Layout(NamedTuple):
    # Each one's name, shape and type, and where its bytes begin and end after the JSON.
    inputs: list[tuple[str, tuple[int, ...], np.dtype[Any], int, int]]
    size: int | None  # of those bytes; None if the one input is a list in the JSON
    outputs: dict[str, Parameters]
    parameters: Parameters
    all_binary: bool

    def read(self, body: bytes, length: int | None, numbers: bytes) -> Tensors:
        """Empty if this request's tensors do not fit."""
        tensors = {}
        if length is None and self.size is None:
            ((name, shape, dtype, _, _),) = self.inputs
            try:
                tensors[name] = read_tensor(name, datatype_of(dtype), shape, orjson.loads(numbers))
            except (orjson.JSONDecodeError, RequestError):
                return {}
        elif length is not None and self.size == len(body) - length:
            for name, shape, dtype, start, end in self.inputs:
                tensors[name] = np.ndarray(shape, dtype, body[length + start : length + end])
        return tensors


class Layouts:
    def __init__(self, shared: SharedMemory, limits: Limits) -> None:
        self._shared, self._limits = shared, limits
        self._known: dict[bytes, _Layout] = {}

    def decode(self, model: str, version: int | None, body: bytes, length: int | None) -> Decoded:
        """The same result or error as `http_infer.decode`."""
        text, request_id, numbers = body[: min(length or 0, _LONGEST_JSON + 1)], "", b""
        if not (layout := self._known.get(text)):
            text, request_id, numbers = _take_apart(body, length)
            layout = self._known.get(text)
        if layout and (inputs := layout.read(body, length, numbers)):
            outputs, parameters = layout.outputs.copy(), layout.parameters.copy()
            request = InferRequest(model, version, inputs, request_id, outputs, parameters)
            request.layout = text
            return Decoded(request, layout.all_binary)
        decoded = http_infer.decode(model, version, body, length, self._shared, self._limits)
        if text and not _CHANGEABLE.search(text):
            self._remember(text, decoded, None if length is None else len(body) - length)
        return decoded

    def _remember(self, text: bytes, decoded: Decoded, size: int | None) -> None:
        request, inputs, end = decoded.request, [], 0
        for name, array in request.inputs.items():
            if array.dtype.hasobject or not array.size:
                return
            inputs.append((name, array.shape, array.dtype, end, end := end + array.nbytes))
        if text.count(b'"data"') != (size is None) or (size is None and len(inputs) != 1):
            return
        if len(self._known) >= _REMEMBERED:
            self._known.clear()
        outputs, parameters = request.outputs.copy(), request.parameters.copy()
        self._known[text] = _Layout(inputs, size, outputs, parameters, decoded.all_binary)


def _take_apart(body: bytes, length: int | None) -> tuple[bytes, str, bytes]:
    """The JSON that may repeat, if any; the id; and the flat list of a request that is all JSON."""
    start = end = length or 0
    if length is None and (data := _DATA.search(body, 0, _LONGEST_JSON)):
        start, end, length = data.end(), body.find(b"]", data.end()) + 1, len(body)
    if not length or start > end or length - (end - start) > _LONGEST_JSON:
        return b"", "", b""
    if end - start > LARGE_BYTES:
        return b"", "", b""
    numbers = body[start:end]
    if numbers and (numbers.rfind(b"[") or b'"' in numbers):  # that bracket was not the list's end
        return b"", "", b""
    if match := _LEADING_ID.match(body, 0, start):
        return b"{" + body[match.end() : start] + body[end:length], match[1].decode(), numbers
    return body[:start] + body[end:length], "", numbers
