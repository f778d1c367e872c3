"""`connect`: call and measure a model on any KServe v2 server."""

import math
import threading
import time
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn, Self
from weakref import WeakSet

from workbench._api import probing
from workbench._api.base_model import BaseModel, ProbeArguments
from workbench._base.display import ShownAsTable, Table
from workbench._base.errors import UnavailableError, WorkbenchError
from workbench._base.files import FilePath
from workbench._base.jobs import Job
from workbench._debug.probe import Probe
from workbench._lab.load.observation import batching_from_json, gains
from workbench._lab.run import RunHistory
from workbench._server import Activity
from workbench._triton.access import Access
from workbench._triton.client import Client, Description, Endpoint, InferResult, describe
from workbench._triton.config.contract import Contract
from workbench._triton.tensors import format_shape

_PANEL_TIMEOUT_SECONDS = 3  # a panel may ask on the kernel's own thread
Json = dict[str, Any]
_DESCRIPTION_SECONDS = 2
_READING_SECONDS = 0.4
_KEPT_SECONDS, _KEPT_READINGS = 600, 1500
_WINDOW_SECONDS = 0.25  # as for a model served here
_STEPS = ("compute_input", "compute_infer", "compute_output")
_UNKNOWN = ("p50_ms", "p95_ms", "p99_ms", "mean_ms", "queue_ms", "compute_ms", "mean_batch_size")
_COUNTERS_FELL = (
    "the statistics went back: the model was reloaded, a replica ended, or each of several "
    "replicas answers with its own"
)


def connect(url: str, *, token: str | None = None, ca_file: FilePath | None = None) -> "Connection":
    """Return a `Connection` to any KServe v2 server, such as Triton.

    `url` is an address such as "localhost:8000", "https://host" or "grpc://host:8001". `token` is
    the server's bearer token. `ca_file` is a PEM file of certificates to trust in place of the
    system's. Nothing is sent until you ask for a model, as in `connect(url)["mnist"]`.
    """
    return Connection(Endpoint.parse(url, access=Access.of(token, ca_file)))


class Connection(ShownAsTable):
    """A connection to a KServe v2 server, made by `connect`.

    `connection[name]` is a `RemoteModel`. Iterating gives the models' names, if the server lists
    them. A `with` block closes the connection at its end.
    """

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._client = self._describer = Client(endpoint)
        self._panel_client = Client(endpoint, timeout=_PANEL_TIMEOUT_SECONDS)
        self._monitors: dict[str, RemoteMonitor] = {}
        self._contracts: dict[tuple[str, int | None], Contract] = {}  # by model and version
        self._histories: dict[str, RunHistory] = {}
        self._jobs: WeakSet[Job[Any]] = WeakSet()
        self._closed = False

    @property
    def running(self) -> bool:
        """True until the connection is closed."""
        return not self._closed

    def __getitem__(self, name: str) -> "RemoteModel":
        self._client.metadata(name)  # a wrong name or address fails here, not at first use
        return RemoteModel(self, name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._client.model_names())

    def close(self) -> None:
        """Stop the loads that were started through this connection, and close its sockets."""
        self._closed = True
        for job in list(self._jobs):
            job.stop()
        self._client.close()
        self._panel_client.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return Connection, (self._endpoint,)  # a worker process opens sockets of its own

    def _table(self) -> Table:
        title = f"Server at {self._endpoint.address()}"
        try:
            return Table(["Model"], [[name] for name in self], title)
        except WorkbenchError as error:
            return Table([], [], title, [f"Its models could not be listed: {error}"])


class RemoteModel(BaseModel):
    """A model on another server. Get one with `connect(url)[name]`."""

    _is_remote = True

    def __init__(self, connection: Connection, name: str) -> None:
        super().__init__(connection, name)
        self._client = connection._client
        self._monitor = connection._monitors.setdefault(
            name, RemoteMonitor(connection._panel_client, name)
        )

    def __getattr__(self, name: str) -> NoReturn:
        from workbench._api.model import Model

        if name.startswith("_") or hasattr(RemoteModel, name) or not hasattr(Model, name):
            raise AttributeError(f"'RemoteModel' object has no attribute '{name}'")
        raise AttributeError(
            f"'{name}' needs the model in a server of your own, and '{self.name}' is on another; "
            "serve a copy of its repository with wb.serve(FOLDER)"
        )

    @property
    def state(self) -> str:
        """READY or UNAVAILABLE. Like `reason` and `versions`, it may be two seconds old."""
        return "UNAVAILABLE" if self.reason else "READY"

    @property
    def reason(self) -> str:
        """Why the model is unavailable. Empty if it is ready."""
        return self._monitor.description().problem

    @property
    def versions(self) -> list[int]:
        """The version numbers that the server reports for this model."""
        return self._monitor.description().versions

    def infer(self, inputs: Mapping[str, Any] | Any, *, version: int | None = None) -> InferResult:
        """Send one request, and return the output arrays by name.

        `inputs` is an array, a dict of arrays by input name, or a data frame. `version` defaults to
        the server's choice. The result also has `version` and `latency_ms`.
        """
        return self._infer(inputs, version, None)

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteModel, (self._server, self.name)

    def _activity(self, seconds: float) -> Activity:
        return self._monitor.activity(seconds)

    def _probe(self, version: int | None, given: ProbeArguments) -> Probe:
        description = describe(self._client, self.name, version)
        contract = description.contract
        if version is None:
            version = max(description.versions, default=None)
        probe = Probe(self.name, version, {}, [], self._endpoint, {}, list(contract.outputs))
        return probing.answered(probe, contract, given, partial(probing.send, client=self._client))

    def _panel_metadata(self) -> Json:
        return self._monitor.description().metadata

    def _panel_batching(self) -> Json:
        served = self._monitor.description().config  # not parsed: it may have fields that we lack
        return served and batching_from_json(served)

    def _panel_contract(self) -> Contract:
        return self._monitor.description().contract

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
class _Interval:
    """What the server's counters gained between two readings of its statistics."""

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


class RemoteMonitor:
    """Polls a remote model's description and statistics for every handle on that model.

    Panels ask several times a second, so each answer is kept for a moment. `client` should have a
    short timeout.
    """

    def __init__(self, client: Client, name: str) -> None:
        self._client, self._name = client, name
        self._lock = threading.Lock()
        self._described: tuple[float, Description] = (-math.inf, Description())
        self._reading: tuple[float, Json] | None = None
        self._intervals: deque[_Interval] = deque(maxlen=_KEPT_READINGS)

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
            intervals = [each for each in self._intervals if each.end > start]
        idle = {"throughput": 0, **dict.fromkeys(_UNKNOWN)}
        first, last = (int(at / _WINDOW_SECONDS) + 1 for at in (start, end))
        windows = {n: {"time": n * _WINDOW_SECONDS, **idle} for n in range(first, last)}
        sizes: Counter[int] = Counter()
        for interval in intervals:
            figures = interval.figures()
            for n in range(max(first, int(interval.start / _WINDOW_SECONDS) + 1), last):
                if n * _WINDOW_SECONDS > interval.end:
                    break
                windows[n] |= figures
            sizes.update({k: n for k, n in (interval.gained or {}).items() if isinstance(k, int)})
        changes = [
            {"time": s.end, "summary": _COUNTERS_FELL} for s in intervals if s.gained is None
        ]
        return Activity(list(windows.values()), dict(sorted(sizes.items())), changes)

    def _read(self) -> float:
        """Read the statistics unless the last reading is fresh. Return that reading's time."""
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
            self._intervals.append(_Interval(then, now, gains(before, statistics)))
        self._reading = now, statistics
        return now
