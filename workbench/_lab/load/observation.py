"""Works out a load's figures from the generator's reports and the server's statistics.

Throughput counts the answers that came in the measured window. Latency and errors are those of the
requests that were due in it, whenever they were answered. If the run ended before all of them were,
the requests in flight at its start stand in for those in flight at its end, which in a steady state
are alike.
"""

import math
import time
from collections import Counter, deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from google.protobuf.json_format import ParseDict

from workbench._lab.figures import CACHED, OVERLOADED, SHARED, UNSETTLED, figure
from workbench._lab.load.messages import Event, Failure, FinalReport, LoadSpec, Report, WindowEdge
from workbench._lab.load.settling import LITTLE_TOLERANCE, PAUSE_AFTER_FAILURE, REFUSED_SHARE
from workbench._lab.load.spread import Spread
from workbench._lab.run import ServerSide
from workbench._lab.steps import StepFigures, Steps
from workbench._models.loading.pipeline_steps import pipeline_steps
from workbench._triton.config import ModelConfig
from workbench._triton.tensors import Array

Statistics = dict[str, Any]
_Reading = dict[str | None, Statistics]  # None is the model under load, and the rest its members
_NEGLIGIBLE_SHARE = 0.01  # less other traffic or fewer cache hits than this move no figure
_REFUSALS = (429, 503, "RESOURCE_EXHAUSTED", "UNAVAILABLE")
KEPT_REQUESTS = 250_000
_DEFERRED_REPORTS = 40  # ten seconds of them
_STEPS = ("queue", "compute_input", "compute_infer", "compute_output")


def _columns(report: Report) -> Array:
    """Rows of due times, finish times and successes."""
    return np.frombuffer(report.requests).reshape(-1, 3).T


def _latencies_ms(columns: Array) -> Array:
    due, finished, succeeded = columns
    latencies: Array = (finished - due)[succeeded == 1] * 1000
    return latencies


def chart_point(report: Report) -> dict[str, Any]:
    """The figures of one report, as a point of a live chart."""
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


class WindowTotals:
    """Adds up one measured window in bounded memory.

    Call `close` at the window's end, go on adding reports, and then call `finish`.
    """

    def __init__(self, start: float = 0.0, kept_requests: int = KEPT_REQUESTS) -> None:
        self.start, self.end = start, math.inf
        self.requests = 0  # successes in the window
        self.responses = 0  # of those, if they were streams
        self.errors = 0
        self.latencies, self.first_responses, self.gaps = (Spread(kept_requests) for _ in range(3))
        self.answers = 0  # all since its start
        self.first_failure: Failure | None = None
        self.longest_ms = 0.0
        self._limit = kept_requests
        self._failed_in_window = 0
        self._from_before: list[tuple[Array, Array]] = []
        self._answered_after: list[tuple[Array, Array]] = []
        self._kept: deque[Array] = deque()
        self._kept_count = 0
        self._tail_seconds = 0.0
        self._failing_seconds = 0.0
        self._late_seconds = 0.0
        self._cpu_seconds = 0.0
        self._held = 0

    def add(self, report: Report) -> None:
        columns = _columns(report)
        due, _, succeeded = columns
        responses = np.frombuffer(report.responses).reshape(-1, 3).T

        def due_between(first: float, last: float) -> tuple[Array, Array]:
            a, b = (each[:, (first <= each[0]) & (each[0] < last)] for each in (columns, responses))
            return a, b

        self.answers += len(due)
        self.first_failure = self.first_failure or report.first_failure
        if self.end < math.inf:
            self._answered_after.append(due_between(self.start, self.end))
            return
        self.requests += int(succeeded.sum())
        self._failed_in_window += len(due) - int(succeeded.sum())
        self.responses += responses.shape[1]
        self._tail_seconds += report.tail_seconds
        self._late_seconds += report.late_seconds
        self._cpu_seconds += report.cpu_seconds
        self._held += report.held
        if (due < self.start).any():
            self._from_before.append(due_between(-math.inf, self.start))
        self._count(*due_between(self.start, math.inf))

    def close(self, end: float) -> None:
        self.end = end

    def finish(self, completed: bool) -> None:
        """`completed` says that every request that was due in the window has been added."""
        any_due = self._kept_count or any(each.size for each, _ in self._answered_after)
        for tables in self._answered_after if completed and any_due else self._from_before:
            self._count(*tables)

    def _count(self, columns: Array, responses: Array) -> None:
        due, finished, succeeded = columns
        latencies = _latencies_ms(columns)
        self.latencies.add(latencies)
        _, waits, are_first = responses
        self.first_responses.add(waits[are_first == 1] * 1000)
        self.gaps.add(waits[are_first == 0] * 1000)
        self.errors += len(due) - len(latencies)
        self.longest_ms = latencies.max(initial=self.longest_ms)
        self._failing_seconds += float((finished - due + PAUSE_AFTER_FAILURE)[succeeded == 0].sum())
        if columns.size:
            self._kept.append(columns)
            self._kept_count += columns.shape[1]
            while self._kept_count - self._kept[0].shape[1] >= self._limit:
                self._kept_count -= self._kept.popleft().shape[1]

    def latency_ms(self) -> dict[str, float]:
        return self.latencies.figures()

    def times(self) -> tuple[Array, Array]:
        """The send and finish times of the latest requests, in the order of sending."""
        columns = np.hstack([np.empty((3, 0)), *self._kept])[:, -self._limit :]
        due, finished, succeeded = columns[:, columns[0].argsort(kind="stable")]
        return due - self.start, np.where(succeeded == 1, finished - self.start, np.nan)

    def littles_law_warning(self, clients: int, seconds: float) -> str:
        """Return a warning unless throughput times latency equals the number of clients."""
        if not (counted := self.latencies.count + self.errors) or not seconds:
            return ""
        each_seconds = (
            self.latencies.total_ms / 1000 + self._failing_seconds + self._tail_seconds
        ) / counted
        implied = (self.requests + self._failed_in_window) / seconds * each_seconds
        if abs(implied / clients - 1) <= LITTLE_TOLERANCE:
            return ""
        return (
            f"By Little's law these figures fit {figure(implied)} clients, not {clients:,}, so "
            "they are not those of a steady state. Give it a longer warm-up or more seconds."
        )

    def generator_warnings(self, most_unanswered: int) -> list[str]:
        """Return a warning for each way in which the generator did not send as asked."""
        if not self.latencies.count:
            return []
        found = []
        late_ms = self._late_seconds * 1000 / (self.latencies.count + self.errors)
        if late_ms > max(0.25, 0.1 * self.latencies.total_ms / self.latencies.count):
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


