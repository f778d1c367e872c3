"""Drives a scheduling policy with the real clock and one thread per instance.

There is no batcher thread. The thread that brings an event, such as a new request or a finished
batch, asks the policy what to do and hands out the batches. The first idle instance keeps the timer
for the queue delay, because an event loop cannot keep a delay of 100 microseconds.
"""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from operator import attrgetter
from pathlib import Path
from time import monotonic, perf_counter_ns
from typing import TypeAlias

from workbench._base.errors import UnavailableError, WorkbenchError
from workbench._models.backends.base import Instance, Launch, Placement
from workbench._server.runtime.cpu_affinity import CpuAffinity, unpin
from workbench._server.scheduling import (
    NEVER,
    Action,
    Batch,
    Batcher,
    BatchSettings,
    Policy,
    Refusal,
)
from workbench._server.telemetry import BatchRecord
from workbench._triton.messages import InferRequest, InferResponse

Refusals: TypeAlias = list[Refusal[InferRequest]]
_LONGEST_SLEEP_SECONDS = 3600
_IS_RESCHEDULED = attrgetter("rescheduled")
_OVERHEAD_BYTES = 1024  # a request's own objects, so that tiny ones count toward the limit too
_LAUNCHED_BYTES = 16 << 10  # a socket takes so small a batch at once


class _TimerThread:
    """A thread that sleeps until it is woken or its deadline comes. Wake it under the lock."""

    def __init__(self, name: str, loop: Callable[[], None]) -> None:
        # A bare lock: on Python 3.11, SimpleQueue.get with a tiny timeout can wait for ever.
        self._wakeup = threading.Lock()
        self.deadline_ns = NEVER  # when it will wake by itself
        self.thread = threading.Thread(target=loop, name=f"workbench-{name}", daemon=True)

    def wake(self) -> None:
        if self._wakeup.locked():
            self._wakeup.release()

    def wake_by(self, due_ns: int) -> None:
        if due_ns < self.deadline_ns:
            self.deadline_ns = due_ns
            self.wake()

    def clear(self) -> None:
        """Forget the deadline and any wake-up. The thread calls this before it asks the policy."""
        self.deadline_ns = NEVER
        self._wakeup.acquire(blocking=False)

    def sleep(self) -> None:
        if self.deadline_ns == NEVER:  # a timeout costs the system a timer
            self._wakeup.acquire()
        else:
            seconds = (self.deadline_ns - perf_counter_ns()) / 1e9
            self._wakeup.acquire(timeout=min(max(0, seconds), _LONGEST_SLEEP_SECONDS))


class Worker(_TimerThread):
    """The thread of one model instance."""

    def __init__(
        self,
        number: int,
        placement: Placement,
        instance: Instance,
        loop: Callable[["Worker"], None],
    ) -> None:
        super().__init__(placement.name, lambda: loop(self))
        self.number = number
        self.placement = placement
        self.instance = instance
        self.assigned: Batch[InferRequest] | None = None
        self.launch: Launch | None = None  # if that batch is running already
        self.retired = False


