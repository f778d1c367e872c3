"""Checks that two models give the same answers, up to rounding."""

import numpy as np

from workbench._triton.tensors import Array

# Fractions of the output's largest value. Each kernel rounds in its own way.
TOLERANCE = 1e-3
HALF_PRECISION_TOLERANCE = 5e-2
_NOISE_FLOOR = 1e-6


def is_float(array: Array) -> bool:
    return "float" in array.dtype.name  # bfloat16 is not one of NumPy's floating types


def only_nan(array: Array) -> bool:
    return is_float(array) and array.size > 0 and bool(np.isnan(array).all())


def largest_value(array: Array) -> float:
    """Of the finite floats, ignoring their sign."""
    return float(np.abs(array[np.isfinite(array)]).max(initial=0)) if is_float(array) else 0.0


def allowed_difference(expected: Array, tolerance: float = TOLERANCE) -> float:
    return tolerance * largest_value(expected) + _NOISE_FLOOR if is_float(expected) else 0.0


def difference_between(expected: Array, actual: Array) -> float:
    """The largest one. It is infinite if the shapes or texts differ, or only one has a NaN."""
    if expected.shape != actual.shape:
        return np.inf
    if expected.dtype == object:
        return 0.0 if np.array_equal(expected, actual) else np.inf
    first, second = expected.astype(np.float64), actual.astype(np.float64)
    differs = (first != second) & ~(np.isnan(first) & np.isnan(second))
    gaps = np.abs(first[differs] - second[differs])
    return np.inf if np.isnan(gaps).any() else float(gaps.max(initial=0))
