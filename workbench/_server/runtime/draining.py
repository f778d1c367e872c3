"""Lets replaced and unloaded copies answer what they hold, each on a thread of its own."""

import math
import threading
from time import monotonic

from workbench._server.runtime.entry import ModelEntry, State
from workbench._server.runtime.served import ServedVersion


class _Drain:
    def __init__(self, drains: "Drains", entry: ModelEntry, version: ServedVersion) -> None:
        self._drains, self.entry, self._version = drains, entry, version
        self._waiting, self._progress_at = version.waiting, monotonic()
        self.unloaded_at = math.inf
        self.thread = threading.Thread(target=self._run, name="workbench-drain", daemon=True)

    def _run(self) -> None:
        number = self._version.version
        self._version.close(self._out_of_time)
        if not self.entry.served:
            self.entry.captures.clear()
        if self.entry.retired.get(number) == (State.UNLOADING, ""):
            self.entry.retired[number] = (State.UNAVAILABLE, "unloaded")
        self._drains.forget(self)

    def _out_of_time(self) -> bool:
        now = monotonic()
        if self._version.waiting != self._waiting:
            self._waiting, self._progress_at = self._version.waiting, now
        since = min(self._drains.stopped_at, max(self.unloaded_at, self._progress_at))
        return now - since > self._drains.limit_seconds


class Drains:
    """A replaced copy takes as long as it needs. The time limit counts from the server's stop or,
    once its model is unloaded, from the last time that its queue moved.
    """

    def __init__(self, limit_seconds: float) -> None:
        self.limit_seconds = limit_seconds
        self.stopped_at = math.inf
        self._lock = threading.Lock()
        self._drains: list[_Drain] = []

    def start(self, entry: ModelEntry, versions: list[ServedVersion]) -> None:
        with self._lock:
            for version in versions:
                if version.version not in entry.served:
                    entry.retired[version.version] = (State.UNLOADING, "")
                self._drains.append(_Drain(self, entry, version))
                self._drains[-1].thread.start()

    def forget(self, drain: _Drain) -> None:
        """Or it would keep its closed copy in memory."""
        with self._lock:
            self._drains.remove(drain)

    def limit(self, entry: ModelEntry) -> None:
        for drain in self._of(entry):
            drain.unloaded_at = min(drain.unloaded_at, monotonic())

    def limit_all(self) -> None:
        self.stopped_at = min(self.stopped_at, monotonic())

    def wait(self, entry: ModelEntry | None = None) -> None:
        for drain in self._of(entry):
            drain.thread.join()

    def _of(self, entry: ModelEntry | None) -> list[_Drain]:
        with self._lock:
            return [drain for drain in self._drains if entry in (None, drain.entry)]
