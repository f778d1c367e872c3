"""The tuner. It simulates many configs, measures the best few and offers the winner."""

import contextlib
import itertools
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from time import monotonic
from typing import Any, TypeAlias

from workbench._base.display import ShownAsTable, Table
from workbench._base.errors import CancelledError, RequestError, WorkbenchError
from workbench._base.jobs import Job
from workbench._base.ranges import MAX_REPLICAS
from workbench._lab.figures import OVERLOADED, figure, with_marks
from workbench._lab.load.settling import LoadTiming
from workbench._lab.run import Run, describe_batching
from workbench._lab.simulation.outcome import Outcome, settled_outcome
from workbench._lab.simulation.scenarios import BaseConfig, ConfigVariant, Workload
from workbench._lab.simulation.simulator import SETTING_HEADER, Prepare, Simulator, setting_cells
from workbench._lab.traffic import Traffic

_DELAY_SHARES = (0, 0.01, 0.03, 0.1, 0.3)  # of the budget
_INSTANCE_COUNTS = (1, 2, 4)
_SEARCH_REQUESTS = 1500
_SEARCH_SECONDS = 15
_FINALISTS = 3
_MEASURE_SECONDS = 2, 6  # the range of one config's first window
_MEASURED_REQUESTS = 1000  # wanted, for a p99
_TOTAL_SECONDS = 55
_WORTH_A_CHANGE = 0.05  # smaller gains are lost in the noise of a measurement
_ALIKE = 0.02  # a config that is listed later has to be this much better
_REPLICA_REQUESTS = 2000


@dataclass(frozen=True)
class _KeptFigures:
    """An Outcome without its batches, since hundreds of whole ones would fill the memory."""

    throughput: float
    latency_ms: dict[str, float]
    errors: int
    marks: tuple[str, ...]


Figures: TypeAlias = Run | Outcome | _KeptFigures


@dataclass(eq=False)
class Point:
    """One config that the tuner tried.

    `settings` are its batching settings, and `throughput`, `p99_ms` and `marks` are simulated.
    `measured` is its real Run, if it had one. `meets_budget` goes by that run if there is one, and
    is False for marked figures. `current` is True for the config being served, and `on_frontier` if
    no other point has both more throughput and a lower p99.
    """

    settings: dict[str, Any]
    throughput: float
    p99_ms: float
    meets_budget: bool
    current: bool = False
    on_frontier: bool = False
    measured: Run | None = None
    marks: tuple[str, ...] = ()


@dataclass(frozen=True)
class Goal:
    """The most throughput within the p99 budget or, at a fixed rate, the lowest p99."""

    p99_ms: float
    closed_loop: bool

    def met(self, figures: Figures) -> bool:
        return figures.latency_ms["p99"] <= self.p99_ms and not (figures.errors or figures.marks)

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


def mark_frontier(points: Sequence[Point]) -> None:
    """Flag the points that no other beats in both figures. Marked ones count only if all are."""
    best = 0.0
    for point in sorted(
        [point for point in points if not point.marks] or points,
        key=lambda each: (each.p99_ms, -each.throughput),
    ):
        point.on_frontier = point.throughput > best * 1.005
        best = max(best, point.throughput) if point.on_frontier else best


@dataclass(frozen=True)
class ConfigEditor:
    """The model's functions that show a change of config and apply it."""

    diff: Callable[[str, str], str]
    apply: Callable[[str, str], Any]  # the new text, and the text that it was made from


