"""One loaded version of a model: where a request is validated, and where a batch is run.

`ServedVersion.submit` checks a request against the config, tries the response cache and schedules
it. `BackendVersion` schedules through a `Dispatcher`, which calls `_run` with each batch. The other
kind of version is the ensemble, in ensemble.py.
"""

import logging
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter
from time import perf_counter_ns

import numpy as np

from workbench._base import cuda_context
from workbench._base.errors import (
    CancelledError,
    RequestError,
    UnavailableError,
    UnsupportedError,
    WorkbenchError,
    without_frames,
)
from workbench._models.adding.padding_checks import check_digest
from workbench._models.adding.padding_step import DIGEST_PARAMETER
from workbench._models.loading.instances import Built, Warmup, build_instances, execute
from workbench._models.loading.options import RuntimeOptions
from workbench._models.loading.planning import Plan
from workbench._server.runtime.dispatcher import Dispatcher, ResponseOrder, Worker
from workbench._server.runtime.response_cache import ResponseCache
from workbench._server.runtime.sequence_inputs import SequenceInputs
from workbench._server.runtime.watchdog import Running, Watchdog
from workbench._server.scheduling import Batch, Batcher, BatchSettings, Policy, SequenceBatcher
from workbench._server.telemetry import (
    ENSEMBLE,
    BatchRecord,
    Call,
    KeptBatch,
    Telemetry,
)
from workbench._triton.config import ModelConfig
from workbench._triton.config.contract import Contract
from workbench._triton.messages import (
    InferRequest,
    InferResponse,
    RequestTrace,
    read_scheduling_parameters,
)
from workbench._triton.tensors import Array, NamedSignature, Tensors

_log = logging.getLogger("workbench")
_ROWS = attrgetter("rows")


class ServedVersion(ABC):
    def __init__(self, plan: Plan, telemetry: Telemetry, cache: ResponseCache | None) -> None:
        self.version = plan.source.version
        self.statistics = telemetry.statistics
        self._trace, self._captures = telemetry.trace, telemetry.captures
        self._cache = cache if plan.source.config.response_cache.enable else None
        self._cache_owner = object()  # a reloaded model never sees the old copy's answers
        self._submitting: list[None] = []  # one item for each `submit` under way
        self._closed = False
        self.load_seconds = 0.0
        self._use_plan(plan)

    def _use_plan(self, plan: Plan) -> None:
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
        """The model file's own signatures, which a /v1 request may name."""
        return {}

    def why_unavailable(self) -> str:
        """Why this loaded version cannot serve at the moment, if it cannot."""
        return ""

    def notes(self) -> list[str]:
        """The instances' notes on how they were loaded."""
        return []

    def why_not_ready(self) -> str:
        """As `why_unavailable`, with the checks that are too slow to make for each request."""
        return self.why_unavailable()

    def says_ready(self) -> bool:
        """Whether every instance's `is_ready` hook agrees. This can take seconds."""
        return True

    def go_live(self) -> None:
        """Called just before the first request is routed to it."""
        self.statistics.restart()

    @abstractmethod
    def _schedule(self, request: InferRequest) -> None: ...

    @abstractmethod
    def _drain(self, out_of_time: Callable[[], bool]) -> None: ...

    def submit(self, request: InferRequest) -> bool:
        """Validate a request and queue it, or raise.

        False means that this copy has just been replaced, and the caller must route again.
        """
        self._submitting.append(None)
        reshaped_by = None
        try:
            if self._closed:
                return False
            if self.decoupled and not request.streaming:
                raise UnsupportedError(
                    "this call doesn't support models with decoupled transaction policy: model "
                    f"'{request.model}' is decoupled and may send any number of responses; "
                    "use model.stream(), a gRPC stream or generate_stream"
                )
            if request.parameters:
                read_scheduling_parameters(request)
                if DIGEST_PARAMETER in request.parameters:
                    check_digest(self.plan, request.parameters.pop(DIGEST_PARAMETER))
            if request.signature:
                return self._submit_named(request)
            self.contract.accept(request)
            reshaped_by = self.contract
            request.version = self.version
            if request.outputs and (selection := _OutputSelection.of(request, self.contract)):
                request.respond = partial(selection.send, request.respond, self.plan.labels)
            if not (self._cache and self._answer_from_cache(self._cache, request)):
                self._schedule(request)
            return True
        except (RequestError, UnsupportedError) as error:
            self._captures.refuse(self.version, reshaped_by, request, error)
            raise
        finally:
            self._submitting.pop()

    def _submit_named(self, request: InferRequest) -> bool:
        if request.signature not in self.signatures():
            raise RequestError(f"version {self.version} has no signature '{request.signature}'")
        request.version = self.version
        self._schedule(request)
        return True

    def close(self, out_of_time: Callable[[], bool] = lambda: False) -> None:
        """Take no more requests, answer those accepted, and free everything."""
        self._closed = True
        while self._submitting:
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
        if batch.calls or batch.reason == ENSEMBLE:
            batch.sum_calls()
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