def batching_from_json(config: dict[str, Any]) -> dict[str, Any]:
    """The batching settings in a config's JSON form, or {} if there is no config."""
    if not config:
        return {}
    dynamic = config.get("dynamic_batching")
    return {
        "max_batch_size": int(config.get("max_batch_size", 0)),
        "preferred_batch_size": list((dynamic or {}).get("preferred_batch_size", [])),
        "max_queue_delay_microseconds": (
            None if dynamic is None else int(dynamic.get("max_queue_delay_microseconds", 0))
        ),
        "instance_count": sum(
            group.get("count", 1) * max(len(group.get("gpus", [])), 1)
            for group in config.get("instance_group", [{}])
        ),
    }


def gains(before: dict[str, Any], after: dict[str, Any]) -> Counter[str | int] | None:
    """How much each counter grew, or None if a reload reset the counters in between."""
    earlier = {entry.get("version"): _counters(entry) for entry in before.get("model_stats", [])}
    gained: Counter[str | int] = Counter()
    for entry in after.get("model_stats", []):
        counters = _counters(entry)
        counters.subtract(earlier.get(entry.get("version"), {}))
        if min(counters.values()) < 0:
            return None
        gained += counters
    return gained


def server_side(before: dict[str, Any], after: dict[str, Any]) -> ServerSide | None:
    """The server's figures between two readings, or None if nothing ran or they were reset."""
    gained = gains(before, after)
    if not (gained and gained["batches"] and gained["requests"]):
        return None
    sizes = {size: count for size, count in gained.items() if isinstance(size, int)}
    # The two totals are not read at one instant, so the histogram is the better source.
    rows = sum(size * count for size, count in sizes.items()) or gained["rows"]
    return ServerSide(
        rows / (sum(sizes.values()) or gained["batches"]),
        dict(sorted(sizes.items())),
        *(gained[step] / gained["requests"] / 1e6 for step in _STEPS),
    )


def others_share(before: Statistics, after: Statistics, sent: int, rows: float) -> float:
    """How much more the model served than our `sent` requests of at most `rows`, as a share."""
    gained = gains(before, after) if before and sent else None
    if not gained:
        return 0.0
    requests = gained["requests"] + gained["failures"]
    return max(requests / sent, gained["rows"] / rows / sent, 1) - 1


