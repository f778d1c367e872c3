"""How slow steps tell their caller what they are doing, and learn that it has stopped."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from workbench._base.errors import CancelledError


@dataclass(frozen=True)
class Watch:
    stopping: threading.Event = field(default_factory=threading.Event)
    report: Callable[[str], None] = lambda stage: None

    def pause(self, seconds: float = 0.05) -> None:
        """Wait a moment, or raise if the caller has stopped."""
        if self.stopping.wait(seconds):
            raise CancelledError(
                "Training was stopped before its first step, so there is no model. "
                "Start it again to get one."
            )
