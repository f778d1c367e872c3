"""A model on a running server."""

import contextlib
import difflib
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from time import perf_counter
from typing import TYPE_CHECKING, Any, Unpack

from workbench._api import probing
from workbench._base.display import ShownAsTable, Table
from workbench._base.errors import RequestError, UnavailableError, WorkbenchError
from workbench._base.ranges import number
from workbench._debug.log import Capture, Log
from workbench._debug.probe import Probe
from workbench._lab.explanation import Explanation
from workbench._lab.load.inputs import Inputs
from workbench._lab.load.jobs import Benchmark, BenchmarkOptions, Load, LoadOptions
from workbench._lab.load.runner import LocalServer
from workbench._lab.recording import Recording, recording_from_trace
from workbench._lab.run import RunHistory, Runs
from workbench._lab.simulation.costs import CostCurve
from workbench._lab.simulation.measured_model import MeasuredModel
from workbench._lab.simulation.measurement_cache import MeasurementCache, Preparation
from workbench._lab.simulation.scenarios import cases_of, traffic_of
from workbench._lab.simulation.simulator import Prediction, Predictions, Simulator
from workbench._lab.simulation.stepping import Stepper
from workbench._lab.simulation.tuning import ConfigEditor, Tuner
from workbench._models.doctor import Depth, Report
from workbench._server import Activity, Applied, ModelStatus, ServedModel, ServerCore
from workbench._triton.client import InferResult, describe, version_number
from workbench._triton.config import Finding, batching_of
from workbench._triton.config.contract import Contract
from workbench._triton.tensors import format_shape

if TYPE_CHECKING:
    from workbench._api.server import Server

Shapes = Mapping[str, Sequence[int]] | None
Cost = CostCurve | Mapping[int, float] | None


@dataclass(frozen=True, repr=False)
class Change(ShownAsTable):
    """A config change that was applied.

    `summary` says what is served differently, `diff` is a unified diff of config.pbtxt, `seconds`
    is how long the change took, and `warnings` are the findings that did not stop it.
    """

    summary: str
    diff: str
    seconds: float
    warnings: list[Finding]

    def _table(self) -> Table:
        warnings = [
            f"Warning{f' (line {each.line})' if each.line else ''}: {each.message}"
            for each in self.warnings
        ]
        headline = f"Applied in {self.seconds * 1000:.0f} ms: {self.summary}"
        return Table([], [], headline, warnings, self.diff)


