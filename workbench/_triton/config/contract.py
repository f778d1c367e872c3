"""What a config promises about tensors, checked on each request and each answer."""

from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench._base.errors import ModelError, RequestError
from workbench._triton.config.findings import quoted
from workbench._triton.config.mismatches import Sent, output_advice
from workbench._triton.config.proto import ModelConfig, config_type, protocol_type
from workbench._triton.messages import InferRequest
from workbench._triton.tensors import (
    DTYPES,
    Array,
    Tensors,
    as_bytes_tensor,
    datatype_of,
    format_shape,
    shape_fits,
)

_REMEMBERED_LAYOUTS = 256
# A model.py and TorchScript tell no types or shapes, and an ensemble has no backend and no file.
_UNCHECKED_BACKENDS = ("python", "pytorch", "")


@dataclass(frozen=True)
class Port:
    """An input or output. Both shapes include the batch axis, if the model has one."""

    name: str
    datatype: str
    shape: tuple[int, ...]  # as clients see it
    model_shape: tuple[int, ...]  # differs under `reshape`
    optional: bool
    ragged: bool

    @classmethod
    def of(cls, tensor: Any, batched: bool) -> "Port":
        batch_axis = (-1,) if batched else ()
        model_dims = tensor.reshape.shape if tensor.HasField("reshape") else tensor.dims
        return cls(
            tensor.name,
            protocol_type(tensor.data_type),
            (*batch_axis, *tensor.dims),
            (*batch_axis, *model_dims),
            optional=getattr(tensor, "optional", False),
            ragged=getattr(tensor, "allow_ragged_batch", False),
        )