class BackendVersion(ServedVersion):
    """A version whose instances a backend runs."""

    def __init__(
        self, plan: Plan, telemetry: Telemetry, cache: ResponseCache | None, options: RuntimeOptions
    ) -> None:
        super().__init__(plan, telemetry, cache)
        policy: Policy[InferRequest]
        if self.config.HasField("sequence_batching"):
            self._sequences: SequenceInputs | None = SequenceInputs(plan.source)
            policy = SequenceBatcher(self.config)
        else:
            self._sequences = None
            policy = Batcher(BatchSettings.of(self.config))
        self._iterative: bool = self.config.sequence_batching.iterative_sequence
        self._works_in_place = self.config.backend == "function"
        self._order = ResponseOrder()
        self._dispatcher = Dispatcher(
            policy,
            self._run,
            self._fail,
            self._reserve_order,
            options.max_queued_bytes,
            options.pin_cpus,
            # `_run` must see these requests before the model does.
            may_launch=not (self._sequences or self.decoupled),
        )
        self._warmups: list[BatchRecord] = []
        built = build_instances(plan, plan.placements)
        self._watchdog = Watchdog(
            self.config, options.execution_seconds, self._dispatcher, self._captures, self._fail
        )
        for each in built:
            self._dispatcher.add(each.placement, each.instance)
            self._warmups += [self._warmup_record(each, warmup) for warmup in each.warmups]

    def go_live(self) -> None:
        super().go_live()
        while self._warmups:  # Triton counts them too
            self.statistics.record(self._warmups.pop())

    def _warmup_record(self, built: Built, warmup: Warmup) -> BatchRecord:
        began, rows = warmup.times_ns[0], warmup.requests
        traces = [RequestTrace(began, began, 1, None, 0) for _ in range(rows)]
        times = (began, began, *warmup.times_ns)
        return BatchRecord(self.version, built.placement.name, "warmup", rows, 0, *times, traces)

    def _use_plan(self, plan: Plan) -> None:
        super()._use_plan(plan)
        config = self.config
        self._ordered = (
            config.dynamic_batching.preserve_ordering
            or config.sequence_batching.oldest.preserve_ordering
        )

    @property
    def waiting(self) -> int:
        return self._dispatcher.waiting

    def signatures(self) -> Mapping[str, NamedSignature]:
        named = [worker.instance.signatures() for worker in self._dispatcher.workers]
        return named[0] if named and all(named) and not self._sequences else {}

    def notes(self) -> list[str]:
        workers = self._dispatcher.workers
        by_device = {each.placement.gpu: each.instance.notes for each in workers}
        alerts = [each.instance.alert for each in workers if each.instance.alert]
        return [*alerts[:1], *(note for notes in by_device.values() for note in notes)]

    def why_not_ready(self) -> str:
        instances = [worker.instance for worker in self._dispatcher.workers]
        if cuda_context.why_lost() and any(each.gpu is not None for each in instances):
            return cuda_context.why_lost()
        reasons = [each.why_unavailable() for each in instances]
        return reasons[0] if reasons and all(reasons) else self._watchdog.why_hung()

    def says_ready(self) -> bool:
        return all(worker.instance.says_ready() for worker in self._dispatcher.workers)

    def build_missing(self, plan: Plan) -> list[Built]:
        """The instances that `reconfigure` would need beyond those already running."""
        running = [worker.placement for worker in self._dispatcher.workers]
        return build_instances(plan, [each for each in plan.placements if each not in running])

    def reconfigure(self, plan: Plan, built: list[Built]) -> None:
        """Move the live queue to a plan that differs only in batching."""
        before = BatchSettings.of(self.config)
        self._use_plan(plan)
        for each in built:
            self._dispatcher.add(each.placement, each.instance)
        for worker in self._dispatcher.workers:
            if worker.placement not in plan.placements:
                self._dispatcher.retire(worker)
        if (settings := BatchSettings.of(self.config)) != before:
            self._dispatcher.reconfigure(settings)
        self._watchdog.review()

    def _schedule(self, request: InferRequest) -> None:
        if self._sequences:
            self._sequences.check(request)
        if self._iterative:
            request.respond = _UntilFinal(request.respond)
        try:
            self._dispatcher.submit(request)
        except UnavailableError as error:
            self._count_failure(request, error)
            raise

    def _drain(self, out_of_time: Callable[[], bool]) -> None:
        self._dispatcher.close()
        while not (self._dispatcher.join(0.2) or self._watchdog.only_stuck_remain):
            if out_of_time():
                self._watchdog.abandon()
                break
        self._watchdog.stop()

    def _reserve_order(self, batch: Batch[InferRequest]) -> None:
        if self._ordered:
            for request in batch.requests:
                if not request.iteration:
                    self._order.reserve(request)

    def _run(self, worker: Worker, batch: Batch[InferRequest]) -> BatchRecord | None:
        launch, worker.launch = worker.launch, None
        started = launch[1] if launch else perf_counter_ns()
        sequences = self._sequences
        # A sequence's later steps depend on this one, so even a cancelled step runs.
        must_run = launch or (sequences and not self._iterative)
        requests = batch.requests if must_run else self._drop_cancelled(batch.requests)
        if not requests:
            return None
        if sequences:
            requests = sequences.prepare(worker.number, requests)
        if self.decoupled or self._iterative:
            self._watch_streams(requests, started)
        unwatched = [(each, each.respond) for each in requests] if self._iterative else ()
        kept = self._capture(requests)
        signature = requests[0].signature
        instance = worker.instance.for_signature(signature) if signature else worker.instance
        running = Running(worker, requests, kept, started)
        self._watchdog.running[running] = True
        responses, executing, splitting = execute(instance, requests, launch)
        if not self._watchdog.running.pop(running, False):  # the watchdog has answered them
            self._watchdog.review(returned=worker)
            return None
        if sequences:
            sequences.keep_state(worker.number, requests, responses)
            _stop_watching_rescheduled(unwatched)
        record = BatchRecord(
            self.version,
            worker.placement.name,
            batch.reason,
            sum(map(_ROWS, requests)),
            batch.merged,
            batch.formed_ns,
            batch.started_ns,
            started,
            executing,
            splitting,
            perf_counter_ns(),
            self._trace_successes(requests, responses),
            settings=batch.settings,
            calls=requests[0].calls or (),
        )
        self._record(record)
        if len(record.requests) != len(requests):
            self._capture_failures(kept, requests, responses)
        for request, response in zip(requests, responses, strict=True):
            try:
                if request.on_run and request.trace and not (response and response.error):
                    request.on_run(Call(request.step, request.model, request.trace, record))
                if response:
                    request.respond(response)
            except Exception:  # one sender's fault must not cost the others their instance
                _log.exception("fault while answering a request to '%s'", request.model)
        return record

    def _watch_streams(self, requests: list[InferRequest], started: int) -> None:
        for request in requests:
            if request.queued_ns and not request.stream:  # not a filler, nor a later iteration
                self._trace.watch(request, started)

    def _capture(self, requests: list[InferRequest]) -> KeptBatch:
        if self._works_in_place and len(requests) == 1:  # a larger batch is stacked into a copy
            requests[0].inputs = _read_only(requests[0].inputs)
        if self.decoupled:
            return self._captures.keep_and_watch(self.version, self.contract, requests)
        contract = None if requests[0].signature else self.contract
        return self._captures.keep(self.version, contract, requests)

    def _capture_failures(
        self,
        kept: KeptBatch,
        requests: list[InferRequest],
        responses: Sequence[InferResponse | None],
    ) -> None:
        errors = [
            response.error if response and request.queued_ns else None
            for request, response in zip(requests, responses, strict=True)
        ]
        for error in filter(None, errors):
            without_frames(error)
        if any(error and not isinstance(error, CancelledError) for error in errors):
            self._captures.fail(kept, errors)

    def _trace_successes(
        self, requests: list[InferRequest], responses: Sequence[InferResponse | None]
    ) -> list[RequestTrace]:
        traces = []
        for request, response in zip(requests, responses, strict=True):
            if not request.queued_ns:  # a filler for an empty sequence slot
                continue
            if response and response.error:
                self._count_failure(request, response.error)
                continue
            request.trace = trace = RequestTrace(
                request.queued_ns if request.iteration else request.received_ns,
                request.queued_ns,
                request.rows,
                request.shape_key,
                request.priority,
                0,
                request.stream,
                request.slot,
            )
            traces.append(trace)
        return traces

    def _drop_cancelled(self, requests: list[InferRequest]) -> list[InferRequest]:
        wanted = []
        for request in requests:
            if request.cancelled:
                self._fail(request, CancelledError("the client left before its request ran"))
            else:
                wanted.append(request)
        return wanted


