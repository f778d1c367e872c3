"""Learns the server's own overheads from a few seconds of real load on a private server.

It sends a fixed set of short loads, called probes. Their traces show most overheads directly. The
rest are hidden in waits for a core or for the interpreter, so `fit` then scales the overheads until
simulating the probes gives the latencies that were measured.
"""

import math
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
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
from workbench._lab.simulation.outcome import Outcome
from workbench._lab.simulation.scenarios import ConfigVariant, Workload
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
}
_MEAN_NOISE, _TAIL_NOISE = 0.05, 0.25  # of a probe's figures, likewise
_FIT_ROUNDS = 2
_FIT_REQUESTS = 600
_SECONDS = 0.5
_TIMING = LoadTiming(warmup=0.1, seconds=_SECONDS)  # only requests sent after the warm-up count
_SLOWEST_NS = 150_000_000  # a probe with a longer round would not finish in time
_CROWD = 48
_WAITING_US = 4000
_USUAL_OVERHEAD_NS = 100_000  # for one request; it only sets how hard a probe pushes
_STALL_NS = 300_000  # anything that takes this much longer than usual was held up
_JITTER_SAMPLES = 997  # a prime, so that it does not fall into step with the batches


@dataclass(frozen=True)
class CalibrationRun:
    """One probe: its config, its workload and what was measured."""

    variant: ConfigVariant
    workload: Workload
    run: Run


def fit(
    costs: ModelCosts, overheads: Overheads, probes: Sequence[CalibrationRun]
) -> tuple[ModelCosts, Overheads]:
    """Scale the estimates to fit the probes, by Gauss-Newton on their logarithms.

    A value that no probe depends on keeps its first estimate.
    """

    def misfit(point: Array) -> Array:
        scaled = _scaled(costs, overheads, point)
        return np.array([error for probe in probes for error in _errors(probe, *scaled)])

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
    return _scaled(costs, overheads, point)


def _errors(probe: CalibrationRun, costs: ModelCosts, overheads: Overheads) -> list[float]:
    outcome = Outcome(
        probe.variant, replace(probe.workload, requests=_FIT_REQUESTS), costs, overheads
    )
    # Nothing but hiccups moves the mean of a sparse load away from its median.
    key = "mean" if probe.workload.traffic.concurrency else "p50"
    ratios = [outcome.latency_ms[each] / probe.run.latency_ms[each] for each in (key, "p99")]
    middle, tail = (math.log(ratio) if ratio > 0 else 0 for ratio in ratios)
    # With few requests, a measured p99 is only the slowest of them.
    return [middle / _MEAN_NOISE, (tail - middle) / _TAIL_NOISE * min(1, probe.run.requests / 200)]


def _scaled(costs: ModelCosts, overheads: Overheads, point: Array) -> tuple[ModelCosts, Overheads]:
    by = {
        name: math.exp(spread * x)
        for (name, spread), x in zip(_UNCERTAINTY.items(), point, strict=True)
    }
    alone = costs.timing(1)
    timings = {
        count: timing.times(by["compute"] * (1 if timing is alone else by["fewer threads"]))
        for count, timing in costs.timings.items()
    }
    jitter = [each * by["hiccups"] if each > 0 else each for each in costs.jitter]
    costs = replace(
        costs,
        timings=timings,
        jitter=jitter,
        sharing=by["sharing"],
        crowding=by["crowding"],
        cooling=costs.cooling * by["cooling"],
    )
    old = overheads
    return costs, replace(
        old,
        client=int(old.client * by["request"]),
        decode=int(old.decode * by["request"]),
        enqueue=int(old.enqueue * by["request"]),
        reply=int(old.reply * by["request"]),
        wire=int(old.wire * by["wake"]),
        turn=int(old.turn * by["turn"]),
        lag=int(old.lag * by["lag"]),
        handover=int(old.handover * by["handover"]),
        stalls=[(int(length * by["hiccups"]), gap) for length, gap in old.stalls],
        chill=int(old.chill * by["chill"]),
        finish=(int(old.finish[0] * by["batch"]), old.finish[1]),
    )


