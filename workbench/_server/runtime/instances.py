"""A version that a backend runs: its instances, and what each does with a batch."""

import logging
from collections.abc import Callable, Mapping, Sequence
from time import perf_counter_ns

from workbench._base.errors import CancelledError, UnavailableError
from workbench._models.loading.instances import Built, Warmup, build_instances, execute
from workbench._models.loading.options import RuntimeOptions
from workbench._models.loading.planning import Plan
from workbench._server.runtime.dispatcher import Dispatcher, Worker
from workbench._server.runtime.ordering import ResponseOrder
from workbench._server.runtime.sequence_inputs import SequenceInputs
from workbench._server.runtime.served import Ledger, ServedVersion
from workbench._server.runtime.watchdog import Running, Watchdog
from workbench._server.scheduling import Batch, Batcher, BatchSettings, Policy, SequenceBatcher
from workbench._server.telemetry import BatchRecord
from workbench._server.telemetry.captures import KeptBatch
from workbench._triton.messages import InferRequest, InferResponse, RequestTrace
from workbench._triton.tensors import NamedSignature, Tensors

_log = logging.getLogger("workbench")


class BackendVersion(ServedVersion):
    def __init__(self, plan: Plan, ledger: Ledger, options: RuntimeOptions) -> None:
        super().__init__(plan, ledger)
        policy: Policy[InferRequest]
        if self.config.HasField("sequence_batching"):
            self._sequences: SequenceInputs | None = SequenceInputs(plan.source)
            policy = SequenceBatcher(self.config)
        else:
            self._sequences = None
            policy = Batcher(BatchSettings.of(self.config))
        self._works_in_place = self.config.backend == "function"
        self._order = ResponseOrder()
        self._dispatcher = Dispatcher(
            policy,
            self._run,
            self._fail,
            self._reserve_order,
            options.max_queued_bytes,
            options.pin_cpus,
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

    def _adopt(self, plan: Plan) -> None:
        super()._adopt(plan)
        config = self.config
        self._ordered = (
            config.dynamic_batching.preserve_ordering
            or config.sequence_batching.oldest.preserve_ordering
        )

    @property
    def waiting(self) -> int:
        return self._dispatcher.waiting

    def signatures(self) -> Mapping[str, NamedSignature]:
        offered = [worker.instance.signatures() for worker in self._dispatcher.workers]
        return offered[0] if offered and all(offered) and not self._sequences else {}

    def notes(self) -> list[str]:
        by_device = {each.placement.gpu: each.instance.notes for each in self._dispatcher.workers}
        return [note for notes in by_device.values() for note in notes]

    def why_not_ready(self) -> str:
        reasons = [worker.instance.why_unavailable() for worker in self._dispatcher.workers]
        return reasons[0] if reasons and all(reasons) else self._watchdog.why_hung()

    def build_missing(self, plan: Plan) -> list[Built]:
        """The instances that `retune` would need beyond those already running."""
        running = [worker.placement for worker in self._dispatcher.workers]
        return build_instances(plan, [each for each in plan.placements if each not in running])

    def retune(self, plan: Plan, built: list[Built]) -> None:
        """Move the live queue to a plan that differs only in batching."""
        before = BatchSettings.of(self.config)
        self._adopt(plan)
        for each in built:
            self._dispatcher.add(each.placement, each.instance)
        for worker in self._dispatcher.workers:
            if worker.placement not in plan.placements:
                self._dispatcher.retire(worker)
        if (settings := BatchSettings.of(self.config)) != before:
            self._dispatcher.retune(settings)
        self._watchdog.review()

    def _schedule(self, request: InferRequest) -> None:
        if self._sequences:
            self._sequences.check(request)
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
                self._order.reserve(request)

    def _run(self, worker: Worker, batch: Batch[InferRequest]) -> BatchRecord | None:
        started = perf_counter_ns()
        sequences = self._sequences
        # A sequence's later steps depend on this one, so even a cancelled step runs.
        requests = batch.requests if sequences else self._still_wanted(batch.requests)
        if not requests:
            return None
        if sequences:
            requests = sequences.prepare(worker.number, requests)
        kept = self._capture(requests)
        signature = requests[0].signature
        instance = worker.instance.for_signature(signature) if signature else worker.instance
        running = Running(worker, requests, kept, started)
        self._watchdog.running[running] = True
        responses, executing, splitting = execute(instance, requests)
        if not self._watchdog.running.pop(running, False):  # it has answered them meanwhile
            self._watchdog.review(returned=worker)
            return None
        if sequences:
            sequences.keep_state(worker.number, requests, responses)
        record = BatchRecord(
            self.version,
            worker.placement.name,
            batch.reason,
            sum([request.rows for request in requests]),
            batch.merged,
            batch.formed_ns,
            batch.started_ns,
            started,
            executing,
            splitting,
            perf_counter_ns(),
            self._trace_successes(requests, responses),
        )
        self._record(record)
        if len(record.requests) != len(requests):
            self._capture_failures(kept, requests, responses)
        for request, response in zip(requests, responses, strict=True):
            try:
                if response:
                    request.respond(response)
            except Exception:  # one sender's fault must not cost the others their instance
                _log.exception("fault while answering a request to '%s'", request.model)
        return record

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
        if any(errors):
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
                request.received_ns,
                request.queued_ns,
                request.rows,
                request.shape_key,
                request.priority,
            )
            traces.append(trace)
        return traces

    def _still_wanted(self, requests: list[InferRequest]) -> list[InferRequest]:
        wanted = []
        for request in requests:
            if request.cancelled:
                self._fail(request, CancelledError("the client left before its request ran"))
            else:
                wanted.append(request)
        return wanted


def _read_only(tensors: Tensors) -> Tensors:
    """A function is given copies of these, so what it changes is not what was captured."""
    views = dict(tensors)
    for name, array in tensors.items():
        if array.flags.writeable:
            views[name] = array.view()
            views[name].flags.writeable = False
    return views
