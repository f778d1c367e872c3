"""`workbench serve` as a process of its own."""

import subprocess
import sys
from contextlib import contextmanager

from tests.cli.test_serve import Serve


class _Started(Serve):
    def __init__(self, folder, flags):
        self._file = folder / "output.txt"
        with self._file.open("w") as file:
            command = [sys.executable, "-m", "workbench", "serve", *flags]
            spare = ["--grpc-port=0", "--metrics-port=0"]
            self.process = subprocess.Popen(
                [*command, *spare], stdout=file, stderr=file, cwd=folder
            )


@contextmanager
def serving(folder, *flags):
    started = _Started(folder, flags)
    with started.process:
        try:
            yield started
        finally:
            started.process.terminate()
