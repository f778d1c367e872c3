"""Carries callbacks from any thread to the one thread of a front end."""

import logging
from collections import deque
from collections.abc import Callable
from typing import Any

_log = logging.getLogger("workbench")


class Mailbox:
    def __init__(self) -> None:
        self._callbacks: deque[tuple[Callable[..., None], tuple[Any, ...]]] = deque()
        self._waking = False

    def put(self, callback: Callable[..., None], arguments: tuple[Any, ...]) -> bool:
        """True if the caller must wake the thread, which is once for all that is put meanwhile."""
        self._callbacks.append((callback, arguments))
        if self._waking:
            return False
        self._waking = True
        return True

    def deliver(self) -> None:
        self._waking = False
        for _ in range(len(self._callbacks)):
            callback, arguments = self._callbacks.popleft()
            try:
                callback(*arguments)
            except Exception:  # the other replies must still go out
                _log.exception("fault while sending a reply")
