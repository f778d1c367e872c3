"""Every request and batch of some traffic, measured or simulated, as columns.

Times are integer nanoseconds on one clock with an arbitrary zero, so that replaying them through
the batching policy is exact.
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeAlias, cast

import numpy as np
from numpy.typing import NDArray

from workbench._base.display import ShownAsTable, Table
from workbench._lab.figures import counted, duration, figure
from workbench._models.loading.pipeline_steps import PipelineStep
from workbench._server import ENSEMBLE, ConfigRecord, TraceColumns
from workbench._server.scheduling import BatchSettings, Reason, slots_of
from workbench._triton.tensors import Array

if TYPE_CHECKING:
    from workbench._lab.explanation import Explanation
    from workbench._lab.steps import Steps

Column: TypeAlias = NDArray[np.int64]
# The name and the shape, without the batch axis, of each input; a ragged one has no shape.
Shape: TypeAlias = tuple[tuple[str, tuple[int, ...] | None], ...]
REASONS: tuple[str, ...] = (*Reason, ENSEMBLE)
REASON_LABELS = {
    Reason.FULL: "full",
    Reason.PREFERRED: "preferred size",
    Reason.DELAY: "delay ran out",
    Reason.NO_DELAY: "no delay",
    Reason.SHAPES: "shapes differed",
    Reason.INSTANCE_FREE: "instance came free",
    Reason.UNBATCHED: "no batching",
    Reason.SEQUENCE: "sequence step",
    ENSEMBLE: "ensemble",
}

REASON_CODES = {reason: code for code, reason in enumerate(REASONS)}


def _columns(rows: Iterable[Sequence[int]], width: int) -> Column:
    return np.ascontiguousarray(np.array(list(rows), np.int64).reshape(-1, width).T)


class Requests(NamedTuple):
    """One int64 column for each field. Only requests that succeeded are here."""

    received: Column  # from here to `queued` it is decoded
    queued: Column
    replied: Column  # from its batch's `ended` to here its reply is encoded
    rows: Column
    shape: Column  # an index into the recording's shapes
    priority: Column
    batch: Column  # an index into the recording's batches

    @classmethod
    def of(cls, rows: Iterable[Sequence[int]]) -> Self:
        """From one tuple for each request, in the order of the fields."""
        return cls(*_columns(rows, len(cls._fields)))


class Batches(NamedTuple):
    """One int64 column for each field."""

    instance: Column  # an index into the recording's instances
    reason: Column  # an index into REASONS
    rows: Column
    merged: Column  # how many later batches joined it as the instance took it
    formed: Column  # its last request joined
    assigned: Column  # the policy gave it to the instance
    started: Column  # the instance began to gather the inputs
    executing: Column
    splitting: Column
    ended: Column
    released: Column  # the policy learnt that the instance was free again

    @classmethod
    def of(cls, rows: Iterable[Sequence[int]]) -> Self:
        """From one tuple for each batch, in the order of the fields."""
        return cls(*_columns(rows, len(cls._fields)))


class Calls(NamedTuple):
    """One int64 column for each field, with a row for each time that a step ran for a batch."""

    step: Column  # an index into the pipeline's steps
    batch: Column  # into the batches of the step's caller or, if it has none, the recording's own
    request: Column  # into the requests of the step's model

    @classmethod
    def of(cls, rows: Iterable[Sequence[int]]) -> Self:
        """From one tuple for each call, in the order of the fields."""
        return cls(*_columns(rows, len(cls._fields)))


class Turns(NamedTuple):
    """Two more columns for `Requests`, where a request has a row for each batch that it ran in."""

    request: Column  # an index into the spans
    slot: Column  # its place on the instance, under sequence batching


class Spans(NamedTuple):
    """One int64 column for each field, with a row for each request however many batches it took."""

    received: Column
    queued: Column
    started: Column  # its first batch, which may be from before the recording
    ended: Column  # 0 if it failed, was cancelled or was still running


class Responses(NamedTuple):
    """One int64 column for each field. Each request's responses are in order."""

    request: Column  # an index into the spans
    at: Column  # the model sent it


