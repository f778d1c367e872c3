"""`process=True`: a `ServerCore` in a child process. Each call is one message there and one back.

The kernel sends (call id, whether from its main thread, pickled call), or (call id, True, None) to
interrupt that call. The server sends (call id, pickled reply), or a log record. A call from the
kernel's main thread runs on the server's main thread, so that an interrupt can reach it.
"""

import logging
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from itertools import count
from logging.handlers import QueueHandler
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from workbench._base.channel import Channel
from workbench._base.child_process import (
    EXIT_SECONDS,
    ChildProcess,
    report_crashes,
    start_thread,
)
from workbench._base.collector import collect_less_often
from workbench._base.errors import UnavailableError, WorkbenchError
from workbench._base.files import TemporaryFolder
from workbench._models.loading.options import RuntimeOptions
from workbench._server.core import ServerCore
from workbench._server.pickling import pack, unpack
from workbench._triton.network import NetworkOptions

STOPPED = "this server is stopped; start another with wb.serve()"

_STOP_SECONDS = 15  # beyond the drain, before a process that does not answer is killed
_FINISH_SECONDS = 0.2  # for a call to end by itself before it is interrupted
_UNWIND_SECONDS = 2  # for an interrupted call to clean up
_log = logging.getLogger("workbench")


class ServerProcess:
    """The kernel's side. It has the methods of `ServerCore`, and calls them in the child."""

    def __init__(
        self, repositories: Sequence[Path], options: RuntimeOptions, network: NetworkOptions
    ) -> None:
        self.ended = ""  # why the process has gone, once it has
        self._stop_seconds = options.drain_seconds + _STOP_SECONDS
        self._stopping = False
        self._ids = count(1)
        self._waiting: dict[int, Future[bytes | None]] = {}
        self._temporary = TemporaryFolder("workbench-")
        # The notebook's folder comes last, so that a random.py there replaces nothing.
        path = [str(each) for each in sys.path if each not in ("", str(Path.cwd()))]
        self._child = ChildProcess(
            __name__,
            str(_log.getEffectiveLevel()),
            str(self._temporary.path),
            path=[*path, ""],
            on_line=partial(_log.info, "%s"),
        )
        self._outbox: SimpleQueue[Any] = SimpleQueue()
        self._sender = start_thread(_send_all, self._outbox, self._child.channels[0])
        self._receiver = start_thread(self._receive_all)
        try:
            self._call("start", repositories, options, network)
        except BaseException:
            self._kill()
            raise

    def __getattr__(self, method: str) -> Callable[..., Any]:
        if method.startswith("_") or not hasattr(ServerCore, method):
            raise AttributeError(method)
        return partial(self._call, method)

    def stop(self) -> None:
        """Stop the server, and end its process even if it does not answer in time."""
        self._stopping = True
        timer = threading.Timer(self._stop_seconds, self._child.kill)
        timer.daemon = True
        timer.start()
        try:
            self._call("stop")
        except Exception:
            if not self.ended:
                raise
        finally:
            timer.cancel()
            self._kill()

    def _call(self, method: str, /, *arguments: Any, **keywords: Any) -> Any:
        call_id, reply = next(self._ids), Future[bytes | None]()
        is_main = threading.current_thread() is threading.main_thread()
        self._waiting[call_id] = reply
        try:
            if not self.ended:
                self._outbox.put((call_id, is_main, pack((method, arguments, keywords))))
                reply.result()
        except KeyboardInterrupt:
            if not wait([reply], _FINISH_SECONDS).done:
                self._outbox.put((call_id, True, None))
                wait([reply], _UNWIND_SECONDS)
            raise
        finally:
            self._waiting.pop(call_id, None)
        if not (reply.done() and (pickled := reply.result())):
            raise UnavailableError(self.ended)
        succeeded, value = unpack(pickled)
        if succeeded:
            return value
        raise value

    def _receive_all(self) -> None:
        with suppress(EOFError):
            while True:
                self._deliver(self._child.channels[0].receive())
        self._child.close(EXIT_SECONDS)
        self._temporary.remove()
        crash = self._child.describe_exit("start another with wb.serve(process=True)")
        self.ended = STOPPED if self._stopping else f"the server's process {crash}"
        self._outbox.put(None)
        self._sender.join()
        for call_id in self._waiting.copy():
            self._deliver((call_id, None))

    def _deliver(self, message: logging.LogRecord | tuple[int, bytes | None]) -> None:
        if isinstance(message, logging.LogRecord):
            _log.handle(message)
        elif reply := self._waiting.pop(message[0], None):
            reply.set_result(message[1])

    def _kill(self) -> None:
        self._child.kill()
        self._receiver.join()


class _CallHandler:
    """The child's side. The first call is "start", with the arguments of `ServerCore`."""

    def __init__(self) -> None:
        self.outbox: SimpleQueue[Any] = SimpleQueue()
        self._core: ServerCore | None = None
        self._main_calls: SimpleQueue[tuple[int, bytes]] = SimpleQueue()
        self._running_id = self._interrupted_id = 0  # of calls on the main thread

    def serve_forever(self, channel: Channel) -> None:
        signal.signal(signal.SIGINT, self._interrupt)
        start_thread(_send_all, self.outbox, channel)
        start_thread(self._receive_all, channel)
        while True:
            self._answer(*self._main_calls.get())

    def _receive_all(self, channel: Channel) -> None:
        with suppress(EOFError):
            while True:
                self._dispatch(*channel.receive())

    def _dispatch(self, call_id: int, is_main: bool, pickled: bytes | None) -> None:
        if pickled is None:
            self._interrupted_id = call_id
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
        elif is_main:
            self._main_calls.put((call_id, pickled))
        else:
            start_thread(self._answer, call_id, pickled)

    def _interrupt(self, *_: object) -> None:
        if self._running_id and self._running_id == self._interrupted_id:
            self._running_id = 0
            raise KeyboardInterrupt

    def _answer(self, call_id: int, pickled: bytes) -> None:
        try:
            reply = pack((True, self._run(call_id, *unpack(pickled))))
        except BaseException as error:
            if not isinstance(error, WorkbenchError | KeyboardInterrupt):
                error.add_note(f"In the server's process:\n{traceback.format_exc()}")
            try:
                reply = pack((False, error))
            except Exception:  # it cannot be pickled
                reply = pack((False, RuntimeError(repr(error))))
        self.outbox.put((call_id, reply))

    def _run(self, call_id: int, method: str, arguments: Any, keywords: Any) -> Any:
        if method == "start":
            self._core = ServerCore(*arguments)
            return None
        if threading.current_thread() is not threading.main_thread():
            return getattr(self._core, method)(*arguments, **keywords)
        try:
            self._running_id = call_id
            return getattr(self._core, method)(*arguments, **keywords)
        finally:
            self._running_id = 0


def main(channel: Channel, log_level: str, temporary_folder: str) -> None:
    report_crashes(all_threads=False)
    collect_less_often()
    TemporaryFolder.default_parent = temporary_folder
    handler = _CallHandler()
    _log.setLevel(int(log_level))
    _log.addHandler(QueueHandler(handler.outbox))
    handler.serve_forever(channel)


def _send_all(outbox: SimpleQueue[Any], channel: Channel) -> None:
    """Runs on a thread of its own, because an interrupt would cut a message in half."""
    with suppress(EOFError):
        while message := outbox.get():
            channel.send(message)
            del message
