"""gRPC's ModelInferRequest and ModelInferResponse."""

import math
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from tritonclient.grpc import service_pb2

from workbench._base.errors import RequestError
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


def decode(message: Any, shared: SharedMemory, limits: Limits) -> InferRequest:
    inputs: Tensors = {}
    raws = message.raw_input_contents[:]  # read once, since each reading copies the tensors
    raws.reverse()
    uses_raw = bool(raws)
    for tensor in message.inputs:
        name, datatype, shape = tensor.name, tensor.datatype, tensor.shape[:]
        if name in inputs:
            raise RequestError(f"input '{name}' is given twice")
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


def encode(request: InferRequest, response: InferResponse, shared: SharedMemory) -> Any:
    message = service_pb2.ModelInferResponse(
        model_name=request.model, model_version=str(request.version), id=request.id
    )
    for name, array in response.outputs.items():
        message.outputs.add(name=name, datatype=datatype_of(array.dtype), shape=array.shape)
        raw, asked = to_raw(array), request.outputs.get(name)
        if asked and "shared_memory_region" in asked:
            shared.write(name, asked, raw)
            raw = b""
        message.raw_output_contents.append(raw)
    if response.parameters:
        write_parameters(message.parameters, response.parameters)
    return message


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
