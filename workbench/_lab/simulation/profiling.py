"""Times a model's batches on private instances, with no server around them."""

import contextlib
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import cycle, islice, pairwise
from statistics import mean, median, median_low
from typing import Any, TypeAlias

import numpy as np

from workbench._base.cpus import core_count
from workbench._base.errors import CancelledError, ModelError, WorkbenchError
from workbench._lab.simulation.costs import CostCurve, StepCurves, interpolate
from workbench._lab.simulation.engine import BatchTiming, ModelCosts
from workbench._lab.simulation.measured_model import MeasuredModel, timing_a_copy
from workbench._lab.simulation.pipeline_engine import PipelineCosts
from workbench._lab.simulation.stream_profiling import StreamProfile, StreamProfiler
from workbench._server import BatchTimes
from workbench._triton.config import edit_batching
from workbench._triton.tensors import Tensors

_SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 256, 512, 1024)
_EXPLORED = 64  # past max_batch_size too, to show what raising it would give
_SWEEP_SECONDS = 0.5
_FIRST_PASS_SECONDS = 2.5  # sizes that would end after this are left out
_SLOW_SECONDS = 0.05  # after such a batch, the sizes go up in longer strides
_PAIR_SECONDS = 0.3
_MOST_ROUNDS = 40
_QUANTILES = (0, 0.5, 0.85, 1)  # of the inputs by length, which are the ones that are timed
_MIXED_ROWS = 8
_Times: TypeAlias = dict[int, dict[int, float]]  # nanoseconds by length, then by batch size


@dataclass(frozen=True)
class Profile:
    curves: dict[int, CostCurve]  # by an instance's threads
    costs: ModelCosts
    allowed: int  # the max_batch_size that the sizes were chosen for
    callees: frozenset[str]  # the models that it calls, whose times are part of its own

    def covers(self, model: MeasuredModel) -> bool:
        """Whether it has the instances and the batch sizes that are served now."""
        reach = max(self.allowed, _EXPLORED)
        return model.threads in self.curves and model.config.max_batch_size <= reach

    def curve_for(self, model: MeasuredModel) -> CostCurve:
        return self.curves[model.threads]

    def all_curves(self) -> set[CostCurve]:
        return set(self.curves.values())


@dataclass(frozen=True)
class PipelineProfile:
    members: dict[str, Profile]
    costs: PipelineCosts
    followed: list[int]  # the positions of the inputs that `costs.journeys` describes

    @property
    def callees(self) -> frozenset[str]:
        return frozenset(name for each in self.members.values() for name in each.callees)

    def covers(self, model: MeasuredModel) -> bool:
        return all(each.covers(model.members[name]) for name, each in self.members.items())

    def all_curves(self) -> set[CostCurve]:
        return {curve for each in self.members.values() for curve in each.all_curves()}

    def curve_for(self, model: MeasuredModel) -> StepCurves:
        return StepCurves({n: each.curve_for(model.members[n]) for n, each in self.members.items()})


AnyProfile: TypeAlias = Profile | PipelineProfile | StreamProfile


def profile(model: MeasuredModel, stopping: threading.Event) -> AnyProfile:
    """An ensemble's models are timed with what they really get from the steps before them."""
    if model.base_config.streams:
        return StreamProfiler(model, stopping).run()
    if not model.steps:
        return Profiler(model, stopping).run()
    with model.open_private_server() as server:
        unwaiting = {step.model: model.members[step.model].no_waiting(1) for step in model.steps}
        server.serve(model.base_config.changed({"steps": unwaiting}))
        followed = server.follow_inputs(stopping)
    visits = list(followed.values())
    # A step on which no output depends never runs.
    steps = [step for step in model.steps if all(step.name in each for each in visits)]
    members = {}
    for name in dict.fromkeys(step.model for step in steps):
        requests = [each[step.name] for each in visits for step in steps if step.model == name]
        members[name] = Profiler(model.members[name].given(requests), stopping).run()
    journeys = [[model.members[s.model].spec_of(each[s.name]) for s in steps] for each in visits]
    costs = PipelineCosts(steps, {name: each.costs for name, each in members.items()}, journeys)
    return PipelineProfile(members, costs, list(followed))


