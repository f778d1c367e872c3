"""Adding up the generator's reports in bounded memory.

Throughput counts the answers that came in the measured window. Latency and errors are those of the
requests that were due in it, whenever they were answered. If the run ended before all of them were,
the requests in flight at its start stand in for those in flight at its end, which in a steady state
are alike.
"""

import math
from collections import deque
from typing import Any

import numpy as np

from workbench._lab.figures import figure
from workbench._lab.load.messages import Failure, Report
from workbench._lab.load.settling import LITTLE_TOLERANCE, PAUSE_AFTER_FAILURE
from workbench._lab.run import LATENCY_KEYS, PERCENTILES
from workbench._triton.tensors import Array

KEPT_REQUESTS = 250_000
# Past that many, percentiles come from a histogram: 1 µs to over a week, in steps of 0.5%.
_EDGES_MS = np.geomspace(1e-3, 1e9, 5541)


def _columns(report: Report) -> Array:
    """Rows of due times, finish times and successes."""
    return np.frombuffer(report.requests).reshape(-1, 3).T


def _latencies_ms(columns: Array) -> Array:
    due, finished, succeeded = columns
    latencies: Array = (finished - due)[succeeded == 1] * 1000
    return latencies


def window(report: Report) -> dict[str, Any]:
    """One point of a live chart."""
    columns = _columns(report)
    latencies = _latencies_ms(columns)
    p50, p95, p99 = (
        np.percentile(latencies, (50, 95, 99)).tolist() if len(latencies) else [None] * 3
    )
    return {
        "time": report.epoch,
        "throughput": len(latencies) / (report.end - report.start),
        "p50_ms": p50,
        "p95_ms": p95,
        "p99_ms": p99,
        "errors": columns.shape[1] - len(latencies),
    }


class Tally:
    """One window. Call `close` at its end, go on adding reports, and then call `finish`."""

    def __init__(self, start: float = 0.0, kept_requests: int = KEPT_REQUESTS) -> None:
        self.start, self.end = start, math.inf
        self.requests = 0  # successes in the window
        self.errors = 0
        self.answers = 0  # all since its start
        self.first_failure: Failure | None = None
        self.longest_ms = 0.0
        self._limit = kept_requests
        self._failed_in_window = 0
        self._from_before: list[Array] = []
        self._answered_after: list[Array] = []
        self._timed = 0  # the successes behind the latencies
        self._kept: deque[Array] = deque()
        self._kept_count = 0
        self._histogram = np.zeros(len(_EDGES_MS), np.int64)
        self._total_ms = 0.0
        self._failing_seconds = 0.0
        self._late_seconds = 0.0
        self._cpu_seconds = 0.0
        self._held = 0

    def add(self, report: Report) -> None:
        columns = _columns(report)
        due, _, succeeded = columns
        self.answers += len(due)
        self.first_failure = self.first_failure or report.first_failure
        if self.end < math.inf:
            self._answered_after.append(columns[:, (self.start <= due) & (due < self.end)])
            return
        self.requests += int(succeeded.sum())
        self._failed_in_window += len(due) - int(succeeded.sum())
        self._late_seconds += report.late_seconds
        self._cpu_seconds += report.cpu_seconds
        self._held += report.held
        if (early := due < self.start).any():
            self._from_before.append(columns[:, early])
        self._count(columns[:, ~early])

    def close(self, end: float) -> None:
        self.end = end

    def finish(self, completed: bool) -> None:
        """`completed` says that every request that was due in the window has been added."""
        any_due = self._kept_count or any(each.size for each in self._answered_after)
        for columns in self._answered_after if completed and any_due else self._from_before:
            self._count(columns)

    def _count(self, columns: Array) -> None:
        due, finished, succeeded = columns
        latencies = _latencies_ms(columns)
        self._timed += len(latencies)
        self.errors += len(due) - len(latencies)
        self._total_ms += float(latencies.sum())
        self.longest_ms = latencies.max(initial=self.longest_ms)
        self._failing_seconds += float((finished - due + PAUSE_AFTER_FAILURE)[succeeded == 0].sum())
        np.add.at(self._histogram, np.searchsorted(_EDGES_MS[:-1], latencies), 1)
        if columns.size:
            self._kept.append(columns)
            self._kept_count += columns.shape[1]
            while self._kept_count - self._kept[0].shape[1] >= self._limit:
                self._kept_count -= self._kept.popleft().shape[1]

    def latency_ms(self) -> dict[str, float]:
        if not self._timed:
            return dict.fromkeys(LATENCY_KEYS, math.nan)
        if self._kept_count == self._timed + self.errors:
            percentiles = np.percentile(_latencies_ms(np.hstack(self._kept)), PERCENTILES)
        else:
            ranks = np.array(PERCENTILES) / 100 * self._timed
            percentiles = _EDGES_MS[np.searchsorted(self._histogram.cumsum(), ranks)]
        values = [self._total_ms / self._timed, *percentiles.tolist()]
        return dict(zip(LATENCY_KEYS, values, strict=True))

    def times(self) -> tuple[Array, Array]:
        """The send and finish times of the latest requests, in the order of sending."""
        columns = np.hstack([np.empty((3, 0)), *self._kept])[:, -self._limit :]
        due, finished, succeeded = columns[:, columns[0].argsort(kind="stable")]
        return due - self.start, np.where(succeeded == 1, finished - self.start, np.nan)

    def against_littles_law(self, clients: int, seconds: float) -> str:
        """A sentence, unless throughput times latency is the number of clients."""
        if not (counted := self._timed + self.errors) or not seconds:
            return ""
        each_seconds = (self._total_ms / 1000 + self._failing_seconds) / counted
        implied = (self.requests + self._failed_in_window) / seconds * each_seconds
        if abs(implied / clients - 1) <= LITTLE_TOLERANCE:
            return ""
        return (
            f"By Little's law these figures fit {figure(implied)} clients, not {clients:,}, so "
            "they are not those of a steady state. Give it a longer warm-up or more seconds."
        )

    def shortcomings(self, most_unanswered: int) -> list[str]:
        """The ways in which the generator did not send what it was asked to."""
        if not self._timed:
            return []
        found = []
        late_ms = self._late_seconds * 1000 / (self._timed + self.errors)
        if late_ms > max(0.25, 0.1 * self._total_ms / self._timed):
            found.append(
                f"The generator could not keep up: requests left {figure(late_ms)} ms late on "
                "average, and the latencies include that. Lower the rate or free a CPU core."
            )
        elif self._cpu_seconds > 0.9 * (self.end - self.start) > 0.1:
            found.append(
                "The generator could not keep up: it used a whole CPU core, so the server may be "
                "faster than these figures."
            )
        if self._held:
            found.append(
                f"With {most_unanswered} requests unanswered, {self._held:,} more waited in the "
                "generator, and the latencies include that wait."
            )
        return found
