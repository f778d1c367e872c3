"""Triton's dynamic batcher, with no clock, thread or I/O.

Requests wait in a *queue*. The batcher moves them into batches, which stand in a *line* until an
instance takes them. The newest batch in the line is *open*: it can grow until it is sealed or
taken. Batches form only while there is a slot for one, which means a line shorter than twice the
instances or, once priorities or queue limits are set, an idle instance.

Triton runs this on a thread that sleeps between decisions, and when it sleeps shapes the batches.
So this policy sleeps too: until the delay runs out, an instance takes or ends a batch, enough
rows arrive for the next preferred size, or half a second passes. `Batcher._decide` is where a batch
closes, and docs/concepts/batching.md has the rule in prose.
"""

import heapq
from bisect import bisect
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, count
from typing import Generic

from workbench._base.errors import UnavailableError
from workbench._server.scheduling.policy import (
    NEVER,
    Action,
    Batch,
    BatchSettings,
    QueuePolicy,
    Reason,
    Refusal,
    Request,
)

_TICK_NS = 500_000_000
_WAKING_NS = 20_000  # about what Triton's thread takes to wake, so no request waits for less
# Looking a member up on its enum takes as long as a call, and these are needed for each request.
_DELAY, _NO_DELAY, _SHAPES = Reason.DELAY, Reason.NO_DELAY, Reason.SHAPES
_PREFERRED, _FULL, _INSTANCE_FREE = Reason.PREFERRED, Reason.FULL, Reason.INSTANCE_FREE
_OPEN_ENDED = (_DELAY, _NO_DELAY)


