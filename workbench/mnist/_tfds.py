"""Runs tensorflow-datasets in a child process.

There it can be stopped, its progress bars and logs stay out of the notebook, and half a minute of
pure Python does not compete with the server and the widgets for the interpreter.
"""

import gzip
import io
import os
import shutil
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast
from zipfile import BadZipFile

import numpy as np
from numpy.typing import NDArray

from workbench._base.child_process import ChildError, call_in_child
from workbench._base.errors import WorkbenchError
from workbench._base.files import write_file
from workbench.mnist._files import Monitor

Arrays = dict[str, NDArray[np.uint8]]
_DATASET = Path("mnist", "3.0.1")
# What tensorflow-datasets gave, kept beside its records: they take seconds to decode.
_DECODED = _DATASET / "workbench-arrays.npz"


def cache_folder() -> Path:
    return Path(os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets").expanduser()


def is_cached() -> bool:
    return os.access(cache_folder() / _DATASET / "dataset_info.json", os.R_OK)


def read_cache(monitor: Monitor) -> Arrays:
    monitor.report("Reading MNIST from tensorflow-datasets")
    with (
        suppress(OSError, ValueError, EOFError, BadZipFile),
        (cache_folder() / _DECODED).open("rb") as file,
        np.load(file) as decoded,
    ):
        return dict(decoded)
    try:
        arrays = _run(monitor, cache_folder())
    except ChildError as error:
        raise WorkbenchError(
            f"tensorflow-datasets could not read {cache_folder() / _DATASET}: {error}\n"
            "If that folder is damaged, delete it and it will be made again."
        ) from None
    _keep_decoded(arrays)
    return arrays


def build(files: dict[str, bytes], monitor: Monitor) -> Arrays:
    """Build the data set from verified files, and keep it in the cache if that can be written."""
    monitor.report("Preparing MNIST with tensorflow-datasets (first time only)")
    with TemporaryDirectory(prefix="workbench-mnist-") as scratch:
        for name, content in files.items():
            Path(scratch, f"{name}.gz").write_bytes(gzip.compress(content, compresslevel=0))
        # Built aside, so that a stopped build leaves nothing in the cache.
        built = Path(scratch, "built")
        try:
            arrays = _run(monitor, built, Path(scratch))
        except ChildError as error:
            raise WorkbenchError(f"tensorflow-datasets could not prepare MNIST: {error}") from None
        with suppress(OSError):
            _keep(built / _DATASET, cache_folder() / _DATASET)
            _keep_decoded(arrays)
        return arrays


def _keep(built: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".incomplete-", dir=target.parent) as staging:
        shutil.copytree(built, Path(staging, target.name)).rename(target)


def _keep_decoded(arrays: Arrays) -> None:
    content = io.BytesIO()
    np.savez(content, **cast("dict[str, Any]", arrays))
    with suppress(WorkbenchError):  # without it, the next kernel only takes longer
        write_file(cache_folder() / _DECODED, content.getvalue())


def _run(monitor: Monitor, data_dir: Path, manual_dir: Path | None = None) -> Arrays:
    quiet = {"CUDA_VISIBLE_DEVICES": "-1", "TF_CPP_MIN_LOG_LEVEL": "3"}
    check = monitor.raise_if_stopped
    return call_in_child(_read, data_dir, manual_dir, environment=quiet, while_waiting=check)


def _read(data_dir: Path, manual_dir: Path | None) -> Arrays:
    """Runs in the child. With `manual_dir`, it first builds the data set from the files there."""
    import tensorflow_datasets as tfds
    from tensorflow_datasets.core.download.checksums import compute_url_info
    from tensorflow_datasets.image_classification.mnist import MNIST

    # Some releases ask a cloud bucket for metadata first, which takes minutes with no network.
    tfds.core.utils.gcs_utils._is_gcs_disabled = True
    tfds.disable_progress_bar()
    builder = MNIST(data_dir=data_dir)
    if manual_dir:
        # Its checksums are of the zipped bytes. These files were verified unzipped and zipped anew.
        MNIST.url_infos = {
            MNIST.URL + path.name: compute_url_info(path) for path in manual_dir.glob("*.gz")
        }
        config = tfds.download.DownloadConfig(manual_dir=manual_dir, try_download_gcs=False)
        builder.download_and_prepare(download_config=config)
    arrays = {}
    for split in ("train", "test"):
        images, labels = builder.as_dataset(split, batch_size=-1, as_supervised=True)
        arrays[f"{split}_images"] = images.numpy()
        arrays[f"{split}_labels"] = labels.numpy().astype(np.uint8)
    return arrays
