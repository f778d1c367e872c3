"""What the API's calls give back."""

import difflib
from dataclasses import dataclass
from typing import Any

from workbench._base.display import ShownAsTable, Table
from workbench._triton.config import Finding


@dataclass(frozen=True, repr=False)
class RepositoryIndex(ShownAsTable):
    """What `server.index()` returns. `models` has each model's files, versions and states."""

    models: list[dict[str, Any]]

    def _table(self) -> Table:
        rows = [
            (model["name"], each.get("version", ""), each["state"], each["reason"])
            for model in self.models
            for each in model["versions"] or [model]
        ]
        return Table(["model", "version", "state", "reason"], rows)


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


def diff_of(before: str, after: str) -> str:
    lines = difflib.unified_diff(
        before.splitlines(), after.splitlines(), "config.pbtxt", "config.pbtxt", n=1, lineterm=""
    )
    return "\n".join(lines)