class Members:
    """The models behind an ensemble, as the protocol shows them. Another model has none."""

    def __init__(
        self, config: dict[str, Any], config_of: Callable[[str, int | None], dict[str, Any]]
    ) -> None:
        self.calls = Counter[str]()  # for each request, those to nested ensembles included
        self._instances: dict[str, int] = {}

        def look_up(name: str, version: int | None) -> ModelConfig:
            member = config_of(name, version or None)
            self.calls[name] += 1
            self._instances[name] = batching_from_json(member).get("instance_count") or 1
            return _steps_only(member)

        self._steps = pipeline_steps(_steps_only(config), look_up)

    def figures(self, before: _Reading, after: _Reading, seconds: float) -> Steps:
        """Statistics are kept by model, so the steps that share one get the same figures."""
        found, whole = [], gains(before[None], after[None]) or Counter()
        for step in self._steps:
            readings = before[step.model], after[step.model]
            side, gained = server_side(*readings), gains(*readings)
            if side and gained and whole["requests"] and seconds > 0:
                busy = min(gained["running"] / 1e9 / seconds / self._instances[step.model], 1)
                # More than one would be other clients' traffic, and fewer a cache's doing.
                calls = min(gained["requests"] / whole["requests"] / self.calls[step.model], 1)
                figures = (side.queue_ms, side.compute_ms, side.mean_batch_size, busy, calls)
                found.append(StepFigures(step.name, step.model, *figures, step.after))
        return Steps(found)


def _steps_only(config: dict[str, Any]) -> ModelConfig:
    """Another server's config may have fields that ours lacks."""
    steps = {"ensemble_scheduling": config.get("ensemble_scheduling", {})}
    return ParseDict(steps, ModelConfig(), ignore_unknown_fields=True)


def _counters(entry: dict[str, Any]) -> Counter[str | int]:
    """Totals by name, and the number of batches by their size."""
    times = entry.get("inference_stats", {})
    counters: Counter[str | int] = Counter()
    counters["rows"] = int(entry.get("inference_count", 0))
    counters["batches"] = int(entry.get("execution_count", 0))
    counters["requests"] = int(times.get("success", {}).get("count", 0))
    counters["failures"] = int(times.get("fail", {}).get("count", 0))
    counters["cache_hits"] = int(times.get("cache_hit", {}).get("count", 0))
    for step in ("success", *_STEPS):
        counters[step] = int(times.get(step, {}).get("ns", 0))
    for batch in entry.get("batch_stats", []):
        counters[int(batch["batch_size"])] = int(batch["compute_infer"]["count"])
        counters["running"] += sum(int(batch.get(step, {}).get("ns", 0)) for step in _STEPS[1:])
    return counters


