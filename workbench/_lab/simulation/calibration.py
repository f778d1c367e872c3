"""Learns the server's own overheads from a few seconds of real load on a private server.

It sends a fixed set of short loads, called probes. Their traces show most overheads directly. The
rest are hidden in waits for a core or for the interpreter, so `fit` then scales the overheads until
simulating the probes gives the latencies that were measured.
"""

import math
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, TypeAlias

import numpy as np

from workbench._base.errors import CancelledError
from workbench._lab.figures import OVERLOADED
from workbench._lab.load.settling import LoadTiming
from workbench._lab.recording import Batches, Recording
from workbench._lab.run import Run
from workbench._lab.simulation.costs import interpolate
from workbench._lab.simulation.engine import ModelCosts, Overheads, coldness
from workbench._lab.simulation.measured_model import MeasuredModel
from workbench._lab.simulation.outcome import Costs, Outcome
from workbench._lab.simulation.pipeline_engine import PipelineCosts
from workbench._lab.simulation.ranges import (
    SomeCosts,
    Uncertainty,
    log_ratio,
    scaled,
    uncertainty_of,
)
from workbench._lab.simulation.scenarios import ConfigVariant, RequestSpec, Workload
from workbench._lab.traffic import Traffic
from workbench._server.scheduling import NEVER
from workbench._triton.tensors import Array

# How far each first estimate may be off, as the standard deviation of its logarithm.
_UNCERTAINTY = {
    "wake": 0.4,
    "turn": 0.8,
    "lag": 0.6,
    "request": 0.25,
    "scheduled": 0.2,
    "batch": 0.5,
    "handover": 0.7,
    "switch": 0.8,
    "chill": 0.5,
    "compute": 0.1,
    "fewer threads": 0.25,  # those timings were taken at another moment, and machines drift
    "several": 0.8,
    "sharing": 0.15,
    "hiccups": 0.6,
    "crowding": 0.6,
    "unevenness": 0.5,
}
_MEAN_NOISE, _TAIL_NOISE = 0.05, 0.1  # of a probe's figures, likewise
_OUTLIER = 2.5  # an error of that many times the noise counts for half
_FITTED, _PARTS = ("mean", "p50", "p90"), 6
_FIT_ROUNDS = 2
_FIT_REQUESTS = 400
_SHORTEST, _LONGEST = 0.15, 0.4  # seconds that a probe measures for
_ROUNDS, _ARRIVALS = 12, 100  # that it should see, of a closed loop and of an open one
_PIPELINE_TIMING = LoadTiming(warmup=0.15, seconds=0.6)
_PIPELINE_CROWD = 9
_SLOWEST_NS = 150_000_000  # a probe with a longer round would not finish in time
_CROWD = 48
_MOST_PROBES = 13
_USUAL_OVERHEAD_NS = 100_000  # for one request; it only sets how hard a probe pushes
_SLOW_WAKE_NS = 300_000  # a thread that took this much longer than usual met a stall
_STALL_NS = 150_000  # the shortest that can be told from the usual gaps between answers
_EDGE_SECONDS = 0.005  # at a window's start, in which the load reads the server's statistics
_JITTER_SAMPLES = 997  # a prime, so that it does not fall into step with the batches
_Probe: TypeAlias = tuple[Traffic, dict[str, Any], LoadTiming]  # the second has its settings


@dataclass(frozen=True)
class CalibrationRun:
    """One probe: its config, its workload and what was measured."""

    variant: ConfigVariant
    workload: Workload
    run: Run

    @cached_property
    def figures(self) -> dict[str, float]:
        """The latencies of a typical part of it, since the fit simulates no stalls."""
        run = self.run
        if run.errors or run.requests < 100 * _PARTS:
            return run.latency_ms
        latencies = np.minimum((run.finish_times - run.send_times) * 1000, run.latency_ms["p99"])
        parts = np.array_split(latencies, _PARTS)
        figures = [[part.mean(), *np.percentile(part, [50, 90])] for part in parts]
        return dict(zip(_FITTED, np.median(figures, axis=0).tolist(), strict=True))


