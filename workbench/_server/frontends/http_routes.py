"""Which HTTP path does what."""

import base64
import re
from collections.abc import Callable
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any
from urllib.parse import unquote

from workbench._base.accounts import Caller
from workbench._base.errors import NotFoundError, RequestError
from workbench._server.frontends.guard import Guard
from workbench._server.frontends.http_connection import Exchange
from workbench._server.frontends.http_inference import HttpInference, send_failure
from workbench._server.frontends.mailbox import Mailbox
from workbench._server.frontends.operations import Operations
from workbench._server.frontends.v1 import V1Routes
from workbench._triton.protocol import compression, json_values

_NAME = "(?P<name>[^/]+)"
_MODEL = f"/v2/models/{_NAME}(?:/versions/(?P<version>[0-9]{{1,19}}))?"
_REGION = f"(?:/region/{_NAME})?"

Handler = Callable[[Exchange, str, int | None], None]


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
    def __init__(
        self, operations: Operations, guard: Guard, mailbox: Mailbox, pool: Executor
    ) -> None:
        self._operations, self._guard, self._mailbox, self._pool = operations, guard, mailbox, pool
        self._routes = [
            (methods.encode().split(), re.compile(path), handler)
            for methods, path, handler in self._table()
        ]
        self._log_settings = operations.log_settings.values
        self._resolve = lru_cache(256)(self._match)

    def _table(self) -> list[tuple[str, str, Handler]]:
        ops, quick, slow = self._operations, self._quick, self._slow
        control, settings = self._control, self._settings
        inference, shared = HttpInference(ops, self._mailbox, self._pool), ops.shared_memory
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
            ("GET", f"{_MODEL}/ready", quick(lambda c: ops.model_ready(c.name, c.version))),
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
            *V1Routes(ops, self._mailbox, self._pool).table(),
        ]

    def handle(self, exchange: Exchange) -> None:
        exchange.logged = self._log_settings["log_verbose_level"]
        if not self._guard.admits(exchange):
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
            send_failure(exchange, error)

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
            future = self._pool.submit(lambda: operation(self._call(exchange, name, version)))
            future.add_done_callback(partial(self._mailbox.post, _send_outcome, exchange))

        return handle

    def _control(self, operation: Callable[[_Call], object]) -> Handler:
        def checked(call: _Call) -> object:
            call.caller.check_control()
            return operation(call)

        return self._slow(checked)

    def _settings(self, operation: Callable[[_Call], object]) -> Handler:
        """Reading them is no control call."""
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


def _send_outcome(exchange: Exchange, outcome: Future[object]) -> None:
    if error := outcome.exception():
        send_failure(exchange, error)
    else:
        _send(exchange, outcome.result())
