"""The one load that a model's panels share, so that any of them can stop what another started."""

import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING, Any, TypeVar

from workbench._base.display import count_of
from workbench._base.errors import WorkbenchError
from workbench._base.jobs import Job
from workbench._notebook.panels.panel import State, explain

if TYPE_CHECKING:
    from workbench._api import Server
    from workbench._api.base_model import BaseModel
    from workbench._api.remote import Connection
    from workbench._lab.load.jobs import Load

_LOAD_SECONDS = 600  # A load whose panel was closed or forgotten must not run for ever.
_KEPT = 200  # windows of earlier loads, and changes; more than a chart shows
_PROTOCOLS = {"http": "HTTP", "grpc": "gRPC"}
_NOTHING = {"throughput": 0, "errors": 0, "p50_ms": None, "p95_ms": None, "p99_ms": None}

AnyJob = TypeVar("AnyJob", bound=Job[Any])

_by_server: "weakref.WeakKeyDictionary[Server | Connection, _Loads]" = weakref.WeakKeyDictionary()


class _Loads:
    """The panel loads on one server. A load on any of its models would disturb a measurement."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.by_model: dict[str, PanelLoad] = {}
        self.measurements = 0


class PanelLoad:
    """The load that panels send to one model."""

    def __init__(self, loads: _Loads) -> None:
        self.job: Load | None = None
        self.changes: deque[State] = deque(maxlen=_KEPT)  # of its settings, while it ran
        self._earlier_windows: list[State] = []
        self._loads = loads
        self._settings: State | None = None
        self._paused = False
        self._failure: str | None = None  # of the attempt to resume

    @classmethod
    def of(cls, model: "BaseModel") -> "PanelLoad":
        loads = _by_server.setdefault(model._server, _Loads())
        with loads.lock:
            return loads.by_model.setdefault(model.name, cls(loads))

    def start(self, model: "BaseModel", concurrency: int, protocol: str = "http") -> None:
        """Replace the current load. During a measurement the new one starts paused."""
        with self._loads.lock:
            settings = {"concurrency": concurrency, "protocol": protocol}
            if self.describe()["running"] and self._settings != settings:
                summary = f"{count_of(concurrency, 'client')} over {_PROTOCOLS[protocol]}"
                self.changes.append({"time": time.time(), "summary": summary})
            self.stop()
            self._paused = self._loads.measurements > 0
            if not self._paused:
                self.job = model.start_load(concurrency, protocol=protocol, seconds=_LOAD_SECONDS)
            self._settings = settings

    def stop(self) -> None:
        with self._loads.lock:
            if self.job:
                self.job.stop()
            earlier = self.windows()[-_KEPT:]
            self.job, self._settings, self._paused, self._failure = None, None, False, None
            # An empty window, so that no line is drawn across the time without load.
            self._earlier_windows = earlier + [last | _NOTHING for last in earlier[-1:]]

    def windows(self) -> list[State]:
        """What the clients saw, under these settings and the earlier ones."""
        earlier, job = self._earlier_windows, self.job
        return earlier + (job.windows if job else [])

    def describe(self) -> State:
        job = self.job
        return {
            "load": self._settings,
            "running": self._paused or (job is not None and not job.done),
            "load_paused": self._paused,
            "load_error": explain(job.error) if job and job.error else self._failure,
        }

    def _pause(self) -> None:
        if (job := self.job) and not job.done:
            self._paused = True
            job.stop()
            with suppress(WorkbenchError):  # the panel shows it
                job.result()

    def _resume(self, server: "Server | Connection", name: str) -> None:
        if self._paused and (settings := self._settings):
            try:
                self.start(server[name], **settings)
            except WorkbenchError as error:
                self.stop()
                self._failure = explain(error)


@contextmanager
def loads_paused(server: "Server | Connection") -> Iterator[None]:
    """No panel sends load to this server until the last such block has ended."""
    loads = _by_server.setdefault(server, _Loads())
    try:
        with loads.lock:
            loads.measurements += 1
            for load in loads.by_model.values():
                load._pause()
        yield
    finally:
        with loads.lock:
            loads.measurements -= 1
            if not loads.measurements and server.running:
                for name, load in loads.by_model.items():
                    load._resume(server, name)


def with_loads_paused(server: "Server | Connection", start: Callable[[], AnyJob]) -> AnyJob:
    """Start a job, with the panels' loads paused until it is done."""
    with ExitStack() as pause:
        pause.enter_context(loads_paused(server))
        job = start()
        resume = pause.pop_all().close
    job._outcome.add_done_callback(lambda _: resume())
    return job
