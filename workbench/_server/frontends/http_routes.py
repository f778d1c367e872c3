"""Which HTTP path does what, and how the routes that run a model pass a request on.

An infer request is decoded in `_Inference.infer`, handed to the runtime by `Intake.submit`,
and answered in `_Inference._reply`.
"""

import base64
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from time import perf_counter_ns
from typing import Any
from urllib.parse import unquote

from workbench._base.accounts import Caller
from workbench._base.errors import NotFoundError, RequestError, WorkbenchError, statuses
from workbench._server.frontends.backlog import Backlog
from workbench._server.frontends.headers import forward_headers
from workbench._server.frontends.http_connection import (
    JSON_TYPE,
    AccessCheck,
    Exchange,
    Handler,
    LoopBridge,
    Reply,
    error_body,
)
from workbench._server.frontends.intake import Intake
from workbench._server.frontends.operations import Operations
from workbench._server.frontends.v1.routes import V1Routes
from workbench._triton.messages import InferRequest, InferResponse
from workbench._triton.protocol import compression, generate, http_infer, json_values
from workbench._triton.protocol.limits import LARGE_BYTES

_NAME = "(?P<name>[^/]+)"
_MODEL = f"/v2/models/{_NAME}(?:/versions/(?P<version>[0-9]{{1,19}}))?"
_REGION = f"(?:/region/{_NAME})?"
_BINARY = b"Content-Type: application/octet-stream\r\nInference-Header-Content-Length: %d\r\n"
_EVENTS = b"Content-Type: text/event-stream; charset=utf-8\r\n"


@dataclass(frozen=True)
class _Call:
    name: str  # of the model or region in the path, if any
    version: int | None
    fields: dict[str, Any]  # the JSON body
    caller: Caller

    @property
    def parameters(self) -> dict[str, Any]:
        return json_values.read_parameters(self.fields, "the request")


