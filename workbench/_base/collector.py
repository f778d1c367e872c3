"""Keeps Python's garbage collector out of the way, only ever in a process that holds the server."""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_NEVER = 2**31 - 1
_YOUNG_OBJECTS = 10_000

_lock = threading.Lock()
_holders = 0
_before = gc.get_threshold()


def collect_less_often() -> None:
    """For a process that only serves. By default, the requests in flight set a collection off."""
    gc.set_threshold(_YOUNG_OBJECTS)


@contextmanager
def no_full_collections() -> Iterator[None]:
    """For a short load or a simulation, whose records set off collections of 0.1 s or more."""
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
