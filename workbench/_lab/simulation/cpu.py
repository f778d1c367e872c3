"""Who is using the machine's cores."""

import os
import time

import psutil

from workbench._base.cpus import own_seconds


class OtherPrograms:
    """Watches their use of the CPU from now on."""

    def __init__(self) -> None:
        self._began, self._used = time.monotonic(), self._seconds()

    def share(self) -> float:
        """Of all cores, from 0 to 1."""
        # The use is that of the whole host, so here its cores count and a container's quota not.
        available = (time.monotonic() - self._began) * (os.cpu_count() or 1)
        return max(0, self._seconds() - self._used) / available

    @staticmethod
    def _seconds() -> float:
        machine = psutil.cpu_times()
        return float(machine.user + machine.system + getattr(machine, "nice", 0) - own_seconds())
