"""`ServerCore`, the only way into a running server.

Its methods take and return plain data: text, numbers, arrays, paths and dataclasses of those. So
the same calls work over a pipe, when the server has a process of its own. A user's function is the
one exception. It goes by reference, or pickled over the pipe.
"""

import contextlib
import queue
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path
from time import perf_counter_ns
from typing import Any, Protocol

from workbench._base.collector import no_full_collections
from workbench._base.errors import LoadError
from workbench._base.files import write_file
from workbench._base.frameworks import importing_frameworks
from workbench._base.interrupts import uninterrupted
from workbench._models.adding.functions import forget_functions, store_function
from workbench._models.adding.generated import TEMPORARY
from workbench._models.adding.padding_checks import served_digest
from workbench._models.adding.sources import store_file
from workbench._models.backends.base import ModelSource, Placement
from workbench._models.backends.function import ArrayFunction
from workbench._models.backends.python.backend import LogLine
from workbench._models.doctor import Depth, Examiner
from workbench._models.doctor.editor import vocabulary
from workbench._models.doctor.examination import Examination
from workbench._models.loading.options import RuntimeOptions
from workbench._models.loading.planning import Plan, choose_source, plan_version, versions_to_serve
from workbench._models.repository import ModelFolder
from workbench._models.repository.catalog import stamp
from workbench._server.frontends.listeners import Listeners
from workbench._server.frontends.operations import LogSettings
from workbench._server.private_copies import PrivateInstances, PrivateServer
from workbench._server.results import BatchTimes, ModelStatus, Reply, ServedModel
from workbench._server.runtime.changes import Applied, Changes, Edit, Stored
from workbench._server.runtime.ensemble import FollowedRequest
from workbench._server.runtime.loader import Loader, explained
from workbench._server.runtime.runtime import Runtime
from workbench._server.telemetry import Activity, KeptBatch
from workbench._server.trace_columns import TraceColumns, trace_columns
from workbench._triton.config import Finding, parse
from workbench._triton.config.batching import shown_batching
from workbench._triton.config.contract import Contract
from workbench._triton.messages import InferRequest, InferResponse
from workbench._triton.network import NetworkOptions
from workbench._triton.tensors import Signature, Tensors


class _Closable(Protocol):
    def close(self) -> None: ...


