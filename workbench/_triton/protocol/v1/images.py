"""Image files sent as a form, as simple_tensorflow_serving takes them."""

import base64
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from workbench._base.errors import RequestError
from workbench._base.images import MODES, decoded, open_image, pixels
from workbench._triton.config.findings import quoted
from workbench._triton.protocol.limits import Limits
from workbench._triton.protocol.v1 import values
from workbench._triton.tensors import DTYPES, Array, Tensors, TensorSpec, format_shape, with_shape

Files = dict[str, list[bytes]]
_CHANNELS = {mode: count for count, mode in MODES.items()}


def read_form(content_type: bytes, body: bytes) -> tuple[dict[str, Any], Files]:
    """The text fields, and the files of each other field."""
    from tornado import httputil

    texts: dict[str, list[bytes]] = {}
    files: dict[str, list[httputil.HTTPFile]] = {}
    try:
        httputil.parse_body_arguments(content_type.decode("latin-1"), body, texts, files)
    except httputil.HTTPInputError as error:
        raise RequestError(f"cannot read the form: {error!s:.200}") from None
    if not files:
        raise RequestError("the form holds no file; send one as with curl -F image=@photo.jpg")
    fields = {name: given[-1].decode(errors="replace") for name, given in texts.items()}
    return fields, {name: [file.body for file in given] for name, given in files.items()}


def decode(
    specs: Sequence[TensorSpec], files: Files, shape: str, limits: Limits, mode: str = "RGB"
) -> Tensors:
    """Each file is one row of the input that its field names, or of the model's only input.

    `mode` gives the channels where the input's shape leaves them open.
    """
    if mode not in _CHANNELS:
        raise RequestError(f"'channel_layout' must be one of {quoted(_CHANNELS)}, not {mode!r:.60}")
    if len(files) == 1 and files.keys() <= {"image", "images"} - {spec.name for spec in specs}:
        if len(specs) != 1:
            names = quoted(spec.name for spec in specs)
            raise RequestError(f"the model's inputs are {names}; name a file's field after each")
        files = {specs[0].name: next(iter(files.values()))}
    values.check_names(specs, files)
    return {
        spec.name: _tensor(spec, files[spec.name], shape, _CHANNELS[mode], limits)
        for spec in specs
        if spec.name in files
    }


def _tensor(
    spec: TensorSpec, files: list[bytes], shape: str, channels: int, limits: Limits
) -> Array:
    if spec.datatype == "BYTES":
        if spec.name == "images":  # models written for simple_tensorflow_serving decode this
            files = [base64.urlsafe_b64encode(file) for file in files]
        array = np.array(files, object)
        if spec.shape == () and len(files) == 1:
            return array.reshape(())
        return array.reshape(len(files), *[1] * len((spec.shape or ())[1:]))
    if spec.datatype in ("BOOL", "INT8"):
        raise RequestError(f"input '{spec.name}' is {spec.datatype}, too small for a pixel's value")
    sizes = _read_sizes(shape) if shape else spec.shape or (-1, -1, -1, -1)
    if len(sizes) == 4 and sizes[3] == -1 and not _is_planar(sizes):
        sizes = (*sizes[:3], channels)
    pictures = [_pixels(spec, file, len(files), sizes, bool(shape), limits) for file in files]
    if len({picture.shape for picture in pictures}) > 1:
        raise RequestError("the images differ in size; send them one at a time")
    array = np.stack(pictures).astype(DTYPES[spec.datatype])
    if shape:
        return with_shape(spec.name, array.ravel(), sizes)
    if len(sizes) == 4:
        return np.ascontiguousarray(array.transpose(0, 3, 1, 2) if _is_planar(sizes) else array)
    if _has_no_batch_axis(sizes) and len(files) == 1:
        return np.asarray(array[0])
    return array.reshape(len(files), -1) if len(sizes) == 2 else array[..., 0]


def _read_sizes(text: str) -> tuple[int, ...]:
    parts = [part.strip() for part in text.split(",", 8)]
    if not all(part.isdecimal() and len(part) < 10 for part in parts):
        raise RequestError(f"'shape' must be sizes such as 1,28,28,1, not {text!r:.60}")
    return tuple(map(int, parts))


def _is_planar(sizes: Sequence[int]) -> bool:
    return sizes[3] not in MODES and sizes[1] in MODES


def _has_no_batch_axis(sizes: Sequence[int]) -> bool:
    return len(sizes) == 3 and sizes[2] in MODES


def _layout(name: str, sizes: Sequence[int], width: int, height: int) -> tuple[int, int, int]:
    """The height, width and channels to give an image. -1 leaves a size as it is."""
    if len(sizes) == 4:
        if _is_planar(sizes):
            return sizes[2], sizes[3], sizes[1]
        if sizes[3] in MODES:
            return sizes[1], sizes[2], sizes[3]
    elif len(sizes) == 3:
        if _has_no_batch_axis(sizes):
            return sizes[0], sizes[1], sizes[2]
        return sizes[1], sizes[2], 1
    elif len(sizes) == 2:
        return _flat_layout(name, sizes[1:], width, height)
    raise RequestError(
        f"input '{name}' has the shape {format_shape(sizes)}, which is not an image's; send JSON, "
        "or a 'shape' field"
    )


def _flat_layout(name: str, sizes: Sequence[int], width: int, height: int) -> tuple[int, int, int]:
    channels, rest = divmod(math.prod(sizes), width * height)
    if rest or channels not in MODES:
        raise RequestError(
            f"an image of {width} x {height} does not fill {format_shape(sizes)} for input "
            f"'{name}'; scale it first"
        )
    return height, width, channels


def _pixels(
    spec: TensorSpec, file: bytes, count: int, sizes: Sequence[int], flat: bool, limits: Limits
) -> Array:
    """One of `count` images as [height, width, channels], from 0 to 255."""
    shared = f", which these {count} images share" * (count > 1)
    advice = f"Scale it down, or raise --max-image-pixels{shared}."
    image = decoded(open_image(file, limits.max_image_pixels // count, advice))
    if flat:
        height, width, channels = _flat_layout(spec.name, sizes, image.width, image.height * count)
        height //= count
    else:
        height, width, channels = _layout(spec.name, sizes, *image.size)
    height, width = image.height if height < 0 else height, image.width if width < 0 else width
    limits.check_tensor(spec.name, spec.datatype, [count, height, width, channels])
    return pixels(image, height, width, channels)
