"""The repository panel: what is on disk, what is served, and export."""

from typing import TYPE_CHECKING

from workbench._base.display import Table
from workbench._base.errors import WorkbenchError
from workbench._models.adding.sources import Format
from workbench._notebook.panels import keras_models
from workbench._notebook.panels.panel import Panel, State, panel_notices

if TYPE_CHECKING:
    from workbench._api import Server

_FILES_SHOWN = 60


class RepositoryPanel(Panel):
    """Shows a server's models, chooses what to serve, and exports Keras models into it."""

    _refresh_seconds = 1.0

    def __init__(self, server: "Server", first: str | None = None) -> None:
        self._server, self._first = server, first
        self._exported: keras_models.Exported | None = None
        super().__init__(server)

    def _describe(self) -> State:
        models = [
            {
                **model,
                "notices": panel_notices(model["notices"]),
                "files": model["files"][:_FILES_SHOWN],
                "unloaded": self._is_unloaded(model["name"]),
                "file_count": len(model["files"]),
                "bytes": sum(size for _, size in model["files"]),
            }
            for model in self._server.index().models
        ]
        models.sort(key=lambda model: model["name"] != self._first)
        sources = list(keras_models.find())
        return {
            "path": str(self._server.repository),
            "models": models,
            "sources": sources,
            "formats": keras_models.stored_formats(self._server) if sources else {},
            "exported": self._exported and self._exported.describe(self._server),
        }

    def _is_unloaded(self, name: str) -> bool:
        status = self._server._core.status(name)
        return bool(status.unloaded) and not (status.configs or status.error)

    def _on_load(self, name: str) -> None:
        self._server.load(name)

    def _on_unload(self, name: str) -> None:
        self._server.unload(name)

    def _on_serve(self, name: str, versions: list[int], force: bool = False) -> None:
        keras_models.serve(self._server, name, versions, force)

    def _on_export(self, source: str, name: str, file_format: Format, force: bool = False) -> None:
        self._exported = None
        found = keras_models.find()
        if source not in found:
            raise WorkbenchError(f"{source} is no longer a Keras model. Choose another.")
        self._exported = keras_models.export(self._server, found[source], name, file_format, force)

    def _table(self) -> Table:
        return self._server.index()._table()
