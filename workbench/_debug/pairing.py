"""Fits one data set to two models whose tensors differ in name, type or layout, and says how."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from workbench._base.errors import ModelError, RequestError, WorkbenchError
from workbench._debug.candidates import Side
from workbench._triton.client.arguments import cast
from workbench._triton.tensors import Array, Tensors, TensorSpec, format_shape, shape_fits

Shapes = Mapping[str, Sequence[int] | None]  # of one row


def pair_names(ours: Shapes, theirs: Shapes) -> dict[str, tuple[str, str]]:
    """For each of our names that has a partner: that partner, and how it was chosen."""
    pairs = {name: (name, "") for name in ours if name in theirs}
    left = {name: _size(shape) for name, shape in ours.items() if name not in pairs}
    right = {name: _size(shape) for name, shape in theirs.items() if name not in pairs}
    if len(left) == len(right) == 1:
        return pairs | {next(iter(left)): (next(iter(right)), "as the only candidate")}
    for name, size in list(left.items()):
        alike = [other for other, each in right.items() if each == size]
        if size and len(alike) == 1 and list(left.values()).count(size) == 1:
            pairs[name] = (alike[0], "by size")
            del left[name], right[alike[0]]
    if len(left) == len(right):
        pairs |= {a: (b, "by order, so check that") for a, b in zip(left, right, strict=True)}
    return pairs


def _size(shape: Sequence[int] | None) -> int | None:
    return None if shape is None or -1 in shape else math.prod(shape)


def fit_rows(rows: Array, dims: Sequence[int]) -> tuple[Array, str] | None:
    """The rows in the shape `dims`, if that keeps their meaning, and what was done to them."""
    shape = rows.shape[1:]
    if shape_fits(shape, dims):
        return rows, ""
    long_ours, long_theirs = ([size for size in each if size != 1] for each in (shape, dims))
    if shape_fits(long_ours, long_theirs):
        sizes = iter(long_ours)
        fitted = rows.reshape(len(rows), *(1 if size == 1 else next(sizes) for size in dims))
        return fitted, f"reshaped to {format_shape(fitted.shape[1:])}"
    if len(shape) == 3:
        for source, target, where in ((3, 1, "first"), (1, 3, "last")):
            moved = np.moveaxis(rows, source, target)
            if rows.shape[source] <= 4 and shape_fits(moved.shape[1:], dims):
                return moved, f"with channels moved {where}"
    if 1 in (len(long_ours), len(long_theirs)) and math.prod(shape) == _size(dims):
        return rows.reshape(len(rows), *dims), f"reshaped to {format_shape(dims)}"
    return None


class Feed:
    """A data set as one side takes it."""

    def __init__(self, side: Side, data: Tensors) -> None:
        self.side = side
        self.notes: list[str] = []
        self.count = len(next(iter(data.values())))
        self._step, self._padded, self._batch_axis = side.rows_at_once, False, True
        self._tensors = data if side.inputs is None else self._fitted(side.inputs, data)

    def request(self, start: int, count: int = 1) -> Tensors:
        if not self._batch_axis:
            return {name: rows[start, ...] for name, rows in self._tensors.items()}
        stop = start + self._step if self._padded else min(start + count, self.count)
        chosen = np.arange(start, stop).clip(max=self.count - 1)
        return {name: rows[chosen] for name, rows in self._tensors.items()}

    def answers(self) -> Tensors:
        """Each output for the whole data set, one row for each input."""
        parts = [self._answer(start) for start in range(0, self.count, self._step)]
        try:
            return {n: np.concatenate([part[n] for part in parts])[: self.count] for n in parts[0]}
        except (ValueError, KeyError):
            raise ModelError(
                f"the outputs of {self.side.name} change shape from one input to the next, "
                "so they cannot be compared row by row"
            ) from None

    def _answer(self, start: int) -> Tensors:
        request = self.request(start, self._step)
        try:
            outputs = dict(self.side.run(request))
        except WorkbenchError as error:
            rows = f"{start} to {min(start + self._step, self.count) - 1}"
            raise type(error)(f"{self.side.name} failed on inputs {rows}: {error}") from None
        if not self._batch_axis:
            return {name: array[None] for name, array in outputs.items()}
        sent = len(next(iter(request.values())))
        for name, array in outputs.items():
            if array.shape[:1] != (sent,):
                raise ModelError(
                    f"output '{name}' of {self.side.name} has the shape "
                    f"{format_shape(array.shape)} for {sent} inputs; it needs a row for each"
                )
        return outputs

    def _fitted(self, inputs: Sequence[TensorSpec], data: Tensors) -> Tensors:
        specs = {spec.name: spec for spec in inputs if not spec.optional or spec.name in data}
        wanted = {name: spec.shape and spec.shape[1:] for name, spec in specs.items()}
        pairs = pair_names(wanted, {name: rows.shape[1:] for name, rows in data.items()})
        if missing := [name for name in specs if name not in pairs]:
            raise RequestError(
                f"{self.side.name} has the inputs {list(specs)}, and nothing in the data is "
                f"clearly '{missing[0]}'; give the data as a dict of arrays under those names"
            )
        return {name: self._fit(specs[name], *pairs[name], data) for name in specs}

    def _fit(self, spec: TensorSpec, source: str, why: str, data: Tensors) -> Array:
        given = data[source]
        rows, change = given, ""
        if spec.shape is not None:
            rows, change = self._fit_shape(spec.name, spec.shape, given)
        rows = cast(spec.name, spec.datatype, rows)
        changes = [change, f"as {spec.datatype}" * (rows.dtype != given.dtype)]
        if len(data) > 1 and why:
            changes.insert(0, f"from '{source}', paired {why}")
        if any(changes):
            how = ", ".join(filter(None, changes))
            self.notes.append(f"{self.side.name} got its input '{spec.name}' {how}.")
        return rows

    def _fit_shape(self, name: str, shape: Sequence[int], rows: Array) -> tuple[Array, str]:
        may_lack_axis = not self.side.max_batch_size
        if may_lack_axis and shape_fits(rows.shape[1:], shape):
            self._step, self._batch_axis = 1, False
            return rows, ""
        if shape and (fitted := fit_rows(rows, shape[1:])):
            if shape[0] != -1:
                self._step, self._padded = shape[0], True
            return fitted
        if may_lack_axis and (fitted := fit_rows(rows, shape)):
            self._step, self._batch_axis = 1, False
            return fitted
        raise RequestError(
            f"input '{name}' of {self.side.name} has the shape {format_shape(shape)}, and the data "
            f"is {format_shape(rows.shape)}; the data's first axis must count its inputs"
        )
