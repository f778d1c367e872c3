"""gRPC calls, driven by one thread that polls grpcio's completion queue.

grpcio's public server gives each call a thread, which costs several times what a small model does.
This uses the private layer beneath it, so gRPC's core still does HTTP/2, TLS, compression,
deadlines and limits. Everything here runs on the polling thread, except `Call.post` and
`Call.post_last`.
"""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future
from functools import partial
from time import perf_counter_ns
from typing import Any, TypeVar

import grpc
from grpc._cython import cygrpc

from workbench._base.errors import UnavailableError
from workbench._server.frontends.intake import Intake
from workbench._server.frontends.mailbox import Mailbox
from workbench._server.runtime.dispatcher import reduce_timer_slack

_OFFERED_CALLS = 64  # how many new calls gRPC may hand over before we have looked at one
_MAX_DETAILS = 2400  # bytes, each escaped as up to three; clients drop trailers past 8 KB
_NO_EVENT = cygrpc.CompletionType.queue_timeout
_log = logging.getLogger("workbench")
_T = TypeVar("_T")


class Call:
    """One call of either kind. Once it has ended, its methods do nothing."""

    __slots__ = ("_began_reply", "_handle", "_server", "metadata", "method", "on_cancel")

    def __init__(self, server: "GrpcServer", event: Any) -> None:
        self._server, self._handle = server, event.call
        self.method: bytes = event.call_details.method
        self.metadata: Sequence[tuple[str, str | bytes]] = event.invocation_metadata
        self.on_cancel: Callable[[], None] | None = None
        self._began_reply = False
        server.open_calls += 1
        event.call.start_server_batch((cygrpc.ReceiveCloseOnServerOperation(0),), self._closed)

    @property
    def active(self) -> bool:
        return self._handle is not None

    @property
    def alone(self) -> bool:
        """Whether no other call is open."""
        return self._server.open_calls == 1

    def peer(self) -> bytes:
        return self._handle.peer() if self._handle else b""

    def receive(self, then: Callable[[bytes | None], None]) -> None:
        """Ask for the next message. `then` gets None if there are no more."""
        receiving = cygrpc.ReceiveMessageOperation(0)
        self._start((receiving,), lambda _: then(receiving.message()))

    def send(self, message: bytes, then: Callable[[], None]) -> None:
        """Send one message of a stream. The next must wait for `then`."""
        operations = [*self._begin_reply(), cygrpc.SendMessageOperation(message, 0)]
        self._start(operations, lambda _: then())

    def finish(self, message: bytes | None, code: str = "OK", details: str = "") -> None:
        """End the call with a status, after a last message if there is one."""
        operations = self._begin_reply()
        if message is not None:
            operations.append(cygrpc.SendMessageOperation(message, 0))
        if details:
            details = details.encode(errors="replace")[:_MAX_DETAILS].decode(errors="ignore")
        number = grpc.StatusCode[code].value[0] if code != "OK" else 0
        operations.append(cygrpc.SendStatusFromServerOperation(None, number, details, 0))
        handle, self._handle, self.on_cancel = self._handle, None, None
        if handle:
            handle.start_server_batch(operations, None)

    def post(self, callback: Callable[..., None], *arguments: Any) -> None:
        """From any thread: have the polling thread call this, unless the call has ended."""
        mailbox = self._server.mailbox
        if (handle := self._handle) and mailbox.put(callback, arguments):
            # An empty batch completes at once, which wakes the thread.
            handle.start_server_batch((), lambda _: mailbox.deliver())

    def post_last(self, callback: Callable[..., None], *arguments: Any) -> None:
        """As `post`, for a callback that only finishes the call.

        With no other call to wait for this thread, it is quicker to do that here than to wake one.
        """
        if self._handle and self.alone:
            callback(*arguments)
        else:
            self.post(callback, *arguments)

    def run(self, work: Callable[[], _T], then: Callable[[Future[_T]], None]) -> None:
        """Do slow `work` on the pool, and hand its outcome to `then`."""
        self._server.pool.submit(work).add_done_callback(partial(self.post, then))

    def _begin_reply(self) -> list[Any]:
        began, self._began_reply = self._began_reply, True
        return [] if began else [cygrpc.SendInitialMetadataOperation(None, 0)]

    def _start(self, operations: Sequence[Any], then: Callable[[Any], None]) -> None:
        if self._handle:
            self._handle.start_server_batch(operations, then)

    def _closed(self, event: Any) -> None:
        self._server.open_calls -= 1
        # gRPC cannot shut down while a handle is held, as one would be by a model that hangs.
        on_cancel, self._handle, self.on_cancel = self.on_cancel, None, None
        if on_cancel:
            on_cancel()


class GrpcServer:
    """Hands each new call to `handle`, and empties the intake whenever no event is waiting."""

    def __init__(
        self,
        address: str,
        credentials: grpc.ServerCredentials | None,
        options: Sequence[tuple[str, int]],
        pool: Executor,
        handle: Callable[[Call], None],
        intake: Intake,
    ) -> None:
        self.pool, self._handle, self._intake = pool, handle, intake
        self._queue, self._server = cygrpc.CompletionQueue(), cygrpc.Server(tuple(options), False)
        self._server.register_completion_queue(self._queue)
        secured = credentials and credentials._credentials  # type: ignore[attr-defined]
        if not self._server.add_http2_port(address.encode(), secured):
            raise UnavailableError(f"the gRPC port at {address} was just taken; try again")
        self.mailbox = Mailbox()
        self._offering = threading.Lock()  # no call may be asked for once shutdown has begun
        self._stopping = self._stopped = False
        self._offered = self.open_calls = 0
        self._server.start()
        for _ in range(_OFFERED_CALLS):
            self._offer()
        self._thread = threading.Thread(target=self._poll, name="workbench-grpc", daemon=True)
        self._thread.start()

    def begin_shutdown(self) -> None:
        """Take no new calls."""
        with self._offering:
            self._stopping = True
            self._server.shutdown(self._queue, self._shut_down)

    def join(self, deadline: float) -> None:
        """Wait for the open calls until this `time.monotonic`, and then cancel them."""
        self._thread.join(max(0, deadline - time.monotonic()))
        self._server.cancel_all_calls()
        self._thread.join()
        self._server.destroy()

    def _poll(self) -> None:
        reduce_timer_slack()
        poll, intake = self._queue.poll, self._intake
        while not self._stopped or self._offered:
            event = poll(0.0 if intake.held else None)
            try:
                if tag := event.tag:
                    tag(event)
                if intake.held and (
                    event.completion_type == _NO_EVENT or perf_counter_ns() > intake.due_ns
                ):
                    intake.submit()
            except Exception:  # the other calls must still be answered
                _log.exception("fault in a gRPC call")

    def _offer(self) -> None:
        with self._offering:
            if not self._stopping:
                self._offered += 1
                self._server.request_call(self._queue, self._queue, self._accept)

    def _accept(self, event: Any) -> None:
        self._offered -= 1
        self._offer()
        if event.success:
            self._handle(Call(self, event))

    def _shut_down(self, event: Any) -> None:
        self._stopped = True
