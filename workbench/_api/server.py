"""A running server, as a notebook or a script holds it."""

import atexit
import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple, Self, Unpack
from weakref import WeakSet

from workbench import _forks, _progress
from workbench._api import no_proxy, switching
from workbench._api.access import own_endpoint
from workbench._api.adding import Format, forget_retired_functions, store
from workbench._api.model import Model
from workbench._api.results import RepositoryIndex
from workbench._client import Client
from workbench._deploy.export import Export, ExportOptions, Target, export
from workbench._errors import UnavailableError, WorkbenchError
from workbench._frameworks import importing_frameworks
from workbench._frontends import NetworkOptions
from workbench._frontends.operations import Operations
from workbench._frontends.settings import LogSettings
from workbench._isolation.parts import open_parts
from workbench._isolation.process import STOPPED, ServerProcess
from workbench._jobs import Job
from workbench._lab.shelf import Shelf
from workbench._lab.simulation.study import Study
from workbench._runtime import ModelEntry, Runtime, RuntimeOptions, State
from workbench._tables import ShownAsTable, Table

_STOP_SECONDS = 15  # beyond the drain, before a process that does not answer is killed

_unstopped: set["Server"] = set()
_inherited: list["Server"] = []


def _stop_all() -> None:
    for server in list(_unstopped):
        server.stop()


# Python waits for thread pools before it runs `atexit` hooks, and ours end only on `stop`.
getattr(threading, "_register_atexit", atexit.register)(_stop_all)


def _inherit_all() -> None:
    """A forked child has none of their threads, so it must neither stop nor free them."""
    _inherited.extend(_unstopped)
    _unstopped.clear()


_forks.after_fork(_inherit_all)


class _Parts(NamedTuple):
    runtime: Runtime
    operations: Operations
    entry: Callable[[str], ModelEntry]


