"""Why a tensor does not fit its config, and what to change in the client or in the config."""

import math
from dataclasses import dataclass
from typing import TypeAlias

from workbench._triton.config.findings import dims_text
from workbench._triton.config.proto import config_type
from workbench._triton.tensors import DTYPES, format_shape, shape_fits

Shape: TypeAlias = tuple[int, ...]

_NUMPY_TYPES = {"BYTES": "object", "BOOL": "bool", "BF16": "ml_dtypes.bfloat16"}
# By rank, the transposes that put a picture's channels first and last.
_CHANNEL_MOVES: dict[int, list[Shape]] = {
    4: [(0, 3, 1, 2), (0, 2, 3, 1)],
    3: [(2, 0, 1), (1, 2, 0)],
}


@dataclass(frozen=True)
class Sent:
    """An input as it was sent, beside what the config wants. Both shapes have every axis."""

    name: str
    datatype: str
    shape: Shape
    wanted_type: str
    wanted: Shape
    batched: bool
    unchecked: bool  # no model file vouches for the config, so it may be the one that is wrong

    def type_advice(self) -> str:
        advice = "the server does not convert"
        if self.unchecked and self.datatype in DTYPES:
            advice += f". If the config is wrong, write data_type: {config_type(self.datatype)}"
        return advice + self._client_line()

    def shape_advice(self) -> str:
        """Empty, or starting with a semicolon."""
        rearranged = self._rearranged()
        ways = [way for way in (self._config_advice(), rearranged and rearranged[0]) if way]
        return "; " + ". Otherwise ".join(ways) + self._client_line() if ways else ""

    def _config_advice(self) -> str:
        shape, dims = self.shape, self.wanted[self.batched :]
        only_rows_differ = len(shape) == len(dims) > 1 and shape_fits(shape[1:], dims[1:])
        if self.batched:
            if not (self.unchecked and only_rows_differ):
                return ""
            return (
                "max_batch_size adds a batch axis before the config's dims. If their first axis "
                f"is the batch too, drop it: write {dims_text('dims', dims[1:])}"
            )
        if shape and shape_fits(shape[1:], dims):
            advice = "max_batch_size is 0, so a request has no batch axis"
            if self.unchecked:
                return f"{advice}. If the model takes one, write max_batch_size: {max(8, shape[0])}"
            return f"{advice}, and holds one row" * (shape[0] > 1)
        if only_rows_differ and dims[0] == 1:
            return (
                "the config's dims fix the first axis at 1, so send one row in each request or, "
                f"if the model takes more, write {dims_text('dims', (-1, *dims[1:]))}"
            )
        return ""

    def _rearranged(self) -> tuple[str, str, Shape] | None:
        """How the same values would fit: in words, as NumPy code on `x`, and their shape then."""
        shape, wanted = self.shape, self.wanted
        if not shape and set(wanted) <= {1, -1}:
            ones = (1,) * len(wanted)
            return f"a scalar is sent with the shape {format_shape(ones)}", *_reshape(ones)
        if wanted[:1] in ((-1,), (1,)) and shape_fits(shape, wanted[1:]):
            return f"put the batch axis first: {format_shape((1, *shape))}", "x[None]", (1, *shape)
        if shape[:1] == (1,) and shape_fits(shape[1:], wanted):
            return "leave out the first axis", "x[0]", shape[1:]
        for order in _CHANNEL_MOVES.get(len(shape), []):
            moved = tuple(shape[axis] for axis in order)
            words = f"the channels go {'first' if order[-1] > order[-2] else 'last'}"
            if shape_fits(moved, wanted):
                return words, f"x.transpose{order}", moved
            if len(shape) == 3 and wanted[:1] == (-1,) and shape_fits(moved, wanted[1:]):
                return f"{words}, after the batch axis", f"x.transpose{order}[None]", (1, *moved)
        filled = (*shape[:1], *wanted[1:]) if wanted[:1] == (-1,) else wanted
        long_axes = [[size for size in each if size != 1] for each in (shape, filled)]
        # Between other shapes, a reshape would put values in the wrong places.
        is_safe = long_axes[0] == long_axes[1] or min(len(shape), len(filled)) <= 1 + self.batched
        if is_safe and -1 not in filled and math.prod(shape) == math.prod(filled):
            return f"reshape it to {format_shape(filled)}", *_reshape(filled)
        return None

    def _client_line(self) -> str:
        """The tritonclient call that sends `x`, the array that was sent, as the model takes it."""
        value, shape = "x", self.shape
        if not shape_fits(shape, self.wanted):
            if not (rearranged := self._rearranged()):
                return ""
            _, value, shape = rearranged
        if self.datatype != self.wanted_type:
            plain = f"np.{DTYPES[self.wanted_type].name}"
            value += f".astype({_NUMPY_TYPES.get(self.wanted_type, plain)})"
        described = f"{self.name!r}, {list(shape)}, {self.wanted_type!r}"
        return f". In the client, write: InferInput({described}).set_data_from_numpy({value})"


def _reshape(shape: Shape) -> tuple[str, Shape]:
    return f"np.reshape(x, {list(shape)})", shape


def output_advice(given: Shape, wanted: Shape, batched: bool, reshaped: bool, requests: int) -> str:
    """For an output of the wrong shape. `requests` were merged to give `wanted` its rows."""
    if batched and not shape_fits(given[:1], wanted[:1]):
        if len(given) != len(wanted):
            return (
                "the model gave no batch axis. Make it keep that axis, or write max_batch_size: 0 "
                "and every axis in dims"
            )
        merged = f"dynamic_batching merged {requests} requests, and " * (requests > 1)
        way_out = (
            "max_batch_size: 1" if given[0] == 1 else "max_batch_size: 0 and every axis in dims"
        )
        return (
            f"{merged}the model must give one row for each row that it gets. If it cannot, write "
            f"{way_out}"
        )
    dims = given[batched:]
    without = " with no reshape" if reshaped and dims else ""
    return f"if the model is right, write {dims_text('dims', dims)}{without}"
