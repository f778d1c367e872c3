"""Copies part of a model's trace, and of the models that it called, into plain tables."""

from array import array
from bisect import bisect
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from workbench._models.loading.pipeline_steps import PipelineStep, pipeline_steps
from workbench._server.scheduling import BatchSettings
from workbench._server.telemetry import BatchRecord, Call, ConfigRecord, Trace
from workbench._triton.config import ModelConfig
from workbench._triton.messages import StreamTrace


def _table(numbers: list[int], width: int) -> NDArray[np.int64]:
    return np.array(numbers, np.int64).reshape(-1, width)


@dataclass(frozen=True)
class TraceColumns:
    """Part of a trace as int64 tables, which are quick to copy and to read."""

    # A row for each request: received, queued, replied, rows, shape, priority, batch.
    requests: NDArray[np.int64]
    # A row for each batch: instance, reason, rows, merged, and then the times of a `BatchRecord`.
    batches: NDArray[np.int64]
    # What the instance, reason and shape columns count in. An instance is a version and a name.
    instances: list[tuple[int, str]]
    reasons: list[str]
    shapes: list[Hashable]
    configs: list[ConfigRecord]
    formed_in: NDArray[np.int64]  # for each batch, the config under which it formed
    # For a decoupled or an iterative model, the three tables of the lab's `Streams`.
    streams: tuple[NDArray[np.int64], ...] = ()
    # For a pipeline, as the lab's `Pipeline` describes them.
    steps: list[PipelineStep] = field(default_factory=list)
    members: dict[str, "TraceColumns"] = field(default_factory=dict)
    calls: NDArray[np.int64] = field(default_factory=lambda: _table([], 3))


def trace_columns(
    trace_of: Callable[[str], Trace],
    model: str,
    since_ns: int,
    until_ns: int | None,
    most: int | None,
) -> TraceColumns:
    """The batches that ended between those times; only the latest, past `most` requests."""
    trace = trace_of(model)
    records = trace.batches(since_ns, until_ns, most)
    columns = _as_columns(records, trace.configs())
    tree = _CallTree(trace_of)
    for config in columns.configs[-1:]:
        tree.add_ensemble(config.config, "", "")
    tree.follow(records, "")
    if not tree.steps:
        return columns
    began = min((request.queued_ns for b in records for request in b.requests), default=0)
    ended = max((record.ended_ns for record in records), default=0)
    members: dict[str, TraceColumns] = {}
    request_rows: dict[int, int] = {}
    batch_rows = {"": {record: row for row, record in enumerate(records)}}
    for name in dict.fromkeys(step.model for step in tree.steps.values()):
        # Its own trace adds the batches that it ran for others, and may have dropped some of ours.
        meanwhile = [b for b in trace_of(name).batches(began) if b.started_ns < ended]
        own = sorted(tree.batches[name].union(meanwhile), key=lambda record: record.ended_ns)
        members[name] = _as_columns(own, trace_of(name).configs())
        batch_rows[name] = {record: row for row, record in enumerate(own)}
        requests = (request for record in own for request in record.requests)
        request_rows |= {id(request): row for row, request in enumerate(requests)}
    calls: list[int] = []
    steps = tree.called_by("")
    for number, step in enumerate(steps):
        rows = batch_rows[tree.steps[step.caller].model if step.caller else ""]
        for batch, call in zip(*tree.calls[step.name], strict=True):
            calls += (number, rows[batch], request_rows[id(call.request)])
    return replace(columns, steps=steps, members=members, calls=_table(calls, 3))


class _CallTree:
    """Collects the steps that some batches called, and those that the steps called in turn."""

    def __init__(self, trace_of: Callable[[str], Trace]) -> None:
        self._trace_of = trace_of
        self.steps: dict[str, PipelineStep] = {}
        self.batches: defaultdict[str, set[BatchRecord]] = defaultdict(set)  # by model
        # By step: the caller's batches, and their calls.
        self.calls: defaultdict[str, tuple[list[BatchRecord], list[Call]]] = defaultdict(
            lambda: ([], [])
        )

    def add_ensemble(self, config: ModelConfig, prefix: str, caller: str) -> None:
        for step in pipeline_steps(config, self._config_of, prefix):
            self.steps.setdefault(step.name, replace(step, caller=caller))

    def follow(self, records: list[BatchRecord], caller: str) -> None:
        prefix = caller and f"{caller}/"
        callers: defaultdict[str, dict[BatchRecord, None]] = defaultdict(dict)
        for record in records:
            for call in record.calls:
                name = prefix + call.step
                step = self.steps.get(name) or self._add(call, prefix, caller)
                if (step.model, step.caller) != (call.model, caller):
                    continue  # under an earlier config, the name meant another step
                batches, calls = self.calls[name]
                batches.append(record)
                calls.append(call)
                self.batches[call.model].add(call.batch)
                if call.batch.calls:
                    callers[name][call.batch] = None
        for name, own in callers.items():
            self.follow(list(own), name)

    def called_by(self, caller: str) -> list[PipelineStep]:
        """Its steps, each followed by those that it calls."""
        own = [step for step in self.steps.values() if step.caller == caller]
        return [each for step in own for each in (step, *self.called_by(step.name))]

    def _add(self, call: Call, prefix: str, caller: str) -> PipelineStep:
        outer, nested, _ = call.step.partition("/")
        if nested and (config := self._config_of(outer, None)):
            self.add_ensemble(config, f"{prefix}{outer}/", caller)
        name = prefix + call.step
        return self.steps.setdefault(name, PipelineStep(name, call.model, caller=caller))

    def _config_of(self, model: str, version: int | None) -> ModelConfig | None:
        configs = self._trace_of(model).configs()
        return configs[-1].config if configs else None


