"""The range in which a measurement of a predicted figure is likely to fall.

Four things part a measurement from a prediction, and they are taken to be independent:

- The costs are known only as well as they fit the calibration's probes, and the machine's speed
  drifts. Simulating again with lower and with higher costs shows what that does to each figure.
- Other programs stall the server more in one second than in the next. Simulating without stalls
  shows how much of each figure is theirs.
- The simulator leaves things out, which shows in the misfit too.
- A measurement is a short sample. The parts of the simulation show how much such samples differ.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TypeVar, cast

import numpy as np

from workbench._lab.simulation.engine import ModelCosts, Overheads
from workbench._lab.simulation.outcome import Costs, Outcome
from workbench._lab.simulation.scenarios import Workload

SomeCosts = TypeVar("SomeCosts", bound=Costs)
_DEVIATIONS = 1.645  # nine in ten of a normal distribution; real errors have longer tails
# What a few seconds of probes cannot show, as measured by benchmarks/prediction.py.
_DRIFT = 0.12  # of a core's speed, from one minute to the next
_LEAST_MEAN, _LEAST_TAIL = 0.06, 0.12
_CLOSED_STALLS, _OPEN_STALLS = (0.5, 2.3), (0.3, 3.5)  # factors on their part of a figure
_SLOW_SPELLS = 2  # how much more a p99 can rise than the model's mean time
_SAMPLE = 700  # requests, which show how a figure moves unless the server is near its capacity
_FEW_PARTS = 1.15  # Student's t over the normal, since the noise is judged from only eight parts
_TOUCHY = ("p99", "first_response")  # a few requests that just miss a batch move these
_MOST_JITTER = 6  # a turn that was slower still met a stall, and those are counted apart
_OVERHEADS = ("wake", "turn", "lag", "request", "batch", "handover", "chill")


@dataclass(frozen=True)
class Uncertainty:
    """Standard deviations of logarithms. The defaults are those of costs that are exact."""

    compute: float = 0  # of the model's times
    overheads: float = 0  # of the server's
    mean: float = 0  # of a mean latency, for what the simulator leaves out
    tail: float = 0  # of a p99 or of the time to a first response, likewise


def uncertainty_of(costs: Costs, misfit: float) -> Uncertainty:
    """`misfit` is the typical error of the probes' latencies."""
    models = [costs] if isinstance(costs, ModelCosts) else costs.models.values()
    # Waiting does not drift, and a batch on several cores is as slow as the slowest of them.
    computing = min(1.5, max(each.timing(1).cores for each in models))
    # A misfit counts both through the costs and on its own, so each takes only a part of it.
    return Uncertainty(
        compute=math.hypot(misfit / 2, _DRIFT * computing),
        overheads=math.hypot(misfit / 2, _DRIFT),
        mean=math.hypot(misfit, _LEAST_MEAN),
        tail=math.hypot(misfit, _LEAST_TAIL),
    )


def ranges_of(outcome: Outcome, unsure: Uncertainty) -> dict[str, tuple[float, float]]:
    """The low and the high end for each of the outcome's `figures`."""
    calm, *others = _without_stalls(outcome, unsure)
    ranges = {}
    for key, value in outcome.figures.items():
        # Batches can form so that a slower server does better, so either may give either end.
        moves = [0, *(log_ratio(other.figures[key], calm.figures[key]) for other in others)]
        pauses = _moved_by_pauses(outcome, calm, key)
        misfit, least = (unsure.tail, _LEAST_TAIL) if key in _TOUCHY else (unsure.mean, _LEAST_MEAN)
        # A figure that a queue delay or a schedule sets depends as little on what is left out.
        depends = min(1, (max(moves) - min(moves)) / (2 * _DEVIATIONS * unsure.overheads or 1))
        left_out = max(misfit * depends, min(misfit, least))
        rest = _DEVIATIONS * math.hypot(left_out, _FEW_PARTS * outcome.noise[key])
        if key == "p99":
            pauses.append(_DEVIATIONS * unsure.compute * depends * _SLOW_SPELLS)
        down, up = (math.hypot(end(moves), end(pauses), rest) for end in (min, max))
        ranges[key] = value / math.exp(down), value * math.exp(up)
    return ranges


