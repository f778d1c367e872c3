"""The simulator panel: predict, measure, step through or tune a config, then apply it."""

import base64
import contextlib
from dataclasses import asdict
from functools import partial
from time import perf_counter_ns
from typing import TYPE_CHECKING

from workbench._base.display import Table
from workbench._base.errors import CancelledError, RequestError, WorkbenchError
from workbench._lab.recording import (
    Recording,
    recording_from_trace,
)
from workbench._lab.run import Run
from workbench._lab.simulation.costs import CostCurve
from workbench._lab.simulation.measurement_cache import Preparation
from workbench._lab.simulation.scenarios import SETTINGS, ConfigVariant
from workbench._lab.simulation.simulator import Measurement, Prediction, Simulator
from workbench._notebook.panels import assets
from workbench._notebook.panels.cost import describe_cost, parse_cost
from workbench._notebook.panels.panel import ModelPanel, State, explain, panel_notices
from workbench._notebook.panels.panel_load import loads_paused, with_loads_paused
from workbench._notebook.panels.stepper import UndoableStepper, fitting
from workbench._notebook.panels.timeline import pack
from workbench._notebook.panels.tuner import TuningView

if TYPE_CHECKING:
    from workbench._api import Model, Server
    from workbench._api.model import Cost, Shapes
    from workbench._lab.load.inputs import Inputs
    from workbench._server import ServerCore

# Measuring a replay takes as long as the traffic did.
_REPLAYED_SECONDS = 10
_REPLAYED_REQUESTS = 5000

_DRAWN_REQUESTS = 600


class PredictionView:
    """What the page shows of one prediction, and of the measurement that checks it."""

    def __init__(self, prediction: Prediction, simulator: Simulator) -> None:
        self.prediction = prediction
        self._key = prediction.settings, prediction.traffic, simulator.curves
        self._predicted = _figures(prediction, prediction.overloaded)
        self._predicted["ranges"] = prediction.ranges
        self._measurement: Measurement | None = None
        self._measured: State | None = None

    def measure(self, server: "Server") -> None:
        if not self._measurement or self._measurement.done:
            self._measurement, self._measured = (
                with_loads_paused(server, self.prediction.measure),
                None,
            )

    def hand_over_to(self, other: "PredictionView | None") -> None:
        """Pass the measurement on if `other` predicts the same case, and otherwise stop it."""
        if other and other._key == self._key:
            other._measurement = self._measurement
        elif self._measurement:
            self._measurement.stop()

    def describe(self) -> State:
        state: State = {
            "predicted": self._predicted,
            "traffic": str(self.prediction.traffic),
            "overloaded": self.prediction.overloaded,
            "supposed": bool(self.prediction._why_not_measurable),
        }
        if not (measurement := self._measurement):
            return state
        if not measurement.done:
            return state | {"progress": measurement.progress}
        if error := measurement.error:
            return (
                state if isinstance(error, CancelledError) else state | {"failure": explain(error)}
            )
        if self._measured is None:
            comparison = measurement.result()
            figures = _figures(comparison.measured, self.prediction.overloaded)
            self._measured = figures | {"error": comparison.error}
        return state | {"measured": self._measured}


