"""What the engine knows of the model and of the server around it. Times are nanoseconds."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

from workbench._base.cpus import core_count
from workbench._lab.simulation.costs import CostCurve, interpolate

_TAKING_TURNS = 1.6  # two instances that slow each other this much share one resource


@dataclass(frozen=True)
class Overheads:
    """Time spent outside the model. The defaults are those of an ideal server."""

    client: int = 0  # the load generator's work for one request
    wire: int = 0  # from a write until the other process has woken to read it
    decode: int = 0  # the event loop's work to read a request
    enqueue: int = 0  # to queue it, once it has read all that came together
    reply: int = 0  # and to answer it
    turn: int = 0  # its extra work each time that it wakes
    chill: int = 0  # and up to this much more, the longer it has been idle
    wake: int = 0  # for a sleeping thread to start running
    handover: int = 0  # and for one that had to wait for another to stop
    lag: int = 0  # of the load generator's timer
    late: int = 0  # of the delay's timer
    gather: tuple[int, int] = (0, 0)  # for a batch, and for each request in it
    finish: tuple[int, int] = (0, 0)  # splitting, recording and handing back, likewise
    wake_jitter: Sequence[float] = (1.0,)  # factors on `wake` and `wire`, taken in turn
    work_jitter: Sequence[float] = (1.0,)  # and on the work of each turn of the loop
    # Pauses of the whole server, each with the time since the one before, taken in turn.
    stalls: Sequence[tuple[int, int]] = ()


@dataclass(frozen=True)
class Pace:
    """How fast batches run under one instance count."""

    cost: Callable[[int], float]  # of a batch with that many rows that has the machine to itself
    slowdowns: Sequence[float]  # by how many batches are running
    # The share of the server's and the client's CPU time that running batches lose, likewise.
    crowding: Sequence[float]
    # Added in turn, times the root of the cost: a longer batch meets more hiccups, which even out.
    jitter: Sequence[float] = (0.0,)
    cooling: float = 0  # added to a batch for each nanosecond that its instance stood idle


@dataclass(frozen=True)
class Timing:
    """A model's batches on an instance with some number of threads."""

    ns: Mapping[int, float]  # by batch size
    cores: float = 0  # how many a running batch keeps busy

    def times(self, factor: float) -> "Timing":
        return Timing({size: ns * factor for size, ns in self.ns.items()}, self.cores)


@dataclass(frozen=True)
class Costs:
    timings: Mapping[int, Timing]  # by the instance count that they were measured under
    slowdown: float = 1  # of two batches that run at once
    jitter: Sequence[float] = (0.0,)
    extra: float = 0  # that a batch takes in a live server
    cooling: float = 0  # as in `Pace`
    sharing: float = 1  # a factor on the slowdowns
    crowding: float = 1  # a factor on what other threads' work costs a running batch

    @classmethod
    def typed(cls, curve: CostCurve) -> "Costs":
        return cls({1: Timing({size: ms * 1e6 for size, ms in curve.ms.items()})}, curve.slowdown)

    def timing(self, instances: int) -> Timing:
        return self.timings[min(self.timings, key=lambda count: abs(math.log(count / instances)))]

    def pace(self, instances: int) -> Pace:
        timing, cores = self.timing(instances), core_count()
        counts = range(instances + 1)
        demands = [running * timing.cores for running in counts]
        return Pace(
            cache(lambda rows: max(1, interpolate(timing.ns, rows) + self.extra)),
            [
                max(1, self.sharing * self._slowdown(running, timing.cores / cores))
                if running > 1
                else 1
                for running in counts
            ],
            [
                self.crowding * min(1, max(0, demand + 1 - cores)) / max(1, demand)
                for demand in demands
            ],
            self.jitter,
            self.cooling,
        )

    def _slowdown(self, running: int, share: float) -> float:
        """`share` is the part of the CPU that one batch needs."""
        if self.slowdown >= _TAKING_TURNS:
            return self.slowdown * running / 2
        if not share:
            return 1 + (self.slowdown - 1) * (running - 1)
        return self.slowdown * max(1, running * share) / max(1, 2 * share)