def fit(
    costs: SomeCosts, overheads: Overheads, probes: Sequence[CalibrationRun]
) -> tuple[SomeCosts, Overheads, Uncertainty]:
    """Scale the estimates to fit the probes, by Gauss-Newton on their logarithms.

    A value that no probe depends on keeps its first estimate. The loss is Cauchy's, so that a probe
    which met a slow moment of the machine does not drag the others along.
    """

    def misfit(point: Array) -> Array:
        tried = _scaled(costs, overheads, point)
        return np.array([error for probe in probes for error in _errors(probe, *tried)])

    def loss(found: tuple[Array, Array]) -> float:
        point, errors = found
        return float(point @ point + _OUTLIER**2 * np.log1p((errors / _OUTLIER) ** 2).sum())

    axes, point = np.eye(len(_UNCERTAINTY)), np.zeros(len(_UNCERTAINTY))
    errors = misfit(point)
    # Wide steps, because batches make the latency jump about at a small scale.
    slopes = np.array([misfit(axis) - errors for axis in axes])
    for _ in range(_FIT_ROUNDS):
        weighted = slopes / (1 + (errors / _OUTLIER) ** 2)
        step = np.linalg.solve(weighted @ slopes.T + axes, -weighted @ errors - point)
        tries = [np.clip(point + share * step, -3, 3) for share in (1, 0.5)]
        point, errors = min([(point, errors), *((each, misfit(each)) for each in tries)], key=loss)
    typical = float(np.abs(errors[::2]).mean()) * _MEAN_NOISE
    return *_scaled(costs, overheads, point), uncertainty_of(costs, typical)


