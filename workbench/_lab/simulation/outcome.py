"""Runs the engine once, and turns its events into figures."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from operator import attrgetter

import numpy as np

from workbench._base.errors import RequestError
from workbench._lab.figures import OVERLOADED, UNSETTLED
from workbench._lab.load.settling import REFUSED_SHARE, drift_and_error
from workbench._lab.recording import REASON_CODES, Batches, Period, Recording, Requests
from workbench._lab.run import LATENCY_KEYS, PERCENTILES
from workbench._lab.simulation.engine import Engine, Execution, ModelCosts, Overheads
from workbench._lab.simulation.scenarios import ConfigVariant, RequestSpec, Workload
from workbench._lab.traffic import Traffic
from workbench._triton.tensors import Array

_WARMUP_SHARE = 0.1
_TOLERANCE = 0.25  # as for a measurement of fixed length
_SATURATED_ROUNDS = 4
_LONGER = (1, 4, 16)


class Outcome:
    """The figures of one simulation. Like a measurement's, they leave out a warm-up."""

    def __init__(
        self, variant: ConfigVariant, workload: Workload, costs: ModelCosts, overheads: Overheads
    ) -> None:
        _check_rows(variant, workload.request_specs)
        traffic, count = workload.traffic, workload.count()
        engine = Engine(
            variant.batching, variant.instances, costs.speed(variant.instances), overheads
        )
        last_sent = 0
        if traffic.concurrency:
            engine.start_clients(traffic.concurrency, workload.request_specs)
        else:
            times = np.rint(np.fromiter(traffic._schedule(), float, count) * 1e9)
            engine.schedule(times, workload.request_specs)
            last_sent = int(times[-1])
        engine.run(count)
        self.executions = engine.executions
        answered = engine.answered
        sent, ended = _column(answered, "sent"), _column(answered, "answered")
        sizes = np.array([len(each.batch.requests) for each in self.executions], np.int64)
        first = 0 if traffic._replayed else _after_warmup(sizes, len(answered), traffic)
        skipped = int(sizes[:first].sum())
        self._measured, self._sizes = self.executions[first:], sizes[first:]
        began = int(ended[skipped - 1]) if skipped else 0
        latencies = (ended - sent)[skipped:] / 1e6
        self.requests = len(latencies)
        self.errors = sum(request.answered >= began for request in engine.refused)
        self.seconds = (int(ended.max(initial=0)) - began) / 1e9
        self.throughput = self.requests / self.seconds if self.seconds else 0.0
        self.latency_ms = dict.fromkeys(LATENCY_KEYS, math.nan)
        if self.requests:
            values = [float(latencies.mean()), *np.percentile(latencies, PERCENTILES).tolist()]
            self.latency_ms = dict(zip(LATENCY_KEYS, values, strict=True))
        self.marks: tuple[str, ...] = ()
        if self.errors > REFUSED_SHARE * self.requests:
            self.marks = (OVERLOADED,)
        elif traffic.rate:
            growing = _keeps_growing(latencies, last_sent / 1e6)
            if growing or self._is_past_capacity(variant, workload, costs, overheads):
                self.marks = (OVERLOADED,)
            elif _drifts(latencies):
                self.marks = (UNSETTLED,)

    def _is_past_capacity(
        self, variant: ConfigVariant, workload: Workload, costs: ModelCosts, overheads: Overheads
    ) -> bool:
        """Compare with a saturated server, since a slight overload grows too slowly to see."""
        rate, room = (
            workload.traffic.rate or 0,
            variant.instances * max(1, variant.config.max_batch_size),
        )
        if self.errors or not self.latency_ms["mean"] / 1000 * rate > 2 * room:
            return False
        crowd = Workload(Traffic(_SATURATED_ROUNDS * room), workload.request_specs, 600)
        saturated = Outcome(variant, crowd, costs, overheads)
        return not saturated.errors and rate > saturated.throughput

    def batch_sizes(self) -> dict[int, int]:
        return dict(sorted(Counter(map(attrgetter("batch.rows"), self._measured)).items()))

    def server_ms(self) -> tuple[float, float]:
        """A request's mean time in the queue and in its batch."""
        if not self.requests:
            return math.nan, math.nan
        started, ended = (_column(self._measured, name) for name in ("started", "ended"))
        requests = itertools.chain.from_iterable(map(attrgetter("batch.requests"), self._measured))
        queue = np.repeat(started, self._sizes) - _column(requests, "queued_ns")
        compute = np.repeat(ended - started, self._sizes)
        return float(queue.sum() / self.requests / 1e6), float(compute.sum() / self.requests / 1e6)


def settled_outcome(
    variant: ConfigVariant, workload: Workload, costs: ModelCosts, overheads: Overheads
) -> Outcome:
    """Near its capacity a queue takes long to settle, so this simulates more until it has."""
    for factor in _LONGER:
        longer = replace(workload, requests=factor * workload.count())
        if UNSETTLED not in (outcome := Outcome(variant, longer, costs, overheads)).marks:
            break
    return outcome


def _column(things: Iterable[object], name: str) -> Array:
    return np.fromiter(map(attrgetter(name), things), np.int64)


def _after_warmup(sizes: Array, answered: int, traffic: Traffic) -> int:
    """The index of the first batch after the warm-up."""
    warmup = max(answered * _WARMUP_SHARE, 2 * (traffic.concurrency or 0))
    first = int(np.searchsorted(np.cumsum(sizes), warmup)) + 1
    return first if first < len(sizes) else 0


def recording_of(model: str, variant: ConfigVariant, executions: Sequence[Execution]) -> Recording:
    shapes: dict[object, int] = {}
    requests = [
        (
            *(request.received, request.queued_ns, request.replied, request.rows),
            *(shapes.setdefault(request.shape_key, len(shapes)), request.priority, index),
        )
        for index, each in enumerate(executions)
        for request in each.batch.requests
    ]
    batches = [
        (
            *(batch.instance, REASON_CODES[batch.reason], batch.rows, batch.merged),
            *(batch.formed_ns, batch.started_ns, each.started, each.executing),
            *(each.splitting, each.ended, each.released),
        )
        for each in executions
        for batch in [each.batch]
    ]
    return Recording(
        model,
        Requests.of(requests),
        Batches.of(batches),
        [Period(variant.batching, variant.instances, batched=variant.config.max_batch_size > 0)],
        [f"instance {number}" for number in range(variant.instances)],
        shapes=[shape if isinstance(shape, tuple) else () for shape in shapes] or [()],
        backend=variant.config.backend,
        simulated=True,
    )


def _check_rows(variant: ConfigVariant, request_specs: Sequence[RequestSpec]) -> None:
    rows, limit = max(spec[0] for spec in request_specs), variant.config.max_batch_size
    if rows > max(1, limit):
        raise RequestError(
            f"this traffic has a request of {rows} rows, which max_batch_size {limit} would "
            f"refuse; make it at least {rows}"
        )


def _drifts(latencies: Array) -> bool:
    if len(latencies) < 40:
        return False
    parts = np.array_split(np.log(latencies + 1e-6), 8)
    drift, _ = drift_and_error([float(part.mean()) for part in parts])
    return drift > _TOLERANCE


def _keeps_growing(latencies: Array, span_ms: float) -> bool:
    """Whether even the quickest answers fall further and further behind the schedule."""
    if len(latencies) < 40:
        return False
    early, *_, late = (part.min() for part in np.array_split(latencies, 4))
    return bool(late - early > 0.02 * span_ms and late > 2 * early)