class SimulatorPanel(ModelPanel):
    """Sliders for predictions. It measures the model when first seen; only Apply changes it."""

    _refresh_seconds = 0.25

    def __init__(
        self, model: "Model", cost: "Cost" = None, inputs: "Inputs" = None, shapes: "Shapes" = None
    ) -> None:
        self._cost = cost if isinstance(cost, CostCurve | None) else CostCurve(cost)
        self._samples: State = {"inputs": inputs, "shapes": shapes}
        self._choices: State = {"mode": "predict", "kind": "clients", "clients": 16, "rate": 500}
        # Where the sliders differ from what is served: by model for an ensemble, else under "".
        self._edits: dict[str, State] = {}
        self._step = ""  # whose sliders are shown
        self._variant: ConfigVariant | None = None
        self._applied: tuple[str, list[str | None]] = "", []  # a summary, and what was then served
        self._replay: Recording | None = None
        self._prepared_for: object = None
        self._preparation: Preparation[Simulator] | None = None
        self._simulator: Simulator | None = None
        self._served: State = {}
        self._failure: str | None = None  # of the preparation
        self._forecast: PredictionView | None = None
        self._prediction_error: str | None = None  # why there is no forecast
        self._undoable: UndoableStepper | None = None
        self._search: TuningView | None = None
        super().__init__(model)

    @property
    def prediction(self) -> Prediction | None:
        """The `Prediction` for the sliders as they stand, or None if there is none yet."""
        return self._forecast.prediction if self._forecast else None

    def _describe(self) -> State:
        status = self._status()
        if status["state"] == "READY" and self._watched:
            self._follow()
        state = {
            "model": status,
            "progress": self._preparation and self._preparation.progress,
            "failure": self._failure,
        }
        if not (self._simulator and self._undoable):
            return state
        assert self._variant
        simulator, variant = self._simulator, self._variant
        curve = simulator.curves[self._step] if self._step else simulator.curve
        supposed = variant.supposed or any(m.pad_to is not None for m in variant.models.values())
        summary, texts = self._applied
        return state | {
            "choices": self._choices | {"step": self._step},
            "steps": list(simulator.curves) if variant.steps else [],
            "settings": self._undoable.settings,
            "longest": max(curve.by_length, default=0) if self._can_pad() else 0,
            "changed": variant.settings != self._served,
            "supposed": supposed,
            "applied": summary if texts == self._served_texts() else "",
            "typed": simulator.from_given_cost,
            "cost": describe_cost(curve) | {"notes": panel_notices(curve._table().notes)},
            "forecast": self._forecast and self._forecast.describe(),
            "refusal": self._prediction_error,
            "lesson": self._undoable.describe(),
            "search": self._search and self._search.describe(),
            "plotly": assets.plotly_reference(),
        }

    def _can_pad(self) -> bool:
        config = self._undoable and self._undoable.stepper._variant.config
        return bool(config and config.max_batch_size and any(-1 in t.dims for t in config.input))

    def _served_texts(self) -> list[str | None]:
        names = [self._model.name, *(self._simulator.curves if self._simulator else ())]
        return [self._model._core.served_text(name) for name in names]

    def _follow(self) -> None:
        """Keep up with what is served. A change of batching alone needs no new measurement."""
        model = self._model
        served = _sources(model._core, model.name)
        settled = not self._preparation and self._simulator
        if served != self._prepared_for or (settled and settled.callees_have_changed()):
            self._prepared_for = served
            self._prepare()
        if self._preparation and self._preparation.done:
            preparation, self._preparation = self._preparation, None
            try:
                self._adopt(preparation.result())
            except Exception as error:
                self._simulator, self._failure = None, explain(error)

    def _prepare(self) -> None:
        self._failure = None
        try:
            start = partial(self._model._simulator, self._cost, **self._samples)
            calibrated = self._model._is_calibrated(**self._samples)
            self._preparation = (
                start() if calibrated else with_loads_paused(self._model._server, start)
            )
        except WorkbenchError as error:
            self._preparation, self._simulator, self._failure = None, None, explain(error)

    def _prepare_and_wait(self) -> None:
        with self._lock:
            self._prepare()
            preparation = self._preparation
        if preparation:
            with contextlib.suppress(Exception):  # _follow reports it
                preparation.result()

    def _adopt(self, simulator: Simulator) -> None:
        served = simulator.base_config.changed({}).settings
        if served != self._served:
            self._edits = {}
        self._simulator, self._served, self._undoable = simulator, served, None
        if not simulator.base_config.steps:
            self._step = ""
        elif self._step not in simulator.curves:
            self._step = max(simulator.curves, key=lambda name: simulator.curves[name](1))
        self._edit({})
        self._predict()

    def _edit(self, change: State) -> None:
        """Change the settings of the model that is shown. If they are refused, nothing changes."""
        assert self._simulator
        edits = self._edits | {self._step: self._edits.get(self._step, {}) | change}
        self._variant = self._simulator.base_config.changed(_as_arguments(edits))
        make = partial(self._simulator.stepper, self._step, **fitting(edits[self._step]))
        before = self._undoable
        self._undoable = before.changed(make, change) if before else UndoableStepper(make)
        self._edits = edits

    def _predict(self) -> None:
        assert self._simulator
        before, self._forecast, self._prediction_error = self._forecast, None, None
        try:
            prediction = self._simulator.simulate(**self._traffic(), **_as_arguments(self._edits))
            assert isinstance(prediction, Prediction)
            self._forecast = PredictionView(prediction, self._simulator)
        except WorkbenchError as error:
            self._prediction_error = explain(error)
        if before:
            before.hand_over_to(self._forecast)

    def _traffic(self) -> State:
        kind = self._choices["kind"]
        if kind == "clients":
            return {"concurrency": self._choices["clients"]}
        if kind != "recorded":
            return {"rate": self._choices["rate"], "arrivals": kind}
        if not self._replay:
            raise RequestError(
                f"{self._model.name} has had no traffic to replay. Send some from any client, "
                "then press Take the latest."
            )
        return {"arrivals": self._replay}

    def _latest_traffic(self) -> Recording:
        core, name = self._model._core, self._model.name
        since = (core.last_batch_ns(name, perf_counter_ns()) or 0) - _REPLAYED_SECONDS * 10**9
        return recording_from_trace(name, core.trace(name, since, most=_REPLAYED_REQUESTS))

    def _on_choose(self, choices: State, settings: State) -> None:
        with self._lock:
            if not (self._simulator and self._undoable):
                return
            self._choices = self._choices | choices
            if choices.get("kind") == "recorded":
                self._replay = self._latest_traffic()
            self._step = choices.get("step", self._step)
            if settings or "step" in choices:
                self._edit(settings)
            if settings or choices.keys() - {"mode", "step"}:
                self._predict()
            self._refresh()

    def _on_revert(self) -> None:
        with self._lock:
            self._edits = {}
            if self._simulator:
                self._adopt(self._simulator)

    def _on_apply(self) -> None:
        assert self._simulator and self._variant
        if bases := self._simulator.base_config.steps:
            edits = {
                name: (each.text, bases[name].text) for name, each in self._variant.steps.items()
            }
            change = self._model._apply_edits(edits)
        else:
            settings, served = _as_arguments(self._edits), self._variant.settings
            # A setting that this kind of batching does not have is None.
            given = {name: settings.get(name) for name in SETTINGS if served[name] is not None}
            change = self._model.configure(**given)
        self._applied = change.summary, self._served_texts()

    def _on_cost(self, text: str | None, slowdown: float = 1) -> None:
        """None goes back to the model's own cost."""
        self._cost = None if text is None else parse_cost(text, slowdown)
        self._prepare_and_wait()

    def _on_calibrate(self) -> None:
        with loads_paused(self._model._server):
            self._model.cost_curve(**self._samples)
            self._prepare_and_wait()

    def _on_measure(self) -> None:
        with self._lock:
            if self._forecast:
                self._forecast.measure(self._model._server)

    def _on_move(self, name: str, arguments: State) -> None:
        with self._lock:
            if self._undoable:
                self._undoable.move(name, arguments)

    def _on_tune(self, p99_ms: float) -> None:
        if self._choices["kind"] == "recorded":
            raise RequestError("The tuner takes clients or a rate, so choose other traffic.")
        if not p99_ms > 0:
            raise RequestError("The p99 budget must be more than 0 ms.")
        with self._lock:
            self._on_stop_tuning()
            options = self._traffic() | self._samples
            start = partial(self._model.tune, p99_ms=p99_ms, cost=self._cost, **options)
            self._search = TuningView(with_loads_paused(self._model._server, start))

    def _on_stop_tuning(self) -> None:
        if self._search:
            self._search.stop()

    def _on_apply_winner(self) -> None:
        if self._search:
            self._search.apply()

    def _table(self) -> Table:
        if self.prediction:
            return self.prediction._table()
        hint = self._failure or "model.simulate() gives its predictions as tables."
        return Table([], [], f"Simulator of {self._model.name}", [hint])


