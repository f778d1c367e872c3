"""The generator's two ways of sending a request that is already encoded."""

import asyncio
import json
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine
from typing import Any, cast

import httptools

from workbench._lab.load.messages import PARAMETERS_GAP, Failure, LoadSpec, Parameters

Answered = Callable[[int, Failure | None], None]
Responded = Callable[[int], None]
_ERROR_BYTES = 16384
_GAP = b'"%s":0' % PARAMETERS_GAP.encode()
_ERROR_EVENT = re.compile(rb'data: *{ *"error" *:')
_SERVICE = "/inference.GRPCInferenceService"


class Sender(ABC):
    """Calls `answered` once for each ticket, and never from inside `send`.

    Before that, it calls `responded` for each response of a stream.
    """

    def __init__(self, spec: LoadSpec, answered: Answered, responded: Responded) -> None:
        self.spec = spec
        self.responded = responded
        self.answered = answered
        self._tasks: set[asyncio.Task[None]] = set()

    @abstractmethod
    async def connect(self, connections: int) -> None:
        """Connect ahead of time. A failure is left for the requests to meet and report."""

    @abstractmethod
    def send(self, ticket: int, payload: bytes) -> None: ...

    @abstractmethod
    def with_parameters(self, payload: bytes, parameters: Parameters) -> bytes: ...

    def close(self) -> None:  # noqa: B027
        """Close the idle connections. A gRPC channel closes when it is no longer used."""

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)


class HttpSender(Sender):
    """One request at a time on each connection, and as many connections as that takes."""

    def __init__(self, spec: LoadSpec, answered: Answered, responded: Responded) -> None:
        super().__init__(spec, answered, responded)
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

    def with_parameters(self, payload: bytes, parameters: Parameters) -> bytes:
        return payload.replace(_GAP, json.dumps(parameters)[1:-1].encode().ljust(len(_GAP)), 1)

    def close(self) -> None:
        while self.idle:
            self.idle.pop().transport.abort()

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
        self._line = b""  # the start of the line of a stream that is arriving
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
        elif self._sender.spec.streams and self._ticket is not None:
            *lines, rest = (self._line + body).split(b"\n")
            self._line = rest[:_ERROR_BYTES]
            for line in lines:
                if _ERROR_EVENT.match(line):
                    self._error_body = self._error_body or line[:_ERROR_BYTES]
                elif line.startswith(b"data:"):
                    self._sender.responded(self._ticket)

    def on_message_complete(self) -> None:
        ticket, status = self._ticket, self._parser.get_status_code()
        if ticket is None or status < 200:
            return
        if status == 200 and self._error_body:  # a stream that failed after its first response
            status = 500
        failure = None if status == 200 else (status, self._error_body)
        self._ticket, self._error_body, self._line = None, b"", b""
        if self._parser.should_keep_alive():
            self._sender.idle.append(self)
        else:
            self.transport.close()
        self._sender.answered(ticket, failure)


class GrpcSender(Sender):
    """Every request on one channel, as bytes. A streaming request has a stream of its own."""

    def __init__(self, spec: LoadSpec, answered: Answered, responded: Responded) -> None:
        import grpc

        super().__init__(spec, answered, responded)
        if spec.streams or spec.sequences:  # otherwise no message is read or changed
            from tritonclient.grpc import service_pb2

            from workbench._triton.protocol.grpc_infer import write_parameters

            self._messages, self._write_parameters = service_pb2, write_parameters
        self._channel = spec.access.grpc_channel(grpc.aio, spec.host, spec.port, spec.tls)
        self._metadata = tuple(spec.access.headers.items())
        self._infer: Any = self._channel.unary_unary(f"{_SERVICE}/ModelInfer")
        self._stream: Any = self._channel.unary_stream(f"{_SERVICE}/ModelStreamInfer")
        self._rpc_error = grpc.aio.AioRpcError

    async def connect(self, connections: int) -> None:
        while (state := self._channel.get_state(try_to_connect=True)).name in (
            "IDLE",
            "CONNECTING",
        ):
            await self._channel.wait_for_state_change(state)

    def send(self, ticket: int, payload: bytes) -> None:
        self._spawn(self._call(ticket, payload))

    def with_parameters(self, payload: bytes, parameters: Parameters) -> bytes:
        extra = self._messages.ModelInferRequest()
        self._write_parameters(extra.parameters, dict(parameters))
        return payload + bytes(extra.SerializeToString())  # protobuf merges the two

    async def _read_stream(self, ticket: int, payload: bytes) -> Failure | None:
        """On the wire, one message and then the end of input is the same as a unary request."""
        failure = None
        async for wire in self._stream(payload, metadata=self._metadata):
            message = self._messages.ModelStreamInferResponse.FromString(wire)
            if message.error_message:
                failure = failure or ("UNKNOWN", message.error_message.encode())
            elif message.infer_response.outputs:
                self.responded(ticket)
        return failure

    async def _call(self, ticket: int, payload: bytes) -> None:
        failure = None
        try:
            if self.spec.streams:
                failure = await self._read_stream(ticket, payload)
            else:
                await self._infer(payload, metadata=self._metadata)
        except self._rpc_error as error:
            code, details = error.code().name, error.details() or ""
            # A busy server and an absent one give the same code, but only one has a connection.
            if code == "UNAVAILABLE" and self._channel.get_state().name != "READY":
                self.answered(ticket, (None, details.rpartition(": ")[2].encode()))
            else:
                self.answered(ticket, (code, details.encode()))
        else:
            self.answered(ticket, failure)
