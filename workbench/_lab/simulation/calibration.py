"""Learns the server's own overheads from a few seconds of real load on a private server.

It sends a fixed set of short loads, called probes. Their traces show most overheads directly. The
rest are hidden in waits for a core or for the interpreter, so `fit` then scales the overheads until
simulating the probes gives the latencies that were measured.
"""

import math
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from workbench._base.errors import CancelledError
from workbench._lab.figures import OVERLOADED
from workbench._lab.load.settling import LoadTiming
from workbench._lab.recording import Recording
from workbench._lab.run import Run
from workbench._lab.simulation.costs import interpolate
from workbench._lab.simulation.engine import ModelCosts, Overheads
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
from workbench._triton.tensors import Array

# How far each first estimate may be off, as the standard deviation of its logarithm.
_UNCERTAINTY = {
    "wake": 0.4,
    "turn": 0.8,
    "lag": 0.4,
    "request": 0.25,
    "batch": 0.5,
    "handover": 0.7,
    "chill": 0.5,
    "compute": 0.1,
    "fewer threads": 0.25,  # those timings were taken at another moment, and machines drift
    "sharing": 0.15,
    "hiccups": 0.6,
    "crowding": 0.5,
    "cooling": 0.4,
    "unevenness": 0.5,
}
_MEAN_NOISE, _TAIL_NOISE = 0.05, 0.25  # of a probe's figures, likewise
_FIT_ROUNDS = 2
_FIT_REQUESTS = 600
_SECONDS = 0.5
_TIMING = LoadTiming(warmup=0.1, seconds=_SECONDS)  # only requests sent after the warm-up count
_PIPELINE_TIMING = LoadTiming(warmup=0.2, seconds=1)
_PIPELINE_CROWD = 9
_SLOWEST_NS = 150_000_000  # a probe with a longer round would not finish in time
_CROWD = 48
_WAITING_US = 4000
_USUAL_OVERHEAD_NS = 100_000  # for one request; it only sets how hard a probe pushes
_STALL_NS = 300_000  # anything that takes this much longer than usual was held up
_QUICK_NS = 1_000_000  # only a probe with a shorter latency shows such pauses
_GOLDEN_RATIO = (1 + 5**0.5) / 2
_BUSY_SHARE = 0.45  # of the crowd's throughput
_JITTER_SAMPLES = 997  # a prime, so that it does not fall into step with the batches


@dataclass(frozen=True)
class CalibrationRun:
    """One probe: its config, its workload and what was measured."""

    variant: ConfigVariant
    workload: Workload
    run: Run


def fit(
    costs: SomeCosts, overheads: Overheads, probes: Sequence[CalibrationRun]
) -> tuple[SomeCosts, Overheads, Uncertainty]:
    """Scale the estimates to fit the probes, by Gauss-Newton on their logarithms.

    A value that no probe depends on keeps its first estimate.
    """

    def misfit(point: Array) -> Array:
        tried = _scaled(costs, overheads, point)
        return np.array([error for probe in probes for error in _errors(probe, *tried)])

    axes, point = np.eye(len(_UNCERTAINTY)), np.zeros(len(_UNCERTAINTY))
    errors = misfit(point)
    for _ in range(_FIT_ROUNDS):
        # Wide steps, because batches make the latency jump about at a small scale.
        slopes = np.array([misfit(point + axis) - errors for axis in axes]).T
        step = np.linalg.solve(slopes.T @ slopes + axes, -slopes.T @ errors - point)
        tries = [np.clip(point + share * step, -3, 3) for share in (1, 0.5)]
        point, errors = min(
            [(point, errors), *((each, misfit(each)) for each in tries)],
            key=lambda found: float(found[0] @ found[0] + found[1] @ found[1]),
        )
    mean, tail = np.sqrt(np.mean(errors.reshape(-1, 2) ** 2, axis=0)) * (_MEAN_NOISE, _TAIL_NOISE)
    return *_scaled(costs, overheads, point), uncertainty_of(costs, float(mean), float(tail))


