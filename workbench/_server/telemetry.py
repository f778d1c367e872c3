"""What the server records of a model's work. Serving appends once per batch; views only read.

`Statistics` holds the counters behind Triton's statistics and metrics. `Trace` holds the times of
recent batches, on `time.perf_counter_ns`. `Captures` holds recent inputs, for replay.
"""

import copy
import threading
import time
from array import array
from bisect import bisect_left
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from workbench._base.collector import note_records
from workbench._base.display import ShownAsTable, Table
from workbench._base.errors import CancelledError, traceback_of
from workbench._triton.config import ModelConfig
from workbench._triton.config.contract import Contract
from workbench._triton.messages import (
    InferRequest,
    InferResponse,
    Parameters,
    RequestTrace,
    StreamTrace,
)
from workbench._triton.tensors import Tensors

ENSEMBLE = "ensemble"  # the reason of a record that holds one request's way through the steps
STEPS = ("compute_input", "compute_infer", "compute_output")
LATENCY_BOUNDS_NS = [step * 10**power for power in range(5, 10) for step in (1, 2, 5)] + [10**10]

KEPT_REQUESTS = 20_000
_KEPT_CALLS = 200_000  # that those requests made to other models
_KEPT_RESPONSES = 1_000_000  # of the streams that have ended
_RESPONSES_OF_A_STREAM = 100_000
KEPT_SECONDS = 600
_KEPT_CHANGES = 200
_KEPT_SNAPSHOTS = 4
_WINDOW_NS = 250_000_000
_PER_SECOND = 10**9 // _WINDOW_NS
_FIGURES = ("p50_ms", "p95_ms", "p99_ms", "queue_ms", "compute_ms", "mean_batch_size")

KEPT_BATCHES = 20
KEPT_BYTES = 32 << 20  # for the last batches, and as much again for the failures
_OBJECT_BYTES = 40  # what Python adds to each element of a BYTES tensor
_MESSAGE_CHARACTERS = 4000
_TRACEBACK_CHARACTERS = 20_000

# Inputs, id, outputs, parameters, and 0 if the server made it up to fill a sequence slot.
# The request itself is not kept, since it holds its connection and its answer.
Sent: TypeAlias = tuple[Tensors, str, dict[str, Parameters], Parameters, int]


class Call(NamedTuple):
    """What a model keeps of a request that it made to another, once that has run."""

    step: str
    model: str
    request: RequestTrace
    batch: "BatchRecord"


@dataclass(slots=True, eq=False)
class BatchRecord:
    version: int
    instance: str
    reason: str  # why it stopped growing
    rows: int
    merged: int
    formed_ns: int  # when its last request joined
    assigned_ns: int  # when the policy gave it to the instance
    started_ns: int  # gathering the inputs
    executing_ns: int
    splitting_ns: int
    ended_ns: int
    requests: list[RequestTrace]  # those that succeeded
    released_ns: int = 0  # when the policy learnt that the instance was free again
    settings: object = None  # the dynamic batcher's, as the batch left
    calls: Sequence[Call] = ()  # to an ensemble's steps, or from a Python model to others
    kept_calls: int = 0  # about how many it keeps in memory, with those that they made
    # An ensemble's time in each of `STEPS`, and in queues, is the sum of its steps', as in Triton.
    summed_ns: tuple[int, int, int] | None = None
    summed_queue_ns: int = 0

    def compute_ns(self) -> tuple[int, int, int]:
        """Its time in each of `STEPS`."""
        began, ended = self.executing_ns, self.splitting_ns
        return self.summed_ns or (began - self.started_ns, ended - began, self.ended_ns - ended)

    def sum_calls(self) -> None:
        """Take account of the calls so far."""
        gathering = executing = splitting = queued = kept = 0
        for _, _, request, batch in self.calls:
            queued += batch.started_ns - request.queued_ns
            gathering += batch.executing_ns - batch.started_ns
            executing += batch.splitting_ns - batch.executing_ns
            splitting += batch.ended_ns - batch.splitting_ns
            kept += 1 + batch.kept_calls // len(batch.requests)
        self.kept_calls = kept
        if self.reason == ENSEMBLE:
            self.summed_ns, self.summed_queue_ns = (gathering, executing, splitting), queued


