"""The configs that are worth trying, for one model and for the models of an ensemble."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from workbench._base.errors import WorkbenchError
from workbench._lab.simulation.scenarios import BaseConfig, ConfigVariant
from workbench._lab.simulation.simulator import Simulator
from workbench._lab.tuning.goal import Goal
from workbench._triton.config import parse

_DELAY_SHARES = (0, 0.01, 0.03, 0.1, 0.3)  # of the budget
_INSTANCE_COUNTS = (1, 2, 4)


def candidates(
    base_config: BaseConfig, goal: Goal, largest: int, concurrency: int | None
) -> Iterator[ConfigVariant]:
    """The current config, then each other one that is valid, simple ones first."""
    current = base_config.changed({})
    yield current
    seen = [current.settings]
    counts = sorted({*_INSTANCE_COUNTS, current.settings["instance_count"]})
    for batching, count in itertools.product(
        _batchings(current, goal, largest, concurrency), counts
    ):
        with contextlib.suppress(WorkbenchError):  # the model's file may rule it out
            variant = base_config.changed(batching | {"instance_count": count})
            if variant.settings not in seen:
                seen.append(variant.settings)
                yield variant


def _batchings(
    current: ConfigVariant, goal: Goal, largest: int, concurrency: int | None
) -> Iterator[dict[str, Any]]:
    allowed: int = current.config.max_batch_size
    if not allowed:  # the batch axis would change the model's shapes
        yield {}
        return
    powers = [2**n for n in range(largest.bit_length())][-8:]
    shares = [concurrency // parts for parts in (1, 2, 4)] if concurrency else []
    reach = min(largest, concurrency or largest)
    sizes = sorted({size for size in (*powers, *shares) if 0 < size <= reach})
    # Lowering max_batch_size would refuse larger requests, so it comes last and loses ties.
    limits = [allowed, *(size for size in sizes if size > allowed)]
    limits += [size for size in reversed(sizes) if size < allowed]
    for share, limit in itertools.product(_DELAY_SHARES, limits):
        if share and limit < allowed:  # a preferred size does the same
            continue
        delay = int(float(f"{goal.p99_ms * 1000 * share:.1g}"))
        smaller = [[size] for size in sizes if 1 < size < limit and limit == allowed]
        for preferred in ([], *smaller):
            yield {
                "max_batch_size": limit,
                "max_queue_delay_microseconds": delay,
                "preferred_batch_size": preferred,
            }


def step_candidates(
    simulator: Simulator, name: str, goal: Goal, concurrency: int | None
) -> list[ConfigVariant]:
    """The candidates for one model of an ensemble. Each takes the ensemble's largest request."""
    base, largest = simulator.base_config.steps[name], max(simulator.curves[name].ms)
    current, *others = candidates(base, goal, largest, concurrency)
    least = min(current.config.max_batch_size, parse(simulator.base_config.text).max_batch_size)
    return [current, *(each for each in others if each.config.max_batch_size >= least)]


def is_plain(step: ConfigVariant) -> bool:
    """Whether it has no delay and no preferred size of its own."""
    batching = step.batching
    return not batching.delay_ns and batching.preferred in ((), (batching.max_batch_size,))


def changed_together(
    current: ConfigVariant, options: Mapping[str, Sequence[ConfigVariant]]
) -> Iterator[ConfigVariant]:
    """Each model at its largest batches, with one number of instances for the n slowest."""
    for count, slowest in itertools.product(_INSTANCE_COUNTS, range(len(options) + 1)):
        variant = current
        for index, (name, steps) in enumerate(options.items()):
            wanted = count if index < slowest else current.steps[name].instances
            if fitting := [step for step in steps if step.instances == wanted]:
                largest = max(fitting, key=lambda step: step.batching.max_batch_size)
                variant = variant.with_step(name, largest)
        yield variant
