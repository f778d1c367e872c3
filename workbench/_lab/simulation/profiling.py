"""Times a model's batches on private instances, with no server around them."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from statistics import median, median_low
from typing import Any

from workbench._base.cpus import core_count
from workbench._base.errors import CancelledError, ModelError, WorkbenchError
from workbench._lab.simulation.costs import CostCurve, interpolate
from workbench._lab.simulation.engine import BatchTiming, ModelCosts
from workbench._lab.simulation.measured_model import MeasuredModel
from workbench._server import BatchTimes
from workbench._triton.config import edit_batching

_SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 256, 512, 1024)
_EXPLORED = 64  # past max_batch_size too, to show what raising it would give
_SWEEP_SECONDS = 0.5
_FIRST_PASS_SECONDS = 2.5  # sizes that would end after this are left out
_SLOW_SECONDS = 0.05  # after such a batch, the sizes go up in longer strides
_PAIR_SECONDS = 0.3
_MOST_ROUNDS = 40


@dataclass(frozen=True)
class Profile:
    curves: dict[int, CostCurve]  # by an instance's threads
    costs: ModelCosts
    allowed: int  # the max_batch_size that the sizes were chosen for

    def covers(self, model: MeasuredModel) -> bool:
        """Whether it has the instances and the batch sizes that are served now."""
        reach = max(self.allowed, _EXPLORED)
        return model.threads in self.curves and model.config.max_batch_size <= reach


class Profiler:
    def __init__(self, model: MeasuredModel, stopping: threading.Event) -> None:
        self._model, self._stopping = model, stopping
        self._allowed: int = model.config.max_batch_size
        self._largest = max(self._allowed, _EXPLORED) if self._allowed else 1
        first = model.requests[0]
        self._row = {name: array[:1] for name, array in first.items()} if self._allowed else first

    def run(self) -> Profile:
        served = self._model.base_config.changed({}).settings["instance_count"]
        sweeps: dict[int, tuple[dict[int, float], BatchTiming]] = {}  # by an instance's threads
        timings, slowdown = {}, 1.0
        for count in dict.fromkeys((served, 2, 1, 4)):
            text, threads = self._config_for(count)
            if threads not in sweeps or count == 2:
                with self._instances(text, 2 if count == 2 else 1) as instances:
                    if threads not in sweeps:
                        sweeps[threads] = self._sweep(instances)
                    if count == 2:
                        slowdown = self._slowdown(instances, sweeps[threads][1])
            timings[count] = sweeps[threads][1]
        curves = {}
        for threads, (totals, _) in sweeps.items():
            ms = {size: max(ns / 1e6, 0.001) for size, ns in totals.items()}
            notes = self._notes(max(totals), threads if len(sweeps) > 1 else 0)
            curves[threads] = CostCurve._of_model(self._model.name, ms, slowdown, notes)
        curves.setdefault(self._model.threads, next(iter(curves.values())))
        return Profile(curves, ModelCosts(timings, slowdown), self._allowed)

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
            yield handle
        finally:
            model.core.close(handle)

    def _sweep(self, instances: int) -> tuple[dict[int, float], BatchTiming]:
        """Time each size in several rounds, so that a passing disturbance spoils none of them."""
        self._time(instances, [1])
        runs = self._first_pass(instances)
        samples = {size: times for run in runs for size, times in run.samples.items()}
        if rounds := min(_MOST_ROUNDS, round(_SWEEP_SECONDS / sum(run.seconds for run in runs))):
            runs = [self._time(instances, list(samples), rounds=rounds)]
            samples = {size: times + runs[0].samples[size] for size, times in samples.items()}
        cores = sum(run.cpu_seconds for run in runs) / sum(run.seconds for run in runs)
        totals, inner = (
            {size: float(median_low(t[part] for t in times)) for size, times in samples.items()}
            for part in (0, 1)
        )
        return totals, BatchTiming(inner, max(min(cores, core_count()), 0.01))

    def _first_pass(self, instances: int) -> list[BatchTimes]:
        """One run of each size that works and that there is time for."""
        runs: dict[int, BatchTimes] = {}
        wanted = {*_SIZES, self._allowed or 1, self._largest}
        sizes = sorted(size for size in wanted if size <= min(self._largest, _SIZES[-1]))
        while sizes:
            size = sizes.pop(0)
            try:
                runs[size] = self._time(instances, [size])
            except ModelError:
                if size <= self._allowed:
                    raise
                break
            seconds = {each: run.seconds for each, run in runs.items()}
            if seconds[size] > _SLOW_SECONDS:
                sizes = [each for each in sizes if each >= 4 * size or each == sizes[-1]]
            coming = interpolate(seconds, sizes[0]) if sizes else 0
            if len(runs) > 1 and sum(seconds.values()) + coming > _FIRST_PASS_SECONDS:
                break
        return list(runs.values())

    def _slowdown(self, instances: int, timing: BatchTiming) -> float:
        quick = [size for size, ns in timing.ns.items() if ns / 1e9 < _PAIR_SECONDS / 10]
        size = max(quick, default=1)

        def keep_busy(instance: int) -> float:
            run = self._time(instances, [size], instance=instance, seconds=_PAIR_SECONDS / 2)
            return median(inner for _, inner in run.samples[size])

        self._time(instances, [size], instance=1)
        alone = keep_busy(0) if quick else timing.ns[size]
        with ThreadPoolExecutor(2, "workbench-profile") as pool:
            together = sum(pool.map(keep_busy, (0, 1))) / 2
        return min(max(together / alone, 1), 2.5)

    def _time(self, instances: int, sizes: Sequence[int], **how: Any) -> BatchTimes:
        if self._stopping.is_set():
            raise CancelledError("the measurement was stopped")
        return self._model.core.time_batches(instances, self._row, sizes, **how)

    def _notes(self, largest: int, threads: int) -> list[str]:
        notes = []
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