@dataclass(frozen=True)
class ConfigRecord:
    """What the newest version served from this moment on."""

    at_ns: int
    config: ModelConfig
    summary: str  # a few words on the change; empty for a first load
    reloaded: bool  # whether the model itself was loaded anew, and so may be another


@dataclass(slots=True)
class Totals:
    rows: int = 0
    successes: int = 0
    success_ns: int = 0
    queue_ns: int = 0
    # Each request counts the whole time of its batch, as in Triton.
    steps_ns: list[int] = field(default_factory=lambda: [0, 0, 0])
    # For each batch size: how many ran, then their time in each step.
    batches: dict[int, list[int]] = field(default_factory=dict)
    failures: Counter[str] = field(default_factory=Counter)
    failure_ns: int = 0
    cache_hits: int = 0
    cache_hit_ns: int = 0
    cache_misses: int = 0
    cache_miss_ns: int = 0
    latencies: list[int] = field(default_factory=lambda: [0] * (len(LATENCY_BOUNDS_NS) + 1))

    @property
    def executions(self) -> int:
        return sum(count for count, *_ in self.batches.values())


class Statistics:
    """Exact counters for one version of a model."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._totals = Totals()
        self._before_restart = Totals()
        self._last_inference = 0.0

    def record(self, batch: BatchRecord) -> None:
        started, ended, count = batch.started_ns, batch.ended_ns, len(batch.requests)
        with self._lock:
            totals = self._totals
            self._last_inference = time.time()
            totals.successes += count
            for request in batch.requests:
                latency = ended - request.received_ns
                totals.rows += request.rows
                totals.queue_ns += started - request.queued_ns
                totals.success_ns += latency
                totals.latencies[bisect_left(LATENCY_BOUNDS_NS, latency)] += 1
            self._add_compute(batch, batch.rows, 1, count)

    def _add_compute(self, batch: BatchRecord, rows: int, executions: int, requests: int) -> None:
        gathering, executing, splitting = batch.compute_ns()
        batches, steps = self._totals.batches, self._totals.steps_ns
        ran, a, b, c = batches.get(rows, (0, 0, 0, 0))
        batches[rows] = [ran + executions, a + gathering, b + executing, c + splitting]
        steps[0] += gathering * requests
        steps[1] += executing * requests
        steps[2] += splitting * requests

    def record_late_step(self, rows: int, step: BatchRecord) -> None:
        """A decoupled step's batch may end after its ensemble has answered."""
        with self._lock:
            self._add_compute(step, rows, 0, 1)

    def record_failure(self, reason: str, duration_ns: int) -> None:
        with self._lock:
            self._totals.failures[reason] += 1
            self._totals.failure_ns += duration_ns

    def record_cache_hit(self, lookup_ns: int, latency_ns: int) -> None:
        with self._lock:
            totals = self._totals
            self._last_inference = time.time()
            totals.cache_hits += 1
            totals.cache_hit_ns += lookup_ns
            totals.successes += 1
            totals.success_ns += latency_ns
            totals.latencies[bisect_left(LATENCY_BOUNDS_NS, latency_ns)] += 1

    def record_cache_miss(self, lookup_ns: int) -> None:
        with self._lock:
            self._totals.cache_misses += 1
            self._totals.cache_miss_ns += lookup_ns

    def restart(self) -> None:
        """After a reload the statistics start from zero, while the metrics carry on."""
        self._before_restart = self.totals()
        self._last_inference = 0.0

    def totals(self) -> Totals:
        with self._lock:
            return copy.deepcopy(self._totals)

    def report(self) -> dict[str, Any]:
        """One entry of the protocol's `model_stats`, less the name and version."""
        now, before = self.totals(), self._before_restart
        earlier = _durations(before)
        sizes = {
            size: [a - b for a, b in zip(row, before.batches.get(size, [0] * 4), strict=True)]
            for size, row in sorted(now.batches.items())
        }
        return {
            "last_inference": int(self._last_inference * 1000),
            "inference_count": now.rows - before.rows,
            "execution_count": now.executions - before.executions,
            "inference_stats": {
                name: {"count": count - earlier[name][0], "ns": ns - earlier[name][1]}
                for name, (count, ns) in _durations(now).items()
            },
            "response_stats": {},
            "batch_stats": [
                {"batch_size": size}
                | {step: {"count": count, "ns": ns} for step, ns in zip(STEPS, times, strict=True)}
                for size, (count, *times) in sizes.items()
                if count
            ],
            "memory_usage": [],
        }


