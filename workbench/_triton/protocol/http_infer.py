"""The HTTP infer body: JSON, optionally followed by binary tensors."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import orjson

from workbench._base.errors import RequestError
from workbench._triton.config.contract import Contract
from workbench._triton.messages import InferRequest, InferResponse, Parameters
from workbench._triton.protocol import json_values
from workbench._triton.protocol.json_pieces import LISTS, LongList
from workbench._triton.protocol.limits import LARGE_BYTES, Limits
from workbench._triton.protocol.shared_memory import SharedMemory
from workbench._triton.tensors import DTYPES, Array, Tensors, datatype_of, from_raw, to_raw

_MOST_TENSORS = 50_000
_MOST_LAYOUTS, _LONGEST_CACHED_JSON = 256, 4096
_LEADING_ID = re.compile(rb'\{"id":"([ !#-\[\]-~]*)",')
_DATA = re.compile(rb'"data"\s*:\s*(?=\[)')
# A later id, a region that may go away, or an escape or UTF-16, which could hide either.
_NOT_CACHED = re.compile(rb'"id"|shared_memory|\\|\0')
_NO_PARAMETERS: Parameters = {}


@dataclass(slots=True)
class Decoded:
    request: InferRequest
    all_binary: bool


def decode(
    model: str,
    version: int | None,
    body: bytes,
    json_length: int | None,
    shared: SharedMemory,
    limits: Limits,
) -> Decoded:
    if not body:
        raise RequestError('the request has no body; send JSON such as {"inputs": [...]}')
    if json_length is not None and json_length > len(body):
        raise RequestError(
            f"inference header size should be in range (0, {len(body)}), got: {json_length}; "
            f"Inference-Header-Content-Length is {json_length}, but the body has {len(body)} bytes"
        )
    view = memoryview(body)
    offset = len(body) if json_length is None else json_length
    header = _read_json(body[:offset], limits, whole_body=json_length is None)
    inputs: Tensors = {}
    for tensor in _named_objects(header, "inputs"):
        name = tensor["name"]
        if name in inputs:
            raise RequestError(f"input '{name}' already exists in request; give each input once")
        inputs[name], offset = _read_input(tensor, view, offset, shared, limits)
    if offset < len(body):
        raise RequestError(
            f"unexpected additional input data for model '{model}': {len(body) - offset} bytes "
            "are left after the tensors that binary_data_size announces"
        )
    request_id = header.get("id", "")
    if not isinstance(request_id, str):
        raise RequestError(f"'id' must be a string, got {json_values.brief(request_id)}")
    parameters = json_values.read_parameters(header, "the request")
    binary = json_values.read_flag(parameters, "binary_data_output")
    parameters.pop("binary_data_output", None)
    outputs = {}
    if header.get("outputs") is not None:
        for output in _named_objects(header, "outputs"):
            outputs[output["name"]] = asked = json_values.read_parameters(output, "an output")
            json_values.read_flag(asked, "binary_data")
            shared.check_output(output["name"], asked)
    request = InferRequest(model, version, inputs, request_id, outputs, parameters)
    return Decoded(request, binary and not outputs)  # as in Triton, named outputs ignore it


class _Layout(NamedTuple):
    # Each input's name, shape and type, and where its bytes begin and end after the JSON.
    inputs: list[tuple[str, tuple[int, ...], np.dtype[Any], int, int]]
    size: int | None  # of those bytes; None if the one input is a list in the JSON
    outputs: dict[str, Parameters]
    parameters: Parameters
    all_binary: bool

    def read(self, body: bytes, length: int | None, numbers: bytes) -> Tensors:
        """The request's tensors, or none if they do not fit this layout."""
        tensors = {}
        if length is None and self.size is None:
            ((name, shape, dtype, _, _),) = self.inputs
            try:
                data = orjson.loads(numbers)
                tensors[name] = json_values.read_tensor(name, datatype_of(dtype), shape, data)
            except (orjson.JSONDecodeError, RequestError):
                return {}
        elif length is not None and self.size == len(body) - length:
            for name, shape, dtype, start, end in self.inputs:
                tensors[name] = np.ndarray(shape, dtype, body[length + start : length + end])
        return tensors


