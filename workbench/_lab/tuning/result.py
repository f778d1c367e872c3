"""What a search found: the configs that it tried, and the change that serves the winner."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from workbench._base.display import ShownAsTable, Table, count_of
from workbench._base.errors import ConflictError, RequestError
from workbench._lab.figures import figure, with_marks, with_range
from workbench._lab.run import Run
from workbench._lab.simulation.simulator import setting_columns
from workbench._lab.traffic import Traffic

Edits: TypeAlias = Mapping[str, tuple[str, str]]  # by model: a new config, and the one it came from


@dataclass(eq=False)
class Point:
    """One config that the tuner tried.

    `settings` are its batching settings, by model for an ensemble. `throughput`, `p99_ms` and
    `marks` are simulated, and `p99_range_ms` has the low and the high end of that p99's range.
    `measured` is its real Run, if it had one. `meets_budget` goes by that run if there is one, and
    otherwise by the high end. It is False for marked figures. `current` is True for the config
    being served, and `on_frontier` if no other point has both more throughput and a lower p99.
    """

    settings: dict[str, Any]
    throughput: float
    p99_ms: float
    meets_budget: bool
    current: bool = False
    on_frontier: bool = False
    measured: Run | None = None
    marks: tuple[str, ...] = ()
    p99_range_ms: tuple[float, float] = (math.nan, math.nan)


def mark_frontier(points: Sequence[Point]) -> None:
    """Flag the points that no other beats in both figures. Marked ones count only if all are."""
    best = 0.0
    for point in sorted(
        [point for point in points if not point.marks] or points,
        key=lambda each: (each.p99_ms, -each.throughput),
    ):
        point.on_frontier = point.throughput > best * 1.005
        best = max(best, point.throughput) if point.on_frontier else best


@dataclass(frozen=True)
class ConfigEditor:
    """The functions that show a change of config, apply such changes, and read what is served."""

    diff: Callable[[str, str], str]
    apply: Callable[[Edits], Any]
    served: Callable[[str], str | None]


@dataclass(frozen=True, eq=False, repr=False)
class Tuning(ShownAsTable):
    """The result of `tune`: every config that was tried, and the best one.

    `traffic`, `p99_ms`: what it tuned for.
    `points`: each config that was tried.
    `winner`: the best point, or None if there is nothing worth applying. `diff` shows its change.
    `verdict`, `notices`: the conclusion in words, and warnings about it.
    `replicas`: at a fixed rate, how many such servers keep within the budget, under the winner or
        else the current config. It is None if no number of them would.
    """

    traffic: Traffic
    p99_ms: float
    points: list[Point]
    winner: Point | None
    verdict: str
    diff: str
    notices: tuple[str, ...]
    replicas: int | None
    _finalists: list[Point]
    _edits: Edits
    _editor: ConfigEditor

    @property
    def current(self) -> Point:
        """The point of the config that was being served."""
        return self.points[0]

    @property
    def frontier(self) -> list[Point]:
        """The points that no other beats in both throughput and p99, by rising p99."""
        return sorted((each for each in self.points if each.on_frontier), key=lambda p: p.p99_ms)

    @property
    def applied(self) -> bool:
        """Whether the winner is what the server is serving now."""
        edits, served = self._edits, self._editor.served
        return bool(edits) and all(served(name) == text for name, (text, _) in edits.items())

    def apply(self) -> Any:
        """Serve the winner, save it to config.pbtxt and return the Change, like `Model.apply`.

        For an ensemble, it changes all the models that need it, or none of them.
        """
        if not self._edits:
            raise RequestError(f"there is no config to apply. {self.verdict}")
        try:
            return self._editor.apply(self._edits)
        except ConflictError:
            raise ConflictError(
                "The config has changed since this search began, so its result may no longer "
                "hold. Search again."
            ) from None

    def _table(self) -> Table:
        names, settings = setting_columns([point.settings for point in self._finalists])
        header = ["", *names, "Simulated requests/s", "p99 ms (likely range)"]
        measured = any(point.measured for point in self._finalists)
        header += ["Measured requests/s", "p99 ms"] * measured
        rows = []
        for point, config in zip(self._finalists, settings, strict=True):
            label = "winner" if point is self.winner else "current" if point.current else ""
            simulated = with_range(figure(point.p99_ms), point.p99_range_ms)
            cells = [figure(point.throughput), with_marks(simulated, point.marks)]
            if measured:
                run = point.measured
                p99 = with_marks(figure(run.latency_ms["p99"]), run.marks) if run else "-"
                cells += [figure(run.throughput if run else None), p99]
            rows.append((label, *config, *cells))
        title = f"{count_of(len(self.points), 'config')} tried for {self.traffic}"
        title += f", with a p99 budget of {self.p99_ms:g} ms"
        notes = [self.verdict, *self.notices, *["apply() makes this change:"] * bool(self.winner)]
        return Table(header, rows, title, notes, self.diff)


def in_folder(model: str, diff: str) -> str:
    """The diff of a config, with its model named in the two lines of its heading."""
    return diff.replace(" config.pbtxt", f" {model}/config.pbtxt", 2)