class Batcher(Generic[Request]):
    def __init__(self, settings: BatchSettings) -> None:
        self._instances: set[int] = set()
        self._idle: deque[int] = deque()
        self._actions: list[Action[Request]] = []
        self.waiting = 0
        self._configure(settings)

    def _configure(self, settings: BatchSettings) -> None:
        self.settings = settings
        self._preferred = sorted(set(settings.preferred or (settings.max_batch_size,)))
        self._prefetches = settings.prefetches
        self._never_waits = settings.enabled and self._prefetches and not settings.delay_ns
        self._queue: _RequestQueue[Request] = _RequestQueue(settings)
        self._line: deque[Batch[Request]] = deque()
        self._open: Batch[Request] | None = None
        self._awake = True
        self._asleep_since = 0
        self._wake_rows = 0  # this many queued rows end the sleep
        self.wake_ns = NEVER

    @property
    def expiry_ns(self) -> int:
        return self._queue.expiry_ns

    @property
    def next_instance(self) -> int | None:
        return self._idle[0] if self._idle else None

    @property
    def queued(self) -> list[Request]:
        """The requests that are in no batch yet, in the order that they will be taken."""
        return list(self._queue)

    @property
    def line(self) -> list[Batch[Request]]:
        return list(self._line)

    @property
    def open_batch(self) -> Batch[Request] | None:
        return self._open

    @property
    def rows_to_wake(self) -> int:
        """How many queued rows make the batcher look at the queue. At 0, any request does."""
        return 0 if self._awake or self.settings.variable_shapes else self._wake_rows

    def arrive(self, request: Request, now: int) -> Sequence[Action[Request]]:
        queue = self._queue
        if self.wake_ns <= now or queue.expiry_ns <= now:
            self._catch_up(now)
        if self._never_waits and not queue.size and self._join_at_once(request, now):
            return self._emit() if self._actions else ()
        if refusal := queue.add(request):
            self._actions.append(refusal)
            return self._emit()
        self.waiting += 1
        if self._awake or queue.rows >= self._wake_rows or self.settings.variable_shapes:
            self._run(now)
        elif self.wake_ns == NEVER:
            self.wake_ns = now + _TICK_NS - (now - self._asleep_since) % _TICK_NS
        return self._emit() if self._actions else ()

    def release(self, instance: int, now: int) -> Sequence[Action[Request]]:
        if self.wake_ns <= now or self._queue.expiry_ns <= now:
            self._catch_up(now)
        self._instances.add(instance)
        self._idle.append(instance)
        self._run(now, instance)
        return self._emit()

    def advance(self, now: int) -> Sequence[Action[Request]]:
        self._catch_up(now)
        return self._emit()

    def reconfigure(self, settings: BatchSettings, now: int) -> Sequence[Action[Request]]:
        """Go on under new settings. Requests that have not started keep their places."""
        self._catch_up(now)
        waiting = [request for batch in self._line for request in batch.requests]
        waiting += self._queue
        self._configure(settings)
        self._queue.adopt(waiting)
        self._run(now)
        return self._emit()

    def flush(self, now: int) -> Sequence[Action[Request]]:
        return self.reconfigure(self.settings.flushing(), now)

    def retire(self, instance: int) -> None:
        self._instances.discard(instance)
        if instance in self._idle:
            self._idle.remove(instance)

    def _emit(self) -> Sequence[Action[Request]]:
        actions, self._actions = self._actions, []
        return actions

    def _join_at_once(self, request: Request, now: int) -> bool:
        """A fast path for what `_run` does with a lone request that completes no batch."""
        batch, line = self._open, self._line
        rows = batch.rows + request.rows if batch else request.rows
        if (
            rows >= self._preferred[-1]
            or rows in self._preferred
            or len(line) >= 2 * len(self._instances)
        ):
            return False
        if batch is None:
            self._open = Batch([request], rows, _NO_DELAY, now)
            line.append(self._open)
        elif request.shape_key == batch.requests[0].shape_key:
            batch.requests.append(request)
            batch.rows, batch.reason, batch.formed_ns = rows, _NO_DELAY, now
        else:
            return False
        self.waiting += 1
        if self._idle:
            self._start_next(now, None)
        return True

    def _catch_up(self, now: int) -> None:
        queue = self._queue
        while self.wake_ns <= now or queue.expiry_ns <= now:
            due = min(self.wake_ns, queue.expiry_ns)
            if due < self.wake_ns and (refusal := queue.expire_next()):
                self.waiting -= 1
                self._actions.append(refusal)
            self._run(due)

    def _run(self, now: int, freed: int | None = None) -> None:
        """Hand out and form batches until nothing more can happen at this moment."""
        self._awake, self.wake_ns = True, NEVER
        line, idle = self._line, self._idle
        while True:
            while line and idle:
                self._start_next(now, freed)
            if not self._queue.size:
                self._awake, self._asleep_since = False, now
                return
            has_slot = len(line) < 2 * len(self._instances) if self._prefetches else bool(idle)
            if not has_slot or not self._decide(now):
                return

    def _start_next(self, now: int, freed: int | None) -> None:
        batch = self._line.popleft()
        if batch is self._open:
            self._seal(batch)
        elif self._line and self.settings.delay_ns:
            self._merge_overdue(batch, now)
        batch.instance, batch.started_ns = self._idle.popleft(), now
        batch.settings = self.settings
        if batch.instance == freed and batch.reason in _OPEN_ENDED:
            batch.reason = _INSTANCE_FREE
        self.waiting -= len(batch.requests)
        self._actions.append(batch)

    def _merge_overdue(self, batch: Batch[Request], now: int) -> None:
        """Those next in the line join a starting batch, if they are overdue and fit."""
        line, settings = self._line, self.settings
        while line and batch.mergeable and line[0].mergeable:
            behind = line[0]
            if now - behind.requests[0].queued_ns <= settings.delay_ns:
                break
            self._seal(behind)  # Triton seals it by looking, even if it then stays in the line
            fits = batch.rows + behind.rows <= settings.max_batch_size
            if not fits or behind.requests[0].shape_key != batch.requests[0].shape_key:
                break
            batch.requests += line.popleft().requests
            batch.rows += behind.rows
            batch.merged += 1
            batch.formed_ns = now
            full = batch.rows == settings.max_batch_size
            batch.reason = _FULL if full else _INSTANCE_FREE

    def _seal(self, batch: Batch[Request] | None) -> None:
        if batch is self._open:
            self._open, self._wake_rows = None, 0

    def _decide(self, now: int) -> bool:
        """Make one decision about the front of the queue; False means wait."""
        if not self.settings.enabled:
            self._move(1, Reason.UNBATCHED, now, seal=True)
            return True
        held = self._open.rows if self._open else 0
        walked, total, mark, passed, blocked, oldest_ns = self._walk(held)
        delay_ns = self.settings.delay_ns
        overdue = delay_ns > 0 and now - oldest_ns >= delay_ns
        mergeable = blocked is not _SHAPES
        if mark and not overdue:
            self._move(mark, _PREFERRED, now, passed or not delay_ns, mergeable)
        elif not walked:
            return self._stop_open_batch(blocked, seal=passed)
        elif blocked or total >= self._preferred[-1]:
            reason = blocked or (_DELAY if overdue else _PREFERRED)
            self._move(walked, reason, now, True, mergeable)
        elif overdue or not delay_ns:
            self._move(walked, _DELAY if overdue else _NO_DELAY, now, seal=False)
        else:
            self._wake_rows = self._preferred[bisect(self._preferred, total)] - held
            if not held or held in self._preferred:
                self._awake, self.wake_ns = False, oldest_ns + delay_ns
                return False
            # A batch that is already waiting at an odd size may as well grow.
            self._move(walked, _DELAY, now, seal=False)
        return True

    def _walk(self, total: int) -> tuple[int, int, int, bool, Reason | None, int]:
        """Count queued requests onto the open batch's `total` rows until one cannot join.

        Gives how many can join, the rows with them, how many make the best preferred size (the
        mark), whether the largest preferred size was passed with no mark, what blocked the walk,
        and when the oldest of them arrived.
        """
        preferred, limit = self._preferred, self.settings.max_batch_size
        largest = preferred[-1]
        shape_key = self._open.requests[0].shape_key if self._open else None
        walked = mark = 0
        passed, blocked, oldest_ns = False, None, NEVER
        for request in self._queue:
            grown = total + request.rows
            if not total:
                shape_key = request.shape_key
            else:
                if grown > largest and not mark:
                    mark, passed = walked, True
                if grown > limit:
                    blocked = _FULL
                    break
                if request.shape_key != shape_key:
                    blocked = _SHAPES
                    break
            total = grown
            walked += 1
            if request.queued_ns < oldest_ns:
                oldest_ns = request.queued_ns
            if total in preferred:
                mark = walked
        return walked, total, mark, passed, blocked, oldest_ns

    def _stop_open_batch(self, blocked: Reason | None, seal: bool) -> bool:
        """The next request cannot join the open batch. Unless that seals it, all wait behind it."""
        batch = self._open
        assert batch and blocked
        if batch.reason in _OPEN_ENDED:
            batch.reason = blocked
        batch.mergeable &= blocked is not _SHAPES
        if seal:
            self._seal(batch)
        return seal

    def _move(
        self, number: int, reason: Reason, now: int, seal: bool, mergeable: bool = True
    ) -> None:
        queue = self._queue
        rows_before = queue.rows
        requests = queue.take(number)
        batch = self._open
        if batch is None:
            batch = self._open = Batch(requests, rows_before - queue.rows, reason, now)
            self._line.append(batch)
        else:
            batch.requests += requests
            batch.rows += rows_before - queue.rows
            batch.reason, batch.formed_ns = reason, now
        if batch.rows >= self.settings.max_batch_size and self.settings.enabled:
            batch.reason = _FULL
        batch.mergeable &= mergeable
        if seal:
            self._seal(batch)