@dataclass(frozen=True, eq=False, repr=False)
class Tuning(ShownAsTable):
    """The result of `tune`: every config that was tried, and the best one.

    `traffic`, `p99_ms`: what it tuned for.
    `points`: each config that was tried.
    `winner`: the best point, or None if there is nothing worth applying. `diff` shows its change.
    `verdict`, `notices`: the conclusion in words, and warnings about it.
    `replicas`: at a fixed rate, how many such servers keep within the budget, under the winner or
        else the current config. It is None if no number of them would.
    """

    traffic: Traffic
    p99_ms: float
    points: list[Point]
    winner: Point | None
    verdict: str
    diff: str
    notices: tuple[str, ...]
    replicas: int | None
    _finalists: list[Point]
    _apply: Callable[[], Any] | None

    @property
    def current(self) -> Point:
        """The point of the config that was being served."""
        return self.points[0]

    @property
    def frontier(self) -> list[Point]:
        """The points that no other beats in both throughput and p99, by rising p99."""
        return sorted((each for each in self.points if each.on_frontier), key=lambda p: p.p99_ms)

    def apply(self) -> Any:
        """Serve the winner, save it to config.pbtxt and return the Change, like `Model.apply`."""
        if self._apply is None:
            raise RequestError(f"there is no config to apply. {self.verdict}")
        return self._apply()

    def _table(self) -> Table:
        header = ["", *SETTING_HEADER, "Simulated requests/s", "p99 ms"]
        measured = any(point.measured for point in self._finalists)
        header += ["Measured requests/s", "p99 ms"] * measured
        rows = []
        for point in self._finalists:
            label = "winner" if point is self.winner else "current" if point.current else ""
            cells = [figure(point.throughput), with_marks(figure(point.p99_ms), point.marks)]
            if measured:
                run = point.measured
                p99 = with_marks(figure(run.latency_ms["p99"]), run.marks) if run else "-"
                cells += [figure(run.throughput if run else None), p99]
            rows.append((label, *setting_cells(point.settings), *cells))
        title = f"The best config for {self.traffic}, of {len(self.points)} tried"
        notes = [self.verdict, *self.notices, *["apply() makes this change:"] * bool(self.winner)]
        return Table(header, rows, f"{title}, p99 within {self.p99_ms:g} ms", notes, self.diff)


@dataclass(eq=False)
class _Trial:
    variant: ConfigVariant
    point: Point
    simulated: Figures

    def figures(self, measured: bool) -> Figures:
        return self.point.measured if measured and self.point.measured else self.simulated


