"""Drives a scheduling policy with the real clock and one thread per instance.

There is no batcher thread. Whoever brings an event asks the policy and hands out the batches, and
the idle instance that is first in line keeps the timer, because an event loop cannot keep a delay
of 100 microseconds.
"""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from pathlib import Path
from time import monotonic, perf_counter_ns
from typing import TypeAlias

from workbench._base.errors import UnavailableError, WorkbenchError
from workbench._models.backends.base import Instance, Placement
from workbench._server.runtime.cpu_affinity import Seat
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


class _Sleeper:
    """A thread that sleeps until it is rung or its time comes. Ring it under the lock."""

    def __init__(self, name: str, loop: Callable[[], None]) -> None:
        # A bare lock: on Python 3.11, SimpleQueue.get with a tiny timeout can wait for ever.
        self._bell = threading.Lock()
        self.armed_ns = NEVER  # when it will wake by itself
        self.thread = threading.Thread(target=loop, name=f"workbench-{name}", daemon=True)

    def ring(self) -> None:
        if self._bell.locked():
            self._bell.release()

    def wake_by(self, due_ns: int) -> None:
        if due_ns < self.armed_ns:
            self.armed_ns = due_ns
            self.ring()

    def disarm(self) -> None:
        """Called under the lock by the thread itself, which is about to see all that is new."""
        self.armed_ns = NEVER
        self._bell.acquire(blocking=False)

    def sleep(self) -> None:
        seconds = (self.armed_ns - perf_counter_ns()) / 1e9
        self._bell.acquire(timeout=min(max(0, seconds), _LONGEST_SLEEP_SECONDS))


class Worker(_Sleeper):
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
        self.retired = False


class Dispatcher:
    def __init__(
        self,
        policy: Policy[InferRequest],
        run: Callable[[Worker, Batch[InferRequest]], BatchRecord | None],
        refuse: Callable[[InferRequest, WorkbenchError], None],
        on_start: Callable[[Batch[InferRequest]], None],
        max_queued_bytes: int,
        pin_cpus: bool = True,
    ) -> None:
        """`on_start` is called under the lock, so in the order that batches start."""
        self._policy, self._pin_cpus = policy, pin_cpus
        self._backlog = Backlog(max_queued_bytes)
        self._run, self._refuse, self._on_start = run, refuse, on_start
        self._lock = threading.Lock()
        self._numbers = count()
        self._workers: dict[int, Worker] = {}
        self._watcher: _Sleeper | None = None  # keeps timeouts while every instance is busy
        self._closing = False

    @property
    def waiting(self) -> int:
        return len(self._backlog)

    @property
    def workers(self) -> list[Worker]:
        return [worker for worker in list(self._workers.values()) if not worker.retired]

    @property
    def instances(self) -> list[Instance]:
        """Those whose threads still run, retired or not."""
        return [each.instance for each in list(self._workers.values()) if each.thread.is_alive()]

    def submit(self, request: InferRequest) -> None:
        """Raises UnavailableError if the queue is full or barred."""
        with self._lock:
            self._backlog.admit(request)
            request.queued_ns = now = perf_counter_ns()
            refusals = self._carry_out(self._policy.arrive(request, now))
        if refusals:
            self._send(refusals)

    def bar(self, because: str) -> list[InferRequest]:
        """As `Backlog.bar`. The caller answers the requests that it is given."""
        with self._lock:
            return self._backlog.bar(because)

    def add(self, placement: Placement, instance: Instance) -> None:
        with self._lock:
            self._workers = {n: w for n, w in self._workers.items() if w.thread.is_alive()}
            number = next(self._numbers)
            worker = self._workers[number] = Worker(number, placement, instance, self._work)
            refusals = self._carry_out(self._policy.release(number, perf_counter_ns()))
            worker.thread.start()
        self._send(refusals)

    def retire(self, worker: Worker) -> None:
        """It finishes the batch that it has, then closes its instance."""
        assert isinstance(self._policy, Batcher)
        with self._lock:
            worker.retired = True
            self._policy.retire(worker.number)
            worker.ring()
            self._carry_out(())

    def retune(self, settings: BatchSettings) -> None:
        assert isinstance(self._policy, Batcher)
        with self._lock:
            refusals = self._carry_out(self._policy.retune(settings, perf_counter_ns()))
        self._send(refusals)

    def close(self) -> None:
        """The threads run what is queued, then end."""
        with self._lock:
            self._closing = True
            refusals = self._carry_out(self._policy.flush(perf_counter_ns()))
        self._send(refusals)

    def join(self, timeout: float) -> bool:
        """Whether the threads ended in that time."""
        deadline = monotonic() + timeout
        for sleeper in self._sleepers():
            sleeper.thread.join(max(0, deadline - monotonic()))
        return not any(sleeper.thread.is_alive() for sleeper in self._sleepers())

    def _sleepers(self) -> list[_Sleeper]:
        return [*self._workers.values(), *([self._watcher] if self._watcher else [])]

    def _carry_out(
        self, actions: Sequence[Action[InferRequest]], caller: _Sleeper | None = None
    ) -> Refusals:
        """Hand out batches and set the timers. Refusals are sent once the lock is free."""
        policy, refusals = self._policy, []
        for action in actions:
            if isinstance(action, Batch):
                action.requests = self._backlog.take(action.requests)
                self._on_start(action)
                worker = self._workers[action.instance]
                worker.assigned = action
                worker.ring()
            elif self._backlog.take([action.request]):
                refusals.append(action)
        if self._closing and not policy.waiting:
            for sleeper in self._sleepers():
                if sleeper is not caller:
                    sleeper.wake_by(0)
            return refusals
        if (wake_ns := policy.wake_ns) < NEVER and (first := policy.next_instance) is not None:
            self._set_timer(self._workers[first], wake_ns, caller)
        if (expiry_ns := policy.expiry_ns) < NEVER:
            if self._watcher is None:
                self._watcher = _Sleeper("timeouts", self._watch)
                self._watcher.thread.start()
            self._set_timer(self._watcher, expiry_ns, caller)
        return refusals

    @staticmethod
    def _set_timer(sleeper: _Sleeper, due_ns: int, caller: _Sleeper | None) -> None:
        if sleeper is caller:
            sleeper.armed_ns = due_ns
        else:
            sleeper.wake_by(due_ns)

    def _send(self, refusals: Refusals) -> None:
        for refusal in refusals:
            self._refuse(refusal.request, refusal.error)

    def _work(self, worker: Worker) -> None:
        sharpen_timers()
        policy, finished = self._policy, False
        record: BatchRecord | None = None
        on_cpu = worker.placement.gpu is None
        seat = Seat() if self._pin_cpus and on_cpu and worker.instance.may_be_pinned else None
        try:
            while True:
                with self._lock:
                    worker.disarm()
                    now = perf_counter_ns()
                    if record:
                        record.released_ns, record = now, None
                    if finished and not worker.retired:
                        actions = policy.release(worker.number, now)
                    else:
                        actions = policy.advance(now)
                    refusals = self._carry_out(actions, worker)
                    unneeded = worker.retired or (self._closing and not policy.waiting)
                    ending = unneeded and not worker.assigned
                if refusals:
                    self._send(refusals)
                if ending:
                    return
                if not worker.assigned:
                    worker.sleep()
                batch, finished = worker.assigned, False
                if batch:
                    worker.assigned = None
                    record, finished = self._run(worker, batch), True
                    if seat and record:
                        seat.ran(len(batch.requests), record.ended_ns)
                    batch.requests = []  # or an idle instance would hold their tensors
        finally:
            worker.instance.close()

    def _watch(self) -> None:
        watcher = self._watcher
        assert watcher
        while True:
            with self._lock:
                watcher.disarm()
                refusals = self._carry_out(self._policy.advance(perf_counter_ns()), watcher)
                ending = self._closing and not self._policy.waiting
            self._send(refusals)
            if ending:
                return
            watcher.sleep()


