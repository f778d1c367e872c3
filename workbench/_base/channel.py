"""Carries pickled messages between two processes. It must work on Python 3.10, as children do."""

import mmap
import os
import pickle
import socket
import struct
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

_HEADER = struct.Struct("<QII")  # a pickle's size, its buffers, and how many of those are shared
_SOCKET_BYTES, _READ_BYTES = 1 << 20, 64 << 10
_SHARED_BYTES = 16 << 20  # each way. A page takes memory only once it has been used
_FIRST_BUFFER = 64  # the byte at 0 says whether the buffers that follow are still unread


def new_shared_file() -> int | None:
    """A descriptor for both ends to pass to `shared_halves`, on a system that has such files."""
    if sys.platform != "linux" or not hasattr(os, "memfd_create"):
        return None
    descriptor = os.memfd_create("workbench-channel")
    os.ftruncate(descriptor, 2 * _SHARED_BYTES)
    return descriptor


def shared_halves(descriptor: int | None) -> list[memoryview]:
    if descriptor is None:
        return []
    whole = memoryview(mmap.mmap(descriptor, 0))
    return [whole[:_SHARED_BYTES], whole[_SHARED_BYTES:]]


class Channel:
    """Any thread may send, and one receives. Both raise EOFError once the other end has gone.

    Each direction has its own socket, or Linux would wake the receiver whenever the other end read.
    Large buffers stay out of the pickle. They go through `shared`, the memory for each direction,
    which is several times quicker than a socket. If it is full or unread, they follow the pickle.
    """

    def __init__(
        self, incoming: socket.socket, outgoing: socket.socket, shared: Sequence[memoryview] = ()
    ) -> None:
        self.incoming, self._outgoing, self._shared = incoming, outgoing, shared
        for each in (incoming, outgoing):
            each.settimeout(None)  # whatever default the process has set
        outgoing.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BYTES)
        self._reader = incoming.makefile("rb", _READ_BYTES)
        self._sending = threading.Lock()
        self.sent = 0

    def send(self, message: Any) -> None:
        buffers: list[pickle.PickleBuffer] = []
        body = pickle.dumps(message, 5, buffer_callback=buffers.append)
        try:
            with self._sending:
                if buffers:
                    self._send_with([buffer.raw() for buffer in buffers], body)
                else:
                    self._outgoing.sendall(_HEADER.pack(len(body), 0, 0) + body)
                self.sent += 1
        except OSError:
            raise EOFError from None

    def _send_with(self, views: list[memoryview], body: bytes) -> None:
        shared = self._share(views)
        sizes = struct.pack(f"<{len(views)}Q", *map(len, views))
        self._outgoing.sendall(_HEADER.pack(len(body), len(views), shared) + body + sizes)
        for view in views[shared:]:
            self._outgoing.sendall(view)

    def _share(self, views: list[memoryview]) -> int:
        """Copy as many as fit into shared memory."""
        if not self._shared or (memory := self._shared[1])[0]:
            return 0
        start = _FIRST_BUFFER
        for count, view in enumerate(views):
            if (end := start + len(view)) > len(memory):
                return count
            memory[0], memory[start:end], start = 1, view, end
        return len(views)

    def receive(self) -> Any:
        try:
            size, count, shared = _HEADER.unpack(self._reader.read(_HEADER.size))
            body = self._reader.read(size)
            buffers = self._receive_buffers(count, shared) if count else ()
        except (OSError, ValueError, struct.error):  # reset, closed by another thread, or cut short
            raise EOFError from None
        if len(body) < size:
            raise EOFError
        return pickle.loads(body, buffers=buffers)

    def _receive_buffers(self, count: int, shared: int) -> list[Any]:
        import numpy as np  # late, because the load generator starts without it

        sizes = struct.unpack(f"<{count}Q", self._reader.read(8 * count))
        buffers, start = [], _FIRST_BUFFER
        if shared:
            memory = self._shared[0]
            for size in sizes[:shared]:
                buffers.append(np.array(memory[start : start + size]))
                start += size
            memory[0] = 0
        for size in sizes[shared:]:
            buffers.append(np.empty(size, np.uint8))
            if self._reader.readinto(buffers[-1].data) < size:
                raise EOFError
        return buffers

    def hang_up(self) -> None:
        """Let the receiver read what has arrived, and then get EOFError."""
        for each in (self.incoming, self._outgoing):
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.hang_up()
        self._reader.close()
        self.incoming.close()
        with self._sending:
            self._outgoing.close()
            self._shared = ()
