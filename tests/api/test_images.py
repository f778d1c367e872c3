"""A picture opens the same way for `normalize`, a probe and a form sent to `POST /`."""

from io import BytesIO
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

import workbench as wb
from workbench._config.contract import Port
from workbench._debug.filling import Filler
from workbench._protocol.limits import Limits
from workbench._protocol.v1 import images
from workbench._tensors import TensorSpec

SHAPE = (-1, -1, -1, 1)
LEVELS = np.arange(0, 240, 2, dtype=np.uint8).reshape(10, 12)


def probed(picture):
    port = Port("x", "UINT8", SHAPE, SHAPE, optional=False, ragged=False)
    return Filler(port, True, None, None).fill(picture, None)[0, ..., 0]


def posted(file):
    spec = TensorSpec("x", "UINT8", SHAPE)
    return images.decode([spec], {"x": [file]}, "", Limits())["x"][0, ..., 0]


def saved(pixels, kind, **options):
    file = BytesIO()
    Image.fromarray(pixels).save(file, kind, **options)
    return file.getvalue()


def turned():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return saved(np.rot90(LEVELS), "PNG", exif=exif)


FILES = {
    "turned": turned(),
    "16-bit PNG": saved(LEVELS.astype(np.uint16) * 257, "PNG"),
    "16-bit PGM": saved(LEVELS.astype(np.uint16) * 257, "PPM"),
    "bytes in 32 bits": saved(LEVELS.astype(np.int32), "TIFF"),
}


@pytest.mark.parametrize("form", FILES)
@pytest.mark.parametrize("read", [probed, posted, lambda file: probed(Image.open(BytesIO(file)))])
def test_the_pixels_come_upright_and_in_eight_bits(read, form):
    np.testing.assert_array_equal(read(FILES[form]), LEVELS)


@pytest.mark.parametrize("read", [wb.mnist.normalize, probed, posted])
@pytest.mark.parametrize(
    ("file", "cause"),
    [
        (b"words", "not an image"),
        (saved(LEVELS, "BMP")[:-40], "cut short"),
        # The place of the pixels is given as text, for which Pillow raises a TypeError.
        (saved(LEVELS, "TIFF").replace(b"\x11\x01\x04\x00", b"\x11\x01\x02\x00"), "damaged"),
        (b"P5 10000 10000 255\n", "more than 64,000,000 pixels"),
        (b"P5 90000 90000 255\n", "more than 64,000,000 pixels"),
    ],
    ids=["text", "cut", "damaged", "large", "past Pillow's limit"],
)
def test_a_bad_file_gets_the_same_message(read, file, cause):
    with pytest.raises(wb.WorkbenchError, match=cause):
        read(file)


@pytest.mark.parametrize("read", [wb.mnist.normalize, probed])
@pytest.mark.parametrize("path", ["absent.png", "~no-such-user/a.png", "a\0.png"])
def test_a_path_that_cannot_be_read_is_named(read, path):
    with pytest.raises(wb.WorkbenchError, match=r"Cannot read .*\.png"):
        read(Path(path))


def test_an_opened_picture_that_is_cut_short_is_named():
    with pytest.raises(wb.WorkbenchError, match="cut short"):
        probed(Image.open(BytesIO(saved(LEVELS, "BMP")[:-40])))


@pytest.mark.parametrize("mode", ["RGB", "CMYK", "YCbCr", "HSV"])
def test_a_picture_of_any_mode_reaches_a_bytes_input_as_a_file(mode):
    port = Port("x", "BYTES", (1,), (1,), optional=False, ragged=False)
    [file] = Filler(port, False, None, None).fill(Image.fromarray(LEVELS).convert(mode), None)
    np.testing.assert_array_equal(posted(file), LEVELS)
