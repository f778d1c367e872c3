"""The runs that are kept for comparison."""

import threading
from collections.abc import Iterable
from dataclasses import replace
from itertools import count

from workbench._base.errors import RequestError
from workbench._lab.figures import counted, duration
from workbench._lab.run import Run, Runs

KEPT_RUNS = 100


class Shelf:
    """Runs by name, oldest first. Runs of one name make one line on a chart."""

    def __init__(self, runs: Iterable[Run] = (), *, most: int | None = KEPT_RUNS) -> None:
        self._lock = threading.Lock()
        self._most = most
        self._lines: dict[str, list[Run]] = {}
        self.add(runs)

    @property
    def runs(self) -> Runs:
        with self._lock:
            return Runs(run for line in self._lines.values() for run in line)

    def add(self, runs: Iterable[Run]) -> None:
        """A name that is taken gets a number, so that no run is replaced or mixed with others."""
        lines: dict[str, list[Run]] = {}
        for run in runs:
            lines.setdefault(run.name or _default_name(run), []).append(run)
        with self._lock:
            for wanted, line in lines.items():
                names = (wanted if number == 1 else f"{wanted} ({number})" for number in count(1))
                name = next(name for name in names if name not in self._lines)
                self._lines[name] = [replace(run, name=name) for run in line]
            while self._most and len(self._lines) > 1 and self._size() > self._most:
                del self._lines[next(iter(self._lines))]

    def rename(self, name: str, to: str) -> None:
        to = to.strip()
        with self._lock:
            if not to:
                raise RequestError("a run needs a name")
            if to != name and to in self._lines:
                raise RequestError(f"other runs are already called '{to}'; choose another name")
            self._lines = {
                to if key == name else key: (
                    [replace(run, name=to) for run in line] if key == name else line
                )
                for key, line in self._lines.items()
            }

    def remove(self, name: str) -> None:
        with self._lock:
            self._lines.pop(name, None)

    def _size(self) -> int:
        return sum(map(len, self._lines.values()))


def _default_name(run: Run) -> str:
    if not (batching := run.settings.batching):
        return run.settings.model
    delay, count = batching["max_queue_delay_microseconds"], batching["instance_count"]
    parts = ["no batching"]
    if delay is not None:
        parts = [f"delay {duration(1000 * delay)}", f"max batch {batching['max_batch_size']}"]
    return ", ".join(parts if count == 1 else [*parts, counted(count, "instance")])
