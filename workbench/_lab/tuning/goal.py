"""What the tuner aims for, and how it ranks simulated and measured figures by that."""

import math
from dataclasses import dataclass
from typing import TypeAlias

from workbench._lab.run import Run
from workbench._lab.simulation.outcome import settled_outcome
from workbench._lab.simulation.ranges import ranges_of
from workbench._lab.simulation.scenarios import ConfigVariant, Workload
from workbench._lab.simulation.simulator import Simulator


@dataclass(frozen=True)
class KeptFigures:
    """An Outcome without its batches, since hundreds of whole ones would fill the memory."""

    throughput: float
    latency_ms: dict[str, float]
    errors: int
    marks: tuple[str, ...]
    ranges: dict[str, tuple[float, float]]


Figures: TypeAlias = Run | KeptFigures


def simulated_figures(
    simulator: Simulator, variant: ConfigVariant, workload: Workload
) -> KeptFigures:
    run = settled_outcome(variant, workload, simulator.costs, simulator.overheads)
    ranges = ranges_of(run, simulator.uncertainty)
    return KeptFigures(run.throughput, run.latency_ms, run.errors, run.marks, ranges)


def _cautious_p99(figures: Figures) -> float:
    """A prediction has to meet a budget with the high end of its range."""
    return figures.latency_ms["p99"] if isinstance(figures, Run) else figures.ranges["p99"][1]


def closeness(figures: Figures) -> tuple[bool, float]:
    return not figures.errors, -_cautious_p99(figures) if figures.throughput else -math.inf


@dataclass(frozen=True)
class Goal:
    """The most throughput within the p99 budget or, at a fixed rate, the lowest p99."""

    p99_ms: float
    closed_loop: bool

    def met(self, figures: Figures) -> bool:
        return _cautious_p99(figures) <= self.p99_ms and not (figures.errors or figures.marks)

    def objection(self, figures: Figures) -> str:
        """Why figures whose p99 is within the budget still do not meet it."""
        if self.met(figures) or not figures.latency_ms["p99"] <= self.p99_ms:
            return ""
        if figures.errors:
            return "some requests fail"
        if figures.marks:
            return "these figures are marked"
        return "the high end of that range is over it"

    def score(self, figures: Figures) -> float:
        if self.closed_loop and self.met(figures):
            return figures.throughput
        return 1 / figures.latency_ms["p99"] if figures.throughput else 0

    def rank(self, figures: Figures) -> tuple[bool, bool, float]:
        """A key to sort figures by. Higher is better."""
        return self.met(figures), not figures.errors, self.score(figures)

    def beats(self, challenger: Figures, current: Figures, margin: float) -> bool:
        *tier, score = self.rank(current)
        return self.rank(challenger) > (*tier, score * (1 + margin))
