"""Holds Python's full garbage collections back during a short load or a simulation.

Their records set such collections off, and each stops the whole process for 0.1 s or more. It is
only ever done in a process that holds the server.
"""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_NEVER = 2**31 - 1

_lock = threading.Lock()
_holders = 0
_before = gc.get_threshold()


@contextmanager
def no_full_collections() -> Iterator[None]:
    global _holders, _before
    with _lock:
        if not _holders:
            _before = gc.get_threshold()
            gc.set_threshold(*_before[:2], _NEVER)
        _holders += 1
    try:
        yield
    finally:
        with _lock:
            _holders -= 1
            if not _holders:
                gc.set_threshold(*_before)
