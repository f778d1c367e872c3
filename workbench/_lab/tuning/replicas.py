"""How many servers a rate needs, when one cannot keep it within the budget."""

from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import replace

from workbench._base.ranges import MAX_REPLICAS
from workbench._lab.figures import figure
from workbench._lab.simulation.scenarios import ConfigVariant, Workload
from workbench._lab.simulation.simulator import Simulator
from workbench._lab.traffic import Traffic
from workbench._lab.tuning.goal import Goal, simulated_figures
from workbench._lab.tuning.verdict import describe_change

_REPLICA_REQUESTS = 2000


def count_replicas(
    simulator: Simulator, variants: Iterable[ConfigVariant], traffic: Traffic, goal: Goal
) -> tuple[int | None, str]:
    """How many servers would keep a rate within the budget, and sentences that say so.

    The number is for the first variant, which is the current config.
    """
    assert traffic.rate
    tried, counts = [], []
    for variant in variants:
        tried.append(variant)
        counts.append(_fewest(simulator, variant, traffic, goal))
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
        settings = describe_change(tried[counts.index(best)].settings, tried[0].settings)
        sentences.append(f"With {settings}, {best} replicas would do in simulation.")
    return current, " ".join(sentences)


def _fewest(
    simulator: Simulator, variant: ConfigVariant, traffic: Traffic, goal: Goal
) -> int | None:
    def is_enough(replicas: int) -> bool:
        # Dealing out Poisson arrivals at random leaves them Poisson. Bursts are left whole.
        share = replace(traffic, rate=(traffic.rate or 0) / replicas)
        workload = Workload(share, simulator.request_specs, _REPLICA_REQUESTS)
        return goal.met(simulated_figures(simulator, variant, workload))

    # Upwards, as a thin share waits out the whole queue delay and may miss the budget again.
    low, high = 1, 2
    while not is_enough(high):
        if high == MAX_REPLICAS:
            return None
        low, high = high, 2 * high
    between = range(low + 1, high)
    return between.start + bisect_left(between, True, key=is_enough)
