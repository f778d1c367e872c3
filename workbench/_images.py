"""Opens the image files that people bring. Its messages are sentences, which panels show."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from workbench._errors import RequestError
from workbench._paths import as_path

MAX_FILE_BYTES = 50_000_000
MAX_PIXELS = 64_000_000
MODES = {1: "L", 3: "RGB", 4: "RGBA"}  # by the number of channels
# Not every format that Pillow knows: it opens some by running another program.
_FORMATS = ("PNG", "JPEG", "GIF", "BMP", "WEBP", "TIFF", "PPM")
_SHRINK = "Crop it or scale it down."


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
    """Reads only the header, and refuses more than `limit` pixels. `upright` decodes the rest."""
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


def eight_bit(image: Image.Image) -> Image.Image:
    """Scales 16-bit grey down, which Pillow's `convert` would clip at 255."""
    if not image.mode.startswith("I"):
        return image
    levels = np.asarray(image)
    # Mode I has 32 bits, and holds the levels of a 16-bit PGM as well as those of 0 to 255.
    if image.mode != "I" or levels.max() > 255:
        levels = levels >> 8
    return Image.fromarray(levels.clip(0, 255).astype(np.uint8))


def converted(image: Image.Image, channels: int) -> Image.Image:
    with _explained():  # Pillow has modes that it cannot convert
        return image.convert(MODES[channels])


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
