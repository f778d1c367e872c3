"""A model.py's outputs. As in Triton, one that differs from the config goes on as it is."""

import logging
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from operator import itemgetter

from workbench._base.errors import ModelError
from workbench._models.backends.python.messages import Packed, SourceLine, unpack
from workbench._triton.config import ModelConfig
from workbench._triton.config.contract import Contract, reshaped
from workbench._triton.messages import InferRequest
from workbench._triton.tensors import Array, Tensors, shape_fits

_REMEMBERED_LAYOUTS = 256
_WITHOUT_DATA = itemgetter(slice(-1))


@dataclass
class Mismatches:
    """A version's instances share this, so that each output is named once."""

    notices: list[str] = field(default_factory=list)
    unlogged: dict[str, str] = field(default_factory=dict)  # by output; empty once it is logged


class OutputCheck:
    def __init__(
        self, config: ModelConfig, mismatches: Mismatches, log: Callable[[int, str], None]
    ) -> None:
        self._contract, self._mismatches, self._log = Contract(config), mismatches, log
        self._decoupled: bool = config.model_transaction_policy.decoupled
        self._has_slots: bool = config.HasField("sequence_batching")
        # A model gives the same few layouts again and again, so those that pass are checked once.
        self._passed: set[Hashable] = set()

    def outputs_for(
        self, request: InferRequest, packed: Packed, places: Mapping[str, SourceLine]
    ) -> Tensors:
        """Raises ModelError for a misnamed output, and for a missing one that was asked for."""
        contract, given = self._contract, unpack(packed)
        layout = (request.rows, *request.outputs, *map(_WITHOUT_DATA, packed))
        if layout in self._passed:
            return given
        rows = None if self._decoupled else request.rows
        expected = () if self._decoupled else request.outputs or contract.outputs
        try:
            checked = contract.check_outputs(given, rows=rows, required=expected)
        except ModelError:
            outputs: Tensors = {}
        else:
            if len(self._passed) < _REMEMBERED_LAYOUTS and _shapes(checked) == _shapes(given):
                self._passed.add(layout)
            return checked
        for name, array in given.items():
            if name in contract.outputs or name in contract.states:
                try:
                    outputs |= contract.check_outputs({name: array}, rows=rows, required=())
                except ModelError as error:
                    outputs[name] = self._unfolded(name, array)
                    self._report(request, name, _at(str(error), places.get(name)))
        missing = [name for name in expected if name not in outputs]
        unknown = {name: array for name, array in given.items() if name not in outputs}
        if missing or not outputs:
            try:
                contract.check_outputs(unknown, rows=rows, required=missing)
            except ModelError as error:
                message = _at(str(error), places.get(next(iter(unknown), "")))
                if request.outputs or (unknown and not outputs):
                    raise ModelError(message) from None
                self._report(request, missing[0], message)
        return outputs

    def _unfolded(self, name: str, array: Array) -> Array:
        """In the shape that clients see, if it has the shape that `reshape` promises."""
        tensor = self._contract.outputs[name]
        if shape_fits(array.shape, tensor.model_shape):
            return reshaped(array, tensor.model_shape, tensor.shape)
        return array

    def _report(self, request: InferRequest, output: str, mismatch: str) -> None:
        if self._has_slots and not request.sequence_id:  # an empty slot may get any answer
            return
        notice = f"{mismatch}. As in Triton, clients get what the model returned"
        seen = self._mismatches
        if seen.unlogged.setdefault(output, notice) is notice:
            seen.notices.append(notice)
        if request.queued_ns and (first := seen.unlogged[output]):  # a trial logs nothing
            seen.unlogged[output] = ""
            self._log(logging.WARNING, first)


def _shapes(tensors: Tensors) -> dict[str, tuple[int, ...]]:
    return {name: array.shape for name, array in tensors.items()}


def _at(message: str, place: SourceLine | None) -> str:
    return f"{message} (at {place[0]}:{place[1]})" if place else message
