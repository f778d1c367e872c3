"""The answer to one inference request."""

from collections.abc import Iterator, Mapping

import numpy as np

from workbench._base.display import ShownAsTable, Table
from workbench._triton.tensors import Array, Tensors, datatype_of, format_shape

_SHOWN_VALUES = 10
_SHOWN_BYTES = 40


class InferResult(ShownAsTable, Mapping[str, Array]):
    """The outputs by name, with the `model` and `version` that gave them and the `latency_ms`."""

    def __init__(
        self, outputs: Tensors, model: str, version: int | None, latency_ms: float
    ) -> None:
        self._outputs = outputs
        self.model = model
        self.version = version  # None if the server does not number its versions
        self.latency_ms = latency_ms

    def __getitem__(self, name: str) -> Array:
        if name not in self._outputs:
            raise KeyError(f"no output {name!r}; the outputs are {list(self._outputs)}")
        return self._outputs[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._outputs)

    def __len__(self) -> int:
        return len(self._outputs)

    def __eq__(self, other: object) -> bool:
        # Mapping's own comparison asks arrays for a truth value, which raises.
        return (
            isinstance(other, Mapping)
            and self.keys() == other.keys()
            and all(np.array_equal(array, other[name]) for name, array in self.items())
        )

    def _table(self) -> Table:
        version = "" if self.version is None else f", version {self.version}"
        return Table(
            ("Output", "Datatype", "Shape", "Values"),
            [
                (name, datatype_of(array.dtype), format_shape(array.shape), _preview(array))
                for name, array in self.items()
            ],
            title=f"{self.model}{version}, answered in {self.latency_ms:.1f} ms",
        )


def _preview(array: Array) -> str:
    def show(item: object) -> str:
        if isinstance(item, bytes):
            return repr(item[:_SHOWN_BYTES]) + "…" * (len(item) > _SHOWN_BYTES)
        return f"{item:.4g}" if isinstance(item, float) else str(item)

    shown = ", ".join(map(show, array.flat[:_SHOWN_VALUES].tolist()))
    return shown + ", …" * (array.size > _SHOWN_VALUES)
