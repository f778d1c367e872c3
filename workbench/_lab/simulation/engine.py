"""A server on a virtual clock, around the real `Batcher`.

The event loop and the instance threads run Python one at a time, so `now` is the time on that one
line. Two things happen beside it: batches compute, and the client reads answers and sends.
"""

import heapq
from bisect import insort
from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from workbench._lab.simulation.machine import Overheads, Pace
from workbench._server.scheduling import NEVER, Action, Batch, Batcher, BatchSettings

Kind: TypeAlias = tuple[int, Hashable, int]  # a request's rows, shape and priority
_CHILLED_NS = 500_000  # after this long idle, a core has gone to sleep and its caches are cold
_COLD_NS = 6_000_000  # and after this long, nothing of the model's is left in them
_RETRY_NS = 10_000_000  # as the load generator waits after an error


class Visit:
    """A request on its way through the server."""

    __slots__ = (
        *("answered", "arrives", "priority", "queued_ns", "received", "replied", "rows"),
        *("sent", "shape_key"),
    )
    timeout_ns = 0
    received: int
    queued_ns: int
    replied: int
    answered: int

    def __init__(self, sent: int, arrives: int, kind: Kind) -> None:
        self.sent = sent
        self.arrives = arrives
        self.rows, self.shape_key, self.priority = kind


@dataclass(slots=True)
class Execution:
    batch: Batch[Visit]
    started: int = 0
    executing: int = 0
    splitting: int = -1
    ended: int = 0
    released: int = 0


class Device:
    """The batches that are computing. They share its speed, so it counts time in work done."""

    def __init__(self, pace: Pace) -> None:
        self._cost, self._slowdowns, self._crowdings = pace.cost, pace.slowdowns, pace.crowding
        self._cooling, self.crowding = pace.cooling, 0.0
        self._jitter = cycle(pace.jitter)
        self.running: list[tuple[float, int, Execution]] = []
        self._work = 0.0
        self._since = 0
        self._idle_since = [0] * len(pace.slowdowns)  # by instance: each has its own weights
        self.due = NEVER  # when the next batch ends

    def start(self, execution: Execution, now: int) -> None:
        running, batch = self.running, execution.batch
        cost = self._cost(batch.rows)
        work = cost + cost**0.5 * next(self._jitter)
        if self._cooling:
            work += self._cooling * min(now - self._idle_since[batch.instance], _COLD_NS)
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
        """Other threads needed a core for this long."""
        lost = cpu_ns * self.crowding
        self._work -= lost / self._slowdowns[len(self.running)]
        self.due += int(lost)

    def _plan(self, now: int) -> None:
        running = self.running
        self._since, self.crowding = now, self._crowdings[len(running)]
        left = (running[0][0] - self._work) * self._slowdowns[len(running)]
        self.due = now + int(left + 0.5) if left > 0 else now


