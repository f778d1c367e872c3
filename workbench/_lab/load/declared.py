"""What a model says that it takes, and fitting values to that."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench._base.errors import RequestError, UnsupportedError, WorkbenchError
from workbench._triton.client.arguments import cast
from workbench._triton.client.description import Description
from workbench._triton.tensors import Array, Tensors, dtype_of, format_shape, shape_fits

MAX_INPUT_BYTES = 256 * 2**20  # of all the requests that a load holds ready


def check_size(size: float, what: str) -> None:
    if size > MAX_INPUT_BYTES:
        raise RequestError(
            f"{what} would pass the limit of {MAX_INPUT_BYTES >> 20} MiB on a load's inputs; "
            "use smaller shapes, a smaller batch size or fewer samples"
        )


@dataclass(frozen=True)
class Input:
    name: str
    datatype: str
    dims: tuple[int, ...]  # without the batch axis
    optional: bool

    @property
    def dtype(self) -> np.dtype[Any]:
        return dtype_of(self.datatype, self.name)

    def cast(self, value: object) -> Array:
        return cast(self.name, self.datatype, value)

    def check_shape(self, shape: Sequence[int]) -> None:
        if not shape_fits(shape, self.dims):
            raise RequestError(
                f"input '{self.name}' has the shape {format_shape(self.dims)} without any batch "
                f"axis, which {format_shape(shape)} does not fit"
            )

    def shape_needed(self) -> RequestError:
        example = [16 if size == -1 else size for size in self.dims]
        return RequestError(
            f"input '{self.name}' has the variable shape {format_shape(self.dims)}; choose one, "
            f"such as shapes={{{self.name!r}: {example}}} in Python or "
            f"--shape {self.name}:{','.join(map(str, example))} on the command line"
        )

    def arrange(self, flat: Array, shape: Sequence[int] | None) -> Array:
        """One sample's values in `shape`, or else in the only shape that fits them."""
        wanted = self.dims if shape is None else shape
        if wanted.count(-1) > 1:
            raise self.shape_needed()
        try:
            return flat.reshape(wanted)
        except ValueError:
            count = abs(math.prod(wanted))
            raise RequestError(
                f"input '{self.name}' of shape {format_shape(wanted)} takes "
                f"{'a multiple of ' * (-1 in wanted)}{count} values, but has {flat.size}"
            ) from None


@dataclass(frozen=True)
class ModelInputs:
    model: str
    inputs: dict[str, Input]
    batches: bool  # whether requests have a batch axis
    max_batch_size: int | None  # None if the server does not say

    @classmethod
    def of(cls, metadata: dict[str, Any], config: dict[str, Any]) -> "ModelInputs":
        model, description = metadata.get("name", ""), Description(metadata, config)
        if not description.inputs:
            raise WorkbenchError(f"the server names no inputs for the model '{model}'")
        decoupled = config.get("model_transaction_policy", {}).get("decoupled")
        if decoupled or "sequence_batching" in config:
            raise UnsupportedError(
                f"'{model}' {'streams its responses' if decoupled else 'takes sequences'}, and a "
                "load sends only single requests that have one response"
            )
        batches = description.max_batch_size > 0
        inputs = {
            spec.name: Input(spec.name, spec.datatype, (spec.shape or ())[batches:], spec.optional)
            for spec in description.inputs
        }
        return cls(model, inputs, batches, config.get("max_batch_size"))

    def named(self, name: str) -> Input:
        if name not in self.inputs:
            raise RequestError(
                f"'{self.model}' has no input {name!r}; its inputs are {list(self.inputs)}"
            )
        return self.inputs[name]

    def check_complete(self, names: Collection[str]) -> None:
        missing = [n for n, tensor in self.inputs.items() if n not in names and not tensor.optional]
        if missing or not names:
            raise RequestError(f"'{self.model}' also needs data for {missing or list(self.inputs)}")

    def check_rows(self, rows: int) -> None:
        if rows > 1 and not self.batches:
            raise RequestError(f"'{self.model}' takes no batches, so the batch size must be 1")
        if self.max_batch_size and rows > self.max_batch_size:
            raise RequestError(
                f"a request of {rows} rows is more than the max_batch_size of '{self.model}', "
                f"{self.max_batch_size}; give a batch size of at most that"
            )

    def rows(self, request: Tensors) -> int:
        return len(next(iter(request.values()))) if self.batches else 1