class Contract:
    def __init__(self, config: ModelConfig) -> None:
        self.model: str = config.name
        self.backend: str = config.backend
        self.max_batch_size: int = config.max_batch_size
        batched = self.max_batch_size > 0
        self.inputs, self.outputs = _ports(config.input, batched), _ports(config.output, batched)
        self.states = [state.output_name for state in config.sequence_batching.state]
        self._reshaped = [port for port in self.inputs.values() if port.shape != port.model_shape]
        # Clients send the same few layouts again and again, so each is checked once.
        self._accepted: dict[Hashable, tuple[int, Hashable]] = {}

    def accept(self, request: InferRequest) -> None:
        """Check a request, note its rows and shapes, and reshape its inputs for the model."""
        inputs = request.inputs
        layout = request.layout or tuple([(n, a.dtype, a.shape) for n, a in inputs.items()])
        known = self._accepted.get(layout)
        if known is None:
            known = self._check_inputs(inputs)
            if len(self._accepted) < _REMEMBERED_LAYOUTS:
                self._accepted[layout] = known
        request.rows, request.shape_key = known
        for name in request.outputs:
            if name not in self.outputs:
                raise RequestError(
                    f"unexpected inference output '{name}' for model '{self.model}'; "
                    f"its outputs are {quoted(self.outputs)}"
                )
        for port in self._reshaped:
            if port.name in inputs:
                inputs[port.name] = reshaped(inputs[port.name], port.shape, port.model_shape)

    def _check_inputs(self, inputs: Tensors) -> tuple[int, Hashable]:
        for name, array in inputs.items():
            if name not in self.inputs:
                raise RequestError(
                    f"unexpected inference input '{name}' for model '{self.model}'; "
                    f"its inputs are {quoted(self.inputs)}"
                )
            self._check_input(self.inputs[name], array)
        missing = [p.name for p in self.inputs.values() if not p.optional and p.name not in inputs]
        if missing:
            raise RequestError(
                f"expected {len(inputs) + len(missing)} inputs but got {len(inputs)} inputs for "
                f"model '{self.model}'; add {quoted(missing)}"
            )
        if not self.max_batch_size:
            return 1, None
        shapes = tuple(
            (name, None if self.inputs[name].ragged else inputs[name].shape[1:])
            for name in sorted(inputs)
        )
        return self._rows(inputs), shapes

    def _check_input(self, port: Port, array: Array) -> None:
        datatype = datatype_of(array.dtype)
        if datatype == port.datatype and shape_fits(array.shape, port.shape):
            return
        batched, unchecked = self.max_batch_size > 0, self.backend in _UNCHECKED_BACKENDS
        sent = Sent(port.name, datatype, array.shape, port.datatype, port.shape, batched, unchecked)
        if datatype != port.datatype:
            raise RequestError(
                f"inference input '{port.name}' data-type is '{datatype}', but model "
                f"'{self.model}' expects '{port.datatype}'; {sent.type_advice()}"
            )
        raise RequestError(
            f"unexpected shape for input '{port.name}' for model '{self.model}'. Expected "
            f"{format_shape(port.shape)}, got {format_shape(array.shape)}{sent.shape_advice()}"
        )

    def _rows(self, inputs: Tensors) -> int:
        sizes = {name: len(array) for name, array in inputs.items()}
        if len(set(sizes.values())) > 1:
            raise RequestError(
                f"the inputs for '{self.model}' must have the same batch size, got {sizes}"
            )
        rows = next(iter(sizes.values()), 1)
        if rows > self.max_batch_size:
            raise RequestError(
                f"inference request batch-size must be <= {self.max_batch_size} for "
                f"'{self.model}', got {rows}; split the request or raise max_batch_size"
            )
        if rows == 0:
            raise RequestError(f"a request for '{self.model}' needs at least one row, got 0")
        return rows

    def check_outputs(
        self,
        outputs: Mapping[str, Any],
        *,
        rows: int | None,
        required: Collection[str],
        requests: int = 1,
    ) -> Tensors:
        """A model's answer as clients get it, or a ModelError that names the model's mistake.

        `rows` were sent to it, merged from so many `requests`.
        """
        if not self.outputs:  # a Python model may declare none
            return dict(outputs)
        checked = {}
        for name, value in outputs.items():
            if name in self.outputs:
                port = self.outputs[name]
                checked[name] = self._check_output(port, np.asarray(value), rows, requests)
            elif name in self.states:
                checked[name] = np.asarray(value)
        missing = [name for name in required if name not in checked]
        # Triton drops an output that the config lacks. In place of a listed one, it is a mistake.
        if len(checked) < len(outputs) and (missing or not checked):
            unknown = next(name for name in outputs if name not in checked)
            raise ModelError(
                f"model '{self.model}' returned an output named '{unknown}', "
                f"but its config lists {quoted(self.outputs)}"
            )
        if missing:
            raise ModelError(f"model '{self.model}' did not return its output '{missing[0]}'")
        return checked

    def _check_output(self, port: Port, array: Array, rows: int | None, requests: int) -> Array:
        if (given := datatype_of(array.dtype)) != port.datatype:
            raise ModelError(
                f"model '{self.model}' returned output '{port.name}' as {given}, "
                f"but its config says {port.datatype}; cast it in the model"
                + (f", or write data_type: {config_type(given)}" if given in DTYPES else "")
            )
        expected = port.model_shape
        if self.max_batch_size and rows is not None:
            expected = (rows, *expected[1:])
        if array.shape != expected and not shape_fits(array.shape, expected):
            batched, is_reshaped = self.max_batch_size > 0, port.shape != port.model_shape
            raise ModelError(
                f"model '{self.model}' returned output '{port.name}' with shape "
                f"{format_shape(array.shape)}, but its config calls for {format_shape(expected)}"
                + (", batch axis first; " if batched else "; ")
                + output_advice(array.shape, expected, batched, is_reshaped, requests)
            )
        if port.shape != port.model_shape:
            array = reshaped(array, port.model_shape, port.shape)
        return as_bytes_tensor(array) if given == "BYTES" else array


def _ports(tensors: Any, batched: bool) -> dict[str, Port]:
    ports: dict[str, Port] = {}
    for tensor in tensors:  # of two with one name, the first counts
        ports.setdefault(tensor.name, Port.of(tensor, batched))
    return ports


def reshaped(array: Array, source: tuple[int, ...], target: tuple[int, ...]) -> Array:
    """The free axes of `source` fill those of `target`, in order."""
    free = (size for size, axis in zip(array.shape, source, strict=True) if axis == -1)
    return array.reshape([next(free) if axis == -1 else axis for axis in target])
