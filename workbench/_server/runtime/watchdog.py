"""Answers the requests of a batch that runs for too long, and those queued behind it."""

import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from time import perf_counter_ns

from workbench._base.errors import ModelError, UnavailableError, WorkbenchError
from workbench._server.runtime.dispatcher import Dispatcher, Worker
from workbench._server.telemetry import Captures, KeptBatch
from workbench._triton.config import ModelConfig
from workbench._triton.messages import InferRequest

_log = logging.getLogger("workbench")


@dataclass(slots=True, eq=False)
class Running:
    worker: Worker
    requests: list[InferRequest]
    kept: KeptBatch
    since_ns: int


@dataclass(eq=False)
class Watchdog:
    """Sleeps until the oldest running batch could be overdue, so a batch costs no wake-up."""

    config: ModelConfig
    seconds: float  # 0 waits for ever
    dispatcher: Dispatcher
    captures: Captures
    fail: Callable[[InferRequest, WorkbenchError], None]
    # Whoever pops a batch from here answers its requests.
    running: dict[Running, bool] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._overdue = f"a batch ran for over {self.seconds:g} s (--execution-timeout-secs)"
        self._stuck: set[Worker] = set()  # still in a batch whose callers were given an error
        self._abandoned = False
        self._lock = threading.RLock()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="workbench-watchdog", daemon=True)
        if self.seconds:
            self._thread.start()

    @property
    def only_stuck_remain(self) -> bool:
        return 0 < len(self._stuck) == len(self.dispatcher.instances)

    def why_hung(self) -> str:
        stuck = [worker in self._stuck for worker in self.dispatcher.workers]
        # A sequence cannot move to another instance.
        if any(stuck) and (all(stuck) or self.config.HasField("sequence_batching")):
            return (
                f"model '{self.config.name}' hangs: {self._overdue}. It serves again when that "
                "call returns, or once it is replaced, or unloaded and loaded"
            )
        return ""

    def review(self, returned: Worker | None = None) -> None:
        """Block the queue while no instance can serve it. Call this when the instances change."""
        with self._lock:
            self._stuck -= {returned}
            unloading = f"model '{self.config.name}' is being unloaded"
            because = unloading if self._abandoned else self.why_hung()
            self._fail_all(self.dispatcher.block(because), UnavailableError(because))

    def abandon(self) -> None:
        """Answer every request now, because the time to drain has run out."""
        _log.warning("model '%s' was still running when its time ran out", self.config.name)
        self._abandoned = True
        self.review()
        for instance in self.dispatcher.instances:
            instance.abort()
        if not self.dispatcher.join(1):
            for batch in list(self.running):
                self._give_up(batch, "it was still busy when it had to be unloaded")

    def stop(self) -> None:
        self._stopping.set()
        if self.seconds:
            self._thread.join()

    def _watch(self) -> None:
        limit_ns = int(self.seconds * 1e9)
        while True:
            oldest = now = perf_counter_ns()
            for batch in list(self.running):
                batch.since_ns = max([batch.since_ns, *_latest_responses_ns(batch)])
                if now - batch.since_ns >= limit_ns:
                    batch.since_ns = now
                    self._give_up(batch, self._overdue)
                oldest = min(oldest, batch.since_ns)
            if self._stopping.wait((oldest + limit_ns - now) / 1e9):
                return

    def _give_up(self, batch: Running, because: str) -> None:
        """A process is killed, which fails its batch. A thread can only be left to run."""
        if batch.worker.instance.interrupt(because):
            return
        with self._lock:
            if not self.running.pop(batch, False):
                return
            self._stuck.add(batch.worker)
            self.review()
        error = ModelError(f"model '{self.config.name}' did not answer: {because}")
        _log.error("%s", error)
        # A request that was never queued is a filler for an empty sequence slot.
        self.captures.fail(batch.kept, [error if r.queued_ns else None for r in batch.requests])
        for request in batch.requests:
            request.cancelled = True  # which closes a generator at its next yield
        self._fail_all([request for request in batch.requests if request.queued_ns], error)

    def _fail_all(self, requests: list[InferRequest], error: WorkbenchError) -> None:
        for request in requests:
            try:
                self.fail(request, error)
            except Exception:  # the others must still be answered
                _log.exception("fault while answering a request to '%s'", request.model)


def _latest_responses_ns(batch: Running) -> list[int]:
    """A batch that streams may run for as long as it keeps responding."""
    return [at for each in batch.requests if each.stream for at in each.stream.responses_ns[-1:]]
