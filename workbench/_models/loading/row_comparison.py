"""Whether a model answers each row of a batch as it answers that row alone.

Seeded rows of very different sizes run alone and then together, and two comparisons follow:

- A row in a batch against the same row alone. A runtime picks its kernels by the batch's size, so
  this one must allow for rounding.
- A row among other rows against the same row among copies of itself. Here the kernels are the
  same, so this one sees a far smaller leak from one row to another.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import TypeAlias

import numpy as np

from workbench._base.errors import WorkbenchError
from workbench._models.loading.agreement import (
    HALF_PRECISION_TOLERANCE,
    TOLERANCE,
    allowed_difference,
    difference_between,
    is_float,
    largest_value,
    only_nan,
)
from workbench._triton.config.findings import quoted
from workbench._triton.samples import sample_shape, sample_tensor
from workbench._triton.tensors import DTYPES, Array, Tensors, TensorSpec

BATCH_ROWS = 4
_ROWS = 8
_MOST_TRIES = 32
_MAX_ROW_BYTES = 32 << 20
_SAME_KERNELS = 0.01  # the share of the tolerance that is left when the batch's size is the same
_NEAR_TIES = 1e-3  # the share of a large output's classes that rounding may flip
_Range: TypeAlias = tuple[int, tuple[float, float] | None]
# A model does not say what it takes, and may refuse or saturate on some of these. Each is a limit
# for whole numbers and a span for floats, which with none are whole numbers too.
_RANGES: Sequence[_Range] = ((2, (0, 1)), (10, (-3, 3)), (100, None), (2, (-0.02, 0.02)))
_FREE_SIZES = (32, 224, 3, 1)
_WORDS = (b"1", b"2", b"30", b"a", b"the", b"good", b"not bad", b"This is a longer sentence.")

# Runs rows as one batch, and gives each one's answer or raises. A row keeps a first axis of 1.
Runner: TypeAlias = Callable[[Sequence[Tensors]], list[Tensors]]


class Rows(Enum):
    INDEPENDENT = auto()
    DEPENDENT = auto()  # a row's answer changes with the others in its batch
    FAIL_TOGETHER = auto()  # rows that run alone give an error, or too few rows, in a batch
    UNSTEADY = auto()  # the same batch gets other answers each time
    UNTESTED = auto()


@dataclass(frozen=True)
class RowVerdict:
    rows: Rows
    reason: str = ""  # a clause about the model, for a message

    @property
    def independent(self) -> bool:
        return self.rows is Rows.INDEPENDENT


def untested(why: str) -> RowVerdict:
    return RowVerdict(Rows.UNTESTED, f"its rows could not be compared alone and together ({why})")


def compare_rows(
    run: Runner,
    inputs: Sequence[TensorSpec],
    example: Tensors | None = None,
    *,
    batch_rows: int = BATCH_ROWS,
    half_precision: bool = False,
) -> RowVerdict:
    """`inputs` have the batch axis first. `example` holds rows that the model is known to take."""
    try:
        rows, alone = _rows_that_run(run, inputs, example)
    except WorkbenchError as error:
        return untested(_first_line(error))
    dtypes = {array.dtype for array in (*rows[0].values(), *alone[0].values())}
    is_half = half_precision or bool(dtypes & {DTYPES["FP16"], DTYPES["BF16"]})
    judge = _Judge(alone, HALF_PRECISION_TOLERANCE if is_half else TOLERANCE)
    try:
        for start in range(0, len(rows), batch_rows):
            picked = [index % len(rows) for index in range(start, start + batch_rows)]
            batch = [rows[index] for index in picked]
            together = run(batch)
            changed = judge.changed([alone[index] for index in picked], together)
            changed = changed or judge.leaked(run(batch[:1] * batch_rows)[0], together[0])
            if not changed:
                continue
            again = run(batch)
            if any(map(judge.leaked, together, again)):
                reason = f"the same input gives {quoted(changed)} other values each time"
                return RowVerdict(Rows.UNSTEADY, reason)
            reason = f"a row's {quoted(changed)} changes with the other rows in its batch"
            return RowVerdict(Rows.DEPENDENT, reason)
    except WorkbenchError as error:
        reason = f"rows that run alone fail in a batch of {batch_rows} ({_first_line(error)})"
        return RowVerdict(Rows.FAIL_TOGETHER, reason)
    if not any(judge.leaked(alone[0], other) for other in alone[1:]):
        return untested("every test row got the same answer")
    if blank := [name for name in alone[0] if all(only_nan(each[name]) for each in alone)]:
        return untested(f"{quoted(blank)} was NaN for every test row")
    return RowVerdict(Rows.INDEPENDENT)


class _Judge:
    """Names the outputs in which two answers to one row differ by more than rounding explains."""

    def __init__(self, alone: Sequence[Tensors], tolerance: float) -> None:
        self._tolerance = tolerance
        # An answer that cancels to nearly 0 keeps the rounding of the usual ones.
        self._usual = {
            name: float(np.median([largest_value(each[name]) for each in alone]))
            for name in alone[0]
        }

    def changed(self, alone: Sequence[Tensors], together: Sequence[Tensors]) -> list[str]:
        pairs = list(zip(alone, together, strict=True))
        return [
            name
            for name in self._usual
            if not all(self._close(name, one[name], other[name]) for one, other in pairs)
        ]

    def _close(self, name: str, one: Array, other: Array) -> bool:
        if one.shape == other.shape and not is_float(one):
            return bool(np.count_nonzero(one != other) <= _NEAR_TIES * one.size)
        allowed = max(allowed_difference(one, self._tolerance), self._tolerance * self._usual[name])
        return difference_between(one, other) <= allowed

    def leaked(self, one: Tensors, other: Tensors) -> list[str]:
        share = self._tolerance * _SAME_KERNELS
        return [
            name
            for name, usual in self._usual.items()
            if difference_between(one[name], other[name])
            > share * max(usual, largest_value(one[name]))
        ]


def _rows_that_run(
    run: Runner, inputs: Sequence[TensorSpec], example: Tensors | None
) -> tuple[list[Tensors], list[Tensors]]:
    """At least two rows of one shape, and the answer to each alone."""
    if not inputs:
        raise WorkbenchError("it has no inputs")
    failures = []
    for specs, given in _layouts(inputs, example):
        size = sum(math.prod(spec.shape or ()) * DTYPES[spec.datatype].itemsize for spec in specs)
        if size > _MAX_ROW_BYTES:
            failures.append(WorkbenchError(f"a row takes over {_MAX_ROW_BYTES >> 20} MiB"))
            continue
        rows, answers, ranges = [], [], list(_RANGES)
        tries = itertools.chain(((row, None) for row in given), _seeded_rows(specs, ranges))
        for row, used in itertools.islice(tries, _MOST_TRIES):
            try:
                answers += run([row])
                rows.append(row)
            except WorkbenchError as error:
                failures.append(error)
                if used:
                    ranges.remove(used)
            # More rows are tried while every answer is the same, as a class often is.
            if len(rows) >= _ROWS and any(_differ(answers[0], each) for each in answers[1:]):
                break
        if len(rows) > 1:
            return rows, answers
    raise failures[0]


def _layouts(
    inputs: Sequence[TensorSpec], example: Tensors | None
) -> Iterator[tuple[list[TensorSpec], list[Tensors]]]:
    """The shapes of one row, likeliest first, each with the example's rows that have them."""
    if example:
        count = min(_ROWS // 2, *map(len, example.values()))
        given = [{name: each[at : at + 1] for name, each in example.items()} for at in range(count)]
        sent = [spec for spec in inputs if spec.name in example]
        yield [TensorSpec(s.name, s.datatype, (1, *example[s.name].shape[1:])) for s in sent], given
    for shapes in dict.fromkeys(
        tuple(tuple(sample_shape(spec, 1, size)) for spec in inputs) for size in _FREE_SIZES
    ):
        pairs = zip(inputs, shapes, strict=True)
        yield [TensorSpec(spec.name, spec.datatype, shape) for spec, shape in pairs], []


def _seeded_rows(
    specs: Sequence[TensorSpec], ranges: Sequence[_Range]
) -> Iterator[tuple[Tensors, _Range]]:
    """From each range in turn, for as long as the caller leaves one in `ranges`."""
    random = np.random.default_rng(0)
    while ranges:
        for limit, span in list(ranges):
            row = {
                spec.name: sample_tensor(
                    random, spec.datatype, spec.shape or (), words=_WORDS, limit=limit, span=span
                )
                for spec in specs
            }
            yield row, (limit, span)


def _differ(one: Tensors, other: Tensors) -> bool:
    return any(difference_between(array, other[name]) for name, array in one.items())


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0][:300]
