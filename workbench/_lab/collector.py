"""Holds Python's full garbage collections back during a short load or a simulation.

Their records set such collections off, and each stops the whole process for 0.1 s or more. It is
only ever done in a process that holds the server.
"""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from workbench._proxies import beside_server

_NEVER = 2**31 - 1

_lock = threading.Lock()
_holders = 0
_before = gc.get_threshold()


@beside_server
@contextmanager
def no_full_collections(part: object) -> Iterator[None]:
    """In the process that has this part of a server."""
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
