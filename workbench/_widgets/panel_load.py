"""The one load that a model's panels share, so that any of them can stop what another started."""

import weakref
from typing import TYPE_CHECKING

from workbench._widgets.panel import State, explain

if TYPE_CHECKING:
    from workbench._api import Model, Server
    from workbench._api.remote import Connection, RemoteModel
    from workbench._lab.load.jobs import Load

_LOAD_SECONDS = 600  # A load whose panel was closed or forgotten must not run for ever.

_by_server: "weakref.WeakKeyDictionary[Server | Connection, dict[str, PanelLoad]]"
_by_server = weakref.WeakKeyDictionary()


class PanelLoad:
    def __init__(self) -> None:
        self.job: Load | None = None
        self._settings: State | None = None

    @classmethod
    def of(cls, model: "Model | RemoteModel") -> "PanelLoad":
        return _by_server.setdefault(model._server, {}).setdefault(model.name, cls())

    def start(self, model: "Model | RemoteModel", concurrency: int, protocol: str = "http") -> None:
        self.stop()
        self.job = model.start_load(concurrency, protocol=protocol, seconds=_LOAD_SECONDS)
        self._settings = {"concurrency": concurrency, "protocol": protocol}

    def stop(self) -> None:
        job, self.job, self._settings = self.job, None, None
        if job:
            job.stop()

    def describe(self) -> State:
        job = self.job
        return {
            "load": self._settings,
            "running": job is not None and not job.done,
            "load_error": explain(job.error) if job and job.error else None,
        }