class Streams(NamedTuple):
    """What a recording also holds for a decoupled or an iterative model."""

    turns: Turns
    spans: Spans
    responses: Responses

    def first_and_last(self) -> tuple[Column, Column]:
        """The times of each request's first and last responses, or its end if it had none."""
        first, last = self.spans.ended.copy(), self.spans.ended.copy()
        request, at = self.responses
        for times, order in ((first, 1), (last, -1)):
            answered, index = np.unique(request[::order], return_index=True)
            times[answered] = at[::order][index]
        return first, last

    def _of_rows(self, kept: NDArray[np.bool_]) -> "Streams":
        used, request = np.unique(self.turns.request[kept], return_inverse=True)
        own = np.isin(self.responses.request, used)
        return Streams(
            Turns(request, self.turns.slot[kept]),
            Spans(*(column[used] for column in self.spans)),
            Responses(np.searchsorted(used, self.responses.request[own]), self.responses.at[own]),
        )


@dataclass(frozen=True)
class Pipeline:
    """The steps behind an ensemble's requests, or behind a Python model's calls to others."""

    steps: Sequence[PipelineStep]  # each follows its caller and those that it waits for
    members: Mapping[str, "Recording"]  # all that each step's model did meanwhile, for anyone
    calls: Calls

    def _behind(self, rows: slice) -> "Pipeline":
        """The part that those rows of the pipeline's own batches waited for."""
        step_of, batch, request = (column.copy() for column in self.calls)
        kept = np.zeros(len(batch), bool)
        ran = {"": np.arange(rows.start, rows.stop)}
        for number, step in enumerate(self.steps):
            kept |= (own := (step_of == number) & np.isin(batch, ran[step.caller]))
            ran[step.name] = self.members[step.model]._requests.batch[request[own]]
        spans, members = {}, {}
        for name, member in self.members.items():
            used = np.concatenate([ran[step.name] for step in self.steps if step.model == name])
            span = spans[name] = slice(used.min(), used.max() + 1) if len(used) else slice(0, 0)
            members[name] = member._excerpt(span.start, span.stop - span.start)
        firsts = {"": rows.start} | {step.name: spans[step.model].start for step in self.steps}
        for number, step in enumerate(self.steps):
            own = step_of == number
            new_rows = np.cumsum(self.members[step.model]._in_batches(spans[step.model])) - 1
            batch[own] -= firsts[step.caller]
            request[own] = new_rows[request[own]]
        return Pipeline(self.steps, members, Calls(step_of[kept], batch[kept], request[kept]))


@dataclass(frozen=True)
class Period:
    """The batching in force from `since` until the next period."""

    settings: BatchSettings
    instances: int
    since: int = 0
    summary: str = ""  # a few words on what changed
    reloaded: bool = False  # whether the model may be another from here on
    batched: bool = True  # False if max_batch_size is 0
    slots: int = 0  # on each instance, under sequence batching


