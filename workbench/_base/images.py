"""Open and decode users' image files. The errors are whole sentences, because panels show them."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from workbench._base.errors import RequestError
from workbench._base.files import as_path

MAX_FILE_BYTES = 50_000_000
MAX_PIXELS = 64_000_000
MODES = {1: "L", 3: "RGB", 4: "RGBA"}  # by the number of channels
# Not every format that Pillow knows: it opens some by running another program.
_FORMATS = ("PNG", "JPEG", "GIF", "BMP", "WEBP", "TIFF", "PPM")
_SHRINK = "Crop it or scale it down."
_LIGHT = 192  # the grey level from which ink hardly shows on white


def read_file(source: Path | bytes) -> bytes:
    """The content, if it is within the limit."""
    if isinstance(source, Path):
        try:
            with as_path(source).open("rb") as file:
                source = file.read(MAX_FILE_BYTES + 1)
        except (OSError, ValueError) as error:  # the second is for a zero byte in the path
            reason = getattr(error, "strerror", error)
            raise RequestError(f"Cannot read {source!s:.200}: {reason}.") from None
    if len(source) > MAX_FILE_BYTES:
        raise RequestError(
            f"The file is over the limit of {MAX_FILE_BYTES // 10**6} MB. Give a smaller one."
        )
    return source


def open_image(content: bytes, limit: int = MAX_PIXELS, advice: str = _SHRINK) -> Image.Image:
    """Reads only the header, and refuses more than `limit` pixels. `decoded` reads the rest."""
    with _explained(), warnings.catch_warnings():
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)
        try:
            image = Image.open(BytesIO(content), formats=_FORMATS)
        except Image.DecompressionBombError:  # Pillow's own limit, which ours may pass
            raise _too_large(min(limit, 2 * (Image.MAX_IMAGE_PIXELS or limit)), _SHRINK) from None
    check_size(*image.size, limit, advice)
    return image


def check_size(width: int, height: int, limit: int = MAX_PIXELS, advice: str = _SHRINK) -> None:
    if width * height > limit:
        raise _too_large(limit, advice)
    if not width * height:
        raise RequestError("The image has no pixels. Give another.")


def upright(image: Image.Image) -> Image.Image:
    """A decoded copy, turned as its EXIF data says."""
    with _explained():
        return ImageOps.exif_transpose(image)


def decoded(image: Image.Image, trust_depth: bool = True) -> Image.Image:
    """The current frame, upright, in mode L, RGB or, if any of it can be transparent, RGBA.

    Without `trust_depth`, 16-bit grey is scaled by the range that its values seem to have.
    """
    image = upright(image)
    if image.mode == "F" or image.mode.startswith("I"):  # `convert` would clip these at 255
        return _from_deep_grey(image, trust_depth)
    if image.has_transparency_data:
        return _converted(image, "RGBA")
    return _converted(image, "L" if image.mode in ("1", "L") else "RGB")


def _from_deep_grey(image: Image.Image, trust_depth: bool) -> Image.Image:
    levels = np.asarray(image)
    if image.mode == "F" or not trust_depth or levels.min() < 0 or levels.max() > 65535:
        grey = eight_bit(levels)
    else:
        # 8-bit and 12-bit values are often stored in 16 bits, and would come out black.
        shift = 0 if levels.max() < 1 << 8 else 4 if levels.max() < 1 << 12 else 8
        grey = (levels >> shift).astype(np.uint8)
    if (clear := image.info.get("transparency")) is None:
        return Image.fromarray(grey)
    opacity = (levels != clear) * np.uint8(255)
    return Image.fromarray(np.dstack([grey, grey, grey, opacity]))


def eight_bit(levels: NDArray[Any]) -> NDArray[Any]:
    """Numbers of any range as 0 to 255."""
    if levels.dtype == np.uint8:
        return levels
    low, high = min(float(levels.min()), 0.0), float(levels.max())
    if not np.isfinite(high - low):
        raise RequestError("The image holds NaN or infinite values. Replace them with numbers.")
    # The usual range that holds the values: stretching to fit would make ink of a blank's noise.
    # Standardised values and those of a resampled image overshoot their range, hence the slack.
    spread = high - low
    usual = 1 if spread <= 16 else 255 if spread <= 400 else 4095 if spread <= 4095 else 65535
    scaled = (levels.astype(np.float32) - low) * (255 / max(usual, spread))
    return np.asarray(scaled.round(), dtype=np.uint8)


def pixels(image: Image.Image, height: int, width: int, channels: int) -> NDArray[Any]:
    """A `decoded` image stretched to [height, width, channels], from 0 to 255."""
    if image.mode == "RGBA" and channels != 4:
        ground = Image.new("RGB", image.size, "black" if _is_light_ink(image) else "white")
        ground.paste(image, mask=image)
        image = ground
    image = _converted(image, MODES[channels]).resize((width, height), Image.Resampling.BILINEAR)
    return np.asarray(image).reshape(height, width, channels)


def _is_light_ink(image: Image.Image) -> bool:
    """Whether it would all but vanish on white, unlike dark ink or a light sheet that has some.

    Soft edges have no say, as they are often darkened.
    """
    opacity = np.asarray(image.getchannel("A"))
    if not (most := int(opacity.max())):
        return False
    solid = opacity >= most - most // 8
    light = np.count_nonzero(solid & (np.asarray(image.convert("L")) >= _LIGHT))
    dark, clear = np.count_nonzero(solid) - light, np.count_nonzero(~solid)
    return bool(light > dark and clear >= dark)


def _converted(image: Image.Image, mode: str) -> Image.Image:
    with _explained():  # Pillow has modes that it cannot convert
        return image if image.mode == mode else image.convert(mode)


def _too_large(limit: int, advice: str) -> RequestError:
    return RequestError(f"The image has more than {limit:,} pixels. {advice}")


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except RequestError:
        raise
    except UnidentifiedImageError:
        raise RequestError(
            "This file is not an image that can be read. Use PNG, JPEG, GIF, BMP, WebP, TIFF or "
            "PPM; save a HEIC photo, an SVG or a PDF as one of those first."
        ) from None
    except Exception as error:  # Pillow's decoders raise anything from OSError to TypeError
        raise RequestError(
            f"The image is cut short or damaged ({error}). Save or copy it again."
        ) from None
