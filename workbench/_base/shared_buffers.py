"""Memory in which one process leaves large buffers for another. It must work on Python 3.10.

The receiver uses a buffer where it lies. The byte before each one says that it is in use, and the
receiver clears that byte when its last array of the buffer has gone.
"""

import mmap
import os
import sys
from collections.abc import Sequence
from typing import Any

_BYTES = 32 << 20  # each way. A page takes memory only once it has been used
_LENT_BYTES = _BYTES // 2  # the rest is copied out, so a receiver that keeps arrays cannot fill it
_ALIGNMENT = 64
_forks: list[None] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=lambda: _forks.append(None))


def new_shared_file() -> int | None:
    """A descriptor for both ends to pass to `shared_halves`, on a system that has such files."""
    if sys.platform != "linux" or not hasattr(os, "memfd_create"):
        return None
    descriptor = os.memfd_create("workbench-channel")
    os.ftruncate(descriptor, 2 * _BYTES)
    return descriptor


def shared_halves(descriptor: int | None) -> "list[SharedBuffers]":
    if descriptor is None:
        return []
    whole = memoryview(mmap.mmap(descriptor, 0))
    return [SharedBuffers(whole[:_BYTES]), SharedBuffers(whole[_BYTES:])]


class SharedBuffers:
    """One direction. One thread at a time may `put`, and the other process calls `take`."""

    def __init__(self, memory: memoryview) -> None:
        self._memory = memory
        self._placed: list[tuple[int, int]] = []  # the start and end of each that may be in use
        self._address = 0

    def put(self, views: Sequence[memoryview]) -> list[int]:
        """Copy them into the first gaps that fit. Returns each one's start, or 0 for no room."""
        memory, starts = self._memory, []
        self._placed = sorted(each for each in self._placed if memory[each[0] - 1])
        obstacles = [(len(memory), len(memory)), *reversed(self._placed)]
        free = 0
        for view in views:
            while True:
                start = free + -free % _ALIGNMENT + _ALIGNMENT
                end = start + len(view)
                if (fits := end < obstacles[-1][0]) or len(obstacles) == 1:
                    break
                free = obstacles.pop()[1]
            if fits:
                memory[start - 1], memory[start:end], free = 1, view, end
                self._placed.append((start, end))
            starts.append(start if fits else 0)
        return starts

    def take(self, start: int, size: int) -> Any:
        import numpy as np  # late, because the load generator starts without it

        self._address = self._address or np.asarray(self._memory).ctypes.data
        array = np.asarray(_Loan(self._memory, self._address, start, size))
        return array if start + size <= _LENT_BYTES else array.copy()


class _Loan:
    """The base of every array that is made from one buffer."""

    __slots__ = ("__array_interface__", "_flag", "_forks", "_memory")

    def __init__(self, memory: memoryview, address: int, start: int, size: int) -> None:
        self._memory, self._flag, self._forks = memory, start - 1, len(_forks)
        data = (address + start, False)
        self.__array_interface__ = {"version": 3, "typestr": "|u1", "shape": (size,), "data": data}

    def __del__(self) -> None:
        if self._forks == len(_forks):  # after a fork, the other process may still use it
            self._memory[self._flag] = 0
