"""Searches configs in simulation, measures the best few, and offers the winner."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from time import monotonic
from typing import Any

from workbench._base.display import ShownAsTable, Table
from workbench._base.errors import CancelledError, RequestError
from workbench._base.jobs import Job
from workbench._lab.figures import figure
from workbench._lab.load.settling import Timing
from workbench._lab.marks import OVERLOADED, with_marks
from workbench._lab.simulation.outcome import Workload, settled_outcome
from workbench._lab.simulation.predictions import SETTING_HEADER, setting_cells
from workbench._lab.simulation.replicas import count_replicas
from workbench._lab.simulation.search import Figures, Goal, Point, candidates, mark_frontier
from workbench._lab.simulation.setups import Setup, describe
from workbench._lab.simulation.simulator import Prepare, Simulator
from workbench._lab.traffic import Traffic

_SEARCH_REQUESTS = 1500
_SEARCH_SECONDS = 15
_FINALISTS = 3
_MEASURE_SECONDS = 2, 6  # the range of one config's first window
_MEASURED_REQUESTS = 1000  # wanted, for a p99
_TOTAL_SECONDS = 55
_WORTH_A_CHANGE = 0.05  # smaller gains are lost in the noise of a measurement
_ALIKE = 0.02  # a config that is listed later has to be this much better


@dataclass(frozen=True)
class Editor:
    """How a config is shown and applied."""

    diff: Callable[[str, str], str]
    apply: Callable[[str, str], Any]  # the new text, and the text that it was made from


@dataclass(frozen=True, eq=False, repr=False)
class Tuning(ShownAsTable):
    """Every config that was tried. `winner` is None if there is nothing worth applying.

    At a fixed rate, `replicas` is how many servers like this one keep it within the budget, under
    the winner or else the current config. It is None if no number of them would.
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
        return self.points[0]

    @property
    def frontier(self) -> list[Point]:
        """The points that no other beats in both throughput and p99, by rising p99."""
        return sorted((each for each in self.points if each.on_frontier), key=lambda p: p.p99_ms)

    def apply(self) -> Any:
        """Serve the winner and save it to config.pbtxt, as `Model.apply` does."""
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
    setup: Setup
    point: Point
    simulated: Figures

    def figures(self, measured: bool) -> Figures:
        return self.point.measured if measured and self.point.measured else self.simulated


@dataclass(frozen=True)
class _Summary:
    """An outcome without its batches, of which hundreds would fill the memory."""

    throughput: float
    latency_ms: dict[str, float]
    errors: int
    marks: tuple[str, ...]