def _stop_watching_rescheduled(
    unwatched: Sequence[tuple[InferRequest, Callable[[InferResponse], None]]],
) -> None:
    """The capture of its next batch watches such a request from here on."""
    for request, respond in unwatched:
        if request.rescheduled:
            request.respond = respond


def _read_only(tensors: Tensors) -> Tensors:
    """A function is given copies of these, so what it changes is not what was captured."""
    views = dict(tensors)
    for name, array in tensors.items():
        if array.flags.writeable:
            views[name] = array.view()
            views[name].flags.writeable = False
    return views


class _UntilFinal:
    """Between two iterations, both the model and the scheduler can end a request. One wins."""

    def __init__(self, respond: Callable[[InferResponse], None]) -> None:
        self._respond, self._ended, self._lock = respond, False, threading.RLock()

    def __call__(self, response: InferResponse) -> None:
        with self._lock:
            if not self._ended:
                self._ended = response.final
                self._respond(response)


@dataclass(frozen=True)
class _OutputSelection:
    """The outputs that a request named, as tensors or as ranked classes."""

    class_counts: dict[str, int]  # 0 asks for the tensor itself
    batched: bool

    @classmethod
    def of(cls, request: InferRequest, contract: Contract) -> "_OutputSelection | None":
        """None if the request asks for just what the model gives."""
        for parameters in request.outputs.values():
            if "classification" in parameters:
                break
        else:
            if len(request.outputs) == len(contract.outputs):
                return None
        counts = {}
        for name, parameters in request.outputs.items():
            count = parameters.get("classification", 0)
            if type(count) is not int or count < 0:
                raise RequestError(
                    f"classification for output '{name}' must be a count of classes, got {count!r}"
                )
            if count and (datatype := contract.outputs[name].datatype) in ("BYTES", "BOOL"):
                raise RequestError(
                    f"classification needs numbers to rank, but output '{name}' is {datatype}"
                )
            counts[name] = count
        if len(counts) == len(contract.outputs) and not any(counts.values()):
            return None
        return cls(counts, contract.batched)

    def send(
        self,
        respond: Callable[[InferResponse], None],
        labels: Mapping[str, Sequence[str]],
        response: InferResponse,
    ) -> None:
        given = response.outputs
        outputs = {
            name: self._classes(given[name], count, labels.get(name, ())) if count else given[name]
            for name, count in self.class_counts.items()
            if name in given
        }
        respond(replace(response, outputs=outputs))

    def _classes(self, scores: Array, count: int, labels: Sequence[str]) -> Array:
        """`score:index:label` for the best `count` of each row."""
        score_format = "d" if scores.dtype.kind in "iu" else "f"
        rows = []
        for row in scores if self.batched else [scores]:
            flat = np.ravel(row)
            ranked = []
            for index in np.argsort(-flat.astype(np.float64), kind="stable")[:count]:
                label = f":{labels[index]}" if index < len(labels) and labels[index] else ""
                ranked.append(f"{flat[index].item():{score_format}}:{index}{label}".encode())
            rows.append(ranked)
        return np.array(rows if self.batched else rows[0], dtype=object)
