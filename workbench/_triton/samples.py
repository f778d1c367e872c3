"""Sample inputs, for trying a model when the user has given no data."""

import base64
import math
import re
from collections.abc import Iterable, Sequence
from functools import cache
from io import BytesIO

import numpy as np

from workbench._triton.tensors import DTYPES, PIECE_ELEMENTS, Array, Tensors, TensorSpec

WORDS = (b"one", b"two", b"red", b"green", b"hello", b"world")
_TOKENS, _SIDE, _COUNT = 16, 224, 8
# A model declares no ranges, so an input's name is the best sign of what it holds.
_TEXT = r"text|prompt|sentence|query|question|word|caption|label|description"
_ROLES = {
    "mask": r"mask",
    "types": r"token_?type|type_?ids|segment_?ids",
    "positions": r"position_?ids",
    "count": r"(max|num|^n)_?(new_?|output_?)?(tokens|steps)|output_?len|(^|_)(count|steps|n)$",
    "address": r"url|path|name",
    "picture": rf"(image|img|picture|photo|jpe?g|png)(?!.*({_TEXT})s?$)",  # not image_caption
    "tokens": r"token|(^|_)ids$",
}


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


def usual_dims(spec: TensorSpec, dims: Sequence[int], streams: bool = False) -> tuple[int, ...]:
    """`dims` with a usual size for each variable axis of a text or a picture. Others stay -1."""
    role, size = role_of(spec, streams), -1
    if _is_file(spec, dims):
        size = len(sample_picture(spec.name))
    elif len(dims) == 3 and (3 in (dims[0], dims[2]) or role == "picture"):
        size = _SIDE
    elif role in ("mask", "types", "positions", "tokens"):
        size = _TOKENS
    return tuple(size if each == -1 else each for each in dims)


def sample_input(
    random: np.random.Generator,
    spec: TensorSpec,
    shape: Sequence[int],
    *,
    words: Sequence[bytes] = WORDS,
    streams: bool = False,
) -> tuple[Array, str]:
    """Values that suit what the input seems to be, and a few words that say what they are."""
    role, datatype = role_of(spec, streams), spec.datatype

    def filled(values: object, what: str) -> tuple[Array, str]:
        return np.broadcast_to(np.array(values, DTYPES[datatype]), shape).copy(), what

    if datatype == "BYTES":
        if role == "picture":
            return filled(sample_picture(spec.name), "a sample picture")
        return sample_tensor(random, datatype, shape, words=words), "random words"
    if _is_file(spec, [-1]) and shape and shape[-1] == len(sample_picture(spec.name)):
        return filled(list(sample_picture(spec.name)), "a sample picture")
    if role == "mask":
        return filled(1, "ones, so that nothing is masked")
    if role == "types":
        return filled(0, "zeros, the first token type")
    if role == "positions" and shape:
        return filled(np.arange(shape[-1]), "the positions from 0 up")
    if role == "count" and "INT" in datatype:
        return filled(_COUNT, f"the number {_COUNT}")
    if datatype in ("INT32", "INT64") and math.prod(shape) == 1:  # it may count something
        return filled(1, "the number 1")
    if datatype != "BOOL" and "INT" not in datatype and role != "tokens":
        return sample_tensor(random, datatype, shape), "random values from 0 to 1"
    top = 255 if datatype == "UINT8" and role != "tokens" else 1
    values = sample_tensor(random, datatype, shape, limit=top + 1, span=None)
    return values, f"random whole numbers from 0 to {top}"


def role_of(spec: TensorSpec, streams: bool = False) -> str:
    """What an input seems to hold. If the model `streams`, integers are a count or a prompt."""
    role = next((role for role, sign in _ROLES.items() if re.search(sign, spec.name, re.I)), "")
    if streams and not role and spec.datatype in ("INT32", "INT64") and spec.shape:
        is_lone = spec.shape[0] in (-1, 1) and set(spec.shape[1:]) <= {1}
        return "count" if is_lone else "tokens"
    return role


def with_pictures(specs: Iterable[TensorSpec], request: Tensors) -> Tensors | None:
    """The request to try if a model fails on words, or None if no input may be a picture.

    Only a try shows whether bytes with a name such as INPUT are text or a picture.
    """
    pictures = {
        spec.name: np.full(request[spec.name].shape, np.array(sample_picture(spec.name), object))
        for spec in specs
        if spec.name in request and may_be_picture(spec)
    }
    return request | pictures if pictures else None


def may_be_picture(spec: TensorSpec) -> bool:
    return spec.datatype == "BYTES" and not (role_of(spec) or re.search(_TEXT, spec.name, re.I))


def _is_file(spec: TensorSpec, dims: Sequence[int]) -> bool:
    """Whether it takes a picture's file as a row of bytes, as a DALI pipeline does."""
    return spec.datatype == "UINT8" and tuple(dims) == (-1,) and role_of(spec) == "picture"


@cache
def sample_picture(name: str) -> bytes:
    """The file of a dark 7 on white, in the format that the input's name asks for."""
    from PIL import Image, ImageDraw  # a Python model's own environment may lack Pillow

    image, file = Image.new("RGB", (_SIDE, _SIDE), "white"), BytesIO()
    ImageDraw.Draw(image).line([(64, 56), (160, 56), (100, 180)], "navy", 18, "curve")
    image.save(file, "PNG" if "png" in name.lower() else "JPEG")
    is_text = re.search("b64|base64", name, re.I)
    return base64.b64encode(file.getvalue()) if is_text else file.getvalue()