class Server(ShownAsTable):
    """Made by `workbench.serve`. `server[name]` is a model, and iterating gives the names."""

    def __init__(
        self,
        repositories: Sequence[Path],
        options: RuntimeOptions,
        network: NetworkOptions,
        log_settings: LogSettings | None = None,
        *,
        process: bool = False,
    ) -> None:
        self._process = ServerProcess() if process else None
        start = partial(open_parts, repositories, options, network, log_settings)
        runtime, self._listeners = self._process.start(start) if self._process else start()
        self._repository, self._drain_seconds = repositories[0], options.drain_seconds
        self._urls, self._notices = self._listeners.urls, self._listeners.notices
        self._parts = _Parts(runtime, self._listeners.operations, cache(runtime.entry))
        self._process_id = os.getpid()
        self._endpoint = own_endpoint(self._urls, network)
        self._client = Client(self._endpoint)
        # By model, since every handle on one shares them.
        self._export_notes: dict[str, list[str]] = {}
        self._shelves: dict[str, Shelf] = {}
        self._studies: dict[str, Study] = {}
        self._jobs: WeakSet[Job[Any]] = WeakSet()  # the loads aimed at it, which end with it
        self._stop_lock = threading.Lock()
        self._running, self._stopped = True, False
        no_proxy.exempt_loopback()
        _unstopped.add(self)
        self._runtime.start()

    @property
    def repository(self) -> Path:
        return self._repository

    @property
    def http_url(self) -> str:
        """The address to give tritonclient, such as "127.0.0.1:8000"."""
        return self._urls.get("HTTP", "")

    @property
    def grpc_url(self) -> str:
        return self._urls.get("gRPC", "")

    @property
    def metrics_url(self) -> str:
        return self._urls.get("metrics", "")

    @property
    def notices(self) -> list[str]:
        """Where the server did something other than what was asked, in sentences."""
        if self.running and not self._is_inherited:
            self._notices = self._listeners.notices
        return list(self._notices)

    @property
    def running(self) -> bool:
        return self._running and not self._why_ended

    @property
    def _why_ended(self) -> str:
        return self._process.link.ended if self._process else ""

    @property
    def _is_inherited(self) -> bool:
        """Whether this is a forked child, where the server's state is only a frozen copy."""
        return self._process_id != os.getpid()

    def _own_parts(self) -> _Parts:
        if self._is_inherited:
            raise UnavailableError(
                "this server belongs to the parent process. A forked child can use a model's "
                f"infer, config, metadata and statistics, or wb.connect({self.http_url!r})"
            )
        return self._parts

    @property
    def _runtime(self) -> Runtime:
        return self._own_parts().runtime

    @property
    def _operations(self) -> Operations:
        return self._own_parts().operations

    def _entry(self, name: str) -> ModelEntry:
        return self._own_parts().entry(name)

    def __getitem__(self, name: str) -> Model:
        if self._is_inherited:
            self._client.metadata(name)  # raises for a model that is not served
        elif name not in self:
            self._runtime.folder(name)  # raises, naming the models that there are
        return Model(self, name)

    def __iter__(self) -> Iterator[str]:
        if self._is_inherited:
            return iter(self._client.model_names())
        return iter([entry.name for entry in self._runtime.entries()] if self.running else [])

    def add(
        self,
        name: str,
        model: object,
        *,
        format: Format | None = None,  # noqa: A002 - the natural word for callers
        example: object = None,
    ) -> Model:
        """Serve a model, the path of a model file, or a function as the next version of `name`.

        A Keras, PyTorch, scikit-learn, XGBoost or ONNX model is saved, and the files are checked
        before they serve. `format` is for Keras: "savedmodel", "onnx" or "plan". A function takes
        and returns arrays with the batch axis first. For it or a PyTorch module, `example` is an
        input, or a dict of inputs by parameter name.
        """
        self._check_running()
        self._runtime.catalog.scratch.model(name)  # refuses a name that no folder could have
        with self._runtime.entry(name).lock, importing_frameworks():
            notes = store(self._runtime, name, model, format, example)
            added = self.load(name)
            forget_retired_functions(self._runtime, name)
            newest = max(self._runtime.folder(name).versions())
            if newest not in added.versions:
                notes.append(f"version_policy leaves version {newest} unserved.")
            self._export_notes[name] = notes
        return added

    def load(self, name: str) -> Model:
        """Serve the model as it is stored now. If that fails, what was serving goes on."""
        self._check_running()
        self._runtime.entry(self[name].name).override = None  # one that a client sent
        self._runtime.load(name)
        return Model(self, name)

    def unload(self, name: str) -> None:
        """Answer the model's queued requests, then free it. Its files stay."""
        self._runtime.unload(self[name].name)
        self._runtime.wait_until_drained(name)

    def index(self) -> RepositoryIndex:
        """Each model's files, versions and states."""
        return RepositoryIndex([self._describe(self._runtime.entry(name)) for name in self])

    def export(
        self,
        directory: str | os.PathLike[str],
        target: Target = "triton",
        **options: Unpack[ExportOptions],
    ) -> Export:
        """Write the stored models as current Triton loads them, for "triton" or "kserve".

        `models` names those to take, and `gpu=False` moves every instance to the CPU. `image`
        names the image to build. For KServe, `replicas`, `max_replicas` and `scale_on` set the
        autoscaling. An earlier export in `directory` is replaced only with `overwrite`.
        """
        self._check_running()
        catalog = self._runtime.catalog
        roots = [each.root for each in (*catalog.repositories, catalog.scratch)]
        return export(roots, directory, target, **options)

    def app(self) -> Any:
        """The panels as one widget, as `%workbench` shows them."""
        from workbench._widgets import App

        return App(self)

    def train_panel(self) -> Any:
        from workbench._widgets import TrainPanel

        return TrainPanel(self)

    def repository_panel(self) -> Any:
        from workbench._widgets import RepositoryPanel

        return RepositoryPanel(self)

    def stop(self) -> None:
        """Answer what is queued, then free every thread, port and child process."""
        if self._is_inherited:  # as when a forked child leaves its parent's `with` block
            return
        with self._stop_lock:
            if self._stopped:
                return
            self._running = False
            for job in list(self._jobs):
                job.stop()
            for job in list(self._jobs):
                with contextlib.suppress(Exception):  # its holder can still read why
                    job.result()
            process, patience = self._process, self._drain_seconds + _STOP_SECONDS
            with process.ending(patience) if process else contextlib.nullcontext():
                try:
                    self._runtime.stop()
                finally:
                    self._client.close()
                self._listeners.stop()
            self._stopped = True  # only now, so that an interrupted stop can be called again
            _unstopped.discard(self)
            switching.restore(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _matches(self, repository: Path, ports: Sequence[int | None]) -> bool:
        urls = (self.http_url, self.grpc_url, self.metrics_url)
        return self._repository == repository and all(
            not port or url.endswith(f":{port}") for port, url in zip(ports, urls, strict=True)
        )

    def _wait_until_started(self) -> None:
        _progress.wait_showing(self._repository, self._runtime.started.wait)

    def _check_running(self) -> None:
        if not self.running:
            raise UnavailableError(self._why_ended or STOPPED)

    def _describe(self, entry: ModelEntry) -> dict[str, Any]:
        try:
            folder = self._runtime.folder(entry.name)
            stored, files = folder.versions(), folder.files()
        except (WorkbenchError, OSError):  # deleted while it serves
            stored, files = [], []
        state, reason = entry.state
        idle = (State.UNAVAILABLE, "not selected by version_policy" if entry.served else reason)
        states = {n: s for n, s in entry.version_states().items() if s[1] != "unloaded"}
        config = next((version.config for version in entry.served.values()), None)
        return {
            "name": entry.name,
            "platform": (config.platform or config.backend) if config else "",
            "state": str(state),
            "reason": reason,
            "notices": Model(self, entry.name).notices,
            "versions": [
                {"version": number, "state": str(each), "reason": why}
                for number in sorted({*stored, *entry.served})
                for each, why in [states.get(number, idle)]
            ],
            "files": [list(file) for file in files],
        }

    def _table(self) -> Table:
        if not self.running:
            notes = [self._why_ended] if self._running else []
            return Table(["repository"], [[self._repository]], "Stopped server", notes)
        models = [Model(self, name) for name in self]
        addresses = ", ".join(f"{kind} {url}" for kind, url in self._urls.items())
        return Table(
            ["model", "versions", "state"],
            [(m.name, ", ".join(map(str, m.versions)), m.state) for m in models],
            title=f"Serving {self._repository.name}: {addresses}",
            notes=[
                *self.notices,
                *(f"{m.name}: {text}" for m in models for text in (m.reason, *m.notices) if text),
            ],
        )
