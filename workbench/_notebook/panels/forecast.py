"""What the simulator panel shows of one prediction, and of the measurement that checks it."""

import base64
from typing import TYPE_CHECKING

import numpy as np

from workbench._base.errors import CancelledError
from workbench._lab.recording import Batches, Recording, Requests
from workbench._lab.run import Run
from workbench._lab.simulation.simulator import Measurement, Prediction, Simulator
from workbench._notebook.panels.panel import State, explain
from workbench._notebook.panels.panel_load import undisturbed
from workbench._notebook.panels.timeline_data import pack

if TYPE_CHECKING:
    from workbench._api import Server

_DRAWN_REQUESTS = 600


class Forecast:
    """A prediction, and the measurement that checks it."""

    def __init__(self, prediction: Prediction, simulator: Simulator) -> None:
        self.prediction = prediction
        self._subject = prediction.settings, prediction.traffic, simulator.curve
        self._predicted = _figures(prediction, prediction.overloaded)
        self._measurement: Measurement | None = None
        self._measured: State | None = None

    def measure(self, server: "Server") -> None:
        if not self._measurement or self._measurement.done:
            self._measurement, self._measured = undisturbed(server, self.prediction.measure), None

    def give_way_to(self, other: "Forecast | None") -> None:
        """Apply makes the same prediction anew, and its measurement is still good."""
        if other and other._subject == self._subject:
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
