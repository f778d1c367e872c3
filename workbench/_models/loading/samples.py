"""Seeded inputs for trying a model, and how far two answers to them may differ."""

from collections.abc import Sequence

import numpy as np

from workbench._triton.tensors import DTYPES, Array, TensorSpec

# Fractions of the output's largest value. Each kernel rounds in its own way.
TOLERANCE = 1e-3
HALF_PRECISION_TOLERANCE = 5e-2
_NOISE_FLOOR = 1e-6


def sample_shape(spec: TensorSpec, rows: int, free_size: int) -> list[int]:
    """`rows` is for a variable first axis, and `free_size` for the other variable ones."""
    sizes = enumerate((-1,) if spec.shape is None else spec.shape)
    return [size if size >= 0 else free_size if axis else rows for axis, size in sizes]


def sample_tensor(
    random: np.random.Generator,
    datatype: str,
    shape: Sequence[int],
    *,
    words: Sequence[bytes],
    limit: int,
    span: tuple[float, float] | None = (0, 1),
) -> Array:
    """Whole numbers lie below `limit`. Floats lie in `span`, or with none are whole numbers too."""
    if datatype == "BYTES":
        values = random.choice(np.array(words, dtype=object), shape)
    elif datatype == "BOOL":
        values = random.integers(2, size=shape)
    elif "INT" in datatype or span is None:
        values = random.integers(limit, size=shape)
    else:
        values = random.uniform(*span, shape)
    return np.asarray(values).astype(DTYPES[datatype])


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
