"""`Model`: a model on a server that `serve` started."""

import contextlib
import re
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from time import perf_counter
from typing import TYPE_CHECKING, Any

from workbench._api import probing
from workbench._api.base_model import BaseModel, ProbeArguments
from workbench._api.change import Change, ConfigHistory, change_of, combined, diff_of, history_of
from workbench._api.padding import add_padding, why_not_padding
from workbench._api.versions import StoredVersions, checked_choice, stored_versions
from workbench._base.display import Table
from workbench._base.errors import RequestError, UnavailableError, UnsupportedError, WorkbenchError
from workbench._base.ranges import number
from workbench._debug.log import Capture, Log
from workbench._debug.probe import Probe
from workbench._lab.explanation import Explanation
from workbench._lab.load.inputs import Inputs, suited_inputs
from workbench._lab.load.runner import LocalServer
from workbench._lab.recording import Recording, recording_from_trace
from workbench._lab.simulation.costs import CostCurve, StepCurves
from workbench._lab.simulation.measured_model import MeasuredModel
from workbench._lab.simulation.measurement_cache import MeasurementCache, Preparation
from workbench._lab.simulation.scenarios import cases_of, traffic_of
from workbench._lab.simulation.simulator import Prediction, Predictions, Simulator
from workbench._lab.simulation.stepping import Stepper
from workbench._lab.simulation.stream_stepping import stepper_for
from workbench._lab.tuning.result import ConfigEditor, Edits
from workbench._lab.tuning.tuner import Tuner
from workbench._models.doctor import Depth, Report
from workbench._models.loading.versions import serving
from workbench._models.repository.config_draft import read_draft
from workbench._server import Activity, ModelStatus, ServedModel, ServerCore
from workbench._triton.client import (
    InferResult,
    version_number,
)
from workbench._triton.config import Finding, batching_of
from workbench._triton.config.contract import Contract
from workbench._triton.tensors import format_shape

if TYPE_CHECKING:
    from workbench._api.server import Server

Shapes = Mapping[str, Sequence[int]] | None
Cost = CostCurve | Mapping[int, float] | None
_GPU_FIELD = re.compile(r"instance_group\[\d+\]\.kind|.*gpu_execution_accelerator|.*cuda\.graphs")


