"""The timeline panels: each request flowing into its batch, and what shaped the traffic."""

from collections import deque
from time import perf_counter_ns
from typing import TYPE_CHECKING, Any

import numpy as np
import orjson
import traitlets

from workbench._base.display import Table
from workbench._lab.explanation import advice_on_shapes
from workbench._lab.places import places_of, stays_of, stream_ends
from workbench._lab.recording import REASON_LABELS, REASONS, Recording, recording_from_trace
from workbench._lab.run_file import SUFFIX
from workbench._lab.step_trace import StepTrace
from workbench._lab.steps import StepFigures
from workbench._lab.trace_window import TraceWindow
from workbench._notebook.panels.panel import ModelPanel, Panel, State, free_path
from workbench._notebook.panels.panel_load import PanelLoad
from workbench._triton.tensors import Array

if TYPE_CHECKING:
    from workbench._api import Model

# Packing holds the interpreter that the server needs, so a live picture has only the latest
# requests. A pause, or the end of the traffic, brings all the rest.
_LIVE_REQUESTS = 2000
_IDLE_NS = 1_000_000_000
_REPLYING_NS = 10_000_000  # a batch that ended more lately may not have its replies yet
_DRAWN_RESPONSES = 100_000  # the latest; earlier requests are bars with no marks
_KEPT_PICTURES = 4  # the page may pause on one that is no longer the newest


class RecordingPanel(Panel):
    """Draws one recording."""

    _picture = traitlets.Bytes().tag(sync=True)

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        super().__init__()
        self._picture = _picture_of(recording)

    def _wants_refresh(self) -> bool:
        return False

    def _describe(self) -> State:
        return {"model": None, "paused": False, "simulated": self._recording.simulated}

    def _on_save(self, kind: str, at: int) -> str:
        return _save(self._recording, kind)

    def _table(self) -> Table:
        return self._recording._table()


class TimelinePanel(ModelPanel):
    """Follows all of a model's traffic, and can add load of its own."""

    _refresh_seconds = 1.0

    _picture = traitlets.Bytes().tag(sync=True)

    def __init__(self, model: "Model") -> None:
        self._ends: deque[tuple[int, int]] = deque(maxlen=_KEPT_PICTURES)  # serial number, time
        self._held: Recording | None = None  # the picture that is paused
        self._load = PanelLoad.of(model)
        self._serial = 0
        self._origin_ns = perf_counter_ns()
        self._paused = self._active = False
        super().__init__(model)

    def _describe(self) -> State:
        if self._watched and not self._paused:
            self._follow()
        return {
            "model": self._status(),
            "paused": self._paused,
            "active": self._active,
            "serial": self._serial,
            **self._load.describe(),
        }

    def _follow(self) -> None:
        now = perf_counter_ns()
        last_ns = self._model._core.last_batch_ns(self._model.name, now - _REPLYING_NS)
        if last_ns is None:  # an ensemble's graph is drawn before its first request
            if (recording := self._recording(0))._pipeline and not len(recording):
                picture = _picture_of(recording, 0, self._origin_ns)
                self._serial += picture != self._picture  # the page redraws on a new state
                self._picture = picture
            return
        was_active, self._active = self._active, now - last_ns < _IDLE_NS
        seen = bool(self._ends) and self._ends[-1][1] == last_ns
        if seen and (self._active or not was_active):
            return
        self._serial += 1
        self._ends.append((self._serial, last_ns))
        recording = self._recording(self._serial, _LIVE_REQUESTS if self._active else None)
        self._picture = _picture_of(recording, self._serial, self._origin_ns)

    def _recording(self, serial: int, most: int | None = None) -> Recording:
        name, until_ns = self._model.name, dict(self._ends).get(serial)
        return recording_from_trace(
            name, self._model._core.trace(name, until_ns=until_ns, most=most)
        )

    def _on_pause(self, at: int | None) -> None:
        """Hold the picture with that serial number, or with None follow again."""
        with self._lock:
            self._paused, self._held = at is not None, None
            if at is None:
                self._ends.clear()
            elif at in dict(self._ends):
                self._held = self._recording(at)
                self._picture = _picture_of(self._held, at, self._origin_ns)

    def _on_save(self, kind: str, at: int) -> str:
        with self._lock:
            recording = self._held or self._recording(at)
        return _save(recording, kind)

    def _on_start(self, concurrency: int) -> None:
        self._load.start(self._model, concurrency)
        self._on_pause(None)

    def _on_stop(self) -> None:
        self._load.stop()

    def _table(self) -> Table:
        return self._model.trace()._table()


def _picture_of(recording: Recording, serial: int = 0, origin_ns: int | None = None) -> bytes:
    explanation = recording.explain()
    scope, insights = explanation._scope, list(explanation)
    told = {"scope": scope, "insights": insights, "graph": _graph(recording)}
    return pack(recording, origin_ns=origin_ns, serial=serial, **told)


def _graph(recording: Recording) -> list[State]:
    """Each step, with its figures for the latest traffic if it had any."""
    if not recording._pipeline:
        return []
    nodes = {step.name: vars(step) for step in recording._pipeline.steps}
    if not len(recording):
        return list(nodes.values())
    window = TraceWindow(recording)
    nodes |= {name: vars(s) for name, s in StepTrace(recording, window.chosen).figures().items()}
    if recording._is_ensemble:
        return list(nodes.values())
    # A Python model that calls others is a node too, under the name that its steps know it by.
    times = (window.queue / 1e6, window.compute / 1e6)
    own = StepFigures("", recording.model, *times, window.batches.rows.mean(), window.busy)
    return [vars(own), *nodes.values()]


