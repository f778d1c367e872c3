"""The model's end of the channel on which it asks things of the server."""

import os
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import count
from queue import SimpleQueue
from typing import Any

from workbench._base.channel import Channel
from workbench._base.child_process import start_thread
from workbench._models.backends.python.pb_utils import link


class ServerLink(link.Link):
    """A process that the model forks gets a channel of its own, which its parent relays."""

    def __init__(self, channel: Channel, model_dir: str) -> None:
        self.model_dir = model_dir
        self._numbers = count(1)
        self._later: SimpleQueue[tuple[Any, ...]] = SimpleQueue()
        self._forking = threading.local()
        self._connect(channel)
        start_thread(self._tell_queued)
        os.register_at_fork(
            before=self._prepare_fork, after_in_parent=self._serve_fork, after_in_child=self._forked
        )

    def notify(self, service: str, *arguments: Any) -> None:
        self._channel.send((0, service, arguments))

    def notify_later(self, service: str, *arguments: Any) -> None:
        self._later.put((service, *arguments))

    def start(self, on_reply: Callable[[Any], None], service: str, *arguments: Any) -> None:
        self._ask(lambda reply, last: on_reply(reply), service, arguments)

    def _connect(self, channel: Channel) -> None:
        self._channel = channel
        self._waiting: dict[int, Callable[[Any, bool], None]] = {}
        self._receiving = threading.Lock()  # taken for good by the first call that has a reply

    def _ask(self, on_reply: Callable[[Any, bool], None], service: str, arguments: Any) -> None:
        if self._receiving.acquire(blocking=False):
            start_thread(self._receive)
        number = next(self._numbers)
        self._waiting[number] = on_reply
        self._channel.send((number, service, arguments))

    def _tell_queued(self) -> None:
        while True:
            self.notify(*self._later.get())

    def _receive(self) -> None:
        with suppress(EOFError):
            while True:
                number, reply, last = self._channel.receive()
                (self._waiting.pop(number) if last else self._waiting[number])(reply, last)

    def _prepare_fork(self) -> None:
        self._forking.ends = socket.socketpair()

    def _serve_fork(self) -> None:
        ours, theirs = self._forking.ends
        theirs.close()
        start_thread(self._relay, Channel(ours, ours))

    def _forked(self) -> None:
        parents, ours = self._forking.ends
        parents.close()
        # Freeing the parent's channel would wait for a lock that one of its threads holds.
        self._forking.inherited = self._channel
        self._connect(Channel(ours, ours))

    def _relay(self, child: Channel) -> None:
        def pass_back(number: int, reply: Any, last: bool) -> None:
            with suppress(EOFError):
                child.send((number, reply, last))

        with suppress(EOFError):
            while True:
                number, service, arguments = child.receive()
                if number:
                    self._ask(partial(pass_back, number), service, arguments)
                else:
                    self.notify(service, *arguments)
        child.close()
