"""Runs the load generator in a child process, and passes on its messages."""

import contextlib
import math
import sys
import threading
from collections.abc import Generator

from workbench._base.child_process import EXIT_SECONDS, ChildProcess, start_thread
from workbench._base.errors import WorkbenchError
from workbench._lab.load.messages import OTHER_FILES, FinalReport, LoadSpec, Message

_STOP_SECONDS = 5.0  # before a generator that was asked to stop is killed


def most_connections() -> float:
    """How many the generator can open, once it has raised its soft limit on open files."""
    if sys.platform == "win32":
        return math.inf
    import resource

    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    return math.inf if hard == resource.RLIM_INFINITY else max(hard - OTHER_FILES, 1)


class GeneratorProcess:
    """Sends loads one after another. It starts with the first, which takes a tenth of a second."""

    def __init__(self) -> None:
        self._child: ChildProcess | None = None
        self._stopping = threading.Event()

    def generate(self, spec: LoadSpec, stopping: threading.Event) -> Generator[Message, None, None]:
        """The generator's messages as they come. It has stopped sending when this ends."""
        if self._stopping.is_set():  # it was told to stop between two loads
            self.close()
        self._stopping, message = stopping, None
        if self._child is None:
            self._child = ChildProcess("workbench._lab.load.generator")
            start_thread(self._stop_when_asked, self._child)
        child = self._child
        try:
            child.channels[0].send(spec)
            while not isinstance(message, FinalReport):
                yield (message := child.channels[0].receive())
        except EOFError:
            child.close(EXIT_SECONDS)
            if not stopping.is_set():
                cause = child.describe_exit()
                raise WorkbenchError(f"the load generator ended early: it {cause}") from None
        finally:
            ended_well = isinstance(message, FinalReport) and message.left_nothing_open
            if stopping.is_set() or not ended_well:
                self.close()

    def close(self) -> None:
        if self._child:
            self._child.close()
            self._child = None

    def _stop_when_asked(self, child: ChildProcess) -> None:
        while not child.wait(0.05):
            if self._stopping.is_set():
                with contextlib.suppress(EOFError):
                    child.channels[0].send(None)
                child.wait(_STOP_SECONDS)
                child.kill()
