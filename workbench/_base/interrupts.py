"""Puts off Ctrl-C, or a kernel's interrupt, until a step that must not be left half done ends."""

import signal
import threading
from collections.abc import Callable
from typing import Any, TypeVar

_Argument = TypeVar("_Argument")


def uninterrupted(step: Callable[[_Argument], object], argument: _Argument) -> None:
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        step(argument)
        return
    arrived: list[tuple[Any, ...]] = []
    signal.signal(signal.SIGINT, lambda *arguments: arrived.append(arguments))
    try:
        step(argument)
    finally:
        signal.signal(signal.SIGINT, handler)
        if arrived:
            handler(*arrived[0])
