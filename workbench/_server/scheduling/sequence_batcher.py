"""Triton's sequence batcher: each sequence keeps one slot on one instance until it ends.

A sequence hands one step at a time to its instance's own `Batcher`, so a batch never holds two
steps of one sequence. The direct and oldest strategies differ in that batcher's settings.

Under `iterative_sequence`, one request is a whole sequence. If it is marked `rescheduled` when its
instance is released, it keeps its slot and is the sequence's next step. Otherwise the slot goes to
the request that has waited longest, in time for the next batch. That is continuous batching.
"""

import heapq
import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count
from operator import attrgetter
from typing import Generic, Protocol, TypeVar

from workbench._base.errors import CancelledError, RequestError
from workbench._server.scheduling.dynamic_batcher import Batcher
from workbench._server.scheduling.policy import (
    NEVER,
    Action,
    Batch,
    BatchSettings,
    Reason,
    Refusal,
    Waiting,
    has_variable_shapes,
)
from workbench._triton.config import ModelConfig

_WAKE_NS = attrgetter("wake_ns")
_DEFAULT_IDLE_US = 1_000_000


class Step(Waiting, Protocol):
    sequence_id: int | str
    sequence_start: bool
    sequence_end: bool
    slot: int
    # Only an iterative sequence reads these.
    cancelled: bool
    rescheduled: bool
    iteration: int


Request = TypeVar("Request", bound=Step)


@dataclass(eq=False)
class _Sequence(Generic[Request]):
    id: int | str
    steps: deque[Request] = field(default_factory=deque)
    place: tuple[int, int] | None = None  # slot and instance
    busy: bool = False  # a step is with the batcher or running
    ended: bool = False


