"""A server on a virtual clock, around the real `Batcher`. Times are nanoseconds.

The real event loop and instance threads run Python one at a time, so `now` is the time on that
single timeline. Two things happen beside it: batches compute, and the client reads answers and
sends requests. A cheap batch that is pinned to the event loop's core computes on the timeline.
"""

import heapq
import math
from bisect import insort
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import cycle
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from workbench._base.cpus import core_count
from workbench._lab.simulation.costs import CostCurve, interpolate
from workbench._lab.simulation.scenarios import RequestSpec
from workbench._server.scheduling import NEVER, Action, Batch, Policy, cheap_batch_ns

_TAKING_TURNS = 1.6  # two instances that slow each other this much share one resource
_COLD_NS = 6_000_000  # after this long idle, a core sleeps deeply and its caches hold nothing
_GOLDEN_RATIO = (1 + 5**0.5) / 2
_RETRY_NS = 10_000_000  # as the load generator waits after an error


@dataclass(frozen=True)
class Overheads:
    """Time spent outside the model. The defaults are those of an ideal server."""

    client: int = 0  # the load generator's work for one request
    wire: int = 0  # from a write until the other process has woken to read it
    decode: int = 0  # the event loop's work to read a request
    enqueue: int = 0  # to queue it, once it has read all that came together
    reply: int = 0  # to answer it
    turn: int = 0  # the event loop's extra work each time that it wakes
    chill: float = 0  # the most that a long idle time adds to its work and the client's, as a share
    wake: int = 0  # for a sleeping thread to start running
    handover: int = 0  # for a thread that had to wait for another to stop
    switch: int = 0  # that a batch loses when a thread wakes on a core that it needs
    lag: int = 0  # how late the load generator's timer fires
    late: int = 0  # how late the queue delay's timer fires
    gather: tuple[int, int] = (0, 0)  # gathering inputs: for a batch, and for each request in it
    finish: tuple[int, int] = (0, 0)  # splitting and recording outputs, in the same two parts
    wake_jitter: Sequence[float] = (1.0,)  # factors on `wake` and `wire`, taken in turn
    work_jitter: Sequence[float] = (1.0,)  # factors on the work of each turn of the loop
    scheduled: float = 1  # a factor on all that work, if requests come on a schedule
    stalls: Sequence[int] = ()  # the lengths of pauses of the whole server
    stall_gap: int = NEVER  # the mean time from one of those to the next
    pinned: bool = False  # whether cheap batches compute on the event loop's core

    def with_work_times(self, factor: float) -> "Overheads":
        """With that many times the work for each request, in the event loop and the client."""
        return replace(
            self,
            client=int(self.client * factor),
            decode=int(self.decode * factor),
            enqueue=int(self.enqueue * factor),
            reply=int(self.reply * factor),
        )


@dataclass(frozen=True)
class BatchSpeed:
    """How fast batches run under one instance count."""

    # Of a batch that has the machine to itself, by its rows and, given `length`, its length.
    cost: Callable[..., float]
    slowdowns: Sequence[float]  # by how many batches are running
    # The share of the server's and the client's CPU time that running batches lose, likewise.
    crowding: Sequence[float]
    # Added in turn, times the root of the cost: a longer batch meets more hiccups, which even out.
    jitter: Sequence[float] = (0.0,)
    cooling: float = 0  # added to a batch whose instance has gone quite cold
    length: Callable[[Sequence["SimulatedRequest"]], Hashable] | None = None


@dataclass(frozen=True)
class BatchTiming:
    """A model's batches on an instance with some number of threads."""

    ns: Mapping[int, float]  # by batch size, as a mean over the inputs
    cores: float = 0  # how many a running batch keeps busy
    by_length: Mapping[int, Mapping[int, float]] = field(default_factory=dict)  # if lengths differ

    def at(self, rows: float, length: float = 0) -> float:
        if not (length and self.by_length):
            return interpolate(self.ns, rows)
        return interpolate({n: interpolate(ns, rows) for n, ns in self.by_length.items()}, length)

    def times(self, factor: float) -> "BatchTiming":
        def scaled(times: Mapping[int, float]) -> dict[int, float]:
            return {size: ns * factor for size, ns in times.items()}

        by_length = {length: scaled(times) for length, times in self.by_length.items()}
        return replace(self, ns=scaled(self.ns), by_length=by_length)


