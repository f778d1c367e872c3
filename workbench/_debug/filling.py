"""Makes a model's input from an image, a file, text, typed values or random ones."""

import json
import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from workbench._base.errors import RequestError
from workbench._base.images import check_size, decoded, open_image, read_file
from workbench._debug.images import PIXEL_RANGES, Layout, image_values, png
from workbench._triton.casting import arranged, cast, wire_array
from workbench._triton.config.contract import TensorConfig
from workbench._triton.samples import sample_input, sample_shape, usual_dims
from workbench._triton.tensors import Array, dtype_of, format_shape, shape_fits

MAX_VALUES = 16_000_000
_FREE_SIZE = 16


def default_shape(tensor: TensorConfig) -> list[int]:
    """A batch of one, and a small size for each other variable axis."""
    layout = layout_of(tensor)
    if not layout and tensor.datatype == "UINT8":  # perhaps a picture's file
        tensor = replace(
            tensor, shape=(*tensor.shape[: tensor.batched], *usual_dims(tensor, tensor.dims))
        )
    leading = tensor.batched or bool(layout and len(tensor.shape) > len(layout.axes))
    return sample_shape(tensor, 1 if leading else _FREE_SIZE, _FREE_SIZE)


def layout_of(tensor: TensorConfig) -> Layout | None:
    return None if tensor.datatype in ("BYTES", "BOOL") else Layout.of(tensor.shape)


def default_pixels(tensor: TensorConfig) -> str:
    return "0..255" if "INT" in tensor.datatype else "0..1"


