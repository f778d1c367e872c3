"""Sample inputs, for trying a model when the user has given no data."""

import math
from collections.abc import Sequence

import numpy as np

from workbench._triton.tensors import DTYPES, PIECE_ELEMENTS, Array, TensorSpec

WORDS = (b"one", b"two", b"red", b"green", b"hello", b"world")


def sample_shape(spec: TensorSpec, rows: int, free_size: int) -> list[int]:
    """The shape with `rows` for a variable first axis, and `free_size` for other variable axes."""
    sizes = enumerate((-1,) if spec.shape is None else spec.shape)
    return [size if size >= 0 else free_size if axis else rows for axis, size in sizes]


def zero_tensor(datatype: str, shape: Sequence[int]) -> Array:
    """Zeros, or empty strings."""
    return np.full(shape, b"" if datatype == "BYTES" else 0, DTYPES[datatype])


def sample_tensor(
    random: np.random.Generator,
    datatype: str,
    shape: Sequence[int],
    *,
    words: Sequence[bytes] = WORDS,
    limit: int = 2,
    span: tuple[float, float] | None = (0, 1),
) -> Array:
    """Random values: strings from `words`, integers below `limit`, or floats within `span`.

    Integers are often token ids or masks, for which 0 and 1 are always valid. With no `span`,
    floats are whole numbers below `limit` too.
    """
    flat = np.empty(math.prod(shape), DTYPES[datatype])
    # NumPy draws 64-bit values, so a large tensor is filled in pieces to save memory.
    for start in range(0, flat.size, PIECE_ELEMENTS):
        piece = flat[start : start + PIECE_ELEMENTS]
        if datatype == "BYTES":
            piece[:] = random.choice(np.array(words, dtype=object), piece.size)
        elif datatype == "BOOL":
            piece[:] = random.integers(2, size=piece.size)
        elif "INT" in datatype or span is None:
            piece[:] = random.integers(limit, size=piece.size)
        else:
            piece[:] = random.uniform(*span, piece.size)
    return flat.reshape(shape)
