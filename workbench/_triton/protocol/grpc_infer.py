"""gRPC's ModelInferRequest and ModelInferResponse."""

import math
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from tritonclient.grpc import service_pb2

from workbench._base.errors import RequestError, WorkbenchError
from workbench._triton.messages import InferRequest, InferResponse, Parameters
from workbench._triton.protocol.layouts import (
    LONGEST_KEY,
    Layout,
    Reader,
    is_left_in_place,
    remember,
)
from workbench._triton.protocol.limits import Limits
from workbench._triton.protocol.shared_memory import SharedMemory
from workbench._triton.tensors import (
    MAX_AXES,
    PIECE_ELEMENTS,
    Array,
    Buffer,
    Tensors,
    bytes_elements,
    datatype_of,
    dtype_of,
    format_shape,
    joined,
    miscounted,
    raw_view,
    with_shape,
)

_MOST_FIELDS = 256
# Each field of a request is this one byte, a size, and that many bytes.
_TAGS = {
    each.name: each.number << 3 | 2 for each in service_pb2.ModelInferRequest.DESCRIPTOR.fields
}
_REQUEST_TAGS, _RAW_INPUT_TAG, _ID_TAG = {*_TAGS.values()}, _TAGS["raw_input_contents"], _TAGS["id"]
_RAW_OUTPUT = service_pb2.ModelInferResponse.RAW_OUTPUT_CONTENTS_FIELD_NUMBER
_ID = service_pb2.ModelInferResponse.ID_FIELD_NUMBER
_STREAMED = service_pb2.ModelStreamInferResponse.INFER_RESPONSE_FIELD_NUMBER
_CONTENTS = {
    "BOOL": "bool_contents",
    **dict.fromkeys(("INT8", "INT16", "INT32"), "int_contents"),
    "INT64": "int64_contents",
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), "uint_contents"),
    "UINT64": "uint64_contents",
    "FP32": "fp32_contents",
    "FP64": "fp64_contents",
    "BYTES": "bytes_contents",
}


def parse(kind: Any, wire: bytes) -> Any:
    """Parse a message. gRPC's own parsing would report a broken one as the server's fault."""
    try:
        return kind.FromString(wire)
    except DecodeError:
        raise RequestError(f"the message is not a valid {kind.DESCRIPTOR.name}") from None


def read_version(text: str) -> int | None:
    if not text:
        return None
    if not (text.isascii() and text.isdigit() and len(text) < 20):
        raise RequestError(f"the model version must be a whole number or empty, got '{text}'")
    return int(text)


def read_parameters(messages: Any) -> dict[str, Any]:
    """Any of the protocol's maps whose values are a `oneof`."""
    choices = {name: value.WhichOneof("parameter_choice") for name, value in messages.items()}
    return {name: getattr(messages[name], kind) for name, kind in choices.items() if kind}


def write_parameters(messages: Any, parameters: Parameters) -> None:
    for name, value in parameters.items():
        if isinstance(value, bool):
            messages[name].bool_param = value
        elif isinstance(value, str):
            messages[name].string_param = value
        elif isinstance(value, float):
            messages[name].double_param = value
        elif value < 2**63:
            messages[name].int64_param = value
        else:
            messages[name].uint64_param = value


class Decoder:
    """Checks a ModelInferRequest only if it is new, apart from its id and its raw contents."""

    def __init__(self, shared: SharedMemory, limits: Limits) -> None:
        self._shared, self._limits = shared, limits
        self._known: dict[bytes, _Layout] = {}

    def decode(self, wire: bytes) -> InferRequest:
        key, raws, request_id = _take_apart(wire) or (b"", [], "")
        layout = self._known.get(key)
        if not layout or layout.raw_count != len(raws):
            message = parse(service_pb2.ModelInferRequest, key or wire)
            if not key:
                raws, request_id = message.raw_input_contents[:], message.id
            layout = _Layout(message, len(raws), self._shared, self._limits)
            if not layout.holds_data:
                remember(self._known, key, layout)
        inputs: Tensors = {}
        for name, read, index in layout.inputs:
            raw = b"" if index is None else raws[index]
            inputs[name] = read(raw if is_left_in_place(len(raw), wire) else bytes(raw))
        return layout.request(layout.model, layout.version, inputs, request_id)


def is_only_copied(wire: bytes) -> bool:
    """Whether decoding a request takes no work for each element."""
    parts = _take_apart(wire)
    return parts is not None and b"BYTES" not in parts[0]


def model_and_id(wire: bytes) -> tuple[str, str]:
    """Those of a request that was refused, if they can be read."""
    with suppress(DecodeError):
        message = service_pb2.ModelInferRequest.FromString(wire)
        return message.model_name, message.id
    return "", ""


def _take_apart(wire: bytes) -> tuple[bytes, list[Buffer], str] | None:
    """A request's other fields, still serialised; its raw contents; and its id.

    Protobuf would copy the tensors once more. None leaves an unusual or broken message to it.
    """
    raws: list[Buffer] = []
    others, request_id, at = [], "", 0
    try:
        for _ in range(_MOST_FIELDS):
            tag, size, start = wire[at], wire[at + 1], at + 2
            if size > 0x7F:
                size, start = _read_varint(wire, at + 1)
            if tag == _RAW_INPUT_TAG:
                raws.append(memoryview(wire)[start : start + size])
            elif tag == _ID_TAG:
                request_id = wire[start : start + size].decode()
            elif tag in _REQUEST_TAGS and size <= LONGEST_KEY:
                others.append(wire[at : start + size])
            else:
                break
            if (at := start + size) == len(wire):
                return b"".join(others), raws, request_id
    except (IndexError, UnicodeDecodeError):
        pass
    return None


