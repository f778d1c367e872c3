"""Runs the engine once, and turns its events into figures."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from operator import attrgetter
from typing import Any, TypeAlias

import numpy as np

from workbench._base.errors import RequestError
from workbench._lab.figures import OVERLOADED, UNSETTLED
from workbench._lab.load.settling import FEW_ANSWERS, REFUSED_SHARE, LoadTiming, drift_and_error
from workbench._lab.recording import (
    REASON_CODES,
    Batches,
    Calls,
    Period,
    Pipeline,
    Recording,
    Requests,
    Streams,
)
from workbench._lab.run import LATENCY_KEYS, PERCENTILES
from workbench._lab.simulation.engine import (
    BatchSpeed,
    Device,
    Engine,
    Execution,
    ModelCosts,
    Overheads,
)
from workbench._lab.simulation.pipeline_engine import PipelineCosts, PipelineEngine
from workbench._lab.simulation.scenarios import ConfigVariant, RequestSpec, Workload
from workbench._lab.simulation.stream_engine import StreamEngine
from workbench._lab.traffic import Traffic
from workbench._server import ENSEMBLE
from workbench._server.scheduling import Batcher, slots_of
from workbench._triton.tensors import Array

_WARMUP_SHARE = 0.1
_TOLERANCE = 0.25  # as for a measurement of fixed length
_SATURATED_ROUNDS = 4
_LONGER = (1, 4, 16)
_PARTS = 8
COMPARED = ("mean", "p50", "p99")
_RATES = ("throughput", "responses_per_second")
Costs: TypeAlias = ModelCosts | PipelineCosts


class Outcome:
    """The figures of one simulation. Like a measurement's, they leave out a warm-up."""

    def __init__(
        self, variant: ConfigVariant, workload: Workload, costs: Costs, overheads: Overheads
    ) -> None:
        self.variant, self.workload, self.costs, self.overheads = (
            variant,
            workload,
            costs,
            overheads,
        )
        _check_rows(variant, workload.request_specs)
        traffic, count = workload.traffic, workload.count()
        if not traffic.concurrency:
            overheads = overheads.with_work_times(overheads.scheduled)
        self._engine = engine = _engine(variant, costs, overheads)
        specs = list(map(variant.as_queued, workload.request_specs))
        last_sent = 0
        if traffic.concurrency:
            engine.start_clients(traffic.concurrency, specs)
        else:
            times = np.rint(np.fromiter(traffic._schedule(), float, count) * 1e9)
            engine.schedule(times, specs)
            last_sent = int(times[-1])
        engine.run(int(count * _WARMUP_SHARE))
        engine.add_stalls(1 / _WARMUP_SHARE - 1)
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
        self.latency_ms = _spread(latencies)
        self._counted = answered[skipped:]
        self.marks: tuple[str, ...] = ()
        if self.errors > REFUSED_SHARE * self.requests:
            self.marks = (OVERLOADED,)
        elif traffic.rate:
            growing = _keeps_growing(latencies, last_sent / 1e6)
            if growing or self._is_past_capacity():
                self.marks = (OVERLOADED,)
            elif _drifts(latencies):
                self.marks = (UNSETTLED,)

    @cached_property
    def figures(self) -> dict[str, float]:
        """Those that are compared with a measurement."""
        return self._figures_of(self._counted, self.seconds)

    @cached_property
    def noise(self) -> dict[str, float]:
        """How far chance alone parts each figure from a short measurement's, in logarithms."""
        size = self.requests // _PARTS
        if self.workload.traffic._replayed or size < 2:  # a replay is measured whole
            return dict.fromkeys(self.figures, 0.0)
        starts = range(self.requests - size * _PARTS, self.requests, size)
        span = self.seconds / _PARTS
        parts = [self._figures_of(self._counted[at : at + size], span) for at in starts]
        logs = {key: np.log([part[key] + 1e-9 for part in parts]) for key in self.figures}
        spreads = {key: float(each.std(ddof=1)) for key, each in logs.items()}
        if self.workload.traffic.concurrency:  # by Little's law
            pace = spreads["mean"]
        else:
            sent = np.sort(_column(self._counted, "sent"))[starts[0] :].reshape(_PARTS, size)
            pace = float(np.log(np.ptp(sent, axis=1) + 1).std(ddof=1))
        spreads |= {key: math.hypot(spreads[key], pace) for key in _RATES if key in spreads}
        # The simulation's own error adds to that of a measurement. One of sparse traffic goes on
        # until its latency has settled, but gives its throughput only a few answers.
        shorter = min(span / LoadTiming.least, size / FEW_ANSWERS)
        return {
            key: spread * math.sqrt(1 / _PARTS + (shorter if key in _RATES else min(1, shorter)))
            for key, spread in spreads.items()
        }

    def _figures_of(self, requests: Sequence[Any], seconds: float) -> dict[str, float]:
        latency = _spread((_column(requests, "answered") - _column(requests, "sent")) / 1e6)
        found = {"throughput": len(requests) / (seconds or math.inf)}
        found |= {key: latency[key] for key in COMPARED}
        if self.variant.streams:
            responses = sum(request.length for request in requests)
            found["responses_per_second"] = responses / (seconds or math.inf)
            found["first_response"] = _first_response_ms(requests)["mean"]
        return found

    def _is_past_capacity(self) -> bool:
        """Compare with a saturated server, since a slight overload grows too slowly to see."""
        variant, workload = self.variant, self.workload
        rate = workload.traffic.rate or 0
        room = sum(m.instances * max(1, m.config.max_batch_size) for m in variant.models.values())
        if self.errors or not self.latency_ms["mean"] / 1000 * rate > 2 * room:
            return False
        crowd = Workload(Traffic(_SATURATED_ROUNDS * room), workload.request_specs, 600)
        saturated = Outcome(variant, crowd, self.costs, self.overheads)
        return not saturated.errors and rate > saturated.throughput

    def batch_sizes(self) -> dict[int, int]:
        engine = self._engine
        batches = engine.log.executions if isinstance(engine, StreamEngine) else self._measured
        return dict(sorted(Counter(map(attrgetter("batch.rows"), batches)).items()))

    def responses(self) -> int:
        return sum(request.length for request in self._counted)

    def stream_ms(self) -> tuple[dict[str, float], dict[str, float]]:
        """The times to the first response and between responses."""
        requests: list[Any] = self._counted
        gaps = [b - a for request in requests for a, b in itertools.pairwise(request.responses)]
        return _first_response_ms(requests), _spread(np.array(gaps) / 1e6)

    def padding(self) -> float:
        """The share of the positions computed by models that pad which held only padding."""
        real = computed = 0
        for name, model in self.variant.models.items():
            for each in self._executions_of(name) if model.pad_to is not None else ():
                requests = each.batch.requests
                real += sum(request.rows * request.length for request in requests)
                computed += each.batch.rows * max(model.pad_to or 0, *(r.length for r in requests))
        return 1 - real / computed if computed else 0.0

    def largest(self, model: str) -> tuple[int, int]:
        """The most rows in a batch of that model, and the greatest length that it ran at."""
        if self.variant.streams:
            return max(self.batch_sizes(), default=1), 0
        batches = [each.batch for each in self._executions_of(model)]
        lengths = {request.length for batch in batches for request in batch.requests}
        least = self.variant.models[model].pad_to or 0
        return max((batch.rows for batch in batches), default=1), max({least, *lengths})

    def recording(self, name: str) -> Recording:
        engine, costs = self._engine, self.costs
        if isinstance(engine, PipelineEngine) and isinstance(costs, PipelineCosts):
            return _pipeline_recording(name, self.variant, engine, costs)
        if isinstance(engine, StreamEngine):
            return recording_of(name, self.variant, *engine.log.for_recording())
        return recording_of(name, self.variant, self.executions)

    def _executions_of(self, model: str) -> Sequence[Execution]:
        engine = self._engine
        return (
            engine.step_executions[model] if isinstance(engine, PipelineEngine) else self._measured
        )

    def server_ms(self) -> tuple[float, float]:
        """A request's mean time in the queue and in its batch."""
        if not self.requests:
            return math.nan, math.nan
        started, ended = (_column(self._measured, name) for name in ("started", "ended"))
        requests = itertools.chain.from_iterable(map(attrgetter("batch.requests"), self._measured))
        queue = np.repeat(started, self._sizes) - _column(requests, "queued_ns")
        compute = np.repeat(ended - started, self._sizes)
        return float(queue.sum() / self.requests / 1e6), float(compute.sum() / self.requests / 1e6)


