"""The tuner. It simulates many configs, measures the best few and offers the winner."""

import contextlib
import itertools
import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from time import monotonic
from typing import Any, TypeAlias

from workbench._base.cpus import core_count
from workbench._base.display import ShownAsTable, Table, count_of
from workbench._base.errors import CancelledError, ConflictError, RequestError, WorkbenchError
from workbench._base.jobs import Job
from workbench._base.ranges import MAX_REPLICAS
from workbench._lab.figures import OVERLOADED, figure, with_marks, with_range
from workbench._lab.load.settling import LoadTiming
from workbench._lab.run import Run
from workbench._lab.simulation.outcome import Outcome, settled_outcome
from workbench._lab.simulation.pipeline_engine import PipelineCosts
from workbench._lab.simulation.ranges import ranges_of
from workbench._lab.simulation.scenarios import (
    BaseConfig,
    ConfigVariant,
    Workload,
    describe_settings,
    is_by_step,
)
from workbench._lab.simulation.simulator import Prepare, Simulator, setting_columns
from workbench._lab.traffic import Traffic
from workbench._triton.config import parse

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
_PIPELINE_REQUESTS = 600
_SPARE_CORES = 0.5  # a model that mostly waits still measures as a small part of a core
Edits: TypeAlias = Mapping[str, tuple[str, str]]  # by model: a new config, and the one it came from


@dataclass(frozen=True)
class _KeptFigures:
    """An Outcome without its batches, since hundreds of whole ones would fill the memory."""

    throughput: float
    latency_ms: dict[str, float]
    errors: int
    marks: tuple[str, ...]
    ranges: dict[str, tuple[float, float]]


Figures: TypeAlias = Run | _KeptFigures


def _cautious_p99(figures: Figures) -> float:
    """A prediction has to meet a budget with the high end of its range."""
    return figures.latency_ms["p99"] if isinstance(figures, Run) else figures.ranges["p99"][1]


def _closeness(figures: Figures) -> tuple[bool, float]:
    return not figures.errors, -_cautious_p99(figures) if figures.throughput else -math.inf


def _simulated(simulator: Simulator, variant: ConfigVariant, workload: Workload) -> _KeptFigures:
    run = settled_outcome(variant, workload, simulator.costs, simulator.overheads)
    ranges = ranges_of(run, simulator.uncertainty)
    return _KeptFigures(run.throughput, run.latency_ms, run.errors, run.marks, ranges)


@dataclass(eq=False)
class Point:
    """One config that the tuner tried.

    `settings` are its batching settings, by model for an ensemble. `throughput`, `p99_ms` and
    `marks` are simulated, and `p99_range_ms` has the low and the high end of that p99's range.
    `measured` is its real Run, if it had one. `meets_budget` goes by that run if there is one, and
    otherwise by the high end. It is False for marked figures. `current` is True for the config
    being served, and `on_frontier` if no other point has both more throughput and a lower p99.
    """

    settings: dict[str, Any]
    throughput: float
    p99_ms: float
    meets_budget: bool
    current: bool = False
    on_frontier: bool = False
    measured: Run | None = None
    marks: tuple[str, ...] = ()
    p99_range_ms: tuple[float, float] = (math.nan, math.nan)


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
    """The functions that show a change of config, apply such changes, and read what is served."""

    diff: Callable[[str, str], str]
    apply: Callable[[Edits], Any]
    served: Callable[[str], str | None]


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
    _edits: Edits
    _editor: ConfigEditor

    @property
    def current(self) -> Point:
        """The point of the config that was being served."""
        return self.points[0]

    @property
    def frontier(self) -> list[Point]:
        """The points that no other beats in both throughput and p99, by rising p99."""
        return sorted((each for each in self.points if each.on_frontier), key=lambda p: p.p99_ms)

    @property
    def applied(self) -> bool:
        """Whether the winner is what the server is serving now."""
        edits, served = self._edits, self._editor.served
        return bool(edits) and all(served(name) == text for name, (text, _) in edits.items())

    def apply(self) -> Any:
        """Serve the winner, save it to config.pbtxt and return the Change, like `Model.apply`.

        For an ensemble, it changes all the models that need it, or none of them.
        """
        if not self._edits:
            raise RequestError(f"there is no config to apply. {self.verdict}")
        try:
            return self._editor.apply(self._edits)
        except ConflictError:
            raise ConflictError(
                "The config has changed since this search began, so its result may no longer "
                "hold. Search again."
            ) from None

    def _table(self) -> Table:
        names, settings = setting_columns([point.settings for point in self._finalists])
        header = ["", *names, "Simulated requests/s", "p99 ms (likely range)"]
        measured = any(point.measured for point in self._finalists)
        header += ["Measured requests/s", "p99 ms"] * measured
        rows = []
        for point, config in zip(self._finalists, settings, strict=True):
            label = "winner" if point is self.winner else "current" if point.current else ""
            simulated = with_range(figure(point.p99_ms), point.p99_range_ms)
            cells = [figure(point.throughput), with_marks(simulated, point.marks)]
            if measured:
                run = point.measured
                p99 = with_marks(figure(run.latency_ms["p99"]), run.marks) if run else "-"
                cells += [figure(run.throughput if run else None), p99]
            rows.append((label, *config, *cells))
        title = f"{count_of(len(self.points), 'config')} tried for {self.traffic}"
        title += f", with a p99 budget of {self.p99_ms:g} ms"
        notes = [self.verdict, *self.notices, *["apply() makes this change:"] * bool(self.winner)]
        return Table(header, rows, title, notes, self.diff)