class ServerCore:
    """Starts to listen at once, and loads the first models in the background."""

    def __init__(
        self,
        repositories: Sequence[Path],
        options: RuntimeOptions,
        network: NetworkOptions,
        log_settings: LogSettings | None = None,
    ) -> None:
        self._runtime = runtime = Runtime(repositories, options)
        try:
            self._listeners = Listeners(runtime, network, log_settings or LogSettings())
        except BaseException:
            runtime.stop()
            raise
        self._changes = Changes(runtime)
        self._handles = count(1)
        self._open: dict[int, Any] = {}  # what each handle that `close` has not ended stands for
        runtime.start()

    # The server

    def urls(self) -> dict[str, str]:
        """The addresses of "HTTP", "gRPC" and "metrics", where they are on."""
        return dict(self._listeners.urls)

    def notices(self) -> list[str]:
        return list(self._listeners.notices)

    def repositories(self) -> list[Path]:
        """Those that it was given, and then the temporary one for functions."""
        catalog = self._runtime.catalog
        return [each.root for each in (*catalog.repositories, catalog.scratch)]

    def wait_until_started(self, seconds: float | None) -> bool:
        """Whether each of the first models has been tried within that time."""
        return self._runtime.started.wait(seconds)

    def stop(self) -> None:
        """Answer what is queued, then free every thread, port and child process."""
        self._runtime.stop()
        self._listeners.stop()

    # State

    def names(self) -> list[str]:
        """The models that are stored or still serving."""
        return [entry.name for entry in self._runtime.entries()]

    def status(self, name: str) -> ModelStatus:
        entry = self._runtime.entry(name)
        (state, reason), versions = entry.state, entry.version_states()
        return ModelStatus(
            name,
            str(state),
            reason,
            {number: version.config for number, version in entry.served.items()},
            {n: (str(each.state), each.reason) for n, each in versions.items()},
            {number for number, each in versions.items() if each.unloaded},
            entry.error,
            entry.traceback if entry.error else "",
            self._runtime.notes(name),
            list(entry.warnings),
        )

    def statuses(self) -> list[ModelStatus]:
        """Those of the models that serve or have failed to load."""
        return [self.status(entry.name) for entry in self._runtime.tried()]

    def served(self, name: str, version: int | None = None) -> ServedModel:
        """The version that a request would reach. Raises as that request would."""
        served = self._runtime.route(name, version)
        return _described(served.plan, served.contract)

    def served_with_text(self, name: str) -> tuple[ServedModel, str]:
        """The newest version and the text of its config, once any change to them is over."""
        entry = self._runtime.entry(name)
        with entry.lock:
            return self.served(name), entry.written_text

    def digest(self, name: str, version: int) -> str:
        """Names the served files and config. Empty if other files have taken their place."""
        return served_digest(self._runtime.route(name, version).plan)

    def batching(self, name: str) -> dict[str, Any]:
        """The served batching settings, as controls show them."""
        served, written = self.served(name).config, self._runtime.entry(name).written
        return shown_batching(written or served, served)

    def served_text(self, name: str) -> str | None:
        """The config that is served, as it was written. It does not wait for a change to end."""
        entry = self._runtime.entry(name)
        return entry.written_text if entry.served else None

    def folder(self, name: str) -> ModelFolder:
        """Raises if there is no such model, naming those that there are."""
        return self._runtime.folder(name)

    def config(self, name: str) -> dict[str, Any]:
        return self._listeners.operations.model_config(name, None)

    def metadata(self, name: str) -> dict[str, Any]:
        return self._listeners.operations.model_metadata(name, None)

    def statistics(self, name: str) -> dict[str, Any]:
        return self._listeners.operations.statistics(name, None)

    def requests_served(self) -> int:
        """By all of its models together."""
        versions = [each for entry in self._runtime.serving() for each in entry.served.values()]
        return sum(version.statistics.totals().successes for version in versions)

    # Changes

    def load(self, name: str) -> None:
        """Serve the model as it is stored, without any config that a client has sent.

        A Python model or a function is built anew even if no file has changed.
        """
        with self._changes.changing(name):
            self._runtime.entry(name).override = None
            self._runtime.load(name)

    def unload(self, name: str) -> None:
        """Returns once the model's queued requests are answered."""
        self._runtime.unload(name)
        self._runtime.wait_until_drained(name)

    def check(self, name: str, text: str) -> list[Finding]:
        return self._changes.check(name, text)

    def apply(
        self, name: str, text: str, base: str | None, overwrite: bool, force: bool = False
    ) -> Applied:
        """Unless `overwrite` is set, the file must read as `base`, or else as it was last read."""
        with self._changes.changing(name):
            expected = self._runtime.entry(name).config_text if base is None else base
            return self._changes.apply(name, Edit(text, None if overwrite else expected), force)

    def apply_all(self, edits: Mapping[str, tuple[str, str]]) -> dict[str, Applied]:
        """Change the batching of all these models or of none. Each has a text and its base."""
        with self._changes.changing(*edits):
            return self._changes.apply_batching({n: Edit(*edit) for n, edit in edits.items()})

    def configure(self, name: str, settings: Mapping[str, Any], by_slider: bool = False) -> Applied:
        """Change batching settings in the stored config, and apply it."""
        with self._changes.changing(name):
            return self._changes.configure(name, settings, by_slider)

    def slide(self, name: str, text: str, settings: Mapping[str, Any]) -> str:
        """A draft of the config with other batching settings."""
        return self._changes.slide(name, text, settings)

    def destination(self, name: str) -> ModelFolder:
        """Where a new version of this model is to be stored."""
        return self._runtime.catalog.destination(name)

    def load_added(self, name: str, before: Stored, force: bool) -> list[str]:
        """Serve the version that was stored since `before`. Says what its clients must know."""
        with self._changes.changing(name):
            return self._changes.load_added(name, before, force)

    def add_file(self, name: str, path: Path, force: bool) -> list[str]:
        """Copy a model file in as the next version, and load it. Says what was done."""
        runtime = self._runtime
        folder = self.destination(name)
        with self._changes.changing(name), importing_frameworks():
            before = Stored.of(folder)
            notes = store_file(path, folder, runtime.backends, runtime.options)
            return notes + self._changes.load_added(name, before, force)

    def add_function(
        self,
        name: str,
        function: ArrayFunction,
        signature: Signature,
        example: Tensors,
        force: bool,
    ) -> list[str]:
        """Serve a function as the next version. Says what was done."""
        runtime, functions = self._runtime, self._runtime.backends.functions
        folder = runtime.catalog.function_folder(name)
        with self._changes.changing(name):
            before = Stored.of(folder)
            notes = store_function(function, signature, example, folder, functions)
            notes += self._changes.load_added(name, before, force)
            forget_functions(folder, functions, keep=runtime.entry(name).served)
        return notes

    def try_pipeline(self, name: str, text: str, functions: Mapping[str, str]) -> None:
        """Raise if this ensemble, with new functions of these configs, would break another one."""
        self._changes.try_pipeline(name, text, functions)

    def add_generated(
        self, name: str, text: str, members: Sequence[str], code: bytes | None = None
    ) -> list[str]:
        """Serve an ensemble of `members`, or the `code` of a model.py that calls them.

        If the model exists, it gets no new version. Says what was done.
        """
        catalog = self._runtime.catalog
        with self._changes.changing(name):
            # A function ends with the server, so a model that needs one must not be stored.
            is_temporary = any(catalog.scratch.model(each).exists for each in (name, *members))
            folder = catalog.function_folder(name) if is_temporary else catalog.destination(name)
            notes = [TEMPORARY] if is_temporary else []
            if folder.exists:  # by force, as its steps have been replaced already
                for file in folder.path.glob("*/model.py"):
                    if code and file.read_bytes() != code:  # an earlier release wrote it
                        write_file(file, code)
                notes += self._changes.apply(name, Edit(text, None), force=True).notes
            else:
                with folder.new_version() as staged:
                    staged.config = text
                    if code:
                        (staged.path / "model.py").write_bytes(code)
                self._runtime.load(name)
        return notes

    # Requests and records

    def infer(self, request: InferRequest, follow: bool = False) -> Reply:
        """Pass a request through validation and the scheduler, but not the network.

        A refusal is raised. `follow` records what each step of an ensemble does with it.
        """
        if follow:
            request = FollowedRequest(request.model, request.version, request.inputs)
        inbox = queue.SimpleQueue[tuple[InferResponse, int]]()
        request.respond = lambda response: inbox.put((response, perf_counter_ns()))
        request.received_ns = perf_counter_ns()
        uninterrupted(self._runtime.submit, request)  # or an instance may be left without its batch
        try:
            responses = [inbox.get()]
            while not (responses[-1][0].final or follow):
                responses.append(inbox.get())
        except KeyboardInterrupt:
            request.cancelled = True
            raise
        visits = request.visited() if isinstance(request, FollowedRequest) else []
        return Reply(request.version, request.received_ns, responses, visits)

    def activity(self, name: str, seconds: float) -> Activity:
        return self._runtime.entry(name).trace.activity(seconds, perf_counter_ns())

    def last_batch_ns(self, name: str, before_ns: int) -> int | None:
        """When the last batch that ended before that time did."""
        return self._runtime.entry(name).trace.last_ended_ns(before_ns)

    def trace(
        self,
        name: str,
        since_ns: int = 0,
        until_ns: int | None = None,
        most: int | None = None,
        private_server: int | None = None,
    ) -> TraceColumns:
        """The batches that ended between those times; only the latest, past `most` requests."""
        runtime = self._open[private_server].runtime if private_server else self._runtime
        return trace_columns(lambda each: runtime.entry(each).trace, name, since_ns, until_ns, most)

    def log_lines(self, name: str) -> list[LogLine]:
        return self._runtime.backends.python.log(name).lines()

    def recent_batches(self, name: str) -> list[KeptBatch]:
        return self._runtime.entry(name).captures.recent()

    def failed_batches(self, name: str) -> list[KeptBatch]:
        return self._runtime.entry(name).captures.failures()

    # Finding faults

    def examine(self, target: ModelFolder | Path, depth: Depth, text: str | None) -> Examination:
        """The doctor's findings. `text` stands in for the stored config."""
        runtime = self._runtime
        examiner = Examiner(runtime.backends, runtime.options, runtime.catalog.find)
        return replace(examiner.examine(target, depth, text), backend=None)

    def serves_stored_files(self, name: str) -> bool:
        """Whether the files on disk are those that last loaded, and still serve."""
        entry = self._runtime.entry(name)
        return bool(entry.served) and not entry.error and entry.stamp == stamp(self.folder(name))

    def vocabulary(self, name: str, text: str) -> dict[str, Any]:
        """The words that the editor can suggest for this config."""
        runtime = self._runtime
        others = {each.name: each.newest for each in self.statuses() if each.name != name}
        return vocabulary(self.folder(name), text, runtime.backends, runtime.options, others)

    def function(self, source: ModelSource) -> tuple[ArrayFunction, Signature]:
        """The function behind a version, for a debugger."""
        return self._runtime.backends.functions.find(source)

    def stored_source(self, name: str) -> tuple[ModelSource, Placement | None]:
        """The newest stored version, for a debugger. It has no placement if planning it fails."""
        runtime, folder = self._runtime, self.folder(name)
        written = parse(folder.read_config() or "")
        version = max(versions_to_serve(folder, written)[0])
        source, backend = choose_source(folder, version, written, runtime.backends)
        with contextlib.suppress(LoadError):
            plan = plan_version(source, backend, runtime.options)
            return plan.source, next(iter(plan.placements), None)
        return source, None

    # Work on a private copy. Each method that returns a handle needs a later `close`.

    def plan(self, name: str, version: int, text: str) -> ServedModel:
        """The version as this config would serve it. Nothing is loaded."""
        plan = self._plan(name, version, text)
        return _described(plan, Contract(plan.source.config))

    def open_instances(self, name: str, version: int, text: str, count: int) -> int:
        return self._keep(PrivateInstances(self._runtime, self._plan(name, version, text), count))

    def run_once(self, instances: int, inputs: Tensors) -> Tensors:
        outputs: Tensors = self._open[instances].run(inputs)
        return outputs

    def time_batches(
        self,
        instances: int,
        batches: Sequence[Sequence[Tensors]],
        *,
        instance: int = 0,
        rounds: int = 1,
        seconds: float = 0,
    ) -> BatchTimes:
        """Time each batch, for at least that many rounds and that many seconds."""
        times: BatchTimes = self._open[instances].time(instance, batches, rounds, seconds)
        return times

    def open_private_server(self) -> tuple[int, str]:
        """Its handle and its HTTP address."""
        server = PrivateServer(self._runtime)
        return self._keep(server), server.url

    def serve_privately(self, server: int, name: str, version: int, text: str) -> None:
        self._open[server].serve(self._plan(name, version, text))

    def served_privately(self, server: int) -> frozenset[str]:
        """The models on a private server, with those that they have called."""
        names: frozenset[str] = self._open[server].names()
        return names

    def step_inputs(self, server: int, ensemble: str, inputs: Tensors) -> dict[str, Tensors]:
        """What each step gets when an ensemble on a private server is sent these inputs."""
        found: dict[str, Tensors] = self._open[server].step_inputs(ensemble, inputs)
        return found

    def response_times(
        self, server: int, name: str, inputs: Sequence[Tensors], most: int | None
    ) -> list[list[int]]:
        """When each response comes, if a model on a private server is sent these all at once."""
        times: list[list[int]] = self._open[server].response_times(name, inputs, most)
        return times

    def hold_collections(self) -> int:
        """Put off the full garbage collections of the server's process, for a measurement."""
        hold = contextlib.ExitStack()
        hold.enter_context(no_full_collections())
        return self._keep(hold)

    def close(self, handle: int) -> None:
        self._open.pop(handle).close()

    def _keep(self, resource: _Closable) -> int:
        self._open[handle := next(self._handles)] = resource
        return handle

    def _loader(self) -> Loader:
        # With the server's backends, because only they hold the functions that were added.
        runtime = self._runtime
        return Loader(runtime.backends, runtime.options, runtime.route)

    def _plan(self, name: str, version: int, text: str) -> Plan:
        folder = self.folder(name)
        with explained(folder, text):
            written = parse(text)
            written.version_policy.specific.versions[:] = [version]
            written.ClearField("response_cache")  # a measurement repeats its inputs
            return self._loader().plan(folder, written, text, self._runtime.entry(name).serial)[0]


def _described(plan: Plan, contract: Contract) -> ServedModel:
    return ServedModel(plan.source, contract, plan.placements, plan.labels)
