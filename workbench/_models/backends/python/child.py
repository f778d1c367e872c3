"""The program of a model's process.

Calls to the model arrive on one channel and run on the main thread. What the model asks of the
server goes over a second one, so that a plain batch passes through no other thread.
"""

import contextlib
import faulthandler
import fcntl
import logging
import os
import pkgutil
import signal
import socket
import sys
import threading
from collections.abc import Callable
from itertools import count
from queue import SimpleQueue
from typing import Any

from workbench._models.backends.python.channel import Channel
from workbench._models.backends.python.pb_utils import link
from workbench._models.backends.python.wire import FailureError


class ServerLink(link.Link):
    def __init__(self, channel: Channel, model_dir: str) -> None:
        self.model_dir = model_dir
        self._channel = channel
        self._numbers = count(1)
        self._waiting: dict[int, Callable[[Any], None]] = {}
        self._later: SimpleQueue[tuple[Any, ...]] = SimpleQueue()
        for loop in (self._receive, self._tell_queued):
            threading.Thread(target=loop, daemon=True).start()

    def tell(self, service: str, *arguments: Any) -> None:
        self._channel.send((0, service, arguments))

    def tell_later(self, service: str, *arguments: Any) -> None:
        self._later.put((service, *arguments))

    def start(self, on_reply: Callable[[Any], None], service: str, *arguments: Any) -> None:
        number = next(self._numbers)
        self._waiting[number] = on_reply
        self._channel.send((number, service, arguments))

    def _tell_queued(self) -> None:
        while True:
            self.tell(*self._later.get())

    def _receive(self) -> None:
        with contextlib.suppress(EOFError):
            while True:
                number, reply, last = self._channel.receive()
                (self._waiting.pop(number) if last else self._waiting[number])(reply)
        os.killpg(0, signal.SIGKILL)  # the server has gone


def _die_with_server(lifeline: int) -> None:
    """Have the kernel kill this process group when the server's end of the pipe closes.

    Unlike a watching thread, this works while a hung model holds the interpreter's lock.
    """
    if sys.platform == "linux":
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


def _pass_breakpoints(name: str) -> None:
    """There is no keyboard here, so each `breakpoint()` says once where there is one."""
    passed = set()

    def hook(*_: object, **__: object) -> None:
        caller = sys._getframe(1)
        if (place := f"{caller.f_code.co_filename}:{caller.f_lineno}") not in passed:
            passed.add(place)
            advice = f"to stop there, call server[{name!r}].debug()"
            link.current.tell("log", logging.WARNING, f"passed breakpoint() at {place}; {advice}")

    sys.breakpointhook = hook


def _serve(runner: object, calls: Channel, services: Channel) -> None:
    method = ""
    while method != "finalize":
        method, arguments = calls.receive()
        try:
            result = getattr(runner, method)(*arguments)
        except FailureError as error:
            result = error.failure
        calls.send((result, services.sent))
        del arguments, result  # or an idle model would hold their tensors


def main() -> None:
    runner, name, folder, file, *numbers = sys.argv[1:]
    del sys.argv[1:]  # some models parse their command line
    *sockets, lifeline = descriptors = list(map(int, numbers))
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    _die_with_server(lifeline)
    faulthandler.enable()  # a crash in native code then prints the model's line
    sys.dont_write_bytecode = True  # __pycache__ does not belong in a model repository
    calls, services = [Channel(socket.socket(fileno=descriptor)) for descriptor in sockets]
    link.current = ServerLink(services, os.path.dirname(file))  # noqa: PTH120 - it stays text
    _pass_breakpoints(name)
    with contextlib.suppress(EOFError):
        _serve(pkgutil.resolve_name(runner)(name, folder, file), calls, services)