class Dispatcher:
    def __init__(
        self,
        policy: Policy[InferRequest],
        run: Callable[[Worker, Batch[InferRequest]], BatchRecord | None],
        refuse: Callable[[InferRequest, WorkbenchError], None],
        on_start: Callable[[Batch[InferRequest]], None],
        max_queued_bytes: int,
        pin_cpus: bool,
        may_launch: bool,
    ) -> None:
        """`on_start` is called under the lock, and so in the order that the batches start.

        With `may_launch`, the thread that brings an event may start a batch for an idle instance.
        """
        self._policy, self._pin_cpus, self._may_launch = policy, pin_cpus, may_launch
        self._sizes: dict[InferRequest, int] = {}  # of the requests that have not started, in bytes
        self._queued_bytes, self._max_queued_bytes = 0, max_queued_bytes
        self._blocked_because = ""
        self._run, self._refuse, self._on_start = run, refuse, on_start
        self._lock = threading.Lock()
        self._numbers = count()
        self._workers: dict[int, Worker] = {}
        self._timeouts: _TimerThread | None = None  # expires requests while all instances are busy
        self._closing = False

    @property
    def waiting(self) -> int:
        return len(self._sizes)

    @property
    def workers(self) -> list[Worker]:
        return [worker for worker in list(self._workers.values()) if not worker.retired]

    @property
    def instances(self) -> list[Instance]:
        """The instances whose threads still run, retired or not."""
        return [each.instance for each in list(self._workers.values()) if each.thread.is_alive()]

    def submit(self, request: InferRequest) -> None:
        """Queue a request. Raises UnavailableError if the queue is full or blocked."""
        size = _OVERHEAD_BYTES + len(request.id)
        if request.parameters:
            size += len(str(request.parameters))
        for array in request.inputs.values():
            size += array.nbytes
            if array.dtype.hasobject:
                size += sum(map(len, array.flat))
        with self._lock:
            if self._blocked_because:
                raise UnavailableError(self._blocked_because)
            # An empty queue takes a request of any size, which could otherwise never run.
            if self._queued_bytes + size > self._max_queued_bytes and self._queued_bytes:
                raise UnavailableError(
                    f"model '{request.model}' is overloaded: {self.waiting} requests wait, and one "
                    f"more would pass {self._max_queued_bytes} bytes; try again, or raise "
                    "--max-queued-size"
                )
            self._sizes[request] = size
            self._queued_bytes += size
            request.queued_ns = now = perf_counter_ns()
            refusals = self._dispatch(self._policy.arrive(request, now))
        if refusals:
            self._send_refusals(refusals)

    def block(self, because: str) -> list[InferRequest]:
        """Refuse new requests, and return the queued ones for the caller to answer.

        An empty reason lifts the block.
        """
        with self._lock:
            self._blocked_because = because
            return self._dequeue(list(self._sizes)) if because else []

    def add(self, placement: Placement, instance: Instance) -> None:
        with self._lock:
            self._workers = {n: w for n, w in self._workers.items() if w.thread.is_alive()}
            number = next(self._numbers)
            worker = self._workers[number] = Worker(number, placement, instance, self._work)
            refusals = self._dispatch(self._policy.release(number, perf_counter_ns()))
            worker.thread.start()
        self._send_refusals(refusals)

    def retire(self, worker: Worker) -> None:
        """The worker finishes its current batch, and then closes its instance."""
        assert isinstance(self._policy, Batcher)
        with self._lock:
            worker.retired = True
            self._policy.retire(worker.number)
            worker.wake()
            self._dispatch(())

    def reconfigure(self, settings: BatchSettings) -> None:
        assert isinstance(self._policy, Batcher)
        with self._lock:
            refusals = self._dispatch(self._policy.reconfigure(settings, perf_counter_ns()))
        self._send_refusals(refusals)

    def close(self) -> None:
        """The threads run what is queued, then end."""
        with self._lock:
            self._closing = True
            refusals = self._dispatch(self._policy.flush(perf_counter_ns()))
        self._send_refusals(refusals)

    def join(self, timeout: float) -> bool:
        """Whether the threads ended in that time."""
        deadline = monotonic() + timeout
        for each in self._threads():
            each.thread.join(max(0, deadline - monotonic()))
        return not any(each.thread.is_alive() for each in self._threads())

    def _threads(self) -> list[_TimerThread]:
        return [*self._workers.values(), *([self._timeouts] if self._timeouts else [])]

    def _dequeue(self, requests: list[InferRequest]) -> list[InferRequest]:
        """Stop counting these requests. Returns those that `block` has not taken already."""
        sizes, waiting = self._sizes, []
        for request in requests:
            if size := sizes.pop(request, 0):
                self._queued_bytes -= size
                waiting.append(request)
        return waiting

    def _dispatch(
        self, actions: Sequence[Action[InferRequest]], caller: _TimerThread | None = None
    ) -> Refusals:
        """Hand out batches and set the timers. Refusals are sent once the lock is free."""
        policy, refusals = self._policy, []
        for action in actions:
            if isinstance(action, Batch):
                queued_bytes = self._queued_bytes
                requests = action.requests = self._dequeue(action.requests)
                self._on_start(action)
                worker = self._workers[action.instance]
                if (
                    self._may_launch
                    and worker is not caller
                    and len(requests) == 1
                    and queued_bytes - self._queued_bytes < _LAUNCHED_BYTES
                    and not requests[0].cancelled
                ):
                    worker.launch = worker.instance.launch(requests)
                worker.assigned = action
                worker.wake()
            elif self._dequeue([action.request]):
                refusals.append(action)
        if self._closing and not policy.waiting:
            for thread in self._threads():
                if thread is not caller:
                    thread.wake_by(0)
            return refusals
        if (wake_ns := policy.wake_ns) < NEVER and (first := policy.next_instance) is not None:
            self._set_timer(self._workers[first], wake_ns, caller)
        if (expiry_ns := policy.expiry_ns) < NEVER:
            if self._timeouts is None:
                self._timeouts = _TimerThread("timeouts", self._expire_requests)
                self._timeouts.thread.start()
            self._set_timer(self._timeouts, expiry_ns, caller)
        return refusals

    @staticmethod
    def _set_timer(thread: _TimerThread, due_ns: int, caller: _TimerThread | None) -> None:
        if thread is caller:
            thread.deadline_ns = due_ns
        else:
            thread.wake_by(due_ns)

    def _send_refusals(self, refusals: Refusals) -> None:
        for refusal in refusals:
            self._refuse(refusal.request, refusal.error)

    def _work(self, worker: Worker) -> None:
        reduce_timer_slack()
        policy, finished = self._policy, False
        record: BatchRecord | None = None
        rescheduled: list[InferRequest] = []
        on_cpu = worker.placement.gpu is None
        affinity = (
            CpuAffinity() if self._pin_cpus and on_cpu and worker.instance.may_be_pinned else None
        )
        try:
            while True:
                with self._lock:
                    worker.clear()
                    now = perf_counter_ns()
                    if record:
                        record.released_ns, record = now, None
                    while rescheduled:  # they hold slots, which limit them already
                        self._sizes[rescheduled.pop()] = _OVERHEAD_BYTES
                        self._queued_bytes += _OVERHEAD_BYTES
                    if finished and not worker.retired:
                        actions = policy.release(worker.number, now)
                    else:
                        actions = policy.advance(now)
                    refusals = self._dispatch(actions, worker)
                    may_end = worker.retired or (self._closing and not policy.waiting)
                    ending = may_end and not worker.assigned
                if refusals:
                    self._send_refusals(refusals)
                if ending:
                    return
                if not worker.assigned:
                    worker.sleep()
                batch, finished = worker.assigned, False
                if batch:
                    worker.assigned = None
                    record, finished = self._run(worker, batch), True
                    if affinity and record:
                        affinity.after_batch(len(batch.requests), record.ended_ns)
                    rescheduled = list(filter(_IS_RESCHEDULED, batch.requests))
                    batch.requests = []  # or an idle instance would hold their tensors
        finally:
            worker.instance.close()

    def _expire_requests(self) -> None:
        timeouts = self._timeouts
        assert timeouts
        if self._pin_cpus:
            unpin()  # a pinned thread may have started this one
        while True:
            with self._lock:
                timeouts.clear()
                refusals = self._dispatch(self._policy.advance(perf_counter_ns()), timeouts)
                ending = self._closing and not self._policy.waiting
            self._send_refusals(refusals)
            if ending:
                return
            timeouts.sleep()


@dataclass
class _Pending:
    respond: Callable[[InferResponse], None]
    responses: deque[InferResponse] = field(default_factory=deque)


class ResponseOrder:
    """For `preserve_ordering`: responses leave in the order that their batches started."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._pending: deque[_Pending] = deque()

    def reserve(self, request: InferRequest) -> None:
        pending = _Pending(request.respond)
        self._pending.append(pending)
        request.respond = partial(self._send_in_order, pending)

    def _send_in_order(self, pending: _Pending, response: InferResponse) -> None:
        with self._lock:
            pending.responses.append(response)
            while self._pending and (first := self._pending[0]).responses:
                due = first.responses.popleft()
                if due.final:
                    self._pending.popleft()
                first.respond(due)


def reduce_timer_slack() -> None:
    """End the calling thread's timed waits on time. Linux lets them run 50 µs over by default.

    That is half a usual queue delay. A wait for the GIL is timed too, so the thread also gets the
    GIL back sooner from a busy cell.
    """
    with contextlib.suppress(OSError):  # other systems have no such setting
        Path(f"/proc/{threading.get_native_id()}/timerslack_ns").write_text("1000")