_OVERHEAD_BYTES = 1024  # a request's own objects, so that tiny ones meet the bound too


class Backlog:
    """It stands before the batcher, so it changes no batch. Use it under the dispatcher's lock."""

    def __init__(self, limit_bytes: int) -> None:
        self._limit = limit_bytes
        self._sizes: dict[InferRequest, int] = {}
        self._bytes = 0
        self._barred_because = ""

    def __len__(self) -> int:
        return len(self._sizes)

    def admit(self, request: InferRequest) -> None:
        """An empty queue takes a request of any size, which could otherwise never run."""
        if self._barred_because:
            raise UnavailableError(self._barred_because)
        size = _OVERHEAD_BYTES
        for array in request.inputs.values():
            size += array.nbytes
            if array.dtype.hasobject:
                size += sum(map(len, array.flat))
        if self._bytes + size > self._limit and self._bytes:
            raise UnavailableError(
                f"model '{request.model}' is overloaded: {len(self._sizes)} requests wait, and one "
                f"more would pass {self._limit} bytes; try again, or raise --max-queued-size"
            )
        self._sizes[request] = size
        self._bytes += size

    def take(self, requests: list[InferRequest]) -> list[InferRequest]:
        """These leave the queue. Gives those that `bar` has not taken already."""
        sizes, waiting = self._sizes, []
        for request in requests:
            if size := sizes.pop(request, 0):
                self._bytes -= size
                waiting.append(request)
        return waiting

    def bar(self, because: str) -> list[InferRequest]:
        """Refuse new requests, and give up those that wait. No reason lifts the bar."""
        self._barred_because = because
        return self.take(list(self._sizes)) if because else []


@dataclass
class _Place:
    respond: Callable[[InferResponse], None]
    responses: deque[InferResponse] = field(default_factory=deque)


class ResponseOrder:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._places: deque[_Place] = deque()

    def reserve(self, request: InferRequest) -> None:
        place = _Place(request.respond)
        self._places.append(place)
        request.respond = partial(self._fill, place)

    def _fill(self, place: _Place, response: InferResponse) -> None:
        with self._lock:
            place.responses.append(response)
            while self._places and (first := self._places[0]).responses:
                due = first.responses.popleft()
                if due.final:
                    self._places.popleft()
                first.respond(due)


def sharpen_timers() -> None:
    """For the calling thread. Linux lets a wait run 50 µs over, which is half a usual delay.

    A wait for the GIL is timed too, so this also gets it back sooner from a busy cell.
    """
    with contextlib.suppress(OSError):  # other systems have no such setting
        Path(f"/proc/{threading.get_native_id()}/timerslack_ns").write_text("1000")
