"""Timed waits that end on time."""

import contextlib
import threading
from pathlib import Path


def sharpen_timers() -> None:
    """For the calling thread. Linux lets a wait run 50 µs over, which is half a usual delay.

    A wait for the GIL is timed too, so this also gets it back sooner from a busy cell.
    """
    with contextlib.suppress(OSError):  # other systems have no such setting
        Path(f"/proc/{threading.get_native_id()}/timerslack_ns").write_text("1000")