def _save(recording: Recording, kind: str) -> str:
    path = free_path(recording.model, ".json" if kind == "perfetto" else SUFFIX)
    (recording.to_perfetto if kind == "perfetto" else recording.save)(path)
    return str(path)


def pack(recording: Recording, *, origin_ns: int | None = None, **extra: Any) -> bytes:
    """Encode a recording for `shared/timeline_data.js`, which decodes it.

    The bytes are the header's length, a JSON header, the columns that it lists, and then for a
    pipeline each member packed likewise, all aligned to eight bytes. Times become microseconds
    since `origin_ns`, by default the first arrival. Requests are sorted by when they were queued,
    and batches by when they left. `extra` goes into the header.
    """
    origin = recording._origin if origin_ns is None else origin_ns
    requests, batches, pipeline = recording._requests, recording._batches, recording._pipeline
    by_leaving, by_queueing = _order(batches.assigned), _order(requests.queued)
    requests = requests._replace(batch=_places(batches.assigned)[requests.batch])
    columns = [("batches", "period", recording._formed_in[by_leaving].astype("<i4"))]
    for table, source, order, times, counts in (
        ("requests", requests, by_queueing, "received queued replied", "batch rows shape"),
        ("batches", batches, by_leaving, "assigned started ended", "instance reason rows merged"),
    ):
        for name in times.split():
            columns.append((table, name, (getattr(source, name)[order] - origin) / 1000))
        for name in counts.split():
            columns.append((table, name, getattr(source, name)[order].astype("<i4")))
    if recording._streams and len(recording):
        columns += _stream_columns(recording, origin)
    members = []
    if pipeline and len(recording):
        columns += [("calls", name, each.astype("<i4")) for name, each in _calls(recording).items()]
        members = [pack(member, origin_ns=origin) for member in pipeline.members.values()]
    columns.sort(key=lambda column: -column[2].itemsize)
    header = orjson.dumps(
        {
            "model": recording.model,
            "simulated": recording.simulated,
            "instances": recording._instances,
            "shapes": recording._shapes,
            "advice_on_shapes": advice_on_shapes(recording),
            "reasons": [[str(reason), REASON_LABELS[reason]] for reason in REASONS],
            "periods": [
                {
                    "since": (period.since - origin) / 1000,
                    "summary": period.summary,
                    "delay": period.settings.delay_ns / 1000,
                    "max": period.settings.max_batch_size,
                    "preferred": period.settings.preferred,
                    "slots": period.slots,
                    "places": places_of(period),
                }
                for period in recording._periods
            ],
            "columns": [(table, name, each.itemsize, len(each)) for table, name, each in columns],
            "steps": pipeline.steps if members and pipeline else [],
            "members": [len(member) for member in members],
            "ensemble": bool(members) and recording._is_ensemble,
            **extra,
        },
        option=orjson.OPT_SERIALIZE_NUMPY,
    )
    header, body = _aligned(header), _aligned(b"".join(each.tobytes() for *_, each in columns))
    return b"".join([len(header).to_bytes(8, "little"), header, body, *members])


def _stream_columns(recording: Recording, origin: int) -> list[tuple[str, str, Array]]:
    """Each request whole, its responses, and its stays in the instances' places."""
    assert recording._streams
    turns, spans, responses = recording._streams
    stays, ends = stays_of(recording), stream_ends(recording)
    first = recording._streams.first_and_last()[0]
    drawn = _order(responses.at)[-_DRAWN_RESPONSES:]
    drawn = drawn[_order(responses.request[drawn])]
    times = {
        "streams.received": spans.received,
        "streams.started": spans.started,
        "streams.first": np.where(first > 0, first, ends),
        "streams.ended": ends,
        "responses.at": responses.at[drawn],
        "stays.started": stays.started,
        "stays.ended": stays.ended,
    }
    counts = {
        "requests.stream": turns.request[_order(recording._requests.queued)],
        "streams.batch": _places(recording._batches.assigned)[recording._whole_requests.batch],
        "streams.complete": spans.ended > 0,
        "streams.responses": np.bincount(responses.request, minlength=len(ends)),
        "responses.request": responses.request[drawn],
        **{f"stays.{key}": getattr(stays, key) for key in ("request", "instance", "place", "rows")},
    }
    columns = {name: (each - origin) / 1000 for name, each in times.items()}
    columns |= {name: each.astype("<i4") for name, each in counts.items()}
    return [(*name.partition(".")[::2], each) for name, each in columns.items()]


def _calls(recording: Recording) -> dict[str, Array]:
    """A pipeline's calls, which count batches and requests in their packed order."""
    trace = StepTrace(recording)
    batch, request = trace.caller_batch.copy(), trace.request.copy()
    callers = {"": recording}
    for number, step in enumerate(trace.steps):
        own = trace.step == number
        member = callers[step.name] = trace.pipeline.members[step.model]
        batch[own] = _places(callers[step.caller]._batches.assigned)[batch[own]]
        request[own] = _places(member._requests.queued)[request[own]]
    return {"step": trace.step, "batch": batch, "request": request, "critical": trace.critical}


def _order(times: Array) -> Array:
    return np.argsort(times, kind="stable")


def _places(times: Array) -> Array:
    return _order(_order(times))


def _aligned(data: bytes) -> bytes:
    return data + b" " * (-len(data) % 8)
