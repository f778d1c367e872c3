"""Times a model's batches on private instances, with no server around them."""

import contextlib
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from statistics import median, median_low

from workbench._backends.base import Instance
from workbench._config import edit_batching
from workbench._config.contract import Contract
from workbench._cpus import core_count
from workbench._errors import CancelledError, ModelError, WorkbenchError
from workbench._lab.simulation.costs import CostCurve, interpolate
from workbench._lab.simulation.cpu import own_seconds
from workbench._lab.simulation.machine import Costs, Timing
from workbench._lab.simulation.subject import Subject
from workbench._messages import InferRequest
from workbench._runtime.building import build_instances, close_instances
from workbench._runtime.execution import execute
from workbench._runtime.planning import Plan
from workbench._runtime.warmup import unanswered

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
    costs: Costs
    allowed: int  # the max_batch_size that the sizes were chosen for

    def covers(self, subject: Subject) -> bool:
        """Whether it has the instances and the batch sizes that are served now."""
        reach = max(self.allowed, _EXPLORED)
        return subject.threads in self.curves and subject.config.max_batch_size <= reach


class Bench:
    """One private instance."""

    def __init__(self, subject: Subject, plan: Plan, instance: Instance) -> None:
        self._source, self._instance = plan.source, instance
        self._contract = Contract(plan.source.config)
        first = subject.requests[0]
        self._row = {n: a[:1] for n, a in first.items()} if self._contract.max_batch_size else first

    def time(self, size: int) -> tuple[int, int]:
        """Nanoseconds for a batch of that many requests: in all, and in the model itself."""
        requests = [self._request() for _ in range(size)]
        began = time.perf_counter_ns()
        responses, executing, splitting = execute(self._instance, requests)
        ended = time.perf_counter_ns()
        if error := next((each.error for each in responses if each and each.error), None):
            raise ModelError(
                f"cannot time '{self._contract.model}', because a batch of {size} failed: {error}\n"
                "If made-up inputs do not suit it, give real ones as inputs="
            )
        return ended - began, splitting - executing

    def _request(self) -> InferRequest:
        request = unanswered(self._source, dict(self._row))
        self._contract.accept(request)
        return request


class Profiler:
    def __init__(self, subject: Subject, stopping: threading.Event) -> None:
        self._subject, self._stopping = subject, stopping
        self._allowed: int = subject.config.max_batch_size
        self._largest = max(self._allowed, _EXPLORED) if self._allowed else 1

    def run(self) -> Profile:
        served = self._subject.setups.changed({}).settings["instance_count"]
        sweeps: dict[int, tuple[dict[int, float], Timing]] = {}  # by an instance's threads
        timings, slowdown = {}, 1.0
        for count in dict.fromkeys((served, 2, 1, 4)):
            plan = self._plan(count)
            threads = plan.placements[0].threads
            if threads not in sweeps or count == 2:
                with self._benches(plan, 2 if count == 2 else 1) as benches:
                    if threads not in sweeps:
                        sweeps[threads] = self._sweep(benches[0])
                    if count == 2:
                        slowdown = self._slowdown(benches, sweeps[threads][1])
            timings[count] = sweeps[threads][1]
        curves = {}
        for threads, (totals, _) in sweeps.items():
            ms = {size: max(ns / 1e6, 0.001) for size, ns in totals.items()}
            notes = self._notes(max(totals), threads if len(sweeps) > 1 else 0)
            curves[threads] = CostCurve._of_model(self._subject.name, ms, slowdown, notes)
        curves.setdefault(self._subject.threads, next(iter(curves.values())))
        return Profile(curves, Costs(timings, slowdown), self._allowed)

    def _plan(self, instances: int) -> Plan:
        subject = self._subject
        text = edit_batching(subject.setups.text, instance_count=instances)
        if self._largest > self._allowed > 0:
            with contextlib.suppress(WorkbenchError):  # the model's file may fix the batch size
                return subject.plan(edit_batching(text, max_batch_size=self._largest))
            self._largest = self._allowed
        return subject.plan(text)

    @contextlib.contextmanager
    def _benches(self, plan: Plan, count: int) -> Iterator[list[Bench]]:
        built = build_instances(plan, plan.placements[:count])
        try:
            yield [Bench(self._subject, plan, each.instance) for each in built]
        finally:
            close_instances(built)

    def _sweep(self, bench: Bench) -> tuple[dict[int, float], Timing]:
        """Round after round over the sizes, so that a passing disturbance spoils none of them."""
        self._time(bench, 1)
        cpu, began = own_seconds(), time.perf_counter()
        samples = {size: [times] for size, times in self._first_pass(bench).items()}
        round_seconds = time.perf_counter() - began
        for _ in range(min(_MOST_ROUNDS, round(_SWEEP_SECONDS / round_seconds))):
            for size, times in samples.items():
                times.append(self._time(bench, size))
        cores = min((own_seconds() - cpu) / (time.perf_counter() - began), core_count())
        totals, inner = (
            {size: float(median_low(t[part] for t in times)) for size, times in samples.items()}
            for part in (0, 1)
        )
        return totals, Timing(inner, max(cores, 0.01))

    def _first_pass(self, bench: Bench) -> dict[int, tuple[int, int]]:
        """Finds the sizes that work and that there is time for."""
        times: dict[int, tuple[int, int]] = {}
        wanted = {*_SIZES, self._allowed or 1, self._largest}
        sizes = sorted(size for size in wanted if size <= min(self._largest, _SIZES[-1]))
        while sizes:
            size = sizes.pop(0)
            try:
                times[size] = self._time(bench, size)
            except ModelError:
                if size <= self._allowed:
                    raise
                break
            seconds = {each: total / 1e9 for each, (total, _) in times.items()}
            if seconds[size] > _SLOW_SECONDS:
                sizes = [each for each in sizes if each >= 4 * size or each == sizes[-1]]
            coming = interpolate(seconds, sizes[0]) if sizes else 0
            if len(times) > 1 and sum(seconds.values()) + coming > _FIRST_PASS_SECONDS:
                break
        return times

    def _slowdown(self, benches: Sequence[Bench], timing: Timing) -> float:
        quick = [size for size, ns in timing.ns.items() if ns / 1e9 < _PAIR_SECONDS / 10]
        size = max(quick, default=1)

        def keep_busy(bench: Bench) -> float:
            deadline, times = time.perf_counter() + _PAIR_SECONDS / 2, list[int]()
            while not times or time.perf_counter() < deadline:
                times.append(self._time(bench, size)[1])
            return median(times)

        self._time(benches[1], size)
        alone = keep_busy(benches[0]) if quick else timing.ns[size]
        with ThreadPoolExecutor(2, "workbench-profile") as pool:
            together = sum(pool.map(keep_busy, benches)) / 2
        return min(max(together / alone, 1), 2.5)

    def _time(self, bench: Bench, size: int) -> tuple[int, int]:
        if self._stopping.is_set():
            raise CancelledError("the measurement was stopped")
        return bench.time(size)

    def _notes(self, largest: int, threads: int) -> list[str]:
        notes = []
        if not self._allowed:
            notes.append("max_batch_size is 0, so the model takes one request at a time.")
        elif largest > self._allowed:
            notes.append(f"Sizes above {self._allowed} need a larger max_batch_size.")
        elif largest < self._allowed:
            notes.append(f"Sizes above {largest} would have taken too long to measure.")
        if self._subject.config.backend == "python":
            notes.append("A Python model gets a batch as that many separate requests.")
        if threads:
            notes.append(f"The instance had {threads} of this machine's {core_count()} cores.")
        return notes
