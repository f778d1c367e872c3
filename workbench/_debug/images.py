"""Convert images to input tensors, and tensors to images for display."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass
from io import BytesIO

import numpy as np
from PIL import Image

from workbench._base.errors import RequestError
from workbench._base.images import MODES, decoded, open_image, pixels, upright
from workbench._triton.tensors import Array

# What is subtracted from a pixel of 0 to 255, and what the rest is divided by.
PIXEL_RANGES: dict[str, tuple[Array, Array]] = {
    "0..1": (np.array(0), np.array(255)),
    "0..255": (np.array(0), np.array(1)),
    "-1..1": (np.array(127.5), np.array(127.5)),
    "imagenet": (255 * np.array([0.485, 0.456, 0.406]), 255 * np.array([0.229, 0.224, 0.225])),
}
_SHORTEST_SIDE = 8
_SHOWN_SIDE = 192
_PNG_MODES = ("1", "L", "LA", "P", "I;16", "I;16B", "RGB", "RGBA")


@dataclass(frozen=True)
class Layout:
    """Where a picture lies in a tensor: in its last axes, after at most one batch axis."""

    axes: str  # "HWC", "CHW" or "HW"
    height: int
    width: int
    channels: int

    @classmethod
    def of(cls, shape: Sequence[int]) -> "Layout | None":
        for axes in ("HWC", "CHW", "HW"):
            if len(shape) - len(axes) in (0, 1):
                sizes = {"C": 1, **dict(zip(axes, shape[-len(axes) :], strict=True))}
                sides = sizes["H"], sizes["W"]
                if sizes["C"] in MODES and all(n == -1 or n >= _SHORTEST_SIDE for n in sides):
                    # A batch of vectors is no picture, and neither is most any other matrix.
                    if axes == "HW" and (sides[0] != sides[1] or tuple(shape) == (-1, -1)):
                        return None
                    return cls(axes, *sides, sizes["C"])
        return None

    def channels_last(self, array: Array) -> Array:
        """The tensor's pictures as [count, height, width, channels]."""
        rows = array.reshape(-1, *array.shape[-len(self.axes) :])
        if self.axes == "HW":
            return rows[..., None]
        return np.moveaxis(rows, 1, -1) if self.axes == "CHW" else rows


def image_values(image: Image.Image, layout: Layout, pixel_range: str) -> Array:
    """A decoded picture stretched to the layout's size, with no batch axis."""
    if pixel_range == "imagenet" and layout.channels != 3:
        raise RequestError("the 'imagenet' range is for three channels; choose another")
    offset, scale = PIXEL_RANGES[pixel_range]
    levels = pixels(image, layout.height, layout.width, layout.channels)
    values: Array = (levels.astype(np.float32) - offset) / scale
    if layout.axes == "HW":
        return values[..., 0]
    return np.moveaxis(values, -1, 0) if layout.axes == "CHW" else values


def tensor_picture(array: Array) -> str | None:
    """The first picture in a tensor as a data URL. NaN and infinity are magenta."""
    if array.size and array.dtype == object:
        try:
            return _data_url(decoded(open_image(array.flat[0])))
        except RequestError:
            return None
    if (layout := Layout.of(array.shape)) is None or not array.size:
        return None
    values = layout.channels_last(array)[0, ..., :3].astype(np.float64)
    finite = np.isfinite(values)
    low, high = values.min(initial=0, where=finite), values.max(initial=0, where=finite)
    shades = 255 * (np.where(finite, values, low) - low) / (high - low or 1)
    colours = np.broadcast_to(shades, (*values.shape[:2], 3)).astype(np.uint8)
    colours[~finite.all(axis=-1)] = (255, 0, 255)
    return _data_url(Image.fromarray(colours))


def png(image: Image.Image) -> bytes:
    file = BytesIO()
    (upright if image.mode in _PNG_MODES else decoded)(image).save(file, "PNG")
    return file.getvalue()


def _data_url(image: Image.Image) -> str:
    image.thumbnail((_SHOWN_SIDE, _SHOWN_SIDE))
    return f"data:image/png;base64,{base64.b64encode(png(image)).decode()}"
