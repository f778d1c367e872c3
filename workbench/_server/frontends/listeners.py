"""Starts and stops the HTTP, gRPC and metrics listeners, and accepts their connections."""

import asyncio
import contextlib
import logging
import socket
import ssl
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil

from workbench._base import forks, open_files
from workbench._base.accounts import TRUSTED, Caller, OwnerCheck
from workbench._base.allocator import keep_freed_memory
from workbench._server.frontends import credentials
from workbench._server.frontends.grpc_server import GrpcServer
from workbench._server.frontends.grpc_service import GrpcService
from workbench._server.frontends.http_connection import (
    JSON_TYPE,
    AccessCheck,
    Connection,
    Exchange,
    LoopBridge,
    error_body,
)
from workbench._server.frontends.http_routes import HttpRoutes
from workbench._server.frontends.metrics import Metrics
from workbench._server.frontends.operations import LogSettings, Operations
from workbench._server.runtime.cpu_affinity import unpin
from workbench._server.runtime.dispatcher import reduce_timer_slack
from workbench._server.runtime.runtime import Runtime
from workbench._triton.network import (
    Listen,
    NetworkOptions,
    Tls,
    exposure_warning,
    is_loopback,
    open_listener,
    url_of,
)

if sys.platform == "win32":
    from asyncio import new_event_loop
else:
    from uvloop import new_event_loop

_SLOW_GRPC_CALLS = 1024  # threads, started as they are needed, so that no probe waits for a load
_GRPC_OPTIONS = [
    ("grpc.so_reuseport", 0),  # or a second server would silently share the port
    ("grpc.max_send_message_length", -1),
    ("grpc.server.max_pending_requests", 100_000),
    ("grpc.server.max_pending_requests_hard_limit", 100_000),
]
_LAST_REPLIES_SECONDS = 2
_GRPC_CHECK_SECONDS = 1
_ACCEPTS_AT_ONCE = 64  # in one turn of the loop
_MAX_LINGERING, _LINGER_SECONDS = 4, 2  # refused connections that are not yet closed
_RETRY_SECONDS = 0.1
_log = logging.getLogger("workbench")


