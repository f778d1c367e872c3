"""HTTP/1.1 on httptools: the connection, who may call on it, and the way back to its event loop.

A `Connection` parses requests and hands each to its handler as an `Exchange`, one at a time and in
order. All of this runs on the event loop. Other threads reach it through the `LoopBridge`.
"""

import asyncio
import contextlib
import logging
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future
from functools import partial
from http import HTTPStatus
from time import monotonic, perf_counter_ns
from typing import Any, TypeVar, cast
from urllib.parse import urlsplit

import httptools
import orjson

from workbench._base.accounts import NOT_OWNER, TRUSTED, Caller
from workbench._base.errors import WorkbenchError, statuses
from workbench._server.frontends.credentials import NO_TOKEN, has_token
from workbench._server.frontends.mailbox import Mailbox
from workbench._triton.messages import InferRequest
from workbench._triton.network import (
    OPEN_PATHS,
    Listen,
    NetworkOptions,
    certified_names,
    is_loopback,
)
from workbench._triton.protocol.limits import LARGE_BYTES
from workbench._triton.tensors import Buffer, Tensors

_MAX_PIPELINED, _PIPELINED_BYTES = 16, 1 << 20  # past either, the client's next requests wait
_JOINED_BYTES = 16 << 10  # a smaller reply is joined into one buffer before it is written
_MANY_ELEMENTS = 250_000  # a reply with more is encoded away from the event loop
_NEED_THE_PARSER = frozenset((b"expect", b"transfer-encoding"))
_STATUS_LINES = {s.value: f"HTTP/1.1 {s.value} {s.phrase}\r\n".encode() for s in HTTPStatus}
JSON_TYPE = b"Content-Type: application/json\r\n"
_log = logging.getLogger("workbench")
_T = TypeVar("_T")
Handler = Callable[["Exchange", str, int | None], None]  # takes the name and version in the path
Reply = tuple[Sequence[Buffer], bytes]  # the parts of a body, and its headers


def error_body(message: str) -> bytes:
    return orjson.dumps({"error": message.encode(errors="replace").decode()})


class _RefusedError(Exception):
    """Stops the parser; the connection has already noted why."""


class Exchange:
    """A request and the means to answer it. Its methods run on the event loop."""

    __slots__ = (
        "_connection",
        "authorized",
        "body",
        "extra_headers",
        "headers",
        "inference",
        "is_http_1_0",
        "keep_alive",
        "logged",
        "method",
        "received_ns",
        "refusal",
        "streaming",
        "url",
    )

    def __init__(
        self,
        connection: "Connection",
        headers: dict[bytes, bytes],
        method: bytes = b"",
        url: bytes = b"",
    ) -> None:
        self._connection = connection
        self.received_ns = perf_counter_ns()
        self.method, self.url = method, url
        self.body = self.extra_headers = b""
        self.headers = headers  # names in lower case; a connection's requests may share them
        self.is_http_1_0 = self.logged = self.streaming = False
        self.keep_alive = self.authorized = True
        self.inference: InferRequest | None = None  # cancelled if the client leaves
        self.refusal: tuple[int, str] | None = None

    @property
    def caller(self) -> Caller:
        return self._connection.caller

    def send(self, status: int, parts: Sequence[Buffer] = (), headers: bytes = JSON_TYPE) -> None:
        size = sum(map(len, parts))
        head = self._head(status, b"%bContent-Length: %d\r\n" % (headers, size))
        self._connection.write([head] if self.method == b"HEAD" else [head, *parts], size)
        self._connection.finish(self)

    def send_error(self, status: int, message: str) -> None:
        if self.logged:
            self._log(f"{status} {message!r}")
        self.send(status, [error_body(message)])

    def send_failure(self, error: BaseException) -> None:
        """Answer with the error's own status, or with 500 if the server did not expect it."""
        if isinstance(error, WorkbenchError):
            self.send_error(statuses(error)[0], str(error))
        else:
            _log.error("fault while answering %r", self.url, exc_info=error)
            self.send_error(500, f"fault in the server: {type(error).__name__}: {error}")

    def begin_stream(self, status: int, headers: bytes) -> None:
        self.streaming = True
        if self.is_http_1_0:  # it has no chunks, so closing the connection ends the stream
            self.keep_alive = False
        else:
            headers += b"Transfer-Encoding: chunked\r\n"
        self._connection.write([self._head(status, headers)])

    def send_chunk(self, chunk: bytes) -> None:
        """An empty chunk ends the stream."""
        framed = [chunk] if self.is_http_1_0 else [b"%x\r\n" % len(chunk), chunk, b"\r\n"]
        self._connection.write(framed)
        if not chunk:
            self._connection.finish(self)

    def unsent_bytes(self) -> int:
        return self._connection._transport.get_write_buffer_size()

    def _head(self, status: int, headers: bytes) -> bytes:
        if self.logged:
            self._log(str(status))
        if not self.keep_alive:
            headers += b"Connection: close\r\n"
        elif self.is_http_1_0:
            headers += b"Connection: keep-alive\r\n"
        return b"".join((_STATUS_LINES[status], headers, self.extra_headers, b"\r\n"))

    def _log(self, outcome: str) -> None:
        self.logged = False
        took_ms = (perf_counter_ns() - self.received_ns) / 1e6
        line = b"%s %s" % (self.method, self.url)
        _log.debug("HTTP %s (%.1f ms): %s", line.decode(errors="replace"), took_ms, outcome)


