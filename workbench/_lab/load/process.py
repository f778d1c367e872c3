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


def generate(spec: LoadSpec, stopping: threading.Event) -> Generator[Message, None, None]:
    """The generator's messages as they come. The process is gone when this ends."""
    with ChildProcess("workbench._lab.load.generator") as child:
        [channel], message = child.channels, None
        try:
            channel.send(spec)
            start_thread(_stop_when_asked, child, stopping)
            while not isinstance(message, FinalReport):
                yield (message := channel.receive())
        except EOFError:
            child.close(EXIT_SECONDS)
            if not stopping.is_set():
                cause = child.describe_exit()
                raise WorkbenchError(f"the load generator ended early: it {cause}") from None


def _stop_when_asked(child: ChildProcess, stopping: threading.Event) -> None:
    while not child.wait(0.05):
        if stopping.is_set():
            with contextlib.suppress(EOFError):
                child.channels[0].send("stop")
            child.wait(_STOP_SECONDS)
            child.kill()
