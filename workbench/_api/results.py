"""What the API's calls give back."""

import difflib
from dataclasses import dataclass
from html import escape
from typing import Any

from workbench._base.display import ShownAsTable, Table, notes_html
from workbench._triton.config import Finding

_DIFF_TINTS = {"+": "#2e9e5b30", "-": "#d9483b30"}  # see-through, to suit either theme
_LONGEST_OPEN_DIFF = 20


@dataclass(frozen=True, repr=False)
class RepositoryIndex(ShownAsTable):
    models: list[dict[str, Any]]

    def _table(self) -> Table:
        rows = [
            (model["name"], each.get("version", ""), each["state"], each["reason"])
            for model in self.models
            for each in model["versions"] or [model]
        ]
        return Table(["model", "version", "state", "reason"], rows)


@dataclass(frozen=True, repr=False)
class Change:
    """A config that was applied."""

    summary: str
    diff: str
    seconds: float
    warnings: list[Finding]

    def _lines(self) -> tuple[str, list[str], list[str]]:
        warnings = [
            f"Warning{f' (line {each.line})' if each.line else ''}: {each.message}"
            for each in self.warnings
        ]
        headline = f"Applied in {self.seconds * 1000:.0f} ms: {self.summary}"
        return headline, self.diff.splitlines()[2:], warnings

    def __repr__(self) -> str:
        headline, diff, warnings = self._lines()
        return "\n".join([headline, *diff, *warnings])

    def _repr_html_(self) -> str:
        headline, diff, warnings = self._lines()
        rows = "".join(
            f'<div style="background:{_DIFF_TINTS.get(line[:1], "none")}">{escape(line)}</div>'
            for line in diff
            if not line.startswith("@@")
        )
        shown = f"<pre>{rows}</pre>"
        if len(diff) > _LONGEST_OPEN_DIFF:
            signs = [line[:1] for line in diff]
            counts = f"Lines changed: {signs.count('+')} added, {signs.count('-')} removed"
            shown = f"<details><summary>{counts}</summary>{shown}</details>"
        body = f"<p><b>{escape(headline)}</b></p>{shown}{notes_html(warnings)}"
        return f'<div class="tex2jax_ignore mathjax_ignore">{body}</div>'


def diff_of(before: str, after: str) -> str:
    lines = difflib.unified_diff(
        before.splitlines(), after.splitlines(), "config.pbtxt", "config.pbtxt", n=1, lineterm=""
    )
    return "\n".join(lines)