@dataclass(frozen=True)
class ModelCosts:
    """What a model's batches cost, from which `speed` derives it for any instance count."""

    timings: Mapping[int, BatchTiming]  # by the instance count that they were measured under
    slowdown: float = 1  # of two batches that run at once
    jitter: Sequence[float] = (0.0,)
    extra: float = 0  # the further time that a batch takes in a live server
    cooling: float = 0  # as in `BatchSpeed`
    several: float = 1  # a factor on those two, if there are several instances
    sharing: float = 1  # a factor on the slowdowns
    crowding: float = 1  # a factor on what other threads' work costs a lone instance
    # A batch of mixed lengths costs as their mean at 0, and as their longest at 1.
    pads: float = 1

    @classmethod
    def from_curve(cls, curve: CostCurve) -> "ModelCosts":
        return cls(
            {1: BatchTiming({size: ms * 1e6 for size, ms in curve.ms.items()})}, curve.slowdown
        )

    def timing(self, instances: int) -> BatchTiming:
        return self.timings[min(self.timings, key=lambda count: abs(math.log(count / instances)))]

    def speed(
        self, instances: int, pad_to: int | None = None, added: tuple[int, int] = (0, 0)
    ) -> BatchSpeed:
        """`added` is further time for each batch, and for each row in it."""
        timing, cores = self.timing(instances), core_count()
        live, crowding = (self.several, 1) if instances > 1 else (1, self.crowding)
        extra, each = self.extra * live + added[0], added[1]
        length = partial(_length, self.pads if pad_to is None else 1, pad_to or 0)
        sharing = self.sharing ** min(1, timing.cores)  # batches that wait have nothing to share
        counts = range(instances + 1)
        demands = [running * timing.cores for running in counts]
        return BatchSpeed(
            cache(lambda rows, length=0: max(1, timing.at(rows, length) + extra + each * rows)),
            [
                max(1, sharing * self._slowdown(running, timing.cores / cores))
                if running > 1
                else 1
                for running in counts
            ],
            [
                crowding * min(1, max(0, demand + 1 - cores)) / max(1, running, demand / 2)
                for running, demand in enumerate(demands)
            ],
            self.jitter,
            self.cooling * live,
            length if timing.by_length else None,
        )

    @property
    def takes_turns(self) -> bool:
        return self.slowdown >= _TAKING_TURNS

    def _slowdown(self, running: int, share: float) -> float:
        """`share` is the part of the CPU that one batch needs."""
        if self.takes_turns:
            return self.slowdown * running / 2
        if not share:
            return 1 + (self.slowdown - 1) * (running - 1)
        return self.slowdown * max(1, running * share) / max(1, 2 * share)


def coldness(idle_ns: float) -> float:
    """From 0 to 1. Most of the harm is done early."""
    return math.sqrt(idle_ns / _COLD_NS) if idle_ns < _COLD_NS else 1


def _length(pads: float, least: int, requests: Sequence["SimulatedRequest"]) -> int:
    lengths = [request.length for request in requests]
    mean = sum(lengths) / len(lengths)
    return max(least, round(mean + pads * (max(lengths) - mean)))


class SimulatedRequest:
    """A request on its way through the server."""

    __slots__ = (
        *("answered", "arrives", "priority", "queued_ns", "received", "replied", "rows"),
        *("length", "sent", "shape_key"),
    )
    timeout_ns = 0
    received: int
    queued_ns: int
    replied: int
    answered: int

    def __init__(self, sent: int, arrives: int, spec: RequestSpec) -> None:
        self.sent = sent
        self.arrives = arrives
        self.rows, self.shape_key, self.priority, self.length = spec


@dataclass(slots=True)
class Execution:
    batch: Batch[SimulatedRequest]
    started: int = 0
    executing: int = 0
    splitting: int = -1
    ended: int = 0
    released: int = 0


