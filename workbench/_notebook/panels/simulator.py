"""The simulator panel: predict, measure, step through or tune a config, then apply it."""

import base64
import contextlib
from functools import partial
from time import perf_counter_ns
from typing import TYPE_CHECKING

import numpy as np

from workbench._base.display import Table
from workbench._base.errors import CancelledError, RequestError, WorkbenchError
from workbench._lab.recording import Batches, Recording, Requests, recording_from_trace
from workbench._lab.run import Run
from workbench._lab.simulation.costs import CostCurve
from workbench._lab.simulation.measurement_cache import Preparation
from workbench._lab.simulation.simulator import Measurement, Prediction, Simulator
from workbench._notebook.panels import assets
from workbench._notebook.panels.cost import describe_cost, parse_cost
from workbench._notebook.panels.panel import ModelPanel, State, explain
from workbench._notebook.panels.panel_load import loads_paused, with_loads_paused
from workbench._notebook.panels.stepper import UndoableStepper, edited
from workbench._notebook.panels.timeline import pack
from workbench._notebook.panels.tuner import TuningView

if TYPE_CHECKING:
    from workbench._api import Model, Server
    from workbench._api.model import Cost, Shapes
    from workbench._lab.load.inputs import Inputs

# Measuring a replay takes as long as the traffic did.
_REPLAYED_SECONDS = 10
_REPLAYED_REQUESTS = 5000

_DRAWN_REQUESTS = 600


class PredictionView:
    """What the page shows of one prediction, and of the measurement that checks it."""

    def __init__(self, prediction: Prediction, simulator: Simulator) -> None:
        self.prediction = prediction
        self._key = prediction.settings, prediction.traffic, simulator.curve
        self._predicted = _figures(prediction, prediction.overloaded)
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
        self._edits: State = {}  # where the sliders differ from what is served
        self._replay: Recording | None = None
        self._prepared_for: object = None
        self._preparation: Preparation | None = None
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
        settings = self._undoable.stepper.settings
        return state | {
            "choices": self._choices,
            "settings": settings,
            "changed": settings != self._served,
            "typed": self._simulator.from_given_cost,
            "cost": describe_cost(self._simulator.curve),
            "forecast": self._forecast and self._forecast.describe(),
            "refusal": self._prediction_error,
            "lesson": self._undoable.describe(),
            "search": self._search and self._search.describe(),
            "plotly": assets.plotly_reference(),
        }

    def _follow(self) -> None:
        """Keep up with what is served. A change of batching alone needs no new measurement."""
        model = self._model
        files = model._core.served(model.name).source.fingerprint
        served = model.versions, model.config, files
        if served != self._prepared_for:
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
        served = simulator.stepper().settings
        if served != self._served:
            self._edits = {}
        self._simulator, self._served = simulator, served
        self._undoable = UndoableStepper(partial(simulator.stepper, **self._edits))
        self._predict()

    def _predict(self) -> None:
        assert self._simulator
        before, self._forecast, self._prediction_error = self._forecast, None, None
        try:
            prediction = self._simulator.simulate(**self._traffic(), **self._edits)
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
            if settings:
                edits = edited(self._edits, settings, self._undoable.stepper.settings)
                self._undoable = UndoableStepper(partial(self._simulator.stepper, **edits))
                self._edits = edits
            if settings or choices.keys() - {"mode"}:
                self._predict()
            self._refresh()

    def _on_revert(self) -> None:
        with self._lock:
            self._edits = {}
            if self._simulator:
                self._adopt(self._simulator)

    def _on_apply(self) -> str:
        return self._model.configure(**self._edits).summary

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


def _figures(source: Prediction | Run, overloaded: bool) -> State:
    # In an overload the middle's requests wait behind batches that are not drawn with them.
    drawn = source.recording and _excerpt(source.recording, from_start=overloaded)
    return {
        "throughput": source.throughput,
        **source.latency_ms,
        "mean_batch_size": source.mean_batch_size,
        "errors": source.errors,
        "marks": source.marks,
        "notices": source.notices,
        "timeline": base64.b64encode(pack(drawn)).decode() if drawn else None,
    }


def _excerpt(recording: Recording, from_start: bool) -> Recording:
    """Whole batches, usually from the middle, few enough to send at each move of a slider."""
    requests, batches = recording._requests, recording._batches
    count = len(batches.rows)
    wanted = min(count, max(12, count * _DRAWN_REQUESTS // len(recording)))
    first = 0 if from_start else (count - wanted) // 2
    kept = np.flatnonzero((requests.batch >= first) & (requests.batch < first + wanted))
    return Recording(
        recording.model,
        Requests(*(column[kept] for column in requests._replace(batch=requests.batch - first))),
        Batches(*(column[first : first + wanted] for column in batches)),
        recording._periods,
        recording._instances,
        shapes=recording._shapes,
        simulated=recording.simulated,
    )