class Tuner(ShownAsTable, Job[Tuning]):
    """A job that searches for the best config. Its result is a Tuning.

    `progress` runs from 0 to 1, and `stage` says what it is doing. After `stop()`, the result has
    what was found so far.
    """

    def __init__(
        self,
        prepare: Prepare,
        traffic: Traffic,
        p99_ms: float,
        editor: ConfigEditor,
    ) -> None:
        self._prepare, self._traffic, self._editor = prepare, traffic, editor
        self._goal = Goal(p99_ms, closed_loop=traffic.concurrency is not None)
        self._trials: list[_Trial] = []
        self._notices: list[str] = []
        self._began = monotonic()
        self.progress = 0.0
        self.stage = "Measuring the model and the server"
        super().__init__()

    @property
    def points(self) -> list[Point]:
        """The configs that have been tried so far."""
        return [trial.point for trial in list(self._trials)]

    def _work(self) -> Tuning:
        simulator = self._prepare(self._stopping, self._on_progress)
        with simulator.without_full_gc():
            self._search(simulator)
        finalists = self._finalists()
        if not simulator.from_given_cost:
            self._measure(simulator, finalists)
        self.progress, self.stage = 1.0, "Done"
        return self._conclude(simulator, finalists)

    def _on_progress(self, share: float) -> None:
        self.progress = 0.25 * share

    def _search(self, simulator: Simulator) -> None:
        traffic, goal = self._traffic, self._goal
        workload = Workload(traffic, simulator.request_specs, _SEARCH_REQUESTS)
        self.progress, self.stage = 0.25, "Simulating configs"
        variants = list(
            candidates(simulator.base_config, goal, max(simulator.curve.ms), traffic.concurrency)
        )
        deadline = monotonic() + _SEARCH_SECONDS
        for index, variant in enumerate(variants):
            if index and (self._stopping.is_set() or monotonic() > deadline):
                self._notices.append(f"The search ended after {index} of {len(variants)} configs.")
                break
            if max(1, variant.config.max_batch_size) < max(
                spec[0] for spec in workload.request_specs
            ):
                continue
            run = settled_outcome(variant, workload, simulator.costs, simulator.overheads)
            figures = _KeptFigures(run.throughput, run.latency_ms, run.errors, run.marks)
            point = Point(
                variant.settings,
                run.throughput,
                run.latency_ms["p99"],
                goal.met(figures),
                not index,
            )
            point.marks = run.marks
            self._trials.append(_Trial(variant, point, figures))
            self.progress = 0.25 + 0.25 * (index + 1) / len(variants)
        mark_frontier(self.points)

    def _finalists(self) -> list[_Trial]:
        """The current config and the best others, taking the simplest of those that do alike."""
        goal, (current, *others) = self._goal, self._trials
        chosen = [current]
        while others and len(chosen) <= _FINALISTS:
            *tier, score = max(goal.rank(trial.simulated) for trial in others)
            bar = (*tier, score * (1 - _ALIKE))
            alike = [trial for trial in others if goal.rank(trial.simulated) >= bar]
            chosen.append(alike[0])
            # Measuring its twins would tell nothing new, unless their instances differ.
            count = alike[0].variant.instances
            others = [t for t in others if t not in alike or t.variant.instances != count]
        return chosen

    def _measure(self, simulator: Simulator, finalists: list[_Trial]) -> None:
        least, most = _MEASURE_SECONDS
        with simulator.model_to_measure().open_private_server() as server:
            for index, trial in enumerate(finalists):
                wanted = _MEASURED_REQUESTS / max(trial.point.throughput, 1)
                seconds = min(max(wanted, least), most)
                # A run also loads its instances, and waits a round each to warm up, end and drain.
                needed = seconds + 2 + min(3 * trial.point.p99_ms / 1000, 20)
                left = self._began + _TOTAL_SECONDS - monotonic()
                if self._stopping.is_set() or needed > left:
                    self._notices.append(f"Only {index} of {len(finalists)} were measured.")
                    return
                self.stage = f"Measuring {describe_batching(trial.point.settings)}"
                # Half of what is left, so that one which never settles leaves time for the others.
                limit = min(
                    max(needed, left / min(2, len(finalists) - index)) - 2, LoadTiming.limit
                )
                timing = LoadTiming(least=seconds, limit=limit)
                run = server.measure(trial.variant, self._traffic, timing, self._stopping)
                if run.requests and not self._stopping.is_set():
                    trial.point.measured = replace(
                        run, name=describe_batching(trial.point.settings)
                    )
                    trial.point.meets_budget = self._goal.met(run)
                self.progress = 0.5 + 0.5 * (index + 1) / len(finalists)

    def _conclude(self, simulator: Simulator, finalists: list[_Trial]) -> Tuning:
        goal, current = self._goal, finalists[0]
        measured = [trial for trial in finalists if trial.point.measured]
        real = len(measured) >= min(2, len(finalists))  # like is compared only with like
        judged, before = measured if real else finalists, current.figures(real)
        # One short measurement can favour a config by luck, so the simulation has to agree,
        # unless it is the only way into the budget. A disturbed run does not show that.
        unmarked = _KeptFigures(before.throughput, before.latency_ms, before.errors, ())
        misses = OVERLOADED in before.marks or not goal.met(unmarked)
        winners = [
            trial
            for trial in judged
            if goal.met(trial.figures(real))
            and goal.beats(trial.figures(real), before, _WORTH_A_CHANGE)
            and (goal.beats(trial.simulated, current.simulated, _ALIKE) or misses)
        ]
        best = max(winners or judged, key=lambda trial: goal.rank(trial.figures(real)))
        wins = bool(winners)
        verdict = _verdict(
            goal, before, best.figures(real), describe_batching(best.point.settings), wins
        )
        replicas, advice = (1 if self._traffic.rate else None), ""
        if self._traffic.rate and not wins and misses:
            variants = [trial.variant for trial in finalists]
            with simulator.without_full_gc():
                replicas, advice = count_replicas(simulator, variants, self._traffic, goal)
        marked = [run for trial in measured if (run := trial.point.measured) and run.marks]
        warnings = [f"With {run.name}: {run.notices[0]}" for run in marked]
        base, text = simulator.base_config.text, best.variant.text
        return Tuning(
            self._traffic,
            goal.p99_ms,
            self.points,
            best.point if wins else None,
            f"{'Measured' if real else 'Simulated'}: {verdict} {advice}".rstrip(),
            self._editor.diff(base, text) if wins else "",
            (*simulator.notices(1), *self._notices, *warnings),
            replicas,
            [trial.point for trial in finalists],
            (lambda: self._editor.apply(text, base)) if wins else None,
        )

    def _table(self) -> Table:
        if self.done and not self.error:
            return self.result()._table()
        stopped = isinstance(self.error, CancelledError)
        state = "Stopped." if stopped else f"Failed: {self.error}" if self.error else self.stage
        title = f"Tuning for {self._traffic}, p99 within {self._goal.p99_ms:g} ms"
        return Table(("Configs tried",), [(len(self._trials),)], title, [state])


