"""Chooses where the digits come from."""

import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from workbench._base.display import ShownAsTable, Table
from workbench._base.errors import WorkbenchError, with_panel_text
from workbench._base.files import FilePath, as_path
from workbench._base.ranges import whole_number
from workbench.mnist import _tfds
from workbench.mnist._files import DownloadError, Monitor, download, read_folder

_PACKAGED = "packaged"
_PACKAGED_NOTICE = (
    "Using the 5,000 MNIST digits that ship with the workbench: 4,000 to train and 1,000 to test. "
    "Expect a few points less accuracy than from all 70,000."
)
# The full set, by the cache it belongs to. Every source is verified to hold the same digits.
_loaded: dict[Path, _tfds.Arrays] = {}


@dataclass(frozen=True, eq=False, repr=False)
class Digits(ShownAsTable):
    """The MNIST digits, as `load` returns them.

    Attributes:
        train_images: float32 [n, 28, 28, 1] from 0 to 1, as the networks take them.
        train_labels: The digit in each training image, from 0 to 9.
        test_images: The held-out images, in the same form.
        test_labels: The digit in each test image.
        source: Where they came from: "tensorflow-datasets", a folder or "packaged".
        notices: Sentences on anything unexpected, such as a failed download.
    """

    train_images: NDArray[np.float32]
    train_labels: NDArray[np.int64]
    test_images: NDArray[np.float32]
    test_labels: NDArray[np.int64]
    source: str
    notices: tuple[str, ...] = ()

    def _table(self) -> Table:
        rows = [("train", f"{len(self.train_labels):,}"), ("test", f"{len(self.test_labels):,}")]
        return Table(("Split", "Digits"), rows, f"MNIST ({self.source})", self.notices)


def load(data_dir: FilePath | None = None) -> Digits:
    """Return MNIST as `Digits`: 60,000 images to train on and 10,000 to test.

    The first call downloads it and prepares it with tensorflow-datasets. With no network, you get
    the 5,000 digits that ship with the workbench, and a notice that says so.

    `data_dir`, or else the environment variable WORKBENCH_MNIST_DIR, names a folder of the four
    MNIST files to use instead of the download. The word "packaged" selects the 5,000 digits.
    """
    return load_from(choose_source(data_dir), Monitor())


def sample(n: int = 8) -> NDArray[np.float32]:
    """Return `n` test digits, from 1 to 1,000, as float32 [n, 28, 28, 1]. It needs no download.

    They show 0, 1, ... 9 and then start again.
    """
    held_out = _packaged()["test_images"]
    return _scaled(held_out[: whole_number("n", n, 1, len(held_out))])


def choose_source(data_dir: FilePath | None) -> Path | str | None:
    """A folder, the word "packaged", or None for tensorflow-datasets' own cache or download."""
    if not isinstance(data_dir, str | os.PathLike | None):
        raise WorkbenchError(f"data_dir must be the path of a folder, not {data_dir!r}.")
    named = data_dir or os.environ.get("WORKBENCH_MNIST_DIR", "")
    if isinstance(named, str):
        named = named.strip().strip("\"'")  # as a file manager's "Copy as path" gives it
    if not named:
        return None
    if named == _PACKAGED:
        return _PACKAGED
    folder = as_path(named).absolute()
    if not os.path.isdir(folder):  # noqa: PTH112 - Path's raises on a name that is too long
        setting = "data_dir" if data_dir else "WORKBENCH_MNIST_DIR"
        problem = (
            f"is {folder}, which is not a folder. Name the folder that holds the four "
            f'MNIST files, or "{_PACKAGED}" for the 5,000 digits that ship with the workbench.'
        )
        field = "MNIST folder" if data_dir else setting
        raise with_panel_text(WorkbenchError(f"{setting} {problem}"), f"{field} {problem}")
    return folder


def load_from(source: Path | str | None, monitor: Monitor) -> Digits:
    if source == _PACKAGED:
        return _digits(_packaged(), _PACKAGED, _PACKAGED_NOTICE)
    if isinstance(source, Path):
        monitor.report("Checking the MNIST files")
        return _digits(_full_set(monitor, read_folder(source)), str(source))
    try:
        return _digits(_full_set(monitor), "tensorflow-datasets")
    except DownloadError as error:
        why = (
            f"MNIST could not be downloaded ({error}). For the full set, try again online "
            "or name an MNIST folder that holds the four files."
        )
        return _digits(_packaged(), _PACKAGED, why, _PACKAGED_NOTICE)


def _full_set(monitor: Monitor, files: dict[str, bytes] | None = None) -> _tfds.Arrays:
    key = _tfds.cache_folder()
    if key not in _loaded:
        if _tfds.is_cached():
            _loaded[key] = _tfds.read_cache(monitor)
        else:
            _loaded[key] = _tfds.build(files or download(monitor), monitor)
    return _loaded[key]


@cache
def _packaged() -> _tfds.Arrays:
    with np.load(Path(__file__).with_name("_packaged") / "digits.npz") as arrays:
        return dict(arrays)


def _digits(arrays: _tfds.Arrays, source: str, *notices: str) -> Digits:
    return Digits(
        _scaled(arrays["train_images"]),
        arrays["train_labels"].astype(np.int64),
        _scaled(arrays["test_images"]),
        arrays["test_labels"].astype(np.int64),
        source,
        notices,
    )


def _scaled(images: NDArray[np.uint8]) -> NDArray[np.float32]:
    return np.divide(images, 255, dtype=np.float32)