class Engine:
    def __init__(
        self, settings: BatchSettings, instances: int, pace: Pace, overheads: Overheads
    ) -> None:
        self._policy: Batcher[Visit] = Batcher(settings)
        self._device = Device(pace)
        self._overheads = overheads
        self._wakes = cycle([int(overheads.wake * each) for each in overheads.wake_jitter])
        self._stalls = cycle(overheads.stalls or [(0, NEVER)])
        self._stall, self._stall_due = next(self._stalls)
        work = (overheads.decode, overheads.enqueue, overheads.reply)
        self._paces = cycle(np.outer(overheads.work_jitter, work).astype(np.int64).tolist())
        self._wake = next(self._wakes)  # how long the next thread to be woken will take
        self._now = 0
        self._loop_stopped = -1  # the end of the event loop's last turn
        self._inbox: deque[Visit] = deque()  # sent, and not yet read by the event loop
        self._mail: list[Visit] = []  # computed, and not yet answered
        self._mail_posted = NEVER
        self._threads: deque[tuple[int, Execution]] = deque()  # instances that wait to run Python
        self._client_free = 0
        self._kinds: Iterator[Kind] = iter(())
        self._closed_loop = False
        self._settled = 0
        self.answered: list[Visit] = []
        self.refused: list[Visit] = []
        self.executions: list[Execution] = []
        for instance in range(instances):
            self._policy.release(instance, 0)

    def start_clients(self, clients: int, kinds: Sequence[Kind]) -> None:
        self._closed_loop = True
        self.schedule([0] * clients, kinds)

    def schedule(self, send_times: ArrayLike, kinds: Sequence[Kind]) -> None:
        self._kinds = cycle(kinds)
        overheads, sent = self._overheads, np.array(send_times, np.int64)
        lags = np.resize(overheads.lag * np.array(overheads.wake_jitter), len(sent))
        # The client sends one at a time, so each waits for those before it.
        busy = np.arange(len(sent)) * (overheads.client // 2)
        idle = np.maximum.accumulate(sent + lags.astype(np.int64) - busy)
        arrivals = idle + busy + overheads.client // 2
        self._inbox += map(Visit, sent.tolist(), arrivals.tolist(), self._kinds)

    def run(self, requests: int) -> None:
        """Until that many are answered or refused, or nothing is left to happen."""
        policy, device, inbox, threads = self._policy, self._device, self._inbox, self._threads
        late, handover = self._overheads.late, self._overheads.handover
        expires = _has_timeouts(policy.settings)
        while self._settled < requests or self._mail:  # a refusal may be the last to settle
            now, loop_due = self._now, self._mail_posted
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
            if expires:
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
                self._now = due
                self._carry_out(policy.advance(due), 0)

    def _run_loop(self, began: int) -> None:
        """One turn of the event loop: it answers what is computed, then reads what has come."""
        overheads, inbox, mail = self._overheads, self._inbox, self._mail
        decode, enqueue, reply = next(self._paces)
        now = began
        if began != self._loop_stopped:
            now += overheads.turn
            if overheads.chill:
                now += overheads.chill * min(began - self._now, _CHILLED_NS) // _CHILLED_NS
            self._wake = next(self._wakes)
        if began >= self._stall_due:
            now += self._stall
            self._stall, gap = next(self._stalls)
            self._stall_due = now + gap
        if mail:
            now = self._answer(now, reply)
        read = []
        while inbox and inbox[0].arrives <= began:
            read.append(visit := inbox.popleft())
            visit.received = now
            now += decode
        for visit in read:
            visit.queued_ns = now = now + enqueue
            if actions := self._policy.arrive(visit, now):
                self._now = now
                self._carry_out(actions, self._wake)
        self._now = self._loop_stopped = now
        if self._device.crowding:
            self._device.crowd(now - began + len(mail) * overheads.client)

    def _answer(self, now: int, reply: int) -> int:
        overheads, mail, inbox, free = self._overheads, self._mail, self._inbox, self._client_free
        half = overheads.client // 2
        wire = overheads.wire * self._wake // (overheads.wake or 1)
        self._mail, self._mail_posted = [], NEVER
        for visit in mail:
            visit.replied = now
            now += reply
            visit.answered = free = (now + wire if now > free else free) + half
            if self._closed_loop:
                sent = Visit(free, free := free + half, next(self._kinds))
                if self.refused:  # a retry may be due later than this
                    self._send(sent)
                else:
                    inbox.append(sent)
        self._client_free = free
        self.answered += mail
        self._settled += len(mail)
        return now

    def _send(self, visit: Visit) -> None:
        inbox = self._inbox
        if inbox and inbox[-1].arrives > visit.arrives:
            insort(inbox, visit, key=lambda each: each.arrives)
        else:
            inbox.append(visit)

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
        self.executions.append(execution)
        if not self._mail:
            self._mail_posted = now
        self._mail += batch.requests
        if actions := self._policy.release(batch.instance, now):
            self._carry_out(actions, self._wake, awake=batch.instance)

    def _begin(self, execution: Execution, now: int) -> None:
        fixed, each = self._overheads.gather
        execution.started = now
        execution.executing = self._now = now + fixed + each * len(execution.batch.requests)
        self._device.start(execution, self._now)

    def _carry_out(self, actions: Sequence[Action[Visit]], wake: int, awake: int = -1) -> None:
        now = self._now
        for action in actions:
            if not isinstance(action, Batch):
                self._refuse(action.request, now)
            elif action.instance == awake or not wake:
                self._begin(Execution(action), self._now)
            else:
                self._threads.append((now + wake, Execution(action)))

    def _refuse(self, visit: Visit, now: int) -> None:
        visit.answered = now
        self.refused.append(visit)
        self._settled += 1
        if self._closed_loop:
            self._send(Visit(now + _RETRY_NS, now + _RETRY_NS, next(self._kinds)))


def _has_timeouts(settings: BatchSettings) -> bool:
    return any(
        each.timeout_ns for each in (settings.queue_policy, *settings.level_policies.values())
    )
