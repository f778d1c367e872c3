"""The requests that wait for a batch, by priority, with their limits and timeouts."""

import heapq
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, count
from typing import Generic

from workbench._base.errors import UnavailableError
from workbench._server.scheduling.policy import NEVER, Refusal, Request
from workbench._server.scheduling.settings import BatchSettings, QueuePolicy


class _Level(Generic[Request]):
    def __init__(self, policy: QueuePolicy) -> None:
        self.policy = policy
        self.limited = bool(policy.max_size or policy.timeout_ns)
        self.fresh: deque[Request] = deque()
        self.expired: deque[Request] = deque()
        self.lanes = (self.fresh, self.expired) if policy.keeps_expired else (self.fresh,)


class RequestQueue(Generic[Request]):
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
        waited_us = (deadline - request.queued_ns) // 1000
        message = f"Request timeout expired after {waited_us} microseconds in the queue"
        return Refusal(request, UnavailableError(message))

    def _apply_limits(self, level: _Level[Request], request: Request) -> Refusal[Request] | None:
        limit = level.policy.max_size
        if limit and len(level.fresh) + len(level.expired) >= limit:
            message = f"Exceeds maximum queue size: {limit} requests are waiting (max_queue_size)"
            return Refusal(request, UnavailableError(message))
        if level.policy.timeout_ns:
            deadline = request.queued_ns + level.policy.timeout_for(request.timeout_ns)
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
