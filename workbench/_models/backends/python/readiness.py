"""Asks a model's `is_ready` hook, which a thread in its process runs even during a batch."""

import threading
from collections.abc import Callable

_SECONDS = 5


class ReadinessHook:
    """That thread leaves a call open with `answer`. The reply to it is the next question."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._ask: Callable[[None], None] | None = None  # None while the hook runs
        self._ready: bool | None = None  # None for a model that has no hook
        self._answers = 0

    def answer(self, reply: Callable[[None], None], ready: bool) -> None:
        with self._changed:
            self._ask, self._ready = reply, ready
            self._answers += 1
            self._changed.notify_all()

    def check(self) -> bool:
        """Checks that overlap share one call. A hook that takes too long is not ready."""
        with self._changed:
            if self._ready is None:
                return True
            before, ask, self._ask = self._answers, self._ask, None
            if ask:
                ask(None)
            return self._changed.wait_for(lambda: self._answers > before, _SECONDS) and self._ready