class Device:
    """The batches that are computing. They share its speed, so it tracks the work left in each."""

    def __init__(self, speed: BatchSpeed) -> None:
        self._cost, self._slowdowns, self._crowdings = speed.cost, speed.slowdowns, speed.crowding
        self._cooling, self.crowding = speed.cooling, 0.0
        self._jitter, self._length = cycle(speed.jitter), speed.length
        self._own_slowdowns = speed.slowdowns
        self.running: list[tuple[float, int, Execution]] = []
        self._work = 0.0
        self._since = 0
        self._idle_since = defaultdict[int, int](int)  # by instance: each has its own weights
        self.due = NEVER  # when the next batch ends

    def start(self, execution: Execution, now: int) -> None:
        running, batch = self.running, execution.batch
        if self._length:
            cost = self._cost(batch.rows, self._length(batch.requests))
        else:
            cost = self._cost(batch.rows)
        work = cost + cost**0.5 * next(self._jitter)
        if self._cooling:
            work += self._cooling * coldness(now - self._idle_since[batch.instance])
        if running:
            self._work += (now - self._since) / self._slowdowns[len(running)]
            heapq.heappush(running, (self._work + work, batch.instance, execution))
            self._plan(now)
        else:
            running.append((work, batch.instance, execution))
            self._work, self._since, self.crowding = 0.0, now, self._crowdings[1]
            self.due = now + int(work + 0.5) if work > 0 else now

    def finish(self) -> Execution:
        self._work, _, execution = heapq.heappop(self.running)
        execution.splitting = self._idle_since[execution.batch.instance] = self.due
        if self.running:
            self._plan(self.due)
        else:
            self.due, self.crowding = NEVER, 0.0
        return execution

    def crowd(self, cpu_ns: int) -> None:
        """Slow the running batches, because other threads needed a core for this long."""
        lost = cpu_ns * self.crowding
        self._work -= lost / self._slowdowns[len(self.running)]
        self.due += int(lost)

    def slow_down(self, factor: float, now: int) -> None:
        """Run that many times slower from now on, because other models' batches run too."""
        if running := len(self.running):
            self._work += (now - self._since) / self._slowdowns[running]
        self._slowdowns = [factor * each for each in self._own_slowdowns]
        if running:
            self._plan(now)

    def _plan(self, now: int) -> None:
        running = self.running
        self._since, self.crowding = now, self._crowdings[len(running)]
        left = (running[0][0] - self._work) * self._slowdowns[len(running)]
        self.due = now + int(left + 0.5) if left > 0 else now


class Computing(Protocol):
    """What the engine needs of a Device."""

    due: int
    crowding: float

    def start(self, execution: Execution, now: int) -> None: ...

    def finish(self) -> Execution: ...

    def crowd(self, cpu_ns: int) -> None: ...


