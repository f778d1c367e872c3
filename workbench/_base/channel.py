"""Carries pickled messages between two processes. It must work on Python 3.10, as children do."""

import pickle
import socket
import struct
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from workbench._base.shared_buffers import SharedBuffers

_HEADER = struct.Struct("<QI")  # a pickle's size, and how many buffers it has
_SOCKET_BYTES, _READ_BYTES = 1 << 20, 64 << 10


class Channel:
    """Any thread may send, and one receives. Both raise EOFError once the other end has gone.

    Each direction has its own socket, or Linux would wake the receiver whenever the other end read.
    Large buffers stay out of the pickle. They go through `shared`, the memory for each direction,
    which is several times quicker than a socket. If it is full, they follow the pickle.
    """

    def __init__(
        self, incoming: socket.socket, outgoing: socket.socket, shared: Sequence[SharedBuffers] = ()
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
                    self._outgoing.sendall(_HEADER.pack(len(body), 0) + body)
                self.sent += 1
        except OSError:
            raise EOFError from None

    def _send_with(self, views: list[memoryview], body: bytes) -> None:
        starts = self._shared[1].put(views) if self._shared else [0] * len(views)
        places = struct.pack(f"<{2 * len(views)}Q", *starts, *map(len, views))
        self._outgoing.sendall(_HEADER.pack(len(body), len(views)) + body + places)
        for start, view in zip(starts, views, strict=True):
            if not start:
                self._outgoing.sendall(view)

    def receive(self) -> Any:
        try:
            size, count = _HEADER.unpack(self._reader.read(_HEADER.size))
            body = self._reader.read(size)
            buffers = self._receive_buffers(count) if count else ()
        except (OSError, ValueError, struct.error):  # reset, closed by another thread, or cut short
            raise EOFError from None
        if len(body) < size:
            raise EOFError
        return pickle.loads(body, buffers=buffers)

    def _receive_buffers(self, count: int) -> list[Any]:
        import numpy as np  # late, because the load generator starts without it

        places = struct.unpack(f"<{2 * count}Q", self._reader.read(16 * count))
        buffers, shared = [], self._shared
        for start, size in zip(places[:count], places[count:], strict=True):
            if not start:
                buffers.append(np.empty(size, np.uint8))
                if self._reader.readinto(buffers[-1].data) < size:
                    raise EOFError
            elif shared:
                buffers.append(shared[0].take(start, size))
            else:  # another thread has closed the channel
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
