"""The batching panel: load on a model, live charts, and the settings that shape its batches."""

import time
from operator import itemgetter
from statistics import fmean
from typing import TYPE_CHECKING, Any, cast

from workbench._base import gpus
from workbench._base.display import Table
from workbench._notebook.panels import assets
from workbench._notebook.panels.panel import AnyModelPanel, State
from workbench._notebook.panels.panel_load import PanelLoad

if TYPE_CHECKING:
    from workbench._api.base_model import BaseModel
    from workbench._api.model import Model

_SPAN_SECONDS = 30
_RECENT_SECONDS = 2  # What the headline numbers and the batch sizes cover.
_CLOCK_SLACK_SECONDS = 0.1  # Two readings of the activity date one moment a little differently.
_LATENCIES = ("p50_ms", "p95_ms", "p99_ms")
_COLUMNS = ("throughput", *_LATENCIES, "queue_ms", "compute_ms", "mean_batch_size")


class BatchingPanel(AnyModelPanel["BaseModel"]):
    """Charts all of a model's traffic, and can add load of its own."""

    def __init__(self, model: "BaseModel") -> None:
        self._load = PanelLoad.of(model)
        self._traffic: State | None = None
        self._changes: list[State] = []
        super().__init__(model)

    def _describe(self) -> State:
        status = self._status()
        load = self._load.describe()
        if status["state"] == "READY" and self._watched:
            self._follow(load["running"])
        return {
            "model": status,
            "batching": self._model._panel_batching() if status["state"] == "READY" else None,
            **load,
            "traffic": self._traffic,
            "gpus": [vars(gpu) for gpu in gpus.readings()],
            "plotly": assets.plotly_reference() if load["running"] or self._traffic else None,
        }

    def _follow(self, loading: bool) -> None:
        """Take in new traffic. When there is none, the charts stand still to be read."""
        activity = self._model.activity(_SPAN_SECONDS)
        busy = [window for window in activity.windows if window["throughput"]]
        live = bool(busy) and time.time() - busy[-1]["time"] < _RECENT_SECONDS
        newest = busy[-1]["time"] - _CLOCK_SLACK_SECONDS if busy else 0
        if self._traffic and not live and newest <= self._traffic["end"]:
            self._traffic = self._traffic | {"live": False}
        elif busy:
            changes = sorted([*activity.changes, *self._load.changes], key=itemgetter("time"))
            changes = [change | {"number": self._number(change)} for change in changes]
            traffic = summarize(activity.windows, self._load.windows(), changes, loading)
            self._traffic = traffic | {"live": live}
            seconds = time.time() - self._traffic["end"] + _RECENT_SECONDS
            self._traffic["batch_sizes"] = self._model.activity(seconds).batch_sizes

    def _number(self, change: State) -> int:
        """A change keeps its number while older ones slide off the charts."""
        for number, known in enumerate(self._changes, 1):
            same_time = abs(known["time"] - change["time"]) < _CLOCK_SLACK_SECONDS
            if same_time and known["summary"] == change["summary"]:
                return number
        self._changes.append(change)
        return len(self._changes)

    def _on_start(self, concurrency: int, protocol: str) -> None:
        if self._model._is_remote:
            protocol = self._model._endpoint.address().protocol
        self._load.start(self._model, concurrency, protocol)

    def _on_stop(self) -> None:
        self._load.stop()

    def _on_configure(self, **settings: Any) -> State:
        # The page switches these controls off for a remote model.
        change = cast("Model", self._model)._slide(settings)
        return {"seconds": change.seconds, "batching": self._model._panel_batching()}

    def _table(self) -> Table:
        title = f"Batching of {self._model.name}"
        rows = list((self._state["batching"] or {}).items())
        return Table(["Setting", "Value"], rows, title, ["model.activity() gives its traffic."])


def summarize(
    server: list[State], client: list[State], changes: list[State], loading: bool = False
) -> State:
    """The charts' columns, timed from the last traffic, and the headline numbers."""
    end = max(window["time"] for window in server if window["throughput"])
    server = [window for window in server if window["time"] <= end]
    client = [window for window in client if end - _SPAN_SECONDS <= window["time"] <= end]
    # A load's own latency includes the network, but it tells nothing once that load has ended.
    from_client = bool(client) and (loading or end - client[-1]["time"] < _RECENT_SECONDS)
    timed = client if from_client else server
    return {
        "end": end,
        "span": _SPAN_SECONDS,
        "server": _columns(server, _COLUMNS, end),
        # Another server's statistics give a mean, and no percentiles.
        "latency": _columns(timed, ("mean_ms",) if "mean_ms" in timed[0] else _LATENCIES, end),
        "latency_side": "client" if from_client else "server",
        "errors": sum(window["errors"] for window in client),
        "recent": _recent(server, _COLUMNS, end) | _recent(timed, _LATENCIES, end),
        "changes": [
            change | {"time": change["time"] - end}
            for change in changes
            if 0 <= end - change["time"] <= _SPAN_SECONDS
        ],
    }


def _columns(windows: list[State], keys: tuple[str, ...], end: float) -> State:
    columns = {key: [w[key] and round(w[key], 3) for w in windows] for key in keys}
    return columns | {"time": [round(window["time"] - end, 2) for window in windows]}


def _recent(windows: list[State], keys: tuple[str, ...], end: float) -> State:
    recent = [window for window in windows if end - window["time"] < _RECENT_SECONDS]
    return {key: _mean(recent, key) for key in keys}


def _mean(windows: list[State], key: str) -> float | None:
    """A window's figure counts by its requests, or a few stragglers would speak for thousands."""
    if key == "throughput":
        return fmean(window[key] for window in windows)
    busy = [window for window in windows if window["throughput"] and window[key] is not None]
    return fmean([w[key] for w in busy], [w["throughput"] for w in busy]) if busy else None
