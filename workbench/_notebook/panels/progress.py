"""A running load or benchmark: its progress, a Stop button, and its table."""

from typing import TYPE_CHECKING

from workbench._base.display import Table
from workbench._notebook.panels.panel import Panel, State

if TYPE_CHECKING:
    from workbench._lab.load.jobs import Benchmark, Load


class ProgressPanel(Panel):
    """Follows any job that has a table, and perhaps a `progress`, until it ends."""

    def __init__(self, job: "Load | Benchmark") -> None:
        self._job = job
        super().__init__()

    def _wants_refresh(self) -> bool:
        return bool(self._state.get("running"))

    def _describe(self) -> State:
        running = not self._job.done
        table = self._table()
        return {
            **vars(table),
            "rows": [[str(cell) for cell in row] for row in table.rows],
            "running": running,
            "failed": self._job.error is not None,
            "progress": getattr(self._job, "progress", None),
        }

    def _on_stop(self) -> None:
        self._job.stop()

    def _table(self) -> Table:
        return self._job._table()