class HttpRoutes:
    def __init__(self, operations: Operations, access: AccessCheck, bridge: LoopBridge) -> None:
        self._operations, self._access, self._bridge = operations, access, bridge
        self._routes = [
            (methods.encode().split(), re.compile(path), handler)
            for methods, path, handler in self._table()
        ]
        self._log_settings = operations.log_settings.values
        self._resolve = lru_cache(256)(self._match)

    def _table(self) -> list[tuple[str, str, Handler]]:
        ops, quick, slow = self._operations, self._quick, self._slow
        control, settings = self._control, self._settings
        inference, shared = _Inference(ops, self._bridge), ops.shared_memory
        repository = f"/v2/repository/models/{_NAME}"
        system, cuda = f"/v2/systemsharedmemory{_REGION}", f"/v2/cudasharedmemory{_REGION}"
        trace = f"(?:/v2|{_MODEL})/trace/setting"
        return [
            ("POST", f"{_MODEL}/infer", inference.infer),
            ("POST", f"{_MODEL}/generate", inference.generate),
            ("POST", f"{_MODEL}/generate_stream", inference.generate_stream),
            ("GET", "/v2/health/live", quick(lambda _: True)),
            ("GET", "/v2/health/ready", quick(lambda _: ops.runtime.ready)),
            ("GET", "/v2", quick(lambda _: ops.server_metadata())),
            ("GET", "/v2/models/stats", quick(lambda _: ops.statistics("", None))),
            ("GET", _MODEL, quick(lambda c: ops.model_metadata(c.name, c.version))),
            ("GET", f"{_MODEL}/ready", slow(lambda c: ops.model_ready(c.name, c.version))),
            ("GET", f"{_MODEL}/config", quick(lambda c: ops.model_config(c.name, c.version))),
            ("GET", f"{_MODEL}/stats", quick(lambda c: ops.statistics(c.name, c.version))),
            (
                "POST",
                "/v2/repository/index",
                slow(lambda c: ops.index(json_values.read_flag(c.fields, "ready"))),
            ),
            ("POST", f"{repository}/load", control(lambda c: ops.load(c.name, _with_files(c)))),
            ("POST", f"{repository}/unload", control(lambda c: ops.unload(c.name, c.parameters))),
            ("GET POST", trace, settings(lambda c: ops.trace_settings(c.name, c.fields))),
            ("GET POST", "/v2/logging", settings(lambda c: ops.log_settings.update(c.fields))),
            ("GET", f"{system}/status", quick(lambda c: shared.status(c.name))),
            ("POST", f"/v2/systemsharedmemory/region/{_NAME}/register", quick(self._register)),
            ("POST", f"{system}/unregister", quick(lambda c: shared.unregister(c.name))),
            # None can be registered, and clients that clean up first must not fail.
            ("GET", f"{cuda}/status", quick(lambda _: [])),
            ("POST", f"{cuda}/unregister", quick(lambda _: None)),
            ("POST", f"{cuda}/register", quick(lambda _: ops.register_cuda_memory())),
            *V1Routes(ops, self._bridge).table(),
        ]

    def handle(self, exchange: Exchange) -> None:
        exchange.logged = self._log_settings["log_verbose_level"]
        if not self._access.admits(exchange):
            return
        try:
            methods, handler, name, version = self._resolve(exchange.url)
            if exchange.method not in methods:
                allowed = b", ".join(methods)
                exchange.extra_headers += b"Allow: %s\r\n" % allowed
                exchange.send_error(405, f"Method Not Allowed; use {allowed.decode()}")
                return
            if (encoding := exchange.headers.get(b"content-encoding")) and exchange.body:
                limit = self._operations.options.max_input_bytes
                exchange.body = compression.decompress(
                    exchange.body, encoding.decode("latin-1"), limit
                )
            handler(exchange, name, version)
        except Exception as error:
            exchange.send_failure(error)

    def _match(self, url: bytes) -> tuple[list[bytes], Handler, str, int | None]:
        path = url.decode(errors="replace").partition("?")[0]
        for methods, pattern, handler in self._routes:
            if match := pattern.fullmatch(path):
                name, version = match.groupdict().get("name"), match.groupdict().get("version")
                return methods, handler, unquote(name or ""), int(version) if version else None
        raise NotFoundError(
            f"Not Found: no route {path[:200]}. A model is at /v1/models/NAME[/versions/NUMBER], "
            "followed by /metadata, :predict, :classify or :regress, and /v1/models lists them"
            if path.startswith("/v1")
            else f"Not Found: no route {path[:200]}. A model is at /v2/models/NAME, or "
            "/v2/models/NAME/versions/NUMBER, and POST /v2/repository/index lists the models"
        )

    def _quick(self, operation: Callable[[_Call], object]) -> Handler:
        def handle(exchange: Exchange, name: str, version: int | None) -> None:
            _send(exchange, operation(self._call(exchange, name, version)))

        return handle

    def _slow(self, operation: Callable[[_Call], object]) -> Handler:
        """For what reads the disk or waits, and so must not hold up the event loop."""

        def handle(exchange: Exchange, name: str, version: int | None) -> None:
            self._bridge.run(
                exchange,
                lambda: operation(self._call(exchange, name, version)),
                partial(_send, exchange),
            )

        return handle

    def _control(self, operation: Callable[[_Call], object]) -> Handler:
        def checked(call: _Call) -> object:
            call.caller.check_control()
            return operation(call)

        return self._slow(checked)

    def _settings(self, operation: Callable[[_Call], object]) -> Handler:
        """Any caller may read settings, but changing them is a control call."""
        read, change = self._quick(operation), self._control(operation)

        def handle(exchange: Exchange, name: str, version: int | None) -> None:
            (read if exchange.method == b"GET" else change)(exchange, name, version)

        return handle

    def _register(self, call: _Call) -> None:
        fields = call.fields
        self._operations.shared_memory.register(
            call.name, fields.get("key"), fields.get("offset", 0), fields.get("byte_size")
        )

    def _call(self, exchange: Exchange, name: str, version: int | None) -> _Call:
        has_fields = exchange.method == b"POST" and exchange.body.strip()
        fields = json_values.loads(exchange.body, self._operations.options) if has_fields else {}
        return _Call(name, version, fields, exchange.caller)


def _with_files(call: _Call) -> dict[str, Any]:
    try:
        return {
            key: base64.b64decode(str(value)) if key.startswith("file:") else value
            for key, value in call.parameters.items()
        }
    except ValueError as error:
        raise RequestError(f"an uploaded file is not base64: {error}") from None


def _send(exchange: Exchange, answer: object) -> None:
    if answer is None or isinstance(answer, bool):
        exchange.send(400 if answer is False else 200)
    else:
        exchange.send(200, [json_values.dumps(answer)])


@lru_cache(256)
def _json_length(header: bytes | None) -> int | None:
    if header is None:
        return None
    if not (header.strip().isdigit() and len(header) < 20):
        raise RequestError(
            "Inference-Header-Content-Length must be the JSON's length in bytes, got "
            f"'{header.decode('latin-1')}'"
        )
    return int(header)


def _failure_event(error: WorkbenchError) -> tuple[int, bytes]:
    return statuses(error)[0], error_body(str(error))