class LayoutCache:
    """Skips parsing and checking a request's JSON, if the same JSON has been seen before.

    A client sends the same JSON with each request, apart from the id that it puts first and the
    numbers of a tensor.
    """

    def __init__(self, shared: SharedMemory, limits: Limits) -> None:
        self._shared, self._limits = shared, limits
        self._known: dict[bytes, _Layout] = {}

    def decode(self, model: str, version: int | None, body: bytes, length: int | None) -> Decoded:
        """The same result or error as the function `decode`."""
        text, request_id, numbers = body[: min(length or 0, _LONGEST_CACHED_JSON + 1)], "", b""
        if not (layout := self._known.get(text)):
            text, request_id, numbers = _split_body(body, length)
            layout = self._known.get(text)
        if layout and (inputs := layout.read(body, length, numbers)):
            outputs, parameters = layout.outputs.copy(), layout.parameters.copy()
            request = InferRequest(model, version, inputs, request_id, outputs, parameters)
            request.layout = text
            return Decoded(request, layout.all_binary)
        decoded = decode(model, version, body, length, self._shared, self._limits)
        if text and not _NOT_CACHED.search(text):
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
        if len(self._known) >= _MOST_LAYOUTS:
            self._known.clear()
        outputs, parameters = request.outputs.copy(), request.parameters.copy()
        self._known[text] = _Layout(inputs, size, outputs, parameters, decoded.all_binary)


def _split_body(body: bytes, length: int | None) -> tuple[bytes, str, bytes]:
    """The JSON that may repeat, if any; the id; and the flat list of a request that is all JSON."""
    start = end = length or 0
    if length is None and (data := _DATA.search(body, 0, _LONGEST_CACHED_JSON)):
        start, end, length = data.end(), body.find(b"]", data.end()) + 1, len(body)
    if not length or start > end or length - (end - start) > _LONGEST_CACHED_JSON:
        return b"", "", b""
    if end - start > LARGE_BYTES:
        return b"", "", b""
    numbers = body[start:end]
    if numbers and (numbers.rfind(b"[") or b'"' in numbers):  # that bracket was not the list's end
        return b"", "", b""
    if match := _LEADING_ID.match(body, 0, start):
        return b"{" + body[match.end() : start] + body[end:length], match[1].decode(), numbers
    return body[:start] + body[end:length], "", numbers


def decode_raw(contract: Contract, version: int | None, body: bytes, limits: Limits) -> Decoded:
    """With a JSON length of 0, the whole body is the model's only input."""
    if len(contract.inputs) != 1:
        raise RequestError(
            f"a raw request needs a model with one input; '{contract.model}' has "
            f"{len(contract.inputs)}"
        )
    (tensor,) = contract.inputs.values()
    shape = [1, *tensor.shape[1:]] if contract.max_batch_size else list(tensor.shape)
    if tensor.datatype == "BYTES":
        shape, body = [1] * len(shape), len(body).to_bytes(4, "little") + body
    elif shape.count(-1) > 1:
        raise RequestError(f"the shape of raw input '{tensor.name}' has more than one free axis")
    elif -1 in shape:
        shape[shape.index(-1)] = len(body) // (-math.prod(shape) * DTYPES[tensor.datatype].itemsize)
    limits.check_tensor(tensor.name, tensor.datatype, shape)
    inputs = {tensor.name: from_raw(tensor.name, tensor.datatype, shape, body)}
    return Decoded(InferRequest(contract.model, version, inputs), all_binary=True)


