"""The simulator panel: predict, measure, step through or tune a config, then apply it."""

import contextlib
from functools import partial
from time import perf_counter_ns
from typing import TYPE_CHECKING

from workbench._base.display import Table
from workbench._base.errors import RequestError, WorkbenchError
from workbench._lab.recording import Recording, recording_from_trace
from workbench._lab.simulation.costs import CostCurve
from workbench._lab.simulation.measurement_cache import Preparation
from workbench._lab.simulation.simulator import Prediction, Simulator
from workbench._notebook.panels import assets
from workbench._notebook.panels.cost import describe_cost, parse_cost
from workbench._notebook.panels.forecast import Forecast
from workbench._notebook.panels.panel import ModelPanel, State, explain
from workbench._notebook.panels.panel_load import loads_paused, undisturbed
from workbench._notebook.panels.stepper import Lesson, edited
from workbench._notebook.panels.tuner import Search

if TYPE_CHECKING:
    from workbench._api import Model
    from workbench._api.model import Cost, Shapes
    from workbench._lab.load.inputs import Inputs

# Measuring a replay takes as long as the traffic did.
_REPLAYED_SECONDS = 10
_REPLAYED_REQUESTS = 5000


class SimulatorPanel(ModelPanel):
    """Measures the model when it is first seen. Only Apply changes what is served."""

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
        self._forecast: Forecast | None = None
        self._refusal: str | None = None  # why there is no forecast
        self._lesson: Lesson | None = None
        self._search: Search | None = None
        super().__init__(model)

    @property
    def prediction(self) -> Prediction | None:
        """The one for the sliders as they stand."""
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
        if not (self._simulator and self._lesson):
            return state
        settings = self._lesson.stepper.settings
        return state | {
            "choices": self._choices,
            "settings": settings,
            "changed": settings != self._served,
            "typed": self._simulator.from_given_cost,
            "cost": describe_cost(self._simulator.curve),
            "forecast": self._forecast and self._forecast.describe(),
            "refusal": self._refusal,
            "lesson": self._lesson.describe(),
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
            self._preparation = start() if calibrated else undisturbed(self._model._server, start)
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
        self._lesson = Lesson(partial(simulator.stepper, **self._edits))
        self._predict()

    def _predict(self) -> None:
        assert self._simulator
        before, self._forecast, self._refusal = self._forecast, None, None
        try:
            prediction = self._simulator.simulate(**self._traffic(), **self._edits)
            assert isinstance(prediction, Prediction)
            self._forecast = Forecast(prediction, self._simulator)
        except WorkbenchError as error:
            self._refusal = explain(error)
        if before:
            before.give_way_to(self._forecast)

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
            if not (self._simulator and self._lesson):
                return
            self._choices = self._choices | choices
            if choices.get("kind") == "recorded":
                self._replay = self._latest_traffic()
            if settings:
                edits = edited(self._edits, settings, self._lesson.stepper.settings)
                self._lesson = Lesson(partial(self._simulator.stepper, **edits))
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
            if self._lesson:
                self._lesson.move(name, arguments)

    def _on_tune(self, p99_ms: float) -> None:
        if self._choices["kind"] == "recorded":
            raise RequestError("The tuner takes clients or a rate, so choose other traffic.")
        with self._lock:
            self._on_stop_tuning()
            options = self._traffic() | self._samples
            start = partial(self._model.tune, p99_ms=p99_ms, cost=self._cost, **options)
            self._search = Search(undisturbed(self._model._server, start))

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