class LoadObserver:
    """Follows one load, and reads the server's statistics at the edges of its window.

    Make it before the generator starts, give it the messages in order, then call `finish`.
    `statistics_of` takes a member's name, or None for the model itself. `members` is
    `Members.calls`.
    """

    def __init__(
        self,
        spec: LoadSpec,
        most_rows: int,
        statistics_of: Callable[[str | None], Statistics],
        members: Mapping[str, int],
    ) -> None:
        self._traffic, self._most_rows = spec.traffic, most_rows
        self._statistics_of, self._members = statistics_of, members
        self.totals = WindowTotals()
        self.opened_epoch = time.time()
        self._first = self._last = self._read()
        self._edges: dict[Event, tuple[float, _Reading]] = {}
        # Adding a report up holds the interpreter, and so a server in it, for half a millisecond.
        self._deferred: deque[Report] = deque()
        self._answers = 0
        self._reported = 0.0
        self._final = FinalReport()

    @property
    def seconds(self) -> float:
        opened = Event.OPENED in self._edges
        return self._final.seconds or (self._reported - self.totals.start if opened else 0.0)

    def add(self, report: Report) -> None:
        self._answers += len(report.requests) // 3
        self._reported = report.end
        if Event.OPENED in self._edges:
            self._deferred.append(report)
            self._add_up(leave=_DEFERRED_REPORTS)

    def add_edge(self, edge: WindowEdge) -> None:
        if edge.event is Event.OPENED:
            self.totals, self.opened_epoch, self._edges = WindowTotals(edge.at), edge.epoch, {}
            self._deferred.clear()
        elif Event.OPENED not in self._edges:
            return
        self._edges[edge.event] = edge.at, self._read() if edge.at else self._first
        if edge.event is Event.CLOSED:
            self._add_up()
            self.totals.close(edge.at)

    def finish(self, final: FinalReport) -> None:
        self._final, self._last = final, self._read()
        self._add_up()
        self.totals.finish(Event.COMPLETED in self._edges)

    def server_side(self) -> ServerSide | None:
        before, after, _ = self.readings()
        return server_side(before[None], after[None]) if before[None] else None

    def readings(self) -> tuple[_Reading, _Reading, float]:
        """The statistics before and after the window's own requests, and the seconds between.

        The server counts a request as it ends, so these may be later than the window's edges.
        """
        edges, totals = self._edges, self.totals
        first, last = edges.get(Event.OPENED), edges.get(Event.CLOSED)
        if completed := edges.get(Event.COMPLETED):
            cleared = edges.get(Event.CLEARED, first)
            if cleared and completed[0] - cleared[0] >= (totals.end - totals.start) / 2:
                first, last = cleared, completed
        if not (first and last):
            return self._first, self._first, 0.0
        return first[1], last[1], last[0] - first[0]

    def marks(self, made_up_inputs: bool) -> dict[str, str]:
        """The run's marks, each with a sentence on why."""
        marks, totals = dict(self._final.marks), self.totals
        if self._refuses():
            share = totals.errors / (totals.errors + totals.requests)
            advice = "Lower the rate." if self._traffic.rate else "Use fewer clients."
            refused = f"The server turned away {share:.0%} of the requests. {advice}"
            marks = {OVERLOADED: marks.get(OVERLOADED, refused)}
        if not marks and (unsteady := self._unsteadiness()):
            marks[UNSETTLED] = unsteady
        shares = {name: self._others_share(name) for name in self._last}
        if shares[name := max(shares, key=shares.__getitem__)] > _NEGLIGIBLE_SHARE:
            effect = "" if name else ", and the server's figures include it"
            marks[SHARED] = (
                f"{_called(name)} had other traffic too, at least {shares[name]:.0%} as much as "
                f"this run's. It slowed this run{effect}. Stop that traffic."
            )
        if made_up_inputs and (hits := self.cache_notice()):
            marks[CACHED] = (
                f"{hits} Made-up inputs repeat, so these figures are the cache's. Give inputs "
                "like your real traffic, or turn off response_cache."
            )
        return marks

    def cache_notice(self) -> str:
        """A sentence on the response cache that answered most often, if any did."""
        _, opened = self._edges.get(Event.OPENED, (0, self._first))
        shares: dict[str | None, float] = {None: 0}
        for name, after in self._last.items():
            # A very short window may be over before its first reading is taken.
            gained = gains(opened[name], after) or gains(self._first[name], after)
            if opened[name] and gained and gained["requests"]:
                shares[name] = min(gained["cache_hits"] / gained["requests"], 1)
        if shares[name := max(shares, key=shares.__getitem__)] <= _NEGLIGIBLE_SHARE:
            return ""
        return f"{_called(name)} answered {shares[name]:.0%} of its requests from its cache."

    def _add_up(self, leave: int = 0) -> None:
        while len(self._deferred) > leave:
            self.totals.add(self._deferred.popleft())

    def _read(self) -> _Reading:
        return {name: self._statistics_of(name) for name in (None, *self._members)}

    def _refuses(self) -> bool:
        totals = self.totals
        refused = totals.first_failure is not None and totals.first_failure[0] in _REFUSALS
        return refused and totals.errors > REFUSED_SHARE * totals.requests

    def _unsteadiness(self) -> str:
        waited = self._final.longest_wait
        if waited > 0.25 + 2 * self.totals.longest_ms / 1000:
            return (
                f"A request was still unanswered after {figure(waited)} s when the run ended, "
                "and the latencies leave it out. Give it more seconds."
            )
        clients = self._traffic.concurrency
        return self.totals.littles_law_warning(clients, self.seconds) if clients else ""

    def _others_share(self, name: str | None) -> float:
        """A lower bound on other clients' traffic to a model, as a share of this run's."""
        if not (opened := self._edges.get(Event.OPENED)):
            return 0.0
        # A step may make any number of rows for the next, so only a member's requests are compared.
        calls, rows = (self._members[name], math.inf) if name else (1, self._most_rows)

        def since(reading: _Reading, answers: int) -> float:
            sent = calls * (answers + self._final.unanswered)
            return others_share(reading[name], self._last[name], sent, rows)

        # Only the first reading was taken with nothing in flight, but it also covers the warm-up.
        return since(self._first, self._answers) and since(opened[1], self.totals.answers)


def _called(member: str | None) -> str:
    return f"The ensemble's member '{member}'" if member else "The model"