def _timed_out(request: Request, waited_ns: int) -> Refusal[Request]:
    message = f"Request timeout expired after {waited_ns // 1000} microseconds in the queue"
    return Refusal(request, UnavailableError(message))


class _Level(Generic[Request]):
    def __init__(self, policy: QueuePolicy) -> None:
        self.policy = policy
        self.limited = bool(policy.max_size or policy.timeout_ns)
        self.fresh: deque[Request] = deque()
        self.expired: deque[Request] = deque()
        self.lanes = (self.fresh, self.expired) if policy.keeps_expired else (self.fresh,)


class _RequestQueue(Generic[Request]):
    """The requests that wait for a batch, by priority, with their limits and timeouts."""

    def __init__(self, settings: BatchSettings) -> None:
        self._settings = settings
        self._levels: dict[int, _Level[Request]] = {}  # made on first use: there may be 2**64
        self._lanes: list[deque[Request]] = []  # in the order that they are served
        self._deadlines: list[tuple[int, int, Request, _Level[Request]]] = []
        self._timed: set[int] = set()  # the ids of queued requests that have a deadline
        self._tiebreak = count()
        self.size = 0
        self.rows = 0
        self.expiry_ns = NEVER

    def __iter__(self) -> Iterator[Request]:
        return iter(self._lanes[0]) if len(self._lanes) == 1 else chain.from_iterable(self._lanes)

    def add(self, request: Request) -> Refusal[Request] | None:
        level = self._levels.get(request.priority) or self._level(request.priority)
        if level.limited and (refusal := self._apply_limits(level, request)):
            return refusal
        level.fresh.append(request)
        self.size += 1
        self.rows += request.rows
        return None

    def adopt(self, requests: Iterable[Request]) -> None:
        """Take in requests that were accepted under other settings. No new limit drops them."""
        for request in requests:
            self._level(request.priority).fresh.append(request)
            self.size += 1
            self.rows += request.rows

    def take(self, number: int) -> list[Request]:
        taken: list[Request] = []
        self.size -= number
        for lane in self._lanes:
            if number >= len(lane):
                number -= len(lane)
                taken += lane
                lane.clear()
            else:
                taken += [lane.popleft() for _ in range(number)]
                break
        self.rows = self.rows - sum([request.rows for request in taken]) if self.size else 0
        if self._timed:
            self._timed.difference_update(map(id, taken))
            self._forget_settled_deadlines()
        return taken

    def expire_next(self) -> Refusal[Request] | None:
        """Act on the deadline at `expiry_ns`."""
        deadline, _, request, level = self._deadlines[0]
        self._timed.remove(id(request))
        self._forget_settled_deadlines()
        level.fresh.remove(request)
        if level.policy.keeps_expired:
            level.expired.append(request)
            return None
        self.size -= 1
        self.rows -= request.rows
        return _timed_out(request, deadline - request.queued_ns)

    def _apply_limits(self, level: _Level[Request], request: Request) -> Refusal[Request] | None:
        limit = level.policy.max_size
        if limit and len(level.fresh) + len(level.expired) >= limit:
            message = f"Exceeds maximum queue size: {limit} requests are waiting (max_queue_size)"
            return Refusal(request, UnavailableError(message))
        if level.policy.timeout_ns:
            timeout_ns = level.policy.timeout_for(request.timeout_ns)
            if timeout_ns < _WAKING_NS and not level.policy.keeps_expired:
                return _timed_out(request, timeout_ns)
            deadline = request.queued_ns + timeout_ns
            heapq.heappush(self._deadlines, (deadline, next(self._tiebreak), request, level))
            self._timed.add(id(request))
            self.expiry_ns = self._deadlines[0][0]
        return None

    def _level(self, priority: int) -> _Level[Request]:
        settings = self._settings
        if not 0 < priority <= settings.priority_levels:
            priority = settings.default_priority
        level = self._levels.get(priority)
        if level is None:
            policy = settings.level_policies.get(priority, settings.queue_policy)
            level = self._levels[priority] = _Level(policy)
            ordered = [self._levels[key] for key in sorted(self._levels)]
            self._lanes = [lane for each in ordered for lane in each.lanes]
        return level

    def _forget_settled_deadlines(self) -> None:
        while self._deadlines and id(self._deadlines[0][2]) not in self._timed:
            heapq.heappop(self._deadlines)
        self.expiry_ns = self._deadlines[0][0] if self._deadlines else NEVER
