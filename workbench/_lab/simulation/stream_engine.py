"""The engine for a model that streams. Each iteration gives every request in it one response.

Continuous batching is the server's own `SequenceBatcher`, under `iterative_sequence`. Static
batching is its `Batcher`, with a model that keeps each batch until the longest answer has ended.
Here a request's `length` is that of its output.
"""

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import numpy as np

from workbench._lab.recording import Responses, Spans, Streams, Turns
from workbench._lab.simulation.costs import interpolate
from workbench._lab.simulation.engine import (
    BatchSpeed,
    Device,
    Engine,
    Execution,
    ModelCosts,
    Overheads,
    SimulatedRequest,
)
from workbench._lab.simulation.scenarios import ConfigVariant, RequestSpec
from workbench._server.scheduling import Action, Batch, Batcher, BatchSettings, SequenceBatcher


@dataclass(frozen=True)
class StreamCosts(ModelCosts):
    """Its timings are those of one iteration."""

    # What a first iteration adds, as for reading a prompt, by how many requests begin in it.
    first_ns: Mapping[int, float] = field(default_factory=lambda: {1: 0})
    idle_share: float = 1  # of a row's cost that is still paid in a static batch once it has ended


class StreamRequest(SimulatedRequest):
    __slots__ = (
        *("arrived", "iteration", "rescheduled", "responses", "sequence_end", "sequence_id"),
        *("sequence_start", "slot", "started"),
    )
    cancelled = False
    arrived: int  # `queued_ns` before any rescheduling
    started: int

    def __init__(self, sent: int, arrives: int, spec: RequestSpec) -> None:
        super().__init__(sent, arrives, spec)
        self.responses: list[int] = []  # when each was computed
        self.sequence_id: int | str = 0
        self.sequence_start = self.sequence_end = self.rescheduled = False
        self.slot = self.iteration = 0

    @property
    def is_done(self) -> bool:
        return len(self.responses) == self.length


class StaticBatcher(Batcher[StreamRequest]):
    """An instance runs its batch again and again, until every request in it is done."""

    def __init__(self, settings: BatchSettings) -> None:
        super().__init__(settings)
        self._held: dict[int, Batch[StreamRequest]] = {}

    def release(self, instance: int, now: int) -> Sequence[Action[StreamRequest]]:
        batch = self._held.pop(instance, None)
        if batch and any(request.rescheduled for request in batch.requests):
            self._held[instance] = batch
            return [batch]
        return super().release(instance, now)

    def _emit(self) -> Sequence[Action[StreamRequest]]:
        actions = super()._emit()
        self._held |= {each.instance: each for each in actions if isinstance(each, Batch)}
        return actions


def stream_policy(variant: ConfigVariant) -> StaticBatcher | SequenceBatcher[Any]:
    if variant.is_continuous:
        return SequenceBatcher(variant.config)
    return StaticBatcher(variant.batching)


def iteration_speed(variant: ConfigVariant, costs: ModelCosts) -> BatchSpeed:
    measured = costs if isinstance(costs, StreamCosts) else StreamCosts(costs.timings)
    speed = costs.speed(variant.instances)

    def mix(requests: Sequence[Any]) -> tuple[int, int]:
        return sum([not each.responses for each in requests]), sum([e.is_done for e in requests])

    @cache
    def cost(rows: int, mix: tuple[int, int]) -> float:
        new, ended = mix
        first = interpolate(measured.first_ns, new) if new else 0
        return speed.cost(rows - ended * (1 - measured.idle_share)) + first

    return replace(speed, cost=cost, length=mix)


def end_iteration(execution: Execution, now: int) -> list[StreamRequest]:
    """Give a response to each request that needs one. Returns those that are now done."""
    ended = []
    batch: Batch[Any] = execution.batch
    for request in batch.requests:
        if not request.responses:
            request.arrived, request.started = request.queued_ns, execution.started
        if not request.is_done:
            request.responses.append(now)
            request.rescheduled = not request.is_done
            if not request.rescheduled:
                ended.append(request)
    return ended


class BatchLog:
    """The batches as the server records them: a static batch whole, or each iteration alone."""

    def __init__(self, continuous: bool) -> None:
        self._continuous = continuous
        self._begun: dict[int, Execution] = {}  # by instance
        self._iterations: list[tuple[Execution, list[int]]] = []  # with when each was queued

    @property
    def executions(self) -> list[Execution]:
        return [execution for execution, _ in self._iterations]

    def add(self, execution: Execution) -> None:
        """Call it after `end_iteration`, and before the instance is released."""
        batch: Batch[Any] = execution.batch
        if not self._continuous:
            first = self._begun.setdefault(batch.instance, execution)
            if any(request.rescheduled for request in batch.requests):
                return
            del self._begun[batch.instance]
            execution = replace(execution, started=first.started, executing=first.executing)
        self._iterations.append((execution, [request.queued_ns for request in batch.requests]))

    def for_recording(self) -> tuple[list[Execution], Streams]:
        """The batches, with each request as it stood in them, and the streams that they made."""
        executions, turns, numbers = [], [], dict[Any, int]()
        for execution, times in self._iterations:
            batch: Batch[Any] = replace(execution.batch, requests=[])
            requests: list[Any] = execution.batch.requests
            for request, queued in zip(requests, times, strict=True):
                batch.requests.append(then := copy(request))
                then.queued_ns, then.replied = queued, execution.ended
                then.received = request.received if queued == request.arrived else queued
                turns.append((numbers.setdefault(request, len(numbers)), request.slot))
            executions.append(replace(execution, batch=batch))
        spans = [(r.received, r.arrived, r.started, r.responses[-1] * r.is_done) for r in numbers]
        responses = [(number, at) for each, number in numbers.items() for at in each.responses]
        tables = ((Turns, turns), (Spans, spans), (Responses, responses))
        columns: list[Any] = [
            kind(*np.array(rows, np.int64).reshape(-1, len(kind._fields)).T.copy())
            for kind, rows in tables
        ]
        return executions, Streams(*columns)


class StreamEngine(Engine):
    """Its `executions` are one for each request, from its first iteration to its last."""

    _new_request = StreamRequest

    def __init__(self, variant: ConfigVariant, costs: ModelCosts, overheads: Overheads) -> None:
        self.log = BatchLog(variant.is_continuous)
        device = Device(iteration_speed(variant, costs))
        super().__init__(stream_policy(variant), variant.instances, device, overheads)

    def _hand_on(self, execution: Execution, now: int) -> None:
        ended = end_iteration(execution, now)
        self.log.add(execution)
        for request in ended:
            request.queued_ns = request.arrived
            whole = replace(execution.batch, requests=[request])
            super()._hand_on(replace(execution, batch=whole, started=request.started), now)