def _engine(variant: ConfigVariant, costs: Costs, overheads: Overheads) -> Engine:
    if isinstance(costs, PipelineCosts):
        for specs, step in zip(zip(*costs.journeys, strict=True), costs.steps, strict=True):
            _check_rows(variant.steps[step.model], specs)
        speeds = {
            name: _speed(
                step, costs.of(name), overheads, _python_ns(name, variant, costs, overheads)
            )
            for name, step in variant.steps.items()
        }
        engine: Engine = PipelineEngine(variant, costs, speeds, overheads)
    elif variant.streams:
        engine = StreamEngine(variant, costs, overheads)
    else:
        device = Device(_speed(variant, costs, overheads))
        engine = Engine(Batcher(variant.batching), variant.instances, device, overheads)
    engine.expires = any(
        policy.timeout_ns
        for model in variant.models.values()
        for policy in (model.batching.queue_policy, *model.batching.level_policies.values())
    )
    return engine


def _python_ns(
    model: str, variant: ConfigVariant, costs: PipelineCosts, overheads: Overheads
) -> float:
    """How long a request's steps outside `model` hold the server's interpreter."""
    total = 0.0
    for step in costs.steps:
        if step.model != model:
            own = costs.of(step.model)
            total += overheads.gather[0] + overheads.finish[0] + overheads.handover
            if variant.steps[step.model].config.backend == "function" and own.takes_turns:
                total += own.speed(1).cost(1)
    return total