class Profiler:
    def __init__(self, model: MeasuredModel, stopping: threading.Event) -> None:
        self._model, self._stopping = model, stopping
        self._allowed: int = model.config.max_batch_size
        self._largest = max(self._allowed, _EXPLORED) if self._allowed else 1
        specs = model.request_specs
        order = sorted(range(len(specs)), key=lambda index: specs[index][3])
        picks = list(dict.fromkeys(order[round(q * (len(order) - 1))] for q in _QUANTILES))
        self._all_lengths = [specs[index][3] for index in order]
        self._lengths = [specs[pick][3] for pick in picks]
        self._rows = [self._rows_like(pick) for pick in picks]
        self._varies = self._lengths[0] < self._lengths[-1]
        self._mixes = self._varies and specs[picks[0]][1] == specs[picks[-1]][1]
        self._pads, self._callees = 1.0, frozenset[str]()

    def run(self) -> Profile:
        served = self._model.base_config.changed({}).settings["instance_count"]
        sweeps: dict[int, tuple[_Times, BatchTiming]] = {}  # by an instance's threads
        timings, slowdown = {}, 1.0
        for count in dict.fromkeys((served, 2, 1, 4)):
            text, threads = self._config_for(count)
            if threads not in sweeps or count == 2:
                with self._instances(text, 2 if count == 2 else 1) as instances:
                    if not sweeps and self._mixes and self._largest > 1:
                        self._pads = self._padding_paid(instances)
                    if threads not in sweeps:
                        sweeps[threads] = self._sweep(instances)
                    if count == 2:
                        slowdown = self._slowdown(instances, sweeps[threads][1])
            timings[count] = sweeps[threads][1]
        curves = {
            threads: self._curve(totals, slowdown, threads if len(sweeps) > 1 else 0)
            for threads, (totals, _) in sweeps.items()
        }
        curves.setdefault(self._model.threads, next(iter(curves.values())))
        costs = ModelCosts(timings, slowdown, pads=self._pads)
        return Profile(curves, costs, self._allowed, self._callees)

    def _rows_like(self, pick: int) -> list[Tensors]:
        """A row of that input, and then of the next ones with its shape and length."""
        requests, specs = self._model.requests, self._model.request_specs
        order = (*range(pick, len(specs)), *range(pick))
        alike = islice((n for n in order if specs[n][1:] == specs[pick][1:]), _EXPLORED)
        rows = slice(1) if self._allowed else ...
        return [{name: array[rows] for name, array in requests[n].items()} for n in alike]

    def _curve(self, totals: _Times, slowdown: float, threads: int) -> CostCurve:
        def curve(times: Mapping[int, float]) -> CostCurve:
            ms = {size: max(ns / 1e6, 0.001) for size, ns in times.items()}
            return CostCurve._of_model(
                self._model.name, ms, slowdown, self._notes(max(ms), threads)
            )

        whole = curve(self._over_inputs(totals))
        whole._longest = self._lengths[-1]
        if self._varies:
            whole._by_length = {length: curve(times) for length, times in totals.items()}
            whole._notes = [self._note_on_lengths(), *whole._notes]
        return whole

    def _over_inputs(self, times: _Times) -> dict[int, float]:
        """The mean time for each size, if batches are drawn from all the inputs at random."""
        lengths, counts = np.unique(self._all_lengths, return_counts=True)
        middle, up_to = np.mean(self._all_lengths), np.cumsum([0, *counts]) / counts.sum()
        means = {}
        for size in times[self._lengths[0]]:
            drawn = size if self._mixes else 1
            costed = middle + self._pads * (lengths - middle) if drawn > 1 else lengths
            ns = np.interp(costed, list(times), [each[size] for each in times.values()])
            means[size] = float(np.diff(up_to**drawn) @ ns)  # by each one's chance to be longest
        return means

    def _config_for(self, instances: int) -> tuple[str, int]:
        """The config to time, and the threads that each of its instances gets."""
        model = self._model
        text = edit_batching(model.base_config.text, instance_count=instances)
        if self._largest > self._allowed > 0:
            with contextlib.suppress(WorkbenchError):  # the model's file may fix the batch size
                larger = edit_batching(text, max_batch_size=self._largest)
                return larger, model.plan(larger).placements[0].threads
            self._largest = self._allowed
        return text, model.plan(text).placements[0].threads

    @contextlib.contextmanager
    def _instances(self, text: str, count: int) -> Iterator[int]:
        model = self._model
        handle = model.core.open_instances(model.name, model.version, text, count)
        try:
            with timing_a_copy():
                yield handle
        finally:
            model.core.close(handle)

    def _sweep(self, instances: int) -> tuple[_Times, BatchTiming]:
        """Time each size in several rounds, so that a passing disturbance spoils none of them."""
        self._time(instances, self._batches([1]))
        first = self._first_pass(instances)
        sizes, runs = list(first), list(first.values())
        samples = [times for run in runs for times in run.samples]
        rounds = round(_SWEEP_SECONDS * len(set(self._lengths)) / sum(run.seconds for run in runs))
        # A runtime may be slow the first time that it meets a shape, and a size that took longer
        # than a larger one was disturbed.
        disturbed = any(small.seconds > 1.1 * large.seconds for small, large in pairwise(runs))
        if rounds := min(_MOST_ROUNDS, max(rounds, self._varies, 2 * disturbed)):
            runs = [self._time(instances, self._batches(sizes), rounds=rounds)]
            samples = [old + new for old, new in zip(samples, runs[0].samples, strict=True)]
        cores = sum(run.cpu_seconds for run in runs) / sum(run.seconds for run in runs)
        totals, inner = (
            self._by_length(sizes, [median_low(t[part] for t in times) for times in samples])
            for part in (0, 1)
        )
        cores = max(min(cores, core_count()), 0.01)
        return totals, BatchTiming(self._over_inputs(inner), cores, inner if self._varies else {})

    def _batches(self, sizes: Sequence[int]) -> list[list[Tensors]]:
        return [list(islice(cycle(rows), size)) for size in sizes for rows in self._rows]

    def _by_length(self, sizes: Sequence[int], times: Sequence[int]) -> _Times:
        """Arrange the times of `_batches(sizes)`. Inputs of one length give their mean."""
        table, lengths = np.reshape(times, (len(sizes), -1)), np.array(self._lengths)
        return {
            length: dict(zip(sizes, table[:, lengths == length].mean(1).tolist(), strict=True))
            for length in self._lengths
        }

    def _padding_paid(self, instances: int) -> float:
        """Whether a batch of mixed lengths costs as their mean (0) or as their longest (1)."""
        size = min(_MIXED_ROWS, max(2, self._allowed), self._largest)
        short, long = self._rows[0][0], self._rows[-1][0]
        batches = [[short] * size, [long] * size, [long] + [short] * (size - 1)]
        samples = self._time(instances, batches, rounds=3).samples
        least, most, mixed = (median(inner for _, inner in times) for times in samples)
        unpadded = least + (most - least) / size
        return min(max((mixed - unpadded) / max(most - unpadded, 1), 0), 1)

    def _first_pass(self, instances: int) -> dict[int, BatchTimes]:
        """One run of each size that works and that there is time for."""
        runs: dict[int, BatchTimes] = {}
        wanted = {*_SIZES, self._allowed or 1, self._largest}
        sizes = sorted(size for size in wanted if size <= min(self._largest, _SIZES[-1]))
        while sizes:
            size = sizes.pop(0)
            try:
                runs[size] = self._time(instances, self._batches([size]))
            except ModelError:
                if size <= self._allowed:
                    raise
                break
            if runs[size].callees:  # whose own max_batch_size would have to rise too
                sizes = [each for each in sizes if each <= self._allowed]
            seconds = {each: run.seconds for each, run in runs.items()}
            if seconds[size] > _SLOW_SECONDS * len(self._rows):
                sizes = [each for each in sizes if each >= 4 * size or each == sizes[-1]]
            coming = interpolate(seconds, sizes[0]) if sizes else 0
            if len(runs) > 1 and sum(seconds.values()) + coming > _FIRST_PASS_SECONDS:
                break
        return runs

    def _slowdown(self, instances: int, timing: BatchTiming) -> float:
        quick = [size for size, ns in timing.ns.items() if ns / 1e9 < _PAIR_SECONDS / 10]
        size = max(quick, default=1)
        batches = self._batches([size])

        def keep_busy(instance: int) -> float:
            run = self._time(instances, batches, instance=instance, seconds=_PAIR_SECONDS / 2)
            return mean(median(inner for _, inner in times) for times in run.samples)

        self._time(instances, batches, instance=1)
        alone = keep_busy(0) if quick or len(batches) > 1 else timing.ns[size]
        with ThreadPoolExecutor(2, "workbench-profile") as pool:
            together = sum(pool.map(keep_busy, (0, 1))) / 2
        return min(max(together / alone, 1), 2.5)

    def _time(self, instances: int, batches: list[list[Tensors]], **how: Any) -> BatchTimes:
        if self._stopping.is_set():
            raise CancelledError("the measurement was stopped")
        times = self._model.core.time_batches(instances, batches, **how)
        self._callees |= times.callees
        return times

    def _note_on_lengths(self) -> str:
        least, *_, most = self._lengths
        lengths = f"The times are means over inputs of length {least:,} to {most:,}."
        if not self._mixes:
            return f"{lengths} Only requests of one shape can share a batch."
        return f"{lengths} A batch costs about as its {'longest' if self._pads > 0.5 else 'mean'}."

    def _notes(self, largest: int, threads: int) -> list[str]:
        notes = list(self._model.notices)
        if not self._allowed:
            notes.append("max_batch_size is 0, so the model takes one request at a time.")
        elif largest > self._allowed:
            notes.append(f"Sizes above {self._allowed} need a larger max_batch_size.")
        elif largest < self._allowed:
            notes.append(f"Sizes above {largest} would have taken too long to measure.")
        if self._model.config.backend == "python":
            notes.append("A Python model gets a batch as that many separate requests.")
        if threads:
            notes.append(f"The instance had {threads} of this machine's {core_count()} cores.")
        return notes