def _durations(totals: Totals) -> dict[str, tuple[int, int]]:
    computed = totals.successes - totals.cache_hits
    return {
        "success": (totals.successes, totals.success_ns),
        "fail": (totals.failures.total(), totals.failure_ns),
        "queue": (totals.successes, totals.queue_ns),
        **{step: (computed, ns) for step, ns in zip(STEPS, totals.steps_ns, strict=True)},
        "cache_hit": (totals.cache_hits, totals.cache_hit_ns),
        "cache_miss": (totals.cache_misses, totals.cache_miss_ns),
    }


@dataclass(frozen=True, repr=False)
class Activity(ShownAsTable):
    """A model's traffic as the server saw it, from a request's arrival to the end of its batch.

    A stream counts when it ends, with the time to its last response.

    `windows` has a dict for each quarter second: its end as `time`, `throughput` in requests per
    second, `p50_ms`, `p95_ms`, `p99_ms`, `queue_ms`, `compute_ms` and `mean_batch_size`. The last
    six are None in a window with no requests. `batch_sizes` counts the batches of each size.
    `changes` has the `time` and `summary` of each config change. Times are seconds since the epoch.
    """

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


@dataclass(slots=True)
class _Window:
    number: int
    latencies: "array[int]" = field(default_factory=lambda: array("q"))
    queue_ns: int = 0
    compute_ns: int = 0
    sizes: list[int] = field(default_factory=list)

    def figures(self) -> dict[str, float]:
        """This holds up a request, so it must be quick."""
        ordered, count = np.array(self.latencies), len(self.latencies)
        ordered.sort()
        # A stream may end in a later window than any of its batches.
        sizes = {"mean_batch_size": sum(self.sizes) / len(self.sizes)} if self.sizes else {}
        if not count:
            return sizes
        return {
            "throughput": count * _PER_SECOND,
            **{f"p{rank}_ms": ordered.item(count * rank // 100) / 1e6 for rank in (50, 95, 99)},
            "queue_ms": self.queue_ns / count / 1e6,
            "compute_ms": self.compute_ns / count / 1e6,
            **sizes,
        }


class Trace:
    """A model's recent batches, across reloads and versions, and a summary per quarter second."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._batches: deque[BatchRecord] = deque()
        self._kept = self._kept_calls = 0
        self._ended_streams: deque[StreamTrace] = deque()
        self._kept_responses = 0
        self._window = _Window(0)
        self._closed: deque[tuple[int, dict[str, float], Counter[int]]] = deque(
            maxlen=KEPT_SECONDS * _PER_SECOND
        )
        self._changes: deque[ConfigRecord] = deque(maxlen=_KEPT_CHANGES)
        # By end time. A paused timeline may ask for batches that have since been dropped.
        self._snapshots: dict[int, list[BatchRecord]] = {}

    def record(self, batch: BatchRecord) -> None:
        started, ended, requests = batch.started_ns, batch.ended_ns, batch.requests
        compute_ns = sum(batch.summed_ns) if batch.summed_ns else ended - started
        note_records(len(requests))
        with self._lock:
            self._batches.append(batch)
            self._kept += len(requests)
            self._kept_calls += batch.kept_calls
            while self._kept > KEPT_REQUESTS or self._kept_calls > _KEPT_CALLS:
                oldest = self._batches.popleft()
                self._kept -= len(oldest.requests)
                self._kept_calls -= oldest.kept_calls
            window = self._window_at(ended)
            window.sizes.append(batch.rows)
            if requests[0].stream:  # each is counted as it ends
                return
            window.compute_ns += compute_ns * len(requests)
            window.queue_ns += batch.summed_queue_ns
            for request in requests:
                window.latencies.append(ended - request.received_ns)
                window.queue_ns += started - request.queued_ns

    def watch(self, request: InferRequest, started_ns: int) -> None:
        """Time the responses of a request that may outlast its batch, which starts now."""
        received = request.received_ns or request.queued_ns
        request.stream = stream = StreamTrace(received, request.queued_ns, started_ns)
        request.respond = partial(self._time_response, request, stream, request.respond)

    def _time_response(
        self,
        request: InferRequest,
        stream: StreamTrace,
        respond: Callable[[InferResponse], None],
        response: InferResponse,
    ) -> None:
        now, times = time.perf_counter_ns(), stream.responses_ns
        if stream.over:  # between two iterations, both the model and the scheduler may end it
            return respond(response)
        if response.error or request.cancelled:
            stream.failed = True
        elif response.outputs:
            del times[_RESPONSES_OF_A_STREAM - 1 :]  # the latest always has a place
            times.append(now)
        if response.final:
            stream.over = True
            self._end(stream, now)
        return respond(response)

    def _end(self, stream: StreamTrace, now: int) -> None:
        with self._lock:
            self._ended_streams.append(stream)
            self._kept_responses += len(stream.responses_ns)
            while (
                self._kept_responses > _KEPT_RESPONSES or len(self._ended_streams) > KEPT_REQUESTS
            ):
                oldest = self._ended_streams.popleft()
                self._kept_responses -= len(oldest.responses_ns)
                oldest.ended_ns = 0
                del oldest.responses_ns[:]
            if not stream.failed:
                stream.ended_ns, last = now, (stream.responses_ns or [now])[-1]
                window = self._window_at(now)
                window.latencies.append(last - stream.received_ns)
                window.queue_ns += stream.started_ns - stream.queued_ns
                window.compute_ns += last - stream.started_ns

    def note_change(self, change: ConfigRecord) -> None:
        with self._lock:
            self._changes.append(change)

    def last_ended_ns(self, before_ns: int) -> int | None:
        with self._lock:
            ends = (batch.ended_ns for batch in reversed(self._batches))
            return next((each for each in ends if each <= before_ns), None)

    def configs(self) -> list[ConfigRecord]:
        with self._lock:
            return list(self._changes)

    def batches(
        self, since_ns: int, until_ns: int | None = None, most: int | None = None
    ) -> list[BatchRecord]:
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
        return _latest(batches, since_ns, most)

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
                {"time": epoch + (number + 1) / _PER_SECOND, **idle, **busy.get(number, {})}
                for number in range(first, end)
            ],
            batch_sizes=dict(sorted(sizes.items())),
            changes=[{"time": epoch + c.at_ns / 1e9, "summary": c.summary} for c in changes],
        )

    def _window_at(self, now: int) -> _Window:
        window = self._window
        if (number := now // _WINDOW_NS) > window.number:
            if window.sizes or window.latencies:
                self._closed.append((window.number, window.figures(), Counter(window.sizes)))
            window = self._window = _Window(number)
        return window


def _latest(records: list[BatchRecord], since_ns: int, most: int | None) -> list[BatchRecord]:
    first, count = len(records), 0
    while first and records[first - 1].ended_ns >= since_ns and (most is None or count < most):
        first -= 1
        count += len(records[first].requests)
    return records[first:]


@dataclass(slots=True, eq=False)
class KeptBatch:
    number: int
    time: float  # seconds since the epoch
    version: int
    contract: Contract | None  # the one that reshaped the inputs, if any has
    requests: list[Sent]
    size: int
    too_large: bool = False  # and so the requests have no inputs
    errors: Sequence[str] = ()  # one for each request if any failed; "" for one that did not
    traceback: str = ""
    refused: bool = False  # it never reached the model
    repeats: int = 1


class Captures:
    """A model's last batches and last failures.

    Nothing is copied: a batch refers to the arrays that the model was given. What the client sent,
    before any reshape or sequence input, is worked out from them on request.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._numbers = count(1)
        self._recent: deque[KeptBatch] = deque()
        self._recent_bytes = 0
        # By message, so that one mistake made a thousand times does not push out the others.
        self._failed: OrderedDict[str, KeptBatch] = OrderedDict()

    def keep(
        self, version: int, contract: Contract | None, requests: Sequence[InferRequest]
    ) -> KeptBatch:
        batch = self._describe(version, contract, requests)
        with self._lock:
            recent = self._recent
            recent.append(batch)
            self._recent_bytes += batch.size
            while len(recent) > KEPT_BATCHES or self._recent_bytes > KEPT_BYTES:
                self._recent_bytes -= recent.popleft().size
        return batch

    def keep_and_watch(
        self, version: int, contract: Contract, requests: Sequence[InferRequest]
    ) -> KeptBatch:
        """As `keep`, for requests whose errors may come after the end of their batch."""
        batch = self.keep(version, contract, requests)
        for index, request in enumerate(requests):
            request.respond = partial(self._watch, batch, index, request.respond)
        return batch

    def _watch(
        self,
        batch: KeptBatch,
        index: int,
        respond: Callable[[InferResponse], None],
        response: InferResponse,
    ) -> None:
        error = response.error
        is_new = error and not (batch.errors and batch.errors[index])
        if is_new and not isinstance(error, CancelledError):
            self.fail(batch, [error if i == index else None for i in range(len(batch.requests))])
        respond(response)

    def _describe(
        self, version: int, contract: Contract | None, requests: Sequence[InferRequest]
    ) -> KeptBatch:
        sent: list[Sent] = []
        size = 0
        for each in requests:
            sent.append((each.inputs, each.id, each.outputs, each.parameters, each.queued_ns))
            size += len(each.id)
            if each.parameters:
                size += len(str(each.parameters))
            for tensor in each.inputs.values():
                base = tensor.base  # a slice of an earlier step's batch keeps all of that alive
                whole = base if type(base) is np.ndarray else tensor
                size += whole.nbytes
                if whole.dtype.hasobject:
                    size += sum(map(len, tensor.flat)) + _OBJECT_BYTES * whole.size
        batch = KeptBatch(next(self._numbers), time.time(), version, contract, sent, size)
        if size > KEPT_BYTES:
            batch.requests = [({}, "", {}, {}, each.queued_ns) for each in requests]
            batch.size, batch.too_large = 0, True
        return batch

    def fail(self, batch: KeptBatch, errors: Sequence[BaseException | None]) -> None:
        """Errors are kept as text, since an exception holds every frame that it passed."""
        first = next(error for error in errors if error)
        known = batch.errors or [""] * len(errors)
        batch.errors = [
            str(error or text)[:_MESSAGE_CHARACTERS]
            for error, text in zip(errors, known, strict=True)
        ]
        batch.traceback = traceback_of(first)[-_TRACEBACK_CHARACTERS:]
        message = str(first)[:_MESSAGE_CHARACTERS]
        with self._lock:
            failed = self._failed
            if (earlier := failed.pop(message, batch)) is not batch:
                batch.repeats = earlier.repeats + 1
            if not (any(known) and batch in failed.values()):
                failed[message] = batch
            while len(failed) > KEPT_BATCHES or sum(b.size for b in failed.values()) > KEPT_BYTES:
                failed.popitem(last=False)

    def refuse(
        self, version: int, contract: Contract | None, request: InferRequest, error: BaseException
    ) -> None:
        batch = self._describe(version, contract, [request])
        batch.refused = True
        self.fail(batch, [error])

    def clear(self) -> None:
        with self._lock:
            self._recent.clear()
            self._recent_bytes = 0
            self._failed.clear()

    def recent(self) -> list[KeptBatch]:
        """Newest first."""
        with self._lock:
            return list(reversed(self._recent))

    def failures(self) -> list[KeptBatch]:
        """Newest first."""
        with self._lock:
            return list(reversed(self._failed.values()))


@dataclass(frozen=True)
class Telemetry:
    """Where one version's work is recorded. It outlives each loaded copy of that version."""

    statistics: Statistics
    trace: Trace
    captures: Captures
