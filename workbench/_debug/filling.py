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
from workbench._triton.client.arguments import cast, wire_array
from workbench._triton.config.contract import Port
from workbench._triton.tensors import DTYPES, Array, format_shape, shape_fits

MAX_VALUES = 16_000_000
_FREE_SIZE = 16
_WORDS = np.array([b"one", b"two", b"red", b"green", b"hello", b"world"], dtype=object)


def default_shape(port: Port, batched: bool) -> list[int]:
    """A batch of one, and a small size for each other variable axis."""
    layout = layout_of(port)
    leading = batched or bool(layout and len(port.shape) > len(layout.axes))
    return [
        size if size != -1 else 1 if leading and not axis else _FREE_SIZE
        for axis, size in enumerate(port.shape)
    ]


def layout_of(port: Port) -> Layout | None:
    return None if port.datatype in ("BYTES", "BOOL") else Layout.of(port.shape)


def default_pixels(port: Port) -> str:
    return "0..255" if "INT" in port.datatype else "0..1"


@dataclass
class Filler:
    """Fills one input. `notes` says what was done to the value that was given."""

    port: Port
    batched: bool
    shape: Sequence[int] | None
    pixels: str | None
    tabular: bool = False  # None among its values means missing
    notes: list[str] = field(default_factory=list)

    def fill(self, value: Any, random: np.random.Generator) -> Array:
        self._check_choices()
        if value is None:
            return self._random(random)
        if isinstance(value, os.PathLike | bytes):
            return self._from_file(read_file(value if isinstance(value, bytes) else Path(value)))
        if isinstance(value, Image.Image):
            check_size(*value.size)
            as_file = self.port.datatype == "BYTES" or self._takes_raw_bytes()
            return self._from_file(png(value)) if as_file else self._from_image(value)
        if hasattr(value, "dtype"):  # sent as it is, so that the server says what Triton would
            return wire_array(self.port.name, value)
        if isinstance(value, str) and self.port.datatype != "BYTES":
            value = self._typed(value)
        return self._arranged(value)

    def _check_choices(self) -> None:
        name, shape = self.port.name, self.shape
        if self.pixels not in (None, *PIXEL_RANGES):
            raise RequestError(f"pixels must be one of {list(PIXEL_RANGES)}, not {self.pixels!r}")
        if shape is None:
            return
        whole = isinstance(shape, list | tuple) and all(
            isinstance(size, int) and size > 0 for size in shape
        )
        if not (whole and shape_fits(shape, self.port.shape)):
            raise RequestError(
                f"the shape {shape} does not fit input '{name}', {format_shape(self.port.shape)}; "
                "put a whole number above 0 in the place of each -1"
            )
        self._check_size(shape)

    def _check_size(self, shape: Sequence[int]) -> None:
        if math.prod(shape) > MAX_VALUES:
            raise RequestError(
                f"input '{self.port.name}' of shape {format_shape(shape)} would pass the limit of "
                f"{MAX_VALUES:,} values; choose a smaller shape"
            )

    def _random(self, random: np.random.Generator) -> Array:
        datatype = self.port.datatype
        shape = self.shape or default_shape(self.port, self.batched)
        self._check_size(shape)
        if datatype == "BYTES":
            values, what = random.choice(_WORDS, shape), "words"
        elif datatype == "BOOL" or "INT" in datatype:
            # Integers are often indices, and small ones are the most likely to be valid.
            top = {"BOOL": 1, "UINT8": 255}.get(datatype, 9)
            values, what = random.integers(top + 1, size=shape), f"whole numbers from 0 to {top}"
        else:
            values, what = random.random(shape), "values from 0 to 1"
        self.notes.append(f"'{self.port.name}' holds random {what}.")
        return np.asarray(values, DTYPES[datatype])

    def _takes_raw_bytes(self) -> bool:
        return self.port.datatype == "UINT8" and layout_of(self.port) is None

    def _from_file(self, content: bytes) -> Array:
        name = self.port.name
        if content.startswith(np.lib.format.MAGIC_PREFIX):
            stored = _load_npy(content)
            array = self._arranged(stored)
            if array.dtype != object and stored.dtype != array.dtype:
                self.notes.append(f"'{name}' was converted from {stored.dtype} to {array.dtype}.")
            return array
        if self.port.datatype == "BYTES":
            return self._arranged(content)
        if self._takes_raw_bytes():
            return self._arranged(np.frombuffer(content, np.uint8))
        if layout_of(self.port) is None:
            raise RequestError(f"{self._declared()}, so its file must be a .npy array")
        return self._from_image(open_image(content))

    def _from_image(self, image: Image.Image) -> Array:
        if (layout := layout_of(self.port)) is None:
            raise RequestError(f"{self._declared()}, which is not the shape of an image")
        image, shape = decoded(image), self.shape or self.port.shape
        sizes = dict(zip(reversed(layout.axes), reversed(shape), strict=False))
        height = image.height if sizes["H"] == -1 else sizes["H"]
        width = image.width if sizes["W"] == -1 else sizes["W"]
        self._check_size((height, width, layout.channels))
        pixels = self.pixels or default_pixels(self.port)
        values = image_values(image, replace(layout, height=height, width=width), pixels)
        if len(shape) > values.ndim:
            values = np.broadcast_to(values, (abs(shape[0]), *values.shape))
        size = f"{image.width}x{image.height}"
        if image.size != (width, height):
            size += f" resized to {width}x{height}"
        self.notes.append(
            f"'{self.port.name}' is an image of {size}, laid out as "
            f"{'N' * (len(shape) > len(layout.axes))}{layout.axes} in the range {pixels}."
        )
        return cast(self.port.name, self.port.datatype, values)

    def _typed(self, text: str) -> object:
        """Nested lists, or numbers between commas or spaces, as Python and NumPy print them."""
        text = re.sub(r"[,;]\s*(?=[,;])", ", None", text)  # or the later values would move up
        words = re.findall(r"[\[\]]|[^\s,;\[\]]+", text.replace("\N{MINUS SIGN}", "-"))
        if not words:
            raise RequestError(f"type the values of input '{self.port.name}', such as 1, 2, 3")
        listed = ",".join(word if word in "[]" else self._number(word) for word in words)
        try:
            values = json.loads(f"[{listed}]".replace("[,", "[").replace(",]", "]"))
        except (ValueError, RecursionError):
            raise RequestError(f"the brackets of input '{self.port.name}' do not pair up") from None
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
        array = cast(self.port.name, self.port.datatype, value, tabular=self.tabular)
        wanted = list(self.shape or self.port.shape)
        if shape_fits(array.shape, wanted):
            return array
        if array.ndim > 1:
            return array[None] if shape_fits((1, *array.shape), wanted) else array
        if self.shape and array.size == 1:
            return np.broadcast_to(array.reshape(()), wanted)
        if self.batched and wanted.count(-1) > 1:
            wanted[0] = 1
        if wanted.count(-1) > 1:
            raise RequestError(f"{self._declared()}; choose a shape, or nest the values in [ ]")
        try:
            return array.reshape(wanted)
        except ValueError:
            raise RequestError(
                f"input '{self.port.name}' of shape {format_shape(wanted)} takes "
                f"{'a multiple of ' * (-1 in wanted)}{abs(math.prod(wanted)):,} values, "
                f"but got {array.size:,}"
            ) from None

    def _declared(self) -> str:
        port = self.port
        return f"input '{port.name}' is {port.datatype} {format_shape(port.shape)}"


def _load_npy(content: bytes) -> Array:
    try:
        return np.asarray(np.load(BytesIO(content), allow_pickle=False))
    except (ValueError, EOFError, MemoryError) as error:
        raise RequestError(
            f"cannot read this .npy file ({error}); save an array of numbers or text with np.save"
        ) from None