class Model(ShownAsTable):
    """Made by `server[name]`. It follows the name through new versions and reloads."""

    def __init__(self, server: "Server", name: str) -> None:
        self._server, self._endpoint, self._name = server, server._endpoint, name

    # State

    @property
    def name(self) -> str:
        return self._name

    @property
    def state(self) -> str:
        """READY, LOADING, UNLOADING or UNAVAILABLE."""
        return "UNAVAILABLE" if self._server._why_ended else self._status().state

    @property
    def reason(self) -> str:
        """Why it is unavailable, or why its last load failed."""
        return self._server._why_ended or self._status().reason

    @property
    def versions(self) -> list[int]:
        """Those being served."""
        return [] if self._server._why_ended else list(self._status().configs)

    @property
    def notices(self) -> list[str]:
        """Where what runs differs from the config, and what the last export or build did."""
        status, exported = self._status(), self._server._export_notes.get(self.name, [])
        return [*exported, *status.notes, *(_sentence(each.message) for each in status.warnings)]

    @property
    def config(self) -> dict[str, Any]:
        """The config being served, completed, as the protocol gives it."""
        return self._server._describer.config(self.name)

    @property
    def config_text(self) -> str:
        """config.pbtxt as it is on disk."""
        return self._core.folder(self.name).read_config() or ""

    def metadata(self) -> dict[str, Any]:
        return self._server._describer.metadata(self.name)

    def statistics(self) -> dict[str, Any]:
        """The protocol's statistics: `model_stats` has an entry for each version served."""
        return self._server._describer.statistics(self.name)

    # Calling and changing it

    def infer(
        self,
        inputs: Mapping[str, Any] | Any,
        *,
        version: int | None = None,
        protocol: str = "http",
    ) -> InferResult:
        """Send one real request: an array, a dict of arrays by input name, or a data frame."""
        server, chosen = self._server, version_number(version)
        if server._is_inherited:
            contract = describe(server._client, self.name, version).contract
        else:
            contract = self._served(chosen).contract
        tensors = contract.to_tensors(inputs)
        try:
            return server._client.infer(self.name, tensors, version=version, protocol=protocol)
        except UnavailableError:
            if server._process and not server._is_inherited:
                self._core.urls()  # raises the cause, if the process has ended
            raise

    def check(self, text: str) -> list[Finding]:
        """The errors and warnings that applying this config would give. It changes nothing."""
        return self._core.check(self.name, _as_text(text))

    def apply(self, text: str, *, base: str | None = None, overwrite: bool = False) -> Change:
        """Serve this config and save it as config.pbtxt, dropping no request.

        A bad config changes neither. Unless `overwrite` is set, the file must still read as
        `base`, the text that was edited; by default that is what the server last read.
        """
        self._wait_until_loaded()
        text, started = _as_text(text), perf_counter()
        return _change(self._core.apply(self.name, text, base, overwrite), started)

    def configure(
        self,
        *,
        max_queue_delay_microseconds: int | None = None,
        preferred_batch_size: Sequence[int] | None = None,
        max_batch_size: int | None = None,
        instance_count: int | None = None,
    ) -> Change:
        """Change batching settings in config.pbtxt, keeping its comments, and apply it."""
        self._wait_until_loaded()
        settings = {
            "max_queue_delay_microseconds": max_queue_delay_microseconds,
            "preferred_batch_size": preferred_batch_size,
            "max_batch_size": max_batch_size,
            "instance_count": instance_count,
        }
        started = perf_counter()
        return _change(self._core.configure(self.name, settings), started)

    # Measuring

    def activity(self, seconds: float = 60) -> Activity:
        """Throughput, latency and batch sizes over the last `seconds`, up to 600."""
        return self._core.activity(self.name, checked_seconds(seconds))

    def trace(self) -> Recording:
        """The last 20,000 requests that succeeded, from any client, and their batches."""
        return recording_from_trace(self.name, self._core.trace(self.name))

    def explain(self) -> Explanation:
        """What shaped the latest traffic, and what to try."""
        return self.trace().explain()

    def start_load(self, concurrency: int | None = None, **options: Unpack[LoadOptions]) -> Load:
        """Send requests from another process until `.stop()`, or for `seconds`."""
        self._wait_until_loaded()
        load = Load(
            self._endpoint,
            self.name,
            concurrency=concurrency,
            _local=LocalServer(self._core, self.name),
            **options,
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
            _local=LocalServer(self._core, self.name),
            _keep=self._shelf.add,
            **options,
        )
        self._server._jobs.add(benchmark)
        return benchmark

    @property
    def runs(self) -> Runs:
        """The last 100 runs of this model's benchmarks, each under its name or its batching."""
        return self._shelf.runs

    # Predicting

    def cost_curve(self, *, inputs: Inputs = None, shapes: Shapes = None) -> CostCurve:
        """Time batches of each size on a private instance, in a second or two.

        `inputs` and `shapes` are as for `benchmark`. Later predictions rest on the latest curve.
        """
        return self._study.curve(self._subject(inputs, shapes), threading.Event(), fresh=True)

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
        cost: Cost = None,
        inputs: Inputs = None,
        shapes: Shapes = None,
        seed: int = 0,
        requests: int | None = None,
    ) -> Prediction | Predictions:
        """Predict what HTTP clients that send binary tensors would get. It changes nothing.

        The traffic is as for `start_load`, or a recording to replay. Settings that are left out
        stay as they are served. Lists give a prediction for each combination. `cost` stands in for
        the model's own, and `requests` is how many to simulate. The first call measures the model
        and the server for a few seconds.
        """
        subject = self._subject(inputs, shapes)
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
        )
        return self._preparation(subject, cost).result().predict(cases)

    def stepper(
        self, *, cost: Cost = None, inputs: Inputs = None, shapes: Shapes = None, **settings: Any
    ) -> Stepper:
        """This model's batcher by hand, under any of the settings that `configure` takes."""
        subject = self._subject(inputs, shapes)
        setup = subject.base_config.changed(settings)
        curve = _curve(cost) or self._study.curve(subject, threading.Event(), fresh=False)
        return Stepper(self.name, setup, curve)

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
        """Search for the best config whose p99 latency is within the budget, in under a minute.

        The best has the most throughput or, at a fixed `rate`, the lowest p99. Nothing changes
        until `.result().apply()`. With a `cost` in place of the model's own, nothing is measured.
        """
        budget = number("p99_ms", p99_ms, 0.001, 3_600_000)
        if not isinstance(arrivals, str | None):
            raise RequestError("tune takes 'poisson', 'even' or 'bursty' as arrivals, with a rate")
        traffic = traffic_of(concurrency, rate, arrivals, seed)
        prepare = partial(self._prepare, self._subject(inputs, shapes), _curve(cost))
        editor = ConfigEditor(diff_of, lambda text, base: self.apply(text, base=base))
        tuner = Tuner(prepare, traffic, budget, editor)
        self._server._jobs.add(tuner)
        return tuner

    # Finding faults

    def doctor(self) -> Report:
        """What is wrong with the model as it is stored. The report's `fix()` mends and loads it."""
        self._wait_until_loaded()
        folder = self._core.folder(self.name)
        return Report(self._core, [folder], self._depth_to_check, self._load_mended)._run()

    def probe(
        self,
        inputs: Mapping[str, Any] | Any = None,
        *,
        version: int | None = None,
        shape: Mapping[str, Sequence[int]] | Sequence[int] | None = None,
        pixels: Mapping[str, str] | str | None = None,
        seed: int = 0,
    ) -> Probe:
        """Send one request and show all that comes of it; for an ensemble, each step.

        An input is an array, a list, text, typed values, a Pillow image, or a file as a `Path` or
        as bytes. A required input that is left out is random, as is any that is None. `shape`
        sizes variable axes, and `pixels` is an image's range: "0..1", "0..255", "-1..1" or
        "imagenet". With several inputs, give these three as dicts by name. An error from the
        server is not raised: it is the result's `error`.
        """
        served = self._served(version_number(version))
        outputs = list(served.contract.outputs)
        probe = Probe(self.name, served.version, {}, [], self._endpoint, served.labels, outputs)
        probing.fill(probe, served.contract, inputs, shape, pixels, seed)
        if served.steps:
            probing.follow(probe, self._core, served)
        else:
            probing.send(probe, self._server._client)
        return probe

    def logs(self) -> "ModelLog":
        """The model's `lines` of output, its last `requests` and `failures`, and its `load_error`.

        Alone in a cell, it is a live panel.
        """
        return ModelLog(self)

    def debug(self, capture: Capture | int | None = None, *, step: bool = False) -> None:
        """Run a kept batch again under the debugger, in a private copy of the model's code.

        It stops where the model fails, at each `breakpoint()` and, with `step`, at the first line
        of `execute`. `capture` is a request from `logs()` or a batch's number. Left out, it is the
        load if that failed, else the last batch that failed, else the last batch.
        """
        from workbench._debug.replay import debug  # pdb is slow to import

        self._wait_until_loaded()
        debug(self._core, self.logs(), capture, step)

    # Panels. Each is imported when it is asked for.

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

    def editor(self) -> Any:
        from workbench._notebook.panels import ConfigPanel

        return ConfigPanel(self)

    def simulator(self, *, cost: Cost = None, inputs: Inputs = None, shapes: Shapes = None) -> Any:
        """A panel over `simulate`, `stepper` and `tune`, whose arguments these are."""
        from workbench._notebook.panels import SimulatorPanel

        return SimulatorPanel(self, cost, inputs, shapes)

    def stepper_panel(
        self, *, cost: Cost = None, inputs: Inputs = None, shapes: Shapes = None, **settings: Any
    ) -> Any:
        """`stepper` as a picture with buttons."""
        from workbench._notebook.panels import StepperPanel

        make = partial(self.stepper, cost=cost, inputs=inputs, shapes=shapes)
        return StepperPanel(make, settings)

    def timeline(self) -> Any:
        """A live panel that draws each request flowing into its batch."""
        from workbench._notebook.panels import TimelinePanel

        return TimelinePanel(self)

    # Private

    @property
    def _core(self) -> ServerCore:
        return self._server._core

    def _status(self) -> ModelStatus:
        return self._core.status(self.name)

    def _served(self, version: int | None) -> ServedModel:
        self._wait_until_loaded()
        return self._core.served(self.name, version)

    def _wait_until_loaded(self) -> None:
        """`%workbench` shows the app first, so the next cell may run while models load."""
        self._server._check_running()
        if not self._server._has_started() and self._status().state == "LOADING":
            self._server._wait_until_started()

    def _depth_to_check(self) -> Depth:
        """Files that are being served have been through the rest of a load already."""
        return Depth.PLAN if self._core.serves_stored_files(self.name) else Depth.LOAD

    def _load_mended(self) -> None:
        if self._server.running and ((status := self._status()).configs or status.error):
            with contextlib.suppress(WorkbenchError):  # the next report gives the cause
                self._core.load(self.name)

    def _simulator(
        self, cost: Cost = None, inputs: Inputs = None, shapes: Shapes = None
    ) -> Preparation:
        """For views, which cannot wait for the first measurement."""
        return self._preparation(self._subject(inputs, shapes), cost)

    def _is_calibrated(self, inputs: Inputs = None, shapes: Shapes = None) -> bool:
        return self._study.is_ready_for(self._subject(inputs, shapes))

    @property
    def _study(self) -> MeasurementCache:
        return self._server._studies.setdefault(self.name, MeasurementCache())

    def _subject(self, inputs: Inputs, shapes: Shapes) -> MeasuredModel:
        self._wait_until_loaded()
        return MeasuredModel(self._core, self.name, inputs, shapes)

    def _preparation(self, subject: MeasuredModel, cost: Cost) -> Preparation:
        preparation = Preparation(partial(self._prepare, subject, _curve(cost)))
        self._server._jobs.add(preparation)
        return preparation

    def _prepare(
        self,
        subject: MeasuredModel,
        cost: CostCurve | None,
        stopping: threading.Event,
        advanced: Callable[[float], None],
    ) -> Simulator:
        simulator = self._study.simulator(subject, cost, stopping, advanced)
        return replace(simulator, register_job=self._adopt)

    def _adopt(self, job: Any) -> None:
        self._server._jobs.add(job)

    @property
    def _shelf(self) -> RunHistory:
        return self._server._shelves.setdefault(self.name, RunHistory())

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


class ModelLog(Log):
    """In a notebook it shows itself as a live panel."""

    def __init__(self, model: Model) -> None:
        super().__init__(model._core, model._endpoint, model.name)
        self._model = model

    def _repr_mimebundle_(self, **options: Any) -> Any:
        from workbench._notebook.panels import LogPanel

        data, metadata = LogPanel(self._model)._repr_mimebundle_(**options) or ({}, {})
        return data | self._forms(), metadata


def _change(applied: Applied, started: float) -> Change:
    summary = applied.summary or "what is served did not change"
    diff = diff_of(applied.before, applied.after)
    return Change(summary, diff, perf_counter() - started, applied.warnings)


def _curve(cost: Cost) -> CostCurve | None:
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


def diff_of(before: str, after: str) -> str:
    lines = difflib.unified_diff(
        before.splitlines(), after.splitlines(), "config.pbtxt", "config.pbtxt", n=1, lineterm=""
    )
    return "\n".join(lines)


def checked_seconds(seconds: object) -> float:
    if not (isinstance(seconds, Real) and float(seconds) > 0):
        raise RequestError(f"seconds must be more than 0, got {seconds!r}")
    return float(seconds)
