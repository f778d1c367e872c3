"""A recording in Chrome's trace event format, which Perfetto opens."""

import heapq
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import orjson

from workbench._base.files import write_file
from workbench._lab.recording import REASON_LABELS, REASONS, Column, Recording

_INSTANCES, _REQUESTS = 1, 2  # shown as two processes

Event = dict[str, Any]


def export(recording: Recording, path: str | os.PathLike[str]) -> None:
    label = recording.model + " (simulated)" * recording.simulated
    exporter = _Exporter(recording)
    events = [
        _name("process", _INSTANCES, 0, f"{label}: instances"),
        _name("process", _REQUESTS, 0, f"{label}: requests"),
        *exporter.changes(),
        *exporter.batches(),
        *exporter.requests(),
    ]
    write_file(path, orjson.dumps({"displayTimeUnit": "ns", "traceEvents": events}))


def _name(what: str, process: int, thread: int, name: str) -> Event:
    return {
        "ph": "M",
        "name": f"{what}_name",
        "pid": process,
        "tid": thread,
        "args": {"name": name},
    }


def _rows(starts: Column, ends: Column) -> list[int]:
    """Give each interval a row so that none overlap, which Perfetto requires of a track."""
    rows = [0] * len(starts)
    busy: list[tuple[int, int]] = []
    free: list[int] = []
    for index in np.argsort(starts, kind="stable").tolist():
        while busy and busy[0][0] <= starts[index]:
            heapq.heappush(free, heapq.heappop(busy)[1])
        rows[index] = heapq.heappop(free) if free else len(busy)
        heapq.heappush(busy, (int(ends[index]), rows[index]))
    return rows


class _Exporter:
    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._origin = recording._origin
        self._batches = {name: each.tolist() for name, each in recording._batches._asdict().items()}
        # An instance has one track, but an ensemble's requests overlap and need several.
        batches = recording._batches
        self._tracks: dict[int, int] = {}
        self._track_names: dict[tuple[int, int], int] = {}
        for instance in range(len(recording._instances)):
            own = np.flatnonzero(batches.instance == instance)
            rows = _rows(batches.started[own], batches.ended[own])
            for batch, row in zip(own.tolist(), rows, strict=True):
                track = self._track_names.setdefault((instance, row), len(self._track_names) + 1)
                self._tracks[batch] = track

    def _at(self, process: int, thread: int, time: int) -> Event:
        return {"pid": process, "tid": thread, "ts": (time - self._origin) / 1000}

    def _slice(self, process: int, thread: int, name: str, start: int, end: int) -> Event:
        length = (end - start) / 1000
        return {"ph": "X", "name": name, "dur": length, **self._at(process, thread, start)}

    def changes(self) -> Iterator[Event]:
        for period in self._recording._periods[1:]:
            if period.summary:
                at = self._at(_INSTANCES, 1, period.since)
                yield {"ph": "i", "s": "g", "name": period.summary, **at}

    def batches(self) -> Iterator[Event]:
        for (instance, _), track in self._track_names.items():
            yield _name("thread", _INSTANCES, track, self._recording._instances[instance])
        columns = self._batches
        for number, size in enumerate(self._recording._sizes().tolist()):
            track, rows = self._tracks[number], columns["rows"][number]
            times = [columns[key][number] for key in ("started", "executing", "splitting", "ended")]
            reason = REASON_LABELS[REASONS[columns["reason"][number]]]
            yield self._slice(_INSTANCES, track, f"batch of {rows}", times[0], times[3]) | {
                "args": {"batch": number, "requests": size, "rows": rows, "reason": reason}
            }
            yield self._slice(_INSTANCES, track, "model", times[1], times[2])

    def requests(self) -> Iterator[Event]:
        requests = self._recording._requests
        # Thread numbers are shared between processes, so these follow the instances'.
        first = len(self._track_names) + 1
        tracks = [first + row for row in _rows(requests.received, requests.replied)]
        for track in sorted(set(tracks)):
            yield _name("thread", _REQUESTS, track, "request")
        columns = (requests.received, requests.queued, requests.replied, requests.batch)
        for number, (received, queued, replied, batch) in enumerate(np.transpose(columns).tolist()):
            started, ended = self._batches["started"][batch], self._batches["ended"][batch]
            track = tracks[number]
            yield self._slice(_REQUESTS, track, "decode", received, queued)
            yield self._slice(_REQUESTS, track, "queue", queued, started)
            yield self._slice(_REQUESTS, track, "compute", started, ended) | {
                "args": {"batch": batch}
            }
            yield self._slice(_REQUESTS, track, "reply", ended, replied)
            # An arrow from its wait to its batch. Each end is inside its slice, to bind to it.
            flow = {"cat": "batching", "name": "joins", "id": number}
            yield {"ph": "s", **flow, **self._at(_REQUESTS, track, max(queued, started - 2))}
            target = self._at(_INSTANCES, self._tracks[batch], min(ended, started + 2))
            yield {"ph": "f", "bp": "e", **flow, **target}
