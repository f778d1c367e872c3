"""The simulator, its predictions, and their comparison with a real measurement."""

import math
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from time import monotonic
from typing import TYPE_CHECKING, Any, TypeAlias

from workbench._base.display import ShownAsTable, Table, TableOf
from workbench._base.errors import CancelledError, RequestError
from workbench._base.jobs import Job
from workbench._lab.figures import OVERLOADED, UNSETTLED, figure, span, with_marks, with_range
from workbench._lab.load.runner import checked_seconds
from workbench._lab.load.settling import LoadTiming
from workbench._lab.recording import Recording
from workbench._lab.run import Run, figure_rows, mean_batch_cell
from workbench._lab.simulation.costs import CostCurve
from workbench._lab.simulation.engine import ModelCosts, Overheads
from workbench._lab.simulation.outcome import COMPARED, Costs, Outcome, settled_outcome
from workbench._lab.simulation.ranges import Uncertainty, ranges_of
from workbench._lab.simulation.scenarios import (
    BaseConfig,
    Case,
    ConfigVariant,
    RequestSpec,
    Workload,
    cases_of,
    describe_settings,
    is_by_step,
)
from workbench._lab.simulation.stepping import Stepper
from workbench._lab.simulation.stream_stepping import stepper_for
from workbench._lab.steps import Steps
from workbench._lab.traffic import Traffic

if TYPE_CHECKING:
    from workbench._lab.simulation.measured_model import MeasuredModel

_NOTICES = {
    OVERLOADED: "An overload is more traffic than the server can take, so the figures depend on "
    "how long it lasts.",
    UNSETTLED: "The simulated latency had not settled by the end. Simulate more requests.",
}
_REFUSALS = (
    "The config's max_queue_size or queue timeout turns requests away. They count as errors, and "
    "the other figures leave them out."
)
_OUTDATED = (
    "The model's files, or a model that it calls, changed after it was timed, so this measured "
    "something else than was predicted. Load the model if need be, and simulate again."
)
_SETTING_HEADER = ("Delay µs", "Preferred", "Max batch", "Instances")
_STEP_FIGURES = {
    "queue_ms": "queue, ms",
    "compute_ms": "compute, ms",
    "mean_batch_size": "mean batch",
}
_LABELS = {
    "throughput": "Requests/s",
    "responses_per_second": "Responses/s",
    "first_response": "First response, ms",
}
_PIPELINE_REQUESTS = 2000
_ONE_ROW: Sequence[RequestSpec] = ((1, (), 0, 0),)