class Engine:
    """Plays out the event loop, the instance threads and the client, one event at a time."""

    _new_request = SimulatedRequest
    expires = False  # whether any queue has a timeout

    def __init__(
        self, policy: Policy[Any], instances: int, device: Computing, overheads: Overheads
    ) -> None:
        self._policy, self._device = policy, device
        self._overheads = overheads
        self._wakes = cycle([int(overheads.wake * each) for each in overheads.wake_jitter])
        self._stalls: list[int] = []
        self._stall_gap = self._first_stall = self._stall_due = NEVER
        work = (overheads.decode, overheads.enqueue, overheads.reply)
        self._loop_work = cycle(np.outer(overheads.work_jitter, work).astype(np.int64).tolist())
        self._wake = next(self._wakes)  # how long the next thread to be woken will take
        self._now = self._loop_ran = 0
        self._slowed = 1.0  # by cold caches, since the event loop last woke
        self._loop_stopped = -1  # the end of the event loop's last turn
        self._inbox: deque[SimulatedRequest] = deque()  # sent, and not yet read by the event loop
        self._computed: list[SimulatedRequest] = []  # computed, and not yet answered
        self._computed_at = NEVER
        self._threads: deque[tuple[int, Execution]] = deque()  # instances that wait to run Python
        self._client_free = 0
        self._request_specs: Iterator[RequestSpec] = iter(())
        self._closed_loop = False
        self._settled = 0
        self.answered: list[SimulatedRequest] = []
        self.refused: list[SimulatedRequest] = []
        self.executions: list[Execution] = []
        for instance in range(instances):
            self._policy.release(instance, 0)

    def start_clients(self, clients: int, request_specs: Sequence[RequestSpec]) -> None:
        self._closed_loop = True
        self.schedule([0] * clients, request_specs)

    def schedule(self, send_times: ArrayLike, request_specs: Sequence[RequestSpec]) -> None:
        self._request_specs = cycle(request_specs)
        overheads, sent = self._overheads, np.array(send_times, np.int64)
        lags = np.resize(overheads.lag * np.array(overheads.wake_jitter), len(sent))
        # The client sends one at a time, so each waits for those before it.
        busy = np.arange(len(sent)) * (overheads.client // 2)
        idle = np.maximum.accumulate(sent + lags.astype(np.int64) - busy)
        arrivals = idle + busy + overheads.client // 2
        self._inbox += map(self._new_request, sent.tolist(), arrivals.tolist(), self._request_specs)

    def add_stalls(self, times_as_long: float) -> None:
        """Pause now and then in the time to come, which is that many times the time so far."""
        if not len(stalls := np.sort(self._overheads.stalls)):
            return
        span = self._now * times_as_long
        # Pauses come in runs, and an open loop's backlog lasts from one to the next. There a longer
        # pause also holds up more requests, so it counts by the square of its length.
        joined, power = (1, 1.0) if self._closed_loop else (2, 2.0)
        if not (count := round(span / self._overheads.stall_gap / joined)):
            return
        # A short simulation meets few pauses, so each stands for a group of similar ones.
        groups = np.array_split(stalls**power, min(count, len(stalls)))
        lengths = joined * np.array([group.mean() for group in groups]) ** (1 / power)
        mixed = (np.arange(len(lengths)) * _GOLDEN_RATIO % 1).argsort()
        self._stalls, self._stall_gap = lengths[mixed].astype(np.int64).tolist(), int(span / count)
        self._first_stall = self._stall_due = self._now + self._stall_gap // 2

    def _after_stall(self, now: int) -> int:
        index, into = divmod(now - self._first_stall, self._stall_gap)
        self._stall_due = now - into + self._stall_gap
        return now + max(0, self._stalls[index % len(self._stalls)] - into)

    def run(self, requests: int) -> None:
        """Run until that many requests are answered or refused, or nothing is left to happen."""
        policy, device, inbox, threads = self._policy, self._device, self._inbox, self._threads
        late, handover = self._overheads.late, self._overheads.handover
        while self._settled < requests or self._computed:  # a refusal may be the last to settle
            now, loop_due = self._now, self._computed_at
            if inbox and inbox[0].arrives < loop_due:
                loop_due = inbox[0].arrives
            if loop_due <= now == self._loop_stopped:  # it never let go, so it goes straight on
                self._run_loop(now)
                continue
            # A thread that is ready while another runs goes back to sleep, and must be woken again.
            loop_due += self._wake
            if loop_due < now:
                loop_due = now + handover
            due = policy.wake_ns + late
            if self.expires:
                due = min(due, policy.expiry_ns)
            if threaded := threads and threads[0][0] <= due:
                due = threads[0][0]
            if due < now:
                due = now + handover
            if device.due <= due and device.due <= loop_due:
                if device.due == NEVER:
                    return
                threads.append((device.due, device.finish()))
            elif loop_due < due:
                self._run_loop(loop_due)
            elif threaded:
                self._run_thread(threads.popleft()[1], due)
            else:
                self._now = due = self._after_stall(due) if due >= self._stall_due else due
                self._carry_out(policy.advance(due), 0)

    def _run_loop(self, began: int) -> None:
        """One turn of the event loop: it answers what is computed, then reads what has come."""
        overheads, inbox, computed = self._overheads, self._inbox, self._computed
        decode, enqueue, reply = next(self._loop_work)
        woken = began != self._loop_stopped
        if woken:
            self._wake = next(self._wakes)
            self._slowed = 1 + overheads.chill * coldness(began - self._loop_ran)
        if began >= self._stall_due:
            began = self._after_stall(began)
        now, slowed = began, self._slowed
        if woken:  # the first request warms up the code for the rest
            now += int(overheads.turn * slowed + (decode + reply) * (slowed - 1))
        decode, enqueue, read = int(decode * slowed), int(enqueue * slowed), []
        if computed:
            now = self._answer(now, int(reply * slowed))
        while inbox and inbox[0].arrives <= began:
            read.append(request := inbox.popleft())
            request.received = now
            now += decode
        for request in read:
            request.queued_ns = now = now + enqueue
            if actions := self._policy.arrive(request, now):
                self._now = now
                self._carry_out(actions, self._wake)
        self._now = self._loop_stopped = self._loop_ran = now
        if self._device.crowding:
            # On a schedule, the client too wakes for its timer.
            switches = woken * (1 if self._closed_loop else 2) * overheads.switch
            self._device.crowd(now - began + len(computed) * overheads.client + switches)

    def _answer(self, now: int, reply: int) -> int:
        overheads, computed, inbox, free = (
            self._overheads,
            self._computed,
            self._inbox,
            self._client_free,
        )
        half = int(overheads.client * self._slowed) // 2
        wire = overheads.wire * self._wake // (overheads.wake or 1)
        self._computed, self._computed_at = [], NEVER
        for request in computed:
            request.replied = now
            now += reply
            request.answered = free = (now + wire if now > free else free) + half
            if self._closed_loop:
                sent = self._new_request(free, free := free + half, next(self._request_specs))
                if self.refused:  # a retry may be due later than this
                    self._send(sent)
                else:
                    inbox.append(sent)
        self._client_free = free
        self.answered += computed
        self._settled += len(computed)
        return now

    def _send(self, request: SimulatedRequest) -> None:
        inbox = self._inbox
        if inbox and inbox[-1].arrives > request.arrives:
            insort(inbox, request, key=lambda each: each.arrives)
        else:
            inbox.append(request)

    def _run_thread(self, execution: Execution, now: int) -> None:
        """An instance runs Python until it computes or has nothing to do."""
        self._wake, self._loop_stopped = next(self._wakes), -1
        if execution.splitting < 0:
            self._begin(execution, now)
            return
        (fixed, each), batch = self._overheads.finish, execution.batch
        execution.splitting = now
        execution.ended = now = now + fixed + each * len(batch.requests)
        execution.released = self._now = now
        self._hand_on(execution, now)
        if actions := self._policy.release(batch.instance, now):
            self._carry_out(actions, self._wake, awake=batch.instance)

    def _hand_on(self, execution: Execution, now: int) -> None:
        """Give the requests of a batch that has ended to the event loop to answer."""
        self.executions.append(execution)
        if not self._computed:
            self._computed_at = now
        self._computed += execution.batch.requests

    def _begin(self, execution: Execution, now: int) -> None:
        fixed, each = self._overheads.gather
        device, requests = self._device, len(execution.batch.requests)
        execution.started = now
        execution.executing = self._now = now + fixed + each * requests
        alone = device.due == NEVER  # or else `due` may be another batch's
        device.start(execution, self._now)
        if self._overheads.pinned and alone and device.due - self._now < cheap_batch_ns(requests):
            self._now = device.due
            self._threads.appendleft((self._now, device.finish()))

    def _carry_out(
        self, actions: Sequence[Action[SimulatedRequest]], wake: int, awake: int = -1
    ) -> None:
        now = self._now
        for action in actions:
            if not isinstance(action, Batch):
                self._refuse(action.request, now)
            elif action.instance == awake or not wake:
                self._begin(Execution(action), self._now)
            else:
                self._threads.append((now + wake, Execution(action)))

    def _refuse(self, request: SimulatedRequest, now: int) -> None:
        request.answered = now
        self.refused.append(request)
        self._settled += 1
        if self._closed_loop:
            self._send(
                self._new_request(now + _RETRY_NS, now + _RETRY_NS, next(self._request_specs))
            )
