"""One model name on a server: which versions serve, and the state of the others."""

import threading
from collections import defaultdict
from collections.abc import Hashable, Iterable
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from workbench._base.errors import NotFoundError, UnavailableError, WorkbenchError
from workbench._models.backends.python.backend import SavedCode
from workbench._models.repository import ModelFolder
from workbench._server.runtime.model_version import ServedVersion
from workbench._server.telemetry import Captures, Statistics, Trace
from workbench._triton.config import Finding, ModelConfig


class State(StrEnum):
    READY = "READY"
    LOADING = "LOADING"
    UNLOADING = "UNLOADING"
    UNAVAILABLE = "UNAVAILABLE"


class VersionState(NamedTuple):
    state: State
    reason: str = ""
    unloaded: bool = False  # it is unavailable because it was unloaded, not because it failed


class ModelEntry:
    def __init__(self, name: str) -> None:
        self.name = name
        self.lock = threading.RLock()  # held while it is loaded, changed or unloaded
        self.trace = Trace()
        self.captures = Captures()
        self.statistics: defaultdict[int, Statistics] = defaultdict(Statistics)
        # Oldest first. Replaced whole and never changed, so routing needs no lock.
        self.served: dict[int, ServedVersion] = {}
        self.inactive: dict[int, VersionState] = {}  # each other version ever tried
        self.loading = False
        self.asked_for = False  # loaded for its own sake, not only as an ensemble's member
        self.error = ""  # why the last load failed, if it did
        self.traceback = ""  # of that error, if a Python model's own code raised it
        self.lacks_member = False  # whether that error was the failure of an ensemble's member
        self.warnings: list[Finding] = []
        self.config_text: str | None = None  # the file as it was last read or written
        self.stamp: Hashable = None  # the state of its files at the last attempt to load
        self.written: ModelConfig | None = None  # what the served config was completed from
        self.written_text = ""  # the same as text, which a file that failed to load is not
        self.serial = 0  # of the last load that built its Python code or function anew
        self.code_folder: Path | None = None
        self.code: SavedCode = frozenset()  # its Python files at the last attempt to load
        self.override: ModelConfig | None = None  # a config sent with a load call
        self.uploaded: ModelFolder | None = None  # files sent with a load call

    @property
    def state(self) -> tuple[State, str]:
        """The model's state as a whole, and the reason if there is one."""
        if served := self.served:
            if why := served[max(served)].why_not_ready():
                return State.UNAVAILABLE, why
            return State.READY, self.error
        if self.loading:
            return State.LOADING, ""
        if self.error:
            return State.UNAVAILABLE, self.error
        states = [each.state for each in list(self.inactive.values())]
        if State.UNLOADING in states:
            return State.UNLOADING, ""
        return State.UNAVAILABLE, "unloaded" if states else "not loaded"

    @property
    def broken(self) -> bool:
        """Whether a loaded version has lost all its instances for now."""
        return any(v.why_not_ready() and not v.why_unavailable() for v in self.served.values())

    def version_states(self) -> dict[int, VersionState]:
        states = dict(self.inactive)
        for number, version in self.served.items():
            why = version.why_not_ready()
            states[number] = VersionState(State.UNAVAILABLE if why else State.READY, why)
        return dict(sorted(states.items()))

    def mark(self, versions: Iterable[int], state: State, reason: str = "") -> None:
        """Note the state of versions that are not serving."""
        self.inactive |= dict.fromkeys(versions, VersionState(state, reason))

    def why_not_routed(self, version: int | None) -> WorkbenchError:
        """The error for a request that no version can take."""
        unknown, served = f"Request for unknown model: '{self.name}'", self.served
        if served and version is not None and version not in served:
            return NotFoundError(
                f"{unknown} version {version} is not found; the versions being served are "
                f"{list(served)}. Ask for one of those or for none, or change version_policy "
                "in config.pbtxt"
            )
        state, reason = self.state
        if state is State.LOADING or (state is State.UNLOADING and version is not None):
            return UnavailableError(f"model '{self.name}' is not in a ready state: it is {state}")
        if not (served or self.error):
            reason = f"{reason or state.lower()}; load it first"
        return NotFoundError(f"{unknown} has no available versions: {reason}")
