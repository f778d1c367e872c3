"""Pictures of digits as people make them, and the shipped model to read them."""

from functools import cache
from io import BytesIO
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from workbench._base.tensorflow import import_tensorflow

SHIPPED = Path(__file__).parents[2] / "model_repository/mnist"


def arc(x, y, across, down, start, end):
    angles = np.radians(np.linspace(start, end, 14))
    return list(zip(x + across * np.cos(angles), y + down * np.sin(angles), strict=True))


# The strokes of each digit, in a box 100 high.
STROKES = [
    [arc(50, 50, 32, 50, -90, 270)],
    [[(54, 0), (47, 100)]],
    [[*arc(48, 26, 28, 26, 190, 390), (18, 100), (85, 98)]],
    [arc(45, 24, 28, 24, 210, 450) + arc(45, 74, 32, 26, -90, 150)],
    [[(28, 0), (15, 56), (85, 54)], [(68, 2), (66, 100)]],
    [[(80, 0), (28, 2), *arc(46, 70, 32, 30, 230, 510)]],
    [[(66, 0), (36, 28), *arc(50, 74, 28, 26, 190, -170)]],
    [[(15, 2), (82, 0), (42, 100)]],
    [arc(50, 23, 24, 23, 90, 450), arc(50, 73, 28, 27, -90, 270)],
    [[*arc(48, 25, 27, 25, 360, 0), (68, 100)]],
]


def drawing(digit=3, *, size=(280, 280), height=180, at=(50, 50), pen=18):
    """White strokes on black."""
    image = Image.new("L", size)
    for stroke in STROKES[digit]:
        points = [(at[0] + x * height / 100, at[1] + y * height / 100) for x, y in stroke]
        ImageDraw.Draw(image).line(points, 255, pen, joint="curve")
    return image


def inked(mask, ink, ground, mode="RGB"):
    return Image.composite(
        Image.new(mode, mask.size, ink), Image.new(mode, mask.size, ground), mask
    )


def saved(image, kind="PNG", **options):
    file = BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def photo(mask, *, seed=0, ink=0.7, grain=6, shadow=False, desk=False):
    """A JPEG of grey, grainy, unevenly lit paper with specks on it."""
    random = np.random.default_rng(seed)
    y, x = np.mgrid[0 : 1 : mask.height * 1j, 0 : 1 : mask.width * 1j]
    light = 200 - 70 * x - 90 * ((x - 0.4) ** 2 + (y - 0.5) ** 2)
    if shadow:
        light *= 1 - 0.45 * np.clip((y + 0.3 * x - 0.65) * 40, 0, 1)
    page = 1 - ink * np.asarray(mask) / 255
    for row, column, size in random.integers([0, 0, 1], [mask.height, mask.width, 6], (25, 3)):
        page[row : row + size, column : column + size] = 0.2
    if desk:
        page[(x < 0.08) | (y + 0.05 * x > 0.93)] = 0.25
    colours = (light * page + random.normal(0, grain, page.shape))[..., None] * [1, 0.96, 0.88]
    return saved(Image.fromarray(colours.clip(0, 255).astype(np.uint8)), "JPEG", quality=85)


def inverted_enlarged_and_moved(images):
    """Each MNIST digit, 3 to 7 times as large, in black anywhere on a white page."""
    random = np.random.default_rng(0)
    for image in images:
        side = int(random.integers(84, 197))
        digit = Image.fromarray(255 - (image[..., 0] * 255).round().astype(np.uint8))
        page = Image.new("L", (280, 280), 255)
        corner = tuple(random.integers(0, 281 - side, 2).tolist())
        page.paste(digit.resize((side, side), Image.Resampling.BILINEAR), corner)
        yield page


@cache
def _shipped_model():
    return import_tensorflow().saved_model.load(SHIPPED / "1/model.savedmodel")


def read(images):
    """The shipped model's answers."""
    serve = _shipped_model().signatures["serving_default"]
    return serve(flatten_input=images)["dense_1"].numpy().argmax(axis=1)