class _Inference:
    """The routes that run a model: infer, generate and generate_stream."""

    def __init__(self, operations: Operations, bridge: LoopBridge) -> None:
        self._runtime, self._bridge = operations.runtime, bridge
        self._shared, self._limits = operations.shared_memory, operations.options
        self._decoder = http_infer.Decoder(self._shared, self._limits)
        self._forwarding = operations.options.http_header_pattern
        self._intake = Intake(self._runtime)

    def infer(self, exchange: Exchange, model: str, version: int | None) -> None:
        header, body = exchange.headers.get(b"inference-header-content-length"), exchange.body
        # A copy holds the GIL on any thread, and on the pool it would take longer.
        if len(body) <= LARGE_BYTES or http_infer.is_only_copied(body, _json_length(header)):
            self._queue(exchange, self._decode(body, header, model, version))
        else:
            decode = partial(self._decode, body, header, model, version)
            self._bridge.run(exchange, decode, partial(self._queue, exchange))

    def _decode(
        self, body: bytes, header: bytes | None, model: str, version: int | None
    ) -> http_infer.Decoded:
        try:
            if (json_length := _json_length(header)) == 0:
                contract = self._runtime.route(model, version).contract
                return http_infer.decode_raw(contract, version, body, self._limits)
            return self._decoder.decode(model, version, body, json_length)
        except WorkbenchError:
            self._runtime.route(model, version)  # an unknown model is reported before a bad body
            raise

    def _queue(self, exchange: Exchange, decoded: http_infer.Decoded) -> None:
        decoded.request.reply_through(partial(self._bridge.post, self._reply, exchange, decoded))
        self._hold(exchange, decoded.request)

    def _hold(self, exchange: Exchange, request: InferRequest) -> None:
        request.received_ns = exchange.received_ns
        if self._forwarding:
            forward_headers(request, exchange.headers.items(), self._forwarding, self._limits.token)
        exchange.inference, exchange.body = request, b""
        self._intake.hold_on(self._bridge.loop, request, exchange.send_failure)

    def _reply(
        self, exchange: Exchange, decoded: http_infer.Decoded, response: InferResponse
    ) -> None:
        if response.error:
            return exchange.send_failure(response.error)
        encoding = compression.choose(exchange.headers.get(b"accept-encoding", b""))
        raw = decoded.only_binary and not encoding
        self._bridge.reply(
            exchange, response.outputs, self._encode, decoded, response, encoding, raw=raw
        )

    def _encode(
        self, decoded: http_infer.Decoded, response: InferResponse, encoding: str | None
    ) -> Reply:
        header, binaries = http_infer.encode(decoded, response, self._shared)
        parts, headers = [header, *binaries], _BINARY % len(header) if binaries else JSON_TYPE
        if encoding:
            parts = [compression.compress(b"".join(parts), encoding)]
            headers += b"Content-Encoding: %s\r\n" % encoding.encode()
        if trace := decoded.request.trace:
            trace.replied_ns = perf_counter_ns()
        return parts, headers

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
            backlog = Backlog(self._bridge.post, partial(send, request), exchange.unsent_bytes)
            request.reply_through(backlog.respond)
            request.is_backed_up = backlog.is_full
            self._hold(exchange, request)

        def send(request: InferRequest, response: InferResponse) -> None:
            if exchange.inference:  # or it has been answered, and the connection has moved on
                reply(exchange, request, response)

        contract = self._runtime.route(model, version).contract
        decode = partial(generate.decode, contract, version, exchange.body, self._limits)
        self._bridge.decode(exchange, decode, queue)

    def _reply_once(
        self,
        received: list[InferResponse],
        exchange: Exchange,
        request: InferRequest,
        response: InferResponse,
    ) -> None:
        if response.outputs or response.error:
            received.append(response)
        if not response.final and len(received) < 2:
            return None
        request.cancelled = not response.final  # the rest may never end
        if error := next((each.error for each in received if each.error), None):
            return exchange.send_failure(error)
        if len(received) != 1:
            return exchange.send_error(
                400,
                "generate expects model to produce exactly 1 response, use generate stream "
                "for model that generates various number of responses",
            )
        (only,) = received
        return self._bridge.reply(
            exchange, only.outputs, lambda: ([generate.encode(request, only)], JSON_TYPE)
        )

    def _send_event(
        self, exchange: Exchange, request: InferRequest, response: InferResponse
    ) -> None:
        status, event = _failure_event(response.error) if response.error else (200, b"")
        try:
            if response.outputs and not response.error:
                event = generate.encode(request, response)
        except WorkbenchError as error:
            status, event = _failure_event(error)
        if not exchange.streaming:  # the first response decides the status
            exchange.begin_stream(status, _EVENTS)
        if event:
            exchange.send_chunk(b"data: %s\n\n" % event)
        if response.final:
            exchange.send_chunk(b"")
