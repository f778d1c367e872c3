"""The HTTP routes that run a model: infer, generate and generate_stream."""

import asyncio
import logging
from functools import lru_cache, partial
from time import perf_counter_ns

from workbench._errors import RequestError, WorkbenchError, statuses
from workbench._frontends.http_connection import JSON_TYPE, Exchange, error_body
from workbench._frontends.mailbox import Mailbox
from workbench._frontends.operations import Operations
from workbench._messages import InferRequest, InferResponse
from workbench._protocol import compression, generate, http_infer
from workbench._protocol.http_layouts import Layouts
from workbench._runtime import Runtime, cores

_BINARY = b"Content-Type: application/octet-stream\r\nInference-Header-Content-Length: %d\r\n"
_EVENTS = b"Content-Type: text/event-stream; charset=utf-8\r\n"
_LONGEST_HOLD_NS = 2_000_000
_log = logging.getLogger("workbench")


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
            cores.follow(now)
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
    def __init__(self, operations: Operations, mailbox: Mailbox) -> None:
        self._runtime = operations.runtime
        self._shared = operations.shared_memory
        self._limits = operations.options
        self._layouts = Layouts(self._shared, self._limits)
        self._post = mailbox.post
        self._intake = Intake(operations.runtime)

    def infer(self, exchange: Exchange, model: str, version: int | None) -> None:
        length = exchange.headers.get(b"inference-header-content-length")
        try:
            json_length = None if length is None else _json_length(length)
            if json_length == 0:
                contract = self._runtime.route(model, version).contract
                decoded = http_infer.decode_raw(contract, version, exchange.body, self._limits)
            else:
                decoded = self._layouts.decode(model, version, exchange.body, json_length)
        except WorkbenchError:
            self._runtime.route(model, version)  # an unknown model is the first thing to tell
            raise
        decoded.request.respond = partial(self._post, self._reply, exchange, decoded)
        self._intake.add(exchange, decoded.request)

    def generate(self, exchange: Exchange, model: str, version: int | None) -> None:
        request = self._generate_request(exchange, model, version)
        received: list[InferResponse] = []
        request.respond = partial(self._post, self._reply_once, exchange, request, received)
        self._intake.add(exchange, request)

    def generate_stream(self, exchange: Exchange, model: str, version: int | None) -> None:
        request = self._generate_request(exchange, model, version)
        request.respond = partial(self._post, self._send_event, exchange, request)
        self._intake.add(exchange, request)

    def _generate_request(
        self, exchange: Exchange, model: str, version: int | None
    ) -> InferRequest:
        contract = self._runtime.route(model, version).contract
        request = generate.decode(contract, version, exchange.body, self._limits)
        request.streaming = True
        return request

    def _reply(
        self, exchange: Exchange, decoded: http_infer.Decoded, response: InferResponse
    ) -> None:
        request = decoded.request
        del request.respond  # it refers back to the request, which would then wait for the GC
        if response.error:
            return send_failure(exchange, response.error)
        try:
            header, binaries = http_infer.encode(decoded, response, self._shared)
        except Exception as error:
            return send_failure(exchange, error)
        parts, headers = [header, *binaries], _BINARY % len(header) if binaries else JSON_TYPE
        accepted = exchange.headers.get(b"accept-encoding")
        if accepted and (encoding := compression.choose(accepted.decode("latin-1"))):
            parts = [compression.compress(b"".join(parts), encoding)]
            headers += b"Content-Encoding: %s\r\n" % encoding.encode()
        if request.trace:
            request.trace.replied_ns = perf_counter_ns()
        return exchange.send(200, parts, headers)

    def _reply_once(
        self,
        exchange: Exchange,
        request: InferRequest,
        received: list[InferResponse],
        response: InferResponse,
    ) -> None:
        if response.outputs or response.error:
            received.append(response)
        if not response.final:
            return
        try:
            if error := next((each.error for each in received if each.error), None):
                raise error
            if len(received) != 1:
                raise RequestError(
                    "generate expects model to produce exactly 1 response, use generate stream "
                    "for model that generates various number of responses"
                )
            body = generate.encode(request, received[0])
        except Exception as error:
            send_failure(exchange, error)
        else:
            exchange.send(200, [body])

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