def _read_varint(wire: bytes, at: int) -> tuple[int, int]:
    """A size, and where it ends."""
    size = 0
    for place in range(5):
        size |= (wire[at + place] & 0x7F) << 7 * place
        if wire[at + place] <= 0x7F:
            return size, at + place + 1
    raise IndexError("a size has at most five bytes")


class _Layout(Layout):
    def __init__(self, message: Any, raw_count: int, shared: SharedMemory, limits: Limits) -> None:
        super().__init__(shared, limits)
        self.model, self.version = message.model_name, read_version(message.model_version)
        self.raw_count, used = raw_count, 0
        self.holds_data = False  # as typed contents
        self.inputs: list[tuple[str, Reader, int | None]] = []  # a raw one has its entry's index
        for tensor in message.inputs:
            name, shape = tensor.name, tensor.shape[:]
            if len(shape) > MAX_AXES or min(shape, default=0) < 0:
                given = format_shape(shape[:MAX_AXES])
                raise RequestError(f"input '{name}' needs a shape of its real sizes, got {given}")
            self.add_input(name, tensor.datatype, shape)
            if tensor.parameters and "shared_memory_region" in tensor.parameters:
                place = read_parameters(tensor.parameters)
                self.inputs.append((name, self.region_reader(name, place), None))
            elif not raw_count:
                self.inputs.append((name, partial(_typed_contents, tensor, shape), None))
                self.holds_data = True
            elif tensor.HasField("contents") and tensor.contents.ListFields():
                raise RequestError(
                    "contents field must not be specified when using raw_input_contents for "
                    f"'{name}' for model '{self.model}'"
                )
            elif used == raw_count:
                raise RequestError(f"raw_input_contents has no entry for input '{name}'")
            else:
                self.inputs.append((name, self.raw_reader(name), used))
                used += 1
        if spare := raw_count - used:
            raise RequestError(f"raw_input_contents has {spare} more entries than there are inputs")
        for output in message.outputs:
            self.add_output(output.name, read_parameters(output.parameters))
        if message.parameters:
            self.parameters = read_parameters(message.parameters)


# Serialised fields can be joined in any order. So a reply is put together from its description,
# which seldom changes, and its tensors, which protobuf would copy twice more.
def encode(request: InferRequest, response: InferResponse, shared: SharedMemory) -> list[Buffer]:
    """The parts of a ModelInferResponse."""
    outputs, parts = [], list[Buffer]()
    for name, array in response.outputs.items():
        outputs.append((name, array.dtype, array.shape))
        raw, asked = raw_view(array), request.outputs.get(name)
        if asked and "shared_memory_region" in asked:
            shared.write(name, asked, raw)
            raw = b""
        parts += _field_head(_RAW_OUTPUT, len(raw)), raw
    if request_id := request.id.encode():
        parts += _field_head(_ID, len(request_id)), request_id
    if response.parameters:
        message = service_pb2.ModelInferResponse()
        write_parameters(message.parameters, response.parameters)
        parts.append(message.SerializeToString())
    return [_description(request.model, request.version, *outputs), *parts]


def for_stream(
    request_id: str, reply: list[Buffer], error: WorkbenchError | None, final: bool
) -> bytes:
    """A ModelStreamInferResponse, around what `encode` gave or else with the error."""
    failure = b""
    if error:
        text = str(error).encode(errors="replace")
        failure = service_pb2.ModelStreamInferResponse(error_message=text).SerializeToString()
        reply = [service_pb2.ModelInferResponse(id=request_id).SerializeToString()]
    reply = [*reply, _final_flag(final)]
    return b"".join((failure, _field_head(_STREAMED, sum(map(len, reply))), *reply))


@lru_cache(1024)
def _description(
    model: str, version: int | None, *outputs: tuple[str, np.dtype[Any], tuple[int, ...]]
) -> bytes:
    message = service_pb2.ModelInferResponse(model_name=model, model_version=str(version))
    for name, dtype, shape in outputs:
        message.outputs.add(name=name, datatype=datatype_of(dtype), shape=shape)
    return bytes(message.SerializeToString())


@lru_cache(2)
def _final_flag(final: bool) -> bytes:
    message = service_pb2.ModelInferResponse()
    write_parameters(message.parameters, {"triton_final_response": final})
    return bytes(message.SerializeToString())


@lru_cache(1024)
def _field_head(number: int, size: int) -> bytes:
    """The tag of a field of bytes, and its size as a varint."""
    head = bytearray([number << 3 | 2])
    while size > 0x7F:
        head.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*head, size])


def _typed_contents(tensor: Any, shape: list[int], _raw: Buffer) -> Array:
    name, datatype = tensor.name, tensor.datatype
    dtype, field = dtype_of(datatype, name), _CONTENTS.get(datatype)
    if field is None:
        raise RequestError(f"{datatype} input '{name}' must be sent in raw_input_contents")
    for filled, _ in tensor.contents.ListFields():
        if filled.name != field:
            raise RequestError(f"{datatype} input '{name}' belongs in {field}, not {filled.name}")
    contents = getattr(tensor.contents, field)
    if len(contents) != math.prod(shape):  # or a small shape would get past the limit
        raise miscounted(name, len(contents), shape)
    if datatype == "BYTES":
        return with_shape(name, bytes_elements(contents), shape)
    try:
        if len(contents) <= PIECE_ELEMENTS:
            return with_shape(name, np.array(contents[:], dtype), shape)
        starts = range(0, len(contents), PIECE_ELEMENTS)
        pieces = (np.array(contents[at : at + PIECE_ELEMENTS], dtype) for at in starts)
        return with_shape(name, joined(pieces, dtype), shape)
    except OverflowError as error:
        raise RequestError(f"input '{name}' does not fit {datatype}: {error}") from None
