"""The generator's two ways of sending a request that is already encoded."""

import asyncio
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine
from typing import Any, cast

import httptools

from workbench._lab.load.messages import Failure, LoadSpec

Answered = Callable[[int, Failure | None], None]
_ERROR_BYTES = 16384


class Sender(ABC):
    """Calls `answered` once for each ticket, and never from inside `send`."""

    def __init__(self, spec: LoadSpec, answered: Answered) -> None:
        self.spec = spec
        self.answered = answered
        self._tasks: set[asyncio.Task[None]] = set()

    @abstractmethod
    async def connect(self, connections: int) -> None:
        """Connect ahead of time. A failure is left for the requests to meet and report."""

    @abstractmethod
    def send(self, ticket: int, payload: bytes) -> None: ...

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)


class HttpSender(Sender):
    """One request at a time on each connection, and as many connections as that takes."""

    def __init__(self, spec: LoadSpec, answered: Answered) -> None:
        super().__init__(spec, answered)
        self.idle: list[_Connection] = []
        self._host = spec.host
        self._tls: dict[str, Any] = {}
        if spec.tls:
            name = spec.access.server_name or spec.host
            self._tls = {"ssl": spec.access.ssl_context(), "server_hostname": name}

    async def connect(self, connections: int) -> None:
        # One by one, since a crowd would overflow the server's listen queue.
        try:
            for _ in range(connections):
                self.idle.append(await self._open())
        except OSError:
            return

    def send(self, ticket: int, payload: bytes) -> None:
        while self.idle:
            connection = self.idle.pop()
            if not connection.transport.is_closing():
                connection.send(ticket, payload)
                return
        self._spawn(self._open_and_send(ticket, payload))

    async def _open_and_send(self, ticket: int, payload: bytes) -> None:
        try:
            connection = await self._open()
        except OSError as error:
            refused = isinstance(error, ConnectionError) and error.errno
            self.answered(
                ticket, (None, (os.strerror(refused) if refused else str(error)).encode())
            )
            return
        if connection.transport.is_closing():
            self.answered(ticket, (None, b"it closed the connection"))
        else:
            connection.send(ticket, payload)

    async def _open(self) -> "_Connection":
        opening = asyncio.get_running_loop().create_connection(
            lambda: _Connection(self), self._host, self.spec.port, **self._tls
        )
        transport, connection = await asyncio.wait_for(opening, self.spec.timeout)
        if peer := transport.get_extra_info("peername"):
            self._host = peer[0]  # look the name up only once
        return connection


class _Connection(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self, sender: HttpSender) -> None:
        self._sender = sender
        self._parser = httptools.HttpResponseParser(self)
        self._ticket: int | None = None
        self._error_body = b""
        self._lost_because = b"it closed the connection"

    def send(self, ticket: int, payload: bytes) -> None:
        self._ticket = ticket
        self.transport.write(payload)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserError:
            self._lost_because = b"not valid HTTP"
            self.transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        if self in self._sender.idle:
            self._sender.idle.remove(self)
        if self._ticket is not None:
            self._sender.answered(self._ticket, (None, self._lost_because))

    def on_body(self, body: bytes) -> None:
        if self._parser.get_status_code() != 200:
            self._error_body = (self._error_body + body)[:_ERROR_BYTES]

    def on_message_complete(self) -> None:
        ticket, status = self._ticket, self._parser.get_status_code()
        if ticket is None or status < 200:
            return
        failure = None if status == 200 else (status, self._error_body)
        self._ticket, self._error_body = None, b""
        if self._parser.should_keep_alive():
            self._sender.idle.append(self)
        else:
            self.transport.close()
        self._sender.answered(ticket, failure)


class GrpcSender(Sender):
    """Every request on one channel, with no encoding or decoding of messages."""

    def __init__(self, spec: LoadSpec, answered: Answered) -> None:
        import grpc

        super().__init__(spec, answered)
        self._channel = spec.access.grpc_channel(grpc.aio, spec.host, spec.port, spec.tls)
        self._metadata = tuple(spec.access.headers.items())
        self._infer: Any = self._channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
        self._rpc_error = grpc.aio.AioRpcError

    async def connect(self, connections: int) -> None:
        while (state := self._channel.get_state(try_to_connect=True)).name in (
            "IDLE",
            "CONNECTING",
        ):
            await self._channel.wait_for_state_change(state)

    def send(self, ticket: int, payload: bytes) -> None:
        self._spawn(self._call(ticket, payload))

    async def _call(self, ticket: int, payload: bytes) -> None:
        try:
            await self._infer(payload, metadata=self._metadata)
        except self._rpc_error as error:
            code, details = error.code().name, error.details() or ""
            # A busy server and an absent one give the same code, but only one has a connection.
            if code == "UNAVAILABLE" and self._channel.get_state().name != "READY":
                self.answered(ticket, (None, details.rpartition(": ")[2].encode()))
            else:
                self.answered(ticket, (code, details.encode()))
        else:
            self.answered(ticket, None)