def _verdict(goal: Goal, current: Figures, best: Figures, settings: str, wins: bool) -> str:
    def summary(figures: Figures) -> str:
        errors = f" and {figures.errors:,} errors" if figures.errors else ""
        p99 = figure(figures.latency_ms["p99"])
        found = f"{figure(figures.throughput)} requests/s with a p99 of {p99} ms{errors}"
        return with_marks(found, figures.marks)

    if wins:
        return f"{settings} gives {summary(best)}. The current config gives {summary(current)}."
    if goal.met(current):
        return f"nothing beats the current config by a clear margin. It gives {summary(current)}."
    if best.latency_ms["p99"] <= goal.p99_ms and best.marks and OVERLOADED not in best.marks:
        return (
            f"no config is shown to meet the budget of {goal.p99_ms:g} ms, since a marked run "
            f"meets none. The closest, {settings}, gives {summary(best)}."
        )
    return (
        f"no config meets the budget of {goal.p99_ms:g} ms. The closest, {settings}, gives "
        f"{summary(best)}. Send less traffic, or allow more time."
    )


def count_replicas(
    simulator: Simulator, variants: Sequence[ConfigVariant], traffic: Traffic, goal: Goal
) -> tuple[int | None, str]:
    """How many servers would keep a rate within the budget, and sentences that say so.

    The number is for the first variant, which is the current config.
    """
    assert traffic.rate
    counts = [_fewest(simulator, variant, traffic, goal) for variant in variants]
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
        settings = describe_batching(variants[counts.index(best)].settings)
        sentences.append(f"With {settings}, {best} replicas would do in simulation.")
    return current, " ".join(sentences)


def _fewest(
    simulator: Simulator, variant: ConfigVariant, traffic: Traffic, goal: Goal
) -> int | None:
    def is_enough(replicas: int) -> bool:
        # Dealing out Poisson arrivals at random leaves them Poisson. Bursts are left whole.
        share = replace(traffic, rate=(traffic.rate or 0) / replicas)
        workload = Workload(share, simulator.request_specs, _REPLICA_REQUESTS)
        return goal.met(settled_outcome(variant, workload, simulator.costs, simulator.overheads))

    # Upwards, as a thin share waits out the whole queue delay and may miss the budget again.
    low, high = 1, 2
    while not is_enough(high):
        if high == MAX_REPLICAS:
            return None
        low, high = high, 2 * high
    between = range(low + 1, high)
    return between.start + bisect_left(between, True, key=is_enough)
