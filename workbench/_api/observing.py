"""The part of `Model` that sends load and shows what happened."""

from collections.abc import Iterable
from functools import partial
from numbers import Real
from time import perf_counter_ns
from typing import Any, Unpack

from workbench._api.handle import ModelHandle
from workbench._errors import RequestError
from workbench._lab.capture import capture
from workbench._lab.collector import no_full_collections
from workbench._lab.explanation import Explanation
from workbench._lab.load.jobs import Benchmark, BenchmarkOptions, Load, LoadOptions
from workbench._lab.load.plan import Inside
from workbench._lab.recording import Recording
from workbench._lab.run import Runs
from workbench._lab.shelf import Shelf
from workbench._telemetry import Activity, Trace


class Observing(ModelHandle):
    def activity(self, seconds: float = 60) -> Activity:
        """Throughput, latency and batch sizes over the last `seconds`, up to 600."""
        return self._entry.trace.activity(checked_seconds(seconds), perf_counter_ns())

    def trace(self) -> Recording:
        """The last 20,000 requests that succeeded, from any client, and their batches."""
        return capture(self.name, self._entry.trace.history())

    def timeline(self) -> Any:
        """A live panel that draws each request flowing into its batch."""
        from workbench._widgets import TimelinePanel

        return TimelinePanel(self._server[self.name])

    def explain(self) -> Explanation:
        """What shaped the latest traffic, and what to try."""
        return self.trace().explain()

    def start_load(self, concurrency: int | None = None, **options: Unpack[LoadOptions]) -> Load:
        """Send requests from another process until `.stop()`, or for `seconds`."""
        self._wait_until_loaded()
        load = Load(
            self._endpoint, self.name, concurrency=concurrency, _inside=self._inside(), **options
        )
        self._server._jobs.add(load)
        return load

    def benchmark(
        self, concurrency: int | Iterable[int] | None = None, **options: Unpack[BenchmarkOptions]
    ) -> Benchmark:
        """Measure each level of load until its figures settle. `runs` keeps the results."""
        self._wait_until_loaded()
        benchmark = Benchmark(
            self._endpoint,
            self.name,
            concurrency=concurrency,
            _inside=self._inside(),
            _keep=self._shelf.add,
            **options,
        )
        self._server._jobs.add(benchmark)
        return benchmark

    @property
    def runs(self) -> Runs:
        """The last 100 runs of this model's benchmarks, each under its name or its batching."""
        return self._shelf.runs

    @property
    def _shelf(self) -> Shelf:
        return self._server._shelves.setdefault(self.name, Shelf())

    def _inside(self) -> Inside:
        trace = self._entry.trace
        return Inside(partial(_record, self.name, trace), partial(no_full_collections, trace))


def checked_seconds(seconds: object) -> float:
    if not (isinstance(seconds, Real) and float(seconds) > 0):
        raise RequestError(f"seconds must be more than 0, got {seconds!r}")
    return float(seconds)


def _record(model: str, trace: Trace, since_ns: int, encoding: str) -> Recording:
    return capture(model, trace.history(), since_ns=since_ns, encoding=encoding)
