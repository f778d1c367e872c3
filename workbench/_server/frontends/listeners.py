"""Starts and stops a server's three listeners, on threads of their own."""

import asyncio
import contextlib
import logging
import socket
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import grpc
import psutil

from workbench._base import forks, open_files
from workbench._base.accounts import OwnerCheck
from workbench._base.errors import UnavailableError
from workbench._server.frontends import credentials, grpc_service
from workbench._server.frontends.acceptor import Acceptor
from workbench._server.frontends.guard import Guard
from workbench._server.frontends.http_connection import Connection, Exchange
from workbench._server.frontends.http_routes import HttpRoutes
from workbench._server.frontends.mailbox import Mailbox
from workbench._server.frontends.metrics import Metrics
from workbench._server.frontends.operations import Operations
from workbench._server.frontends.settings import LogSettings
from workbench._server.runtime import Runtime
from workbench._server.runtime.cpu_affinity import roam
from workbench._server.runtime.timers import sharpen_timers
from workbench._triton.network import (
    Listen,
    NetworkOptions,
    Tls,
    claim,
    exposure,
    is_loopback,
    url_of,
)

if sys.platform == "win32":
    from asyncio import new_event_loop
else:
    from uvloop import new_event_loop

_GRPC_CALLS_AT_ONCE = 1024  # threads, started as they are needed
_GRPC_OPTIONS = [
    ("grpc.so_reuseport", 0),  # or a second server would silently share the port
    ("grpc.max_send_message_length", -1),
    ("grpc.server.max_pending_requests", 100_000),
    ("grpc.server.max_pending_requests_hard_limit", 100_000),
]
_LAST_REPLIES_SECONDS = 2
_GRPC_LOOK_SECONDS = 1
_log = logging.getLogger("workbench")