class Listeners:
    def __init__(
        self, runtime: Runtime, options: NetworkOptions, log_settings: LogSettings
    ) -> None:
        self.operations = Operations(runtime, options, log_settings)
        self.notices: list[str] = []
        self._options = options
        self._connections: set[Connection] = set()
        self._acceptors: list[_Acceptor] = []
        self._owner_checks: dict[str, OwnerCheck] = {}
        self._grpc: GrpcServer | None = None
        self._grpc_watch: asyncio.Task[None] | None = None
        self._grpc_pool = ThreadPoolExecutor(_SLOW_GRPC_CALLS, "workbench-grpc-slow", unpin)
        self._slow_pool = ThreadPoolExecutor(32, "workbench-http-slow", unpin)
        wanted = {"HTTP": options.http, "gRPC": options.grpc, "metrics": options.metrics}
        self._tls = {
            service: credentials.http_context(listen.tls)
            for service, listen in wanted.items()
            if listen and listen.tls
        }
        open_files.raise_limit()
        keep_freed_memory()
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self._release)
            sockets = {
                service: on_failure.enter_context(open_listener(service, listen, self.notices))
                for service, listen in wanted.items()
                if listen
            }
            self.urls = {service: url_of(listener) for service, listener in sockets.items()}
            for service, listener in sockets.items():
                forks.withhold_address(self, *listener.getsockname()[:2])
                self._add_owner_check(service, listener, wanted[service])
            if options.grpc:
                self._start_grpc(sockets.pop("gRPC"), options.grpc.tls)
            on_failure.pop_all()
        if warning := exposure_warning(options):
            self.notices.append(warning)
        self._loop: asyncio.AbstractEventLoop = new_event_loop()
        self._loop.set_exception_handler(
            lambda _, context: _log.error(context["message"], exc_info=context.get("exception"))
        )
        self._thread = threading.Thread(
            target=self._loop.run_forever, name="workbench-http", daemon=True
        )
        self._loop.call_soon(reduce_timer_slack)
        self._thread.start()
        asyncio.run_coroutine_threadsafe(self._start_http(sockets), self._loop).result()

    def _add_owner_check(
        self, service: str, listener: socket.socket, listen: Listen | None
    ) -> None:
        options, address = self._options, listener.getsockname()[:2]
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

    def _start_grpc(self, listener: socket.socket, tls: Tls | None) -> None:
        forks.claim_grpc()
        # gRPC binds for itself. Binding the port first spares users its log of a failed bind.
        url, self._grpc_port = url_of(listener), listener.getsockname()[1]
        listener.close()
        service = GrpcService(self.operations, self._owner_checks.get("gRPC"))
        options, self._grpc_most = self._options, open_files.allot(self)
        limits = [
            ("grpc.max_allowed_incoming_connections", self._grpc_most),
            ("grpc.max_receive_message_length", options.max_grpc_bytes),
            ("grpc.max_metadata_size", options.max_header_bytes),
            ("grpc.absolute_max_metadata_size", options.max_header_bytes),
        ]
        self._grpc = GrpcServer(
            url,
            credentials.grpc_credentials(tls) if tls else None,
            _GRPC_OPTIONS + limits,
            self._grpc_pool,
            service.handle,
            service.intake,
        )

    async def _start_http(self, sockets: dict[str, socket.socket]) -> None:
        options = self._options
        handlers: dict[str, Callable[[Exchange], None]] = {}
        if options.http:
            access, bridge = (
                AccessCheck(options.http, options),
                LoopBridge(self._loop, self._slow_pool),
            )
            handlers["HTTP"] = HttpRoutes(self.operations, access, bridge).handle
        if options.metrics:
            metrics = Metrics(self.operations.runtime, options.cpu_metrics, options.gpu_metrics)
            handlers["metrics"] = partial(
                _send_metrics, metrics, AccessCheck(options.metrics, options)
            )
        for service, handle in handlers.items():
            connect = partial(Connection, handle, options, self._connections)
            tls, owner_check = self._tls.get(service), self._owner_checks.get(service)
            self._acceptors.append(
                _Acceptor(sockets[service], connect, tls, owner_check, self._note)
            )
        if options.stall_seconds:
            self._end_stalled_connections()
        if self._grpc and sys.platform != "win32":
            self._grpc_watch = self._loop.create_task(self._note_when_grpc_is_full())

    async def _note_when_grpc_is_full(self) -> None:
        """gRPC closes the connections past its cap, and tells neither them nor us why."""
        process, most = psutil.Process(), self._grpc_most
        while True:
            await asyncio.sleep(_GRPC_CHECK_SECONDS)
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
        deadline = time.monotonic() + _LAST_REPLIES_SECONDS
        if self._grpc:
            self._grpc.begin_shutdown()
        asyncio.run_coroutine_threadsafe(self._stop_http(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        if self._grpc:
            self._grpc.join(deadline)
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


def _send_metrics(metrics: Metrics, access: AccessCheck, exchange: Exchange) -> None:
    if not access.admits(exchange):
        return
    if exchange.url.partition(b"?")[0].rstrip(b"/") != b"/metrics":
        exchange.send_error(404, "Not Found: this port serves only /metrics")
    elif exchange.method != b"GET":
        exchange.send_error(405, "Method Not Allowed; use GET")
    else:
        exchange.send(200, [metrics.render()], b"Content-Type: text/plain; charset=utf-8\r\n")


class _Acceptor:
    """Accepts the connections of one HTTP port, on the event loop.

    The loop's own server shows a connection only after its TLS handshake. That is too late to keep
    idle connections from using up the process's open files.
    """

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
        """Stop accepting. Connections that are already open stay open."""
        self._accepting.cancel()
        await asyncio.wait([self._accepting])
        for accepted in self._opening.values():
            with contextlib.suppress(OSError):
                accepted.shutdown(socket.SHUT_RDWR)  # which fails its handshake
        await asyncio.gather(*self._opening)
        for each in (self._listener, *self._lingering):
            each.close()

    async def _accept(self) -> None:
        while True:
            try:
                self._admit(*await self._loop.sock_accept(self._listener))
                for _ in range(_ACCEPTS_AT_ONCE):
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
        with contextlib.suppress(OSError):
            if not self._tls:
                accepted.send(b"%bContent-Length: %d\r\n\r\n%b" % (head, len(body), body))
            accepted.shutdown(socket.SHUT_WR)
        # Closing at once would reset a client that is still sending, and it might miss why.
        self._loop.call_later(_LINGER_SECONDS, accepted.close)
        self._lingering.append(accepted)
        if len(self._lingering) > _MAX_LINGERING:
            self._lingering.popleft().close()
