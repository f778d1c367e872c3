"""The tuner panel: a search's progress, its frontier, and the winner as a diff."""

from workbench._base.display import Table
from workbench._base.errors import CancelledError
from workbench._lab.simulation.scenarios import describe_settings
from workbench._lab.tuning.result import Point, Tuning
from workbench._lab.tuning.tuner import Tuner
from workbench._notebook.panels import assets
from workbench._notebook.panels.panel import Panel, State, explain, panel_notices

_UNSHOWN = ("--- ", "+++ config.pbtxt")  # an ensemble's diff keeps the lines that name its models


class TuningView:
    """A tuning job or its result."""

    def __init__(self, subject: Tuner | Tuning) -> None:
        self.subject = subject

    def stop(self) -> None:
        if isinstance(self.subject, Tuner):
            self.subject.stop()

    def apply(self) -> None:
        subject = self.subject
        tuning = subject.result() if isinstance(subject, Tuner) else subject
        tuning.apply()

    def describe(self) -> State:
        """What `tunerView` in the page takes."""
        subject = self.subject
        if isinstance(subject, Tuning):
            return self._found(subject)
        running = not subject.done
        error = None if running else subject.error
        if not (running or error):
            return self._found(subject.result())
        return {
            "title": subject._table().title,
            "budget_ms": subject._goal.p99_ms,
            "points": [_point(point, None) for point in subject.points],
            "running": running,
            "progress": subject.progress,
            "stage": subject.stage,
            "stopped_early": isinstance(error, CancelledError),
            "failure": error and explain(error),
        }

    def _found(self, tuning: Tuning) -> State:
        table = tuning._table()
        return {
            "title": table.title,
            "budget_ms": tuning.p99_ms,
            "points": [_point(point, tuning.winner) for point in tuning.points],
            "running": False,
            "verdict": tuning.verdict,
            "notices": panel_notices(tuning.notices),
            "header": table.header,
            "rows": table.rows,
            "diff": [line for line in tuning.diff.splitlines() if not line.startswith(_UNSHOWN)],
            "applied": tuning.applied,
        }


class TunerPanel(Panel):
    """Follows a tuning job until it ends."""

    def __init__(self, subject: Tuner | Tuning) -> None:
        self._search = TuningView(subject)
        super().__init__()

    def _wants_refresh(self) -> bool:
        return bool(self._state.get("running") or self._state.get("diff"))  # "Applied" may change

    def _describe(self) -> State:
        return self._search.describe() | {"plotly": assets.plotly_reference()}

    def _on_stop_tuning(self) -> None:
        self._search.stop()

    def _on_apply_winner(self) -> None:
        self._search.apply()

    def _table(self) -> Table:
        return self._search.subject._table()


def _point(point: Point, winner: Point | None) -> State:
    run = point.measured
    return {
        "config": describe_settings(point.settings),
        "simulated": [point.p99_ms, point.throughput],
        "range_ms": point.p99_range_ms,
        "measured": run and [run.latency_ms["p99"], run.throughput],
        "marks": {"simulated": point.marks, "measured": run.marks if run else ()},
        "frontier": point.on_frontier,
        "role": "winner" if point is winner else "current" if point.current else None,
    }
