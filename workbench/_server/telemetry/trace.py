"""A model's recent past, across reloads and versions: its batches and a summary per moment."""

import threading
import time
from collections import Counter, deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workbench._base.display import ShownAsTable, Table
from workbench._server.telemetry.records import BatchRecord, ConfigRecord

KEPT_REQUESTS = 20_000
KEPT_SECONDS = 600
_KEPT_CHANGES = 200
_KEPT_SNAPSHOTS = 4
_WINDOW_NS = 250_000_000
_PER_SECOND = 10**9 // _WINDOW_NS
_FIGURES = ("p50_ms", "p95_ms", "p99_ms", "queue_ms", "compute_ms", "mean_batch_size")


@dataclass(frozen=True, repr=False)
class Activity(ShownAsTable):
    """A model's traffic as the server saw it, from a request's arrival to the end of its batch."""

    windows: list[dict[str, Any]]
    batch_sizes: dict[int, int]
    changes: list[dict[str, Any]]

    def _table(self) -> Table:
        batches = sum(self.batch_sizes.values())
        requests = round(sum(window["throughput"] for window in self.windows) / _PER_SECOND)
        return Table(
            ["batch size", "batches", "share"],
            [(size, n, f"{n / batches:.0%}") for size, n in self.batch_sizes.items()],
            title=f"{requests} requests in the last {len(self.windows) / _PER_SECOND:g} s",
            notes=[f"Changed: {change['summary']}" for change in self.changes],
        )


@dataclass(frozen=True)
class TraceColumns:
    """Part of a trace as two int64 tables, which are quick to copy and to read."""

    # A row for each request: received, queued, replied, rows, shape, priority, batch.
    requests: NDArray[np.int64]
    # A row for each batch: instance, reason, rows, merged, and then the times of a `BatchRecord`.
    batches: NDArray[np.int64]
    # What the instance, reason and shape columns count in. An instance is a version and a name.
    instances: list[tuple[int, str]]
    reasons: list[str]
    shapes: list[Hashable]
    configs: list[ConfigRecord]  # that of the first batch, and those that came before the last


