"""A quick way through gRPC requests that differ from an earlier one only in id and raw tensors.

Reading a protobuf message field by field costs several times more than serialising it whole.
"""

from typing import Any, NamedTuple

import numpy as np

from workbench._triton.messages import InferRequest, Parameters
from workbench._triton.protocol import grpc_infer
from workbench._triton.protocol.limits import Limits
from workbench._triton.protocol.shared_memory import SharedMemory

_REMEMBERED, _LONGEST_KEY = 256, 4096


class _Layout(NamedTuple):
    model: str
    version: int | None
    inputs: list[tuple[str, tuple[int, ...], np.dtype[Any]]]
    sizes: list[int]
    outputs: dict[str, Parameters]
    parameters: Parameters


class Layouts:
    def __init__(self, shared: SharedMemory, limits: Limits) -> None:
        self._shared, self._limits = shared, limits
        self._known: dict[bytes, _Layout] = {}

    def decode(self, message: Any) -> InferRequest:
        """The same result or error as `grpc_infer.decode`. `message` loses its id and tensors."""
        request_id, raws = message.id, message.raw_input_contents[:]
        if not raws:
            return grpc_infer.decode(message, raws, self._shared, self._limits)
        message.ClearField("id")
        message.ClearField("raw_input_contents")
        key = message.SerializeToString()
        layout = self._known.get(key)
        if layout is None or layout.sizes != list(map(len, raws)):
            request = grpc_infer.decode(message, raws, self._shared, self._limits)
            request.id = request_id
            self._remember(key, request)
            return request
        inputs = {}
        for index, (name, shape, dtype) in enumerate(layout.inputs):
            inputs[name] = np.ndarray(shape, dtype, raws[index])
        outputs, parameters = layout.outputs.copy(), layout.parameters.copy()
        return InferRequest(layout.model, layout.version, inputs, request_id, outputs, parameters)

    def _remember(self, key: bytes, request: InferRequest) -> None:
        arrays = request.inputs
        if len(key) > _LONGEST_KEY or b"shared_memory" in key:  # a region may go away
            return
        if any(array.dtype.hasobject for array in arrays.values()):
            return
        if len(self._known) >= _REMEMBERED:
            self._known.clear()
        self._known[key] = _Layout(
            request.model,
            request.version,
            [(name, array.shape, array.dtype) for name, array in arrays.items()],
            [array.nbytes for array in arrays.values()],
            request.outputs.copy(),
            request.parameters.copy(),
        )
