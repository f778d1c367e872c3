"""The base of every panel.

A panel is `NAME.py`, `NAME.js` and, if it needs one, `NAME.css`. Two things cross the comm:

- State goes to the page. `_describe` returns all that the page shows, and is called after each
  action and, while someone can see the panel, on a timer. It is a trait, so a reloaded page gets
  it back, and it is pushed, so it keeps arriving while a cell runs.
- Actions come from the page. `panel.call("load", {name})` there runs the method
  `_on_load(name=...)` here, on a thread of its own, and resolves to what that returns. An
  exception becomes a message in the panel.

Where pushes do not arrive, `delivery.py` carries both. So make other widgets only in `_describe`.

To add a panel, write `_describe`, `_table` (the form without a widget front end) and the actions,
and export `definePanel(...)` from the script. To make it a tab, add a row to `app.TABS`.
"""

import logging
import re
import threading
import time
import uuid
import weakref
from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar, cast

import orjson
import traitlets
from IPython.core.getipython import get_ipython

from workbench._base.display import Table
from workbench._base.errors import WorkbenchError
from workbench._notebook.panels import assets
from workbench._notebook.panels.delivery import Widget

if TYPE_CHECKING:
    from workbench._api.base_model import BaseModel
    from workbench._api.model import Model  # noqa: F401 - named in a string below
    from workbench._api.remote import Connection
    from workbench._api.server import Server

State = dict[str, Any]
AnyModel = TypeVar("AnyModel", bound="BaseModel")
NO_CURL = "# curl needs the HTTP address, and only the gRPC one is known."
# Jupyter's server drops the kernel's connection on a message above 10 MiB.
UPLOAD_LIMIT_BYTES = 10_000_000
_CONTROLS = {
    r"call configure\(max_batch_size=(\d+)\)": r"set Maximum batch to \1 in the Batching tab",
    r"call cost_curve\(\) to measure again": "press Time it again in the simulator",
}

_log = logging.getLogger("workbench")


class Panel(Widget):
    """Subclasses set their own attributes, then call `__init__`."""

    _refresh_seconds: ClassVar[float] = 0.5

    _id = traitlets.Unicode().tag(sync=True)
    _state = traitlets.Dict().tag(sync=True)
    _watched = traitlets.Bool(False).tag(sync=True)

    def __init__(self, server: "Server | Connection | None" = None) -> None:
        name = type(self).__module__.rpartition(".")[2]
        self._esm, self._css = assets.script(name), assets.styles(name)
        self._owner = server
        self._lock = threading.RLock()
        self._ticking = False
        model_id = uuid.uuid4().hex
        super().__init__(model_id=model_id, _id=model_id)
        self.on_msg(Panel._receive)
        self._refresh()

    def _describe(self) -> State:
        """All that the page shows. It must be quick."""
        raise NotImplementedError

    def _table(self) -> Table:
        """What to show where there is no widget front end."""
        raise NotImplementedError

    def _wants_refresh(self) -> bool:
        return not self._state.get("stopped")

    def _needs_timer(self) -> bool:
        """A panel that nobody sees needs none, and a page that polls is its own timer."""
        return self._watched and self._wants_refresh() and not Widget._polled

    def _refresh(self) -> None:
        if self._must_wait:
            return
        with self._lock:
            if self.comm is None:
                return
            try:
                if self._owner is None or self._owner.running:
                    self._state = _as_json(self._describe())
                else:
                    self._state = {**self._state, "stopped": True}
            except Exception as error:
                self._state = {**self._state, "problem": explain(error)}
            if not self._ticking and self._needs_timer():
                self._ticking = True
                arguments = (weakref.ref(self), self._refresh_seconds)
                threading.Thread(
                    target=_tick, args=arguments, name="workbench-panel", daemon=True
                ).start()

    def _receive(self, message: State, buffers: list[memoryview]) -> None:
        if "watched" in message:
            self._watched = bool(message["watched"])
            self._refresh()
        elif "probe" in message:
            self._probe_pushes()
            self.send({"id": message["id"]})
        elif "poll" in message:
            self._hand_over()
            self._refresh()
            self.send({"id": message["id"]})
        else:
            threading.Thread(
                target=self._answer, args=(message, buffers), name="workbench-action", daemon=True
            ).start()

    def _answer(self, message: State, buffers: list[memoryview]) -> None:
        try:
            action = getattr(self, f"_on_{message['action']}")
            reply = {"result": _as_json(action(*map(bytes, buffers), **message["arguments"]))}
        except Exception as error:
            reply = {"error": explain(error), "kind": type(error).__name__}
        self.send({"id": message.get("id"), **reply})
        self._refresh()

    def __repr__(self) -> str:
        return self._fallback().text()

    def _repr_mimebundle_(self, **kwargs: Any) -> tuple[State, State] | None:
        # The page's message that the panel is visible would wait behind running cells.
        self._watched = True
        self._refresh()
        if shell := get_ipython():
            shell.display_pub.publish({"text/html": assets.reminder(self._id)})
        data, metadata = super()._repr_mimebundle_(**kwargs) or ({}, {})
        return {**data, "text/html": self._fallback().html()}, metadata

    def _fallback(self) -> Table:
        if self._state.get("stopped"):
            return Table([], [], "The server has stopped.")
        if "problem" in self._state:
            return Table([], [], self._state["problem"])
        return self._table()


class AnyModelPanel(Panel, Generic[AnyModel]):
    """A panel about one model, which need not be loaded, and may be on another server."""

    def __init__(self, model: AnyModel) -> None:
        self._model = model
        super().__init__(model._server)

    def _status(self) -> State:
        """The state that the page's `notReady` shows. Only a remote model has an `address`."""
        model = self._model
        status = {"name": model.name, "state": model.state, "reason": model.reason}
        if model._is_remote:
            status["address"] = str(model._endpoint.address())
        return status

    def _on_load_model(self) -> None:
        if not self._model._is_remote:
            cast("Server", self._model._server).load(self._model.name)


class ModelPanel(AnyModelPanel["Model"]):
    """A panel that needs a model served here."""


def explain(error: BaseException) -> str:
    """An error as a panel shows it. The traceback of an unexpected one goes to the debug log."""
    if isinstance(error, WorkbenchError):
        return error._panel_text or str(error)
    _log.debug("A panel met an unexpected error", exc_info=error)
    return f"{type(error).__name__}: {error}"


def panel_notices(notices: Sequence[str]) -> list[str]:
    """A model's notices as a panel shows them, with a control in place of each call."""
    for call, control in _CONTROLS.items():
        notices = [re.sub(call, control, text) for text in notices]
    return list(notices)


def free_path(subject: str, suffix: str) -> Path:
    """An unused, timestamped path in the kernel's folder, for a file that a panel saves."""
    stem = re.sub(r"[^\w.-]+", "-", subject)[:60].strip("-.") or "workbench"
    stem += time.strftime("-%Y%m%d-%H%M%S")
    paths = (Path.cwd() / f"{stem}{f'-{n}' * (n > 1)}{suffix}" for n in count(1))
    return next(path for path in paths if not path.exists())


def _as_json(value: object) -> Any:
    """Arrays become lists, and NaN, which the comm refuses, becomes None."""
    options = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NON_STR_KEYS
    return orjson.loads(orjson.dumps(value, option=options))


def _tick(reference: "weakref.ref[Panel]", seconds: float) -> None:
    while True:
        time.sleep(seconds)
        if (panel := reference()) is None:
            return
        with panel._lock:
            if panel.comm is None or not panel._needs_timer():
                panel._ticking = False
                return
            panel._refresh()
        del panel
