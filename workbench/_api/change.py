"""What `Model.apply` and `Model.configure` return."""

import difflib
from dataclasses import dataclass
from time import perf_counter

from workbench._base.display import ShownAsTable, Table
from workbench._server import Applied
from workbench._triton.config import Finding


@dataclass(frozen=True, repr=False)
class Change(ShownAsTable):
    """A config change that was applied.

    `summary` says what is served differently, `diff` is a unified diff of config.pbtxt, `seconds`
    is how long the change took, and `warnings` are the findings that did not stop it.
    """

    summary: str
    diff: str
    seconds: float
    warnings: list[Finding]

    def _table(self) -> Table:
        warnings = [
            f"Warning{f' (line {each.line})' if each.line else ''}: {each.message}"
            for each in self.warnings
        ]
        headline = f"Applied in {self.seconds * 1000:.0f} ms: {self.summary}"
        return Table([], [], headline, warnings, self.diff)


def change_of(applied: Applied, started: float) -> Change:
    summary = applied.summary or "what is served did not change"
    diff = diff_of(applied.before, applied.after)
    return Change(summary, diff, perf_counter() - started, applied.warnings)


def diff_of(before: str, after: str) -> str:
    lines = difflib.unified_diff(
        before.splitlines(), after.splitlines(), "config.pbtxt", "config.pbtxt", n=1, lineterm=""
    )
    return "\n".join(lines)
