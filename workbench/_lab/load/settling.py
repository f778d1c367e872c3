"""Decides which window of a load is measured, and whether it shows a steady state.

It is pure: answers and the time go in, and the window's edges come out. The answers are summed in
short slices, and the slices are compared by one figure. That is the throughput of a closed loop.
An open loop's throughput is its rate, so there it is the geometric mean of the latency, which one
stall of the host does not multiply.

Unless it is given `seconds`, the window grows until its figure is known to within 10% and its two
halves agree. If they do not, all of it becomes warm-up and a longer window opens.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean, stdev, variance

from workbench._lab.figures import OVERLOADED, UNSETTLED
from workbench._lab.traffic import BURST_SIZE, Traffic

PAUSE_AFTER_FAILURE = 0.01  # seconds, so that a client which is refused at once does not spin
LITTLE_TOLERANCE = 0.1
REFUSED_SHARE = 0.01  # a server that turns away more of a rate does not keep up with it
_WARMUP_SECONDS = 0.25  # at least
_SLICE_SECONDS = 0.25
_FEWEST_SLICES, _PARTS, _KEPT_SLICES = 4, 8, 256
_TOLERANCE = 0.1
_LOOSE_TOLERANCE = 0.25  # where the time is fixed, so that a busy host's noise marks few runs
# A window needs few answers, or many once an open loop's requests wait for each other.
FEW_ANSWERS, _MANY_ANSWERS = 10, 200
_PATIENT_SECONDS = 8.0  # after this, noise without drift need only meet the loose tolerance
_OVERLOAD_SECONDS = 3.0  # how long an overload must last to end a run
_LEAST_GROWTH = 0.02  # of the latency in an overload, in seconds a second


@dataclass(frozen=True)
class LoadTiming:
    """How long to warm up and to measure. With None, the figures decide when they are steady."""

    warmup: float | None = None
    seconds: float | None = None  # infinite for a load that runs until it is stopped
    least: float = 2.0  # the first window's length
    limit: float = 30.0  # on all the time that is left to the figures


@dataclass
class _Slice:
    seconds: float = 0.0
    answers: int = 0
    successes: int = 0
    waited: float = 0.0  # by all clients together
    log_latency: float = 0.0  # summed over the successes
    quickest: float = math.inf


def _merged(slices: Sequence[_Slice], parts: int) -> list[_Slice]:
    """Join neighbouring slices so that there are at most `parts`."""
    parts = min(parts, len(slices))
    cuts = [len(slices) * part // parts for part in range(parts + 1)]
    return [
        _Slice(
            sum(each.seconds for each in group),
            sum(each.answers for each in group),
            sum(each.successes for each in group),
            sum(each.waited for each in group),
            sum(each.log_latency for each in group),
            min(each.quickest for each in group),
        )
        for group in (slices[first:last] for first, last in pairwise(cuts))
    ]


def drift_and_error(logarithms: Sequence[float]) -> tuple[float, float]:
    """How much a figure drifted and how uncertain its mean is, both as shares of it.

    The drift is how far the second half is from the first, or 0 if noise would explain that. The
    error is twice the standard error of the mean.
    """
    half = len(logarithms) // 2
    first, second = logarithms[:half], logarithms[half:]
    change = abs(fmean(second) - fmean(first))
    noise = math.sqrt(variance(first) / len(first) + variance(second) / len(second))
    error = 2 * stdev(logarithms) / math.sqrt(len(logarithms))
    return math.expm1(change) if change > 3 * noise else 0.0, error


class SteadyStateDetector:
    """Give it each answer, and call `advance` when `due`. Times are seconds from the start."""

    def __init__(self, traffic: Traffic, timing: LoadTiming) -> None:
        self._traffic, self._timing = traffic, timing
        self._least = timing.least
        self._slice_seconds = min(_SLICE_SECONDS, (timing.seconds or timing.least) / _PARTS)
        self.limit = (timing.warmup or 0) + timing.limit
        self.warming = timing.warmup != 0
        # The window. A warm-up of no given length stands in for it, in case time runs out first.
        self.start: float | None = None if timing.warmup else 0.0
        self.end: float | None = None
        self.due = timing.warmup or (_WARMUP_SECONDS if self.warming else self._slice_seconds)
        self._slices: list[_Slice] = []
        self._slice = _Slice()
        self._first_answer = math.inf
        self._last_answer = self._last_cut = self._first_cut = 0.0
        self._overloaded_since = math.inf

    @property
    def seconds(self) -> float:
        """The time that the window's answers took."""
        return self._last_cut - self._first_cut if self.start is not None else 0.0

    def answered(self, due: float, now: float, succeeded: bool) -> None:
        latency, current = now - due, self._slice
        current.answers += 1
        self._last_answer = now
        if now < self._first_answer:
            self._first_answer = now
        if succeeded:
            current.successes += 1
            current.waited += latency
            current.log_latency += math.log(latency + 1e-9)
            if latency < current.quickest:
                current.quickest = latency
        else:
            current.waited += latency + PAUSE_AFTER_FAILURE

    def advance(self, now: float, oldest_due: float) -> None:
        """This may move `start` or set `end`. `oldest_due` is the oldest unanswered request's."""
        if self._slice.successes:
            self._cut(now)
        self.due = now + self._slice_seconds
        if self._first_answer <= now:  # a model's first run can be very slow
            if self.warming:
                self._warm_up(now, oldest_due)
            elif self._timing.seconds is None:
                self._seek_steady_state(now)
            elif now >= self._given_end and (self._slices or self._slice.answers):
                self.close(now)
        if now < self._given_end:
            self.due = min(self.due, self._given_end)

    def close(self, now: float) -> None:
        if self._slice.answers or not self._traffic.concurrency:
            self._cut(now)
        self.end, self.due = now, math.inf

    def progress(self, now: float) -> float:
        """From 0 to 1. Where the end is not known it only slows down."""
        if self._timing.seconds is None:
            return max(now / (now + self._timing.least), min(now / self.limit, 1))
        return 0.0 if self.warming else min(1 - (self._given_end - now) / self._timing.seconds, 1)

    def marks(self) -> dict[str, str]:
        """The window's mark, if it has one, with a sentence on why."""
        if self._traffic._replayed:  # it has no steady state, and all of it is measured
            return {}
        if growth := self._growth():
            return {
                OVERLOADED: "Requests came faster than they were answered, so latency grew by "
                f"{growth * 1000:,.0f} ms each second and depends on how long the run lasts. "
                "Lower the rate."
            }
        if self.warming:
            return {
                UNSETTLED: "The run ended before its first round of requests was answered, so its "
                "latencies may be far too low. Give it a longer warmup."
            }
        if len(self._nonempty()) < _FEWEST_SLICES:
            return {
                UNSETTLED: "Too few requests were answered to tell whether the figures had "
                "settled. Give it more seconds."
            }
        drift, error = self._drift_and_error()
        figure = "throughput" if self._traffic.concurrency else "latency"
        if drift > (_TOLERANCE if self._timing.seconds is None else _LOOSE_TOLERANCE):
            problem = f"The {figure} changed by {drift:.0%} between the halves of the run"
        elif error > _LOOSE_TOLERANCE:
            problem = f"The {figure} varied so much that it is only known to within {error:.0%}"
        else:
            return {}
        cause = (
            "The rate may be near the server's limit"
            if self._traffic.rate
            else "The model may vary"
        )
        return {UNSETTLED: f"{problem}. {cause}, or the machine be busy; try more seconds."}

    @property
    def _given_end(self) -> float:
        if self.warming or self.start is None or self._timing.seconds is None:
            return math.inf
        return self.start + self._timing.seconds

    def _cut(self, now: float) -> None:
        # From one answer to another, or a slow batch would count as all or nothing.
        at = self._last_answer if self._traffic.concurrency else now
        self._slice.seconds, self._last_cut = at - self._last_cut, at
        self._slices.append(self._slice)
        self._slice = _Slice()
        if len(self._slices) == _KEPT_SLICES:
            self._slices = _merged(self._slices, _KEPT_SLICES // 2)
            self._slice_seconds *= 2

    def _open(self, now: float) -> None:
        self._cut(now)
        self.start, self.warming = now, False
        self._slices, self._first_cut = [], self._last_cut

    def _warm_up(self, now: float, oldest_due: float) -> None:
        # Requests that were sent before the first answer met an empty queue or a cold model.
        is_warm = self._timing.warmup or oldest_due >= self._first_answer or self._growth()
        if now >= self.limit and self._timing.seconds is None:
            self.close(now)
        elif is_warm or now >= self.limit:
            self._open(now)

    def _seek_steady_state(self, now: float) -> None:
        assert self.start is not None
        length = now - self.start
        if now >= self.limit and (self._slices or self._slice.answers):
            self.close(now)
        elif length < self._least or len(self._nonempty()) < _FEWEST_SLICES:
            return
        elif self._growth():
            self._overloaded_since = min(self._overloaded_since, now)
            if now - self._overloaded_since >= _OVERLOAD_SECONDS:
                self.close(now)
        else:
            self._overloaded_since = math.inf
            self._judge(now, length)

    def _judge(self, now: float, length: float) -> None:
        [whole] = _merged(self._slices, 1)
        clients, rate = self._traffic.concurrency, self._traffic.rate
        in_flight = whole.waited / whole.seconds  # by Little's law
        queueing = rate and in_flight > (0.9 if self._traffic.arrivals == "even" else 0.3)
        if whole.answers < (_MANY_ANSWERS if queueing else FEW_ANSWERS):
            return
        if rate and abs(whole.answers / whole.seconds / rate - 1) > _TOLERANCE:
            return  # by chance, the arrivals so far are not like the rate
        drift, error = self._drift_and_error()
        fits_littles_law = not clients or abs(in_flight / clients - 1) <= LITTLE_TOLERANCE / 2
        may_reopen = self._timing.warmup is None and now + 1.5 * length <= self.limit
        # What still varies over many answers is the host, and waiting seldom makes that better.
        patience = min(now / _PATIENT_SECONDS, 1) if whole.answers >= _MANY_ANSWERS else 0
        if (
            drift <= _TOLERANCE
            and error <= max(_TOLERANCE, patience * _LOOSE_TOLERANCE)
            and fits_littles_law
        ):
            self.close(now)
        elif may_reopen and (drift > _TOLERANCE or length >= 2 * self._least):
            self._least = 1.5 * length
            self._open(now)

    def _nonempty(self) -> list[_Slice]:
        return [each for each in self._slices if each.successes and each.seconds]

    def _drift_and_error(self) -> tuple[float, float]:
        parts = _merged(self._nonempty(), _PARTS)
        if self._traffic.concurrency:
            return drift_and_error([math.log(part.successes / part.seconds) for part in parts])
        return drift_and_error([part.log_latency / part.successes for part in parts])

    def _growth(self) -> float:
        """In an overload, the seconds by which the quickest answers fall behind each second."""
        traffic, slices = self._traffic, self._nonempty()
        if not traffic.rate or len(slices) < _FEWEST_SLICES:
            return 0.0
        quarters = _merged(slices, 4)
        if not all(one.quickest < other.quickest for one, other in pairwise(quarters)):
            return 0.0
        behind = quarters[-1].quickest - quarters[0].quickest
        growth = behind / sum(quarter.seconds for quarter in quarters[:-1])
        # Random arrivals alone can build a backlog of about the square root of their number.
        together = {"even": 0, "bursty": BURST_SIZE}.get(str(traffic.arrivals), 1)
        by_chance = 2 * math.sqrt(together * sum(quarter.answers for quarter in quarters))
        return growth if growth > _LEAST_GROWTH and behind * traffic.rate > 1 + by_chance else 0.0