class Prediction(ShownAsTable):
    """The simulated figures of one config under one kind of traffic.

    `settings` holds the config's batching settings or, for an ensemble, those of each model by its
    name. `traffic` is what was sent. `throughput`, `latency_ms`, `requests`, `errors`, `seconds`,
    `batch_sizes`, `queue_ms`, `compute_ms`, `steps` and `marks` mean what they do in a Run.
    `overloaded` is True if requests came faster than they were answered, or were refused.

    For streams it also has a Run's `responses`, `first_response_ms` and `between_responses_ms`,
    which are otherwise None.
    """

    def __init__(self, simulator: "Simulator", variant: ConfigVariant, workload: Workload) -> None:
        self._simulator, self._variant = simulator, variant
        if variant.streams:
            workload = workload.streaming(simulator.outputs)
        elif variant.steps:
            workload = replace(workload, usual=_PIPELINE_REQUESTS)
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
        self._outcome = outcome
        self.responses: int | None = outcome.responses() if variant.streams else None
        first, between = outcome.stream_ms() if variant.streams else (None, None)
        self.first_response_ms: dict[str, float] | None = first
        self.between_responses_ms: dict[str, float] | None = between
        self._has_given_lengths = bool(workload.output_lengths)
        self.steps: Steps = self.recording.steps if variant.steps else Steps()
        if self.steps:
            self.queue_ms, self.compute_ms = map(self.steps._total, ("queue_ms", "compute_ms"))

    @property
    def responses_per_second(self) -> float | None:
        """Responses a second over all requests, or None for a model that does not stream."""
        return None if self.responses is None else self.responses / (self.seconds or math.inf)

    @cached_property
    def ranges(self) -> dict[str, tuple[float, float]]:
        """The low and the high end between which a measurement of each figure is likely to fall.

        The keys are throughput, mean, p50 and p99. Streams also have responses_per_second, and
        first_response for its mean.
        """
        with self._simulator.without_full_gc():
            return ranges_of(self._outcome, self._simulator.uncertainty)

    def _with_range(self, key: str) -> str:
        if key not in self.ranges:
            return "-"
        return with_range(figure(self._outcome.figures[key]), self.ranges[key])

    @cached_property
    def padding(self) -> float:
        """The share of the computed positions that `pad_to` fills with padding, from 0 to 1."""
        return self._outcome.padding()

    @property
    def _why_not_measurable(self) -> str:
        if self._is_padded:
            return (
                "no model here pads as this prediction does; serve one with pad() and benchmark it"
            )
        if self._variant.supposed:
            return (
                f"this model's code does not do {self.settings['batching']} batching, so there is "
                "nothing to measure; benchmark a model that does"
            )
        if self._has_given_lengths:
            return (
                "the model decides how long its outputs are; to measure, leave out output_lengths"
            )
        return ""

    @property
    def _is_padded(self) -> bool:
        return any(model.pad_to is not None for model in self._variant.models.values())

    @property
    def mean_batch_size(self) -> float:
        """The mean number of rows in a batch."""
        rows = sum(size * count for size, count in self.batch_sizes.items())
        return rows / (sum(self.batch_sizes.values()) or math.nan)

    @cached_property
    def notices(self) -> tuple[str, ...]:
        """Sentences on how far the prediction can be trusted."""
        notices = self._simulator.notices()
        for name, curve in self._simulator.curves.items():
            rows, length = self._outcome.largest(name)
            whose = f"{name}'s " if self._variant.steps else ""
            if rows > max(curve.ms):
                notices.append(f"The cost of {whose}batches above {max(curve.ms)} is extrapolated.")
            if length > curve._longest > 0:
                guess = "is extrapolated" if curve.by_length else "is taken to be the same"
                notices.append(f"The cost of {whose}lengths above {curve._longest:,} {guess}.")
        return (*notices, *self._mark_notices)

    @property
    def _mark_notices(self) -> list[str]:
        if self.errors:  # a queue with a limit does not grow
            return [_REFUSALS, *(_NOTICES[mark] for mark in self.marks if mark != OVERLOADED)]
        return [_NOTICES[mark] for mark in self.marks]

    @cached_property
    def recording(self) -> Recording:
        """A Recording of each simulated request and batch."""
        with self._simulator.without_full_gc():
            return self._outcome.recording(self._simulator.name)

    def measure(self, seconds: float | None = None) -> "Measurement":
        """Run this config and traffic for real on a private server, and return a Measurement job.

        It measures for `seconds`. Left out, it runs until the figures settle, or to the end of a
        replay. The job's result is a Comparison.
        """
        if why := self._why_not_measurable:
            raise RequestError(why)
        measurement = Measurement(self, checked_seconds(seconds))
        self._simulator.register_job(measurement)
        return measurement

    def _table(self) -> Table:
        rows = [*figure_rows(self), *self.steps._rows()]
        spans = {key: span(ends) for key, ends in self.ranges.items()}
        rows += [(f"{_label(key)}, range", text) for key, text in spans.items() if text]
        rows += [("Padding", f"{self.padding:.0%} of what is computed")] * self._is_padded
        rows.append(("Config", describe_settings(self.settings)))
        title = f"Simulated: {self._simulator.name}, {with_marks(self.traffic, self.marks)}"
        return Table(("Figure", "Value"), rows, title, self.notices)


class Predictions(TableOf[Prediction]):
    """A sequence of predictions, shown side by side in one table."""

    def _table(self) -> Table:
        names, settings = setting_columns([each.settings for each in self])
        columns: dict[str, Callable[[Prediction], str]] = {
            "Requests/s": lambda each: each._with_range("throughput"),
            "Mean ms": lambda each: each._with_range("mean"),
            "p50 ms": lambda each: figure(each.latency_ms["p50"]),
            "p99 ms": lambda each: each._with_range("p99"),
            "Mean batch": mean_batch_cell,
        }
        if any(each.first_response_ms for each in self):
            del columns["p50 ms"]
            columns["Responses/s"] = lambda each: each._with_range("responses_per_second")
            columns["First ms"] = lambda each: each._with_range("first_response")
        if any(each._is_padded for each in self):
            columns["Padding"] = lambda each: f"{each.padding:.0%}"
        columns["Errors"] = lambda each: f"{each.errors:,}"
        header = ["Traffic", *names, *columns]
        rows = [
            (with_marks(each.traffic, each.marks), *cells, *(f(each) for f in columns.values()))
            for each, cells in zip(self, settings, strict=True)
        ]
        notes = dict.fromkeys(notice for each in self for notice in each.notices)
        title = f"Simulated: {self[0]._simulator.name}" if self else "No predictions"
        if any(span(ends) for each in self for ends in each.ranges.values()):
            title += ", with likely ranges in brackets"
        return Table(header, rows, title, list(notes))

    def _repr_html_(self) -> str:
        # The table is wide, and a cell should break before its range and not inside it.
        return re.sub(r"(\([\d,.]+) to ([\d,.]+\))", r"\1&nbsp;to&nbsp;\2", super()._repr_html_())


def _label(key: str) -> str:
    return _LABELS.get(key, f"Latency {key}, ms")


def setting_columns(configs: Sequence[dict[str, Any]]) -> tuple[list[str], list[list[object]]]:
    """A header, and each config's cells. An ensemble has a column for each model that differs."""
    if configs and is_by_step(first := configs[0]):
        names = [name for name in first if any(each[name] != first[name] for each in configs)]
        return names, [[describe_settings(each[name]) for name in names] for each in configs]
    added = {"pad_to": "Padded to", "batching": "Batching"}
    keys = [key for key in added if any(key in each for each in configs)]
    rows = [[*_setting_cells(each), *(each.get(key, "-") for key in keys)] for each in configs]
    return [*_SETTING_HEADER, *(added[key] for key in keys)], rows


