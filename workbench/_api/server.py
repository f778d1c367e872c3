"""`Server`: a running server, as a notebook or a script holds it."""

import atexit
import contextlib
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from time import perf_counter
from typing import Any, NoReturn, Self, Unpack, cast
from urllib.parse import urlsplit
from uuid import UUID, uuid4
from weakref import WeakSet, WeakValueDictionary

from workbench._api import switch_interval
from workbench._api.change import Change, change_of
from workbench._api.model import Model
from workbench._api.padding import notes_on_steps
from workbench._api.pipelines import add_pipeline
from workbench._api.versions import stored_versions
from workbench._base import forks, progress
from workbench._base.display import ShownAsTable, Table
from workbench._base.errors import UnavailableError, WorkbenchError
from workbench._base.frameworks import importing_frameworks
from workbench._base.jobs import Job
from workbench._debug.log import Log
from workbench._deploy.export import Export, ExportOptions, Target, export
from workbench._deploy.exported_repository import LiveServer
from workbench._lab.run import RunHistory
from workbench._lab.simulation.measurement_cache import MeasurementCache
from workbench._models.adding import sources
from workbench._models.adding.functions import learn_function
from workbench._models.adding.sources import Format
from workbench._models.repository import Repository
from workbench._server import (
    STOPPED,
    LogSettings,
    RuntimeOptions,
    ServerCore,
    ServerProcess,
    Stored,
)
from workbench._triton.access import Access
from workbench._triton.client import Client, Endpoint
from workbench._triton.config.contract import Contract
from workbench._triton.network import NetworkOptions, certified_names
from workbench._triton.tensors import Tensors

_running_servers: set["Server"] = set()
_inherited: list["Server"] = []
_by_key: WeakValueDictionary[UUID, "Server"] = WeakValueDictionary()  # for unpickling
_PROXY_VARIABLES = {"http_proxy", "https_proxy", "all_proxy", "grpc_proxy"}
_LOOPBACK = ("localhost", "127.0.0.1", "::1")


def _stop_all() -> None:
    for server in list(_running_servers):
        server.stop()


# Python waits for thread pools before it runs `atexit` hooks, and ours end only on `stop`.
getattr(threading, "_register_atexit", atexit.register)(_stop_all)


def _inherit_all() -> None:
    """A forked child has none of the servers' threads, so it must neither stop nor free them."""
    _inherited.extend(_running_servers)
    _running_servers.clear()


forks.after_fork(_inherit_all)


@dataclass(frozen=True, repr=False)
class RepositoryIndex(ShownAsTable):
    """What `server.index()` returns. `models` has each model's files, versions and states."""

    models: list[dict[str, Any]]

    def _table(self) -> Table:
        rows = [
            (model["name"], each.get("version", ""), each["state"], each["reason"])
            for model in self.models
            for each in model["versions"] or [model]
        ]
        return Table(["model", "version", "state", "reason"], rows)


