"""The simulator, its predictions, and their comparison with a real measurement."""

import math
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from time import monotonic
from typing import TYPE_CHECKING, Any, TypeAlias

from workbench._base.display import ShownAsTable, Table, TableOf
from workbench._base.errors import CancelledError, RequestError
from workbench._base.jobs import Job
from workbench._lab.figures import OVERLOADED, UNSETTLED, figure, with_marks
from workbench._lab.load.runner import checked_seconds
from workbench._lab.load.settling import LoadTiming
from workbench._lab.recording import Recording
from workbench._lab.run import Run, describe_batching, figure_rows
from workbench._lab.simulation.costs import CostCurve
from workbench._lab.simulation.engine import ModelCosts, Overheads
from workbench._lab.simulation.outcome import Outcome, recording_of, settled_outcome
from workbench._lab.simulation.scenarios import (
    BaseConfig,
    Case,
    ConfigVariant,
    RequestSpec,
    Workload,
    cases_of,
)
from workbench._lab.simulation.stepping import Stepper
from workbench._lab.traffic import Traffic

if TYPE_CHECKING:
    from workbench._lab.simulation.measured_model import MeasuredModel

_NOTICES = {
    OVERLOADED: "An overload is more traffic than the server can take, so the figures depend on "
    "how long it lasts.",
    UNSETTLED: "The simulated latency had not settled by the end. Simulate more requests.",
}
SETTING_HEADER = ("Delay µs", "Preferred", "Max batch", "Instances")
_COMPARED = ("mean", "p50", "p99")
_ONE_ROW: Sequence[RequestSpec] = ((1, (), 0),)


class Prediction(ShownAsTable):
    """The simulated figures of one config under one kind of traffic.

    `settings` holds the config's batching settings, and `traffic` what was sent. `throughput`,
    `latency_ms`, `requests`, `errors`, `seconds`, `batch_sizes`, `queue_ms`, `compute_ms` and
    `marks` mean what they do in a Run. `overloaded` is True if requests came faster than they were
    answered, or were refused.
    """

    def __init__(self, simulator: "Simulator", variant: ConfigVariant, workload: Workload) -> None:
        self._simulator, self._variant = simulator, variant
        simulate = Outcome if workload.requests else settled_outcome
        outcome = simulate(variant, workload, simulator.costs, simulator.overheads)
        self.settings: dict[str, Any] = variant.settings
        self.traffic: Traffic = workload.traffic
        self.throughput: float = outcome.throughput
        self.latency_ms: dict[str, float] = outcome.latency_ms
        self.requests: int = outcome.requests
        self.errors: int = outcome.errors
        self.seconds: float = outcome.seconds
        self.marks: tuple[str, ...] = outcome.marks
        self.overloaded: bool = OVERLOADED in self.marks
        self.batch_sizes: dict[int, int] = outcome.batch_sizes()
        self.queue_ms, self.compute_ms = outcome.server_ms()
        self._executions = outcome.executions

    @property
    def mean_batch_size(self) -> float:
        """The mean number of rows in a batch."""
        rows = sum(size * count for size, count in self.batch_sizes.items())
        return rows / (sum(self.batch_sizes.values()) or math.nan)

    @property
    def notices(self) -> tuple[str, ...]:
        """Sentences on how far the prediction can be trusted."""
        notices = self._simulator.notices(max(self.batch_sizes, default=1))
        return (*notices, *(_NOTICES[mark] for mark in self.marks))

    @cached_property
    def recording(self) -> Recording:
        """A Recording of each simulated request and batch."""
        with self._simulator.without_full_gc():
            return recording_of(self._simulator.name, self._variant, self._executions)

    def measure(self, seconds: float | None = None) -> "Measurement":
        """Run this config and traffic for real on a private server, and return a Measurement job.

        It measures for `seconds`. Left out, it runs until the figures settle, or to the end of a
        replay. The job's result is a Comparison.
        """
        measurement = Measurement(self, checked_seconds(seconds))
        self._simulator.register_job(measurement)
        return measurement

    def _table(self) -> Table:
        rows = [*figure_rows(self), ("Config", describe_batching(self.settings))]
        title = f"Simulated: {self._simulator.name}, {with_marks(self.traffic, self.marks)}"
        return Table(("Figure", "Value"), rows, title, self.notices)


class Predictions(TableOf[Prediction]):
    """A sequence of predictions, shown side by side in one table."""

    def _table(self) -> Table:
        header = ["Traffic", *SETTING_HEADER, "Requests/s", "Mean ms", "p50 ms", "p99 ms"]
        header += ["Mean batch", "Errors"]
        rows = [
            (
                with_marks(each.traffic, each.marks),
                *setting_cells(each.settings),
                figure(each.throughput),
                *(figure(each.latency_ms[key]) for key in _COMPARED),
                figure(each.mean_batch_size),
                f"{each.errors:,}",
            )
            for each in self
        ]
        notes = dict.fromkeys(notice for each in self for notice in each.notices)
        title = f"Simulated: {self[0]._simulator.name}" if self else "No predictions"
        return Table(header, rows, title, list(notes))