def _setting_cells(settings: dict[str, Any]) -> tuple[object, ...]:
    delay, preferred = settings["max_queue_delay_microseconds"], settings["preferred_batch_size"]
    return (
        ("-" if "batching" in settings else "no batching") if delay is None else f"{delay:,}",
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
        """The relative error of throughput, mean, p50 and p99. 0.1 means predicted 10% too high.

        Streams also have responses_per_second, and first_response for its mean.
        """
        return {
            key: predicted / measured - 1 if measured else math.nan
            for key, (predicted, measured) in self._pairs().items()
        }

    def _pairs(self) -> dict[str, tuple[float, float]]:
        predicted, measured = self.predicted, self.measured
        latencies = {key: (predicted.latency_ms[key], measured.latency_ms[key]) for key in COMPARED}
        pairs = {"throughput": (predicted.throughput, measured.throughput), **latencies}
        if (first := predicted.first_response_ms) and (real := measured.first_response_ms):
            rates = predicted.responses_per_second or 0, measured.responses_per_second or 0
            pairs |= {
                "responses_per_second": rates,
                "first_response": (first["mean"], real["mean"]),
            }
        return pairs

    def _table(self) -> Table:
        predicted, error = self.predicted, self.error
        rows: list[tuple[str, ...]] = [
            (
                _label(key),
                predicted._with_range(key),
                figure(measured),
                "-" if math.isnan(error[key]) else f"{error[key]:+z.0%}",
            )
            for key, (_, measured) in self._pairs().items()
        ]
        if not predicted.steps:
            sizes = (predicted.mean_batch_size, self.measured.mean_batch_size)
            rows.append(("Mean batch", *map(figure, sizes), ""))
        rows += [
            (
                f"{name}: {label}",
                *(figure(getattr(s, key)) for s in (predicted.steps[name], real)),
                "",
            )
            for name, real in self.measured.steps.items()
            for key, label in _STEP_FIGURES.items()
            if name in predicted.steps
        ]
        config = describe_settings(predicted.settings)
        title = f"{predicted._simulator.name}, {predicted.traffic}: {config}"
        notes = [*predicted._mark_notices, *self.measured.notices]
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
        if self._model.has_other_files() or predicted._simulator.callees_have_changed():
            run = replace(run, notices=(_OUTDATED, *run.notices))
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
    curves: Mapping[str, CostCurve]  # of each model that forms batches, by its name
    costs: Costs
    overheads: Overheads
    model: "MeasuredModel | None" = None
    from_given_cost: bool = True  # the user gave the curve, so no model here has that cost
    warnings: Sequence[str] = ()  # about the measurements behind it
    outputs: Sequence[RequestSpec] = ()  # a streaming model's requests, with their outputs' lengths
    uncertainty: Uncertainty = field(default_factory=Uncertainty)
    callees: Mapping[str, object] = field(default_factory=dict)  # as they were when it was timed
    register_job: Callable[[Job[Any]], None] = lambda job: None  # so that jobs end with the server

    @classmethod
    def ideal(cls, curve: CostCurve) -> "Simulator":
        config = BaseConfig.plain(max(curve.ms))
        return cls(
            config,
            {config.changed({}).config.name: curve},
            ModelCosts.from_curve(curve),
            Overheads(),
        )

    @property
    def curve(self) -> CostCurve:
        """That of a single model."""
        (curve,) = self.curves.values()
        return curve

    @property
    def name(self) -> str:
        if self.model and not self.from_given_cost:
            return self.model.name
        return ", ".join({curve._name: None for curve in self.curves.values()})

    @property
    def request_specs(self) -> Sequence[RequestSpec]:
        return self.model.request_specs if self.model else _ONE_ROW

    def callees_have_changed(self) -> bool:
        return bool(self.model and self.model.have_changed(self.callees))

    def simulate(self, concurrency: Any = None, **options: Any) -> Prediction | Predictions:
        return self.predict(cases_of(self.base_config, self.request_specs, concurrency, **options))

    def predict(self, cases: Case | list[Case]) -> Prediction | Predictions:
        with self.without_full_gc():
            if isinstance(cases, list):
                return Predictions(Prediction(self, *case) for case in cases)
            return Prediction(self, *cases)

    def without_full_gc(self) -> AbstractContextManager[None]:
        return self.model.without_full_gc() if self.model else nullcontext()

    def stepper(self, step: str | None = None, **settings: Any) -> Stepper:
        """For an ensemble, `step` names the model whose batcher it is."""
        if step:
            return Stepper(step, self.base_config.steps[step].changed(settings), self.curves[step])
        return stepper_for(self.name, self.base_config.changed(settings), self.curve)

    def notices(self) -> list[str]:
        notices = list(self.warnings)
        if self.from_given_cost:
            server = "this server's overheads" if self.model else "a server with no overheads"
            notices.append(f"Simulated from {self.name} and {server}; no device ran this.")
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