class Model(BaseModel):
    """A model on a running server. Get one with `server[name]` or `server.add`.

    Call it with `infer`, change it with `configure` or `apply`, measure it with `benchmark`,
    predict other configs with `simulate` and `tune`, and look for faults with `doctor`, `probe` and
    `logs`. The object stays valid through reloads and new versions.
    """

    _server: "Server"

    # State

    @property
    def state(self) -> str:
        """READY, LOADING, UNLOADING or UNAVAILABLE."""
        return "UNAVAILABLE" if self._server._why_ended else self._status().state

    @property
    def reason(self) -> str:
        """Why the model is unavailable or its last load failed. Empty if all is well."""
        return self._server._why_ended or self._status().reason

    @property
    def versions(self) -> list[int]:
        """The version numbers that are being served."""
        return [] if self._server._why_ended else list(self._status().configs)

    @property
    def stored_versions(self) -> StoredVersions:
        """Each version on disk, with its state, format, date and size, and how it was trained."""
        self._server._check_running()
        return stored_versions(self._core.folder(self.name), self._status())

    @property
    def notices(self) -> list[str]:
        """Sentences on where the served model differs from its config, and what an export did."""
        status, exported = self._status(), self._export_notes()
        if unchecked := why_not_padding(self._core, status):
            exported = [unchecked]
        return [*exported, *status.notes, *(_sentence(each.message) for each in status.warnings)]

    @property
    def config_text(self) -> str:
        """The text of config.pbtxt as it is on disk. Empty if there is no such file."""
        return self._core.folder(self.name).read_config() or ""

    @property
    def config_draft(self) -> str | None:
        """The text that was left in the editor and not applied, or None. It outlives the kernel."""
        draft = read_draft(self._core.folder(self.name))
        return draft.text if draft else None

    # Calling and changing it

    def infer(
        self,
        inputs: Mapping[str, Any] | Any,
        *,
        version: int | None = None,
        protocol: str = "http",
    ) -> InferResult:
        """Send one request over the network, and return the output arrays by name.

        `inputs` is an array, a dict of arrays by input name, or a data frame. Lists are converted
        to the model's data type, but arrays must already have it. `version` defaults to the newest,
        and `protocol` is "http" or "grpc". The result also has `version` and `latency_ms`.
        """
        server = self._server
        server._check_running()
        try:
            return self._infer(inputs, version, protocol)
        except UnavailableError:
            if server._process and not server._is_inherited:
                self._core.urls()  # raises the cause, if the process has ended
            raise

    def check(self, text: str) -> list[Finding]:
        """Return the errors and warnings that applying the config `text` would give.

        It makes the same trial as `apply`, and changes nothing. Each finding has a `severity`, a
        `message`, a `field` and a `line`.
        """
        return self._core.check(self.name, _as_text(text))

    def apply(
        self, text: str, *, base: str | None = None, overwrite: bool = False, force: bool = False
    ) -> Change:
        """Serve the config `text` and save it as config.pbtxt. Return the `Change`.

        No request is dropped. A bad config raises an error, and changes neither the file nor the
        model. So does one that loads, but fails a trial request or breaks an ensemble, unless you
        pass `force=True`. To protect someone else's edit, the file must still equal `base`, which
        defaults to what the server last read. `overwrite=True` skips that check.
        """
        self._wait_until_loaded()
        text, started = _as_text(text), perf_counter()
        return change_of(self._core.apply(self.name, text, base, overwrite, force), started)

    def config_history(self) -> ConfigHistory:
        """Return the model's last 100 configs as a `ConfigHistory`, which outlives the server."""
        return history_of(self._core.folder(self.name))

    def restore(self, revision: int | None = None, *, force: bool = False) -> Change:
        """Apply an earlier config from `config_history()` again. Return the `Change`.

        `revision` is its number; the default is the last one that differs from config.pbtxt.
        `force` is as for `apply`. The config that it replaces stays in the history.
        """
        base, texts = self.config_text, {each.number: each.text for each in self.config_history()}
        if revision is None:
            revision = max((n for n, text in texts.items() if text != base), default=None)
        if revision is None:
            raise RequestError(f"the history of '{self.name}' holds no earlier config")
        if isinstance(revision, bool) or revision not in list(texts):
            raise RequestError(
                f"'{self.name}' has no revision {revision!r:.40}; give a number that "
                "config_history() lists"
            )
        return self.apply(texts[revision], base=base, force=force)

    def configure(
        self,
        *,
        max_queue_delay_microseconds: int | None = None,
        preferred_batch_size: Sequence[int] | None = None,
        max_batch_size: int | None = None,
        instance_count: int | None = None,
    ) -> Change:
        """Change batching settings in config.pbtxt and apply it. Return the `Change`.

        `max_queue_delay_microseconds` is how long a request may wait for others to join its batch.
        `preferred_batch_size` lists the sizes at which a batch leaves without waiting.
        `max_batch_size` is the most rows in a batch, and `instance_count` is how many copies of the
        model run at once. Settings that you leave out, and the file's comments, stay as they are.
        Preferred sizes that a lower maximum removed come back when you raise it again.
        """
        self._wait_until_loaded()
        settings = {
            "max_queue_delay_microseconds": max_queue_delay_microseconds,
            "preferred_batch_size": preferred_batch_size,
            "max_batch_size": max_batch_size,
            "instance_count": instance_count,
        }
        started = perf_counter()
        return change_of(self._core.configure(self.name, settings), started)

    def serve_versions(self, versions: int | Iterable[int] | str, *, force: bool = False) -> Change:
        """Choose the versions to serve, by changing version_policy. Return the `Change`.

        `versions` is a number, a list of numbers, "latest" or "all". Numbers stay served when a
        newer version is added. If they are stored in another format, the config changes to that.
        `force` is as for `apply`.
        """
        self._wait_until_loaded()
        folder, base = self._core.folder(self.name), self.config_text
        text = serving(folder, base, checked_choice(versions, folder))
        return self.apply(text, base=base, force=force)

    def pad(
        self,
        to: int | str = "longest",
        *,
        inputs: Inputs = None,
        values: Mapping[str, float] | None = None,
        name: str | None = None,
    ) -> "Model":
        """Serve a Python step that lets requests of any length share this model's batches.

        The step is a `Model` with the same tensors, called `name` or else NAME_padded. It pads each
        batch to its longest request, or to the length `to` if that is more, calls this model once,
        and cuts the answers back. The padding is 0, or what `values` gives for an input's name.

        First, padded answers are checked against unpadded ones, on `inputs` of several lengths. A
        model that takes a mask and gives floats needs no `inputs`. The step pads only for the
        files and config that were checked. Predict the gain with `simulate(pad_to=...)`.
        """
        name = f"{self.name}_padded" if name is None else name
        notes = add_padding(self, name, to, inputs, values or {})
        return Model(self._server, name)._note_export(notes)

    # Measuring

    def trace(self) -> Recording:
        """Return a `Recording` of the last 20,000 successful requests and their batches."""
        return recording_from_trace(self.name, self._core.trace(self.name))

    def explain(self) -> Explanation:
        """Return an `Explanation` of what shaped the latest traffic, and of what to try next."""
        return self.trace().explain()

    # Predicting

    def cost_curve(self, *, inputs: Inputs = None, shapes: Shapes = None) -> CostCurve | StepCurves:
        """Time batches of each size on a private copy of the model, and return the `CostCurve`.

        It takes a second or two. `inputs` and `shapes` say what to run, as for `start_load`. Later
        predictions use the latest curve. If the inputs differ in length, the curve is their mean.
        For a model that streams it times one iteration. For an ensemble it returns a dict with the
        curve of each model.
        """
        return self._timed_curve(self._measured_model(inputs, shapes), fresh=True)

    def simulate(
        self,
        concurrency: int | Iterable[int] | None = None,
        *,
        rate: float | Iterable[float] | None = None,
        arrivals: str | Iterable[float] | Recording | None = None,
        max_queue_delay_microseconds: int | Iterable[int] | None = None,
        preferred_batch_size: Sequence[int] | Iterable[Sequence[int]] | None = None,
        max_batch_size: int | Iterable[int] | None = None,
        instance_count: int | Iterable[int] | None = None,
        pad_to: int | str | Iterable[int | str | None] | None = None,
        steps: Mapping[str, Mapping[str, Any]] | None = None,
        batching: str | Iterable[str] | None = None,
        output_lengths: int | Iterable[int] | None = None,
        cost: Cost = None,
        inputs: Inputs = None,
        shapes: Shapes = None,
        seed: int = 0,
        requests: int | None = None,
    ) -> Prediction | Predictions:
        """Predict throughput and latency under another config, without changing the model.

        Returns a `Prediction` for HTTP clients that send binary tensors. If any argument is a list
        of values, it returns one for each combination. The first call takes a few seconds to
        measure the model and the server.

        The traffic is `concurrency`, or `rate` with `arrivals` and `seed`, as for `start_load`.
        `arrivals` may also be a `Recording` to replay. `requests` is how many requests to simulate.

        `max_queue_delay_microseconds`, `preferred_batch_size`, `max_batch_size` and
        `instance_count` are as for `configure`; those that you leave out stay as they are served.

        `pad_to` predicts what `pad` would give: it is a length, or "longest". For an ensemble,
        `steps` holds these five settings by model, as in {"encoder": {"instance_count": [1, 2]}}.

        For a model that streams, `batching` is "static" or "continuous". `output_lengths` lists
        the numbers of responses that requests get, in place of those that `inputs` get.

        `cost` is a `CostCurve`, or milliseconds by batch size, to use in place of the measured
        cost. `inputs` and `shapes` say what to send, as for `start_load`. Give real inputs if
        their lengths vary, or if random ones do not suit the model.
        """
        subject = self._measured_model(inputs, shapes)
        cases = cases_of(
            subject.base_config,
            subject.request_specs,
            concurrency,
            rate=rate,
            arrivals=arrivals,
            seed=seed,
            requests=requests,
            max_queue_delay_microseconds=max_queue_delay_microseconds,
            preferred_batch_size=preferred_batch_size,
            max_batch_size=max_batch_size,
            instance_count=instance_count,
            pad_to=pad_to,
            steps=steps,
            batching=batching,
            output_lengths=output_lengths,
        )
        return self._preparation(subject, cost).result().predict(cases)

    def stepper(
        self, *, cost: Cost = None, inputs: Inputs = None, shapes: Shapes = None, **settings: Any
    ) -> Stepper:
        """Return a `Stepper`, which runs this model's batcher by hand, one event at a time.

        `settings` are any of the arguments of `configure`, and `batching`. That, `cost`, `inputs`
        and `shapes` are as for `simulate`.
        """
        subject = self._measured_model(inputs, shapes)
        if subject.steps:
            raise UnsupportedError(
                f"'{self.name}' is an ensemble and forms no batches itself; step through one of "
                f"its models: {', '.join(subject.base_config.steps)}"
            )
        setup = subject.base_config.changed(settings)
        curve = _curve(cost, subject) or self._timed_curve(subject, fresh=False)
        assert isinstance(curve, CostCurve)
        return stepper_for(self.name, setup, curve)

    def tune(
        self,
        *,
        p99_ms: float,
        concurrency: int | None = None,
        rate: float | None = None,
        arrivals: str | None = None,
        cost: Cost = None,
        inputs: Inputs = None,
        shapes: Shapes = None,
        seed: int = 0,
    ) -> Tuner:
        """Search for the best config whose p99 latency is at most `p99_ms`. Return a `Tuner` job.

        The search takes under a minute, and nothing changes until you call `.result().apply()`.
        With `concurrency`, the best config has the most throughput. With a `rate`, it has the
        lowest p99. `arrivals`, `seed`, `inputs` and `shapes` are as for `simulate`. If you give a
        `cost` in place of the model's own, the best configs are not checked by measurement.

        For an ensemble it searches the settings of all its models together.
        """
        budget = number("p99_ms", p99_ms, 0.001, 3_600_000)
        if not isinstance(arrivals, str | None):
            raise RequestError("tune takes 'poisson', 'even' or 'bursty' as arrivals, with a rate")
        traffic = traffic_of(concurrency, rate, arrivals, seed)
        subject = self._measured_model(inputs, shapes)
        if subject.base_config.streams:
            raise UnsupportedError(
                f"'{self.name}' streams its responses, and the tuner's budget is for one response; "
                "compare its settings in the simulator"
            )
        prepare = partial(self._prepare, subject, _curve(cost, subject))
        editor = ConfigEditor(diff_of, self._apply_edits, self._core.served_text)
        tuner = Tuner(prepare, traffic, budget, editor)
        self._server._jobs.add(tuner)
        return tuner

    # Finding faults

    def doctor(self) -> Report:
        """Check the model's stored files and config, and return a `Report` of what is wrong.

        The report's `fix()` applies the fixes that are certain, and loads the model again.
        """
        self._wait_until_loaded()
        folder = self._core.folder(self.name)
        return Report(
            self._core.examine, [folder], self._depth_to_check, self._reload_after_fix
        )._run()

    def logs(self) -> "LiveLog":
        """Return the model's `Log`: its output `lines`, `requests`, `failures` and `load_error`.

        As the last line of a cell, it shows as a live panel.
        """
        return LiveLog(self)

    def debug(self, capture: Capture | int | None = None, *, step: bool = False) -> None:
        """Replay a recent batch under the debugger, in a private copy of the model's code.

        `capture` is a request from `logs()`, or a batch's number. The default is the load if that
        failed, else the last batch that failed, else the last batch. The debugger stops where the
        model fails and at each `breakpoint()`. With `step=True` it also stops at the first line of
        `execute`.
        """
        from workbench._debug.replay import debug  # pdb is slow to import

        self._wait_until_loaded()
        debug(self._core, self.logs(), capture, step)

    # Panels. Each is imported when it is asked for.

    def editor(self) -> Any:
        """Return a panel that edits config.pbtxt, checks it as you type, and applies it."""
        from workbench._notebook.panels import ConfigPanel

        return ConfigPanel(self)

    def simulator(self, *, cost: Cost = None, inputs: Inputs = None, shapes: Shapes = None) -> Any:
        """Return a panel with sliders for `simulate`, `stepper` and `tune`.

        `cost`, `inputs` and `shapes` are as for `simulate`.
        """
        from workbench._notebook.panels import SimulatorPanel

        return SimulatorPanel(self, cost, inputs, shapes)

    def stepper_panel(
        self, *, cost: Cost = None, inputs: Inputs = None, shapes: Shapes = None, **settings: Any
    ) -> Any:
        """Return a panel that draws the batcher and moves it one event for each click.

        `cost`, `inputs`, `shapes` and `settings` are as for `stepper`.
        """
        from workbench._notebook.panels import StepperPanel

        make = partial(self.stepper, cost=cost, inputs=inputs, shapes=shapes)
        return StepperPanel(make, settings)

    def timeline(self) -> Any:
        """Return a live panel that draws each request flowing into its batch."""
        from workbench._notebook.panels import TimelinePanel

        return TimelinePanel(self)

    # Private

    @property
    def _core(self) -> ServerCore:
        return self._server._core

    def _activity(self, seconds: float) -> Activity:
        return self._core.activity(self.name, seconds)

    def _contract(self, version: int | None) -> Contract:
        if self._server._is_inherited:
            return super()._contract(version)
        return self._served(version_number(version)).contract

    def _local_server(self) -> LocalServer:
        self._wait_until_loaded()
        return LocalServer(self._core, self.name)

    def _probe(self, version: int | None, given: ProbeArguments) -> Probe:
        served = self._served(version)
        outputs = list(served.contract.outputs)
        probe = Probe(self.name, served.version, {}, [], self._endpoint, served.labels, outputs)
        deliver = partial(probing.send, client=self._server._client)
        if served.steps and not served.decoupled:
            deliver = partial(probing.follow, core=self._core, ensemble=served)
        return probing.answered(probe, served.contract, given, deliver)

    def _panel_metadata(self) -> dict[str, Any]:
        return self.metadata()

    def _panel_contract(self) -> Contract:
        return self._core.served(self.name).contract

    def _panel_batching(self) -> dict[str, Any]:
        return self._core.batching(self.name)

    def _slide(self, settings: Mapping[str, Any]) -> Change:
        """`configure` for sliders: one that is back where it began leaves the file as it was."""
        started = perf_counter()
        return change_of(self._core.configure(self.name, settings, by_slider=True), started)

    def _cpu_notices(self) -> list[str]:
        """Those notices that say why a config that asks for a GPU is served on the CPU."""
        status = self._status()
        if not status.newest or any(group.gpus for group in status.newest.instance_group):
            return []
        return [_sentence(each.message) for each in status.warnings if _GPU_FIELD.match(each.field)]

    def _status(self) -> ModelStatus:
        return self._core.status(self.name)

    def _note_export(self, notes: list[str]) -> "Model":
        self._server._exports[self.name] = self.versions, notes
        return self

    def _export_notes(self) -> list[str]:
        """They hold only while the same versions are served."""
        versions, notes = self._server._exports.get(self.name, ([], []))
        return notes if versions == self.versions else []

    def _served(self, version: int | None) -> ServedModel:
        self._wait_until_loaded()
        return self._core.served(self.name, version)

    def _wait_until_loaded(self) -> None:
        """`%workbench` shows the app first, so the next cell may run while models load."""
        self._server._check_running()
        if not self._server._has_started() and self._status().state == "LOADING":
            self._server._wait_until_started()

    def _depth_to_check(self) -> Depth:
        """Files that are being served are known to load, so they need only trial requests."""
        return Depth.SERVED if self._core.serves_stored_files(self.name) else Depth.LOAD

    def _reload_after_fix(self) -> None:
        if self._server.running and ((status := self._status()).configs or status.error):
            with contextlib.suppress(WorkbenchError):  # the next report gives the cause
                self._core.load(self.name)

    def _simulator(
        self, cost: Cost = None, inputs: Inputs = None, shapes: Shapes = None
    ) -> Preparation[Simulator]:
        """Prepare a simulator in the background, for a panel, which must not block."""
        return self._preparation(self._measured_model(inputs, shapes), cost)

    def _is_calibrated(self, inputs: Inputs = None, shapes: Shapes = None) -> bool:
        return self._measurement_cache.is_ready_for(self._measured_model(inputs, shapes))

    @property
    def _measurement_cache(self) -> MeasurementCache:
        return self._server._measurement_caches.setdefault(self.name, MeasurementCache())

    def _measured_model(self, inputs: Inputs, shapes: Shapes) -> MeasuredModel:
        self._wait_until_loaded()
        if inputs is None or (isinstance(inputs, str) and inputs == "random"):
            served, known = self._served(None), self._server._made_up_inputs
            if (key := (self.name, served.version, served.source.fingerprint)) not in known:
                known[key] = suited_inputs(self._endpoint, served.contract, None, None, shapes)
            inputs = known[key]
        return MeasuredModel.of(self._core, self.name, inputs, shapes)

    def _apply_edits(self, edits: Edits) -> Change:
        """Change the batching of this model, or of this ensemble's models: of all or of none."""
        changes = self._server._apply_all(edits)
        return changes.get(self.name) or combined(changes)

    def _timed_curve(self, subject: MeasuredModel, fresh: bool) -> CostCurve | StepCurves:
        job = Preparation(lambda stop, _: self._measurement_cache.curve(subject, stop, fresh))
        self._server._jobs.add(job)
        return job.result()

    def _preparation(self, subject: MeasuredModel, cost: Cost) -> Preparation[Simulator]:
        preparation = Preparation(partial(self._prepare, subject, _curve(cost, subject)))
        self._server._jobs.add(preparation)
        return preparation

    def _prepare(
        self,
        subject: MeasuredModel,
        cost: CostCurve | None,
        stopping: threading.Event,
        advanced: Callable[[float], None],
    ) -> Simulator:
        simulator = self._measurement_cache.simulator(subject, cost, stopping, advanced)
        return replace(simulator, register_job=self._server._jobs.add)

    def _table(self) -> Table:
        if self._server._why_ended:
            return Table([self.name, self.state], [], notes=[self.reason])
        rows: list[tuple[str, object]] = []
        if served := self._status().configs:
            config = served[max(served)]
            contract = Contract(config)
            rows.append(("versions", ", ".join(map(str, served))))
            rows.append(("platform", config.platform or config.backend))
            for kind, ports in (("input", contract.inputs), ("output", contract.outputs)):
                rows += [
                    (kind, f"{port.name} {port.datatype} {format_shape(port.shape)}")
                    for port in ports.values()
                ]
            rows += batching_of(config).items()
        notes = [text for text in (self.reason, *self.notices) if text]
        return Table([self.name, self.state], rows, notes=notes)


class LiveLog(Log):
    """A `Log` that shows itself in a notebook as a live panel."""

    def __init__(self, model: Model) -> None:
        super().__init__(model._core, model._endpoint, model.name)
        self._model = model

    def _repr_mimebundle_(self, **options: Any) -> Any:
        from workbench._notebook.panels import LogPanel

        data, metadata = LogPanel(self._model)._repr_mimebundle_(**options) or ({}, {})
        return data | {"text/plain": repr(self), "text/html": self._repr_html_()}, metadata


def _curve(cost: Cost, subject: MeasuredModel) -> CostCurve | None:
    if cost is not None and subject.steps:
        raise RequestError("one cost curve cannot stand for an ensemble's steps; leave out cost")
    return cost if isinstance(cost, CostCurve | None) else CostCurve(cost)


def _as_text(config: object) -> str:
    if not isinstance(config, str):
        raise RequestError(
            f"give the config as text, as config_text has it, not as a {type(config).__name__}"
        )
    return config


def _sentence(message: str) -> str:
    if message.startswith("the "):  # any other first word may be a field's name
        message = "T" + message[1:]
    return message.removesuffix(".") + "."
