"""The train panel: choose a network, watch it learn, export it."""

from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from workbench import mnist
from workbench._base.display import Table
from workbench._base.errors import CancelledError, WorkbenchError
from workbench._models.adding.sources import Format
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
        self._exports: WeakKeyDictionary[Any, State] = WeakKeyDictionary()  # by Keras model
        if training:
            keras_models.remember(training)
        super().__init__()

    @property
    def training(self) -> mnist.Training | None:
        """The `Training` that the panel shows, or None. Its `result()` is the Keras model."""
        return self._training

    def _wants_refresh(self) -> bool:
        return bool(self._state.get("running")) or super()._wants_refresh()

    def _describe(self) -> State:
        if (training := self._training) is None:
            return {"running": False}
        return {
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
            "trained": self._describe_trained(training) if training.done else None,
        }

    def _describe_trained(self, training: mnist.Training) -> State | None:
        """The model to export. After a training that gave none, that is the one before."""
        if (trained := keras_models.last_success(training)) is None:
            return None
        state: State = {"earlier": trained is not training, "accuracy": trained.accuracy}
        if (server := self._server) and server.running:
            exports = self._exports.get(trained.result(), {})
            state |= {
                "name": DIGIT_MODEL,
                "formats": keras_models.stored_formats(server),
                "exports": [each.describe(server) for each in exports.values()],
            }
        return state

    def _on_start(self, **settings: Any) -> None:
        with self._lock:
            start = self._training.train_again if self._training else mnist.train
            self._training = start(**settings)
            keras_models.remember(self._training)

    def _on_stop(self) -> None:
        if self._training:
            self._training.stop()

    def _on_export(self, name: str, file_format: Format, force: bool = False) -> None:
        trained = self._training and keras_models.last_success(self._training)
        if not (self._server and trained):
            raise WorkbenchError("There is no trained model to export, or no server to take it.")
        model = trained.result()
        exported = keras_models.export(self._server, model, name, file_format, force)
        self._exports[model] = self._exports.get(model, {}) | {name: exported}

    def _on_serve(self, name: str, versions: list[int], force: bool = False) -> None:
        assert self._server
        keras_models.serve(self._server, name, versions, force)

    def _on_load(self, name: str) -> None:
        assert self._server
        self._server.load(name)

    def _table(self) -> Table:
        if self._training is None:
            return Table([], [], "Nothing trained yet. workbench.mnist.train() starts a run.")
        return self._training._table()


def _failure(error: BaseException | None) -> str | None:
    return None if error is None or isinstance(error, CancelledError) else explain(error)


def _form(training: mnist.Training) -> State:
    settings = training._settings
    return vars(settings) | {"data_dir": settings.data_dir and str(settings.data_dir)}
