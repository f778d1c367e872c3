"""The results of measurements: one run, several runs, and the history of a model's runs."""

import csv
import io
import math
import os
import threading
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import count
from typing import TYPE_CHECKING, Any

from workbench._base.display import ShownAsTable, Table, TableOf
from workbench._base.errors import RequestError, UnsupportedError
from workbench._base.files import write_file
from workbench._base.jobs import Job
from workbench._lab.figures import counted, duration, figure, with_marks
from workbench._lab.recording import Recording
from workbench._lab.traffic import Traffic
from workbench._triton.tensors import Array

if TYPE_CHECKING:
    from workbench._lab.explanation import Explanation

PERCENTILES = (50, 90, 95, 99)
LATENCY_KEYS = ("mean", *(f"p{rank}" for rank in PERCENTILES))
BATCHING_KEYS = (
    "max_batch_size",
    "preferred_batch_size",
    "max_queue_delay_microseconds",
    "instance_count",
)
KEPT_RUNS = 100


@dataclass(frozen=True)
class Settings:
    """How a run was made."""

    model: str
    traffic: Traffic
    protocol: str
    binary: bool  # whether tensors travelled as bytes or as JSON
    batch_size: float  # rows in a request, on average
    version: int | None = None
    # `BATCHING_KEYS` as the run began; the delay is None without dynamic batching.
    # Empty if the server does not show its configs.
    batching: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class ServerSide:
    """What the server's statistics gained during a run. Times are means over requests."""

    mean_batch_size: float
    batch_sizes: dict[int, int]
    queue_ms: float
    input_ms: float
    infer_ms: float
    output_ms: float


