"""The part of `Model` that predicts what another config would do."""

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from workbench._api.handle import ModelHandle
from workbench._api.results import diff_of
from workbench._errors import RequestError
from workbench._lab.load.inputs import Inputs
from workbench._lab.recording import Recording
from workbench._lab.simulation.cases import cases_of, traffic_of
from workbench._lab.simulation.costs import CostCurve
from workbench._lab.simulation.predictions import Prediction, Predictions
from workbench._lab.simulation.simulator import Simulator
from workbench._lab.simulation.stepping import Stepper
from workbench._lab.simulation.study import Preparation, Study
from workbench._lab.simulation.subject import Subject
from workbench._lab.simulation.tuning import Editor, Tuner
from workbench._ranges import number

Shapes = Mapping[str, Sequence[int]] | None
Cost = CostCurve | Mapping[int, float] | None


class Predicting(ModelHandle):
    if TYPE_CHECKING:

        def apply(self, text: str, *, base: str | None = None) -> Any: ...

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
            subject.setups,
            subject.kinds,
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
        setup = subject.setups.changed(settings)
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
        editor = Editor(diff_of, lambda text, base: self.apply(text, base=base))
        tuner = Tuner(prepare, traffic, budget, editor)
        self._server._jobs.add(tuner)
        return tuner

    def _simulator(
        self, cost: Cost = None, inputs: Inputs = None, shapes: Shapes = None
    ) -> Preparation:
        """For views, which cannot wait for the first measurement."""
        return self._preparation(self._subject(inputs, shapes), cost)

    def _is_calibrated(self, inputs: Inputs = None, shapes: Shapes = None) -> bool:
        return self._study.is_ready_for(self._subject(inputs, shapes))

    @property
    def _study(self) -> Study:
        return self._server._studies.setdefault(self.name, Study())

    def _subject(self, inputs: Inputs, shapes: Shapes) -> Subject:
        self._wait_until_loaded()
        return Subject(self._runtime, self.name, inputs, shapes)

    def _preparation(self, subject: Subject, cost: Cost) -> Preparation:
        preparation = Preparation(partial(self._prepare, subject, _curve(cost)))
        self._server._jobs.add(preparation)
        return preparation

    def _prepare(
        self,
        subject: Subject,
        cost: CostCurve | None,
        stopping: threading.Event,
        advanced: Callable[[float], None],
    ) -> Simulator:
        simulator = self._study.simulator(subject, cost, stopping, advanced)
        return replace(simulator, adopt=self._adopt)

    def _adopt(self, job: Any) -> None:
        self._server._jobs.add(job)


def _curve(cost: Cost) -> CostCurve | None:
    return cost if isinstance(cost, CostCurve | None) else CostCurve(cost)