def calibrate(
    model: MeasuredModel,
    costs: ModelCosts,
    stopping: threading.Event,
    on_progress: Callable[[float], None],
) -> tuple[ModelCosts, Overheads]:
    wanted, probes = _probes(model, costs), {}
    with model.open_private_server() as server:
        for done, (name, (traffic, settings)) in enumerate(wanted.items(), 1):
            variant = model.base_config.changed(settings)
            run = server.measure(variant, traffic, _TIMING, stopping)
            if stopping.is_set():
                raise CancelledError("the calibration was stopped")
            # The latency of an overloaded open loop tells only how long it ran.
            if not (traffic.rate and OVERLOADED in run.marks):
                probes[name] = CalibrationRun(variant, Workload(traffic, model.request_specs), run)
            on_progress(done / (len(wanted) + 1))
    with model.without_full_gc():
        return learn(costs, probes)


def learn(costs: ModelCosts, probes: Mapping[str, CalibrationRun]) -> tuple[ModelCosts, Overheads]:
    lone, crowd = probes["lone"].run, probes.get("crowd", probes["lone"]).run
    assert lone.recording is not None and crowd.recording is not None
    overheads = _overheads(lone.recording, crowd.recording)
    overheads = replace(overheads, stalls=_stalls(lone.recording))
    if sparse := probes.get("sparse"):
        lag = _outside_ns(sparse.run) - _outside_ns(lone)
        overheads = replace(overheads, lag=max(overheads.lag, lag))
    costs = _live_costs(costs, lone.recording)
    if waiting := probes.get("waiting"):
        delay = waiting.variant.batching.delay_ns
        excess = (waiting.run.latency_ms["p50"] - lone.latency_ms["p50"]) * 1e6 - delay
        costs = replace(costs, cooling=max(0, excess - overheads.late) / delay)
    return fit(costs, overheads, list(probes.values()))


def _probes(model: MeasuredModel, costs: ModelCosts) -> dict[str, tuple[Traffic, dict[str, Any]]]:
    rows, limit = max(spec[0] for spec in model.request_specs), model.config.max_batch_size

    def settings(instances: int, delay: int = 0, alone: bool = False) -> dict[str, Any]:
        if not limit:
            return {"instance_count": instances}
        return {
            "instance_count": instances,
            "max_queue_delay_microseconds": delay,
            "preferred_batch_size": [1] if alone else [],
        }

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


def _live_costs(costs: ModelCosts, lone: Recording) -> ModelCosts:
    """Add what a live server costs a batch: between requests, caches cool and cores sleep."""
    batches = lone._batches
    took = batches.splitting - batches.executing
    expected = np.array([interpolate(costs.timing(1).ns, rows) for rows in batches.rows])
    extra = float(np.median(took - expected))
    jitter = ((took - expected - extra) / np.sqrt(np.median(took) + 1))[-_JITTER_SAMPLES:]
    return replace(costs, jitter=tuple(jitter.tolist()), extra=extra)


def _overheads(lone: Recording, crowd: Recording) -> Overheads:
    requests, batches = lone._requests, lone._batches
    wakes = batches.started - batches.assigned
    wakes = np.minimum(wakes, np.median(wakes) + _STALL_NS)
    wake = int(wakes.mean())
    first_decode = int(np.median(requests.queued - requests.received))
    finish = int(np.median(batches.released - batches.splitting))
    decodes, replies = _back_to_back(crowd._requests.received), _reply_gaps(crowd)
    decode = min(int(np.median(decodes)), 2 * first_decode) if len(decodes) else first_decode
    enqueues = _back_to_back(crowd._requests.queued)
    enqueue = min(int(np.median(enqueues)), decode) if len(enqueues) else 0
    reply = int(np.median(replies)) if len(replies) else decode // 2
    busy, sizes = crowd._batches, np.maximum(crowd._sizes() - 1, 1)
    each = max(0, int(np.median((busy.released - busy.splitting - finish) / sizes)))
    gather = int(np.median(batches.executing - batches.started))
    gather_each = max(0, int(np.percentile((busy.executing - busy.started - gather) / sizes, 10)))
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


def _stalls(lone: Recording) -> tuple[tuple[int, int], ...]:
    """The length of each unusually long gap between a lone client's batches, and when it came."""
    ends, between = lone._batches.splitting[:-1], lone._batches.executing[1:]
    if len(ends) < 10:
        return ()
    excess = between - ends - np.median(between - ends)
    held = excess > _STALL_NS
    times, lengths = ends[held], excess[held].astype(np.int64)
    if not len(times):
        return ()
    # The recording is taken as a circle, so the first one follows the last.
    gaps = np.diff(times, prepend=times[-1] - (between[-1] - ends[0])) - np.roll(lengths, 1)
    return tuple(zip(lengths.tolist(), np.maximum(gaps, 0).tolist(), strict=True))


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
