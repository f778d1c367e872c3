"""Finds a digit's ink, whatever the colours and the lighting, and tells its strokes from specks."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFilter

Grey = NDArray[np.uint8]
Levels = NDArray[np.float32]
_FAINTEST_INK = 16.0  # grey levels
_WIDEST_STROKE = 0.4  # of the longer side
Mask = NDArray[np.bool_]


def dilate(image: Grey, size: int) -> Grey:
    """The maximum of each whole `size` x `size` window, so each side shrinks by `size` - 1.

    Unlike Pillow's filter, its cost barely grows with the size.
    """
    covered = 1
    while covered < size:
        step = min(covered, size - covered)
        image = np.maximum(image[step:], image[:-step])
        image = np.maximum(image[:, step:], image[:, :-step])
        covered += step
    return image


def erode(image: Grey, size: int) -> Grey:
    """As `dilate`, with the minimum."""
    return ~dilate(~image, size)


def find_ink(image: Image.Image) -> Levels:
    """How much ink is at each pixel, on any scale; zero where there is only ground or noise."""
    grey = _clearest_channel(_without_alpha(image))
    # A drawing has a ground of one exact level. A photo has grain and uneven light.
    is_photo = max(grey.histogram()) < grey.width * grey.height / 5
    is_smoothed = is_photo and max(grey.size) > 100  # it would wipe out a small image's strokes
    if is_smoothed:
        grey = grey.filter(ImageFilter.BoxBlur(1))
    ink_is_dark = _photo_has_dark_ink(grey) if is_smoothed else _has_dark_ink(grey)
    page = np.asarray(grey) if ink_is_dark else ~np.asarray(grey)

    # Eroded, because bright grains would be taken for the colour of the paper.
    base = erode(np.pad(page, 1, mode="edge"), 3) if is_smoothed else page
    paper: Levels = _closed(base, _WIDEST_STROKE).astype(np.float32)
    floor = _FAINTEST_INK
    if is_photo:
        floor = max(floor, 7 * _noise(page))
        paper -= max(0, float(np.percentile((paper - page)[::3, ::3], 25)))
    ink: Levels = paper - page
    if ink.max() < floor:
        return np.zeros_like(ink)
    if _is_tight_crop(ink):  # where strokes along the edge would pass for shadows
        paper = _smooth_paper(page)
        ink = paper - page
    ink[ink < (0.8 if is_photo else 0.5) * floor] = 0
    if is_photo and ink_is_dark:  # a shadow dims the paper and the ink in proportion
        ink /= np.maximum(paper, 32)
    return ink


def _without_alpha(image: Image.Image) -> Image.Image:
    if image.mode != "RGBA":
        return image
    alpha, colours = image.getchannel("A"), image.convert("RGB")
    opacity = np.asarray(alpha)
    if opacity.min() == opacity.max():
        return colours if opacity.max() else alpha
    solid = opacity > opacity.max() // 2
    # What is opaque is either the ink itself, or a sheet that has ink on it.
    box_area = solid.any(axis=0).sum() * solid.any(axis=1).sum()
    if solid.sum() > 0.7 * box_area:
        pixels = np.asarray(colours)[solid]
        if np.ptp(pixels, axis=0).max() > 2 * _FAINTEST_INK:
            ground = tuple(int(level) for level in np.median(pixels[::7], axis=0))
            return Image.composite(colours, Image.new("RGB", image.size, ground), alpha)
    return alpha


def _clearest_channel(image: Image.Image) -> Image.Image:
    """Brightness, unless one colour shows far more: yellow on white, or red on green."""
    if image.mode == "L":
        return image

    def contrast(channel: Image.Image) -> int:
        levels = np.flatnonzero(channel.histogram())
        return int(levels[-1] - levels[0])

    brightness, colour = image.convert("L"), max(image.split(), key=contrast)
    return colour if contrast(colour) > 2 * contrast(brightness) else brightness


def _noise(grey: Grey) -> float:
    """The standard deviation of the grain, from the smaller differences between near pixels."""
    if min(grey.shape) < 8:
        return 0.0
    steps = np.abs(grey[::3, 3:].astype(np.int16) - grey[::3, :-3])
    return float(np.percentile(steps, 30)) * 1.84


def _border(image: Levels) -> Levels:
    return np.concatenate([image[0], image[-1], image[:, 0], image[:, -1]])


def _has_dark_ink(grey: Image.Image) -> bool:
    """Ink is the rare extreme of its surroundings or, if it is not rare, what avoids the edge."""
    skew = _skew(grey)
    if abs(skew) > 0.6:
        return skew < 0
    levels = np.asarray(grey, dtype=np.float32)
    return bool(_border(levels).mean() > levels.mean())


def _photo_has_dark_ink(grey: Image.Image) -> bool:
    """Shadows outweigh a pen line in area, so thin lines are asked first."""
    page = np.asarray(grey)
    floor = max(_FAINTEST_INK, 9 * _noise(page))
    dark, light = (np.count_nonzero(_closed(p, 0.04) - p > floor) for p in (page, ~page))
    a_line = max(grey.size) / 4
    if dark > 3 * light + a_line:
        return True
    # Bright ink is the rarer case and needs more proof: the gaps between thick dark strokes
    # are thin bright lines too, and a patch of light on blank paper stands out as ink does.
    skew = _skew(grey)
    if light > 3 * dark + a_line and skew > -0.3:
        return False
    return _has_dark_ink(grey) or (skew < 1.5 and bool(np.median(page) > 80))


def _skew(grey: Image.Image) -> float:
    """Negative if what stands out from its surroundings is mostly darker than they are."""
    surroundings = np.asarray(grey.filter(ImageFilter.BoxBlur(max(grey.size) // 6 + 1)))
    detail = np.asarray(grey, dtype=np.float32) - surroundings
    squares = detail * detail
    return float((squares * detail).mean() / (squares.mean() ** 1.5 + 1e-6))


def _closed(page: Grey, share: float) -> Grey:
    """The page without dark strokes up to this share of its size. Gradients and shadows remain."""
    size = int(max(page.shape) * share) + 2
    return erode(dilate(np.pad(page, size - 1, mode="edge"), size), size)


def _is_tight_crop(ink: Levels) -> bool:
    threshold = ink.max() / 3
    if _border(ink).max() < threshold:
        return False
    mask = digit_mask(ink > threshold)
    return bool(min(mask.any(axis=0).mean(), mask.any(axis=1).mean()) > 0.6)


def _smooth_paper(page: Grey) -> Levels:
    """The gently curved surface that fits the pixels which are not ink."""
    y, x = np.indices(page.shape, dtype=np.float32) / max(page.shape)
    terms = np.stack([np.ones_like(x), x, y, x * x, y * y], axis=-1)
    is_paper = page > (int(page.min()) + int(page.max())) / 2
    for _ in range(3):  # each fit leaves out more of the soft edges of the strokes
        rows = np.flatnonzero(is_paper)[:: page.size // 4000 + 1]
        weights = np.linalg.lstsq(terms.reshape(-1, 5)[rows], page.ravel()[rows])[0]
        # Not `@`, which some BLAS builds answer with a false warning of invalid values.
        surface: Levels = np.einsum("yxt,t->yx", terms, weights.astype(np.float32))
        is_paper &= page > surface - _FAINTEST_INK / 2
    return np.minimum(surface, np.float32(page.max()))


def digit_mask(inked: Mask) -> Mask:
    """The largest connected mark, with the marks near it that belong to it; or nothing."""
    rows, starts, ends = _runs(inked)
    marks = _connect(rows, starts, ends, inked.shape[1])
    areas = np.bincount(marks, ends - starts)
    low = np.full((len(areas), 2), max(inked.shape))
    high = np.zeros_like(low)
    np.minimum.at(low, marks, np.stack([rows, starts], axis=1))
    np.maximum.at(high, marks, np.stack([rows + 1, ends], axis=1))
    lengths = (high - low).max(axis=1)

    main = int(np.argmax(areas * lengths))
    length, side = lengths[main], max(inked.shape)
    is_dot = length < side / 8 and areas[main] > length**2 / 2
    if is_dot or length < max(4, side / 40):
        return np.zeros_like(inked)

    is_stroke = (lengths >= length / 5) & (areas >= areas[main] / 25)
    kept = np.arange(len(areas)) == main
    for _ in range(8):  # a broken stroke joins piece by piece
        first, last = low[kept].min(axis=0), high[kept].max(axis=0)
        gaps = np.maximum(low - last, first - high).max(axis=1)
        kept |= is_stroke & (gaps <= 0.4 * (last - first).max())
    mask = np.zeros_like(inked)
    mask[inked] = np.repeat(kept[marks], ends - starts)
    return mask


def _runs(inked: Mask) -> tuple[NDArray[np.intp], NDArray[np.intp], NDArray[np.intp]]:
    """The row, the start and the end of each horizontal run of ink, in reading order."""
    changes = np.diff(inked, axis=1, prepend=False, append=False)
    rows, columns = np.divmod(np.flatnonzero(changes), changes.shape[1])
    return rows[::2], columns[::2], columns[1::2]


def _connect(
    rows: NDArray[np.intp], starts: NDArray[np.intp], ends: NDArray[np.intp], width: int
) -> NDArray[np.intp]:
    """Number the runs so that those which touch, even at a corner, share a number."""
    here, above = rows * (width + 1), (rows - 1) * (width + 1)
    firsts = np.searchsorted(here + ends, above + starts, side="left")
    lasts = np.searchsorted(here + starts, above + ends, side="right")
    parents = list(range(len(rows)))

    def root(run: int) -> int:
        while parents[run] != run:
            parents[run] = parents[parents[run]]
            run = parents[run]
        return run

    for run, (first, last) in enumerate(zip(firsts.tolist(), lasts.tolist(), strict=True)):
        for neighbour in range(first, last):
            parents[root(run)] = root(neighbour)
    return np.unique([root(run) for run in range(len(rows))], return_inverse=True)[1]