def _errors(probe: CalibrationRun, costs: Costs, overheads: Overheads) -> list[float]:
    workload = replace(probe.workload, requests=_FIT_REQUESTS // len(probe.variant.models))
    outcome = Outcome(probe.variant, workload, costs, overheads)
    # Nothing but hiccups moves the mean of a sparse load away from its median.
    key = "mean" if probe.workload.traffic.concurrency else "p50"
    middle, tail = (log_ratio(outcome.latency_ms[k], probe.run.latency_ms[k]) for k in (key, "p99"))
    # With few requests, a measured p99 is only the slowest of them.
    return [middle / _MEAN_NOISE, (tail - middle) / _TAIL_NOISE * min(1, probe.run.requests / 200)]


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
    probes = _send(model, _probes(model, costs), _TIMING, stopping, on_progress)
    if "steady" in probes:  # the server and the client pause far more once both are busy
        traffic = Traffic._of(rate=_BUSY_SHARE * probes["crowd"].run.throughput)
        settings = _settings(model, 1, delay=300)
        probes |= _send(model, {"busy": (traffic, settings)}, _TIMING, stopping, lambda share: None)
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

    wanted = {"lone": (Traffic._of(concurrency=1), settings(1))}
    alone_ns = sum(each.timing(1).at(1) for each in costs.models.values())
    if alone_ns < _SLOWEST_NS:
        crowd = Traffic._of(concurrency=_PIPELINE_CROWD if 3 * alone_ns < _SLOWEST_NS else 3)
        wanted |= {"crowd": (crowd, settings(1)), "pair": (crowd, settings(2))}
    probes = _send(model, wanted, _PIPELINE_TIMING, stopping, on_progress)
    lone, busy = (probes.get(name, probes["lone"]).run.recording for name in ("lone", "crowd"))
    assert lone and busy and lone._pipeline and busy._pipeline
    alone, crowded = lone._pipeline.members, busy._pipeline.members
    overheads = _overheads(lone, busy, [(alone[name], crowded[name]) for name in costs.models])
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
    wanted: Mapping[str, tuple[Traffic, dict[str, Any]]],
    timing: LoadTiming,
    stopping: threading.Event,
    on_progress: Callable[[float], None],
) -> dict[str, CalibrationRun]:
    probes = {}
    with model.open_private_server() as server:
        for done, (name, (traffic, settings)) in enumerate(wanted.items(), 1):
            variant = model.base_config.changed(settings)
            run = server.measure(variant, traffic, timing, stopping)
            if stopping.is_set():
                raise CancelledError("the calibration was stopped")
            # The latency of an overloaded open loop tells only how long it ran.
            if not (traffic.rate and OVERLOADED in run.marks):
                probes[name] = CalibrationRun(variant, Workload(traffic, model.request_specs), run)
            on_progress(done / (len(wanted) + 1))
    return probes


def learn(
    costs: ModelCosts, probes: Mapping[str, CalibrationRun]
) -> tuple[ModelCosts, Overheads, Uncertainty]:
    lone, crowd = probes["lone"].run, probes.get("crowd", probes["lone"]).run
    # A rate that waited longer than the whole crowd did had a backlog, which would mislead the fit.
    if "busy" in probes and probes["busy"].run.latency_ms["p50"] > 2 * crowd.latency_ms["mean"]:
        probes = {name: probe for name, probe in probes.items() if name != "busy"}
    assert lone.recording is not None and crowd.recording is not None
    overheads = _overheads(lone.recording, crowd.recording, [(lone.recording, crowd.recording)])
    overheads = replace(overheads, stalls=_stalls(probe.run for probe in probes.values()))
    if sparse := probes.get("sparse"):
        lag = _outside_ns(sparse.run) - _outside_ns(lone)
        overheads = replace(overheads, lag=max(overheads.lag, lag))
    costs = _live_costs(costs, lone.recording, probes["lone"].workload.request_specs[0][3])
    if waiting := probes.get("waiting"):
        delay = waiting.variant.batching.delay_ns
        excess = (waiting.run.latency_ms["p50"] - lone.latency_ms["p50"]) * 1e6 - delay
        costs = replace(costs, cooling=max(0, excess - overheads.late) / delay)
    return fit(costs, overheads, list(probes.values()))


def _settings(
    model: MeasuredModel, instances: int, delay: int = 0, alone: bool = False
) -> dict[str, Any]:
    waiting = {"max_queue_delay_microseconds": delay, "preferred_batch_size": [1] * alone}
    return model.no_waiting(instances) | (waiting if model.config.max_batch_size else {})


def _probes(model: MeasuredModel, costs: ModelCosts) -> dict[str, tuple[Traffic, dict[str, Any]]]:
    rows, limit = max(spec[0] for spec in model.request_specs), model.config.max_batch_size

    settings = partial(_settings, model)

    def round_ns(clients: int, size: int) -> float:
        size = max(rows, min(size, clients * rows))
        return interpolate(costs.timing(1).ns, size) * max(2, clients * rows / size)

    probes = {"lone": (Traffic._of(concurrency=1), settings(1))}
    if round_ns(1, 1) > _SLOWEST_NS:  # beside such a model the overheads hardly matter
        return probes
    if (rate := 0.3e9 / (round_ns(1, 1) / 2 + 5 * _USUAL_OVERHEAD_NS)) * _SECONDS > 20:
        probes["sparse"] = Traffic._of(rate=rate, arrivals="even"), settings(1, delay=300)
    if limit > rows:
        probes["waiting"] = Traffic._of(concurrency=1), settings(1, delay=_WAITING_US)
    crowd = _CROWD if round_ns(_CROWD, limit) < _SLOWEST_NS else 5
    probes["crowd"] = Traffic._of(concurrency=crowd), settings(1)
    if limit > 1 and round_ns(11, 1) < _SLOWEST_NS:
        probes["singles"] = Traffic._of(concurrency=11), settings(1, alone=True)
    if crowd > 5:
        probes["few"] = Traffic._of(concurrency=5), settings(1)
        each_ns = round_ns(crowd, limit) / crowd + _USUAL_OVERHEAD_NS
        probes["steady"] = Traffic._of(rate=0.25e9 / each_ns), settings(1)
    probes["pair"] = Traffic._of(concurrency=min(crowd, 20)), settings(2)
    return probes


