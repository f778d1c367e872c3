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
from workbench._lab.steps import Steps
from workbench._lab.traffic import Traffic
from workbench._triton.tensors import Array

if TYPE_CHECKING:
    from workbench._lab.explanation import Explanation
    from workbench._lab.simulation.simulator import Prediction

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
    """How a run was made.

    `model`, `version` (None for the newest), `traffic` and `protocol` are as they were asked for.
    `binary` says whether tensors travelled as bytes or as JSON, and `batch_size` is the mean number
    of rows in a request. `batching` holds the model's batching settings when the run began; it is
    empty if the server does not show its configs.
    """

    model: str
    traffic: Traffic
    protocol: str
    binary: bool
    batch_size: float
    version: int | None = None
    # It has `BATCHING_KEYS`. The delay is None without dynamic batching.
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

    @property
    def compute_ms(self) -> float:
        return self.input_ms + self.infer_ms + self.output_ms


@dataclass(frozen=True, eq=False, repr=False)
class Run(ShownAsTable):
    """The measured figures of one model under one kind of traffic, without the warm-up.

    `settings`: how the run was made. `name` labels it beside other runs.
    `requests`, `errors`, `seconds`: how many requests succeeded and failed, and in what time.
    `latency_ms`: the mean, p50, p90, p95 and p99 of those that succeeded, or NaN if none did.
    `responses`, `first_response_ms`, `between_responses_ms`: for a model that streams, how many
        responses came, how long a request waited for its first, and the gaps between the rest.
        The times have the keys of `latency_ms`, which runs to the last response. For any other
        model, all three are None.
    `marks`: empty if the figures can be trusted. Otherwise it has "unsettled", "overloaded",
        "cached", "shared" or "not checked", and `notices` explains why.
    `kept_up`: False if the load generator, and not the server, limited the figures.
    `send_times`, `finish_times`: for the last 250,000 requests, in seconds after the warm-up. A
        failed request finishes at NaN. Pass `send_times` as `arrivals` to replay the traffic.
    `recording`: the last 20,000 requests as the server saw them, or None for a remote model.
    `steps`: for an ensemble, or a Python model that calls others, each step's figures by its name.

    The figures about batches, the queue and compute come from the server's statistics. They count
    all traffic to the model, and are None if the server has no statistics. An ensemble's
    `queue_ms` and `compute_ms` are sums over its steps, including steps that run side by side.
    """

    settings: Settings
    seconds: float
    requests: int
    errors: int
    latency_ms: dict[str, float]
    send_times: Array
    finish_times: Array
    kept_up: bool = True
    notices: tuple[str, ...] = ()
    _server: ServerSide | None = None
    name: str = ""
    recording: Recording | None = None
    marks: tuple[str, ...] = ()
    steps: Steps = field(default_factory=Steps)
    responses: int | None = None
    first_response_ms: dict[str, float] | None = None
    between_responses_ms: dict[str, float] | None = None

    @property
    def throughput(self) -> float:
        """Successful requests a second."""
        return self.requests / self.seconds if self.seconds else 0.0

    @property
    def responses_per_second(self) -> float | None:
        """Responses a second over all requests, or None for a model that does not stream."""
        if self.responses is None:
            return None
        return self.responses / self.seconds if self.seconds else 0.0

    @property
    def mean_batch_size(self) -> float | None:
        """The mean number of rows in a batch."""
        return self._server.mean_batch_size if self._server else None

    @property
    def batch_sizes(self) -> dict[int, int]:
        """How many batches of each size ran, as a dict by size."""
        return dict(self._server.batch_sizes) if self._server else {}

    @property
    def queue_ms(self) -> float | None:
        """The mean milliseconds that a request waited in the server for its batch to start."""
        return self._server.queue_ms if self._server else None

    @property
    def compute_ms(self) -> float | None:
        """The mean milliseconds that a request's batch took to run."""
        return self._server.compute_ms if self._server else None

    def timeline(self) -> Any:
        """Return a panel that draws each request flowing into its batch."""
        return self._recorded().timeline()

    def explain(self) -> "Explanation":
        """Return an Explanation of what limited this run, with changes to try."""
        return self._recorded().explain()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Save it to the file `path`, usually named *.wbrun, which `workbench.read` opens."""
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
        commonest = sorted(self.batch_sizes.items(), key=lambda item: -item[1])[:6]
        total = sum(self.batch_sizes.values())
        rows = figure_rows(self, "".join(f"; {n / total:.0%} of size {k}" for k, n in commonest))
        rows += self.steps._rows()
        if _has_batcher(self.settings):
            rows.append(("Config", describe_batching(self.settings.batching)))
        title = f"{_title(self.settings)}, {with_marks(self.settings.traffic, self.marks)}"
        title = f"{self.name}: {title}" if self.name else title
        return Table(("Figure", "Value"), rows, title, self.notices)


class Runs(TableOf[Run]):
    """A sequence of runs, shown side by side in one table."""

    def to_csv(self, path: str | os.PathLike[str] | None = None) -> str:
        """Return CSV text with one row for each run, and write it to `path` if one is given."""
        text = io.StringIO()
        columns = _CSV_COLUMNS + _STREAM_COLUMNS * any(run.responses is not None for run in self)
        writer = csv.DictWriter(text, columns, lineterminator="\n")
        writer.writeheader()
        for run in self:
            writer.writerow({key: _cell(value) for key, value in _record(run, columns).items()})
        if path is not None:
            write_file(path, text.getvalue().encode())
        return text.getvalue()

    def plot(self) -> Any:
        """Return a panel that charts throughput against latency, and the spread of latencies."""
        from workbench._notebook.panels import RunsPanel

        return RunsPanel(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Save them to the file `path`, usually named *.wbrun, which `workbench.read` opens."""
        from workbench._lab.run_file import save

        save(self, path)

    def _table(self) -> Table:
        header = ["Traffic", "Requests/s", "Mean ms", "p50 ms", "p95 ms", "p99 ms"]
        streams = any(run.responses is not None for run in self)
        header += ["Responses/s", "First ms", "Between ms"] * streams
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
                *_stream_cells(run) * streams,
                *map(figure, (run.queue_ms, run.compute_ms)),
                mean_batch_cell(run),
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