@dataclass
class Filler:
    """Makes one input's tensor from a user's value. `notes` says what was done to the value."""

    tensor: TensorConfig
    shape: Sequence[int] | None
    pixels: str | None
    tabular: bool = False  # None among its values means missing
    streams: bool = False  # the model is decoupled
    notes: list[str] = field(default_factory=list)

    def fill(self, value: Any, random: np.random.Generator) -> Array:
        self._check_choices()
        if value is None:
            return self._random(random)
        if isinstance(value, os.PathLike | bytes):
            return self._from_file(read_file(value if isinstance(value, bytes) else Path(value)))
        if isinstance(value, Image.Image):
            check_size(*value.size)
            as_file = self.tensor.datatype == "BYTES" or self._takes_raw_bytes()
            return self._from_file(png(value)) if as_file else self._from_image(value)
        if hasattr(value, "dtype"):  # sent as it is, so that the server says what Triton would
            return wire_array(self.tensor.name, value)
        if isinstance(value, str) and self.tensor.datatype != "BYTES":
            value = self._typed(value)
        return self._arranged(value)

    def _check_choices(self) -> None:
        name, shape = self.tensor.name, self.shape
        if self.pixels not in (None, *PIXEL_RANGES):
            raise RequestError(f"pixels must be one of {list(PIXEL_RANGES)}, not {self.pixels!r}")
        if shape is None:
            return
        whole = isinstance(shape, list | tuple) and all(
            isinstance(size, int) and size > 0 for size in shape
        )
        if not (whole and shape_fits(shape, self.tensor.shape)):
            raise RequestError(
                f"the shape {shape} does not fit input '{name}', "
                f"{format_shape(self.tensor.shape)}; "
                "put a whole number above 0 in the place of each -1"
            )
        self._check_size(shape)

    def _check_size(self, shape: Sequence[int]) -> None:
        if math.prod(shape) > MAX_VALUES:
            raise RequestError(
                f"input '{self.tensor.name}' of shape {format_shape(shape)} would pass the "
                f"limit of {MAX_VALUES:,} values; choose a smaller shape"
            )

    def _random(self, random: np.random.Generator) -> Array:
        datatype = self.tensor.datatype
        dtype_of(datatype, self.tensor.name)  # another server may name a type that we do not know
        shape = self.shape or default_shape(self.tensor)
        self._check_size(shape)
        values, what = sample_input(random, self.tensor, shape, streams=self.streams)
        self.notes.append(f"'{self.tensor.name}' holds {what}.")
        return values

    def _takes_raw_bytes(self) -> bool:
        return self.tensor.datatype == "UINT8" and layout_of(self.tensor) is None

    def _from_file(self, content: bytes) -> Array:
        name = self.tensor.name
        if content.startswith(np.lib.format.MAGIC_PREFIX):
            stored = _load_npy(content)
            array = self._arranged(stored)
            if array.dtype != object and stored.dtype != array.dtype:
                self.notes.append(f"'{name}' was converted from {stored.dtype} to {array.dtype}.")
            return array
        if self.tensor.datatype == "BYTES":
            return self._arranged(content)
        if self._takes_raw_bytes():
            return self._arranged(np.frombuffer(content, np.uint8))
        if layout_of(self.tensor) is None:
            raise RequestError(f"{self._declared()}, so its file must be a .npy array")
        return self._from_image(open_image(content))

    def _from_image(self, image: Image.Image) -> Array:
        if (layout := layout_of(self.tensor)) is None:
            raise RequestError(f"{self._declared()}, which is not the shape of an image")
        image, shape = decoded(image), self.shape or self.tensor.shape
        sizes = dict(zip(reversed(layout.axes), reversed(shape), strict=False))
        height = image.height if sizes["H"] == -1 else sizes["H"]
        width = image.width if sizes["W"] == -1 else sizes["W"]
        self._check_size((height, width, layout.channels))
        pixels = self.pixels or default_pixels(self.tensor)
        values = image_values(image, replace(layout, height=height, width=width), pixels)
        if len(shape) > values.ndim:
            values = np.broadcast_to(values, (abs(shape[0]), *values.shape))
        size = f"{image.width}x{image.height}"
        if image.size != (width, height):
            size += f" resized to {width}x{height}"
        self.notes.append(
            f"'{self.tensor.name}' is an image of {size}, laid out as "
            f"{'N' * (len(shape) > len(layout.axes))}{layout.axes} in the range {pixels}."
        )
        return cast(self.tensor.name, self.tensor.datatype, values)

    def _typed(self, text: str) -> object:
        """Nested lists, or numbers between commas or spaces, as Python and NumPy print them."""
        text = re.sub(r"[,;]\s*(?=[,;])", ", None", text)  # or the later values would move up
        words = re.findall(r"[\[\]]|[^\s,;\[\]]+", text.replace("\N{MINUS SIGN}", "-"))
        if not words:
            raise RequestError(f"type the values of input '{self.tensor.name}', such as 1, 2, 3")
        listed = ",".join(word if word in "[]" else self._number(word) for word in words)
        try:
            values = json.loads(f"[{listed}]".replace("[,", "[").replace(",]", "]"))
        except (ValueError, RecursionError):
            raise RequestError(
                f"the brackets of input '{self.tensor.name}' do not pair up"
            ) from None
        return values[0] if len(values) == 1 else values

    def _number(self, word: str) -> str:
        if word.lower() in ("true", "false"):
            return word.lower()
        if word.lower() in ("none", "null"):
            return "null"
        try:
            return json.dumps(int(word) if re.fullmatch(r"[-+]?\d+", word) else float(word))
        except ValueError:
            raise RequestError(
                f"{self._declared()}, and {word[:40]!r} is not a number"
                + "; give a file as pathlib.Path(...)" * bool(re.search(r"\.[a-zA-Z]+$", word))
            ) from None

    def _arranged(self, value: object) -> Array:
        """A flat list takes the input's shape, and a nested one only gains the batch axis."""
        array = cast(self.tensor.name, self.tensor.datatype, value, tabular=self.tabular)
        wanted = list(self.shape or self.tensor.shape)
        if shape_fits(array.shape, wanted):
            return array
        if array.ndim > 1:
            return array[None] if shape_fits((1, *array.shape), wanted) else array
        if self.shape and array.size == 1:
            return np.broadcast_to(array.reshape(()), wanted)
        if self.tensor.batched and wanted.count(-1) > 1:
            wanted[0] = 1
        if wanted.count(-1) > 1:
            raise RequestError(f"{self._declared()}; choose a shape, or nest the values in [ ]")
        return arranged(self.tensor.name, array, wanted)

    def _declared(self) -> str:
        tensor = self.tensor
        return f"input '{tensor.name}' is {tensor.datatype} {format_shape(tensor.shape)}"


def _load_npy(content: bytes) -> Array:
    try:
        return np.asarray(np.load(BytesIO(content), allow_pickle=False))
    except (ValueError, EOFError, MemoryError) as error:
        raise RequestError(
            f"cannot read this .npy file ({error}); save an array of numbers or text with np.save"
        ) from None
