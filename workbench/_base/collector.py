"""Keeps Python's garbage collector out of the way, only ever in a process that holds the server."""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_NEVER = 2**31 - 1
_YOUNG_OBJECTS = 10_000
_YOUNG_RECORDS = 200

_lock = threading.Lock()
_holders = _records = 0
_before = gc.get_threshold()


def collect_less_often() -> None:
    """For a process that only serves. By default, the requests in flight set a collection off."""
    gc.set_threshold(_YOUNG_OBJECTS)


@contextmanager
def no_full_collections() -> Iterator[None]:
    """For a short load or a simulation, whose records set off collections of 0.1 s or more."""
    global _holders, _before
    _collect_young()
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


def note_records(count: int) -> None:
    """While full collections are held off, collect the youngest objects little and often.

    A full trace frees a record for each one that it gains, so the collector sees no growth. The new
    records pile up as young objects, and its next pass over them stops the server for up to 40 ms.
    """
    global _records
    if _holders:
        _records += count
        if _records >= _YOUNG_RECORDS:
            _records = 0
            _collect_young()


def _collect_young() -> None:
    if gc.isenabled():
        gc.collect(1)