def _stream_cells(run: Run) -> list[str]:
    means = [
        (times or {}).get("mean") for times in (run.first_response_ms, run.between_responses_ms)
    ]
    return [figure(value) for value in (run.responses_per_second, *means)]


def compare(*runs: "Run | Iterable[Run] | Mapping[str, Run | Iterable[Run]]") -> Runs:
    """Put runs side by side, and return them as one Runs table.

    Each of `runs` is a run, several runs, or a benchmark or load, whose result is waited for. A
    dict names them: `compare({"before": a, "after": b})`. Runs of one name make one line in
    `plot()`.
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


def figure_rows(result: "Run | Prediction", batch_shares: str = "") -> list[tuple[str, str]]:
    """The rows of a table of figures, which read the same whether measured or simulated."""

    def spread(times: Mapping[str, float]) -> str:
        return ", ".join(f"{key} {figure(ms)}" for key, ms in times.items())

    rows = [
        ("Throughput", f"{figure(result.throughput)} requests/s"),
        ("Latency, ms", spread(result.latency_ms)),
        ("Requests", f"{result.requests:,} in {result.seconds:.1f} s, {result.errors:,} errors"),
    ]
    if result.first_response_ms and result.between_responses_ms:
        rows[2:2] = [
            ("Responses", f"{figure(result.responses_per_second)} a second"),
            ("First response, ms", spread(result.first_response_ms)),
            ("Between responses, ms", spread(result.between_responses_ms)),
        ]
    if result.mean_batch_size is not None:
        times = f"queue {figure(result.queue_ms)}, compute {figure(result.compute_ms)}"
        rows.append(("In the server, ms", times))
        if not _batches_in_steps(result):
            rows.append(("Batches", f"mean size {figure(result.mean_batch_size)}{batch_shares}"))
    return rows


def mean_batch_cell(result: "Run | Prediction") -> str:
    """An ensemble forms no batches itself, so it shows those of its steps, in order."""
    steps = result.steps.values() if _batches_in_steps(result) else [result]
    return ", ".join(figure(each.mean_batch_size) for each in steps)


def _batches_in_steps(result: "Run | Prediction") -> bool:
    recording = result.recording
    return bool(result.steps) and (recording is None or recording._is_ensemble)


def _has_batcher(settings: Settings) -> bool:
    """False for an ensemble, which has no instances, and if the server hides its configs."""
    return bool(settings.batching.get("instance_count"))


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
_STREAM_TIMES = ("first_response", "between_responses")
_STREAM_COLUMNS = (
    "responses_per_second",
    *(f"{times}_{key}_ms" for times in _STREAM_TIMES for key in LATENCY_KEYS),
)


def _record(run: Run, columns: Iterable[str]) -> dict[str, object]:
    traffic = run.settings.traffic
    known = {
        **vars(run.settings),
        **vars(traffic),
        **run.settings.batching,
        **{f"{key}_ms": ms for key, ms in run.latency_ms.items()},
        **{
            f"{times}_{key}_ms": ms
            for times in _STREAM_TIMES
            for key, ms in (getattr(run, f"{times}_ms") or {}).items()
        },
        "arrivals": "replay" if traffic._replayed else traffic.arrivals,
        "notices": " ".join(run.notices),
        "marks": ", ".join(run.marks),
    }
    return {key: known.get(key, getattr(run, key, None)) for key in columns}


def _cell(value: object) -> object:
    if isinstance(value, float):
        return "" if math.isnan(value) else f"{value:.6g}"
    # A spreadsheet would run such a name as a formula; an apostrophe makes it text.
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"
    return value


class RunHistory:
    """A model's latest runs by name, oldest first. Runs of one name make one line on a chart.

    Past `most` measured runs, the oldest make way. Those opened from a file do not count.
    """

    def __init__(self, runs: Iterable[Run] = (), *, most: int | None = KEPT_RUNS) -> None:
        self.dropped = 0
        self._lock = threading.RLock()
        self._most = most
        self._by_name: dict[str, list[Run]] = {}
        self._opened: set[str] = set()  # names
        self.add(runs)

    @property
    def runs(self) -> Runs:
        with self._lock:
            return Runs(run for group in self._by_name.values() for run in group)

    def add(self, runs: Iterable[Run]) -> None:
        with self._lock:
            self._insert(runs)
            measured = [name for name in self._by_name if name not in self._opened]
            size = sum(len(self._by_name[name]) for name in measured)
            while self._most and len(measured) > 1 and size > self._most:
                oldest = self._by_name.pop(measured.pop(0))
                size -= len(oldest)
                self.dropped += len(oldest)

    def open(self, runs: Iterable[Run]) -> int:
        """Add a file's runs, but none that is here already under any name. Returns how many."""
        with self._lock:
            known = set(map(_identity, self.runs))
            new = [run for run in runs if _identity(run) not in known]
            self._opened.update(self._insert(new))
            return len(new)

    def _insert(self, runs: Iterable[Run]) -> list[str]:
        """A name that is taken gets a number, so that no run is replaced or mixed with others."""
        by_name: dict[str, list[Run]] = {}
        for run in runs:
            by_name.setdefault(run.name or _default_name(run), []).append(run)
        given = []
        for wanted, group in by_name.items():
            names = (wanted if number == 1 else f"{wanted} ({number})" for number in count(1))
            given.append(name := next(name for name in names if name not in self._by_name))
            self._by_name[name] = [replace(run, name=name) for run in group]
        return given

    def rename(self, name: str, to: str) -> None:
        to = to.strip()
        with self._lock:
            if not to:
                raise RequestError("a run needs a name")
            if to != name and to in self._by_name:
                raise RequestError(f"other runs are already called '{to}'; choose another name")
            self._opened = {to if key == name else key for key in self._opened}
            self._by_name = {
                to if key == name else key: (
                    [replace(run, name=to) for run in group] if key == name else group
                )
                for key, group in self._by_name.items()
            }

    def remove(self, name: str) -> None:
        with self._lock:
            self._by_name.pop(name, None)
            self._opened.discard(name)


def _identity(run: Run) -> tuple[object, ...]:
    return run.settings.model, run.seconds, run.requests, hash(run.finish_times.tobytes())


def _default_name(run: Run) -> str:
    if not _has_batcher(run.settings):
        return run.settings.model
    batching = run.settings.batching
    delay, count = batching["max_queue_delay_microseconds"], batching["instance_count"]
    parts = ["no batching"]
    if delay is not None:
        parts = [f"delay {duration(1000 * delay)}", f"max batch {batching['max_batch_size']}"]
    return ", ".join(parts if count == 1 else [*parts, counted(count, "instance")])