def _moved_by_pauses(outcome: Outcome, calm: Outcome, key: str) -> list[float]:
    """The logarithms of how fewer pauses, and more of them, would change a figure."""
    value = outcome.figures[key]
    paused = log_ratio(value, calm.figures[key]) if outcome.overheads.stalls else 0
    share = -math.expm1(-abs(paused))
    factors = _CLOSED_STALLS if outcome.workload.traffic.concurrency else _OPEN_STALLS
    return [math.copysign(1, paused) * math.log1p(share * (factor - 1)) for factor in factors]


def _without_stalls(outcome: Outcome, unsure: Uncertainty) -> list[Outcome]:
    """The outcome again with its own costs, and then with lower and with higher ones."""
    if not (unsure.compute or unsure.overheads):
        return [outcome]
    spreads = dict.fromkeys(_OVERHEADS, unsure.overheads) | {"compute": unsure.compute}
    overheads = replace(outcome.overheads, stalls=())

    def again(workload: Workload, way: int) -> Outcome:
        by = {name: math.exp(way * _DEVIATIONS * spread) for name, spread in spreads.items()}
        return Outcome(outcome.variant, workload, *scaled(outcome.costs, overheads, by))

    workload = outcome.workload
    sample = replace(workload, requests=_SAMPLE)
    if 2 * sample.count() < workload.count() and not (slower := again(sample, 1)).marks:
        return [again(sample, 0), again(sample, -1), slower]
    calm = again(workload, 0) if outcome.overheads.stalls else outcome
    return [calm, again(workload, -1), again(workload, 1)]


def log_ratio(one: float, other: float) -> float:
    """It is 0 if either figure is missing."""
    return math.log(one / other) if one > 0 and other > 0 else 0


def scaled(
    costs: SomeCosts, overheads: Overheads, factors: Mapping[str, float]
) -> tuple[SomeCosts, Overheads]:
    by = defaultdict(lambda: 1.0, factors)
    return cast(SomeCosts, _scaled_costs(costs, by)), _scaled_overheads(overheads, by)


def _scaled_costs(costs: Costs, by: Mapping[str, float]) -> Costs:
    if isinstance(costs, ModelCosts):
        return _scaled_model(costs, by)
    return replace(costs, models={n: _scaled_model(each, by) for n, each in costs.models.items()})


def _scaled_model(costs: ModelCosts, by: Mapping[str, float]) -> ModelCosts:
    alone = costs.timing(1)
    timings = {
        count: timing.times(by["compute"] * (1 if timing is alone else by["fewer threads"]))
        for count, timing in costs.timings.items()
    }
    jitter = [each * by["hiccups"] if each > 0 else each for each in costs.jitter]
    return replace(
        costs,
        timings=timings,
        jitter=jitter,
        sharing=costs.sharing * by["sharing"],
        crowding=costs.crowding * by["crowding"],
        several=costs.several * by["several"],
    )


def _scaled_overheads(old: Overheads, by: Mapping[str, float]) -> Overheads:
    work_jitter = np.minimum(np.array(old.work_jitter) ** by["unevenness"], _MOST_JITTER)
    return replace(
        old.with_work_times(by["request"]),
        work_jitter=(work_jitter / work_jitter.mean()).tolist(),
        scheduled=old.scheduled * by["scheduled"],
        wire=int(old.wire * by["wake"]),
        turn=int(old.turn * by["turn"]),
        switch=int(old.switch * by["switch"]),
        lag=int(old.lag * by["lag"]),
        handover=int(old.handover * by["handover"]),
        chill=old.chill * by["chill"],
        finish=(int(old.finish[0] * by["batch"]), old.finish[1]),
    )