def _speed(
    variant: ConfigVariant, costs: ModelCosts, overheads: Overheads, others_ns: float = 0
) -> BatchSpeed:
    if variant.pad_to is None:
        return costs.speed(variant.instances)
    # The step that pads is a model.py, which calls the model. So a batch crosses between processes
    # four times, and each request is read and answered once more. The call also needs the
    # interpreter just when the batch before has set off its other steps, so it waits for those.
    message = overheads.decode + overheads.enqueue + overheads.reply
    added = (4 * (overheads.wake + overheads.turn + message), message + int(others_ns))
    return costs.speed(variant.instances, variant.pad_to, added)


def settled_outcome(
    variant: ConfigVariant, workload: Workload, costs: Costs, overheads: Overheads
) -> Outcome:
    """Near its capacity a queue takes long to settle, so this simulates more until it has."""
    for factor in _LONGER:
        longer = replace(workload, requests=factor * workload.count())
        if UNSETTLED not in (outcome := Outcome(variant, longer, costs, overheads)).marks:
            break
    return outcome


def _first_response_ms(requests: Sequence[Any]) -> dict[str, float]:
    """The first response takes as long to reach the client as the last did."""
    first = [r.responses[0] + r.answered - r.responses[-1] - r.sent for r in requests]
    return _spread(np.array(first) / 1e6)


def _spread(times: Array) -> dict[str, float]:
    if not len(times):
        return dict.fromkeys(LATENCY_KEYS, math.nan)
    values = [float(times.mean()), *np.percentile(times, PERCENTILES).tolist()]
    return dict(zip(LATENCY_KEYS, values, strict=True))


def _column(things: Iterable[object], name: str) -> Array:
    return np.fromiter(map(attrgetter(name), things), np.int64)


def _after_warmup(sizes: Array, answered: int, traffic: Traffic) -> int:
    """The index of the first batch after the warm-up."""
    warmup = max(answered * _WARMUP_SHARE, 2 * (traffic.concurrency or 0))
    first = int(np.searchsorted(np.cumsum(sizes), warmup)) + 1
    return first if first < len(sizes) else 0


def _pipeline_recording(
    name: str, variant: ConfigVariant, engine: PipelineEngine, costs: PipelineCosts
) -> Recording:
    rows = {each.batch.requests[0]: row for row, each in enumerate(engine.executions)}
    members, calls = {}, []
    for model, executions in engine.step_executions.items():
        first = engine.owners.index(model)
        members[model] = recording_of(model, variant.steps[model], executions, first_instance=first)
        requests: list[Any] = [r for each in executions for r in each.batch.requests]
        calls += [
            (request.step, rows[request.journey.request], row)
            for row, request in enumerate(requests)
            if request.journey.request in rows
        ]
    pipeline = Pipeline(list(costs.steps), members, Calls.of(calls))
    return recording_of(name, variant, engine.executions, pipeline=pipeline)


def recording_of(
    model: str,
    variant: ConfigVariant,
    executions: Sequence[Execution],
    streams: Streams | None = None,
    first_instance: int = 0,
    pipeline: Pipeline | None = None,
) -> Recording:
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
            batch.instance - first_instance,
            *(REASON_CODES[ENSEMBLE if pipeline else batch.reason], batch.rows, batch.merged),
            *(batch.formed_ns, batch.started_ns, each.started, each.executing),
            *(each.splitting, each.ended, each.released),
        )
        for each in executions
        for batch in [each.batch]
    ]
    batched, slots = variant.config.max_batch_size > 0, slots_of(variant.config)
    return Recording(
        model,
        Requests.of(requests),
        Batches.of(batches),
        [Period(variant.batching, variant.instances, batched=batched, slots=slots)],
        [f"instance {number}" for number in range(variant.instances)],
        shapes=[shape if isinstance(shape, tuple) else () for shape in shapes] or [()],
        backend=variant.config.backend,
        simulated=True,
        pipeline=pipeline,
        streams=streams,
    )


def _check_rows(variant: ConfigVariant, request_specs: Sequence[RequestSpec]) -> None:
    rows, limit = max(spec[0] for spec in request_specs), variant.config.max_batch_size
    if rows > 1 and variant.streams:
        raise RequestError("a stream is simulated with one row in each request; give such inputs")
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
