"""Whether this process can still use CUDA.

After a kernel faults, as on an index out of range, CUDA fails every later call of every library in
the process. Nothing but a new process mends that.
"""

import logging
import threading

_lock = threading.Lock()
_why_lost = ""


def why_lost() -> str:
    return _why_lost


def note_lost(cause: str) -> None:
    """The first cause is kept, since later errors only follow from it."""
    global _why_lost
    with _lock:
        if not _why_lost:
            _why_lost = (
                f"CUDA refuses all work from this process after a fault on the GPU ({cause}); "
                "restart the kernel, or the server if it has its own process"
            )
            logging.getLogger("workbench").error("%s", _why_lost)
