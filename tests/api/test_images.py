"""A picture opens the same way for `normalize`, a probe and a form sent to `POST /`."""

from io import BytesIO
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

import workbench as wb
from workbench._debug.filling import Filler
from workbench._triton.config.contract import TensorConfig
from workbench._triton.protocol.limits import Limits
from workbench._triton.protocol.v1 import images
from workbench._triton.tensors import TensorSpec

SHAPE = (-1, -1, -1, 1)
LEVELS = np.arange(0, 240, 2, dtype=np.uint8).reshape(10, 12)


def probed(picture):
    port = TensorConfig("x", "UINT8", SHAPE, model_shape=SHAPE, batched=True)
    return Filler(port, None, None).fill(picture, None)[0, ..., 0]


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


def two_frames(kind):
    return saved(LEVELS, kind, save_all=True, append_images=[Image.fromarray(~LEVELS)])


def in_mode(image, kind="PNG", **options):
    file = BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


FILES = {
    "floats from 0 to 1": saved(LEVELS / np.float32(255), "TIFF"),
    "CMYK": in_mode(Image.fromarray(LEVELS).convert("CMYK"), "TIFF"),
    "animated GIF": two_frames("GIF"),
    "animated PNG": two_frames("PNG"),
    "turned": turned(),
    "16-bit PNG": saved(LEVELS.astype(np.uint16) * 257, "PNG"),
    "16-bit PGM": saved(LEVELS.astype(np.uint16) * 257, "PPM"),
    "bytes in 16 bits": saved(LEVELS.astype(np.uint16), "PNG"),
    "12 bits in 16": saved(LEVELS.astype(np.uint16) * 16, "PNG"),
    "bytes in 32 bits": saved(LEVELS.astype(np.int32), "TIFF"),
}


@pytest.mark.parametrize("form", FILES)
@pytest.mark.parametrize("read", [probed, posted, lambda file: probed(Image.open(BytesIO(file)))])
def test_the_pixels_come_upright_and_in_eight_bits(read, form):
    np.testing.assert_array_equal(read(FILES[form]), LEVELS)


STROKE = np.zeros((28, 28), bool)
STROKE[4:24, 13:16] = True


def on_nothing(form, ink):
    """A stroke on a transparent ground, which hides the ink's own colour where it can."""
    grey, opacity = np.full(STROKE.shape, ink, np.uint8), STROKE * np.uint8(255)
    keyed = np.where(STROKE, ink, abs(ink - 1)).astype(np.uint8)
    if form == "palette":
        image = Image.fromarray(STROKE.astype(np.uint8)).convert("P")
        image.putpalette([ink] * 6)
        return in_mode(image, transparency=0)
    return {
        "RGBA": lambda: saved(np.dstack([grey, grey, grey, opacity]), "PNG"),
        "LA": lambda: saved(np.dstack([grey, opacity]), "PNG"),
        "grey key": lambda: saved(keyed, "PNG", transparency=abs(ink - 1)),
        "RGB key": lambda: saved(np.dstack([keyed] * 3), "PNG", transparency=(abs(ink - 1),) * 3),
        "16-bit key": lambda: saved(keyed * np.uint16(257), "PNG", transparency=abs(ink - 1) * 257),
    }[form]()


@pytest.mark.parametrize("form", ["RGBA", "LA", "palette", "grey key", "RGB key", "16-bit key"])
@pytest.mark.parametrize("ink", [0, 255])
def test_ink_on_a_transparent_ground_stays_visible(form, ink):
    file, expected = on_nothing(form, ink), np.where(STROKE, ink, 255 - ink)
    np.testing.assert_array_equal(posted(file), expected)
    np.testing.assert_array_equal(probed(file), expected)
    np.testing.assert_array_equal(wb.mnist.normalize(file), wb.mnist.normalize(STROKE))


@pytest.mark.parametrize("read", [probed, posted])
@pytest.mark.parametrize("stroke", [STROKE, ~STROKE], ids=["thin", "thick"])
@pytest.mark.parametrize("ink", [0, 255])
def test_a_speck_of_the_other_colour_does_not_hide_the_ink(read, stroke, ink):
    picture = np.dstack([np.full(stroke.shape, ink), stroke * 255]).astype(np.uint8)
    picture[0, 0] = 255 - ink, 255
    expected = np.where(stroke, ink, 255 - ink)
    expected[0, 0] = 255 - ink
    np.testing.assert_array_equal(read(saved(picture, "PNG")), expected)


def test_four_channels_keep_the_transparency():
    spec = TensorSpec("x", "UINT8", (-1, -1, -1, 4))
    [sent] = images.decode([spec], {"x": [on_nothing("LA", 9)]}, "", Limits())["x"]
    assert (sent[..., :3] == 9).all()
    np.testing.assert_array_equal(sent[..., 3], STROKE * 255)


def test_a_light_sheet_with_dark_ink_still_lies_on_white():
    sheet = np.dstack([np.where(STROKE, 0, 255), np.full(STROKE.shape, 255)]).astype(np.uint8)
    sheet[0, 0] = 0
    np.testing.assert_array_equal(posted(saved(sheet, "PNG")), np.where(STROKE, 0, 255))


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
    port = TensorConfig("x", "BYTES", (1,), model_shape=(1,), batched=False)
    [file] = Filler(port, None, None).fill(Image.fromarray(LEVELS).convert(mode), None)
    np.testing.assert_array_equal(posted(file), LEVELS)