class Server(ShownAsTable):
    """A running inference server, made by `workbench.serve`.

    `server[name]` is a `Model`, and iterating gives the models' names. `add` serves a new model or
    version, and `app()` shows the panels. It runs until `stop()`, the end of a `with` block, or the
    end of the process.
    """

    def __init__(
        self,
        repositories: Sequence[Path],
        options: RuntimeOptions,
        network: NetworkOptions,
        log_settings: LogSettings | None = None,
        *,
        process: bool = False,
    ) -> None:
        self._process = ServerProcess(repositories, options, network) if process else None
        self._own_core = cast(ServerCore, self._process) or ServerCore(
            repositories, options, network, log_settings
        )
        self._repository, self._options = repositories[0], options
        self._urls, self._notices = self._own_core.urls(), self._own_core.notices()
        self._started = False
        self._process_id = os.getpid()
        self._endpoint = _own_endpoint(self._urls, network)
        self._client = Client(self._endpoint)
        # By model, since every handle on one shares them.
        self._exports: dict[str, tuple[list[int], list[str]]] = {}  # versions served, and notes
        self._contracts: dict[tuple[str, int | None], Contract] = {}  # by version too
        self._histories: dict[str, RunHistory] = {}
        self._measurement_caches: dict[str, MeasurementCache] = {}
        self._made_up_inputs: dict[object, object] = {}  # the kind that suits each version's files
        self._jobs: WeakSet[Job[Any]] = WeakSet()  # the loads aimed at it, which end with it
        self._stop_lock = threading.Lock()
        self._running, self._stopped = True, False
        exempt_loopback()
        _running_servers.add(self)
        self._key = uuid4()
        _by_key[self._key] = self

    @property
    def repository(self) -> Path:
        """The folder that the models are served from."""
        return self._repository

    @property
    def http_url(self) -> str:
        """The HTTP address to give tritonclient, such as "127.0.0.1:8000"."""
        return self._urls.get("HTTP", "")

    @property
    def grpc_url(self) -> str:
        """The gRPC address to give tritonclient, such as "127.0.0.1:8001"."""
        return self._urls.get("gRPC", "")

    @property
    def metrics_url(self) -> str:
        """The address that serves Prometheus metrics at /metrics, such as "127.0.0.1:8002"."""
        return self._urls.get("metrics", "")

    @property
    def notices(self) -> list[str]:
        """Sentences on where the server did not do as asked, as when a port was busy."""
        if self.running and not self._is_inherited:
            self._notices = self._core.notices()
        return list(self._notices)

    @property
    def running(self) -> bool:
        """True until the server is stopped, or its process ends."""
        return self._running and not self._why_ended

    @property
    def _why_ended(self) -> str:
        return self._process.ended if self._process else ""

    @property
    def _is_inherited(self) -> bool:
        """Whether this is a forked child, where the server's state is only a frozen copy."""
        return self._process_id != os.getpid()

    @property
    def _core(self) -> ServerCore:
        if self._is_inherited:
            raise UnavailableError(
                "this server belongs to the parent process. A forked child can use a model's "
                f"infer, config, metadata and statistics, or wb.connect({self.http_url!r})"
            )
        return self._own_core

    @property
    def _describer(self) -> ServerCore | Client:
        """What gives a model's config, metadata and statistics."""
        return self._client if self._is_inherited else self._core

    def __getitem__(self, name: str) -> Model:
        if self._is_inherited:
            self._client.metadata(name)  # raises for a model that is not served
        elif name not in self:
            self._core.folder(name)  # raises, naming the models that there are
        return Model(self, name)

    def __iter__(self) -> Iterator[str]:
        if self._is_inherited:
            return iter(self._client.model_names())
        return iter(self._core.names() if self.running else [])

    def add(
        self,
        name: str,
        model: object,
        *,
        format: Format | None = None,  # noqa: A002 - the natural word for callers
        example: object = None,
        force: bool = False,
    ) -> Model:
        """Serve `model` as the next version of `name`, and return its `Model`.

        `model` is a Keras, PyTorch, scikit-learn, XGBoost or ONNX model, the path of a model file,
        or a function. Models are saved into the repository, and the saved files are checked before
        they serve. A function takes and returns arrays with the batch axis first. A generator
        function becomes a decoupled model, which sends a response for each thing that it yields.

        `format` says how to save a Keras model: "savedmodel", "onnx" or "plan". A function or a
        PyTorch module needs an `example`: one input, or a dict of inputs by parameter name.

        A version that fails a trial request or breaks an ensemble is refused, unless you pass
        `force=True`.
        """
        self._check_running()
        Repository(self._repository).model(name)  # refuses a name that no folder could have
        with importing_frameworks():
            notes = self._add(name, sources.opened(model, example), format, example, force)
        added, newest = Model(self, name), max(self._core.folder(name).versions())
        if newest not in added.versions:
            notes.append(f"version_policy leaves version {newest} unserved.")
        notes += notes_on_steps(self._core, name)
        return added._note_export(notes)

    def add_pipeline(
        self,
        name: str,
        steps: Sequence[object],
        *,
        example: object = None,
        wires: Mapping[str, str] | None = None,
        outputs: str | Sequence[str] | Mapping[str, str] | None = None,
        force: bool = False,
    ) -> Model:
        """Serve `steps` as the ensemble `name`, and return its `Model`.

        Each step is a served model, its name, a `(model, version)` pair, or a function, which is
        served as NAME_FUNCTION. An input reads the latest tensor of its name, or else the only
        output that fits it. `wires` gives the rest, as in {"pool.hidden": "encoder.output"}.

        `example` is a request, which a pipeline needs if a function reads its input. Give a list of
        dicts to show which axes vary. `outputs` names the tensors to return, or maps new names to
        them; by default they are those of the steps that nothing reads from.

        A second call replaces the pipeline. If that would break another ensemble, nothing is
        changed, unless you pass `force=True`.
        """
        self._check_running()
        Repository(self._repository).model(name)  # refuses a name that no folder could have
        notes = add_pipeline(self, name, steps, example, wires, outputs, force)
        return Model(self, name)._note_export(notes)

    def load(self, name: str) -> Model:
        """Load the model `name` as it is stored now, and return its `Model`.

        A Python model or a function is started anew even if its files have not changed. If the load
        fails, this raises the reason, and any version that was serving goes on.
        """
        self._check_running()
        self._core.load(self[name].name)
        return Model(self, name)

    def unload(self, name: str) -> None:
        """Answer the queued requests of the model `name`, then free it. Its files stay."""
        self._core.unload(self[name].name)

    def index(self) -> RepositoryIndex:
        """Return a `RepositoryIndex` of each model's files, versions and states."""
        return RepositoryIndex([self._index_entry(name) for name in self])

    def export(
        self,
        directory: str | os.PathLike[str],
        target: Target = "triton",
        **options: Unpack[ExportOptions],
    ) -> Export:
        """Write the models into `directory`, with the files to deploy them and to check the result.

        `target` is "triton" or "kserve". `models` names the models to take; the default is all.
        `gpu=False` moves every instance to the CPU, and `image` names the container image to build.
        For KServe, `replicas`, `max_replicas` and `scale_on` ("cpu" or "concurrency") set the
        autoscaling, and `cpus` is each replica's cores. An earlier export in `directory` is
        replaced only with `overwrite=True`.

        A private copy of each model runs on generated requests, which are kept with their answers
        for `verify_export`. `inputs` adds your own, as a dict of data by model, and `recorded=True`
        adds the latest that clients have sent.

        Returns an `Export`, whose `notes` say what was changed on the way and what to run next.
        """
        self._check_running()

        def received(name: str) -> list[Tensors]:
            requests = Log(self._core, self._endpoint, name).requests
            return [each.inputs for each in requests if not (each.error or each._kept.too_large)]

        live = LiveServer(self._core.function, received)
        return export(self._core.repositories(), directory, target, live, **options)

    def app(self) -> Any:
        """Return all the panels as one widget with tabs, as `%workbench` shows them."""
        from workbench._notebook.panels import App

        return App(self)

    def train_panel(self) -> Any:
        """Return a panel that trains a digit classifier and exports it to this server."""
        from workbench._notebook.panels import TrainPanel

        return TrainPanel(self)

    def repository_panel(self, first: str | None = None) -> Any:
        """Return a panel that shows each model's versions and files, and chooses which to serve.

        The model named `first` is listed first.
        """
        from workbench._notebook.panels import RepositoryPanel

        return RepositoryPanel(self, first and self[first].name)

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
            try:
                self._core.stop()
            finally:
                self._client.close()
            self._stopped = True  # only now, so that an interrupted stop can be called again
            _running_servers.discard(self)
            switch_interval.restore(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def __reduce__(self) -> NoReturn:
        raise UnavailableError(
            "a server and its models cannot be copied to another process; use "
            f"wb.connect({self.http_url!r}) there"
        )

    def _matches(self, repository: Path, ports: Sequence[int | None]) -> bool:
        urls = (self.http_url, self.grpc_url, self.metrics_url)
        return self._repository == repository and all(
            not port or url.endswith(f":{port}") for port, url in zip(ports, urls, strict=True)
        )

    def _add(
        self, name: str, model: object, file_format: Format | None, example: object, force: bool
    ) -> list[str]:
        sources.check_options(model, file_format, example)
        if isinstance(model, Path):
            return self._core.add_file(name, model.absolute(), force)
        if sources.is_function(model):
            return self._core.add_function(name, *learn_function(model, example), force)
        # A live model cannot cross to the server, so it is saved from here.
        folder = self._core.destination(name)
        before = Stored.of(folder)
        notes = sources.store_live(model, folder, self._options, file_format, example)
        return notes + self._core.load_added(name, before, force)

    def _apply_all(self, edits: Mapping[str, tuple[str, str]]) -> dict[str, Change]:
        """Change the batching of all these models or of none. Each has a text and its base."""
        self._check_running()
        started, applied = perf_counter(), self._core.apply_all(edits)
        return {name: change_of(each, started) for name, each in applied.items()}

    def _has_started(self) -> bool:
        """Whether each of the first models has been tried."""
        self._started = self._started or self._core.wait_until_started(0)
        return self._started

    def _wait_until_started(self) -> None:
        progress.wait_showing(self._repository, self._core.wait_until_started)

    def _check_running(self) -> None:
        if not self.running:
            raise UnavailableError(self._why_ended or STOPPED)

    def _index_entry(self, name: str) -> dict[str, Any]:
        status = self._core.status(name)
        try:
            folder = self._core.folder(name)
            versions, files = stored_versions(folder, status), folder.files()
        except (WorkbenchError, OSError):  # deleted while it serves
            gone = Repository(self._repository).model(name)
            versions, files = stored_versions(gone, status), []
        config = status.newest
        return {
            "name": name,
            "platform": (config.platform or config.backend) if config else "",
            "state": status.state,
            "reason": status.reason,
            "notices": Model(self, name).notices,
            "versions": [asdict(each) for each in versions],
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


class _UnreachableServer(Server):
    """A server unpickled in a process that did not inherit it.

    It fails only when it is used, because an error while unpickling a task hangs a `Pool`.
    """

    def __init__(self, key: UUID, url: str) -> None:
        self._key, self._urls = key, {"HTTP": url}

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        raise UnavailableError(
            "this server belongs to another process, and only a child that is forked after "
            f"serve() inherits it; use wb.connect({self.http_url!r}) here"
        )

    def __repr__(self) -> str:
        return f"Server at {self.http_url}, in another process"


def _unpickle(key: UUID, url: str) -> Server:
    return _by_key[key] if key in _by_key else _UnreachableServer(key, url)


# `multiprocessing` alone sends a server by reference, for a forked worker that inherited it.
ForkingPickler.register(Server, lambda server: (_unpickle, (server._key, server.http_url)))


def _own_endpoint(urls: Mapping[str, str], network: NetworkOptions) -> Endpoint:
    """The endpoint by which the server's own panels, loads and snippets reach it.

    It trusts only the server's own certificate, whoever signed it and whatever host it names.
    """
    http, grpc = urls.get("HTTP"), urls.get("gRPC")
    tls = None
    if network.grpc and (tls := network.grpc.tls):
        grpc = f"grpcs://{grpc}"
    if network.http and network.http.tls:
        http, tls = f"https://{http}", network.http.tls
    names = certified_names(tls)
    host = urlsplit(f"//{urls.get('HTTP') or urls.get('gRPC')}").hostname
    name = names[0] if names and host not in names else None
    return Endpoint(http, grpc, Access(network.token, tls.cert if tls else None, name))


def exempt_loopback() -> None:
    """Add loopback to `no_proxy`, so that a cell's curl or tritonclient bypasses any proxy."""
    if not any(value and name.lower() in _PROXY_VARIABLES for name, value in os.environ.items()):
        return
    # Programs read the upper-case name only if the lower-case one is not set.
    given = os.environ.get("no_proxy") or os.environ.get("NO_PROXY", "")
    hosts = [host.strip() for host in given.split(",") if host.strip()]
    if hosts != ["*"]:  # which curl understands only on its own
        os.environ["no_proxy"] = ",".join(dict.fromkeys([*hosts, *_LOOPBACK]))