def _live_costs(costs: ModelCosts, lone: Recording, length: int) -> ModelCosts:
    """Add what a live server costs a batch: between requests, caches cool and cores sleep."""
    batches = lone._batches
    took = batches.splitting - batches.executing
    expected = np.array([costs.timing(1).at(rows, length) for rows in batches.rows])
    extra = float(np.median(took - expected))
    jitter = ((took - expected - extra) / np.sqrt(np.median(took) + 1))[-_JITTER_SAMPLES:]
    return replace(costs, jitter=tuple(jitter.tolist()), extra=extra)


def _overheads(
    lone: Recording, crowd: Recording, models: Sequence[tuple[Recording, Recording]]
) -> Overheads:
    """`models` has the same two recordings for each model that ran batches."""
    requests = lone._requests
    wakes = np.concatenate([each._batches.started - each._batches.assigned for each, _ in models])
    wakes = np.minimum(wakes, np.median(wakes) + _STALL_NS)
    wake = int(wakes.mean())
    first_decode = int(np.median(requests.queued - requests.received))
    decodes, replies = _back_to_back(crowd._requests.received), _reply_gaps(crowd)
    decode = min(int(np.median(decodes)), 2 * first_decode) if len(decodes) else first_decode
    enqueues = _back_to_back(crowd._requests.queued)
    enqueue = min(int(np.median(enqueues)), decode) if len(enqueues) else 0
    reply = int(np.median(replies)) if len(replies) else decode // 2
    work = [_batch_work(*recordings) for recordings in models]
    gather, gather_each, finish, each = map(int, np.mean(work, axis=0))
    return Overheads(
        client=reply * 3 // 2,  # it reads as well as writes
        wire=wake,
        decode=decode,
        enqueue=enqueue,
        reply=reply,
        turn=max(first_decode - decode - enqueue, decode // 4),
        chill=first_decode,
        wake=wake,
        handover=wake,
        lag=wake,
        late=wake,
        gather=(gather, gather_each),
        finish=(max(0, finish - each), each),
        wake_jitter=_factors(wakes),
        work_jitter=_factors(replies),
    )


def _batch_work(lone: Recording, crowd: Recording) -> tuple[int, int, int, int]:
    """The time to gather a lone request and each further one, then the same to finish them."""
    batches, busy, sizes = lone._batches, crowd._batches, np.maximum(crowd._sizes() - 1, 1)
    gather = int(np.median(batches.executing - batches.started))
    gather_each = int(np.percentile((busy.executing - busy.started - gather) / sizes, 10))
    finish = int(np.median(batches.released - batches.splitting))
    each = int(np.median((busy.released - busy.splitting - finish) / sizes))
    return gather, max(0, gather_each), finish, max(0, each)


def _stalls(runs: Iterable[Run]) -> tuple[tuple[int, int], ...]:
    """The length of each pause in the runs' answers, and the time from one pause to the next."""
    found, total = [], 0.0
    for run in runs:
        usual = run.latency_ms["p50"] * 1e6
        if not usual < _QUICK_NS or run.errors:  # a slow batch's own jitter would count twice
            continue
        order = run.finish_times.argsort()
        finished = run.finish_times[order] * 1e9
        oldest_sent = np.minimum.accumulate(run.send_times[order][::-1])[::-1] * 1e9
        excess = finished[1:] - np.maximum(finished[:-1], oldest_sent[1:]) - usual
        found += excess[excess > _STALL_NS].astype(np.int64).tolist()
        total += run.seconds * 1e9
    # Long and short ones alternate at even gaps, so that a short simulation meets a fair sample.
    ranks = ((np.arange(len(found)) * _GOLDEN_RATIO + 0.5) % 1).argsort().argsort()
    gap = max(0, int(total - sum(found)) // max(1, len(found)))
    return tuple((length, gap) for length in np.sort(found)[ranks].tolist())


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