def encode(
    decoded: Decoded, response: InferResponse, shared: SharedMemory
) -> tuple[bytes, list[bytes]]:
    """The JSON, and the binary tensors that follow it."""
    request, outputs, binaries = decoded.request, [], []
    for name, array in response.outputs.items():
        asked = request.outputs.get(name) or _NO_PARAMETERS
        if "shared_memory_region" in asked:
            shared.write(name, asked, to_raw(array))
            rest = b""
        elif asked.get("binary_data", decoded.all_binary):
            binaries.append(raw := to_raw(array))
            rest = b',"parameters":{"binary_data_size":%d}' % len(raw)
        else:
            rest = b',"data":' + json_values.dumps(json_values.write_tensor(name, array))
        outputs.append(b"{%b%b}" % (_output_fields(name, array.dtype, array.shape), rest))
    fields = _model_fields(request.model, request.version)
    if request.id:
        fields = b'"id":%b,%b' % (orjson.dumps(request.id), fields)
    if response.parameters:
        fields += b',"parameters":' + json_values.dumps(response.parameters)
    return b'{%b,"outputs":[%b]}' % (fields, b",".join(outputs)), binaries


# Most of a reply's JSON is the same each time, so it is put together from remembered parts.
@lru_cache(256)
def _model_fields(model: str, version: int | None) -> bytes:
    return orjson.dumps({"model_name": model, "model_version": str(version)})[1:-1]


@lru_cache(1024)
def _output_fields(name: str, dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes:
    return orjson.dumps({"name": name, "datatype": datatype_of(dtype), "shape": shape})[1:-1]


def _read_json(text: bytes, limits: Limits, whole_body: bool) -> dict[str, Any]:
    try:
        return json_values.loads(text, limits, tensors=True)
    except RequestError as error:
        if whole_body and b"binary_data_size" not in text:
            raise
        raise RequestError(
            f"{error}; with binary tensors, the header Inference-Header-Content-Length must give "
            "the JSON's length"
        ) from None


def _named_objects(header: dict[str, Any], key: str) -> Iterable[dict[str, Any]]:
    items = header.get(key)
    # Each input becomes an array, and each output stays as it was parsed.
    if isinstance(items, LongList) and (
        len(items) > _MOST_TENSORS or (key == "outputs" and items.size > LARGE_BYTES)
    ):
        raise RequestError(f"'{key}' is too long; list each of the model's {key} once")
    if isinstance(items, LISTS):
        for item in items:
            if not isinstance(item, dict) or not isinstance(item.get("name"), str):
                break
        else:
            return items
    raise RequestError(f"the request JSON needs '{key}': a list of objects, each with a 'name'")


def _read_input(
    tensor: dict[str, Any], body: memoryview, offset: int, shared: SharedMemory, limits: Limits
) -> tuple[Array, int]:
    """The tensor, and where the next binary one begins."""
    name, datatype = tensor["name"], tensor.get("datatype", "")
    shape = json_values.read_shape(name, tensor.get("shape"))
    limits.check_tensor(name, datatype, shape)
    parameters = json_values.read_parameters(tensor, "an input")
    size = parameters.get("binary_data_size")
    if ("data" in tensor) + (size is not None) + ("shared_memory_region" in parameters) != 1:
        raise RequestError(
            f"input '{name}' must have exactly one of 'data', the parameter binary_data_size "
            "and the parameter shared_memory_region"
        )
    if "data" in tensor:
        return json_values.read_tensor(name, datatype, shape, tensor["data"]), offset
    if size is None:
        return from_raw(name, datatype, shape, shared.read(name, parameters, limits)), offset
    if type(size) is not int or not 0 <= size <= len(body) - offset:
        raise RequestError(
            f"unexpected size for input '{name}': "
            f"it has binary_data_size {size!r}, but {len(body) - offset} bytes follow "
            "the JSON; the header Inference-Header-Content-Length must give the JSON's length"
        )
    # A copy, because the JSON before it leaves the tensor unaligned.
    raw = bytes(body[offset : offset + size])
    return from_raw(name, datatype, shape, raw), offset + size
