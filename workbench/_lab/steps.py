"""The figures of each step of a pipeline, measured or simulated."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from workbench._base.display import ShownAsTable, Table
from workbench._lab.figures import figure


@dataclass(frozen=True)
class StepFigures:
    """What one step of a pipeline did.

    `name` is that of its `model`, numbered if two steps use the model. A step inside a nested
    ensemble, or one that a Python model calls, is named as in "outer/inner". `after` names the
    steps that it waits for, and `caller` the step whose Python code calls it, if one does.

    `calls` is how often it ran for each request to the pipeline. `queue_ms` and `compute_ms` are
    means over those calls. `mean_batch_size` and `busy`, the share of its instances' time in which
    they ran a batch, count all traffic to the model.
    """

    name: str
    model: str
    queue_ms: float
    compute_ms: float
    mean_batch_size: float
    busy: float
    calls: float = 1.0
    after: tuple[str, ...] = ()
    caller: str = ""


class Steps(ShownAsTable, Mapping[str, StepFigures]):
    """The StepFigures of each step that ran, by the step's name. A single model has none."""

    def __init__(self, steps: Iterable[StepFigures] = ()) -> None:
        self._steps = {step.name: step for step in steps}

    def __getitem__(self, name: str) -> StepFigures:
        if name not in self._steps:
            raise KeyError(f"there is no step {name!r}; the steps are {list(self._steps)}")
        return self._steps[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._steps)

    def __len__(self) -> int:
        return len(self._steps)

    def _total(self, key: str) -> float:
        """A figure's sum over one request's steps. A caller's compute already holds its calls."""
        return float(sum(getattr(s, key) * s.calls for s in self.values() if not s.caller))

    def _rows(self) -> list[tuple[str, str]]:
        """For a table of figures."""
        return [
            (
                f"Step {step.name}",
                f"queue {figure(step.queue_ms)} ms, compute {figure(step.compute_ms)} ms, "
                f"mean batch {figure(step.mean_batch_size)}, busy {step.busy:.0%}",
            )
            for step in self.values()
        ]

    def _table(self) -> Table:
        if not self:
            return Table((), (), "No steps ran. Ensembles and models that call others have steps.")
        rows = [
            (
                step.name,
                *map(figure, (step.queue_ms, step.compute_ms, step.mean_batch_size)),
                f"{step.busy:.0%}",
                figure(step.calls),
            )
            for step in self.values()
        ]
        header = ("Step", "Queue ms", "Compute ms", "Mean batch", "Busy", "Calls a request")
        return Table(header, rows)