class Connection(asyncio.Protocol):
    def __init__(
        self,
        handle: Callable[[Exchange], None],
        options: NetworkOptions,
        opened: set["Connection"],
        caller: Caller = TRUSTED,
    ) -> None:
        self._handle, self._opened, self.caller = handle, opened, caller
        self._max_body, self._max_head = options.max_input_bytes, options.max_header_bytes
        self._token = options.token and options.token.encode()
        self._parser: Any = httptools.HttpRequestParser(self)
        self._incoming = Exchange(self, {})
        self._last_head, self._last_size = b"", -1  # of `_incoming`; the size includes its body
        self._missing_bytes = 0  # of the body that follows a reused head
        self._chunks: list[Buffer] = []
        self._body_bytes = self._head_bytes = self._unparsed_head_bytes = 0
        self._waiting: deque[Exchange] = deque()
        self._current: Exchange | None = None
        self._write_paused = self._read_paused = self._refused = self._advancing = False
        self._mid_request = self._received_data = False
        self._unsent_bytes, self._progress_at = 0, monotonic()  # as `end_if_stalled` last saw

    @property
    def busy(self) -> bool:
        return self._current is not None or self._transport.get_write_buffer_size() > 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._opened.add(self)

    def connection_lost(self, error: Exception | None) -> None:
        self._opened.discard(self)
        self._waiting.clear()
        self._chunks.clear()  # an exchange refers back to this, so they would wait for the GC
        self._parser, self._incoming = None, Exchange(self, {})
        if self._current and self._current.inference:
            self._current.inference.cancelled = True

    def abort(self) -> None:
        self._transport.abort()

    def end_if_stalled(self, seconds: float) -> None:
        """End the connection if its client has stopped sending a request or reading a reply."""
        unsent, now = self._transport.get_write_buffer_size(), monotonic()
        waits_for_client = unsent or self._write_paused or (self._mid_request and not self._current)
        if self._received_data or unsent < self._unsent_bytes or not waits_for_client:
            self._progress_at = now
        self._received_data, self._unsent_bytes = False, unsent
        if now - self._progress_at < seconds:
            return
        if unsent or self._write_paused:
            self.abort()
        else:
            advice = "check Content-Length, or raise --stall-timeout-secs"
            self._refuse(408, f"the request stopped arriving for {seconds:g} s; {advice}")
            self._advance()

    def data_received(self, data: bytes) -> None:
        if self._refused:
            return
        self._received_data = True
        if self._missing_bytes:
            self._continue_body(data)
            return
        idle = not (self._mid_request or self._current or self._waiting or self._write_paused)
        if idle and len(data) <= self._last_size and data.startswith(self._last_head):
            self._reuse_head(data)
            return
        # The parser holds a header or trailer back until it is whole, so it is counted here.
        self._unparsed_head_bytes += len(data)
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserError as error:
            advice = "gRPC has its own port, and TLS needs --http-use-ssl"
            self._refuse(400, f"this is not valid HTTP/1.1 ({error}); {advice}")
        else:
            if idle and len(self._waiting) + self._mid_request == 1:
                self._remember_head(data)
        if self._unparsed_head_bytes > self._max_head:
            self._refuse_head()
        if self._waiting:
            self._advance()

    def _remember_head(self, data: bytes) -> None:
        """A client often sends the same head each time, which then needs no parsing."""
        exchange, end = self._incoming, data.find(b"\r\n\r\n") + 4
        usual = exchange.keep_alive and exchange.authorized and not exchange.is_http_1_0
        is_whole = exchange.method and end + self._body_bytes == len(data)
        if usual and is_whole and _NEED_THE_PARSER.isdisjoint(exchange.headers):
            self._last_head = data[:end]
            self._last_size = end + int(exchange.headers.get(b"content-length", 0))

    def _reuse_head(self, data: bytes) -> None:
        last, start = self._incoming, len(self._last_head)
        exchange = Exchange(self, last.headers, last.method, last.url)
        if missing := self._last_size - len(data):
            self._incoming, self._mid_request, self._missing_bytes = exchange, True, missing
            self._chunks.append(memoryview(data)[start:])
        else:
            self._current, exchange.body = exchange, data[start:]
            self._handle(exchange)

    def _continue_body(self, data: bytes) -> None:
        chunk, rest = data[: self._missing_bytes], data[self._missing_bytes :]
        self._chunks.append(chunk)
        self._missing_bytes -= len(chunk)
        if not self._missing_bytes:
            self.on_message_complete()
            self._advance()
            if rest:
                self.data_received(rest)

    def pause_writing(self) -> None:
        self._write_paused = True

    def resume_writing(self) -> None:
        self._write_paused = False
        self._advance()

    def on_message_begin(self) -> None:
        self._body_bytes = self._head_bytes = self._unparsed_head_bytes = 0
        self._incoming, self._mid_request, self._last_size = Exchange(self, {}), True, -1

    def on_url(self, url: bytes) -> None:
        self._incoming.url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        self._head_bytes += len(name) + len(value)
        self._incoming.headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        exchange, parser = self._incoming, self._parser
        exchange.method, exchange.keep_alive = parser.get_method(), parser.should_keep_alive()
        if self._head_bytes + len(exchange.url) > self._max_head:
            self._refuse_head()
            raise _RefusedError
        if self._token:
            exchange.authorized = has_token(
                self._token, exchange.headers.get(b"authorization", b"")
            )
        else:
            exchange.authorized = self.caller.admitted
        if int(exchange.headers.get(b"content-length", 0)) > self._max_body:
            self._refuse_body()
        if not exchange.keep_alive or b"connection" in exchange.headers:
            exchange.is_http_1_0 = parser.get_http_version() == "1.0"
        expects = exchange.headers.get(b"expect")
        if expects and not (self._current or self._waiting or exchange.is_http_1_0):
            self.write([b"HTTP/1.1 100 Continue\r\n\r\n"])

    def on_body(self, chunk: bytes) -> None:
        self._unparsed_head_bytes = 0
        self._body_bytes += len(chunk)
        if self._body_bytes > self._max_body:
            self._refuse_body()
        if self._incoming.authorized:  # otherwise it will be refused, so it is not kept
            self._chunks.append(chunk)

    def on_message_complete(self) -> None:
        self._unparsed_head_bytes, self._mid_request = 0, False
        if not self._parser.should_upgrade():
            self._incoming.body = b"".join(self._chunks)
            self._chunks.clear()
            self._waiting.append(self._incoming)

    def write(self, parts: Sequence[Buffer], size: int = _JOINED_BYTES) -> None:
        if self._transport.is_closing():
            return
        if size < _JOINED_BYTES:  # the event loop has a quicker way for a single buffer
            self._transport.write(b"".join(parts))
        else:
            self._transport.writelines(parts)

    def finish(self, exchange: Exchange) -> None:
        self._current = exchange.inference = None
        exchange.body = b""  # or an idle connection would hold one that was refused
        if self._transport.is_closing():
            return
        if exchange.refusal:
            # Closing at once would reset a client that is still sending, and it would miss why.
            if self._transport.can_write_eof():
                self._transport.write_eof()
            asyncio.get_running_loop().call_later(5, self._transport.close)
        elif not exchange.keep_alive:
            self._transport.close()
        elif self._waiting or self._read_paused:
            self._advance()

    def _advance(self) -> None:
        if self._advancing:  # a handler answered at once; the loop below goes on
            return
        self._advancing = True
        try:
            transport = self._transport
            while self._waiting and not (
                self._current or self._write_paused or transport.is_closing()
            ):
                exchange = self._current = self._waiting.popleft()
                if exchange.refusal:
                    exchange.send_error(*exchange.refusal)
                else:
                    self._handle(exchange)
        finally:
            self._advancing = False
        waiting = self._waiting
        backed_up = bool(waiting) and (
            len(waiting) >= _MAX_PIPELINED or sum([len(e.body) for e in waiting]) > _PIPELINED_BYTES
        )
        if backed_up != self._read_paused and not transport.is_closing():
            self._read_paused = backed_up
            transport.pause_reading() if backed_up else transport.resume_reading()

    def _refuse_head(self) -> None:
        self._refuse(431, f"the headers are over {self._max_head} bytes; raise --max-header-size")

    def _refuse_body(self) -> None:
        self._refuse(400, f"the body is over {self._max_body} bytes; raise --http-max-input-size")
        raise _RefusedError

    def _refuse(self, status: int, message: str) -> None:
        if not self._refused:
            self._refused = True
            self._chunks.clear()
            exchange = Exchange(self, {})
            exchange.refusal, exchange.keep_alive = (status, message), False
            self._waiting.append(exchange)

    def _decline_upgrade(self, rest: bytes) -> None:
        """Java's client offers HTTP/2 on every request. Parse it again without the offer."""
        exchange = self._incoming
        if exchange.headers.pop(b"upgrade", None) is None:
            self._refuse(405, "CONNECT is not supported")
            return
        exchange.headers.pop(b"expect", None)  # it has been answered
        lines = [b"%s %s HTTP/1.1" % (exchange.method, exchange.url)]
        lines += [b"%s: %s" % header for header in exchange.headers.items()]
        self._parser = httptools.HttpRequestParser(self)
        self.data_received(b"\r\n".join([*lines, b"", rest]))


