"""Carries results from instance threads to the event loop."""

import asyncio
import contextlib
import logging
from collections import deque
from collections.abc import Callable
from typing import Any

_log = logging.getLogger("workbench")


class Mailbox:
    """Wakes the loop once for everything posted meanwhile, which is about once per batch."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._letters: deque[tuple[Callable[..., None], tuple[Any, ...]]] = deque()
        self._waking = False

    def post(self, callback: Callable[..., None], *arguments: Any) -> None:
        self._letters.append((callback, arguments))
        if not self._waking:
            self._waking = True
            with contextlib.suppress(RuntimeError):  # the server has stopped
                self._loop.call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        self._waking = False
        for _ in range(len(self._letters)):
            callback, arguments = self._letters.popleft()
            try:
                callback(*arguments)
            except Exception:  # the letters behind it must still go out
                _log.exception("fault while sending a reply")