@dataclass(eq=False)
class _Trial:
    variant: ConfigVariant
    point: Point
    simulated: Figures

    @property
    def instances(self) -> list[int]:
        return [model.instances for model in self.variant.models.values()]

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
        with simulator.without_full_gc():
            tuning = self._conclude(simulator, finalists)
        self.progress, self.stage = 1.0, "Done"
        return tuning

    def _described(self, trial: _Trial) -> str:
        return _described(trial.point.settings, self._trials[0].point.settings)

    def _on_progress(self, share: float) -> None:
        self.progress = 0.25 * share

    def _search(self, simulator: Simulator) -> None:
        self.progress, self.stage = 0.25, "Simulating configs"
        costs = simulator.costs
        if isinstance(costs, PipelineCosts):
            variants, requests = self._pipelines(simulator, costs), _PIPELINE_REQUESTS
        else:
            variants, requests = self._configs(simulator), _SEARCH_REQUESTS
        workload = Workload(self._traffic, simulator.request_specs, requests)
        deadline = monotonic() + _SEARCH_SECONDS
        for variant, share in variants:
            if self._trials and (self._stopping.is_set() or monotonic() > deadline):
                tried = count_of(len(self._trials), "config")
                self._notices.append(f"The search ended early, after {tried}.")
                break
            try:
                figures = _simulated(simulator, variant, workload)
            except RequestError:  # its max_batch_size would refuse some of the requests
                if not self._trials:
                    raise
                continue
            met, p99 = self._goal.met(figures), figures.latency_ms["p99"]
            point = Point(variant.settings, figures.throughput, p99, met, not self._trials)
            point.marks, point.p99_range_ms = figures.marks, figures.ranges["p99"]
            self._trials.append(_Trial(variant, point, figures))
            self.progress = 0.25 + 0.25 * share
        mark_frontier(self.points)

    def _configs(self, simulator: Simulator) -> Iterator[tuple[ConfigVariant, float]]:
        """Each config to try, with the share of the search that is then done."""
        largest, clients = max(simulator.curve.ms), self._traffic.concurrency
        variants = list(candidates(simulator.base_config, self._goal, largest, clients))
        return ((each, done / len(variants)) for done, each in enumerate(variants, 1))

    def _pipelines(
        self, simulator: Simulator, costs: PipelineCosts
    ) -> Iterator[tuple[ConfigVariant, float]]:
        """Likewise for an ensemble. It reads the trials so far, and goes on from the best.

        First all the models change together, since two that limit it equally gain nothing one at a
        time. Then each in turn tries its plain candidates, and lastly all of them.
        """
        current = simulator.base_config.changed({})
        cores = max(core_count(), costs.cores_needed(current)) + _SPARE_CORES
        slowest_first = sorted(simulator.curves, key=lambda name: -simulator.curves[name](1))
        options = {
            name: step_candidates(simulator, name, self._goal, self._traffic.concurrency)
            for name in slowest_first
        }
        plain = {name: list(filter(_is_plain, each)) for name, each in options.items()}
        turns = [*plain.items(), *plain.items(), *options.items()]
        seen = []

        def untried(variants: Iterable[ConfigVariant]) -> Iterator[ConfigVariant]:
            for variant in variants:
                if variant.settings not in seen and costs.cores_needed(variant) <= cores:
                    seen.append(variant.settings)
                    yield variant

        for variant in untried([current, *_changed_together(current, plain)]):
            yield variant, 0
        for turn, (name, steps) in enumerate(turns):
            best = self._simplest_of_the_best(self._trials)[0].variant
            for variant in untried(best.with_step(name, step) for step in steps):
                yield variant, turn / len(turns)

    def _simplest_of_the_best(self, trials: Sequence[_Trial]) -> list[_Trial]:
        """Those that do about as well as any, by how many models they change and then in order."""
        goal, served = self._goal, self._trials[0].variant.steps
        *tier, score = max(goal.rank(trial.simulated) for trial in trials)
        bar = (*tier, score * (1 - _ALIKE))
        return sorted(
            (trial for trial in trials if goal.rank(trial.simulated) >= bar),
            key=lambda trial: sum(s.text != served[n].text for n, s in trial.variant.steps.items()),
        )

    def _finalists(self) -> list[_Trial]:
        """The current config and the best others, taking the simplest of those that do alike."""
        current, *others = self._trials
        chosen = [current]
        while others and len(chosen) <= _FINALISTS:
            alike = self._simplest_of_the_best(others)
            chosen.append(alike[0])
            # Measuring its twins would tell nothing new, unless their instances differ.
            others = [t for t in others if t not in alike or t.instances != alike[0].instances]
        return chosen

    def _measure(self, simulator: Simulator, finalists: list[_Trial]) -> None:
        least, most = _MEASURE_SECONDS
        with simulator.model_to_measure().open_private_server() as server:
            for index, trial in enumerate(finalists):
                if not trial.point.throughput:  # a load that gets only errors fails
                    continue
                wanted = _MEASURED_REQUESTS / max(trial.point.throughput, 1)
                seconds = min(max(wanted, least), most)
                # A run also loads its instances, and waits a round each to warm up, end and drain.
                needed = seconds + 2 + min(3 * trial.point.p99_ms / 1000, 20)
                left = self._began + _TOTAL_SECONDS - monotonic()
                if self._stopping.is_set() or needed > left:
                    why = "It was stopped" if self._stopping.is_set() else "Time ran out"
                    left_out = f"{len(finalists) - index} of these {len(finalists)} configs"
                    self._notices.append(f"{why} before {left_out} could be measured.")
                    return
                self.stage = f"Measuring {self._described(trial)}"
                # Half of what is left, so that one which never settles leaves time for the others.
                limit = min(
                    max(needed, left / min(2, len(finalists) - index)) - 2, LoadTiming.limit
                )
                timing = LoadTiming(least=seconds, limit=limit)
                run = server.measure(trial.variant, self._traffic, timing, self._stopping)
                if run.requests and not self._stopping.is_set():
                    trial.point.measured = replace(run, name=self._described(trial))
                    trial.point.meets_budget = self._goal.met(run)
                self.progress = 0.5 + 0.5 * (index + 1) / len(finalists)

    def _lone_ms(self, simulator: Simulator) -> float:
        """The lowest p99 of one client with no delay, or 0 if no such config was tried."""
        workload = Workload(Traffic(concurrency=1), simulator.request_specs, _PIPELINE_REQUESTS)
        by_instances = {  # since they share out the threads
            max(trial.instances): trial.variant
            for trial in reversed(self._trials)
            if not any(model.batching.delay_ns for model in trial.variant.models.values())
        }
        costs = simulator.costs, simulator.overheads
        runs = [Outcome(variant, workload, *costs) for variant in by_instances.values()]
        return min((run.latency_ms["p99"] for run in runs), default=0)

    def _has_time(self) -> bool:
        return not self._stopping.is_set() and monotonic() < self._began + _TOTAL_SECONDS

    def _conclude(self, simulator: Simulator, finalists: list[_Trial]) -> Tuning:
        goal, current = self._goal, finalists[0]
        measured = [trial for trial in finalists if trial.point.measured]
        real = len(measured) >= min(2, len(finalists))  # like is compared only with like
        judged, before = measured if real else finalists, current.figures(real)
        # One short measurement can favour a config by luck, so the simulation has to agree,
        # unless it is the only way into the budget. A disturbed run does not show that.
        misses = OVERLOADED in before.marks or not goal.met(replace(before, marks=()))
        winners = [
            trial
            for trial in judged
            if goal.met(trial.figures(real))
            and goal.beats(trial.figures(real), before, _WORTH_A_CHANGE)
            and (goal.beats(trial.simulated, current.simulated, _ALIKE) or misses)
        ]
        wins, rank = bool(winners), goal.rank if winners else _closeness
        best = max(winners or judged, key=lambda trial: rank(trial.figures(real)))
        closest, is_lone = best.figures(real), self._traffic.concurrency == 1
        lone_ms = closest.latency_ms["p99"] if is_lone else self._lone_ms(simulator)
        verdict = _verdict(goal, before, closest, self._described(best), wins, lone_ms)
        replicas, advice = (1 if self._traffic.rate else None), ""
        if self._traffic.rate and not wins and misses:
            self.stage, replicas = "Counting replicas", None
            if lone_ms <= goal.p99_ms:
                variants = (t.variant for t in finalists if t is current or self._has_time())
                replicas, advice = count_replicas(simulator, variants, self._traffic, goal)
        marked = [run for trial in measured if (run := trial.point.measured) and run.marks]
        warnings = [f"With {run.name}: {run.notices[0]}" for run in marked]
        # Unchanged models are listed too, so that a later edit to any of them is a conflict.
        bases = simulator.base_config.steps
        edits = {
            name: (model.text, bases.get(name, simulator.base_config).text)
            for name, model in best.variant.models.items()
            if wins
        }
        diffs = {
            n: self._editor.diff(base, text) for n, (text, base) in edits.items() if text != base
        }
        return Tuning(
            self._traffic,
            goal.p99_ms,
            self.points,
            best.point if wins else None,
            f"{'Measured' if real else 'Simulated'}: {verdict} {advice}".rstrip(),
            "\n".join(in_folder(name, diff) if bases else diff for name, diff in diffs.items()),
            (*simulator.notices(), *self._notices, *warnings),
            replicas,
            [trial.point for trial in finalists],
            edits,
            self._editor,
        )

    def _table(self) -> Table:
        if self.done and not self.error:
            return self.result()._table()
        stopped = isinstance(self.error, CancelledError)
        state = "Stopped." if stopped else f"Failed: {self.error}" if self.error else self.stage
        title = f"Tuning for {self._traffic}, p99 within {self._goal.p99_ms:g} ms"
        return Table(("Configs tried",), [(len(self._trials),)], title, [state])


