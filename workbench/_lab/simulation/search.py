"""The tuner's choices: which configs to try, and which of them is best."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from workbench._base.errors import WorkbenchError
from workbench._lab.run import Run
from workbench._lab.simulation.setups import Setup, Setups

_DELAY_SHARES = (0, 0.01, 0.03, 0.1, 0.3)  # of the budget
_INSTANCE_COUNTS = (1, 2, 4)


class Figures(Protocol):
    @property
    def throughput(self) -> float: ...
    @property
    def latency_ms(self) -> dict[str, float]: ...
    @property
    def errors(self) -> int: ...
    @property
    def marks(self) -> tuple[str, ...]: ...


@dataclass(eq=False)
class Point:
    """One config that the tuner tried. `throughput` and `p99_ms` are simulated."""

    settings: dict[str, Any]
    throughput: float
    p99_ms: float
    meets_budget: bool  # as measured, if it was; never with a mark
    current: bool = False
    on_frontier: bool = False
    measured: Run | None = None
    marks: tuple[str, ...] = ()  # of the simulation


@dataclass(frozen=True)
class Goal:
    """Within the budget: the most throughput or, at a fixed rate, the lowest p99."""

    p99_ms: float
    closed_loop: bool

    def met(self, figures: Figures) -> bool:
        return figures.latency_ms["p99"] <= self.p99_ms and not (figures.errors or figures.marks)

    def merit(self, figures: Figures) -> float:
        if self.closed_loop and self.met(figures):
            return figures.throughput
        return 1 / figures.latency_ms["p99"] if figures.throughput else 0

    def rank(self, figures: Figures) -> tuple[bool, bool, float]:
        """Higher is better."""
        return self.met(figures), not figures.errors, self.merit(figures)

    def beats(self, challenger: Figures, current: Figures, margin: float) -> bool:
        *standing, merit = self.rank(current)
        return self.rank(challenger) > (*standing, merit * (1 + margin))


def candidates(
    setups: Setups, goal: Goal, largest: int, concurrency: int | None
) -> Iterator[Setup]:
    """The current config, then each other one that is valid, simple ones first."""
    current = setups.changed({})
    yield current
    seen = [current.settings]
    counts = sorted({*_INSTANCE_COUNTS, current.settings["instance_count"]})
    for batching, count in itertools.product(
        _batchings(current, goal, largest, concurrency), counts
    ):
        with contextlib.suppress(WorkbenchError):  # the model's file may rule it out
            setup = setups.changed(batching | {"instance_count": count})
            if setup.settings not in seen:
                seen.append(setup.settings)
                yield setup


def _batchings(
    current: Setup, goal: Goal, largest: int, concurrency: int | None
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


def mark_frontier(points: Sequence[Point]) -> None:
    """Those that no other beats in both throughput and p99. Marked ones are a last resort."""
    best = 0.0
    for point in sorted(
        [point for point in points if not point.marks] or points,
        key=lambda each: (each.p99_ms, -each.throughput),
    ):
        point.on_frontier = point.throughput > best * 1.005
        best = max(best, point.throughput) if point.on_frontier else best
