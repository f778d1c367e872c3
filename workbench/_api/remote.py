"""`connect`: call and measure a model on any KServe v2 server."""

import math
import threading
import time
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, Unpack
from weakref import WeakSet

from workbench._api import probing
from workbench._api.model import checked_seconds
from workbench._base.display import ShownAsTable, Table
from workbench._base.errors import UnavailableError, WorkbenchError
from workbench._base.files import FilePath
from workbench._base.jobs import Job
from workbench._debug.probe import Probe
from workbench._lab.load.jobs import Benchmark, BenchmarkOptions, Load, LoadOptions
from workbench._lab.load.observation import gains
from workbench._lab.run import RunHistory, Runs
from workbench._server import Activity
from workbench._triton.access import Access
from workbench._triton.client import (
    Client,
    Description,
    Endpoint,
    InferResult,
    describe,
    version_number,
)
from workbench._triton.config.contract import Contract
from workbench._triton.tensors import format_shape

_VIEW_TIMEOUT_SECONDS = 3  # a panel may ask on the kernel's own thread
Json = dict[str, Any]
_DESCRIPTION_SECONDS = 2
_READING_SECONDS = 0.4
_KEPT_SECONDS, _KEPT_READINGS = 600, 1500
_WINDOW_SECONDS = 0.25  # as for a model served here
_STEPS = ("compute_input", "compute_infer", "compute_output")
_UNKNOWN = ("p50_ms", "p95_ms", "p99_ms", "mean_ms", "queue_ms", "compute_ms", "mean_batch_size")
_WENT_BACK = (
    "the statistics went back: the model was reloaded, a replica ended, or each of several "
    "replicas answers with its own"
)


def connect(url: str, *, token: str | None = None, ca_file: FilePath | None = None) -> "Connection":
    """Reach a server at an address such as localhost:8000, https://host or grpc://host:8001.

    `token` is its bearer token, and `ca_file` holds certificates to trust in place of the usual.
    Nothing is sent until a model is asked for: `connect(url)["mnist"]`.
    """
    return Connection(Endpoint.parse(url, access=Access.of(token, ca_file)))


class Connection(ShownAsTable):
    """Made by `connect`. Iterating gives its models' names, if the server lists them."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._client = Client(endpoint)
        self._views_client = Client(endpoint, timeout=_VIEW_TIMEOUT_SECONDS)
        self._watches: dict[str, Watch] = {}
        self._jobs: WeakSet[Job[Any]] = WeakSet()
        self._closed = False

    @property
    def running(self) -> bool:
        """False once it is closed."""
        return not self._closed

    def __getitem__(self, name: str) -> "RemoteModel":
        self._client.metadata(name)  # a wrong name or address fails here, not at first use
        return RemoteModel(self, name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._client.model_names())

    def close(self) -> None:
        """Stop the loads started through it, and close its sockets."""
        self._closed = True
        for job in list(self._jobs):
            job.stop()
        self._client.close()
        self._views_client.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _table(self) -> Table:
        title = f"Server at {self._endpoint.address()}"
        try:
            return Table(["Model"], [[name] for name in self], title)
        except WorkbenchError as error:
            return Table([], [], title, [f"Its models could not be listed: {error}"])


class RemoteModel(ShownAsTable):
    """Made by `connect(url)[name]`."""

    def __init__(self, connection: Connection, name: str) -> None:
        self._server = connection
        self._client, self._endpoint = connection._client, connection._endpoint
        self._watch = connection._watches.setdefault(name, Watch(connection._views_client, name))
        self._name = name

    @property
    def name(self) -> str:
        return self._name

    @property
    def state(self) -> str:
        """READY or UNAVAILABLE. Like `reason` and `versions`, it may be two seconds old."""
        return "UNAVAILABLE" if self.reason else "READY"

    @property
    def reason(self) -> str:
        return self._watch.description().problem

    @property
    def versions(self) -> list[int]:
        return self._watch.description().versions

    @property
    def config(self) -> dict[str, Any]:
        """The config being served, if the server has Triton's extension for that."""
        return self._client.config(self.name)

    def metadata(self) -> dict[str, Any]:
        return self._client.metadata(self.name)

    def statistics(self) -> dict[str, Any]:
        """The protocol's statistics, if the server has Triton's extension for them."""
        return self._client.statistics(self.name)

    def infer(self, inputs: Mapping[str, Any] | Any, *, version: int | None = None) -> InferResult:
        """Send one request: an array, a dict of arrays by input name, or a data frame."""
        if not (isinstance(inputs, Mapping) and all(hasattr(a, "dtype") for a in inputs.values())):
            inputs = describe(self._client, self.name, version).contract.to_tensors(inputs)
        return self._client.infer(self.name, inputs, version=version)

    def start_load(self, concurrency: int | None = None, **options: Unpack[LoadOptions]) -> Load:
        """Send requests from another process until `.stop()`, or for `seconds`."""
        load = Load(self._endpoint, self.name, concurrency=concurrency, **options)
        self._server._jobs.add(load)
        return load

    def benchmark(
        self, concurrency: int | Iterable[int] | None = None, **options: Unpack[BenchmarkOptions]
    ) -> Benchmark:
        """Measure each level of load until its figures settle."""
        keep = self._watch.shelf.add
        benchmark = Benchmark(
            self._endpoint, self.name, concurrency=concurrency, _keep=keep, **options
        )
        self._server._jobs.add(benchmark)
        return benchmark

    @property
    def runs(self) -> Runs:
        """The last 100 runs of this model's benchmarks through this connection."""
        return self._watch.shelf.runs

    def activity(self, seconds: float = 60) -> Activity:
        """Any client's traffic, from what the statistics gained since this was first called.

        Statistics hold totals, so each window has a `mean_ms` and no percentiles.
        """
        return self._watch.activity(checked_seconds(seconds))

    def probe(
        self,
        inputs: Mapping[str, Any] | Any = None,
        *,
        version: int | None = None,
        shape: Mapping[str, Sequence[int]] | Sequence[int] | None = None,
        pixels: Mapping[str, str] | str | None = None,
        seed: int = 0,
    ) -> Probe:
        """As `Model.probe`, but the protocol shows neither an ensemble's steps nor labels."""
        version = version_number(version)
        description = describe(self._client, self.name, version)
        contract = description.contract
        if version is None:
            version = max(description.versions, default=None)
        probe = Probe(self.name, version, {}, [], self._endpoint, {}, list(contract.outputs))
        probing.fill(probe, contract, inputs, shape, pixels, seed)
        probing.send(probe, self._client)
        return probe

    def draw(self) -> Any:
        from workbench._notebook.panels import DrawPanel

        return DrawPanel(self)

    def request_panel(self) -> Any:
        """A panel that does what `probe` does, with a form for each input."""
        from workbench._notebook.panels import RequestPanel

        return RequestPanel(self)

    def dashboard(self) -> Any:
        from workbench._notebook.panels import BatchingPanel

        return BatchingPanel(self)

    def _contract(self) -> Contract:
        return self._watch.description().contract

    def _table(self) -> Table:
        header = [self.name, f"at {self._endpoint.address()}"]
        try:
            metadata = self.metadata()
        except WorkbenchError as error:
            return Table(header, [], notes=[str(error)])
        rows = [("versions", ", ".join(map(str, metadata.get("versions") or [])))]
        rows.append(("platform", metadata.get("platform", "")))
        for kind in ("input", "output"):
            rows += [
                (kind, f"{tensor['name']} {tensor['datatype']} {format_shape(tensor['shape'])}")
                for tensor in metadata.get(f"{kind}s") or []
            ]
        return Table(header, rows)