class Tuner(ShownAsTable, Job[Tuning]):
    """A search that is under way. After `stop()`, the result has what was found so far."""

    def __init__(
        self,
        prepare: Prepare,
        traffic: Traffic,
        p99_ms: float,
        editor: Editor,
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
        """Those tried so far."""
        return [trial.point for trial in list(self._trials)]

    def _work(self) -> Tuning:
        simulator = self._prepare(self._stopping, self._advanced)
        with simulator.collections_held():
            self._search(simulator)
        finalists = self._finalists()
        if not simulator.typed:
            self._measure(simulator, finalists)
        self.progress, self.stage = 1.0, "Done"
        return self._conclude(simulator, finalists)

    def _advanced(self, share: float) -> None:
        self.progress = 0.25 * share

    def _search(self, simulator: Simulator) -> None:
        traffic, goal = self._traffic, self._goal
        workload = Workload(traffic, simulator.kinds, _SEARCH_REQUESTS)
        self.progress, self.stage = 0.25, "Simulating configs"
        setups = list(
            candidates(simulator.setups, goal, max(simulator.curve.ms), traffic.concurrency)
        )
        deadline = monotonic() + _SEARCH_SECONDS
        for index, setup in enumerate(setups):
            if index and (self._stopping.is_set() or monotonic() > deadline):
                self._notices.append(f"The search ended after {index} of {len(setups)} configs.")
                break
            if max(1, setup.config.max_batch_size) < max(kind[0] for kind in workload.kinds):
                continue
            run = settled_outcome(setup, workload, simulator.costs, simulator.overheads)
            figures = _Summary(run.throughput, run.latency_ms, run.errors, run.marks)
            point = Point(
                setup.settings, run.throughput, run.latency_ms["p99"], goal.met(figures), not index
            )
            point.marks = run.marks
            self._trials.append(_Trial(setup, point, figures))
            self.progress = 0.25 + 0.25 * (index + 1) / len(setups)
        mark_frontier(self.points)

    def _finalists(self) -> list[_Trial]:
        """The current config and the best others. Of those that do alike, the simplest."""
        goal, (current, *others) = self._goal, self._trials
        chosen = [current]
        while others and len(chosen) <= _FINALISTS:
            *standing, merit = max(goal.rank(trial.simulated) for trial in others)
            bar = (*standing, merit * (1 - _ALIKE))
            alike = [trial for trial in others if goal.rank(trial.simulated) >= bar]
            chosen.append(alike[0])
            # Measuring its twins would tell nothing new, unless their instances differ.
            count = alike[0].setup.instances
            others = [t for t in others if t not in alike or t.setup.instances != count]
        return chosen

    def _measure(self, simulator: Simulator, finalists: list[_Trial]) -> None:
        least, most = _MEASURE_SECONDS
        with simulator.measurable().rig() as rig:
            for index, trial in enumerate(finalists):
                wanted = _MEASURED_REQUESTS / max(trial.point.throughput, 1)
                seconds = min(max(wanted, least), most)
                # A run also loads its instances, and waits a round each to warm up, end and drain.
                needed = seconds + 2 + min(3 * trial.point.p99_ms / 1000, 20)
                left = self._began + _TOTAL_SECONDS - monotonic()
                if self._stopping.is_set() or needed > left:
                    self._notices.append(f"Only {index} of {len(finalists)} were measured.")
                    return
                self.stage = f"Measuring {describe(trial.point.settings)}"
                # Half of what is left, so that one which never settles leaves time for the others.
                limit = min(max(needed, left / min(2, len(finalists) - index)) - 2, Timing.limit)
                timing = Timing(least=seconds, limit=limit)
                run = rig.measure(trial.setup, self._traffic, timing, self._stopping)
                if run.requests and not self._stopping.is_set():
                    trial.point.measured = replace(run, name=describe(trial.point.settings))
                    trial.point.meets_budget = self._goal.met(run)
                self.progress = 0.5 + 0.5 * (index + 1) / len(finalists)

    def _conclude(self, simulator: Simulator, finalists: list[_Trial]) -> Tuning:
        goal, current = self._goal, finalists[0]
        measured = [trial for trial in finalists if trial.point.measured]
        real = len(measured) >= min(2, len(finalists))  # like is compared only with like
        judged, before = measured if real else finalists, current.figures(real)
        # One short measurement can favour a config by luck, so the simulation has to agree,
        # unless it is the only way into the budget. A disturbed run does not show that.
        unmarked = _Summary(before.throughput, before.latency_ms, before.errors, ())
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
        verdict = _verdict(goal, before, best.figures(real), describe(best.point.settings), wins)
        replicas, advice = (1 if self._traffic.rate else None), ""
        if self._traffic.rate and not wins and misses:
            setups = [trial.setup for trial in finalists]
            with simulator.collections_held():
                replicas, advice = count_replicas(simulator, setups, self._traffic, goal)
        doubted = [run for trial in measured if (run := trial.point.measured) and run.marks]
        doubts = [f"With {run.name}: {run.notices[0]}" for run in doubted]
        base, text = simulator.setups.text, best.setup.text
        return Tuning(
            self._traffic,
            goal.p99_ms,
            self.points,
            best.point if wins else None,
            f"{'Measured' if real else 'Simulated'}: {verdict} {advice}".rstrip(),
            self._editor.diff(base, text) if wins else "",
            (*simulator.notices(1), *self._notices, *doubts),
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
    def told(figures: Figures) -> str:
        errors = f" and {figures.errors:,} errors" if figures.errors else ""
        p99 = figure(figures.latency_ms["p99"])
        found = f"{figure(figures.throughput)} requests/s with a p99 of {p99} ms{errors}"
        return with_marks(found, figures.marks)

    if wins:
        return f"{settings} gives {told(best)}. The current config gives {told(current)}."
    if goal.met(current):
        return f"nothing beats the current config by a clear margin. It gives {told(current)}."
    if best.latency_ms["p99"] <= goal.p99_ms and best.marks and OVERLOADED not in best.marks:
        return (
            f"no config is shown to meet the budget of {goal.p99_ms:g} ms, since a marked run "
            f"meets none. The closest, {settings}, gives {told(best)}."
        )
    return (
        f"no config meets the budget of {goal.p99_ms:g} ms. The closest, {settings}, gives "
        f"{told(best)}. Send less traffic, or allow more time."
    )
