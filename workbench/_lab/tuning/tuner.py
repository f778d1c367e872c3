"""The tuner. It simulates many configs, measures the best few and offers the winner."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from time import monotonic

from workbench._base.cpus import core_count
from workbench._base.display import ShownAsTable, Table, count_of
from workbench._base.errors import CancelledError, RequestError
from workbench._base.jobs import Job
from workbench._lab.figures import OVERLOADED
from workbench._lab.load.settling import LoadTiming
from workbench._lab.simulation.outcome import Outcome
from workbench._lab.simulation.pipeline_engine import PipelineCosts
from workbench._lab.simulation.scenarios import ConfigVariant, Workload
from workbench._lab.simulation.simulator import Prepare, Simulator
from workbench._lab.traffic import Traffic
from workbench._lab.tuning.candidates import candidates, changed_together, is_plain, step_candidates
from workbench._lab.tuning.goal import Figures, Goal, closeness, simulated_figures
from workbench._lab.tuning.replicas import count_replicas
from workbench._lab.tuning.result import ConfigEditor, Point, Tuning, in_folder, mark_frontier
from workbench._lab.tuning.verdict import describe_change, verdict_of

_SEARCH_REQUESTS = 1500
_SEARCH_SECONDS = 15
_FINALISTS = 3
_MEASURE_SECONDS = 2, 6  # the range of one config's first window
_MEASURED_REQUESTS = 1000  # wanted, for a p99
_TOTAL_SECONDS = 55
_WORTH_A_CHANGE = 0.05  # smaller gains are lost in the noise of a measurement
_ALIKE = 0.02  # a config that is listed later has to be this much better
_PIPELINE_REQUESTS = 600
_SPARE_CORES = 0.5  # a model that mostly waits still measures as a small part of a core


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
        return describe_change(trial.point.settings, self._trials[0].point.settings)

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
                figures = simulated_figures(simulator, variant, workload)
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
        plain = {name: list(filter(is_plain, each)) for name, each in options.items()}
        turns = [*plain.items(), *plain.items(), *options.items()]
        seen = []

        def untried(variants: Iterable[ConfigVariant]) -> Iterator[ConfigVariant]:
            for variant in variants:
                if variant.settings not in seen and costs.cores_needed(variant) <= cores:
                    seen.append(variant.settings)
                    yield variant

        for variant in untried([current, *changed_together(current, plain)]):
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
        wins, rank = bool(winners), goal.rank if winners else closeness
        best = max(winners or judged, key=lambda trial: rank(trial.figures(real)))
        closest, is_lone = best.figures(real), self._traffic.concurrency == 1
        lone_ms = closest.latency_ms["p99"] if is_lone else self._lone_ms(simulator)
        verdict = verdict_of(goal, before, closest, self._described(best), wins, lone_ms)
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
