"""Keeps the instances of very cheap models on one core with the threads that feed them.

They take turns under the GIL anyway. On separate cores each turn waits for a core to wake and
finds its caches cold, and beside a busy cell it may wait for the scheduler's next tick.
"""

import contextlib
import os
import threading
from time import thread_time_ns

import psutil

# A batch that takes less CPU time than this loses more to the turns than a second core gives it.
_BATCH_NS, _REQUEST_NS = 500_000, 15_000
_REVIEW_NS = 50_000_000
# Between leases the threads roam, so that the system can move them off a core that others need.
_LEASE_NS, _ROAM_NS = 1_000_000_000, 10_000_000
_CAN_PIN = hasattr(os, "sched_setaffinity")

_core, _until_ns = 0, 0  # the whole process has one lease, as it has one GIL


class _Place(threading.local):
    core: int | None = None


_place = _Place()


def roam() -> None:
    """A thread inherits its creator's core, so one that a follower starts must call this."""
    _move(None)


def follow(now: int) -> None:
    """Keep the calling thread with the cheap instances, for as long as any is at work."""
    core = _core if now < _until_ns else None
    if core != _place.core:
        _move(core)


def _move(core: int | None) -> None:
    _place.core = core
    if _CAN_PIN:
        with contextlib.suppress(OSError):  # the core has been taken from this process
            os.sched_setaffinity(0, os.sched_getaffinity(os.getpid()) if core is None else {core})


def _lease_this_core(now: int) -> bool:
    global _core, _until_ns
    try:
        _core = psutil.Process(threading.get_native_id()).cpu_num()
    except (psutil.Error, OSError):  # a sandbox may hide its threads
        return False
    _until_ns = now + _LEASE_NS
    return True


class Seat:
    """Decides for the thread of one instance."""

    def __init__(self) -> None:
        self._cheap = False
        self._review_ns, self._allowed_ns = 0, thread_time_ns()

    def ran(self, requests: int, now: int) -> None:
        self._allowed_ns += _BATCH_NS + _REQUEST_NS * requests
        if now >= self._review_ns:
            used = thread_time_ns()
            self._cheap = _CAN_PIN and used < self._allowed_ns
            self._review_ns, self._allowed_ns = now + _REVIEW_NS, used
        if self._cheap:
            if now > _until_ns + _ROAM_NS and _place.core is None:
                self._cheap = _lease_this_core(now)
            follow(now)
        elif _place.core is not None:
            roam()
