"""Seeded inputs for trying a model."""

from collections.abc import Sequence

import numpy as np

from workbench._triton.tensors import DTYPES, Array, TensorSpec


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