def in_folder(model: str, diff: str) -> str:
    """The diff of a config, with its model named in the two lines of its heading."""
    return diff.replace(" config.pbtxt", f" {model}/config.pbtxt", 2)


def _is_plain(step: ConfigVariant) -> bool:
    """Whether it has no delay and no preferred size of its own."""
    batching = step.batching
    return not batching.delay_ns and batching.preferred in ((), (batching.max_batch_size,))


def _changed_together(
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


def _described(settings: dict[str, Any], served: dict[str, Any]) -> str:
    """For an ensemble, only the models that differ from what is served."""
    if is_by_step(settings):
        settings = {name: each for name, each in settings.items() if each != served[name]}
    return describe_settings(settings) or "the current config"


def _summary(figures: Figures) -> str:
    if not figures.throughput:
        return "only errors"
    errors = f" and {count_of(figures.errors, 'error')}" if figures.errors else ""
    p99 = f"{figure(figures.latency_ms['p99'])} ms"
    if not isinstance(figures, Run):
        p99 = with_range(p99, figures.ranges["p99"])
    found = f"{figure(figures.throughput)} requests/s with a p99 of {p99}{errors}"
    return with_marks(found, figures.marks)


def _verdict(
    goal: Goal, current: Figures, best: Figures, settings: str, wins: bool, lone_ms: float
) -> str:
    if wins:
        why = goal.objection(current)
        but = f", which misses the budget because {why}" if why else ""
        gains = f"{settings} gives {_summary(best)}."
        return f"{gains} The current config gives {_summary(current)}{but}."
    if goal.met(current):
        return f"nothing beats the current config by a clear margin. It gives {_summary(current)}."
    budget, closest = f"the budget of {goal.p99_ms:g} ms", f"The closest, {settings}, gives"
    closest += f" {_summary(best)}"
    if not (why := goal.objection(best)):
        advice = "Send less traffic, or allow more time."
        if lone_ms > goal.p99_ms:
            advice = f"Even a lone client has a p99 of about {figure(lone_ms)} ms, so less "
            advice += "traffic would not help. Allow more time, or make the model faster."
        return f"no config meets {budget}. {closest}. {advice}"
    meets = "meets" if best.errors or OVERLOADED in best.marks else "is shown to meet"
    return f"no config {meets} {budget}. {closest}, which does not count because {why}."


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
        settings = _described(tried[counts.index(best)].settings, tried[0].settings)
        sentences.append(f"With {settings}, {best} replicas would do in simulation.")
    return current, " ".join(sentences)


def _fewest(
    simulator: Simulator, variant: ConfigVariant, traffic: Traffic, goal: Goal
) -> int | None:
    def is_enough(replicas: int) -> bool:
        # Dealing out Poisson arrivals at random leaves them Poisson. Bursts are left whole.
        share = replace(traffic, rate=(traffic.rate or 0) / replicas)
        workload = Workload(share, simulator.request_specs, _REPLICA_REQUESTS)
        return goal.met(_simulated(simulator, variant, workload))

    # Upwards, as a thin share waits out the whole queue delay and may miss the budget again.
    low, high = 1, 2
    while not is_enough(high):
        if high == MAX_REPLICAS:
            return None
        low, high = high, 2 * high
    between = range(low + 1, high)
    return between.start + bisect_left(between, True, key=is_enough)
