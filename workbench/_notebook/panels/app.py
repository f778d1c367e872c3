"""The app: a header about the server and the chosen model, over one tab for each panel."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from workbench._base.display import Table
from workbench._notebook.panels.batching import BatchingPanel
from workbench._notebook.panels.config import ConfigPanel
from workbench._notebook.panels.draw import DrawPanel, reads_digits
from workbench._notebook.panels.log import LogPanel
from workbench._notebook.panels.panel import Panel, State, panel_notices
from workbench._notebook.panels.repository import RepositoryPanel
from workbench._notebook.panels.request import RequestPanel
from workbench._notebook.panels.runs import RunsPanel
from workbench._notebook.panels.simulator import SimulatorPanel
from workbench._notebook.panels.timeline import TimelinePanel
from workbench._notebook.panels.train import DIGIT_MODEL, TrainPanel

if TYPE_CHECKING:
    from workbench._api import Model, Server


@dataclass(frozen=True)
class Tab:
    label: str
    build: Callable[[Any], Panel]
    per_model: bool  # Whether `build` takes the chosen model rather than the server.


TABS = {
    "train": Tab("Train", TrainPanel, per_model=False),
    "repository": Tab("Repository", RepositoryPanel, per_model=False),
    "config": Tab("Config", ConfigPanel, per_model=True),
    "draw": Tab("Draw", DrawPanel, per_model=True),
    "batching": Tab("Batching", BatchingPanel, per_model=True),
    "timeline": Tab("Timeline", TimelinePanel, per_model=True),
    "runs": Tab("Runs", RunsPanel, per_model=True),
    "simulate": Tab("Simulate", SimulatorPanel, per_model=True),
    "debug": Tab("Debug", LogPanel, per_model=True),
}
_IN_PLACE_OF_DRAW = Tab("Request", RequestPanel, per_model=True)


class App(Panel):
    """Train, export, configure, try and measure the models of one server."""

    def __init__(self, server: "Server") -> None:
        self._server = server
        self._tab = next(iter(TABS))
        self._chosen = DIGIT_MODEL
        # Panels outlive a change of model, so that an unapplied edit is still there on return.
        self._panels: dict[tuple[str, str | None], Panel] = {}
        self._draws = {DIGIT_MODEL: True}  # As last seen: only a served model shows its tensors.
        super().__init__(server)

    def close(self) -> None:
        """Close the app and its panels. The server keeps running."""
        for panel in self._panels.values():
            panel.close()
        super().close()

    def _describe(self) -> State:
        server = self._server
        names = list(server)
        name = self._chosen if self._chosen in names else next(iter(names), None)
        model = None if name is None else server[name]
        tabs = self._tabs(model)
        on_cpu = model._cpu_notices() if model else []
        notices = [*server.notices, *(_warnings_first(model) if model else [])]
        if isinstance(repository := self._panels.get(("Repository", None)), RepositoryPanel):
            repository._first = name
        return {
            "addresses": {
                "HTTP": server.http_url,
                "gRPC": server.grpc_url,
                "Metrics": server.metrics_url,
            },
            "models": names,
            "model": name,
            "state": model and model.state,
            "versions": model.versions if model else [],
            "notices": [text for text in notices if text not in on_cpu],
            "cpu_notices": on_cpu,
            "tab": self._tab,
            "tabs": [
                {"key": key, "label": tab.label, "widget": self._reference(tab, name)}
                for key, tab in tabs.items()
            ],
        }

    def _tabs(self, model: "Model | None") -> dict[str, Tab]:
        if model and model.state == "READY":
            self._draws[model.name] = reads_digits(model.metadata())
        draws = model is None or self._draws.get(model.name)
        return TABS if draws else TABS | {"draw": _IN_PLACE_OF_DRAW}

    def _reference(self, tab: Tab, model_name: str | None) -> str | None:
        key = tab.label
        name = model_name if tab.per_model else None
        if tab.per_model and name is None:
            return None
        if (key, name) not in self._panels or not self._panels[key, name]._is_reachable:
            subject = self._server if name is None else self._server[name]
            self._panels[key, name] = tab.build(subject)
        return f"anywidget:{self._panels[key, name].model_id}"

    def _on_select(self, tab: str, model: str | None) -> None:
        self._tab = tab
        self._chosen = model or self._chosen

    def _table(self) -> Table:
        return self._server._table()


def _warnings_first(model: "Model") -> list[str]:
    """The header folds a long list, and what an export did matters less than what runs where."""
    exported = model._export_notes()
    return panel_notices(sorted(model.notices, key=exported.__contains__))