@dataclass(frozen=True, eq=False, repr=False)
class Run(ShownAsTable):
    """One model under one kind of traffic, after the warm-up.

    `marks` is empty if the figures can be taken as they stand. Otherwise it has "unsettled",
    "overloaded", "shared" or "not checked", and `notices` says more.

    `requests` succeeded in those `seconds`. Of those that were sent in them, `errors` failed, and
    `latency_ms` has the mean, p50, p90, p95 and p99 of the others, or NaN if there were none.
    `send_times` (as scheduled, in order) and `finish_times` (NaN for a failure) are those of the
    last 250,000, in seconds from the end of the warm-up; pass `send_times` as `arrivals` to replay
    them. The server's figures count all its traffic to this model, and are None if it offers no
    statistics. `recording` has the last 20,000 requests as the server saw them, if the run was made
    through `server[name]`.
    """

    settings: Settings
    seconds: float
    requests: int
    errors: int
    latency_ms: dict[str, float]
    send_times: Array
    finish_times: Array
    kept_up: bool = True  # False if the figures show the generator's limit, not the server's
    notices: tuple[str, ...] = ()
    _server: ServerSide | None = None
    name: str = ""
    recording: Recording | None = None
    marks: tuple[str, ...] = ()

    @property
    def throughput(self) -> float:
        """Successful requests a second."""
        return self.requests / self.seconds if self.seconds else 0.0

    @property
    def mean_batch_size(self) -> float | None:
        return self._server.mean_batch_size if self._server else None

    @property
    def batch_sizes(self) -> dict[int, int]:
        """How many batches of each size ran."""
        return dict(self._server.batch_sizes) if self._server else {}

    @property
    def queue_ms(self) -> float | None:
        return self._server.queue_ms if self._server else None

    @property
    def compute_ms(self) -> float | None:
        server = self._server
        return server.input_ms + server.infer_ms + server.output_ms if server else None

    def timeline(self) -> Any:
        """A panel that draws each request flowing into its batch."""
        return self._recorded().timeline()

    def explain(self) -> "Explanation":
        """What shaped this run, and what to try."""
        return self._recorded().explain()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a file that `workbench.read` opens."""
        from workbench._lab.run_file import save

        save(self, path)

    def _recorded(self) -> Recording:
        if self.recording is None:
            raise UnsupportedError(
                "this run has no recording, because the protocol does not show single batches; "
                "serve the model here and measure it through server[name]"
            )
        return self.recording

    def _table(self) -> Table:
        latency = ", ".join(f"{key} {figure(ms)}" for key, ms in self.latency_ms.items())
        rows = [
            ("Throughput", f"{figure(self.throughput)} requests/s"),
            ("Latency, ms", latency),
            ("Requests", f"{self.requests:,} in {self.seconds:.1f} s, {self.errors:,} errors"),
        ]
        if self._server:
            commonest = sorted(self.batch_sizes.items(), key=lambda item: -item[1])[:6]
            total = sum(self.batch_sizes.values())
            shares = "".join(f"; {n / total:.0%} of size {size}" for size, n in commonest)
            times = f"queue {figure(self.queue_ms)}, compute {figure(self.compute_ms)}"
            rows += [
                ("In the server, ms", times),
                ("Batches", f"mean size {figure(self.mean_batch_size)}{shares}"),
            ]
        if self.settings.batching:
            rows.append(("Config", describe_batching(self.settings.batching)))
        title = f"{_title(self.settings)}, {with_marks(self.settings.traffic, self.marks)}"
        title = f"{self.name}: {title}" if self.name else title
        return Table(("Figure", "Value"), rows, title, self.notices)


class Runs(TableOf[Run]):
    """Several runs, shown side by side."""

    def to_csv(self, path: str | os.PathLike[str] | None = None) -> str:
        """One row for each run, as text. It is also written to `path`, if given."""
        text = io.StringIO()
        writer = csv.DictWriter(text, _CSV_COLUMNS, lineterminator="\n")
        writer.writeheader()
        for run in self:
            writer.writerow({key: _cell(value) for key, value in _record(run).items()})
        if path is not None:
            write_file(path, text.getvalue().encode())
        return text.getvalue()

    def plot(self) -> Any:
        """A panel that overlays them: throughput against latency, and how latencies spread."""
        from workbench._notebook.panels import RunsPanel

        return RunsPanel(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a file that `workbench.read` opens."""
        from workbench._lab.run_file import save

        save(self, path)

    def _table(self) -> Table:
        header = ["Traffic", "Requests/s", "Mean ms", "p50 ms", "p95 ms", "p99 ms"]
        header += ["Queue ms", "Compute ms", "Mean batch", "Errors"]
        names = list(dict.fromkeys(run.name for run in self))
        named = len(names) > 1
        marked = any(run.marks for run in self)
        rows = [
            (
                *[run.name] * named,
                run.settings.traffic,
                figure(run.throughput),
                *(figure(run.latency_ms[key]) for key in ("mean", "p50", "p95", "p99")),
                *map(figure, (run.queue_ms, run.compute_ms, run.mean_batch_size)),
                f"{run.errors:,}",
                *[", ".join(run.marks)] * marked,
            )
            for run in self
        ]
        title = "; ".join(dict.fromkeys(_title(run.settings) for run in self))
        if len(names) == 1 and names[0]:
            title += f" ({names[0]})"
        notes = [
            f"{f'{run.name}, at' if named and run.name else 'At'} {run.settings.traffic}: {notice}"
            for run in self
            for notice in run.notices
        ]
        header = ["Name"] * named + header + ["Marks"] * marked
        return Table(header, rows, title or "No run has finished", notes)


def compare(*runs: "Run | Iterable[Run] | Mapping[str, Run | Iterable[Run]]") -> Runs:
    """Put runs side by side. A dict names them: `compare({"before": a, "after": b})`.

    Runs of one name, such as a benchmark's, make one line in `plot()`.
    """
    return Runs(run for given in runs for run in _flatten(given))


def _flatten(given: object) -> list[Run]:
    if isinstance(given, Job):
        given = given.result()
    if isinstance(given, Run):
        return [given]
    if isinstance(given, Mapping):
        return [replace(run, name=str(name)) for name in given for run in _flatten(given[name])]
    if isinstance(given, Runs | list | tuple | Iterator):
        return [run for each in given for run in _flatten(each)]
    raise RequestError(
        "compare() takes the results of benchmark() and start_load(), or a dict of them by name, "
        f"not {type(given).__name__}"
    )


