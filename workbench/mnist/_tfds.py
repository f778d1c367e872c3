"""Runs tensorflow-datasets in a child process.

There it can be stopped, its progress bars and logs stay out of the notebook, and half a minute of
pure Python does not compete with the server and the widgets for the interpreter.
"""

import gzip
import io
import os
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast
from zipfile import BadZipFile

import numpy as np
from numpy.typing import NDArray

from workbench._base.errors import WorkbenchError
from workbench._base.files import write_file
from workbench.mnist._files import Watch

Arrays = dict[str, NDArray[np.uint8]]
_DATASET = Path("mnist", "3.0.1")
# What tensorflow-datasets gave, kept beside its records: they take seconds to decode.
_DECODED = _DATASET / "workbench-arrays.npz"


def cache_folder() -> Path:
    return Path(os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets").expanduser()


def is_cached() -> bool:
    return os.access(cache_folder() / _DATASET / "dataset_info.json", os.R_OK)


def read_cache(watch: Watch) -> Arrays:
    watch.report("Reading MNIST from tensorflow-datasets")
    with suppress(OSError, ValueError, EOFError, BadZipFile):
        return _read_arrays(cache_folder() / _DECODED)
    try:
        arrays = _run(watch, cache_folder())
    except _ChildError as error:
        raise WorkbenchError(
            f"tensorflow-datasets could not read {cache_folder() / _DATASET}: {error}\n"
            "If that folder is damaged, delete it and it will be made again."
        ) from None
    _keep_decoded(arrays)
    return arrays


def build(files: dict[str, bytes], watch: Watch) -> Arrays:
    """Build the data set from verified files, and keep it in the cache if that can be written."""
    watch.report("Preparing MNIST with tensorflow-datasets (first time only)")
    with TemporaryDirectory(prefix="workbench-mnist-") as scratch:
        for name, content in files.items():
            Path(scratch, f"{name}.gz").write_bytes(gzip.compress(content, compresslevel=0))
        # Built aside, so that a stopped build leaves nothing in the cache.
        built = Path(scratch, "built")
        try:
            arrays = _run(watch, built, Path(scratch))
        except _ChildError as error:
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


def _read_arrays(path: Path) -> Arrays:
    with path.open("rb") as file, np.load(file) as arrays:
        return dict(arrays)


class _ChildError(Exception):
    """Holds the last line that the child wrote."""


def _run(watch: Watch, *folders: Path) -> Arrays:
    with TemporaryDirectory(prefix="workbench-mnist-") as scratch:
        result, log = Path(scratch, "digits.npz"), Path(scratch, "log")
        with log.open("wb") as output:
            child = subprocess.Popen(
                # -P: a learner's own random.py or tensorflow.py must not shadow the real one.
                [sys.executable, "-P", Path(__file__).with_name("_tfds_main.py"), result, *folders],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env={**os.environ, "CUDA_VISIBLE_DEVICES": "-1", "TF_CPP_MIN_LOG_LEVEL": "3"},
                start_new_session=True,  # interrupting another cell signals the kernel's group
            )
        try:
            while child.poll() is None:
                watch.pause()
        finally:
            child.kill()
            child.wait()
        if child.returncode:
            lines = log.read_text(errors="replace").strip().splitlines()
            raise _ChildError(lines[-1] if lines else f"it ended with status {child.returncode}")
        return _read_arrays(result)
