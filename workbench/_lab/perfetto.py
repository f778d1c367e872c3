"""A recording in Chrome's trace event format, which Perfetto opens."""

import heapq
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import count
from typing import Any

import numpy as np
import orjson

from workbench._base.files import write_file
from workbench._lab.places import stays_of, stream_ends
from workbench._lab.recording import REASON_LABELS, REASONS, Column, Recording
from workbench._lab.step_trace import StepTrace

_INSTANCES, _PLACES, _REQUESTS = 1, 2, 3  # shown as processes, as is each step of a pipeline

Event = dict[str, Any]
_Wait = tuple[int, int, str]  # from, to, and for what


def export(recording: Recording, path: str | os.PathLike[str]) -> None:
    label = recording.model + " (simulated)" * recording.simulated
    exporter = _Exporter(recording, recording._origin, _INSTANCES, threads := count(1))
    events = [
        _name("process", _INSTANCES, 0, f"{label}: instances"),
        _name("process", _REQUESTS, 0, f"{label}: requests"),
        *exporter.changes(),
        *exporter.batches(range(len(recording._batches.rows))),
    ]
    path_of: list[list[_Wait]] = [[] for _ in recording._batches.rows]
    if recording._pipeline and len(recording):
        trace = StepTrace(recording)
        path_of = _critical_paths(trace, len(path_of))
        for number, step in enumerate(trace.steps):
            process, member = _REQUESTS + 1 + number, trace.pipeline.members[step.model]
            lane = _Exporter(member, recording._origin, process, threads)
            events.append(_name("process", process, 0, f"{label}: step {step.name}"))
            events += lane.batches(np.unique(trace.batch[trace.step == number]).tolist())
    if recording._streams and len(recording) and not recording._is_ensemble:
        events += [_name("process", _PLACES, 0, f"{label}: places"), *exporter.places()]
    events += exporter.requests(path_of)
    write_file(path, orjson.dumps({"displayTimeUnit": "ns", "traceEvents": events}))


def _critical_paths(trace: StepTrace, batches: int) -> list[list[_Wait]]:
    """For each of the pipeline's own batches, what it waited for, in order."""
    paths: list[list[_Wait]] = [[] for _ in range(batches)]
    columns = np.array([trace.step, trace.caller_batch, trace.queued, trace.started, trace.ended])
    for number, batch, queued, started, ended in columns.T[trace.critical].tolist():
        if not (step := trace.steps[number]).caller:
            paths[batch].append((queued, started, f"{step.name}: queue"))
            paths[batch].append((started, ended, f"{step.name}: compute"))
    return [sorted(path) for path in paths]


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
    def __init__(
        self, recording: Recording, origin: int, process: int, threads: Iterator[int]
    ) -> None:
        """Thread numbers are shared between processes, so each is drawn from `threads`."""
        self._recording, self._origin = recording, origin
        self._process, self._threads = process, threads
        self._batches = {name: each.tolist() for name, each in recording._batches._asdict().items()}
        # An instance has one track, but an ensemble's requests overlap and need several.
        batches = recording._batches
        self._tracks: dict[int, int] = {}
        self._track_names: dict[tuple[int, int], int] = defaultdict(lambda: next(threads))
        for instance in range(len(recording._instances)):
            own = np.flatnonzero(batches.instance == instance)
            rows = _rows(batches.started[own], batches.ended[own])
            for batch, row in zip(own.tolist(), rows, strict=True):
                self._tracks[batch] = self._track_names[instance, row]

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

    def batches(self, numbers: Iterable[int]) -> Iterator[Event]:
        for (instance, _), track in self._track_names.items():
            yield _name("thread", self._process, track, self._recording._instances[instance])
        columns, sizes = self._batches, self._recording._sizes().tolist()
        for number in numbers:
            track, rows, size = self._tracks[number], columns["rows"][number], sizes[number]
            times = [columns[key][number] for key in ("started", "executing", "splitting", "ended")]
            reason = REASON_LABELS[REASONS[columns["reason"][number]]]
            yield self._slice(self._process, track, f"batch of {rows}", times[0], times[3]) | {
                "args": {"batch": number, "requests": size, "rows": rows, "reason": reason}
            }
            yield self._slice(self._process, track, "model", times[1], times[2])

    def places(self) -> Iterator[Event]:
        """A track for each place of each instance. An idle place is a gap in its track."""
        stays = np.transpose(stays_of(self._recording)).tolist()
        used = sorted({(instance, place) for _, instance, place, *_ in stays})
        tracks = {each: next(self._threads) for each in used}
        for (instance, place), track in tracks.items():
            name = f"{self._recording._instances[instance]} place {place}"
            yield _name("thread", _PLACES, track, name)
        for request, instance, place, _, started, ended in stays:
            yield self._slice(
                _PLACES, tracks[instance, place], f"request {request}", started, ended
            )

    def requests(self, path_of: list[list[_Wait]]) -> Iterator[Event]:
        recording = self._recording
        requests, streams = recording._whole_requests, recording._streams
        starts = recording._batches.started[requests.batch]
        ends = recording._batches.ended[requests.batch]
        if streams:
            starts, ends = streams.spans.started, stream_ends(recording)
            requests = requests._replace(replied=ends)
        first = next(self._threads)
        tracks = [first + row for row in _rows(requests.received, requests.replied)]
        for track in sorted(set(tracks)):
            yield _name("thread", _REQUESTS, track, "request")
        columns = (requests.received, requests.queued, requests.replied, requests.batch)
        for request, at in np.transpose(streams.responses).tolist() if streams else ():
            mark = {"ph": "i", "s": "t", "name": "response", "args": {"request": request}}
            yield mark | self._at(_REQUESTS, tracks[request], at)
        for number, row in enumerate(np.transpose([*columns, starts, ends]).tolist()):
            received, queued, replied, batch, started, ended = row
            track = tracks[number]
            yield self._slice(_REQUESTS, track, "decode", received, queued)
            yield self._slice(_REQUESTS, track, "queue", queued, started)
            name = "steps" if self._recording._is_ensemble else "compute"
            yield self._slice(_REQUESTS, track, name, started, ended) | {"args": {"batch": batch}}
            free = started  # slices must nest, and a decoupled step can overlap the next
            for start, end, name in path_of[batch]:
                if (start := max(start, free)) < (end := min(end, ended)):
                    args, free = {"args": {"request": number}}, end
                    yield self._slice(_REQUESTS, track, name, start, end) | args
            if not streams:
                yield self._slice(_REQUESTS, track, "reply", ended, replied)
            # An arrow from its wait to its batch. Each end is inside its slice, to bind to it.
            flow = {"cat": "batching", "name": "joins", "id": number}
            yield {"ph": "s", **flow, **self._at(_REQUESTS, track, max(queued, started - 2))}
            inside = min(self._batches["ended"][batch], self._batches["started"][batch] + 2)
            target = self._at(_INSTANCES, self._tracks[batch], inside)
            yield {"ph": "f", "bp": "e", **flow, **target}