@dataclass(frozen=True)
class _Stretch:
    """Between two readings of the statistics."""

    start: float
    end: float
    gained: Counter[str | int] | None  # None if a counter fell

    def figures(self) -> Json:
        gained = self.gained or Counter()
        if not (requests := gained["requests"]):
            return {}
        return {
            "throughput": requests / (self.end - self.start),
            "mean_ms": gained["success"] / requests / 1e6,
            "queue_ms": gained["queue"] / requests / 1e6,
            "compute_ms": sum(gained[step] for step in _STEPS) / requests / 1e6,
            "mean_batch_size": gained["rows"] / gained["batches"] if gained["batches"] else None,
        }


class Watch:
    """Shared by every handle on the model. `client` should give up soon."""

    def __init__(self, client: Client, name: str) -> None:
        self.shelf = RunHistory()
        self._client, self._name = client, name
        self._lock = threading.Lock()
        self._described: tuple[float, Description] = (-math.inf, Description())
        self._reading: tuple[float, Json] | None = None
        self._stretches: deque[_Stretch] = deque(maxlen=_KEPT_READINGS)

    def description(self) -> Description:
        with self._lock:
            if time.monotonic() - self._described[0] > _DESCRIPTION_SECONDS:
                try:
                    description = describe(self._client, self._name, None)
                except WorkbenchError as error:
                    description = Description(problem=str(error))
                self._described = time.monotonic(), description
            return self._described[1]

    def activity(self, seconds: float) -> Activity:
        with self._lock:
            end = self._read()
            start = end - min(seconds, _KEPT_SECONDS)
            stretches = [each for each in self._stretches if each.end > start]
        idle = {"throughput": 0, **dict.fromkeys(_UNKNOWN)}
        first, last = (int(at / _WINDOW_SECONDS) + 1 for at in (start, end))
        windows = {n: {"time": n * _WINDOW_SECONDS, **idle} for n in range(first, last)}
        sizes: Counter[int] = Counter()
        for stretch in stretches:
            figures = stretch.figures()
            for n in range(max(first, int(stretch.start / _WINDOW_SECONDS) + 1), last):
                if n * _WINDOW_SECONDS > stretch.end:
                    break
                windows[n] |= figures
            sizes.update({k: n for k, n in (stretch.gained or {}).items() if isinstance(k, int)})
        changes = [{"time": s.end, "summary": _WENT_BACK} for s in stretches if s.gained is None]
        return Activity(list(windows.values()), dict(sorted(sizes.items())), changes)

    def _read(self) -> float:
        """Gives the time of the latest reading."""
        began = time.time()
        if self._reading and began - self._reading[0] < _READING_SECONDS:
            return self._reading[0]
        try:
            statistics = self._client.statistics(self._name)
        except UnavailableError:
            if self._reading:  # a busy server; the next reading covers the gap
                return self._reading[0]
            raise
        except WorkbenchError as error:
            raise UnavailableError(
                f"the server gives no statistics for '{self._name}' ({error}); "
                "benchmark() measures it from this side"
            ) from None
        now = (began + time.time()) / 2
        if self._reading:
            then, before = self._reading
            self._stretches.append(_Stretch(then, now, gains(before, statistics)))
        self._reading = now, statistics
        return now
