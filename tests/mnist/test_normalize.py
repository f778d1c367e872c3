from io import BytesIO

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis.extra.numpy import array_shapes, arrays
from PIL import ExifTags, Image, ImageDraw, ImageOps

from tests.mnist.pictures import drawing, inked, inverted_enlarged_and_moved, photo, read, saved
from workbench._base.errors import WorkbenchError
from workbench.mnist import load, normalize, sample

CLEAR = (0, 0, 0, 0)
MASK = drawing(2)
LEVELS = np.asarray(MASK)


def palette_png():
    image = Image.fromarray(LEVELS // 255)
    image.putpalette([0, 0, 0, 0, 0, 0])
    return saved(image, transparency=0)


def turned_jpeg():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return saved(MASK.rotate(90), "JPEG", exif=exif)


def screenshot():
    return ImageOps.expand(inked(MASK, "black", "white", "RGBA"), 30, CLEAR)


SAME_PICTURE = {
    "black on white": lambda: inked(MASK, "black", "white"),
    "yellow on white": lambda: inked(MASK, "yellow", "white"),
    "red on green of its brightness": lambda: inked(MASK, (255, 0, 0), (0, 130, 0)),
    "grey on grey": lambda: inked(MASK, 150, 120, "L"),
    "black on transparent": lambda: saved(inked(MASK, "black", CLEAR, "RGBA")),
    "white on transparent": lambda: saved(inked(MASK, "white", (255, 255, 255, 0), "RGBA")),
    "grey and alpha": lambda: saved(inked(MASK, (0, 128), (0, 0), "LA")),
    "opaque canvas": lambda: saved(inked(MASK, "white", "navy", "RGBA")),
    "paper with a transparent margin": screenshot,
    "palette transparency": palette_png,
    "one bit": lambda: saved(MASK.convert("1"), "BMP"),
    "16 bits": lambda: saved(Image.fromarray(60000 - LEVELS.astype(np.uint16) * 200)),
    "CMYK": lambda: saved(inked(MASK, "blue", "white").convert("CMYK"), "JPEG"),
    "WebP": lambda: memoryview(saved(MASK, "WEBP")),
    "EXIF rotation": turned_jpeg,
    "EXIF rotation, opened": lambda: Image.open(BytesIO(turned_jpeg())),
    "off-centre": lambda: ImageOps.expand(MASK, (400, 0, 0, 300)),
    "tight crop": lambda: ImageOps.invert(MASK.crop(MASK.getbbox())),
    "float array": lambda: LEVELS / 255,
    "float array to 255": lambda: LEVELS.astype(np.float32),
    "array from -1 to 1": lambda: LEVELS / 127.5 - 1,
    "bool array": lambda: LEVELS > 0,
    "colour array": lambda: np.asarray(inked(MASK, "red", "white")),
    "batch of one": lambda: LEVELS[None, :, :, None],
}


@pytest.mark.parametrize("form", SAME_PICTURE)
def test_every_form_of_a_picture_gives_the_same_tensor(form):
    assert np.abs(normalize(SAME_PICTURE[form]()) - normalize(MASK)).mean() < 0.01


def test_a_path_is_read(tmp_path):
    MASK.save(tmp_path / "two.png")
    np.testing.assert_array_equal(normalize(str(tmp_path / "two.png")), normalize(MASK))


@pytest.mark.parametrize("digit", range(10))
def test_the_result_is_laid_out_as_mnist_is(digit):
    tensor = normalize(drawing(digit, height=90, at=(170, 10), pen=3))
    assert (tensor.shape, tensor.dtype) == ((1, 28, 28, 1), np.float32)
    assert (tensor.min(), tensor.max()) == (0, 1)
    rows, columns = np.nonzero(tensor[0, :, :, 0])
    assert max(np.ptp(rows), np.ptp(columns)) + 1 == 20
    centre = np.average([rows, columns], axis=1, weights=tensor[tensor > 0])
    assert centre == pytest.approx([14, 14], abs=0.5)


def test_mnist_digits_barely_change():
    digits = sample(200)
    assert np.abs(np.concatenate([normalize(d) for d in digits]) - digits).mean() < 0.025


def on_paper(digit, pen=9):
    return drawing(digit, size=(800, 600), height=280, at=(300, 150), pen=pen)


def cropped(image):
    return image.crop(image.getbbox())


STYLES = {
    "mouse": lambda n: saved(inked(drawing(n), "black", CLEAR, "RGBA")),
    "hairline": lambda n: inked(drawing(n, pen=1), "blue", "white"),
    "thick": lambda n: drawing(n, pen=42),
    "thick and tight": lambda n: cropped(drawing(n, pen=36)),
    "photo": lambda n: photo(on_paper(n), seed=n),
    "pencil": lambda n: photo(on_paper(n, pen=5), ink=0.3, seed=n),
    "shadow and desk": lambda n: photo(on_paper(n), shadow=True, desk=True, seed=n),
    "tight photo": lambda n: photo(cropped(on_paper(n, pen=22)), seed=n),
    "chalk": lambda n: ImageOps.invert(Image.open(BytesIO(photo(on_paper(n), seed=n)))),
}


@pytest.mark.parametrize("style", STYLES)
def test_the_shipped_model_reads_every_digit(style):
    tensors = np.concatenate([normalize(STYLES[style](n)) for n in range(10)])
    assert read(tensors).tolist() == list(range(10))


def test_the_shipped_model_reads_digits_inverted_enlarged_and_moved():
    # It was trained on these, so this tests normalize; test_full_set.py uses unseen digits.
    digits = load("packaged")
    tensors = np.concatenate([normalize(p) for p in inverted_enlarged_and_moved(sample(500))])
    assert np.mean(read(tensors) == digits.test_labels[:500]) >= 0.95


def dot():
    image = Image.new("L", (280, 280))
    ImageDraw.Draw(image).circle((90, 90), 9, 255)
    return image


PAPER = Image.new("L", (800, 600))
REFUSED = {
    "white": (lambda: Image.new("RGB", (280, 280), "white"), "blank"),
    "empty canvas": (lambda: saved(Image.new("RGBA", (280, 280))), "blank"),
    "zeros": (lambda: np.zeros((1, 28, 28, 1)), "blank"),
    "noise": (lambda: np.random.default_rng(0).normal(0.7, 0.05, (28, 28)), "blank"),
    "paper": (lambda: photo(PAPER), "blank"),
    "grainy paper": (lambda: photo(PAPER, grain=16, shadow=True, desk=True), "blank"),
    "dot": (dot, "dots"),
    "text": (lambda: b"seven", "not an image"),
    "no bytes": (lambda: b"", "not an image"),
    "PostScript": (lambda: saved(MASK, "EPS"), "not an image"),
    "half a PNG": (lambda: saved(MASK)[:400], "cut short"),
    "half a JPEG": (lambda: saved(MASK, "JPEG")[:2000], "cut short"),
    "many bytes": (lambda: bytes(50_000_001), "50 MB"),
    "many pixels": (lambda: b"P5 10000 10000 255\n", "64,000,000 pixels"),
    "far more pixels": (lambda: b"P5 90000 90000 255\n", "64,000,000 pixels"),
    "no file": (lambda: "no/such.png", r"such\.png: No such file"),
    "a batch": (lambda: sample(8), r"\[8, 28, 28, 1\] is not one image"),
    "no pixels": (lambda: np.zeros((0, 28)), "no pixels"),
    "NaN": (lambda: np.full((28, 28), np.nan), "NaN"),
    "None": (lambda: None, "NoneType"),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("case", REFUSED)
def test_what_shows_no_digit_gets_a_message(case):
    make, cause = REFUSED[case]
    with pytest.raises(WorkbenchError, match=cause):
        normalize(make())


@pytest.mark.filterwarnings("error")
@settings(derandomize=True, deadline=None, max_examples=200)
@given(arrays(np.uint8, array_shapes(min_dims=2, max_dims=3, max_side=12)))
def test_any_array_gives_a_tensor_or_a_message(array):
    try:
        tensor = normalize(array)
    except WorkbenchError:
        return
    assert (tensor.shape, tensor.min(), tensor.max()) == ((1, 28, 28, 1), 0, 1)
