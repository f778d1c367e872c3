"""Makes a picture of a digit into what MNIST's makers would have made of it."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from workbench._base.errors import WorkbenchError
from workbench.mnist._filters import Grey, dilate, erode
from workbench.mnist._ink import find_ink
from workbench.mnist._pictures import Picture, open_picture
from workbench.mnist._strokes import digit_mask

_FRAME = 28
_BOX = 20
_CENTRE = 14
# Stroke widths as a share of the digit's size. Most of MNIST lies between these.
_THINNEST = 0.10
_THICKEST = 0.19


def normalize(image: Picture) -> NDArray[np.float32]:
    """A picture of one digit as model input: float32 [1, 28, 28, 1], from 0 to 1.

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
