"""`ServerCore`'s calls over a socket. Each is one message there and one back.

Only a connection's two threads touch the socket, because an interrupt would cut a message in half.
A call from the caller's main thread runs on the server's, so that an interrupt can reach it.
"""

import contextlib
import logging
import signal
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future, wait
from itertools import count
from logging.handlers import QueueHandler
from queue import SimpleQueue
from typing import Any

from workbench._base.errors import UnavailableError, WorkbenchError
from workbench._models.backends.python.channel import Channel
from workbench._server.core import ServerCore
from workbench._server.pickling import pack, unpack

_FINISH_SECONDS = 0.2  # for an interrupted call to end of itself
_UNWIND_SECONDS = 2
_log = logging.getLogger("workbench")


class _End:
    """Each message is a tuple whose first item names the `_on_` method that takes the rest."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._outbox: SimpleQueue[tuple[Any, ...] | None] = SimpleQueue()
        self._writer = _thread(self._write)
        self._reader = _thread(self._read)

    def _write(self) -> None:
        with contextlib.suppress(EOFError):
            while message := self._outbox.get():
                self._channel.send(message)
                del message

    def _read(self) -> None:
        with contextlib.suppress(EOFError):
            while True:
                kind, *details = self._channel.receive()
                getattr(self, f"_on_{kind}")(*details)
                del details
        self._on_end()

    def _on_end(self) -> None:
        raise NotImplementedError


class Caller(_End):
    """`bury` is called once the server's process has gone, and gives the words for later calls."""

    def __init__(self, channel: Channel, bury: Callable[[], str]) -> None:
        self.ended = ""
        self._bury = bury
        self._numbers = count(1)
        self._waiting: dict[int, Future[bytes | None]] = {}
        super().__init__(channel)

    def call(self, method: str, /, *arguments: Any, **keywords: Any) -> Any:
        number, reply = next(self._numbers), Future[bytes | None]()
        is_main = threading.current_thread() is threading.main_thread()
        self._waiting[number] = reply
        try:
            if not self.ended:
                self._outbox.put(("call", number, is_main, pack((method, arguments, keywords))))
                reply.result()
        except KeyboardInterrupt:
            if not wait([reply], _FINISH_SECONDS).done:
                self._outbox.put(("interrupt", number))
                wait([reply], _UNWIND_SECONDS)
            raise
        finally:
            self._waiting.pop(number, None)
        if not (reply.done() and (pickled := reply.result())):
            raise UnavailableError(self.ended)
        succeeded, value = unpack(pickled)
        if succeeded:
            return value
        raise value

    def join(self) -> None:
        self._reader.join()

    def _on_reply(self, number: int, pickled: bytes) -> None:
        if reply := self._waiting.pop(number, None):
            reply.set_result(pickled)

    def _on_log(self, record: logging.LogRecord) -> None:
        _log.handle(record)

    def _on_end(self) -> None:
        self.ended = self._bury()
        self._outbox.put(None)
        self._writer.join()
        self._channel.close()
        while self._waiting:
            with contextlib.suppress(KeyError):  # its caller has just left
                self._waiting.popitem()[1].set_result(None)


class Answerer(_End):
    """The first call must be "start", with the arguments of `ServerCore`."""

    def __init__(self, channel: Channel, on_end: Callable[[], None]) -> None:
        self._end = on_end
        self._core: ServerCore | None = None
        self._main_calls: SimpleQueue[tuple[int, bytes]] = SimpleQueue()
        self._on_main_thread = self._interrupted = 0  # numbers of calls
        super().__init__(channel)

    def serve_forever(self) -> None:
        _log.addHandler(_LogSender(self._outbox))
        signal.signal(signal.SIGINT, self._interrupt)
        while True:
            self._answer(*self._main_calls.get())

    def _on_call(self, number: int, is_main: bool, pickled: bytes) -> None:
        if is_main:
            self._main_calls.put((number, pickled))
        else:
            _thread(lambda: self._answer(number, pickled))

    def _on_interrupt(self, number: int) -> None:
        self._interrupted = number
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)

    def _on_end(self) -> None:
        self._end()

    def _interrupt(self, *_: object) -> None:
        if self._on_main_thread and self._on_main_thread == self._interrupted:
            self._on_main_thread = 0
            raise KeyboardInterrupt

    def _answer(self, number: int, pickled: bytes) -> None:
        try:
            reply = pack((True, self._run(number, *unpack(pickled))))
        except BaseException as error:
            if not isinstance(error, WorkbenchError | KeyboardInterrupt):
                error.add_note(f"In the server's process:\n{traceback.format_exc()}")
            try:
                reply = pack((False, error))
            except Exception:  # it cannot be pickled
                reply = pack((False, RuntimeError(repr(error))))
        self._outbox.put(("reply", number, reply))

    def _run(self, number: int, method: str, arguments: Any, keywords: Any) -> Any:
        if method == "start":
            self._core = ServerCore(*arguments)
            return None
        if threading.current_thread() is not threading.main_thread():
            return getattr(self._core, method)(*arguments, **keywords)
        try:
            self._on_main_thread = number
            return getattr(self._core, method)(*arguments, **keywords)
        finally:
            self._on_main_thread = 0


class _LogSender(QueueHandler):
    def enqueue(self, record: logging.LogRecord) -> None:
        self.queue.put_nowait(("log", record))


def _thread(work: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=work, name="workbench-pipe", daemon=True)
    thread.start()
    return thread
