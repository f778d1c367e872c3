"""Fetches the four files from where tensorflow-datasets does.

Its own downloader has no timeout, cannot be stopped, and retries for minutes with no network.
"""

import time
from io import BytesIO

import requests

from workbench._base.errors import WorkbenchError
from workbench._base.jobs import Job
from workbench.mnist._files import FILES, File, unpack
from workbench.mnist._watch import Watch

URL = "https://storage.googleapis.com/cvdf-datasets/mnist/"
# Only silence ends a download, never its length. A network that has sent data earns more patience.
FIRST_SILENCE_SECONDS = 6.0
LATER_SILENCE_SECONDS = 30.0
_MEGABYTES = 11.6


class DownloadError(WorkbenchError):
    """The message is a clause that says why."""


def download(watch: Watch) -> dict[str, bytes]:
    """The verified content of each file, as `read_folder` gives it."""
    transfer = _Transfer()
    try:
        # Timed from outside, because no socket timeout covers a name lookup that hangs.
        while not transfer.done:
            received = transfer.received
            watch.report(f"Downloading MNIST: {received / 1e6:.1f} of {_MEGABYTES} MB")
            patience = LATER_SILENCE_SECONDS if received else FIRST_SILENCE_SECONDS
            if time.monotonic() - transfer.last_heard > patience:
                raise DownloadError(f"the network was silent for {patience:g} s")
            watch.pause()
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