def setting_cells(settings: dict[str, Any]) -> tuple[object, ...]:
    delay, preferred = settings["max_queue_delay_microseconds"], settings["preferred_batch_size"]
    return (
        "no batching" if delay is None else f"{delay:,}",
        ", ".join(map(str, preferred or "-")),
        settings["max_batch_size"],
        settings["instance_count"],
    )


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(ShownAsTable):
    """The `predicted` figures beside the `measured` Run."""

    predicted: Prediction
    measured: Run

    @property
    def error(self) -> dict[str, float]:
        """The relative error of throughput, mean, p50 and p99. 0.1 means predicted 10% too high."""
        return {
            key: predicted / measured - 1 if measured else math.nan
            for key, (predicted, measured) in self._pairs().items()
        }

    def _pairs(self) -> dict[str, tuple[float, float]]:
        predicted, measured = self.predicted, self.measured
        latencies = {
            key: (predicted.latency_ms[key], measured.latency_ms[key]) for key in _COMPARED
        }
        return {"throughput": (predicted.throughput, measured.throughput), **latencies}

    def _table(self) -> Table:
        predicted, error = self.predicted, self.error
        rows = [
            (
                "Requests/s" if key == "throughput" else f"Latency {key}, ms",
                *map(figure, pair),
                "-" if math.isnan(error[key]) else f"{error[key]:+.0%}",
            )
            for key, pair in self._pairs().items()
        ]
        sizes = (predicted.mean_batch_size, self.measured.mean_batch_size)
        rows.append(("Mean batch", *map(figure, sizes), ""))
        config = describe_batching(predicted.settings)
        title = f"{predicted._simulator.name}, {predicted.traffic}: {config}"
        notes = [*(_NOTICES[mark] for mark in predicted.marks), *self.measured.notices]
        columns = (
            with_marks("Simulated", predicted.marks),
            with_marks("Measured", self.measured.marks),
        )
        return Table(("Figure", *columns, "Error"), rows, title, notes)


class Measurement(ShownAsTable, Job[Comparison]):
    """A job that checks a prediction against a real load. Its result is a Comparison."""

    def __init__(self, prediction: Prediction, seconds: float | None) -> None:
        self._prediction, self._timing = prediction, LoadTiming(seconds=seconds)
        self._model = prediction._simulator.model_to_measure()
        usual = prediction.seconds if prediction.traffic._replayed else self._timing.least
        self._expected_seconds = 1 + (seconds or usual)
        self._began = monotonic()
        super().__init__()

    @property
    def progress(self) -> float:
        """An estimate of how much is done, from 0 to 1."""
        share = (monotonic() - self._began) / self._expected_seconds
        # Past its expected end it slows down, as the figures may take longer to settle.
        return 1.0 if self.done else 0.8 * share if share < 1 else 1 - 0.2 / share

    def _work(self) -> Comparison:
        predicted = self._prediction
        with self._model.open_private_server() as server:
            run = server.measure(
                predicted._variant, predicted.traffic, self._timing, self._stopping
            )
        if not run.requests:
            raise CancelledError("the measurement was stopped before it had any figures")
        return Comparison(predicted, run)

    def _table(self) -> Table:
        if self.done and not self.error:
            return self.result()._table()
        state = f"Failed: {self.error}" if self.error else f"Measuring, {self.progress:.0%} done."
        return replace(self._prediction._table(), notes=[state])


@dataclass(frozen=True)
class Simulator:
    """A config, a model's costs and a server's overheads, from which predictions are made."""

    base_config: BaseConfig
    curve: CostCurve
    costs: ModelCosts
    overheads: Overheads
    model: "MeasuredModel | None" = None
    from_given_cost: bool = True  # the user gave the curve, so no model here has that cost
    warnings: Sequence[str] = ()  # about the measurements behind it
    register_job: Callable[[Job[Any]], None] = lambda job: None  # so that jobs end with the server

    @classmethod
    def ideal(cls, curve: CostCurve) -> "Simulator":
        config = BaseConfig.plain(max(curve.ms))
        return cls(config, curve, ModelCosts.from_curve(curve), Overheads())

    @property
    def name(self) -> str:
        if self.model and not self.from_given_cost:
            return self.model.name
        return self.curve._name

    @property
    def request_specs(self) -> Sequence[RequestSpec]:
        return self.model.request_specs if self.model else _ONE_ROW

    def simulate(self, concurrency: Any = None, **options: Any) -> Prediction | Predictions:
        return self.predict(cases_of(self.base_config, self.request_specs, concurrency, **options))

    def predict(self, cases: Case | list[Case]) -> Prediction | Predictions:
        with self.without_full_gc():
            if isinstance(cases, list):
                return Predictions(Prediction(self, *case) for case in cases)
            return Prediction(self, *cases)

    def without_full_gc(self) -> AbstractContextManager[None]:
        return self.model.without_full_gc() if self.model else nullcontext()

    def stepper(self, **settings: Any) -> Stepper:
        return Stepper(self.name, self.base_config.changed(settings), self.curve)

    def notices(self, largest_batch: int) -> list[str]:
        notices = list(self.warnings)
        if self.from_given_cost:
            server = "this server's overheads" if self.model else "a server with no overheads"
            notices.append(f"Simulated from {self.name} and {server}; no device ran this.")
        if largest_batch > (known := max(self.curve.ms)):
            notices.append(f"The cost of batches above {known} is extrapolated.")
        return notices

    def model_to_measure(self) -> "MeasuredModel":
        if self.from_given_cost or not self.model:
            raise RequestError(
                "this was predicted from a given cost curve, which no model here has; "
                "to measure, call simulate on a model and leave out cost"
            )
        return self.model


# Makes a simulator, unless the event is set first, and reports its progress from 0 to 1.
Prepare: TypeAlias = Callable[[threading.Event, Callable[[float], None]], Simulator]
