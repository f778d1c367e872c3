"""A model's inputs and outputs, as its config declares them or a server's metadata lists them.

The server checks each request and each answer against a `Contract`. A client uses the same class
to turn a user's values into tensors, and a load to shape its requests.
"""

import json
import math
from collections.abc import Collection, Hashable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from workbench._base.errors import ModelError, RequestError
from workbench._triton.casting import cast, wire_array
from workbench._triton.config.findings import quoted
from workbench._triton.config.mismatches import Sent, output_advice
from workbench._triton.config.proto import ModelConfig, config_type, protocol_type
from workbench._triton.messages import InferRequest
from workbench._triton.tensors import (
    DTYPES,
    Array,
    Tensors,
    TensorSpec,
    as_bytes_tensor,
    datatype_of,
    format_shape,
    shape_fits,
)

# The models of these backends score the rows of a table, in which a value may be missing.
TABULAR_BACKENDS = ("fil", "h2o", "pmml", "sklearn", "xgboost")
_REMEMBERED_LAYOUTS = 256
# A model.py and TorchScript declare no types or shapes, and an ensemble has no backend or file.
_UNCHECKED_BACKENDS = ("python", "pytorch", "")


@dataclass(frozen=True)
class TensorConfig(TensorSpec):
    """An input or output of a served model. Both shapes include the batch axis, if it has one."""

    shape: tuple[int, ...]  # as clients see it
    _: KW_ONLY
    model_shape: tuple[int, ...]  # as the model sees it, which differs under `reshape`
    batched: bool
    ragged: bool = False

    @classmethod
    def of(cls, tensor: Any, batched: bool) -> "TensorConfig":
        """From an `input` or `output` message of a config."""
        batch_axis = (-1,) if batched else ()
        model_dims = tensor.reshape.shape if tensor.HasField("reshape") else tensor.dims
        return cls(
            tensor.name,
            protocol_type(tensor.data_type),
            (*batch_axis, *tensor.dims),
            getattr(tensor, "optional", False),
            model_shape=(*batch_axis, *model_dims),
            batched=batched,
            ragged=getattr(tensor, "allow_ragged_batch", False),
        )

    @property
    def dims(self) -> tuple[int, ...]:
        """The shape that clients see, without the batch axis."""
        return self.shape[self.batched :]

    @property
    def model_spec(self) -> TensorSpec:
        """The tensor as the model sees it."""
        return TensorSpec(self.name, self.datatype, self.model_shape, self.optional)

    def shape_of_flat(self, size: int) -> tuple[int, ...]:
        """The shape that the `generate` routes give a flat list: the last free axis takes it."""
        fixed = abs(math.prod(self.shape))
        if size % fixed:
            raise RequestError(
                f"'{self.name}' has {size} elements, which do not fill {format_shape(self.shape)}"
            )
        last = max((axis for axis, each in enumerate(self.shape) if each == -1), default=None)
        return tuple(size // fixed if at == last else abs(n) for at, n in enumerate(self.shape))


class Contract:
    """What a model takes and gives. Make one from a config, or with `from_metadata`."""

    def __init__(self, config: ModelConfig) -> None:
        self.model: str = config.name
        self.backend: str = config.backend
        self.max_batch_size: int = config.max_batch_size  # also 0 if a server does not tell it
        self.batched = self.max_batch_size > 0
        self.inputs = _by_name(config.input, self.batched)
        self.outputs = _by_name(config.output, self.batched)
        self.decoupled: bool = config.model_transaction_policy.decoupled
        self.states = [state.output_name for state in config.sequence_batching.state]
        columns = config.parameters.get("COLUMNS")
        self._columns_json: str = columns.string_value if columns else ""
        self._reshaped = [
            tensor for tensor in self.inputs.values() if tensor.shape != tensor.model_shape
        ]
        # Clients send the same few layouts again and again, so each is checked once.
        self._accepted: dict[Hashable, tuple[int, Hashable]] = {}

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, Any], config: Mapping[str, Any]) -> "Contract":
        """From a server's JSON. `config` is empty if the server lacks Triton's extension for it.

        With no config, the model counts as batched if the first axis of every input is variable,
        which is the rule by which Triton completes a config.
        """
        contract = cls(ModelConfig())
        contract.model, contract.backend = metadata.get("name", ""), config.get("backend", "")
        contract.max_batch_size = int(config.get("max_batch_size", 0))
        contract.batched = contract.max_batch_size > 0
        contract.decoupled = bool(config.get("model_transaction_policy", {}).get("decoupled"))
        inputs, outputs = metadata.get("inputs") or [], metadata.get("outputs") or []
        if inputs and "max_batch_size" not in config:
            contract.batched = all(each["shape"][:1] == [-1] for each in inputs)
        optional = {each["name"] for each in config.get("input", []) if each.get("optional")}

        def tensor(listed: Mapping[str, Any], optional: bool = False) -> TensorConfig:
            name, datatype, shape = listed["name"], listed["datatype"], tuple(listed["shape"])
            batched = contract.batched
            return TensorConfig(name, datatype, shape, optional, model_shape=shape, batched=batched)

        contract.inputs = {each["name"]: tensor(each, each["name"] in optional) for each in inputs}
        contract.outputs = {each["name"]: tensor(each) for each in outputs}
        columns = config.get("parameters", {}).get("COLUMNS", {})
        contract._columns_json = columns.get("string_value", "")
        return contract

    @property
    def tabular(self) -> bool:
        return self.backend in TABULAR_BACKENDS

    def input(self, name: str) -> TensorConfig:
        if name not in self.inputs:
            raise RequestError(
                f"'{self.model}' has no input {name!r}; its inputs are {list(self.inputs)}"
            )
        return self.inputs[name]

    def name_values(self, given: object) -> Mapping[str, Any]:
        """Name the values of a dict or a data frame. Others are for the one required input."""
        if hasattr(given, "columns"):
            given = self._from_frame(given)
        if isinstance(given, Mapping):
            return given
        names = [name for name, each in self.inputs.items() if not each.optional] or [*self.inputs]
        if len(names) != 1:
            raise RequestError(
                f"model '{self.model}' has the inputs {list(self.inputs)}; pass a dict by name"
            )
        return {names[0]: given}

    def to_tensors(self, given: Any) -> Tensors:
        """The input tensors for what a user passes to `infer`: a value, a dict or a data frame."""
        if isinstance(given, list | tuple) and given and isinstance(given[0], Mapping):
            raise RequestError(
                f"this call sends one request, and got a list of {len(given):,}; loop over them"
            )
        return {name: self._tensor(name, value) for name, value in self.name_values(given).items()}

    def _tensor(self, name: str, value: Any) -> Array:
        """A list takes the input's type. An array keeps its own, for the server to judge."""
        has_gaps = self.tabular and (np.ma.is_masked(value) or getattr(value, "dtype", None) == "O")
        if name not in self.inputs or (hasattr(value, "dtype") and not has_gaps):
            return wire_array(name, value)
        spec = self.inputs[name]
        array = cast(name, spec.datatype, value, tabular=self.tabular)
        is_texts = spec.datatype == "BYTES" and spec.shape == (-1, 1) and array.ndim < 2
        return array.reshape(-1, 1) if is_texts else array

    def _from_frame(self, frame: Any) -> Any:
        """A column for each input, or else one matrix, which the model reads by position."""
        columns = self._columns()
        missing = [name for name in columns if name not in frame.columns]
        both_named = self._columns_json and any(isinstance(name, str) for name in frame.columns)
        if both_named or len(missing) < len(columns):
            if missing:
                raise RequestError(
                    f"the data frame lacks the columns {missing}; add or rename them, or send "
                    f"frame.to_numpy() with the columns in the order {columns}"
                )
            frame = frame[columns]
        names = [n for n, each in self.inputs.items() if n in frame.columns or not each.optional]
        if names and all(name in frame.columns for name in names):
            cells = {name: np.asarray(frame[name], object) for name in names}
            return {
                n: [c if isinstance(c, list | tuple | np.ndarray) else [c] for c in cells[n]]
                for n in names
            }
        return frame

    def _columns(self) -> list[str]:
        """A tabular model's columns. Its config lists them, unless they are x0, x1 and so on."""
        if not self.tabular:
            return []
        if self._columns_json:
            return list(json.loads(self._columns_json))
        width = sum(each.shape[-1] for each in self.inputs.values())
        return [f"x{index}" for index in range(width)]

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
        for tensor in self._reshaped:
            if tensor.name in inputs:
                inputs[tensor.name] = reshaped(
                    inputs[tensor.name], tensor.shape, tensor.model_shape
                )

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
                f"model '{self.model}'. Got input(s) {_listed(inputs)}, but missing required "
                f"input(s) {_listed(missing)}. Please provide all required input(s)."
            )
        if not self.batched:
            return 1, None
        shapes = tuple(
            (name, None if self.inputs[name].ragged else inputs[name].shape[1:])
            for name in sorted(inputs)
        )
        return self._rows(inputs), shapes

    def _check_input(self, tensor: TensorConfig, array: Array) -> None:
        datatype = datatype_of(array.dtype)
        if datatype == tensor.datatype and shape_fits(array.shape, tensor.shape):
            return
        batched, unchecked = self.batched, self.backend in _UNCHECKED_BACKENDS
        sent = Sent(
            tensor.name, datatype, array.shape, tensor.datatype, tensor.shape, batched, unchecked
        )
        if datatype != tensor.datatype:
            raise RequestError(
                f"inference input '{tensor.name}' data-type is '{datatype}', but model "
                f"'{self.model}' expects '{tensor.datatype}'; {sent.type_advice()}"
            )
        raise RequestError(
            f"unexpected shape for input '{tensor.name}' for model '{self.model}'. Expected "
            f"{format_shape(tensor.shape)}, got {format_shape(array.shape)}{sent.shape_advice()}"
        )

    def _rows(self, inputs: Tensors) -> int:
        sizes = {name: len(array) for name, array in inputs.items()}
        if len(set(sizes.values())) > 1:
            raise RequestError(
                f"input '{list(sizes)[-1]}' batch size does not match other inputs for "
                f"'{self.model}'; all must have the same batch size, got {sizes}"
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
                tensor = self.outputs[name]
                checked[name] = self.check_output(tensor, np.asarray(value), rows, requests)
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

    def check_output(
        self, tensor: TensorConfig, array: Array, rows: int | None, requests: int
    ) -> Array:
        if (given := datatype_of(array.dtype)) != tensor.datatype:
            raise ModelError(
                f"model '{self.model}' returned output '{tensor.name}' as {given}, "
                f"but its config says {tensor.datatype}; cast it in the model"
                + (f", or write data_type: {config_type(given)}" if given in DTYPES else "")
            )
        expected = tensor.model_shape
        if self.batched and rows is not None:
            expected = (rows, *expected[1:])
        if array.shape != expected and not shape_fits(array.shape, expected):
            batched, is_reshaped = self.batched, tensor.shape != tensor.model_shape
            raise ModelError(
                f"model '{self.model}' returned output '{tensor.name}' with shape "
                f"{format_shape(array.shape)}, but its config calls for {format_shape(expected)}"
                + (", batch axis first; " if batched else "; ")
                + output_advice(array.shape, expected, batched, is_reshaped, requests)
            )
        if tensor.shape != tensor.model_shape:
            array = reshaped(array, tensor.model_shape, tensor.shape)
        return as_bytes_tensor(array) if given == "BYTES" else array


def _listed(names: Collection[str]) -> str:
    """As Triton lists them."""
    return "[" + ",".join(f"'{name}'" for name in names) + "]"


def _by_name(tensors: Any, batched: bool) -> dict[str, TensorConfig]:
    named: dict[str, TensorConfig] = {}
    for tensor in tensors:  # of two with one name, the first counts
        named.setdefault(tensor.name, TensorConfig.of(tensor, batched))
    return named


def reshaped(array: Array, source: tuple[int, ...], target: tuple[int, ...]) -> Array:
    """The free axes of `source` fill those of `target`, in order."""
    free = (size for size, axis in zip(array.shape, source, strict=True) if axis == -1)
    return array.reshape([next(free) if axis == -1 else axis for axis in target])
