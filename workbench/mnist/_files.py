"""The four MNIST files: reading them from a folder, and downloading them.

They come from where tensorflow-datasets gets them. Its own downloader has no timeout, cannot be
stopped, and retries for minutes with no network.
"""

import gzip
import hashlib
import re
import threading
import time
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from io import BytesIO
from pathlib import Path
from typing import BinaryIO, NamedTuple

import requests

from workbench._base.errors import CancelledError, WorkbenchError
from workbench._base.jobs import Job

URL = "https://storage.googleapis.com/cvdf-datasets/mnist/"
# Only silence ends a download, never its length. A network that has sent data earns more patience.
FIRST_SILENCE_SECONDS = 6.0
LATER_SILENCE_SECONDS = 30.0
_MEGABYTES = 11.6


@dataclass(frozen=True)
class Monitor:
    """Lets a slow step report what it is doing, and learn that its caller has stopped."""

    stopping: threading.Event = field(default_factory=threading.Event)
    report: Callable[[str], None] = lambda stage: None

    def raise_if_stopped(self, seconds: float = 0.05) -> None:
        """Wait this long first, so that a loop can call it without spinning."""
        if self.stopping.wait(seconds):
            raise CancelledError(
                "Training was stopped before its first step, so there is no model. "
                "Start it again to get one."
            )


class File(NamedTuple):
    """The size and digest are of the unzipped content."""

    name: str
    size: int
    sha256: str


FILES = (
    File(
        "train-images-idx3-ubyte",
        47_040_016,
        "ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db",
    ),
    File(
        "train-labels-idx1-ubyte",
        60_008,
        "65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5",
    ),
    File(
        "t10k-images-idx3-ubyte",
        7_840_016,
        "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7",
    ),
    File(
        "t10k-labels-idx1-ubyte",
        10_008,
        "ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2",
    ),
)
_GZIP_MAGIC = b"\x1f\x8b"


def read_folder(folder: Path) -> dict[str, bytes]:
    """The unzipped and verified content of each file, by its original name."""
    try:
        paths = {file: _find(folder, file) for file in FILES}
        if missing := [f"{file.name}.gz" for file, path in paths.items() if path is None]:
            raise WorkbenchError(
                f"{folder} lacks {', '.join(missing)}. "
                "Name the folder that holds the four MNIST files, gzipped or not."
            )
        return {file.name: _read(path, file) for file, path in paths.items() if path}
    except OSError as error:
        raise WorkbenchError(
            f"Cannot read {error.filename or folder}: {error.strerror}. "
            "Name a folder that holds the four MNIST files."
        ) from None


def _find(folder: Path, file: File) -> Path | None:
    spellings = re.compile(file.name.replace("-", "[-._]") + r"(\.gz)?", re.IGNORECASE)
    for path in sorted(folder.iterdir()):
        if spellings.fullmatch(path.name):
            # Kaggle and some unzip tools put each file in a folder of the same name.
            found = _find(path, file) if path.is_dir() else path
            if found:
                return found
    return None


def _read(path: Path, file: File) -> bytes:
    with path.open("rb") as stored:
        return unpack(stored, file, str(path))


def unpack(stored: BinaryIO, file: File, path: str) -> bytes:
    # A browser may unzip a file and keep its name, so the content decides.
    zipped = stored.read(len(_GZIP_MAGIC)) == _GZIP_MAGIC
    stored.seek(0)
    try:
        content = (gzip.GzipFile(fileobj=stored) if zipped else stored).read(file.size + 1)
    except (EOFError, gzip.BadGzipFile, zlib.error):
        raise WorkbenchError(f"{path} is cut short or damaged. Download it again.") from None
    if len(content) < file.size:
        raise WorkbenchError(
            f"{path} is cut short: it holds {len(content):,} of {file.size:,} bytes. "
            "Download it again."
        )
    if hashlib.sha256(content).hexdigest() != file.sha256:
        raise WorkbenchError(
            f"{path} is not MNIST's {file.name}: it is damaged, or from a data set with the same "
            "file names, such as Fashion-MNIST. Replace it with the original."
        )
    return content


class DownloadError(WorkbenchError):
    """The message is a clause that says why."""


def download(monitor: Monitor) -> dict[str, bytes]:
    """The verified content of each file, as `read_folder` gives it."""
    transfer = _Transfer()
    try:
        # Timed from outside, because no socket timeout covers a name lookup that hangs.
        while not transfer.done:
            received = transfer.received
            monitor.report(f"Downloading MNIST: {received / 1e6:.1f} of {_MEGABYTES} MB")
            patience = LATER_SILENCE_SECONDS if received else FIRST_SILENCE_SECONDS
            if time.monotonic() - transfer.last_heard > patience:
                raise DownloadError(f"the network was silent for {patience:g} s")
            monitor.raise_if_stopped()
    finally:
        transfer.stop()
    return transfer.result()


class _Transfer(Job[dict[str, bytes]]):
    def __init__(self) -> None:
        self.received = 0
        self.last_heard = time.monotonic()
        super().__init__()

    def _work(self) -> dict[str, bytes]:
        try:
            return {file.name: self._fetch(file) for file in FILES}
        except requests.HTTPError as error:
            status = getattr(error.response, "status_code", "error")
            raise DownloadError(f"the server answered with HTTP {status}") from None
        except requests.exceptions.SSLError:
            raise DownloadError("the secure connection could not be verified") from None
        except requests.exceptions.ProxyError:
            raise DownloadError("the proxy did not connect") from None
        except OSError:  # the text of these errors is long, and may hold a proxy's password
            raise DownloadError("the connection failed") from None

    def _fetch(self, file: File) -> bytes:
        content = bytearray()
        timeout = (FIRST_SILENCE_SECONDS, LATER_SILENCE_SECONDS)
        with requests.get(f"{URL}{file.name}.gz", stream=True, timeout=timeout) as response:
            response.raise_for_status()
            for block in response.iter_content(1024):
                content += block
                self.received += len(block)
                self.last_heard = time.monotonic()
                if self._stopping.is_set():
                    raise DownloadError("it was stopped")
                if len(content) > file.size:
                    break
        try:
            return unpack(BytesIO(content), file, file.name)
        except WorkbenchError:
            raise DownloadError("what arrived was not MNIST; a sign-in page, perhaps") from None