def _title(settings: Settings) -> str:
    version = "" if settings.version is None else f" version {settings.version}"
    protocol = "gRPC" if settings.protocol == "grpc" else "HTTP"
    rows = "" if settings.batch_size == 1 else f", {settings.batch_size:g} rows a request"
    return f"{settings.model}{version} over {protocol}{' with JSON' * (not settings.binary)}{rows}"


def describe_batching(batching: dict[str, Any]) -> str:
    delay, preferred = batching["max_queue_delay_microseconds"], batching["preferred_batch_size"]
    dynamic = "no dynamic batching" if delay is None else f"delay {delay:,} µs"
    return (
        f"max batch {batching['max_batch_size']}, {dynamic}"
        + (f", preferred {preferred}" if preferred else "")
        + f", instances {batching['instance_count']}"
    )


_CSV_COLUMNS = (
    "name",
    *("model", "version", "protocol", "binary", "batch_size", "concurrency", "rate", "arrivals"),
    *BATCHING_KEYS,
    *("seconds", "requests", "errors", "throughput"),
    *(f"{key}_ms" for key in LATENCY_KEYS),
    *("queue_ms", "compute_ms", "mean_batch_size", "kept_up", "notices", "marks"),
)


def _record(run: Run) -> dict[str, object]:
    traffic = run.settings.traffic
    known = {
        **vars(run.settings),
        **vars(traffic),
        **run.settings.batching,
        **{f"{key}_ms": ms for key, ms in run.latency_ms.items()},
        "arrivals": "replay" if traffic._replayed else traffic.arrivals,
        "notices": " ".join(run.notices),
        "marks": ", ".join(run.marks),
    }
    return {key: known.get(key, getattr(run, key, None)) for key in _CSV_COLUMNS}


def _cell(value: object) -> object:
    if isinstance(value, float):
        return "" if math.isnan(value) else f"{value:.6g}"
    # A spreadsheet would run such a name as a formula; an apostrophe makes it text.
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"
    return value


class RunHistory:
    """Runs by name, oldest first. Runs of one name make one line on a chart."""

    def __init__(self, runs: Iterable[Run] = (), *, most: int | None = KEPT_RUNS) -> None:
        self._lock = threading.Lock()
        self._most = most
        self._lines: dict[str, list[Run]] = {}
        self.add(runs)

    @property
    def runs(self) -> Runs:
        with self._lock:
            return Runs(run for line in self._lines.values() for run in line)

    def add(self, runs: Iterable[Run]) -> None:
        """A name that is taken gets a number, so that no run is replaced or mixed with others."""
        lines: dict[str, list[Run]] = {}
        for run in runs:
            lines.setdefault(run.name or _default_name(run), []).append(run)
        with self._lock:
            for wanted, line in lines.items():
                names = (wanted if number == 1 else f"{wanted} ({number})" for number in count(1))
                name = next(name for name in names if name not in self._lines)
                self._lines[name] = [replace(run, name=name) for run in line]
            while self._most and len(self._lines) > 1 and self._size() > self._most:
                del self._lines[next(iter(self._lines))]

    def rename(self, name: str, to: str) -> None:
        to = to.strip()
        with self._lock:
            if not to:
                raise RequestError("a run needs a name")
            if to != name and to in self._lines:
                raise RequestError(f"other runs are already called '{to}'; choose another name")
            self._lines = {
                to if key == name else key: (
                    [replace(run, name=to) for run in line] if key == name else line
                )
                for key, line in self._lines.items()
            }

    def remove(self, name: str) -> None:
        with self._lock:
            self._lines.pop(name, None)

    def _size(self) -> int:
        return sum(map(len, self._lines.values()))


def _default_name(run: Run) -> str:
    if not (batching := run.settings.batching):
        return run.settings.model
    delay, count = batching["max_queue_delay_microseconds"], batching["instance_count"]
    parts = ["no batching"]
    if delay is not None:
        parts = [f"delay {duration(1000 * delay)}", f"max batch {batching['max_batch_size']}"]
    return ", ".join(parts if count == 1 else [*parts, counted(count, "instance")])
