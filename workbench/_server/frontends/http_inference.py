"""The HTTP routes that run a model: infer, generate and generate_stream."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import Executor, Future
from functools import lru_cache, partial
from time import perf_counter_ns
from typing import TypeVar

from workbench._base.errors import RequestError, WorkbenchError, statuses
from workbench._server.frontends.http_connection import JSON_TYPE, Exchange, error_body
from workbench._server.frontends.mailbox import Mailbox
from workbench._server.frontends.operations import Operations
from workbench._server.runtime import Runtime, cpu_affinity
from workbench._triton.messages import InferRequest, InferResponse
from workbench._triton.protocol import compression, generate, http_infer
from workbench._triton.protocol.http_layouts import Layouts
from workbench._triton.protocol.limits import LARGE_BYTES
from workbench._triton.tensors import Tensors

_BINARY = b"Content-Type: application/octet-stream\r\nInference-Header-Content-Length: %d\r\n"
_EVENTS = b"Content-Type: text/event-stream; charset=utf-8\r\n"
_LONGEST_HOLD_NS = 2_000_000
_MANY_ELEMENTS = 250_000  # in a reply, which is then written away from the event loop
_log = logging.getLogger("workbench")
_T = TypeVar("_T")


def send_failure(exchange: Exchange, error: BaseException) -> None:
    if isinstance(error, WorkbenchError):
        exchange.send_error(statuses(error)[0], str(error))
    else:
        _log.error("fault while answering %r", exchange.url, exc_info=error)
        exchange.send_error(500, f"fault in the server: {type(error).__name__}: {error}")


@lru_cache(256)
def _json_length(header: bytes) -> int:
    if not (header.strip().isdigit() and len(header) < 20):
        raise RequestError(
            "Inference-Header-Content-Length must be the JSON's length in bytes, got "
            f"'{header.decode('latin-1')}'"
        )
    return int(header)


class Offloader:
    """Does slow work on the pool, and comes back to the event loop with the result."""

    def __init__(self, mailbox: Mailbox, pool: Executor) -> None:
        self._post, self._pool = mailbox.post, pool

    def run(self, exchange: Exchange, work: Callable[[], _T], then: Callable[[_T], None]) -> None:
        # It is marked if the client leaves before there is a request to mark.
        stand_in = exchange.inference = InferRequest("", None, {})

        def finish(outcome: Future[_T]) -> None:
            if error := outcome.exception():
                return send_failure(exchange, error)
            then(outcome.result())
            if stand_in.cancelled and exchange.inference:
                exchange.inference.cancelled = True

        self._pool.submit(work).add_done_callback(partial(self._post, finish))

    def decode(
        self, exchange: Exchange, work: Callable[[], _T], then: Callable[[_T], None]
    ) -> None:
        """A small body is decoded on the spot."""
        if len(exchange.body) > LARGE_BYTES:
            self.run(exchange, work, then)
        else:
            then(work())

    def reply(self, exchange: Exchange, outputs: Tensors, encode: Callable[[], bytes]) -> None:
        """Send the JSON that `encode` makes of the outputs. A few are encoded on the spot."""
        if _are_many(outputs):
            return self.run(exchange, encode, lambda body: exchange.send(200, [body]))
        try:
            body = encode()
        except Exception as error:
            return send_failure(exchange, error)
        return exchange.send(200, [body])


def _are_many(outputs: Tensors) -> bool:
    elements = 0
    for array in outputs.values():  # quicker than `sum`
        elements += array.size
    return elements > _MANY_ELEMENTS


class Intake:
    """Queues the requests of one turn of the event loop together, at its end.

    Queued one by one, each would wake an instance's thread to fight the loop for the GIL.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._held: list[tuple[Exchange, InferRequest]] = []
        self._due_ns = 0

    def add(self, exchange: Exchange, request: InferRequest) -> None:
        request.received_ns = exchange.received_ns
        exchange.inference, exchange.body = request, b""
        now = perf_counter_ns()
        if not self._held:
            self._due_ns = now + _LONGEST_HOLD_NS
            if self._runtime.options.pin_cpus:
                cpu_affinity.follow(now)
            asyncio.get_running_loop().call_soon(self._submit)
        self._held.append((exchange, request))
        if now > self._due_ns:  # large bodies make a long turn, and the instances would stand idle
            self._submit()

    def _submit(self) -> None:
        held, self._held = self._held, []
        for exchange, request in held:
            try:
                self._runtime.submit(request)
            except Exception as error:
                send_failure(exchange, error)


