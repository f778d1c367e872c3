"""gRPC's ModelInferRequest and ModelInferResponse."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError
from tritonclient.grpc import service_pb2

from workbench._base.errors import RequestError, WorkbenchError
from workbench._triton.messages import InferRequest, InferResponse, Parameters
from workbench._triton.protocol.limits import Limits
from workbench._triton.protocol.shared_memory import SharedMemory
from workbench._triton.tensors import (
    MAX_AXES,
    PIECE_ELEMENTS,
    Array,
    Tensors,
    bytes_elements,
    datatype_of,
    dtype_of,
    format_shape,
    from_raw,
    joined,
    miscounted,
    to_raw,
    with_shape,
)

_MOST_LAYOUTS, _LONGEST_LAYOUT = 256, 4096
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


def decode(message: Any, raws: list[bytes], shared: SharedMemory, limits: Limits) -> InferRequest:
    """`raws` is its raw_input_contents, read once since each reading copies the tensors."""
    inputs: Tensors = {}
    raws = raws[::-1]
    uses_raw = bool(raws)
    for tensor in message.inputs:
        name, datatype, shape = tensor.name, tensor.datatype, tensor.shape[:]
        if name in inputs:
            raise RequestError(f"input '{name}' already exists in request; give each input once")
        if len(shape) > MAX_AXES or min(shape, default=0) < 0:
            given = format_shape(shape[:MAX_AXES])
            raise RequestError(f"input '{name}' needs a shape of its real sizes, got {given}")
        limits.check_tensor(name, datatype, shape)
        if tensor.parameters and "shared_memory_region" in tensor.parameters:
            raw = shared.read(name, read_parameters(tensor.parameters), limits)
            inputs[name] = from_raw(name, datatype, shape, raw)
        elif not uses_raw:
            inputs[name] = _typed_contents(tensor, shape)
        elif tensor.HasField("contents") and tensor.contents.ListFields():
            raise RequestError(
                f"contents field must not be specified when using raw_input_contents for '{name}' "
                f"for model '{message.model_name}'"
            )
        elif not raws:
            raise RequestError(f"raw_input_contents has no entry for input '{name}'")
        else:
            inputs[name] = from_raw(name, datatype, shape, raws.pop())
    if raws:
        raise RequestError(f"raw_input_contents has {len(raws)} more entries than there are inputs")
    request = InferRequest(
        message.model_name, read_version(message.model_version), inputs, message.id
    )
    for output in message.outputs:
        request.outputs[output.name] = asked = read_parameters(output.parameters)
        shared.check_output(output.name, asked)
    if message.parameters:
        request.parameters = read_parameters(message.parameters)
    return request


class _Layout(NamedTuple):
    model: str
    version: int | None
    inputs: list[tuple[str, tuple[int, ...], np.dtype[Any]]]
    sizes: list[int]  # of the inputs, in bytes
    outputs: dict[str, Parameters]
    parameters: Parameters


class LayoutCache:
    """Skips the checks of a request that differs from an earlier one only in its id and data."""

    def __init__(self, shared: SharedMemory, limits: Limits) -> None:
        self._shared, self._limits = shared, limits
        self._known: dict[bytes, _Layout] = {}

    def decode(self, message: Any) -> InferRequest:
        """The same result or error as the function `decode`. It empties parts of the message."""
        raws, request_id = message.raw_input_contents[:], message.id
        if not raws:
            return decode(message, raws, self._shared, self._limits)
        message.ClearField("raw_input_contents")
        message.id = ""
        rest = message.SerializeToString()
        layout, sizes = self._known.get(rest), list(map(len, raws))
        if layout and layout.sizes == sizes:
            inputs: Tensors = {}
            for (name, shape, dtype), raw in zip(layout.inputs, raws, strict=True):
                inputs[name] = np.ndarray(shape, dtype, raw)
            outputs, parameters = layout.outputs.copy(), layout.parameters.copy()
            return InferRequest(
                layout.model, layout.version, inputs, request_id, outputs, parameters, layout=rest
            )
        request = decode(message, raws, self._shared, self._limits)
        request.id = request_id
        if len(rest) <= _LONGEST_LAYOUT and b"shared_memory" not in rest:  # a region may go away
            self._remember(rest, request, sizes)
        return request

    def _remember(self, rest: bytes, request: InferRequest, sizes: list[int]) -> None:
        inputs = [(name, array.shape, array.dtype) for name, array in request.inputs.items()]
        if any(dtype.hasobject for _, _, dtype in inputs) or not all(sizes):
            return
        if len(self._known) >= _MOST_LAYOUTS:
            self._known.clear()
        outputs, parameters = request.outputs.copy(), request.parameters.copy()
        self._known[rest] = _Layout(
            request.model, request.version, inputs, sizes, outputs, parameters
        )


# Serialised fields can be joined in any order. So a reply is put together from its description,
# which seldom changes, and its tensors, which protobuf would copy twice more.
def encode(request: InferRequest, response: InferResponse, shared: SharedMemory) -> bytes:
    """A ModelInferResponse."""
    outputs, parts = [], list[bytes]()
    for name, array in response.outputs.items():
        outputs.append((name, array.dtype, array.shape))
        raw, asked = to_raw(array), request.outputs.get(name)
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
    return b"".join((_description(request.model, request.version, *outputs), *parts))


def for_stream(request_id: str, reply: bytes, error: WorkbenchError | None, final: bool) -> bytes:
    """A ModelStreamInferResponse, around what `encode` gave or else with the error."""
    failure = b""
    if error:
        text = str(error).encode(errors="replace")
        failure = service_pb2.ModelStreamInferResponse(error_message=text).SerializeToString()
        reply = service_pb2.ModelInferResponse(id=request_id).SerializeToString()
    flag = _final_flag(final)
    return b"".join((failure, _field_head(_STREAMED, len(reply) + len(flag)), reply, flag))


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


def _typed_contents(tensor: Any, shape: list[int]) -> Array:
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
