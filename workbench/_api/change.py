"""A change of config, and the history of a model's configs."""

import difflib
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from time import perf_counter

from workbench._base.display import ShownAsTable, Table, TableOf
from workbench._lab.tuning.result import in_folder
from workbench._models.repository import ModelFolder
from workbench._models.repository.config_history import read_history
from workbench._server import Applied
from workbench._triton.config import Finding

_UNCHANGED = "what is served did not change"


@dataclass(frozen=True, repr=False)
class Change(ShownAsTable):
    """A config change that was applied.

    `summary` says what is served differently, `diff` is a unified diff of config.pbtxt, `seconds`
    is how long the change took, and `warnings` are the findings that did not stop it. `notes` say
    how clients must change, and what could not be tried.
    """

    summary: str
    diff: str
    seconds: float
    warnings: list[Finding]
    notes: list[str] = field(default_factory=list)

    def _table(self) -> Table:
        warnings = [
            f"Warning{f' (line {each.line})' if each.line else ''}: {each.message}"
            for each in self.warnings
        ]
        headline = f"Applied in {self.seconds * 1000:.0f} ms: {self.summary}"
        return Table([], [], headline, [*self.notes, *warnings], self.diff)


@dataclass(frozen=True, repr=False)
class Revision(ShownAsTable):
    """One config in a model's history.

    `number` is what `Model.restore` takes, `time` is when it was recorded, and `text` is the whole
    file. `summary` and `diff` say how it differs from the revision before it.
    """

    number: int
    time: datetime
    summary: str
    text: str
    diff: str

    def _table(self) -> Table:
        title = f"Revision {self.number}, {self.time:%Y-%m-%d %H:%M:%S}: {self.summary}"
        return Table([], [], title, diff=self.diff)


class ConfigHistory(TableOf[Revision]):
    """A model's configs as a sequence of `Revision`, oldest first."""

    def _table(self) -> Table:
        if not self:
            return Table([], [], "The config has not been changed yet.")
        rows = [(each.number, f"{each.time:%Y-%m-%d %H:%M:%S}", each.summary) for each in self]
        notes = ["restore(number) serves one of these again."]
        return Table(["revision", "time", "change"], rows, notes=notes)


def history_of(folder: ModelFolder) -> ConfigHistory:
    revisions: list[Revision] = []
    for each in read_history(folder):
        diff = diff_of(revisions[-1].text if revisions else "", each.text)
        time = datetime.fromtimestamp(each.time).astimezone()
        revisions.append(Revision(each.number, time, each.summary, each.text, diff))
    return ConfigHistory(revisions)


def change_of(applied: Applied, started: float) -> Change:
    summary = applied.summary or _UNCHANGED
    diff = diff_of(applied.before, applied.after)
    return Change(summary, diff, perf_counter() - started, applied.warnings, applied.notes)


def combined(changes: Mapping[str, Change]) -> Change:
    """The changes to several models, by their names, as one."""
    made = {name: change for name, change in changes.items() if change.diff}
    return Change(
        "; ".join(f"{name}: {each.summary}" for name, each in made.items()) or _UNCHANGED,
        "\n".join(in_folder(name, each.diff) for name, each in made.items()),
        max(each.seconds for each in changes.values()),
        [warning for each in made.values() for warning in each.warnings],
    )


def diff_of(before: str, after: str) -> str:
    lines = difflib.unified_diff(
        before.splitlines(), after.splitlines(), "config.pbtxt", "config.pbtxt", n=1, lineterm=""
    )
    return "\n".join(lines)
