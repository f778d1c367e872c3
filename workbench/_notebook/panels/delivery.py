"""Gets a widget's messages to a page that hears only the kernel's main thread, as on Colab.

Each page probes once. If a message from a background thread does not arrive, the page polls from
then on. The kernel then holds what other threads send, and hands it over when the page asks.
"""

import threading
from collections import deque
from typing import Any, ClassVar

import anywidget


class Widget(anywidget.AnyWidget):
    _polled: ClassVar[bool] = False  # whether this kernel's page has to ask
    _ipython_display_ = None  # or ipywidgets 7 would not call `_repr_mimebundle_`

    def __init__(self, **traits: Any) -> None:
        self._unsent: deque[tuple[Any, Any]] = deque()
        self._opened_in_background = _in_background()
        self._has_been_polled = False
        super().__init__(**traits)

    @property
    def _is_reachable(self) -> bool:
        """False if it is closed, or if the page never heard of it."""
        return self.comm is not None and not (Widget._polled and self._opened_in_background)

    @property
    def _must_wait(self) -> bool:
        return Widget._polled and _in_background()

    def _send(self, msg: Any, buffers: Any = None) -> None:
        if self._must_wait:
            self._unsent.append((msg, buffers))
        else:
            super()._send(msg, buffers)

    def _probe_pushes(self) -> None:
        pusher = threading.Thread(target=self.send, args=({"pushed": True},))
        pusher.start()
        pusher.join()

    def _hand_over(self) -> None:
        Widget._polled = True
        while self._unsent:
            super()._send(*self._unsent.popleft())
        if not self._has_been_polled:  # changes from before the first poll may have been lost
            self._has_been_polled = True
            self.send_state(set(self.keys) - {"_esm", "_css"})


def _in_background() -> bool:
    return threading.current_thread() is not threading.main_thread()
