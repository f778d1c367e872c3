"""The `generate` routes' flat JSON, keyed by tensor name."""

import re
from typing import Any

from workbench._base.errors import RequestError
from workbench._triton.config.contract import Contract, TensorConfig
from workbench._triton.messages import InferRequest, InferResponse
from workbench._triton.protocol import json_values
from workbench._triton.protocol.json_pieces import LISTS
from workbench._triton.protocol.limits import Limits
from workbench._triton.tensors import Array, with_shape


def decode(contract: Contract, version: int | None, body: bytes, limits: Limits) -> InferRequest:
    fields = json_values.loads(body, limits, tensors=True)
    request = InferRequest(contract.model, version, {})
    if "id" not in contract.inputs and (request_id := fields.pop("id", None)) is not None:
        request.id = str(request_id)
    if "parameters" not in contract.inputs and isinstance(fields.get("parameters"), dict):
        fields = fields.pop("parameters") | fields
    for name, value in fields.items():
        if spec := contract.inputs.get(name):
            _refuse_repeats(name, body)
            request.inputs[name] = _tensor(spec, value, limits)
        elif isinstance(value, str | int | float):
            request.parameters[name] = value
        else:
            inputs = ", ".join(f"'{each}'" for each in contract.inputs)
            raise RequestError(
                f"'{name}' is neither a parameter (a string, number or boolean) nor an input of "
                f"'{contract.model}'; its inputs are {inputs}"
            )
    return request


def encode(request: InferRequest, response: InferResponse) -> bytes:
    fields: dict[str, Any] = {"id": request.id} if request.id else {}
    fields |= {"model_name": request.model, "model_version": str(request.version)}
    fields |= response.parameters or {}
    for name, array in response.outputs.items():
        if array.size == 1:
            values = json_values.write_elements(name, array)
            fields[name] = values[0] if isinstance(values, list) else values.item()
        else:
            fields[name] = json_values.write_tensor(name, array)
    return json_values.dumps(fields)


def _refuse_repeats(name: str, body: bytes) -> None:
    """The parser keeps only the last value of a key, so this looks at the text."""
    key = json_values.dumps(name)
    if body.count(key) > 1 and len(re.findall(rb"[{,]\s*%b\s*:" % re.escape(key), body)) > 1:
        raise RequestError(f"input '{name}' already exists in request; give each input once")


def _tensor(spec: TensorConfig, value: object, limits: Limits) -> Array:
    data = value if isinstance(value, LISTS) else [value]
    flat = json_values.read_flat(spec.name, spec.datatype, data)
    shape = spec.shape_of_flat(flat.size)
    limits.check_tensor(spec.name, spec.datatype, shape)
    return with_shape(spec.name, flat, shape)
