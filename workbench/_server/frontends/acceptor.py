"""Accepts the connections of the HTTP and metrics ports.

The event loop's own server shows a connection only after its TLS handshake. That is too late to
keep idle ones from using up the process's open files.
"""

import asyncio
import socket
import ssl
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from workbench._base import open_files
from workbench._base.accounts import TRUSTED, Caller, OwnerCheck
from workbench._server.frontends.http_connection import JSON_TYPE, Connection, error_body

_AT_ONCE = 64  # accepted in one turn of the loop
_MAX_LINGERING, _LINGER_SECONDS = 4, 2
_RETRY_SECONDS = 0.1


class Acceptor:
    """For one port. It lives on the event loop."""

    def __init__(
        self,
        listener: socket.socket,
        connect: Callable[[Caller], Connection],
        tls: ssl.SSLContext | None,
        owner_check: OwnerCheck | None,
        on_full: Callable[[str], None],
    ) -> None:
        self._listener, self._connect, self._tls = listener, connect, tls
        self._owner_check, self._on_full = owner_check, on_full
        self._loop = asyncio.get_running_loop()
        self._opening: dict[asyncio.Task[None], socket.socket] = {}
        self._lingering: deque[socket.socket] = deque()
        listener.setblocking(False)
        self._accepting = self._loop.create_task(self._accept())

    async def close(self) -> None:
        """Connections that are already open stay so."""
        self._accepting.cancel()
        await asyncio.wait([self._accepting])
        for accepted in self._opening.values():
            with suppress(OSError):
                accepted.shutdown(socket.SHUT_RDWR)  # which fails its handshake
        await asyncio.gather(*self._opening)
        for each in (self._listener, *self._lingering):
            each.close()

    async def _accept(self) -> None:
        while True:
            try:
                self._admit(*await self._loop.sock_accept(self._listener))
                for _ in range(_AT_ONCE):
                    self._admit(*self._listener.accept())
                await asyncio.sleep(0)
            except (BlockingIOError, ConnectionError):
                pass
            except OSError:  # the process's own work has taken the last descriptor
                self._on_full(open_files.refusal("HTTP connections"))
                await asyncio.sleep(_RETRY_SECONDS)

    def _admit(self, accepted: socket.socket, peer: tuple[str, int]) -> None:
        accepted.setblocking(False)
        if open_files.is_reserved(accepted.fileno()):
            self._refuse(accepted)
            return
        caller = self._owner_check.identify(peer[:2]) if self._owner_check else TRUSTED
        try:
            accepted.getpeername()  # after a reset, the socket just identified may be another's
        except OSError:
            accepted.close()
            return
        task = self._loop.create_task(self._open(accepted, caller))
        self._opening[task] = accepted
        task.add_done_callback(self._opening.pop)

    async def _open(self, accepted: socket.socket, caller: Caller) -> None:
        try:
            await self._loop.connect_accepted_socket(
                lambda: self._connect(caller), accepted, ssl=self._tls
            )
        except OSError:  # a failed handshake
            accepted.close()

    def _refuse(self, accepted: socket.socket) -> None:
        self._on_full(message := open_files.refusal("HTTP connections"))
        body = error_body(message)
        head = b"HTTP/1.1 503 Service Unavailable\r\n%bConnection: close\r\n" % JSON_TYPE
        with suppress(OSError):
            if not self._tls:
                accepted.send(b"%bContent-Length: %d\r\n\r\n%b" % (head, len(body), body))
            accepted.shutdown(socket.SHUT_WR)
        # Closing at once would reset a client that is still sending, and it might miss why.
        self._loop.call_later(_LINGER_SECONDS, accepted.close)
        self._lingering.append(accepted)
        if len(self._lingering) > _MAX_LINGERING:
            self._lingering.popleft().close()