@dataclass(slots=True)
class _Window:
    number: int
    latencies: list[int] = field(default_factory=list)
    queue_ns: int = 0
    compute_ns: int = 0
    sizes: list[int] = field(default_factory=list)

    def figures(self) -> dict[str, float]:
        ordered, count = sorted(self.latencies), len(self.latencies)
        return {
            "throughput": count * _PER_SECOND,
            **{f"p{rank}_ms": ordered[count * rank // 100] / 1e6 for rank in (50, 95, 99)},
            "queue_ms": self.queue_ns / count / 1e6,
            "compute_ms": self.compute_ns / count / 1e6,
            "mean_batch_size": sum(self.sizes) / len(self.sizes),
        }


class Trace:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._batches: deque[BatchRecord] = deque()
        self._kept = 0
        self._window = _Window(0)
        self._closed: deque[tuple[int, dict[str, float], Counter[int]]] = deque(
            maxlen=KEPT_SECONDS * _PER_SECOND
        )
        self._changes: deque[ConfigRecord] = deque(maxlen=_KEPT_CHANGES)
        # By their end. A timeline may pause on one after the ring has moved on.
        self._snapshots: dict[int, list[BatchRecord]] = {}

    def record(self, batch: BatchRecord) -> None:
        started, ended, requests = batch.started_ns, batch.ended_ns, batch.requests
        with self._lock:
            self._batches.append(batch)
            self._kept += len(requests)
            while self._kept > KEPT_REQUESTS:
                self._kept -= len(self._batches.popleft().requests)
            window = self._window_at(ended)
            window.sizes.append(batch.rows)
            window.compute_ns += (ended - started) * len(requests)
            for request in requests:
                window.latencies.append(ended - request.received_ns)
                window.queue_ns += started - request.queued_ns

    def note_change(self, change: ConfigRecord) -> None:
        with self._lock:
            self._changes.append(change)

    def last_ended_ns(self, before_ns: int) -> int | None:
        with self._lock:
            ends = (batch.ended_ns for batch in reversed(self._batches))
            return next((each for each in ends if each <= before_ns), None)

    def columns(self, since_ns: int, until_ns: int | None, most: int | None) -> TraceColumns:
        """The batches that ended between those times; only the latest, past `most` requests."""
        with self._lock:
            batches, changes = list(self._batches), list(self._changes)
            if until_ns is not None:
                while batches and batches[-1].ended_ns > until_ns:
                    batches.pop()
                batches = self._snapshots.setdefault(until_ns, batches)
                if len(self._snapshots) > _KEPT_SNAPSHOTS:
                    del self._snapshots[next(iter(self._snapshots))]
        if len(changes) == _KEPT_CHANGES:  # the config of anything older is forgotten
            batches = [batch for batch in batches if batch.assigned_ns >= changes[0].at_ns]
        batches = _latest(batches, since_ns, most)
        return _as_columns(batches, _in_force(changes, batches))

    def activity(self, seconds: float, now: int) -> Activity:
        """The finished windows of the last `seconds`, idle ones included."""
        epoch = time.time() - now / 1e9
        with self._lock:
            end = self._window_at(now).number
            first = end - round(min(seconds, KEPT_SECONDS) * _PER_SECOND)
            recent = [window for window in self._closed if window[0] >= first]
            sizes = Counter(self._window.sizes)
            changes = [c for c in self._changes if c.summary and c.at_ns >= first * _WINDOW_NS]
        busy = {number: figures for number, figures, _ in recent}
        for _, _, counts in recent:
            sizes.update(counts)
        idle = {"throughput": 0, **dict.fromkeys(_FIGURES)}
        return Activity(
            windows=[
                {"time": epoch + (number + 1) / _PER_SECOND, **busy.get(number, idle)}
                for number in range(first, end)
            ],
            batch_sizes=dict(sorted(sizes.items())),
            changes=[{"time": epoch + c.at_ns / 1e9, "summary": c.summary} for c in changes],
        )

    def _window_at(self, now: int) -> _Window:
        window = self._window
        if (number := now // _WINDOW_NS) > window.number:
            if window.sizes:
                self._closed.append((window.number, window.figures(), Counter(window.sizes)))
            window = self._window = _Window(number)
        return window


def _as_columns(records: list[BatchRecord], configs: list[ConfigRecord]) -> TraceColumns:
    lanes = sorted({(record.version, record.instance) for record in records}, key=_lane_order)
    lane_numbers = {lane: number for number, lane in enumerate(lanes)}
    reasons: dict[str, int] = {}
    shapes: dict[Hashable, int] = {}
    # Flat lists of numbers, since thousands of tuples would set off the garbage collector.
    requests: list[int] = []
    batches: list[int] = []
    for number, b in enumerate(records):
        reason = reasons.setdefault(b.reason, len(reasons))
        batches += (lane_numbers[b.version, b.instance], reason, b.rows, b.merged)
        batches += (b.formed_ns, b.assigned_ns, b.started_ns, b.executing_ns, b.splitting_ns)
        batches += (b.ended_ns, b.released_ns or b.ended_ns)
        for r in b.requests:
            shape = shapes.setdefault(r.shape_key or (), len(shapes))
            # A call from inside the server has no front end to note its arrival and its reply.
            requests += (r.received_ns or r.queued_ns, r.queued_ns, r.replied_ns or b.ended_ns)
            requests += (r.rows, shape, r.priority, number)
    tables = (
        np.array(requests, np.int64).reshape(-1, 7),
        np.array(batches, np.int64).reshape(-1, 11),
    )
    return TraceColumns(*tables, lanes, list(reasons), list(shapes), configs)


def _latest(records: list[BatchRecord], since_ns: int, most: int | None) -> list[BatchRecord]:
    first, count = len(records), 0
    while first and records[first - 1].ended_ns >= since_ns and (most is None or count < most):
        first -= 1
        count += len(records[first].requests)
    return records[first:]


def _lane_order(lane: tuple[int, str]) -> tuple[int, int, str]:
    version, name = lane
    return version, len(name), name  # so that instance 10 follows instance 9


def _in_force(configs: list[ConfigRecord], records: list[BatchRecord]) -> list[ConfigRecord]:
    """The config of the first batch, and those that came before the last."""
    if not records:
        return configs[-1:]
    times = [record.assigned_ns for record in records]
    first, last = min(times), max(times)
    earlier = [config for config in configs if config.at_ns <= first]
    later = [config for config in configs if first < config.at_ns <= last]
    return earlier[-1:] + later or configs[:1]
