"""Checks that two models give the same answers, up to rounding.

The original is the model that the user has. The copy is what was saved or converted from it.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from workbench._base.errors import LoadError
from workbench._triton.samples import sample_shape, sample_tensor
from workbench._triton.tensors import Array, Tensors, TensorSpec, format_shape

# Fractions of the output's largest value. Each kernel rounds in its own way.
TOLERANCE = 1e-3
HALF_PRECISION_TOLERANCE = 5e-2
_NOISE_FLOOR = 1e-6
_BATCH_SIZES = (1, 5)

Run: TypeAlias = Callable[[Tensors], Tensors]


class DisagreementError(LoadError):
    """The copy's answer is wrong. The message is a clause that starts with the output's name."""


@dataclass
class Agreement:
    """What a comparison found, when it found no disagreement."""

    max_difference: float = 0.0
    compared: set[str] = field(default_factory=set)  # the outputs whose values were compared
    unchecked: set[str] = field(default_factory=set)  # those that were random, or only NaN

    @property
    def closeness(self) -> str:
        return f"to within {self.max_difference:.0e}" if self.max_difference else "exactly"


def check_agreement(
    original: Run,
    copy: Run,
    batches: Iterable[Tensors],
    *,
    half_precision: bool = False,
    reshaped: bool = False,
) -> Agreement:
    """Run both models on each batch, and raise DisagreementError if an output differs.

    The original runs twice, which shows whether an output is random. `half_precision` says that
    one of the models computes in it. With `reshaped`, the copy's outputs may have other shapes.
    """
    agreement = Agreement()
    for inputs in batches:
        first, again, answers = original(inputs), original(inputs), copy(inputs)
        rows = next((len(array) for array in inputs.values() if array.ndim), 1)
        for name in filter(answers.__contains__, first):
            expected, actual = first[name], answers[name]
            if reshaped and actual.size == expected.size:
                actual = actual.reshape(expected.shape)
            is_coarse = half_precision or is_half(expected)
            tolerance = HALF_PRECISION_TOLERANCE if is_coarse else TOLERANCE
            allowed = allowed_difference(expected, tolerance)
            is_random = difference_between(expected, again[name]) > allowed
            difference = 0.0 if is_random else difference_between(expected, actual)
            # The shape of a random output may be random too.
            if actual.shape != expected.shape == again[name].shape:
                shapes = f"{format_shape(actual.shape)}, not {format_shape(expected.shape)}"
                raise DisagreementError(f"'{name}' has the shape {shapes} for a batch of {rows}")
            if difference > allowed:
                raise DisagreementError(
                    f"'{name}' differs by {difference:.3g} for a batch of {rows}"
                )
            agreement.max_difference = max(agreement.max_difference, difference)
            proves_nothing = is_random or only_nan(expected)
            (agreement.unchecked if proves_nothing else agreement.compared).add(name)
    return agreement


def batch_sizes(most: int = 0) -> list[int]:
    """The sizes of the batches to compare on: one row and several, within `most` if it is set."""
    return sorted({min(size, most or size) for size in _BATCH_SIZES})


def accepted_inputs(
    run: Run,
    specs: Sequence[TensorSpec],
    rows: int | None,
    *,
    words: Sequence[bytes] = (b"0", b"1"),
    limit: int = 2,
    span: tuple[float, float] | None = (0, 1),
) -> Tensors:
    """Seeded inputs that `run` takes without an error. If there are none, its error is raised.

    A model does not say what range of ids or size of image it needs, so several are tried.
    With no `rows`, the first axis is not a batch axis, and is sized as the others are. `words`,
    `limit` and `span` are as for `sample_tensor`.
    """
    failures = []
    for below, free_size in dict.fromkeys([(limit, 32), (2, 32), (2, 224), (2, 1)]):
        random, inputs = np.random.default_rng(rows or 0), {}
        for spec in specs:
            shape = sample_shape(spec, rows or free_size, free_size)
            inputs[spec.name] = sample_tensor(
                random, spec.datatype, shape, words=words, limit=below, span=span
            )
        try:
            run(inputs)
            return inputs
        except Exception as error:  # the model's own code runs here
            failures.append(error)
    raise failures[0]


def is_float(array: Array) -> bool:
    return "float" in array.dtype.name  # bfloat16 is not one of NumPy's floating types


def is_half(array: Array) -> bool:
    return is_float(array) and array.itemsize == 2


def only_nan(array: Array) -> bool:
    return is_float(array) and array.size > 0 and bool(np.isnan(array).all())


def largest_value(array: Array) -> float:
    """The largest magnitude among the finite floats."""
    return float(np.abs(array[np.isfinite(array)]).max(initial=0)) if is_float(array) else 0.0


def allowed_difference(expected: Array, tolerance: float = TOLERANCE) -> float:
    return tolerance * largest_value(expected) + _NOISE_FLOOR if is_float(expected) else 0.0


def difference_between(expected: Array, actual: Array) -> float:
    """The largest difference. It is infinite if the shapes, the texts or the NaNs differ."""
    if expected.shape != actual.shape:
        return np.inf
    if expected.dtype == object:
        return 0.0 if np.array_equal(expected, actual) else np.inf
    first, second = expected.astype(np.float64), actual.astype(np.float64)
    differs = (first != second) & ~(np.isnan(first) & np.isnan(second))
    gaps = np.abs(first[differs] - second[differs])
    return np.inf if np.isnan(gaps).any() else float(gaps.max(initial=0))