def _errors(probe: CalibrationRun, costs: Costs, overheads: Overheads) -> list[float]:
    """Those of the middle of its latencies and of their tail, in units of their noise."""
    workload = replace(probe.workload, requests=_FIT_REQUESTS // min(3, len(probe.variant.models)))
    simulated = Outcome(probe.variant, workload, costs, overheads).latency_ms
    errors = {key: log_ratio(simulated[key], probe.figures[key]) for key in _FITTED}
    if not workload.traffic.concurrency:  # the rest of an open loop's latencies show the stalls
        return [errors["p50"] / _MEAN_NOISE, 0]
    # With few requests, a measured p90 is only one of the slowest.
    tail = (errors["p90"] - errors["mean"]) * min(1, probe.run.requests / 200)
    return [errors["mean"] / _MEAN_NOISE, tail / _TAIL_NOISE]


def _scaled(costs: SomeCosts, overheads: Overheads, point: Array) -> tuple[SomeCosts, Overheads]:
    by = {
        name: math.exp(spread * x)
        for (name, spread), x in zip(_UNCERTAINTY.items(), point, strict=True)
    }
    return scaled(costs, overheads, by)


def calibrate(
    model: MeasuredModel,
    costs: ModelCosts,
    stopping: threading.Event,
    on_progress: Callable[[float], None],
) -> tuple[ModelCosts, Overheads, Uncertainty]:
    if costs.timing(1).by_length:  # a short probe would meet too few of the lengths
        model = model.given([model.requests[_typical([[spec] for spec in model.request_specs])]])
    probes = _send(model, partial(_probes, model, costs), _MOST_PROBES, stopping, on_progress)
    with model.without_full_gc():
        return learn(costs, probes)


def calibrate_pipeline(
    model: MeasuredModel,
    costs: PipelineCosts,
    stopping: threading.Event,
    on_progress: Callable[[float], None],
) -> tuple[PipelineCosts, Overheads, Uncertainty]:
    """`model` has the requests that `costs.journeys` describes."""
    probed = costs
    if any(each.timing(1).by_length for each in costs.models.values()):
        index = _typical(costs.journeys)
        model = model.given([model.requests[index]])
        probed = replace(costs, journeys=[costs.journeys[index]])

    def settings(instances: int) -> dict[str, Any]:
        return {"steps": {n: model.members[n].no_waiting(instances) for n in costs.models}}

    def wanted(_: object) -> Iterator[tuple[str, _Probe]]:
        yield "lone", (Traffic._of(concurrency=1), settings(1), _PIPELINE_TIMING)
        alone_ns = sum(each.timing(1).at(1) for each in costs.models.values())
        if alone_ns < _SLOWEST_NS:
            crowd = Traffic._of(concurrency=_PIPELINE_CROWD if 3 * alone_ns < _SLOWEST_NS else 3)
            yield "crowd", (crowd, settings(1), _PIPELINE_TIMING)
            yield "pair", (crowd, settings(2), _PIPELINE_TIMING)

    probes = _send(model, wanted, 3, stopping, on_progress)
    lone, busy = (probes.get(name, probes["lone"]).run.recording for name in ("lone", "crowd"))
    assert lone and busy and lone._pipeline and busy._pipeline
    alone, crowded = lone._pipeline.members, busy._pipeline.members
    overheads = _overheads(
        lone, busy, *([each[n] for n in costs.models] for each in (alone, crowded))
    )
    lengths = {s.model: spec[3] for s, spec in zip(costs.steps, probed.journeys[0], strict=True)}
    live = {name: _live_costs(c, alone[name], lengths[name]) for name, c in costs.models.items()}
    with model.without_full_gc():
        fitted, overheads, unsure = fit(replace(probed, models=live), overheads, [*probes.values()])
    return replace(fitted, journeys=costs.journeys), overheads, unsure


def _typical(journeys: Sequence[Sequence[RequestSpec]]) -> int:
    """The position of the input of median length."""
    order = np.argsort([sum(spec[3] for spec in specs) for specs in journeys], kind="stable")
    return int(order[len(order) // 2])


def _send(
    model: MeasuredModel,
    wanted: Callable[[Mapping[str, CalibrationRun]], Iterator[tuple[str, _Probe]]],
    most: int,
    stopping: threading.Event,
    on_progress: Callable[[float], None],
) -> dict[str, CalibrationRun]:
    """`wanted` yields up to `most` probes by name. It is given those that have run so far."""
    probes: dict[str, CalibrationRun] = {}
    with model.open_private_server() as server:
        for done, (name, (traffic, settings, timing)) in enumerate(wanted(probes), 1):
            variant = model.base_config.changed(settings)
            run = server.measure(variant, traffic, timing, stopping)
            if stopping.is_set():
                raise CancelledError("the calibration was stopped")
            # The latency of an overloaded open loop tells only how long it ran.
            if not (traffic.rate and OVERLOADED in run.marks):
                probes[name] = CalibrationRun(variant, Workload(traffic, model.request_specs), run)
            on_progress(done / (most + 1))
    return probes


def _probes(
    model: MeasuredModel, costs: ModelCosts, sent: Mapping[str, CalibrationRun]
) -> Iterator[tuple[str, _Probe]]:
    rows, limit = max(spec[0] for spec in model.request_specs), model.config.max_batch_size

    def settings(instances: int, delay: int, size: int) -> dict[str, Any]:
        preferred = [size] if 0 < size < limit else []
        waiting = {"max_queue_delay_microseconds": delay, "preferred_batch_size": preferred}
        return model.no_waiting(instances) | (waiting if limit else {})

    def round_ns(clients: int, size: int = limit) -> float:
        size = max(rows, min(size, clients * rows))
        return interpolate(costs.timing(1).ns, size) * max(2, clients * rows / size)

    def closed(clients: int, instances: int = 1, delay: int = 0, size: int = 0) -> _Probe:
        each = round_ns(clients, size or limit) / 1e9 + delay / 1e6
        seconds = min(max(_ROUNDS * each, _SHORTEST), _LONGEST)
        timing = LoadTiming(warmup=seconds / 5, seconds=seconds)
        return Traffic._of(concurrency=clients), settings(instances, delay, size), timing

    def scheduled(rate: float, arrivals: str, delay: int = 0, size: int = 0) -> _Probe:
        # The server is still accepting the load's spare connections when it begins.
        warmup = min(0.03 + rate / 100_000, 0.1)
        timing = LoadTiming(warmup, seconds=min(max(_ARRIVALS / rate, _SHORTEST), _LONGEST))
        return Traffic._of(rate=rate, arrivals=arrivals), settings(1, delay, size), timing

    yield "lone", closed(1)
    if round_ns(1) > _SLOWEST_NS:  # beside such a model the overheads hardly matter
        return
    if (rate := 0.3e9 / (round_ns(1) / 2 + 5 * _USUAL_OVERHEAD_NS)) * _LONGEST > 20:
        yield "sparse", scheduled(rate, "even", delay=300)
    if limit > rows:
        yield "waiting", closed(1, delay=4000)
    crowd = _CROWD if round_ns(_CROWD) < _SLOWEST_NS else 5
    yield "crowd", closed(crowd)
    if limit > 1 and round_ns(11, 1) < _SLOWEST_NS:
        yield "singles", closed(11, size=1)
    if crowd > 5:
        capacity = sent["crowd"].run.throughput
        yield "few", closed(5)
        yield (
            "steady",
            scheduled(0.25e9 / (round_ns(crowd) / crowd + _USUAL_OVERHEAD_NS), "poisson"),
        )
        if limit > 6 * rows and round_ns(28, 6 * rows) < _SLOWEST_NS:
            yield "small", closed(28, size=6 * rows)
            yield "bursts", scheduled(0.2 * capacity, "bursty", delay=200, size=3 * rows)
        yield "busy", scheduled(0.45 * capacity, "poisson", delay=300)
        yield "crowd again", closed(crowd)  # no other probe shows large batches
        yield "waiting pair", closed(5, instances=2, delay=1000)
    yield "pair", closed(min(crowd, 20), instances=2)


def learn(
    costs: ModelCosts, probes: Mapping[str, CalibrationRun]
) -> tuple[ModelCosts, Overheads, Uncertainty]:
    lone, crowd = probes["lone"].run, probes.get("crowd", probes["lone"]).run
    # A rate that waited longer than the whole crowd did had a backlog, which would mislead the fit.
    if "busy" in probes and probes["busy"].run.latency_ms["p50"] > 2 * crowd.latency_ms["mean"]:
        probes = {name: probe for name, probe in probes.items() if name != "busy"}
    traces = {name: probe.run.recording for name, probe in probes.items() if probe.run.recording}
    unwaiting = [
        name
        for name, probe in probes.items()
        if probe.workload.traffic.concurrency and not probe.variant.batching.delay_ns
    ]
    alone = traces["lone"]
    overheads = _overheads(
        alone, traces.get("crowd", alone), [alone], [traces[n] for n in unwaiting if n != "lone"]
    )
    costs = _live_costs(costs, alone, probes["lone"].workload.request_specs[0][3])
    if idling := [traces[name] for name in ("sparse", "waiting") if name in traces]:
        (warm, warm_ns), *colder = map(_coldness_and_cost, (alone, *idling))
        # The least, since a slow moment can only add to it.
        cooling = min(max(0, ns - warm_ns) / max(cold - warm, 0.25) for cold, ns in colder)
        costs = replace(costs, cooling=cooling, extra=costs.extra - cooling * warm)
        batches = idling[0]._batches  # each of them waited for its delay
        overheads = replace(overheads, late=int(np.median(batches.started - batches.assigned)))
    if sparse := probes.get("sparse"):
        lag = (_outside_ns(sparse.run) - _outside_ns(lone)) // 2  # the rest is for cold caches
        overheads = replace(overheads, lag=max(overheads.lag, lag))
    if saturated := [traces[name] for name in ("crowd", "small") if name in traces]:
        overheads = replace(overheads, pinned=all(map(_computes_alone, saturated)))
    # Where the model takes much of the time, its own jitter has the stalls already.
    is_cheap = costs.timing(1).at(1) < lone.latency_ms["p50"] * 1e6 / 3
    stalls, gap = _stalls(probes[name].run for name in unwaiting if is_cheap)
    costs, overheads, unsure = fit(costs, overheads, list(probes.values()))
    return costs, replace(overheads, stalls=stalls, stall_gap=gap), unsure


def _computes_alone(saturated: Recording) -> bool:
    """Whether the event loop stood still during most batches, although it had work to do."""
    requests, batches = saturated._requests, saturated._batches
    handled = np.sort(np.concatenate([requests.received, requests.replied]))
    before, after = np.searchsorted(handled, [batches.executing, batches.splitting])
    return bool(np.mean(after > before) < 0.5)


def _coldness_and_cost(lone: Recording) -> tuple[float, float]:
    """How cold a lone client's instance was, and how long it then computed."""
    batches = lone._batches
    idle = np.median(np.diff(batches.executing, prepend=batches.executing[0]))
    cost = float(np.median(batches.splitting - batches.executing))
    return coldness(max(0, float(idle) - cost)), cost


def _live_costs(costs: ModelCosts, lone: Recording, length: int) -> ModelCosts:
    """Add what a live server costs a batch: between requests, caches cool and cores sleep."""
    batches = lone._batches
    took = batches.splitting - batches.executing
    expected = np.array([costs.timing(1).at(rows, length) for rows in batches.rows])
    extra = float(np.median(took - expected))
    jitter = ((took - expected - extra) / np.sqrt(np.median(took) + 1))[-_JITTER_SAMPLES:]
    return replace(costs, jitter=tuple(jitter.tolist()), extra=extra)


def _overheads(
    lone: Recording, crowd: Recording, alone: Sequence[Recording], busy: Sequence[Recording]
) -> Overheads:
    """`alone` and `busy` are recordings of the models that ran batches, under such loads."""
    requests = lone._requests
    wakes = np.concatenate([each._batches.started - each._batches.assigned for each in alone])
    wakes = np.minimum(wakes, np.median(wakes) + _SLOW_WAKE_NS)
    wake = int(wakes.mean())
    first_decode = int(np.median(requests.queued - requests.received))
    decodes, replies = _back_to_back(crowd._requests.received), _reply_gaps(crowd)
    decode = min(int(np.median(decodes)), 2 * first_decode) if len(decodes) else first_decode
    enqueues = _back_to_back(crowd._requests.queued)
    enqueue = min(int(np.median(enqueues)), decode) if len(enqueues) else 0
    reply = int(np.median(replies)) if len(replies) else decode // 2
    sizes = np.concatenate([each._sizes() for each in (*alone, *busy)])
    batches = Batches(*np.hstack([each._batches for each in (*alone, *busy)]))
    return Overheads(
        client=reply * 3 // 2,  # it reads as well as writes
        wire=wake,
        decode=decode,
        enqueue=enqueue,
        reply=reply,
        turn=max(first_decode - decode - enqueue, decode // 4),
        chill=1,
        wake=wake,
        handover=wake,
        switch=2 * wake,  # there and back
        lag=wake,
        late=wake,
        gather=_line(sizes, batches.executing - batches.started),
        finish=_line(sizes, batches.released - batches.splitting),
        wake_jitter=_factors(wakes),
        work_jitter=_factors(replies),
    )


def _line(sizes: Array, times: Array) -> tuple[int, int]:
    """The time for a batch and for each request in it, through the median of each size."""
    known, counts = np.unique(sizes, return_counts=True)
    medians = np.array([np.median(times[sizes == size]) for size in known])
    if len(known) == 1:
        return int(medians[0]), 0
    each, fixed = np.polyfit(known, medians, 1, w=np.sqrt(counts) / (medians + 1))
    return max(0, int(fixed)), max(0, int(each))


def _stalls(runs: Iterable[Run]) -> tuple[list[int], int]:
    """The length of each pause in closed loops' answers, and the mean time between pauses."""
    found, total = [], 0
    for run in runs:
        finished = run.finish_times[run.send_times > _EDGE_SECONDS]
        if run.errors or len(finished) < 2:
            continue
        gaps = np.sort(np.diff(np.sort(finished))) * 1e9
        # A pause lengthens the gap that it falls in, which is more likely to be a long one. Answers
        # may also come in groups, with a long gap after each.
        usual, long = gaps[np.searchsorted(gaps.cumsum(), gaps.sum() * np.array([0.5, 0.8]))]
        stalled = gaps[gaps - long > max(_STALL_NS, usual)]
        found += (stalled - max(usual / 2, usual - _STALL_NS)).astype(np.int64).tolist()
        total += int(gaps.sum())
    return found, total // len(found) if found else NEVER


def _outside_ns(run: Run) -> int:
    """How much longer a request took for the client than for the server."""
    assert run.recording is not None
    requests = run.recording._requests
    return int(run.latency_ms["p50"] * 1e6 - np.median(requests.replied - requests.received))


def _back_to_back(times: Array) -> Array:
    gaps = np.diff(np.sort(times))
    return gaps[gaps <= 3 * np.percentile(gaps, 25)] if len(gaps) else gaps


def _reply_gaps(recording: Recording) -> Array:
    """For each batch of several requests, the mean time from one of its replies to the next."""
    requests, sizes = recording._requests, recording._sizes()
    first, last = np.full(len(sizes), np.iinfo(np.int64).max), np.zeros(len(sizes), np.int64)
    np.minimum.at(first, requests.batch, requests.replied)
    np.maximum.at(last, requests.batch, requests.replied)
    several = (sizes > 1) & (first > recording._batches.ended)
    gaps: Array = (last - first)[several] / (sizes[several] - 1)
    return gaps


def _factors(samples: Array) -> tuple[float, ...]:
    """The samples over their mean. They keep their order, since slow moments come in runs."""
    kept = samples[-_JITTER_SAMPLES:]
    return tuple((kept / kept.mean()).tolist()) if len(kept) and kept.mean() > 0 else (1.0,)
