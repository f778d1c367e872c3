"""Turns a picture of a digit into an image like those in MNIST."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from workbench._base.errors import WorkbenchError
from workbench._base.images import check_size, decoded, eight_bit, open_image, read_file
from workbench.mnist._ink import Grey, digit_mask, dilate, erode, find_ink

_FRAME = 28
_BOX = 20
_CENTRE = 14
# Stroke widths as a share of the digit's size. Most of MNIST lies between these.
_THINNEST = 0.10
_THICKEST = 0.19
Picture = str | os.PathLike[str] | bytes | bytearray | memoryview | Image.Image | NDArray[Any]
_WORKING_SIDE = 700


def normalize(image: Picture) -> NDArray[np.float32]:
    """Return a picture of one digit as model input: float32 [1, 28, 28, 1], from 0 to 1.

    The digit comes out white on black, fitted into 20x20 and centred by mass. `image` is a path,
    the bytes of an image file, a Pillow image or an array. A blank one raises WorkbenchError.
    """
    digit = _digit(find_ink(open_picture(image)))
    small = _fitted(_with_usual_strokes(digit), _BOX).astype(np.float32)
    return _centred(small / small.max())[np.newaxis, :, :, np.newaxis]


def _digit(ink: NDArray[np.float32]) -> Grey:
    """The digit alone, cropped, at full contrast."""
    if not ink.any():
        raise WorkbenchError(
            "The image is blank. Draw a digit, or use a picture where one stands out clearly."
        )
    mask = digit_mask(ink > 0.2 * ink.max())
    if not mask.any():
        raise WorkbenchError(
            "The image is blank but for dots. Draw a whole digit, or crop the picture closer to it."
        )
    strength = ink * mask / np.percentile(ink[mask], 85)
    return _cropped((np.clip((strength - 0.25) / 0.55, 0, 1) * 255).astype(np.uint8))


def _cropped(digit: Grey) -> Grey:
    image = Image.fromarray(digit)
    return np.asarray(image.crop(image.getbbox()))


def _fitted(digit: Grey, side: int) -> Grey:
    height, width = (max(1, round(length * side / max(digit.shape))) for length in digit.shape)
    return np.asarray(Image.fromarray(digit).resize((width, height), Image.Resampling.HAMMING))


def _with_usual_strokes(digit: Grey) -> Grey:
    if max(digit.shape) < 3 * _BOX:  # too coarse to change a stroke by less than its width
        digit = _fitted(digit, 4 * _BOX)
    side, width = max(digit.shape), _stroke_width(digit)
    if width < _THINNEST * side:
        extra = round((_THINNEST * side - width) / (1 - _THINNEST))
        return dilate(np.pad(digit, extra), extra + 1)
    if width > _THICKEST * side:
        # By a third at most, so that the thinner parts of an uneven stroke survive.
        excess = round(min(width - _THICKEST * side, width / 3))
        thinner = erode(np.pad(digit, excess), excess + 1)
        if thinner.max() > 127:
            return _cropped(thinner)
    return digit


def _stroke_width(digit: Grey) -> float:
    """A long stroke's area is its width times half its outline."""
    levels = np.pad(digit, 1).astype(np.float32)
    down, across = np.diff(levels, axis=0)[:, 1:], np.diff(levels, axis=1)[1:]
    return float(2 * levels.sum() / np.sqrt(down * down + across * across).sum())


def _centred(digit: NDArray[np.float32]) -> NDArray[np.float32]:
    def start(profile: NDArray[np.float32]) -> int:
        centre = float(np.average(np.arange(len(profile)), weights=profile))
        return min(max(round(_CENTRE - centre), 0), _FRAME - len(profile))

    top, left = start(digit.sum(axis=1)), start(digit.sum(axis=0))
    frame = np.zeros((_FRAME, _FRAME), np.float32)
    frame[top : top + digit.shape[0], left : left + digit.shape[1]] = digit
    return frame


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
