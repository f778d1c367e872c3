"""What every loaded version does around its scheduler: check, cache, select and count."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from time import perf_counter_ns

from workbench._base.errors import (
    CancelledError,
    RequestError,
    UnavailableError,
    UnsupportedError,
    WorkbenchError,
)
from workbench._models.loading.planning import Plan
from workbench._server.runtime.cache import ResponseCache
from workbench._server.runtime.outputs import OutputSelection
from workbench._server.telemetry import BatchRecord, Statistics, Trace
from workbench._server.telemetry.captures import Captures
from workbench._triton.config import ModelConfig
from workbench._triton.config.contract import Contract
from workbench._triton.messages import InferRequest, InferResponse
from workbench._triton.parameters import read_scheduling_parameters
from workbench._triton.tensors import NamedSignature


@dataclass(frozen=True)
class Ledger:
    """Where a version's work is written down. It outlives each loaded copy."""

    statistics: Statistics
    trace: Trace
    captures: Captures
    cache: ResponseCache | None


class ServedVersion(ABC):
    def __init__(self, plan: Plan, ledger: Ledger) -> None:
        self.version = plan.source.version
        self.statistics = ledger.statistics
        self._trace, self._captures = ledger.trace, ledger.captures
        self._cache = ledger.cache if plan.source.config.response_cache.enable else None
        self._cache_owner = object()  # a reloaded model never sees the old copy's answers
        self._entering: list[None] = []  # one item for each `submit` under way
        self._closed = False
        self.load_seconds = 0.0
        self._adopt(plan)

    def _adopt(self, plan: Plan) -> None:
        self.plan = plan
        self.config: ModelConfig = plan.source.config
        self.contract = Contract(self.config)
        self.decoupled: bool = self.config.model_transaction_policy.decoupled

    @property
    def waiting(self) -> int:
        return 0

    @property
    def caches(self) -> bool:
        return self._cache is not None

    def signatures(self) -> Mapping[str, NamedSignature]:
        """Those that a request may name."""
        return {}

    def columns(self) -> tuple[str, ...]:
        return self.plan.backend.columns(self.plan.source) if self.plan.backend else ()

    def why_unavailable(self) -> str:
        """Why this loaded version cannot serve at the moment, if it cannot."""
        return ""

    def notes(self) -> list[str]:
        """What its instances say of their loading."""
        return []

    def why_not_ready(self) -> str:
        """Like `why_unavailable`, with what only a health check has the time to ask."""
        return self.why_unavailable()

    def go_live(self) -> None:
        """Called just before the first request is routed to it."""
        self.statistics.restart()

    @abstractmethod
    def _schedule(self, request: InferRequest) -> None: ...

    @abstractmethod
    def _drain(self, out_of_time: Callable[[], bool]) -> None: ...

    def submit(self, request: InferRequest) -> bool:
        """Accept or raise. False means that this copy was just replaced: route again."""
        self._entering.append(None)
        reshaped_by = None
        try:
            if self._closed:
                return False
            if self.decoupled and not request.streaming:
                raise UnsupportedError(
                    f"model '{request.model}' is decoupled and may send any number of responses; "
                    "use a gRPC stream or generate_stream"
                )
            if request.parameters:
                read_scheduling_parameters(request)
            if request.signature:
                return self._submit_named(request)
            self.contract.accept(request)
            reshaped_by = self.contract
            request.version = self.version
            if request.outputs and (selection := OutputSelection.of(request, self.contract)):
                request.respond = partial(selection.send, request.respond, self.plan.labels)
            if not (self._cache and self._answer_from_cache(self._cache, request)):
                if self.plan.backend is None:  # an ensemble has no batches to keep
                    self._captures.keep_and_watch(self.version, self.contract, [request])
                self._schedule(request)
            return True
        except (RequestError, UnsupportedError) as error:
            self._captures.refuse(self.version, reshaped_by, request, error)
            raise
        finally:
            self._entering.pop()

    def _submit_named(self, request: InferRequest) -> bool:
        if request.signature not in self.signatures():
            raise RequestError(f"version {self.version} has no signature '{request.signature}'")
        request.version = self.version
        self._schedule(request)
        return True

    def close(self, out_of_time: Callable[[], bool] = lambda: False) -> None:
        """Take no more requests, answer those accepted, and free everything."""
        self._closed = True
        while self._entering:
            time.sleep(0.001)
        self._drain(out_of_time)
        if self._cache:
            self._cache.forget(self._cache_owner)

    def _answer_from_cache(self, cache: ResponseCache, request: InferRequest) -> bool:
        if request.sequence_id:  # an ensemble's answer then depends on the steps before
            return False
        started, backend = perf_counter_ns(), self.plan.backend
        key = cache.key(self._cache_owner, request, not (backend and backend.graph))
        cached = cache.get(key)
        now = perf_counter_ns()
        if cached is not None:
            self.statistics.record_cache_hit(now - started, now - request.received_ns)
            request.respond(cached)
            return True
        self.statistics.record_cache_miss(now - started)
        respond: Callable[[InferResponse], None] = request.respond

        def keep_and_send(response: InferResponse) -> None:
            if response.error is None:
                cache.put(key, response)
            respond(response)

        request.respond = keep_and_send
        return False

    def _record(self, batch: BatchRecord) -> None:
        self.statistics.record(batch)
        if batch.requests:  # a batch that failed counts as an execution, and no more
            self._trace.record(batch)

    def _count_failure(self, request: InferRequest, error: WorkbenchError) -> None:
        reasons = {CancelledError: "CANCELED", UnavailableError: "REJECTED"}
        reason = reasons.get(type(error), "BACKEND")
        self.statistics.record_failure(reason, perf_counter_ns() - request.received_ns)

    def _fail(self, request: InferRequest, error: WorkbenchError) -> None:
        self._count_failure(request, error)
        request.respond(InferResponse(error=error))
