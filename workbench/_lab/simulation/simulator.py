"""A config, a cost and a server's overheads, from which predictions are made."""

import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

from workbench._base.errors import RequestError
from workbench._base.jobs import Job
from workbench._lab.simulation.cases import Case, cases_of
from workbench._lab.simulation.costs import CostCurve
from workbench._lab.simulation.engine import Kind
from workbench._lab.simulation.machine import Costs, Overheads
from workbench._lab.simulation.predictions import Measurement, Prediction, Predictions
from workbench._lab.simulation.setups import Setups
from workbench._lab.simulation.stepping import Stepper

if TYPE_CHECKING:
    from workbench._lab.simulation.measured_model import Subject

_PLAIN: Sequence[Kind] = ((1, (), 0),)


@dataclass(frozen=True)
class Simulator:
    setups: Setups
    curve: CostCurve
    costs: Costs
    overheads: Overheads
    subject: "Subject | None" = None
    typed: bool = True  # the cost is not the subject's own
    doubts: Sequence[str] = ()  # about the measurements behind it
    adopt: Callable[[Job[Any]], None] = lambda job: None  # so that jobs end with the server

    @classmethod
    def ideal(cls, curve: CostCurve) -> "Simulator":
        return cls(Setups.plain(max(curve.ms)), curve, Costs.typed(curve), Overheads())

    @property
    def name(self) -> str:
        if self.subject and not self.typed:
            return self.subject.name
        return self.curve._name

    @property
    def kinds(self) -> Sequence[Kind]:
        return self.subject.kinds if self.subject else _PLAIN

    def simulate(self, concurrency: Any = None, **options: Any) -> Prediction | Predictions:
        return self.predict(cases_of(self.setups, self.kinds, concurrency, **options))

    def predict(self, cases: Case | list[Case]) -> Prediction | Predictions:
        with self.collections_held():
            if isinstance(cases, list):
                return Predictions(Prediction(self, *case) for case in cases)
            return Prediction(self, *cases)

    def collections_held(self) -> AbstractContextManager[None]:
        return self.subject.collections_held() if self.subject else nullcontext()

    def stepper(self, **settings: Any) -> Stepper:
        return Stepper(self.name, self.setups.changed(settings), self.curve)

    def notices(self, largest_batch: int) -> list[str]:
        notices = list(self.doubts)
        if self.typed:
            server = "this server's overheads" if self.subject else "a server with no overheads"
            notices.append(f"Simulated from {self.name} and {server}; no device ran this.")
        if largest_batch > (known := max(self.curve.ms)):
            notices.append(f"The cost of batches above {known} is extrapolated.")
        return notices

    def measurable(self) -> "Subject":
        if self.typed or not self.subject:
            raise RequestError(
                "this was predicted from a given cost curve, which no model here has; "
                "to measure, call simulate on a model and leave out cost"
            )
        return self.subject

    def measure(self, prediction: Prediction, seconds: float | None) -> Measurement:
        self.measurable()
        measurement = Measurement(prediction, seconds)
        self.adopt(measurement)
        return measurement


# Makes a simulator, unless the event is set first, and reports its progress from 0 to 1.
Prepare: TypeAlias = Callable[[threading.Event, Callable[[float], None]], Simulator]