def _as_arguments(edits: dict[str, State]) -> State:
    if "" in edits:
        return fitting(edits[""])
    return {"steps": {name: fitting(each) for name, each in edits.items()}}


def _sources(core: "ServerCore", name: str, version: int | None = None) -> object:
    """What changes with the files or the config of a model, or of an ensemble's members."""
    served = core.served(name, version)
    members = [_sources(core, step.model, step.version) for step in served.steps]
    return served.version, served.config, served.source.fingerprint, members


def _figures(source: Prediction | Run, overloaded: bool) -> State:
    # In an overload the middle's requests wait behind batches that are not drawn with them.
    drawn = source.recording and _excerpt(source.recording, from_start=overloaded)
    return {
        "throughput": source.throughput,
        **source.latency_ms,
        "mean_batch_size": source.mean_batch_size,
        "responses_per_second": source.responses_per_second,
        "first_response": source.first_response_ms and source.first_response_ms["mean"],
        "steps": [asdict(step) for step in source.steps.values()],
        "padding": 100 * source.padding if isinstance(source, Prediction) else 0,
        "errors": source.errors,
        "marks": source.marks,
        "notices": panel_notices(source.notices),
        "timeline": base64.b64encode(pack(drawn)).decode() if drawn else None,
    }


def _excerpt(recording: Recording, from_start: bool) -> Recording:
    """Whole batches, usually from the middle, few enough to send at each move of a slider."""
    count = len(recording._batches.rows)
    steps = len(recording._pipeline.steps) if recording._pipeline else 1
    wanted = min(count, max(12, count * _DRAWN_REQUESTS // len(recording._requests.batch) // steps))
    first = 0 if from_start else (count - wanted) // 2
    return recording._excerpt(first, wanted)
