"""How long a model takes for a batch of each size."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from workbench._base.display import ShownAsTable, Table
from workbench._base.errors import RequestError
from workbench._base.ranges import number, whole_number
from workbench._lab.figures import figure
from workbench._lab.simulation.scenarios import BaseConfig

if TYPE_CHECKING:
    from workbench._lab.simulation.simulator import Prediction, Predictions
    from workbench._lab.simulation.stepping import Stepper

MAX_BATCH_SIZE = 65_536
_WORTH_BATCHING = 1.2


def interpolate(points: Mapping[int, float], size: float) -> float:
    """Interpolate between the points. Past the last, extend the slope of the second half."""
    sizes, times = list(points), list(points.values())
    if size <= sizes[-1]:
        return float(np.interp(size, sizes, times))
    if len(sizes) == 1:
        return times[0] * size / sizes[0]
    middle = max(sizes[0], sizes[-1] / 2)
    slope = (times[-1] - interpolate(points, middle)) / (sizes[-1] - middle)
    return times[-1] + max(0, slope) * (size - sizes[-1])


class CostCurve(ShownAsTable):
    """How long a model takes for one batch, by batch size: `CostCurve({1: 2.0, 32: 3.5})`.

    `ms` maps batch sizes to milliseconds. Sizes between them lie on straight lines, and
    `curve(size)` gives the time for any size. `slowdown` is how many times longer a batch takes
    while a second instance is running too: 1 if instances are independent, as on separate GPUs, and
    2 if they take turns on one device.
    """

    def __init__(self, ms: Mapping[int, float], *, slowdown: float = 1) -> None:
        if not isinstance(ms, Mapping) or not 1 <= len(ms) <= 1024:
            raise RequestError(
                "a cost curve is a dict of milliseconds by batch size, with 1 to 1,024 entries, "
                "such as {1: 2.0, 32: 3.5}"
            )
        points = {
            whole_number("a batch size", size, 1, MAX_BATCH_SIZE): number(
                f"the time for batch size {size}, in milliseconds,", time, 0.001, 3_600_000
            )
            for size, time in ms.items()
        }
        self._ms = dict(sorted(points.items()))
        self._slowdown = number("slowdown", slowdown, 1, 10)
        self._model = ""
        self._notes: Sequence[str] = ()
        self._by_length: dict[int, CostCurve] = {}
        self._longest = 0  # the greatest length that was timed

    @classmethod
    def _of_model(
        cls, model: str, ms: Mapping[int, float], slowdown: float, notes: Sequence[str]
    ) -> Self:
        curve = cls(ms, slowdown=slowdown)
        curve._model, curve._notes = model, notes
        return curve

    @property
    def ms(self) -> dict[int, float]:
        """The milliseconds for each batch size that was given or measured."""
        return dict(self._ms)

    @property
    def by_length(self) -> "dict[int, CostCurve]":
        """The curve at each input length that was timed. It is empty unless lengths differed."""
        return dict(self._by_length)

    @property
    def slowdown(self) -> float:
        """How many times longer a batch takes while a second instance is running too."""
        return self._slowdown

    @property
    def measured(self) -> bool:
        """True if it was measured on a model, and False if it was typed in."""
        return bool(self._model)

    @property
    def best_batch_size(self) -> int:
        """The size that gets through the most rows a second."""
        return max(self._ms, key=lambda size: size / self._ms[size])

    @property
    def best_gain(self) -> float:
        """The model's rows a second at that size, as a multiple of those without batching."""
        return self._gain(self.best_batch_size)

    def __call__(self, batch_size: int) -> float:
        """Milliseconds for a batch of any size."""
        return interpolate(self._ms, whole_number("a batch size", batch_size, 1, MAX_BATCH_SIZE))

    def simulate(
        self, concurrency: int | Iterable[int] | None = None, **options: Any
    ) -> "Prediction | Predictions":
        """Predict the figures on an ideal server, which spends no time of its own.

        `concurrency` is the number of clients, and `options` are the traffic and batching settings
        of `Model.simulate`. It returns a Prediction, or Predictions if any argument is a list.
        """
        from workbench._lab.simulation.simulator import Simulator

        return Simulator.ideal(self).simulate(concurrency, **options)

    def stepper(self, **settings: Any) -> "Stepper":
        """Return a Stepper with this cost. `settings` are as for `Model.stepper`."""
        from workbench._lab.simulation.stream_stepping import stepper_for

        base_config = BaseConfig.plain(max(self._ms), variable_shapes=True)
        return stepper_for(self._name, base_config.changed(settings), self)

    @property
    def _name(self) -> str:
        return f"the cost of {self._model}" if self.measured else "a typed-in cost"

    def _gain(self, size: int) -> float:
        return self(1) * size / self._ms[size]

    def _verdict(self) -> str:
        if len(self._ms) == 1:
            return "One size cannot show what batching would gain."
        if self.best_gain < _WORTH_BATCHING:
            return (
                f"Batching can gain at most {self.best_gain:.2f}x: a row costs about as much in a "
                "batch as it does alone."
            )
        return (
            f"With these sizes batching can gain at most {self.best_gain:.1f}x, at size "
            f"{self.best_batch_size}. Time that the server spends on each request lowers that."
        )

    def _table(self) -> Table:
        rows = [
            (
                size,
                f"{ms:,.3f}",
                figure(size / ms * 1000),
                f"{self._gain(size):.1f}x",
                *(f"{curve(size):,.3f}" for curve in self._by_length.values()),
            )
            for size, ms in self._ms.items()
        ]
        notes = [self._verdict(), *self._notes]
        if self.measured or self._slowdown > 1:
            notes.insert(1, f"A second busy instance makes a batch {self._slowdown:.2f}x as long.")
        title = f"Cost of {self._model}, measured" if self.measured else "Cost as typed in"
        lengths = [f"ms at length {length:,}" for length in self._by_length]
        return Table(("Batch size", "ms", "Rows/s", "Gain", *lengths), rows, title, notes)


class StepCurves(ShownAsTable, dict[str, CostCurve]):
    """The CostCurve of each model in an ensemble, by its name."""

    def _table(self) -> Table:
        rows = [
            (name, f"{curve(1):,.3f}", f"{curve.best_gain:.1f}x", curve.best_batch_size)
            for name, curve in self.items()
        ]
        return Table(
            ("Model", "One row, ms", "Best gain", "At batch size"), rows, "Cost of each step"
        )
