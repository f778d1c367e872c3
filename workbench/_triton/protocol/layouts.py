"""A request apart from its id and its data. Clients repeat these, so each is checked only once."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from workbench._base.errors import RequestError
from workbench._triton.messages import InferRequest, Parameters
from workbench._triton.protocol.limits import Limits
from workbench._triton.protocol.shared_memory import SharedMemory
from workbench._triton.tensors import DTYPES, WORTH_A_VIEW, Array, Buffer, Tensors, from_raw

LONGEST_KEY = 4096
_MOST_LAYOUTS = 256
Reader = Callable[[Any], Array]  # makes an input from its data, as the protocol carries it


class Layout:
    """Each protocol adds the inputs' readers to this, and where their data is."""

    def __init__(self, shared: SharedMemory, limits: Limits) -> None:
        self._shared, self._limits = shared, limits
        self._inputs: dict[str, tuple[str, Sequence[int]]] = {}
        self._outputs: dict[str, Parameters] = {}
        self._in_regions: list[str] = []  # of the outputs
        self.parameters: Parameters = {}
        self.inputs_key = ""  # for `InferRequest.layout`

    def add_input(self, name: str, datatype: str, shape: Sequence[int]) -> None:
        if name in self._inputs:
            raise RequestError(f"input '{name}' already exists in request; give each input once")
        self._limits.check_tensor(name, datatype, shape)
        self._inputs[name] = datatype, shape

    def add_output(self, name: str, asked: Parameters) -> None:
        self._outputs[name] = asked
        self._shared.check_output(name, asked)
        if "shared_memory_region" in asked:
            self._in_regions.append(name)

    def raw_reader(self, name: str) -> Reader:
        datatype, shape = self._inputs[name]
        dtype = DTYPES[datatype]
        size = math.prod(shape) * dtype.itemsize
        usual_size = size if size and not dtype.hasobject else None

        def read(raw: Buffer) -> Array:
            if len(raw) == usual_size:
                return np.ndarray(shape, dtype, raw)
            return from_raw(name, datatype, shape, bytes(raw))

        return read

    def region_reader(self, name: str, place: Parameters) -> Reader:
        read, shared, limits = self.raw_reader(name), self._shared, self._limits
        return lambda _: read(shared.read(name, place, limits))

    def request(
        self, model: str, version: int | None, inputs: Tensors, request_id: str
    ) -> InferRequest:
        for name in self._in_regions:  # a region may have gone since
            self._shared.check_output(name, self._outputs[name])
        request = InferRequest(
            model, version, inputs, request_id, self._outputs.copy(), self.parameters.copy()
        )
        request.layout = self.inputs_key
        return request


def is_left_in_place(size: int, message: bytes) -> bool:
    """Whether to read a tensor with no copy. It then keeps all of its message, and is unaligned."""
    return size >= WORTH_A_VIEW and size > len(message) // 2


_L = TypeVar("_L", bound=Layout)


def remember(known: dict[bytes, _L], key: bytes, layout: _L) -> None:
    if 0 < len(key) <= LONGEST_KEY:
        if len(known) >= _MOST_LAYOUTS:
            known.clear()
        layout.inputs_key = repr(layout._inputs)
        known[key] = layout
