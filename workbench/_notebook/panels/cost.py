"""The cost panel: a model's time against batch size, and what batching could gain."""

import re

from workbench._base.display import Table
from workbench._base.errors import RequestError
from workbench._lab.simulation.costs import CostCurve
from workbench._notebook.panels import assets
from workbench._notebook.panels.panel import Panel, State

_POINT = re.compile(r"(\d{1,9})\s*:\s*(\d*\.?\d+(?:e-?\d+)?)\s*(?:ms)?")


class CostPanel(Panel):
    """Draws a cost curve."""

    def __init__(self, curve: CostCurve) -> None:
        self._curve = curve
        super().__init__()

    def _wants_refresh(self) -> bool:
        return False

    def _describe(self) -> State:
        return {"cost": describe_cost(self._curve), "plotly": assets.plotly_reference()}

    def _table(self) -> Table:
        return self._curve._table()


def describe_cost(curve: CostCurve) -> State:
    """What `costView` in the page takes."""
    table = curve._table()
    return {
        "title": table.title,
        "notes": table.notes,
        "sizes": list(curve.ms),
        "ms": list(curve.ms.values()),
        "by_length": [(n, list(each.ms.values())) for n, each in curve.by_length.items()],
        "alone_ms": curve(1),
        "slowdown": curve.slowdown,
        "measured": curve.measured,
        "best_gain": curve.best_gain,
        "best_size": curve.best_batch_size,
    }


def parse_cost(text: str, slowdown: float) -> CostCurve:
    """From `1: 2.0, 32: 3.5`, with or without a dict's braces."""
    points: dict[int, float] = {}
    for part in filter(None, map(str.strip, re.split("[,;]", text.strip().strip("{}")))):
        if not (found := _POINT.fullmatch(part.lower())):
            raise RequestError(
                f"Cannot read {part[:40]!r}. Write each batch size, a colon and its milliseconds, "
                "with a point for decimals, as in 1: 2.0, 32: 3.5"
            )
        if (size := int(found[1])) in points:
            raise RequestError(f"Batch size {size} is given twice.")
        points[size] = float(found[2])
    return CostCurve(points, slowdown=slowdown)
