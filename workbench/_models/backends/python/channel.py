"""Messages over a socket. Large tensors follow their message, so pickle never copies them."""

import contextlib
import pickle
import socket
import struct
import threading
from typing import Any

import numpy as np

_HEADER = struct.Struct("<QI")  # the pickle's size, and how many buffers follow it
_SOCKET_BYTES = 1 << 20


class Channel:
    """Any thread may send; one receives. Both raise EOFError once the other end has gone."""

    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(None)  # whatever default the process has set
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BYTES)
        self._socket = connection
        self._reader = connection.makefile("rb", 64 << 10)
        self._sending = threading.Lock()
        self.sent = 0

    def send(self, message: Any) -> None:
        buffers: list[pickle.PickleBuffer] = []
        body = pickle.dumps(message, 5, buffer_callback=buffers.append)
        views = [buffer.raw() for buffer in buffers]
        sizes = struct.pack(f"<{len(views)}Q", *map(len, views))
        try:
            with self._sending:
                self._socket.sendall(_HEADER.pack(len(body), len(views)) + sizes + body)
                for view in views:
                    self._socket.sendall(view)
                self.sent += 1
        except OSError:
            raise EOFError from None

    def receive(self) -> Any:
        size, count = _HEADER.unpack(self._fill(bytearray(_HEADER.size)))
        head = memoryview(self._fill(bytearray(8 * count + size)))
        sizes = struct.unpack_from(f"<{count}Q", head)
        buffers = [self._fill(np.empty(each, np.uint8)) for each in sizes]
        return pickle.loads(head[8 * count :], buffers=buffers)

    def hang_up(self) -> None:
        """Let the receiver read what has arrived, and then end."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.hang_up()
        self._reader.close()
        with self._sending:
            self._socket.close()

    def _fill(self, buffer: Any) -> Any:
        try:
            if self._reader.readinto(buffer) == len(buffer):
                return buffer
        except (OSError, ValueError):  # reset, or closed by another thread
            pass
        raise EOFError