class SequenceBatcher(Generic[Request]):
    def __init__(self, config: ModelConfig) -> None:
        self._model: str = config.name
        self._settings, self._slots = _strategy(config)
        idle_us = config.sequence_batching.max_sequence_idle_microseconds or _DEFAULT_IDLE_US
        self._idle_ns: int = idle_us * 1000
        self._iterative: bool = config.sequence_batching.iterative_sequence
        self._ids = count(1)
        self._batchers: dict[int, Batcher[Request]] = {}
        self._running: dict[int, list[Request]] = {}
        self._free: list[tuple[int, int]] = []  # lowest slot first, which spreads over instances
        self._holders: dict[tuple[int, int], _Sequence[Request]] = {}
        self._open: dict[int | str, _Sequence[Request]] = {}
        self._backlog: deque[_Sequence[Request]] = deque()
        self._idle_since: dict[_Sequence[Request], int] = {}  # oldest first
        self._actions: list[Action[Request]] = []
        self.waiting = 0

    @property
    def wake_ns(self) -> int:
        return min(map(_WAKE_NS, self._batchers.values()), default=NEVER)

    @property
    def expiry_ns(self) -> int:
        return min(next(iter(self._idle_since.values()), NEVER) + self._idle_ns, NEVER)

    @property
    def next_instance(self) -> int | None:
        idle = (instance for instance in self._batchers if instance not in self._running)
        return min(idle, key=lambda instance: self._batchers[instance].wake_ns, default=None)

    def arrive(self, request: Request, now: int) -> Sequence[Action[Request]]:
        self._catch_up(now)
        if self._iterative and not request.sequence_id:
            request.sequence_id = next(self._ids)
            request.sequence_start, request.sequence_end = True, False
        sequence = self._open.get(request.sequence_id)
        if not request.sequence_id:
            self._refuse(
                request,
                f"inference request to model '{self._model}' must specify a non-zero or "
                "non-empty correlation ID: set the parameter sequence_id",
            )
        elif sequence is None and not request.sequence_start:
            self._refuse(
                request,
                f"inference request for sequence {request.sequence_id} to model '{self._model}' "
                "must specify the START flag on the first request of the sequence; a sequence "
                f"that is idle for {self._idle_ns // 1000} microseconds also needs a new start",
            )
        elif request.rows != 1:
            self._refuse(
                request,
                f"inference request to model '{self._model}' must specify batch-size 1 due to "
                "requirements of sequence batcher",
            )
        else:
            self._accept(sequence, request, now)
        return self._emit()

    def release(self, instance: int, now: int) -> Sequence[Action[Request]]:
        self._catch_up(now)
        if instance not in self._batchers:
            self._batchers[instance] = Batcher(self._settings)
            for slot in range(self._slots):
                heapq.heappush(self._free, (slot, instance))
            self._assign_slots(now)
        for request in self._running.pop(instance, ()):
            sequence = self._holders[request.slot, instance]
            sequence.busy = False
            if self._iterative and request.rescheduled:
                self._reschedule(sequence, request, now)
            self._continue(sequence, now)
        self._collect(self._batchers[instance].release(instance, now))
        return self._emit()

    def advance(self, now: int) -> Sequence[Action[Request]]:
        self._catch_up(now)
        return self._emit()

    def flush(self, now: int) -> Sequence[Action[Request]]:
        self._idle_ns = 0
        self._idle_since = dict.fromkeys(self._idle_since, now)
        for batcher in self._batchers.values():
            self._collect(batcher.flush(now))
        return self.advance(now)

    def _accept(self, sequence: _Sequence[Request] | None, request: Request, now: int) -> None:
        if sequence is None:
            sequence = self._open[request.sequence_id] = _Sequence(request.sequence_id)
            self._backlog.append(sequence)
        sequence.steps.append(request)
        self.waiting += 1
        if request.sequence_end or self._iterative:
            sequence.ended = True
            del self._open[sequence.id]
        if sequence.place is None:
            self._assign_slots(now)
        elif not sequence.busy:
            self._continue(sequence, now)

    def _reschedule(self, sequence: _Sequence[Request], request: Request, now: int) -> None:
        request.rescheduled = request.sequence_start = request.sequence_end = False
        request.iteration += 1
        request.queued_ns = now
        sequence.steps.append(request)
        self.waiting += 1

    def _continue(self, sequence: _Sequence[Request], now: int) -> None:
        """Start the next step of a sequence that holds a slot, or free the slot if it ended."""
        assert sequence.place
        self._idle_since.pop(sequence, None)
        self._drop_cancelled(sequence)
        if sequence.steps:
            step = sequence.steps.popleft()
            step.slot, instance = sequence.place
            sequence.busy = True
            self._collect(self._batchers[instance].arrive(step, now))
        elif sequence.ended:
            del self._holders[sequence.place]
            heapq.heappush(self._free, sequence.place)
            self._assign_slots(now)
        else:
            self._idle_since[sequence] = now

    def _assign_slots(self, now: int) -> None:
        while self._backlog and self._free:
            sequence = self._backlog.popleft()
            self._drop_cancelled(sequence)
            if sequence.steps:
                sequence.place = heapq.heappop(self._free)
                self._holders[sequence.place] = sequence
                self._continue(sequence, now)

    def _drop_cancelled(self, sequence: _Sequence[Request]) -> None:
        if self._iterative and sequence.steps and sequence.steps[0].cancelled:
            self.waiting -= 1
            error = CancelledError("the client left before its request was done")
            self._actions.append(Refusal(sequence.steps.pop(), error))

    def _catch_up(self, now: int) -> None:
        while (due := self.expiry_ns) <= now:
            sequence = next(iter(self._idle_since))
            sequence.ended = True
            del self._open[sequence.id]
            self._continue(sequence, due)
        for batcher in self._batchers.values():
            if batcher.wake_ns <= now:
                self._collect(batcher.advance(now))

    def _collect(self, actions: Sequence[Action[Request]]) -> None:
        for batch in actions:
            assert isinstance(batch, Batch)  # these batchers have no limit to refuse by
            if batch.reason is Reason.NO_DELAY:
                batch.reason = Reason.SEQUENCE
            self._running[batch.instance] = list(batch.requests)
            self.waiting -= len(batch.requests)
            self._actions.append(batch)

    def _refuse(self, request: Request, message: str) -> None:
        self._actions.append(Refusal(request, RequestError(message)))

    def _emit(self) -> Sequence[Action[Request]]:
        actions, self._actions = self._actions, []
        return actions


def slots_of(config: ModelConfig) -> int:
    """How many sequences each instance holds at once, or 0 without sequence batching."""
    return _strategy(config)[1] if config.HasField("sequence_batching") else 0


def _strategy(config: ModelConfig) -> tuple[BatchSettings, int]:
    """How each instance forms its batches, and how many slots it has."""
    size = max(1, config.max_batch_size)
    if config.sequence_batching.HasField("oldest"):
        oldest = config.sequence_batching.oldest
        slots = oldest.max_candidate_sequences or size
        preferred, delay_us = oldest.preferred_batch_size, oldest.max_queue_delay_microseconds
    else:
        direct = config.sequence_batching.direct
        slots = size
        enough = math.ceil(round(direct.minimum_slot_utilization * size, 4))
        preferred = range(max(1, enough), size + 1)
        delay_us = direct.max_queue_delay_microseconds if enough else 0
    settings = BatchSettings(
        max_batch_size=size,
        preferred=tuple(preferred),
        delay_ns=delay_us * 1000,
        variable_shapes=has_variable_shapes(config),
        forms_ahead=False,
    )
    return settings, slots