class HttpInference:
    def __init__(self, operations: Operations, mailbox: Mailbox, pool: Executor) -> None:
        self._runtime = operations.runtime
        self._shared = operations.shared_memory
        self._limits = operations.options
        self._layouts = Layouts(self._shared, self._limits)
        self._post = mailbox.post
        self._intake, self._offloader = Intake(operations.runtime), Offloader(mailbox, pool)

    def infer(self, exchange: Exchange, model: str, version: int | None) -> None:
        if len(exchange.body) > LARGE_BYTES:
            decode = partial(self._decode, exchange, model, version)
            self._offloader.run(exchange, decode, partial(self._queue, exchange))
        else:  # written out, since this is the path that is timed in microseconds
            self._queue(exchange, self._decode(exchange, model, version))

    def _decode(self, exchange: Exchange, model: str, version: int | None) -> http_infer.Decoded:
        length = exchange.headers.get(b"inference-header-content-length")
        try:
            json_length = None if length is None else _json_length(length)
            if json_length == 0:
                contract = self._runtime.route(model, version).contract
                return http_infer.decode_raw(contract, version, exchange.body, self._limits)
            return self._layouts.decode(model, version, exchange.body, json_length)
        except WorkbenchError:
            self._runtime.route(model, version)  # an unknown model is the first thing to tell
            raise

    def _queue(self, exchange: Exchange, decoded: http_infer.Decoded) -> None:
        decoded.request.respond = partial(self._post, self._reply, exchange, decoded)
        self._intake.add(exchange, decoded.request)

    def generate(self, exchange: Exchange, model: str, version: int | None) -> None:
        self._generate(exchange, model, version, partial(self._reply_once, []))

    def generate_stream(self, exchange: Exchange, model: str, version: int | None) -> None:
        self._generate(exchange, model, version, self._send_event)

    def _generate(
        self,
        exchange: Exchange,
        model: str,
        version: int | None,
        reply: Callable[[Exchange, InferRequest, InferResponse], None],
    ) -> None:
        def queue(request: InferRequest) -> None:
            request.streaming = True
            request.respond = partial(self._post, reply, exchange, request)
            self._intake.add(exchange, request)

        contract = self._runtime.route(model, version).contract
        decode = partial(generate.decode, contract, version, exchange.body, self._limits)
        self._offloader.decode(exchange, decode, queue)

    def _reply(
        self, exchange: Exchange, decoded: http_infer.Decoded, response: InferResponse
    ) -> None:
        del decoded.request.respond  # it refers back to the request, which would wait for the GC
        if response.error:
            return send_failure(exchange, response.error)
        if _are_many(response.outputs):
            encode = partial(self._encode, exchange, decoded, response)
            return self._offloader.run(exchange, encode, lambda made: exchange.send(200, *made))
        try:
            parts, headers = self._encode(exchange, decoded, response)
        except Exception as error:
            return send_failure(exchange, error)
        return exchange.send(200, parts, headers)

    def _encode(
        self, exchange: Exchange, decoded: http_infer.Decoded, response: InferResponse
    ) -> tuple[list[bytes], bytes]:
        """The parts of the body, and the headers."""
        header, binaries = http_infer.encode(decoded, response, self._shared)
        parts, headers = [header, *binaries], _BINARY % len(header) if binaries else JSON_TYPE
        accepted = exchange.headers.get(b"accept-encoding")
        if accepted and (encoding := compression.choose(accepted.decode("latin-1"))):
            parts = [compression.compress(b"".join(parts), encoding)]
            headers += b"Content-Encoding: %s\r\n" % encoding.encode()
        if trace := decoded.request.trace:
            trace.replied_ns = perf_counter_ns()
        return parts, headers

    def _reply_once(
        self,
        received: list[InferResponse],
        exchange: Exchange,
        request: InferRequest,
        response: InferResponse,
    ) -> None:
        if response.outputs or response.error:
            received.append(response)
        if not response.final:
            return None
        try:
            if error := next((each.error for each in received if each.error), None):
                raise error
            if len(received) != 1:
                raise RequestError(
                    "generate expects model to produce exactly 1 response, use generate stream "
                    "for model that generates various number of responses"
                )
        except Exception as error:
            return send_failure(exchange, error)
        encode = partial(generate.encode, request, received[0])
        self._offloader.reply(exchange, received[0].outputs, encode)

    def _send_event(
        self, exchange: Exchange, request: InferRequest, response: InferResponse
    ) -> None:
        try:
            if response.error:
                raise response.error
            status, event = 200, generate.encode(request, response) if response.outputs else b""
        except WorkbenchError as error:
            status, event = statuses(error)[0], error_body(str(error))
        if not exchange.streaming:  # the first response decides the status
            exchange.begin_stream(status, _EVENTS)
        if event:
            exchange.send_chunk(b"data: %s\n\n" % event)
        if response.final:
            exchange.send_chunk(b"")
