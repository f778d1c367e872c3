"""The tensors that the server adds for a sequence model: control inputs and implicit state."""

from collections.abc import Callable, Sequence
from functools import cache
from operator import attrgetter
from typing import Any

import numpy as np

from workbench._base.errors import LoadError, RequestError
from workbench._models.backends.base import ModelSource
from workbench._models.loading.warmup import unanswered
from workbench._triton.config import schema
from workbench._triton.config.proto import protocol_type
from workbench._triton.messages import InferRequest, InferResponse
from workbench._triton.samples import zero_tensor
from workbench._triton.tensors import DTYPES, Array, Tensors, from_raw

_CONTROL = schema.ModelSequenceBatching.Control
_IS_SET = {
    _CONTROL.CONTROL_SEQUENCE_START: attrgetter("sequence_start"),
    _CONTROL.CONTROL_SEQUENCE_END: attrgetter("sequence_end"),
    _CONTROL.CONTROL_SEQUENCE_READY: attrgetter("sequence_id"),
}


class SequenceInputs:
    def __init__(self, source: ModelSource) -> None:
        config = source.config
        self._source = source
        self._batch_axis = (1,) if config.max_batch_size else ()
        self._direct = not config.sequence_batching.HasField("oldest")
        self._flags: list[tuple[str, Callable[[InferRequest], object], list[Array]]] = []
        self._id_types: dict[str, str] = {}
        for tensor in config.sequence_batching.control_input:
            for control in tensor.control:
                if control.kind == _CONTROL.CONTROL_SEQUENCE_CORRID:
                    self._id_types[tensor.name] = protocol_type(control.data_type)
                else:
                    self._flags.append((tensor.name, _IS_SET[control.kind], self._values(control)))
        states = config.sequence_batching.state
        self._initial = {state.input_name: self._initial_state(state) for state in states}
        self._state_inputs = {state.output_name: state.input_name for state in states}
        self._visible = {output.name for output in config.output}
        self._states: dict[tuple[int, int], Tensors] = {}  # by instance and slot

    def check(self, request: InferRequest) -> None:
        """Refuse a sequence id that the model's CORRID input cannot hold."""
        given = request.sequence_id
        for name, datatype in self._id_types.items() if given else ():
            if isinstance(given, str):
                fits = datatype == "BYTES"
            else:
                fits = datatype != "BYTES" and given <= _largest(datatype)
            if not fits:
                raise RequestError(
                    f"sequence_id {given!r} does not fit the control input '{name}', "
                    f"which is {datatype}"
                )

    def prepare(self, instance: int, requests: list[InferRequest]) -> list[InferRequest]:
        """The batch as the model gets it. Under `direct`, row n is always slot n."""
        for request in requests:
            if request.sequence_start:
                self._states[instance, request.slot] = dict(self._initial)
            request.inputs = request.inputs | self._states[instance, request.slot]
        if self._direct:
            by_slot = {request.slot: request for request in requests}
            like = requests[0].inputs
            requests = [by_slot.get(slot) or self._filler(like) for slot in range(max(by_slot) + 1)]
        for request in requests:
            for name, is_set, values in self._flags:
                request.inputs[name] = values[bool(is_set(request))].copy()
            for name, datatype in self._id_types.items():
                request.inputs[name] = self._id_tensor(datatype, request.sequence_id)
        return requests

    def keep_state(
        self,
        instance: int,
        requests: Sequence[InferRequest],
        responses: Sequence[InferResponse | None],
    ) -> None:
        for request, response in zip(requests, responses, strict=True):
            if response is None or not request.sequence_id:
                continue
            for output, name in self._state_inputs.items():
                if output in response.outputs:
                    self._states[instance, request.slot][name] = response.outputs[output].copy()
                    if output not in self._visible:
                        del response.outputs[output]

    def _filler(self, like: Tensors) -> InferRequest:
        zeros = {
            name: zero_tensor("BYTES", array.shape)
            if array.dtype == object
            else np.zeros_like(array)
            for name, array in like.items()
        }
        return unanswered(self._source, zeros)

    def _id_tensor(self, datatype: str, given: int | str) -> Array:
        value = str(given or "").encode() if datatype == "BYTES" else given
        return np.array(value, DTYPES[datatype], ndmin=len(self._batch_axis) + 1)

    def _values(self, control: Any) -> list[Array]:
        """A flag's tensor for false, and for true."""
        shape = (*self._batch_axis, 1)
        if control.int32_false_true:
            return [np.full(shape, each, np.int32) for each in control.int32_false_true]
        if control.fp32_false_true:
            return [np.full(shape, each, np.float32) for each in control.fp32_false_true]
        return [np.full(shape, each, np.bool_) for each in control.bool_false_true]

    def _initial_state(self, state: Any) -> Array:
        datatype = protocol_type(state.data_type)
        if not state.initial_state:
            return zero_tensor(datatype, (*self._batch_axis, *map(abs, state.dims)))
        initial = state.initial_state[0]
        shape = (*self._batch_axis, *initial.dims)
        if not initial.data_file:
            return zero_tensor(datatype, shape)
        path = self._source.folder / "initial_state" / initial.data_file
        try:
            return from_raw(state.input_name, datatype, shape, path.read_bytes())
        except (OSError, RequestError) as error:
            raise LoadError(f"cannot use the initial state in {path}: {error}") from None


@cache
def _largest(datatype: str) -> int:
    return int(np.iinfo(DTYPES[datatype]).max)
