"""Loads that run beside the notebook."""

import itertools
import math
import threading
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, Unpack

from workbench._base.display import ShownAsTable, Table
from workbench._base.errors import RequestError
from workbench._base.jobs import Job
from workbench._lab.figures import figure
from workbench._lab.load.messages import Report
from workbench._lab.load.observation import chart_point
from workbench._lab.load.runner import LoadRunner, LocalServer, Options, checked_seconds
from workbench._lab.load.settling import LoadTiming
from workbench._lab.run import Run, Runs
from workbench._lab.traffic import Traffic
from workbench._triton.client import Endpoint

MAX_LEVELS = 1024
_KEPT_WINDOWS = 2400  # ten minutes
_SHORTEST_WINDOW = 0.1  # seconds; the sliver before a stop would be a wild point on a chart


class LoadOptions(Options, total=False):
    """The keyword arguments of `start_load`. `Load` explains them."""

    rate: float | None
    arrivals: str | Iterable[float] | None
    seconds: float | None
    seed: int


class BenchmarkOptions(Options, total=False):
    """The keyword arguments of `benchmark`."""

    rate: float | Iterable[float] | None
    arrivals: str | None
    seconds: float | None
    seed: int


class Load(ShownAsTable, Job[Run]):
    """Requests sent from another process for `seconds`, or until `stop()`. The result is a Run.

    concurrency: clients that each send again once answered (10 ms later after an error); 8 unless
        given, at most 1,024.
    rate, arrivals, seed: instead, `rate` requests a second (at most 100,000) whether answered or
        not, as "poisson" (the default), "even" or "bursty" arrivals. `arrivals` may also be the
        send times to replay, in seconds. Latency then counts from the scheduled time.
    protocol, binary: "http" or "grpc"; `binary=False` sends JSON tensors over HTTP.
    version: the model's version; the newest unless given.
    inputs: "random" (the default) or "zero"; or a data set, as `requests_of` reads it.
    shapes: {input name: shape without the batch axis}, for inputs of variable size.
    batch_size: the rows in each request. Unless it is given, arrays that fit are sent whole.
    sequence_length: for a sequence model, the requests in each sequence; 20.
    warmup: seconds at the start that the Run leaves out. Unless it is given, they last until the
        first round of requests is answered. A replay has none.
    timeout: the load fails if a request has no answer for this many seconds; 600. For a
        model that streams, it also fails if no stream has ended by then; 60.
    name: what the Run is called beside others.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        model: str,
        *,
        concurrency: int | None = None,
        rate: float | None = None,
        arrivals: str | Iterable[float] | None = None,
        seconds: float | None = None,
        seed: int = 0,
        _local: LocalServer | None = None,
        **options: Unpack[Options],
    ) -> None:
        if concurrency is None and rate is None and arrivals is None:
            concurrency = 8
        self._traffic = Traffic._of(
            concurrency=concurrency, rate=rate, arrivals=arrivals, seed=seed
        )
        timing = LoadTiming(seconds=checked_seconds(seconds) or math.inf)
        self._runner = LoadRunner(endpoint, model, timing, options, _local)
        self._runner.check(self._traffic)
        self._lock = threading.Lock()
        self._windows: deque[dict[str, Any]] = deque(maxlen=_KEPT_WINDOWS)
        super().__init__()

    @property
    def windows(self) -> list[dict[str, Any]]:
        """The last ten minutes as the client saw them, as a list of about four dicts a second.

        Each has time (epoch seconds), throughput, errors, and p50_ms, p95_ms and p99_ms, which are
        None if nothing succeeded.
        """
        with self._lock:
            return list(self._windows)

    def _work(self) -> Run:
        return self._runner.measure(self._traffic, self._stopping, self._on_report)

    def _on_report(self, report: Report) -> None:
        if report.end - report.start >= _SHORTEST_WINDOW:
            point = chart_point(report)
            with self._lock:
                self._windows.append(point)

    def _table(self) -> Table:
        if self.done and not self.error:
            return self.result()._table()
        rows = [
            [*(figure(point[key]) for key in ("throughput", "p50_ms", "p99_ms")), point["errors"]]
            for point in self.windows[-1:]
        ]
        state = f"Failed: {self.error}" if self.error else "Running; stop() ends it."
        title = f"Load on {self._runner.model}, {self._traffic}"
        return Table(("Requests/s", "p50 ms", "p99 ms", "Errors"), rows, title, [state])


class Benchmark(ShownAsTable, Job[Runs]):
    """One Run for each `concurrency` (1, 4 and 16 unless given) or each `rate`.

    Each level runs until its figures settle, for about 30 seconds at most, unless `seconds` is
    given. The other arguments are those of `Load`. After `stop()`, the result has the runs so far,
    including the one cut short.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        model: str,
        *,
        concurrency: int | Iterable[int] | None = None,
        rate: float | Iterable[float] | None = None,
        arrivals: str | None = None,
        seconds: float | None = None,
        seed: int = 0,
        _local: LocalServer | None = None,
        _keep: Callable[[Runs], None] | None = None,
        **options: Unpack[Options],
    ) -> None:
        if concurrency is None and rate is None and arrivals is None:
            concurrency = (1, 4, 16)
        if not isinstance(arrivals, str | None):
            raise RequestError(
                "a benchmark sweeps concurrency or rate; replay send times as a load"
            )
        self._levels = [
            Traffic._of(concurrency=clients, rate=level, arrivals=arrivals, seed=seed)
            for clients in _levels("concurrency", concurrency)
            for level in _levels("rate", rate)
        ]
        timing = LoadTiming(seconds=checked_seconds(seconds))
        self._runner = LoadRunner(endpoint, model, timing, options, _local)
        for level in self._levels:
            self._runner.check(level)
        self._level = 0
        self._stage = "starting"
        self._keep = _keep
        self._runs = Runs(())
        self._progress = 0.0
        super().__init__()

    @property
    def runs(self) -> Runs:
        """The runs that have finished so far. They stay here even if a later one fails."""
        return self._runs

    @property
    def progress(self) -> float:
        """How much of the benchmark is done, from 0 to 1."""
        return self._progress

    @property
    def stage(self) -> str:
        """What it is doing, such as "concurrency 64: warming up, 5 s"."""
        return f"{self._levels[self._level]}: {self._stage}"

    def _work(self) -> Runs:
        try:
            for level, traffic in enumerate(self._levels):
                if self._stopping.is_set():
                    break
                self._level, self._stage = level, "starting"
                run = self._runner.measure(traffic, self._stopping, self._on_report)
                if run.requests:
                    self._runs = Runs((*self._runs, run))
        finally:
            if self._keep:
                self._keep(self._runs)
        if not self._stopping.is_set():
            self._progress = 1.0
        return self._runs

    def _on_report(self, report: Report) -> None:
        self._progress = (self._level + min(report.progress, 0.99)) / len(self._levels)
        self._stage = f"{'warming up' if report.warming else 'measuring'}, {report.end:.0f} s"

    def _table(self) -> Table:
        table = self._runs._table()
        if self.done and not self.error:
            return table
        state = f"Failed: {self.error}" if self.error else f"Running {self.stage}."
        return replace(table, notes=[*table.notes, state])


def _levels(name: str, given: Any) -> list[Any]:
    if isinstance(given, str) or not isinstance(given, Iterable):
        return [given]
    levels = list(itertools.islice(given, MAX_LEVELS + 1))
    if not 1 <= len(levels) <= MAX_LEVELS:
        raise RequestError(f"a benchmark takes from 1 to {MAX_LEVELS:,} levels of {name}")
    return levels