class Listeners:
    def __init__(
        self, runtime: Runtime, options: NetworkOptions, log_settings: LogSettings
    ) -> None:
        self.operations = Operations(runtime, options, log_settings)
        self.notices: list[str] = []
        self._options = options
        self._connections: set[Connection] = set()
        self._acceptors: list[Acceptor] = []
        self._owner_checks: dict[str, OwnerCheck] = {}
        self._grpc: grpc.Server | None = None
        self._grpc_watch: asyncio.Task[None] | None = None
        self._grpc_pool = ThreadPoolExecutor(_GRPC_CALLS_AT_ONCE, "workbench-grpc", roam)
        self._slow_pool = ThreadPoolExecutor(32, "workbench-http-slow", roam)
        wanted = {"HTTP": options.http, "gRPC": options.grpc, "metrics": options.metrics}
        self._tls = {
            service: credentials.http_context(listen.tls)
            for service, listen in wanted.items()
            if listen and listen.tls
        }
        open_files.raise_limit()
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self._release)
            sockets = {
                service: on_failure.enter_context(claim(service, listen, self.notices))
                for service, listen in wanted.items()
                if listen
            }
            self.urls = {service: url_of(claimed) for service, claimed in sockets.items()}
            for service, claimed in sockets.items():
                forks.withhold_address(self, *claimed.getsockname()[:2])
                self._guard_from_other_accounts(service, claimed, wanted[service])
            if options.grpc:
                self._start_grpc(sockets.pop("gRPC"), options.grpc.tls)
            on_failure.pop_all()
        if warning := exposure(options):
            self.notices.append(warning)
        self._loop: asyncio.AbstractEventLoop = new_event_loop()
        self._loop.set_exception_handler(
            lambda _, context: _log.error(context["message"], exc_info=context.get("exception"))
        )
        self._thread = threading.Thread(
            target=self._loop.run_forever, name="workbench-http", daemon=True
        )
        self._loop.call_soon(sharpen_timers)
        self._thread.start()
        asyncio.run_coroutine_threadsafe(self._start_http(sockets), self._loop).result()

    def _guard_from_other_accounts(
        self, service: str, claimed: socket.socket, listen: Listen | None
    ) -> None:
        options, address = self._options, claimed.getsockname()[:2]
        has_credentials = options.token or (listen and listen.tls and listen.tls.client_ca)
        if options.allow_other_accounts or has_credentials or not is_loopback(address[0]):
            return
        check = self._owner_checks[service] = OwnerCheck(address, not options.open_inference)
        if sys.platform == "linux" and not (check.private or options.open_inference):
            self._note(
                "this system does not tell which account a connection is from, so the others on "
                "it can call the models; give the server a token to keep them out"
            )

    def _note(self, message: str) -> None:
        if (sentence := f"{message[0].upper()}{message[1:]}.") not in self.notices:
            self.notices.append(sentence)
            _log.warning("%s", message)

    def _start_grpc(self, claimed: socket.socket, tls: Tls | None) -> None:
        forks.claim_grpc()
        # gRPC binds for itself. Claiming the port first spares users its log of a failed bind.
        url, self._grpc_port = url_of(claimed), claimed.getsockname()[1]
        claimed.close()
        handlers = grpc_service.handlers(self.operations, self._owner_checks.get("gRPC"))
        options, self._grpc_most = self._options, open_files.promise(self)
        limits = [
            ("grpc.max_allowed_incoming_connections", self._grpc_most),
            ("grpc.max_receive_message_length", options.max_grpc_bytes),
            ("grpc.max_metadata_size", options.max_header_bytes),
            ("grpc.absolute_max_metadata_size", options.max_header_bytes),
        ]
        checks: list[grpc.ServerInterceptor] = (
            [credentials.TokenCheck(options.token)] if options.token else []
        )
        self._grpc = grpc.server(self._grpc_pool, handlers, checks, _GRPC_OPTIONS + limits)
        try:
            if tls:
                self._grpc.add_secure_port(url, credentials.grpc_credentials(tls))
            else:
                self._grpc.add_insecure_port(url)
        except RuntimeError:
            raise UnavailableError(f"the gRPC port at {url} was just taken; try again") from None
        self._grpc.start()

    async def _start_http(self, sockets: dict[str, socket.socket]) -> None:
        options = self._options
        handlers: dict[str, Callable[[Exchange], None]] = {}
        if options.http:
            guard, mailbox = Guard(options.http, options), Mailbox(self._loop)
            handlers["HTTP"] = HttpRoutes(self.operations, guard, mailbox, self._slow_pool).handle
        if options.metrics:
            metrics = Metrics(self.operations.runtime, options.cpu_metrics, options.gpu_metrics)
            handlers["metrics"] = partial(_send_metrics, metrics, Guard(options.metrics, options))
        for service, handle in handlers.items():
            connect = partial(Connection, handle, options, self._connections)
            tls, owner_check = self._tls.get(service), self._owner_checks.get(service)
            self._acceptors.append(
                Acceptor(sockets[service], connect, tls, owner_check, self._note)
            )
        if options.stall_seconds:
            self._end_stalled_connections()
        if self._grpc and sys.platform != "win32":
            self._grpc_watch = self._loop.create_task(self._note_when_grpc_is_full())

    async def _note_when_grpc_is_full(self) -> None:
        """gRPC closes the connections past its cap, and tells neither them nor us why."""
        process, most = psutil.Process(), self._grpc_most
        while True:
            await asyncio.sleep(_GRPC_LOOK_SECONDS)
            with contextlib.suppress(OSError, psutil.Error):
                if process.num_fds() < most + len(self._connections):  # listing them is slow
                    continue
                listed = await self._loop.run_in_executor(self._slow_pool, process.net_connections)
                if [each.laddr[1] for each in listed if each.raddr].count(self._grpc_port) >= most:
                    break
        self._note(open_files.refusal(f"than {most} gRPC connections"))

    def _end_stalled_connections(self) -> None:
        seconds = self._options.stall_seconds
        self._loop.call_later(max(seconds / 10, 0.01), self._end_stalled_connections)
        for connection in list(self._connections):
            connection.end_if_stalled(seconds)

    def stop(self) -> None:
        """Call this once the runtime has drained; replies on their way still go out."""
        grpc_stopped = self._grpc.stop(_LAST_REPLIES_SECONDS) if self._grpc else None
        asyncio.run_coroutine_threadsafe(self._stop_http(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        if grpc_stopped:
            grpc_stopped.wait()
        self._grpc_pool.shutdown()
        self._slow_pool.shutdown()
        self.operations.shared_memory.close()
        self._release()

    def _release(self) -> None:
        for check in self._owner_checks.values():
            check.close()
        forks.release_addresses(self)
        open_files.release(self)

    async def _stop_http(self) -> None:
        if self._grpc_watch:
            self._grpc_watch.cancel()
        for acceptor in self._acceptors:
            await acceptor.close()
        deadline = self._loop.time() + _LAST_REPLIES_SECONDS
        while any(each.busy for each in self._connections) and self._loop.time() < deadline:
            await asyncio.sleep(0.01)
        for connection in list(self._connections):
            connection.abort()
        await asyncio.sleep(0)


def _send_metrics(metrics: Metrics, guard: Guard, exchange: Exchange) -> None:
    if not guard.admits(exchange):
        return
    if exchange.url.partition(b"?")[0].rstrip(b"/") != b"/metrics":
        exchange.send_error(404, "Not Found: this port serves only /metrics")
    elif exchange.method != b"GET":
        exchange.send_error(405, "Method Not Allowed; use GET")
    else:
        exchange.send(200, [metrics.render()], b"Content-Type: text/plain; charset=utf-8\r\n")