class AccessCheck:
    """Refuses unauthorized callers, and web pages that call from the user's browser."""

    def __init__(self, listen: Listen, options: NetworkOptions) -> None:
        self._origins = {origin.rstrip("/").lower().encode() for origin in options.allowed_origins}
        self._hosts = {h.lower() for h in (*options.allowed_hosts, *certified_names(listen.tls))}
        # A web page can point its own name at 127.0.0.1, which only the Host header reveals.
        self._checks_host = is_loopback(listen.address) and "*" not in self._hosts
        self._last_good_host: bytes | None = None

    def admits(self, exchange: Exchange) -> bool:
        """Whether the request may go on. If it may not, this has answered it."""
        host = exchange.headers.get(b"host")
        if self._checks_host and host is not None and host != self._last_good_host:
            if not self._is_own_host(name := host.decode("latin-1")):
                exchange.send_error(
                    403, f"Host '{name}' is not this machine; call localhost, or see --allow-host"
                )
                return False
            self._last_good_host = host
        origin = exchange.headers.get(b"origin")
        if origin is not None and not self._admits_origin(exchange, origin):
            return False
        if exchange.authorized or exchange.url.partition(b"?")[0] in OPEN_PATHS:
            return True
        if exchange.caller.admitted:
            exchange.extra_headers += b"WWW-Authenticate: Bearer\r\n"
            exchange.send_error(401, NO_TOKEN)
        else:
            exchange.send_error(403, NOT_OWNER)
        return False

    def _admits_origin(self, exchange: Exchange, origin: bytes) -> bool:
        if not self._origins & {origin, b"*"}:
            page = origin.decode("latin-1")
            exchange.send_error(403, f"pages from '{page}' may not call; see --allow-origin")
            return False
        exchange.extra_headers += (
            b"Access-Control-Allow-Origin: %s\r\nAccess-Control-Expose-Headers: *\r\n" % origin
        )
        if exchange.method == b"OPTIONS":
            # To a browser, * means every header but this one.
            exchange.send(200, headers=b"Access-Control-Allow-Headers: *, Authorization\r\n")
            return False
        return True

    def _is_own_host(self, authority: str) -> bool:
        try:
            name = urlsplit(f"//{authority}").hostname or ""
        except ValueError:
            return False
        # Clients are often told to call 0.0.0.0, which no page can own.
        return is_loopback(name) or name in ("", "0.0.0.0") or bool({name, authority} & self._hosts)


