"""What a model printed and logged lately."""

import logging
import time
from collections import deque
from typing import NamedTuple

LINE_CHARACTERS = 4000
_LINES = 500
_log = logging.getLogger("workbench")


class LogLine(NamedTuple):
    time: float  # seconds since the epoch
    level: int  # as in `logging`
    instance: str
    text: str


class ModelLog:
    """It outlives the model's instances, so it also tells of a load that failed."""

    def __init__(self) -> None:
        self._lines: deque[LogLine] = deque(maxlen=_LINES)

    def write(self, instance: str, level: int, text: str) -> None:
        self._lines.append(LogLine(time.time(), level, instance, text[:LINE_CHARACTERS]))
        _log.log(level, "%s: %s", instance, text)

    def lines(self) -> list[LogLine]:
        return list(self._lines.copy())
