"""The Keras models that a panel can offer to export, and what has become of an export."""

import sys
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from IPython.core.getipython import get_ipython

from workbench import mnist
from workbench._base.errors import NotFoundError
from workbench._models.adding.sources import Format
from workbench._models.loading.versions import model_file
from workbench._notebook.panels.panel import State
from workbench._triton.config import ModelConfig

if TYPE_CHECKING:
    from workbench._api import Server

_trainings: list[mnist.Training] = []  # the newest, and then the last one that gave a model


def remember(training: mnist.Training) -> None:
    """Offer this run's model too, though no variable may hold it."""
    earlier = [each for each in _trainings if each is not training and last_success(each)]
    _trainings[:] = [training, *earlier[:1]]


def last_success(training: mnist.Training) -> mnist.Training | None:
    return training if training.done and not training.error else training.previous


def find() -> dict[str, Any]:
    """Models by label: the last one trained in a panel, then those in the notebook's variables."""
    shell = get_ipython()
    candidates = {"Last trained model": next(filter(last_success, _trainings), None)}
    candidates |= shell.user_ns.copy() if shell else {}
    # If nobody has imported Keras there are no models, and importing it would take seconds.
    model_type = getattr(sys.modules.get("keras"), "Model", ())
    found = {}
    for label, value in candidates.items():
        if label.startswith("_"):
            continue
        # `isinstance` would ask lazy proxies for their `__class__`, and so wake them.
        if issubclass(type(value), model_type):
            found[label] = value
        elif type(value) is mnist.Training and (trained := last_success(value)):
            found[label] = trained.result()
    return found


def stored_formats(server: "Server") -> dict[str, str]:
    """By model, the format that it serves or last stored, so that a form can warn of a change."""
    formats = {}
    for name in server:
        with suppress(NotFoundError):  # its folder was deleted while it serves
            folder, status = server._core.folder(name), server._core.status(name)
            if versions := list(status.configs) or folder.versions():
                file = model_file(folder, versions[-1], status.newest or ModelConfig())
                formats[name] = file.title if file else "another kind of model"
    return formats


@dataclass(frozen=True)
class Exported:
    name: str
    version: int
    format: str

    def describe(self, server: "Server") -> State:
        """With the versions that are served now, which need not include this one."""
        return asdict(self) | {"served": list(server._core.status(self.name).configs)}


def export(server: "Server", model: Any, name: str, file_format: Format, force: bool) -> Exported:
    newest = server.add(name, model, format=file_format, force=force).stored_versions[-1]
    return Exported(name, newest.version, newest.format)


def serve(server: "Server", name: str, versions: list[int], force: bool) -> None:
    """The newest version alone is not pinned, so that the next export is served too."""
    is_newest = versions == server._core.folder(name).versions()[-1:]
    server[name].serve_versions("latest" if is_newest else versions, force=force)