class LoopBridge:
    """Moves slow work from the event loop to a thread pool, and results from any thread back."""

    def __init__(self, loop: asyncio.AbstractEventLoop, pool: Executor) -> None:
        self.loop, self._pool = loop, pool
        self._mailbox = Mailbox()

    def post(self, callback: Callable[..., None], *arguments: Any) -> None:
        """Call this on the loop. The loop is woken once for all that is posted meanwhile."""
        if self._mailbox.put(callback, arguments):
            with contextlib.suppress(RuntimeError):  # the server has stopped
                self.loop.call_soon_threadsafe(self._mailbox.deliver)

    def run(self, exchange: Exchange, work: Callable[[], _T], then: Callable[[_T], None]) -> None:
        """Do `work` on the pool and call `then` with its result, or answer with its error."""
        # If the client leaves before there is a request to cancel, this one is cancelled instead.
        placeholder = exchange.inference = InferRequest("", None, {})

        def finish(outcome: Future[_T]) -> None:
            if error := outcome.exception():
                return exchange.send_failure(error)
            then(outcome.result())
            if placeholder.cancelled and exchange.inference:
                exchange.inference.cancelled = True

        self._pool.submit(work).add_done_callback(partial(self.post, finish))

    def decode(
        self, exchange: Exchange, work: Callable[[], _T], then: Callable[[_T], None]
    ) -> None:
        """As `run`, but a small body is decoded at once, on the loop."""
        if len(exchange.body) > LARGE_BYTES:
            self.run(exchange, work, then)
        else:
            then(work())

    def reply(
        self,
        exchange: Exchange,
        outputs: Tensors,
        encode: Callable[..., Reply],
        *arguments: Any,
        raw: bool = False,
    ) -> None:
        """Send what `encode` makes of the outputs. Large outputs are encoded on the pool.

        With `raw`, numbers are sent as they are, so only strings count.
        """
        elements = 0
        for array in outputs.values():  # quicker than `sum`
            if not raw or array.dtype.hasobject:
                elements += array.size
        if elements > _MANY_ELEMENTS:
            return self.run(
                exchange, partial(encode, *arguments), lambda reply: exchange.send(200, *reply)
            )
        try:
            parts, headers = encode(*arguments)
        except Exception as error:
            return exchange.send_failure(error)
        return exchange.send(200, parts, headers)