class Recording(ShownAsTable):
    """Each request's path through the server, and each batch with the reason that it left.

    `model` is the model's name, and `simulated` says whether the simulator made it. `len()` is the
    number of requests. Get one from `model.trace()`, or from the `recording` of a run or a
    prediction.
    """

    def __init__(
        self,
        model: str,
        requests: Requests,
        batches: Batches,
        periods: Sequence[Period],
        instances: Sequence[str],
        *,
        shapes: Sequence[Shape] = ((),),
        backend: str = "",
        encoding: str = "",
        simulated: bool = False,
        pipeline: Pipeline | None = None,
        formed_in: Column | None = None,
        streams: Streams | None = None,
    ) -> None:
        """Keep the columns as they are. Rows may come in any order, but `periods` must be sorted.

        `encoding` is "json" or "binary" if it is known how the tensors travelled.
        `formed_in` has each batch's period, by default the one in which it left.
        """
        self.model = model
        self.simulated = simulated
        self._requests = requests
        self._batches = batches
        self._periods = tuple(periods)
        self._instances = tuple(instances)
        self._shapes = tuple(shapes)
        self._backend = backend
        self._encoding = encoding
        self._pipeline = pipeline
        self._streams = streams
        if formed_in is None:
            later = [period.since for period in self._periods[1:]]
            formed_in = np.searchsorted(later, batches.assigned, "right")
        self._formed_in = formed_in

    def __len__(self) -> int:
        """The number of requests."""
        return len(self._streams.spans.ended if self._streams else self._requests.batch)

    @property
    def requests(self) -> dict[str, Array]:
        """A dict of columns with a row for each request, as `pandas.DataFrame` takes it.

        They are received_ms, queued_ms and replied_ms, counted from the first arrival, then rows,
        priority and batch, which is a row number in `batches`. For a stream, batch is its first
        here, and replied_ms is its last response, or NaN if it did not run to its end.
        """
        requests = self._whole_requests
        times = self._in_ms(requests, "received", "queued", "replied")
        if self._streams:
            times["replied_ms"][self._streams.spans.ended == 0] = np.nan
        return times | {n: getattr(requests, n).copy() for n in ("rows", "priority", "batch")}

    @property
    def responses(self) -> dict[str, Array]:
        """A dict of columns with a row for each response: request and at_ms.

        request is a row number in `requests`. A model that does not stream gives each one response.
        """
        alone = Responses(np.arange(len(self)), self._requests.replied)
        responses = self._streams.responses if self._streams else alone
        return {"request": responses.request.copy(), **self._in_ms(responses, "at")}

    @property
    def places(self) -> dict[str, Array]:
        """A dict of columns with a row for each request in each batch: request, batch and slot.

        The first two are row numbers in `requests` and `batches`. An iterative model has a request
        in many batches. slot is its place on the instance under sequence batching, and otherwise 0.
        """
        alone = Turns(np.arange(len(self)), np.zeros(len(self), np.int64))
        request, slot = self._streams.turns if self._streams else alone
        return {
            "request": request.copy(),
            "batch": self._requests.batch.copy(),
            "slot": slot.copy(),
        }

    @cached_property
    def _whole_requests(self) -> Requests:
        """One row for each request, from its arrival to its last response."""
        if not self._streams:
            return self._requests
        turns, spans, _ = self._streams
        by_time = np.argsort(self._batches.started[self._requests.batch], kind="stable")
        rows = by_time[np.unique(turns.request[by_time], return_index=True)[1]]
        return Requests(*(column[rows] for column in self._requests))._replace(
            received=spans.received, queued=spans.queued, replied=self._streams.first_and_last()[1]
        )

    @property
    def batches(self) -> dict[str, Array]:
        """A dict of columns: instance, reason, requests, rows, started_ms and ended_ms."""
        batches = self._batches
        return {
            "instance": np.array(self._instances, str)[batches.instance],
            "reason": np.array(REASONS)[batches.reason],
            "requests": self._sizes(),
            "rows": batches.rows.copy(),
            **self._in_ms(batches, "started", "ended"),
        }

    @cached_property
    def steps(self) -> "Steps":
        """For an ensemble, or a Python model that calls others, each step's figures by its name."""
        from workbench._lab.step_trace import step_figures

        return step_figures(self)

    def timeline(self) -> Any:
        """Return a panel that draws each request flowing into its batch."""
        from workbench._notebook.panels import RecordingPanel

        return RecordingPanel(self)

    def explain(self) -> "Explanation":
        """Return an Explanation of what shaped the latest traffic here, with changes to try."""
        from workbench._lab.explanation import explain

        return explain(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Save it to the file `path`, usually named *.wbrun, which `workbench.read` opens."""
        from workbench._lab.run_file import save

        save(self, path)

    def to_perfetto(self, path: str | os.PathLike[str]) -> None:
        """Write a trace to the file `path` in Chrome's JSON format, which Perfetto opens."""
        from workbench._lab.perfetto import export

        export(self, path)

    @property
    def _origin(self) -> int:
        return int(self._whole_requests.received.min()) if len(self) else 0

    @cached_property
    def _is_ensemble(self) -> bool:
        return bool((self._batches.reason[-1:] == REASON_CODES[ENSEMBLE]).any())

    def _in_ms(self, columns: Requests | Batches | Responses, *names: str) -> dict[str, Array]:
        return {f"{name}_ms": (getattr(columns, name) - self._origin) / 1e6 for name in names}

    def _excerpt(self, first: int, count: int) -> "Recording":
        """That many whole batches from the row `first`, with what their steps did meanwhile."""
        rows, requests = slice(first, first + count), self._requests
        kept = self._in_batches(rows)
        batches = Batches(*(column[rows] for column in self._batches))
        return Recording(
            self.model,
            Requests(*(column[kept] for column in requests._replace(batch=requests.batch - first))),
            batches,
            self._periods,
            self._instances,
            shapes=self._shapes,
            backend=self._backend,
            simulated=self.simulated,
            pipeline=self._pipeline and self._pipeline._behind(rows),
            formed_in=self._formed_in[rows],
            streams=self._streams and self._streams._of_rows(kept),
        )

    def _in_batches(self, rows: slice) -> NDArray[np.bool_]:
        """For each request, whether its batch is in those rows."""
        return np.isin(self._requests.batch, np.arange(rows.start, rows.stop))

    def _sizes(self) -> Column:
        """How many requests each batch holds."""
        return np.bincount(self._requests.batch, minlength=len(self._batches.rows))

    def _table(self) -> Table:
        kind = "Simulated traffic" if self.simulated else "Traffic"
        if not len(self):
            return Table((), (), f"{kind} to {self.model}: no requests")
        batches = self._batches
        rows = []
        for code in np.argsort(-np.bincount(batches.reason), kind="stable"):
            if len(sizes := batches.rows[batches.reason == code]):
                share = f"{len(sizes) / len(batches.rows):.0%}"
                label = REASON_LABELS[REASONS[code]]
                rows.append((label, f"{len(sizes):,}", share, figure(sizes.mean())))
        span = duration(self._requests.replied.max() - self._origin)
        table = Table(("Why a batch left", "Batches", "Share", "Mean rows"), rows)
        if self._is_ensemble and self.steps:
            table = self.steps._table()
        return Table(
            table.header,
            table.rows,
            f"{kind} to {self.model}: {counted(len(self), 'request')} in {span}",
            ["timeline() draws it, and explain() says what shaped it."],
        )


def recording_from_trace(model: str, trace: TraceColumns, encoding: str = "") -> Recording:
    """Turn the server's trace of a model into a Recording."""
    batches = Batches(*trace.batches.T.copy())
    codes = np.array([REASON_CODES[reason] for reason in trace.reasons], np.int64)
    members = {name: recording_from_trace(name, each) for name, each in trace.members.items()}
    several = len({version for version, _ in trace.instances}) > 1
    return Recording(
        model,
        Requests(*trace.requests.T.copy()),
        batches._replace(reason=codes[batches.reason]),
        [_period(record) for record in trace.configs],
        [f"{name} v{version}" if several else name for version, name in trace.instances],
        shapes=cast(list[Shape], trace.shapes),
        backend=trace.configs[-1].config.backend if trace.configs else "",
        encoding=encoding,
        pipeline=Pipeline(trace.steps, members, Calls(*trace.calls.T.copy())) if members else None,
        formed_in=trace.formed_in,
        streams=_streams(*trace.streams) if trace.streams else None,
    )


def _streams(turns: Column, spans: Column, responses: Column) -> Streams:
    return Streams(Turns(*turns.T.copy()), Spans(*spans.T.copy()), Responses(*responses.T.copy()))


def _period(record: ConfigRecord) -> Period:
    instances = sum(group.count * max(1, len(group.gpus)) for group in record.config.instance_group)
    settings = BatchSettings.of(record.config)
    instances, batched = max(1, instances), record.config.max_batch_size > 0
    return Period(
        settings,
        instances,
        record.at_ns,
        record.summary,
        record.reloaded,
        batched,
        slots_of(record.config),
    )
