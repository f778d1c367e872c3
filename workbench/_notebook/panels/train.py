"""The train panel: choose a network, watch it learn, export it."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from workbench import mnist
from workbench._base.display import Table
from workbench._base.errors import CancelledError, WorkbenchError
from workbench._notebook.panels import assets, keras_models
from workbench._notebook.panels.panel import Panel, State, explain

if TYPE_CHECKING:
    from workbench._api import Server

DIGIT_MODEL = "mnist"


class TrainPanel(Panel):
    """Trains a digit classifier. With a server, it offers to export the result there."""

    _refresh_seconds = 0.3

    def __init__(
        self, server: "Server | None" = None, *, training: mnist.Training | None = None
    ) -> None:
        self._server = server
        self._training = training
        self._exported: State | None = None
        if training:
            keras_models.remember(training)
        super().__init__()

    @property
    def training(self) -> mnist.Training | None:
        """The `Training` that the panel shows, or None. Its `result()` is the Keras model."""
        return self._training

    def _wants_refresh(self) -> bool:
        return bool(self._state.get("running"))

    def _describe(self) -> State:
        state = {
            "target": DIGIT_MODEL if self._server and self._server.running else None,
            "exported": self._exported,
        }
        if (training := self._training) is None:
            return state
        return state | {
            # Read first, so that the last refresh has the final figures.
            "running": not training.done,
            "error": _failure(training.error),
            "settings": _form(training),
            "stage": training.stage,
            "progress": training.progress,
            "history": training.history,
            "accuracy": training.accuracy,
            "confusion": training.confusion,
            "notices": training.notices,
            "plotly": assets.plotly_reference() if training.history else None,
        }

    def _on_start(self, **settings: Any) -> None:
        with self._lock:
            if self._training and not self._training.done:
                raise WorkbenchError("A training is running already. Stop it first.")
            self._training = mnist.train(**settings)
            self._exported = None
            keras_models.remember(self._training)

    def _on_stop(self) -> None:
        if self._training:
            self._training.stop()

    def _on_export(self, file_format: Literal["savedmodel", "onnx"]) -> None:
        if not (self._server and self._training):
            raise WorkbenchError("There is no trained model to export, or no server to take it.")
        model = self._server.add(DIGIT_MODEL, self._training.result(), format=file_format)
        self._exported = {"name": model.name, "versions": model.versions, "format": file_format}

    def _table(self) -> Table:
        if self._training is None:
            return Table([], [], "Nothing trained yet. workbench.mnist.train() starts a run.")
        return self._training._table()


def _failure(error: BaseException | None) -> str | None:
    return None if error is None or isinstance(error, CancelledError) else explain(error)


def _form(training: mnist.Training) -> State:
    settings = dict(vars(training._settings))
    source = settings.pop("source")
    return settings | {"data_dir": str(source) if isinstance(source, Path) else None}
