"""The repository panel: what is on disk, what is served, and export."""

from typing import TYPE_CHECKING, Literal

from workbench._base.display import Table
from workbench._base.errors import WorkbenchError
from workbench._notebook.panels import keras_models
from workbench._notebook.panels.panel import Panel, State

if TYPE_CHECKING:
    from workbench._api import Server

_FILES_SHOWN = 60


class RepositoryPanel(Panel):
    """Shows a server's models, loads and unloads them, and exports Keras models into it."""

    _refresh_seconds = 1.0

    def __init__(self, server: "Server", first: str | None = None) -> None:
        self._server, self._first = server, first
        super().__init__(server)

    def _describe(self) -> State:
        models = [
            {
                **model,
                "files": model["files"][:_FILES_SHOWN],
                "unloaded": self._is_unloaded(model["name"]),
                "file_count": len(model["files"]),
                "bytes": sum(size for _, size in model["files"]),
            }
            for model in self._server.index().models
        ]
        models.sort(key=lambda model: model["name"] != self._first)
        path = str(self._server.repository)
        return {"path": path, "models": models, "sources": list(keras_models.find())}

    def _is_unloaded(self, name: str) -> bool:
        status = self._server._core.status(name)
        return bool(status.unloaded) and not (status.configs or status.error)

    def _on_load(self, name: str) -> None:
        self._server.load(name)

    def _on_unload(self, name: str) -> None:
        self._server.unload(name)

    def _on_export(
        self, source: str, name: str, file_format: Literal["savedmodel", "onnx", "plan"]
    ) -> list[int]:
        found = keras_models.find()
        if source not in found:
            raise WorkbenchError(f"{source} is no longer a Keras model. Choose another.")
        return self._server.add(name, found[source], format=file_format).versions

    def _table(self) -> Table:
        return self._server.index()._table()
