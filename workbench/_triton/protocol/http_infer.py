"""The HTTP infer body: JSON, optionally followed by binary tensors."""

import marshal
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import orjson

from workbench._base.errors import RequestError
from workbench._triton.config.contract import Contract
from workbench._triton.messages import InferRequest, InferResponse, Parameters
from workbench._triton.protocol import json_values
from workbench._triton.protocol.json_pieces import LISTS, LongList
from workbench._triton.protocol.layouts import (
    LONGEST_KEY,
    Layout,
    Reader,
    is_left_in_place,
    remember,
)
from workbench._triton.protocol.limits import LARGE_BYTES, Limits
from workbench._triton.protocol.shared_memory import SharedMemory
from workbench._triton.tensors import DTYPES, Buffer, Tensors, datatype_of, from_raw, raw_view

_MOST_TENSORS = 50_000
_PLAIN_MARSHAL = 2  # later versions depend on which objects are shared
_MAY_HAVE_STRINGS = re.compile(rb"BYTES|\\|\0")  # an escape or UTF-16 could hide the type
_NO_PARAMETERS: Parameters = {}


@dataclass(slots=True)
class Decoded:
    request: InferRequest
    all_binary: bool  # whether an output is binary if the request does not say
    only_binary: bool  # whether every output will be


class Decoder:
    """Checks a request's JSON only if it is new, apart from its id and its inputs' data."""

    def __init__(self, shared: SharedMemory, limits: Limits) -> None:
        self._shared, self._limits = shared, limits
        self._by_fields: dict[bytes, _Layout] = {}
        self._by_text: dict[bytes, _Layout] = {}  # of JSON with no id or data, which is not parsed

    def decode(self, model: str, version: int | None, body: bytes, length: int | None) -> Decoded:
        """`length` is that of the JSON, if binary tensors may follow it."""
        offset = len(body) if length is None else length
        layout = self._by_text.get(body[:offset]) if offset <= LONGEST_KEY else None
        request_id, lists = "", None
        if not layout or layout.binary_size != len(body) - offset:
            layout, request_id, lists = self._parse(model, body, length)
        inputs: Tensors = {}
        for name, read, size in layout.inputs:
            if size is None:
                inputs[name] = read(lists)
            else:
                whole = memoryview(body) if is_left_in_place(size, body) else body
                inputs[name] = read(whole[offset : (offset := offset + size)])
        request = layout.request(model, version, inputs, request_id)
        return Decoded(request, layout.all_binary, layout.only_binary)

    def _parse(
        self, model: str, body: bytes, length: int | None
    ) -> tuple["_Layout", str, Iterator[object]]:
        """The layout, the id, and the data of each input that has it in the JSON."""
        if not body:
            raise RequestError('the request has no body; send JSON such as {"inputs": [...]}')
        if length is not None and length > len(body):
            raise RequestError(
                f"inference header size should be in range (0, {len(body)}), got: {length}; "
                f"Inference-Header-Content-Length is {length}, but the body has {len(body)} bytes"
            )
        text = body[:length]
        header = _read_json(text, self._limits, whole_body=length is None)
        tensors, binary_size = _named_objects(header, "inputs"), len(body) - len(text)
        if not isinstance(request_id := header.pop("id", ""), str):
            raise RequestError(f"'id' must be a string, got {json_values.brief(request_id)}")
        if len(text) > LARGE_BYTES:  # its lists are parsed as they are read, and then let go
            layout = _Layout(model, header, binary_size, self._shared, self._limits)
            return layout, request_id, (each["data"] for each in tensors if "data" in each)
        lists = []
        for tensor in tensors:
            if "data" in tensor:
                lists.append(tensor["data"])
                tensor["data"] = None
        key = marshal.dumps(header, _PLAIN_MARSHAL)  # unlike JSON, it tells NaN from null
        known = self._by_fields.get(key)
        if not known or known.binary_size != binary_size:
            known = _Layout(model, header, binary_size, self._shared, self._limits)
            remember(self._by_fields, key, known)
        if not (request_id or lists):
            remember(self._by_text, text, known)
        return known, request_id, iter(lists)


class _Layout(Layout):
    def __init__(
        self,
        model: str,
        header: dict[str, Any],
        binary_size: int,
        shared: SharedMemory,
        limits: Limits,
    ) -> None:
        super().__init__(shared, limits)
        self.binary_size, left = binary_size, binary_size
        self.inputs: list[tuple[str, Reader, int | None]] = []  # a binary one has a size
        for tensor in _named_objects(header, "inputs"):
            read, size = self._reader(tensor, left)
            self.inputs.append((tensor["name"], read, size))
            left -= size or 0
        if left:
            raise RequestError(
                f"unexpected additional input data for model '{model}': {left} bytes "
                "are left after the tensors that binary_data_size announces"
            )
        self.parameters = json_values.read_parameters(header, "the request")
        self.all_binary = json_values.read_flag(self.parameters, "binary_data_output")
        self.parameters.pop("binary_data_output", None)
        if header.get("outputs") is not None:
            for output in _named_objects(header, "outputs"):
                asked = json_values.read_parameters(output, "an output")
                json_values.read_flag(asked, "binary_data")
                self.add_output(output["name"], asked)
                self.all_binary = False  # as in Triton, named outputs ignore it
        asked_for = self._outputs.values()
        self.only_binary = self.all_binary or bool(
            asked_for and not self._in_regions and all(o.get("binary_data") for o in asked_for)
        )

    def _reader(self, tensor: dict[str, Any], bytes_left: int) -> tuple[Reader, int | None]:
        name, datatype = tensor["name"], tensor.get("datatype", "")
        shape = json_values.read_shape(name, tensor.get("shape"))
        self.add_input(name, datatype, shape)
        parameters = json_values.read_parameters(tensor, "an input")
        size = parameters.get("binary_data_size")
        if ("data" in tensor) + (size is not None) + ("shared_memory_region" in parameters) != 1:
            raise RequestError(
                f"input '{name}' must have exactly one of 'data', the parameter binary_data_size "
                "and the parameter shared_memory_region"
            )
        if "data" in tensor:
            return lambda lists: json_values.read_tensor(name, datatype, shape, next(lists)), None
        if size is None:
            return self.region_reader(name, parameters), None
        if type(size) is not int or not 0 <= size <= bytes_left:
            raise RequestError(
                f"unexpected size for input '{name}': "
                f"it has binary_data_size {size!r}, but {bytes_left} bytes follow "
                "the JSON; the header Inference-Header-Content-Length must give the JSON's length"
            )
        return self.raw_reader(name), size


def is_only_copied(body: bytes, length: int | None) -> bool:
    """Whether decoding a request takes no work for each element."""
    if length is None or length > LONGEST_KEY:
        return False
    return not _MAY_HAVE_STRINGS.search(body, 0, length)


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
    return Decoded(InferRequest(contract.model, version, inputs), all_binary=True, only_binary=True)


def encode(
    decoded: Decoded, response: InferResponse, shared: SharedMemory
) -> tuple[bytes, list[Buffer]]:
    """The JSON, and the binary tensors that follow it."""
    request, outputs, binaries = decoded.request, [], []
    for name, array in response.outputs.items():
        asked = request.outputs.get(name) or _NO_PARAMETERS
        if "shared_memory_region" in asked:
            shared.write(name, asked, raw_view(array))
            rest = b""
        elif asked.get("binary_data", decoded.all_binary):
            binaries.append(raw := raw_view(array))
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
