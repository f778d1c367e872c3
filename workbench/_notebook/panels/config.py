"""The config panel: an editor for `config.pbtxt`, with sliders that edit the same text.

The page holds the text being edited and `base`, the file as it was when the edit began.
"""

import difflib
from typing import TYPE_CHECKING

from workbench._base.display import Table
from workbench._models.doctor.editor import DraftDoctor
from workbench._notebook.panels import line_ends
from workbench._notebook.panels.panel import ModelPanel, State
from workbench._triton import config
from workbench._triton.config.batching import edit_served_batching

if TYPE_CHECKING:
    from workbench._api import Model


class ConfigPanel(ModelPanel):
    """Edits a model's config and applies it to the live model."""

    _refresh_seconds = 1.0

    def __init__(self, model: "Model") -> None:
        self._draft: State | None = None  # Kept for a reloaded page.
        super().__init__(model)

    def _describe(self) -> State:
        return {"name": self._model.name, "file": self._model.config_text, "draft": self._draft}

    def _on_check(self, text: str, base: str) -> State:
        before = line_ends.plain(base)
        self._draft = None if text == before else {"text": text, "base": base}
        diff = difflib.unified_diff(before.split("\n"), text.split("\n"), lineterm="", n=2)
        return {
            **self._doctor().check(text),
            "batching": _batching_settings(text),
            "diff": list(diff)[2:],
        }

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
        return edit_served_batching(text, self._model._status().newest, **settings)

    def _on_apply(self, text: str, base: str, overwrite: bool) -> State:
        saved = line_ends.in_form_of(base, text)
        change = self._model.apply(saved, base=base, overwrite=overwrite)
        self._draft = None
        return {"file": saved, "summary": change.summary, "seconds": change.seconds}

    def _table(self) -> Table:
        lines = line_ends.plain(self._model.config_text).splitlines()
        return Table(["Line", f"{self._model.name}/config.pbtxt"], list(enumerate(lines, 1)))


def _batching_settings(text: str) -> State | None:
    """What the sliders show for a config's text; None if it cannot be read."""
    try:
        return config.batching_of(config.parse(text))
    except config.ConfigError:
        return None