def _as_columns(records: list[BatchRecord], configs: list[ConfigRecord]) -> TraceColumns:
    instances = sorted(
        {(record.version, record.instance) for record in records}, key=_instance_order
    )
    instance_numbers = {instance: number for number, instance in enumerate(instances)}
    reasons: dict[str, int] = {}
    shapes: dict[Hashable, int] = {}
    # Flat lists of numbers, since thousands of tuples would set off the garbage collector.
    requests: list[int] = []
    batches: list[int] = []
    for number, b in enumerate(records):
        reason = reasons.setdefault(b.reason, len(reasons))
        batches += (instance_numbers[b.version, b.instance], reason, b.rows, b.merged)
        batches += (b.formed_ns, b.assigned_ns, b.started_ns, b.executing_ns, b.splitting_ns)
        batches += (b.ended_ns, b.released_ns or b.ended_ns)
        for r in b.requests:
            shape = shapes.setdefault(r.shape_key or (), len(shapes))
            # A call from inside the server has no front end to note its arrival and its reply.
            requests += (r.received_ns or r.queued_ns, r.queued_ns, r.replied_ns or b.ended_ns)
            requests += (r.rows, shape, r.priority, number)
    used = _configs_used(records, configs)
    first = min(used, default=len(configs) - 1)
    table = _table(requests, 7)
    streaming = any(record.requests[0].stream for record in records)
    return TraceColumns(
        table,
        _table(batches, 11),
        instances,
        list(reasons),
        list(shapes),
        configs[first : max(used, default=first) + 1],
        np.array(used, np.int64) - first,
        _follow_streams(records, table) if streaming else (),
    )


def _follow_streams(
    records: list[BatchRecord], requests: NDArray[np.int64]
) -> tuple[NDArray[np.int64], ...]:
    """The tables of the streams. It also stretches the last row of each to its last response."""
    numbers: dict[StreamTrace, int] = {}
    turns: list[int] = []
    for row, (b, r) in enumerate((each, r) for each in records for r in each.requests):
        if (stream := r.stream) is None:  # from before the model became one that streams
            received, queued, replied = requests[row, :3].tolist()
            stream = StreamTrace(received, queued, b.started_ns, replied, array("q", [replied]))
        turns += (numbers.setdefault(stream, len(numbers)), r.slot)
    last_rows = {number: row for row, number in enumerate(turns[::2])}
    spans: list[int] = []
    times, counts = array("q"), []
    for stream, number in numbers.items():
        ended, own = stream.ended_ns, stream.responses_ns[:]  # it may still be running
        spans += (stream.received_ns, stream.queued_ns, stream.started_ns, ended)
        times += own
        counts.append(len(own))
        if own:
            requests[last_rows[number], 2] = max(requests[last_rows[number], 2], own[-1])
    owners = np.repeat(np.arange(len(counts), dtype=np.int64), counts)
    return _table(turns, 2), _table(spans, 4), np.column_stack([owners, np.array(times, np.int64)])


def _instance_order(instance: tuple[int, str]) -> tuple[int, int, str]:
    version, name = instance
    return version, len(name), name  # so that instance 10 follows instance 9


def _configs_used(records: list[BatchRecord], configs: list[ConfigRecord]) -> list[int]:
    """For each batch, the index of the config under which it formed.

    The time alone does not tell. A change takes effect just before it is noted, and a replaced copy
    of the model goes on emptying its queue after that.
    """
    later = [config.at_ns for config in configs[1:]]
    found: dict[tuple[int, int], int] = {}
    used = []
    for record in records:
        by_time = bisect(later, record.assigned_ns)
        if (key := (by_time, id(record.settings))) not in found:
            nearest = sorted(range(len(configs)), key=lambda index: abs(index - by_time))
            fitting = (i for i in nearest if _gives(configs[i].config, record.settings))
            found[key] = next(fitting, by_time) if record.settings else by_time
        used.append(found[key])
    return used


def _gives(config: ModelConfig, settings: object) -> bool:
    own = BatchSettings.of(config)
    return settings in (own, own.flushing())
