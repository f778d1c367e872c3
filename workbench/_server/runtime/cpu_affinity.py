"""Keeps the instances of very cheap models on one core with the front-end threads that feed them.

They take turns under the GIL anyway. On separate cores each turn waits for a core to wake and
finds its caches cold, and beside a busy cell it may wait for the scheduler's next tick.

A cheap instance leases the core that it runs on for a second. During the lease, the front ends pin
their threads to that core too. While its batches are large, these threads also stop preempting each
other: one that is woken would only find the GIL taken.
"""

import contextlib
import os
import threading
from time import thread_time_ns

import psutil

from workbench._server.scheduling import cheap_batch_ns

_REVIEW_NS = 50_000_000
_CROWDED_REQUESTS = 4  # in the mean batch. Below it, latency matters more than throughput
# Between leases the threads are unpinned, so that the system can move them off a busy core.
_LEASE_NS, _UNPINNED_NS = 1_000_000_000, 10_000_000
_CAN_PIN = hasattr(os, "sched_setaffinity")

_core, _until_ns, _crowded = 0, 0, False  # the whole process has one lease, as it has one GIL


class _Pinned(threading.local):
    core: int | None = None
    crowded = False


_pinned = _Pinned()


def unpin() -> None:
    """Let the calling thread use every core. A new thread inherits its creator's affinity."""
    _set_affinity(None, False)


def pin_to_shared_core(now: int) -> None:
    """Pin the calling thread to the leased core, or unpin it if the lease has ended."""
    core, crowded = (_core, _crowded) if now < _until_ns else (None, False)
    if core != _pinned.core or crowded != _pinned.crowded:
        _set_affinity(core, crowded)


def _set_affinity(core: int | None, crowded: bool) -> None:
    _pinned.core, _pinned.crowded = core, crowded
    if _CAN_PIN:
        with contextlib.suppress(OSError):  # the core has been taken from this process
            os.sched_setaffinity(0, os.sched_getaffinity(os.getpid()) if core is None else {core})
            if os.sched_getscheduler(os.getpid()) == os.SCHED_OTHER:  # the user chose no other
                policy = os.SCHED_BATCH if crowded else os.SCHED_OTHER
                os.sched_setscheduler(0, policy, os.sched_param(0))


def _lease_this_core(now: int) -> bool:
    global _core, _until_ns
    try:
        _core = psutil.Process(threading.get_native_id()).cpu_num()
    except (psutil.Error, OSError):  # a sandbox may hide its threads
        return False
    _until_ns = now + _LEASE_NS
    return True


class CpuAffinity:
    """Pins the thread of one instance for as long as its batches take little CPU time."""

    def __init__(self) -> None:
        self._cheap = False
        self._review_ns, self._allowed_ns = 0, thread_time_ns()
        self._surplus = 0  # requests since the last review, beyond those of crowded batches

    def after_batch(self, requests: int, now: int) -> None:
        global _crowded
        self._allowed_ns += cheap_batch_ns(requests)
        self._surplus += requests - _CROWDED_REQUESTS
        if now >= self._review_ns:
            used = thread_time_ns()
            self._cheap = _CAN_PIN and used < self._allowed_ns
            self._review_ns, self._allowed_ns = now + _REVIEW_NS, used
            _crowded, self._surplus = self._cheap and self._surplus >= 0, 0
        if self._cheap:
            if now > _until_ns + _UNPINNED_NS and _pinned.core is None:
                self._cheap = _lease_this_core(now)
            pin_to_shared_core(now)
        elif _pinned.core is not None:
            unpin()
