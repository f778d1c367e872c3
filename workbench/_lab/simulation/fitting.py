"""Scales first estimates of the overheads until simulated probes agree with measured ones."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from workbench._lab.run import Run
from workbench._lab.simulation.machine import Costs, Overheads
from workbench._lab.simulation.outcome import Outcome, Workload
from workbench._lab.simulation.setups import Setup
from workbench._triton.tensors import Array

# How far each first estimate may be off, as the standard deviation of its logarithm.
_DOUBT = {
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
_ROUNDS = 2
_REQUESTS = 600


@dataclass(frozen=True)
class Probe:
    setup: Setup
    workload: Workload
    run: Run


def fit(costs: Costs, overheads: Overheads, probes: Sequence[Probe]) -> tuple[Costs, Overheads]:
    """Gauss-Newton on the logarithms. What no probe can tell stays at its first estimate."""

    def misfit(point: Array) -> Array:
        scaled = _scaled(costs, overheads, point)
        return np.array([error for probe in probes for error in _errors(probe, *scaled)])

    axes, point = np.eye(len(_DOUBT)), np.zeros(len(_DOUBT))
    errors = misfit(point)
    for _ in range(_ROUNDS):
        # Wide steps, because batches make the latency jump about at a small scale.
        slopes = np.array([misfit(point + axis) - errors for axis in axes]).T
        step = np.linalg.solve(slopes.T @ slopes + axes, -slopes.T @ errors - point)
        tries = [np.clip(point + share * step, -3, 3) for share in (1, 0.5)]
        point, errors = min(
            [(point, errors), *((each, misfit(each)) for each in tries)],
            key=lambda found: float(found[0] @ found[0] + found[1] @ found[1]),
        )
    return _scaled(costs, overheads, point)


def _errors(probe: Probe, costs: Costs, overheads: Overheads) -> list[float]:
    outcome = Outcome(probe.setup, replace(probe.workload, requests=_REQUESTS), costs, overheads)
    # Nothing but hiccups moves the mean of a sparse load away from its median.
    key = "mean" if probe.workload.traffic.concurrency else "p50"
    ratios = [outcome.latency_ms[each] / probe.run.latency_ms[each] for each in (key, "p99")]
    middle, tail = (math.log(ratio) if ratio > 0 else 0 for ratio in ratios)
    # With few requests, a measured p99 is only the slowest of them.
    return [middle / _MEAN_NOISE, (tail - middle) / _TAIL_NOISE * min(1, probe.run.requests / 200)]


def _scaled(costs: Costs, overheads: Overheads, point: Array) -> tuple[Costs, Overheads]:
    by = {name: math.exp(doubt * x) for (name, doubt), x in zip(_DOUBT.items(), point, strict=True)}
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
