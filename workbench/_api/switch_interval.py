"""Has a busy cell hand the interpreter to the server's threads promptly.

A request takes the interpreter's lock several times, and by default waits 5 ms for it each time.
A very short wait makes the server's own threads interrupt each other, so that is used only while a
cell computes. The setting is the whole process's, and is put back when the last server stops.
"""

import sys
import threading
import time

from workbench._base import forks

_CALM_SECONDS, _BUSY_SECONDS = 1e-3, 50e-6
_LOOK_SECONDS = 0.05
_BUSY_SHARE = 0.1  # of a core; a cell that competes with a saturated server still gets this


class _Switch:
    def __init__(self) -> None:
        self._before = self._ours = sys.getswitchinterval()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="workbench-switch", daemon=True)
        if hasattr(time, "pthread_getcpuclockid"):
            self._set(_CALM_SECONDS)
            self._thread.start()
        else:  # macOS and Windows do not tell another thread's CPU time
            self._set(_BUSY_SECONDS)

    def put_back(self) -> None:
        self._stopping.set()
        if self._thread.is_alive():
            self._thread.join()
        self._set(self._before)

    def _set(self, seconds: float) -> None:
        if sys.getswitchinterval() == self._ours:  # or the user has set it
            # Python rounds down to a microsecond, so its own figure would come back smaller.
            sys.setswitchinterval(min(self._before, seconds) + 1e-7)
            self._ours = sys.getswitchinterval()

    def _watch(self) -> None:
        clock = time.pthread_getcpuclockid(threading.main_thread().ident or 0)
        used = time.clock_gettime(clock)
        while not self._stopping.wait(_LOOK_SECONDS):
            before, used = used, time.clock_gettime(clock)
            busy = used - before > _BUSY_SHARE * _LOOK_SECONDS
            self._set(_BUSY_SECONDS if busy else _CALM_SECONDS)


_lock = threading.Lock()
_servers: set[object] = set()
_switch: _Switch | None = None


def shorten(server: object) -> None:
    global _switch
    with _lock:
        _switch = _switch or _Switch()
        _servers.add(server)


def restore(server: object) -> None:
    global _switch
    with _lock:
        _servers.discard(server)
        if _switch and not _servers:
            _switch.put_back()
            _switch = None


def _restore_in_fork() -> None:
    global _lock, _switch
    if _switch:
        _switch._set(_switch._before)
    _lock, _switch = threading.Lock(), None
    _servers.clear()


forks.after_fork(_restore_in_fork)
