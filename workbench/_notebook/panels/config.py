"""The config panel: an editor for `config.pbtxt`, with sliders that edit the same text.

The page holds the text being edited and `base`, the file as it was when the edit began.
"""

import difflib
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from workbench._base.display import Table
from workbench._base.errors import WorkbenchError
from workbench._models.doctor.editor import DraftDoctor
from workbench._models.repository.config_draft import Draft, read_draft, replace_draft
from workbench._notebook.panels import line_ends
from workbench._notebook.panels.panel import ModelPanel, State
from workbench._server import BreakingChangeError

if TYPE_CHECKING:
    from workbench._api import Model
    from workbench._api.change import Change


class ConfigPanel(ModelPanel):
    """Edits a model's config and applies it to the live model."""

    _refresh_seconds = 1.0

    def __init__(self, model: "Model") -> None:
        self._draft = read_draft(model._core.folder(model.name))
        super().__init__(model)

    def _describe(self) -> State:
        model = self._model
        return {
            "name": model.name,
            "file": model.config_text,
            "served": model._core.served_text(model.name),
            "batching": model._panel_batching() if model.state == "READY" else None,
            "draft": self._draft and self._draft._asdict(),
        }

    def _on_check(self, text: str, base: str) -> State:
        disk, served = self._model.config_text, self._model._core.served_text(self._model.name)
        is_saved = text in (line_ends.plain(base), line_ends.plain(disk))
        self._keep(None if is_saved else Draft(text, base))
        known = base if disk != base or served is None else served
        diffs = {"Changed on disk": _diff(known, disk), "Your edit": _diff(base, text)}
        return {**self._doctor().check(text), "diffs": [each for each in diffs.items() if each[1]]}

    def _keep(self, draft: Draft | None) -> None:
        old, self._draft = self._draft, draft
        if draft != old:
            with suppress(WorkbenchError):  # in a read-only folder it lasts as long as the panel
                replace_draft(self._model._core.folder(self._model.name), old, draft)

    def _on_fix(self, text: str, message: str, line: int | None, title: str) -> str:
        return self._doctor().fix(text, message, line, title)

    def _on_fix_all(self, text: str) -> str:
        return self._doctor().fix_all(text)

    def _on_words(self, text: str) -> State:
        return self._model._core.vocabulary(self._model.name, text)

    def _doctor(self) -> DraftDoctor:
        core = self._model._core
        return DraftDoctor(core.examine, core.folder(self._model.name))

    def _on_tune(self, text: str, settings: State) -> str:
        return self._model._core.slide(self._model.name, text, settings)

    def _on_apply(self, text: str, base: str, overwrite: bool, force: bool = False) -> State:
        saved = line_ends.in_form_of(base, text)
        apply = partial(self._model.apply, saved, base=base, overwrite=overwrite, force=force)
        outcome = self._outcome(apply)
        if "file" in outcome:
            self._keep(None)
        return outcome

    def _on_history(self) -> list[State]:
        return [
            {
                "number": each.number,
                "time": each.time.timestamp(),
                "summary": each.summary,
                "text": each.text,
                "diff": each.diff.splitlines()[2:],
            }
            for each in reversed(self._model.config_history())
        ]

    def _on_restore(self, revision: int | None, force: bool) -> State:
        return self._outcome(partial(self._model.restore, revision, force=force))

    def _outcome(self, make_change: Callable[[], "Change"]) -> State:
        served = self._model._core.served_text(self._model.name)
        try:
            change = make_change()
        except BreakingChangeError as error:
            found = error.findings
            return {"stopped": [{"message": each.message, "line": each.line} for each in found]}
        file = self._model.config_text
        return {
            "file": file,
            "summary": change.summary,
            "seconds": change.seconds,
            "notes": change.notes,
            "undoable": bool(change.diff) or served not in (None, file),
        }

    def _table(self) -> Table:
        lines = line_ends.plain(self._model.config_text).splitlines()
        return Table(["Line", f"{self._model.name}/config.pbtxt"], list(enumerate(lines, 1)))


def _diff(before: str, after: str) -> list[str]:
    old, new = (line_ends.plain(text).split("\n") for text in (before, after))
    return list(difflib.unified_diff(old, new, lineterm="", n=2))[2:]
