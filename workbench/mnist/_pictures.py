"""Opens whatever holds a picture, as an upright 8-bit image of a workable size."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from workbench._base.errors import WorkbenchError
from workbench._base.images import check_size, decoded, eight_bit, open_image, read_file

Picture = str | os.PathLike[str] | bytes | bytearray | memoryview | Image.Image | NDArray[Any]
_WORKING_SIDE = 700


def open_picture(picture: Picture) -> Image.Image:
    """The picture in mode L, RGB or RGBA."""
    if isinstance(picture, Image.Image):
        check_size(*picture.size)
        return _prepared(picture)
    if isinstance(picture, str | os.PathLike):
        return _prepared(_from_file(Path(picture)))
    if isinstance(picture, bytes | bytearray | memoryview):
        return _prepared(_from_file(bytes(picture)))
    return _prepared(_from_array(picture))


def _from_file(source: Path | bytes) -> Image.Image:
    image = open_image(read_file(source))
    # A JPEG can be decoded at a fraction of its size, in a fraction of the time.
    shrink = max(1, 2 * max(image.size) // _WORKING_SIDE)
    image.draft(None, (max(1, image.width // shrink), max(1, image.height // shrink)))
    return image


def _prepared(image: Image.Image) -> Image.Image:
    image = decoded(image, trust_depth=False)  # only the contrast matters
    factor = -(-max(image.size) // _WORKING_SIDE)
    return image.reduce(factor) if factor > 1 else image


def _from_array(values: object) -> Image.Image:
    try:
        array = np.asarray(values)
    except ValueError:  # rows of unequal length
        array = np.asarray(None)
    if array.dtype.kind not in "buif" or array.ndim == 0:
        raise WorkbenchError(
            "Give the image as a path, the bytes of a file, a Pillow image or an array of "
            f"numbers, not as this {type(values).__name__}."
        )
    shape = list(array.shape)
    if array.ndim == 4 and len(array) == 1:
        array = array[0]
    if array.ndim == 3 and 1 in (array.shape[0], array.shape[2]):
        array = array[..., 0] if array.shape[2] == 1 else array[0]
    if not (array.ndim == 2 or (array.ndim == 3 and 2 <= array.shape[2] <= 4)):
        raise WorkbenchError(
            f"An array of shape {shape} is not one image. Give [height, width], "
            "[height, width, channels] with 1 to 4 channels, or [1, height, width, channels]."
        )
    check_size(*array.shape[:2])
    return Image.fromarray(eight_bit(array))
