"""How many servers it takes to keep a rate within a budget that one server misses."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace

from workbench._base.ranges import MAX_REPLICAS
from workbench._lab.figures import figure
from workbench._lab.simulation.outcome import Workload, settled_outcome
from workbench._lab.simulation.search import Goal
from workbench._lab.simulation.setups import Setup, describe
from workbench._lab.simulation.simulator import Simulator
from workbench._lab.traffic import Traffic

_REQUESTS = 2000


def count_replicas(
    simulator: Simulator, setups: Sequence[Setup], traffic: Traffic, goal: Goal
) -> tuple[int | None, str]:
    """The count under the first setup, which is the current one, and sentences on all of them."""
    assert traffic.rate
    counts = [_fewest(simulator, setup, traffic, goal) for setup in setups]
    current = counts[0]
    sentences = []
    if current:
        sentences.append(
            f"Simulated, {current} replicas of the current config would meet it, each on a "
            f"machine like this one and taking {figure(traffic.rate / current)} requests/s."
        )
    best = min(filter(None, counts), default=None)
    if best is None:
        sentences.append(f"Simulated, even {MAX_REPLICAS:,} replicas would miss it.")
    elif best != current:
        settings = describe(setups[counts.index(best)].settings)
        sentences.append(f"With {settings}, {best} replicas would do in simulation.")
    return current, " ".join(sentences)


def _fewest(simulator: Simulator, setup: Setup, traffic: Traffic, goal: Goal) -> int | None:
    def is_enough(replicas: int) -> bool:
        # Dealing out Poisson arrivals at random leaves them Poisson. Bursts are left whole.
        share = replace(traffic, rate=(traffic.rate or 0) / replicas)
        workload = Workload(share, simulator.kinds, _REQUESTS)
        return goal.met(settled_outcome(setup, workload, simulator.costs, simulator.overheads))

    # Upwards, as a thin share waits out the whole queue delay and may miss the budget again.
    low, high = 1, 2
    while not is_enough(high):
        if high == MAX_REPLICAS:
            return None
        low, high = high, 2 * high
    between = range(low + 1, high)
    return between.start + bisect_left(between, True, key=is_enough)
