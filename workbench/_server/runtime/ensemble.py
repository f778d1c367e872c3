"""An ensemble: each step goes through its own model's batcher as soon as its inputs exist."""

import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache, partial
from time import perf_counter_ns

from workbench._base.errors import CancelledError, ModelError, RequestError, WorkbenchError
from workbench._models.loading.ensemble_steps import Step, member_findings
from workbench._models.loading.pipeline_steps import step_names
from workbench._models.loading.planning import Plan
from workbench._server.runtime.model_version import ServedVersion
from workbench._server.runtime.response_cache import ResponseCache
from workbench._server.telemetry import ENSEMBLE, BatchRecord, Call, Telemetry
from workbench._triton.config import ModelConfig
from workbench._triton.config.contract import Contract, TensorConfig
from workbench._triton.config.findings import raise_errors
from workbench._triton.messages import InferRequest, InferResponse, Parameters, RequestTrace
from workbench._triton.tensors import Array, Tensors, datatype_of, shape_fits

Route = Callable[[str, int | None], ServedVersion]
_MOST_AHEAD = 64  # responses of a streaming step that may wait for the steps after it
_KEPT_CALLS = 10_000  # for one request, since a stream may never end


@dataclass
class Visit:
    """One step's part in a followed request: the inputs of its first run, and its last outputs."""

    began_ns: int
    ended_ns: int
    inputs: Tensors
    version: int | None = None
    outputs: Tensors = field(default_factory=dict)
    error: WorkbenchError | None = None


@dataclass(slots=True, eq=False)
class FollowedRequest(InferRequest):
    """A request for which the ensemble records what each step was given and returned."""

    steps: list[Step] = field(default_factory=list)
    visits: dict[Step, Visit] = field(default_factory=dict)

    def visited(self) -> list[Visit | None]:
        return [self.visits.get(step) for step in self.steps]


class EnsembleVersion(ServedVersion):
    def __init__(
        self, plan: Plan, telemetry: Telemetry, cache: ResponseCache | None, route: Route
    ) -> None:
        super().__init__(plan, telemetry, cache)
        self.steps = [Step.of(step) for step in self.config.ensemble_scheduling.step]
        names = step_names([step.model for step in self.steps])
        self.names = dict(zip(self.steps, names, strict=True))
        self.route = route
        self.wiring = lru_cache(256)(partial(_Wiring, self.steps))
        self._runs: set[_Run] = set()

    def why_unavailable(self) -> str:
        for step in self.steps:
            try:
                self.route(step.model, step.version)
            except WorkbenchError:
                return f"it depends on '{step.model}', which is not loaded"
        return ""

    def why_not_ready(self) -> str:
        try:
            members = {step.model: self.route(step.model, step.version) for step in self.steps}
            for name, member in members.items():
                if why := member.why_not_ready():
                    return f"it depends on '{name}': {why}"
        except WorkbenchError:
            return self.why_unavailable()
        return self._misfit()

    def says_ready(self) -> bool:
        return all(self.route(step.model, step.version).says_ready() for step in self.steps)

    def _misfit(self) -> str:
        """A member's tensors may have changed since this loaded. Smaller batches still pass."""
        found = member_findings(self.config, lambda s: self.route(s.model, s.version).contract)
        return next((each.message for each in found if each.field != "max_batch_size"), "")

    def _answer_from_cache(self, cache: ResponseCache, request: InferRequest) -> bool:
        followed = isinstance(request, FollowedRequest)
        return not followed and super()._answer_from_cache(cache, request)

    def _schedule(self, request: InferRequest) -> None:
        # An ensemble has no batches, so each request is captured by itself.
        self._captures.keep_and_watch(self.version, self.contract, [request])
        request.queued_ns = perf_counter_ns()
        if self.decoupled:
            self._trace.watch(request, request.queued_ns)
        if isinstance(request, FollowedRequest):
            run: _Run = _FollowedRun(self, request)
        else:
            run = _Run(self, request)
        self._runs.add(run)
        run.start()

    def _drain(self, out_of_time: Callable[[], bool]) -> None:
        while self._runs and not out_of_time():
            time.sleep(0.002)

    def finish(self, run: "_Run", request: InferRequest, last: InferResponse) -> None:
        if last.error:
            self._fail(request, last.error)
        else:
            began, now = request.queued_ns, perf_counter_ns()
            request.trace = trace = RequestTrace(request.received_ns, began, request.rows, None, 0)
            trace.stream = request.stream
            times = (began, began, began, began, now, now)
            name, rows = self.config.name, request.rows
            record = BatchRecord(self.version, name, ENSEMBLE, rows, 0, *times, [trace])
            run.record(record, self._record)
            request.respond(last)
        self._runs.discard(run)


def check_members(config: ModelConfig, route: Route) -> None:
    """Raise ConfigError unless the members fit the steps. A decoupled member marks `config`."""

    def contract_of(step: Step) -> Contract:
        member = route(step.model, step.version)
        if member.decoupled:
            config.model_transaction_policy.decoupled = True
        return member.contract

    raise_errors(list(member_findings(config, contract_of)))


@dataclass(frozen=True, eq=False)
class _Reader:
    """A step, or with no step the ensemble's answer, and the tensors that it waits for."""

    step: Step | None
    names: dict[str, str]  # its own name for each, then the ensemble's


class _Wiring:
    """Where each step's outputs go, for a request with these inputs and wanted outputs."""

    def __init__(self, steps: list[Step], given: tuple[str, ...], wanted: tuple[str, ...]) -> None:
        self.wanted, steps = list(wanted), _steps_needed(steps, wanted)
        existing = {*given, *(name for step in steps for name in step.outputs.values())}
        readers = [_Reader(None, {name: name for name in wanted})]
        for step in steps:  # an optional input that is absent is not waited for
            names = {own: name for own, name in step.inputs.items() if name in existing}
            readers.append(_Reader(step, names))
        self.first = [r for r in readers if not r.names or set(given) & set(r.names.values())]
        self.after = {
            step: [r for r in readers if set(step.outputs.values()) & set(r.names.values())]
            for step in steps
        }
        self.given = {name: name for name in given}
        self.made = {step: {name: own for own, name in step.outputs.items()} for step in steps}
        self.asked = {step: {name: Parameters() for name in step.outputs} for step in steps}


class _StepRequest(InferRequest):
    """It is cancelled when the ensemble's request is."""

    __slots__ = ("_cancelled", "run")
    run: "_Run"

    @property
    def cancelled(self) -> bool:
        return self._cancelled or self.run.cancelled

    @cancelled.setter
    def cancelled(self, cancelled: bool) -> None:
        self._cancelled = cancelled


class _Run:
    """One request on its way through the steps."""

    def __init__(self, ensemble: EnsembleVersion, request: InferRequest) -> None:
        self._ensemble, self._request = ensemble, request
        self._lock = threading.Lock()
        wanted = tuple(request.outputs or ensemble.contract.outputs)
        self._wiring = ensemble.wiring(tuple(request.inputs), wanted)
        self._waiting: dict[_Reader, dict[str, deque[Array]]] = {}
        self._answer: Tensors | None = None
        self._error: WorkbenchError | None = None
        self._calls: list[Call] = []
        self._recorded = False
        self._unfinished = 1  # steps under way, and `start` itself
        self._unfinished_plain = 0  # those of them that give one response, and so never wait

    @property
    def cancelled(self) -> bool:
        """After a failure, nothing else would stop a step that streams."""
        return self._request.cancelled or bool(self._error and self._ensemble.decoupled)

    def _is_backed_up(self) -> bool:
        return self._unfinished_plain > _MOST_AHEAD or self._request.is_backed_up()

    def start(self) -> None:
        self._forward(self._request.inputs, self._wiring.given, self._wiring.first)
        self._step_ended()

    def record(self, batch: BatchRecord, keep: Callable[[BatchRecord], None]) -> None:
        with self._lock:
            batch.calls, self._recorded = self._calls, True
            keep(batch)

    def _note_call(self, call: Call) -> None:
        request = self._request
        with self._lock:
            if is_kept := len(self._calls) < _KEPT_CALLS:
                self._calls.append(call)
            if self._recorded or not is_kept:
                self._ensemble.statistics.record_late_step(request.rows, call.batch)
        if request.on_run:  # a nested ensemble's steps are its caller's too
            request.on_run(call._replace(step=f"{request.step}/{call.step}"))

    def _forward(self, tensors: Tensors, made: Mapping[str, str], readers: list[_Reader]) -> None:
        """`made` has the name in `tensors` of each of the ensemble's tensors that may be there."""
        for reader in readers:
            inputs = {}
            for own, name in reader.names.items():
                if (array := tensors.get(made.get(name, ""))) is not None:
                    inputs[own] = array
            with self._lock:
                if self._error:
                    return
                if len(inputs) < len(reader.names) or reader in self._waiting:
                    if (complete := self._queue(reader, inputs)) is None:
                        continue
                    inputs = complete
                if step := reader.step:
                    self._unfinished += 1
            if not step:
                self._answer_with(inputs)
                continue
            try:
                self._launch(step, inputs)
            except WorkbenchError as error:
                self._receive(step, InferResponse(error=self._blame(step, inputs, error)))

    def _queue(self, reader: _Reader, inputs: Tensors) -> Tensors | None:
        """One of each tensor that the reader needs, or None while some are still to come.

        They queue, because a decoupled step produces each of its outputs many times.
        """
        queues = self._waiting.setdefault(reader, {name: deque() for name in reader.names})
        for name, array in inputs.items():
            queues[name].append(array)
        if all(queues.values()):
            return {name: queue.popleft() for name, queue in queues.items()}
        return None

    def _blame(self, step: Step, inputs: Tensors, error: WorkbenchError) -> WorkbenchError:
        """A tensor that an earlier step got wrong is no mistake of the client's."""
        for name, array in inputs.items():
            if isinstance(error, RequestError) and self._was_passed_on(step.inputs[name], array):
                cause = f"the step that makes '{step.inputs[name]}' did not follow its config"
                return ModelError(f"{cause}: {error}")
        return error

    def _launch(self, step: Step, inputs: Tensors) -> None:
        if self._request.cancelled:
            raise CancelledError("the client left")
        ensemble, outer = self._ensemble, self._request
        while True:
            member = ensemble.route(step.model, step.version)
            request = _StepRequest(
                step.model,
                step.version,
                _fitted(inputs, member.contract),
                outer.id,
                self._wiring.asked[step],
                outer.parameters,
            )
            request.run, request.streaming, request.received_ns = self, True, perf_counter_ns()
            request.step, request.on_run = ensemble.names[step], self._note_call
            is_counted = ensemble.decoupled and not member.decoupled
            request.respond = partial(self._receive_plain if is_counted else self._receive, step)
            request.is_backed_up = self._is_backed_up
            if member.submit(request):
                if is_counted:
                    self._count_plain(1)
                return

    def _count_plain(self, change: int) -> None:
        with self._lock:
            self._unfinished_plain += change

    def _receive_plain(self, step: Step, response: InferResponse) -> None:
        self._count_plain(-1)
        self._receive(step, response)

    def _receive(self, step: Step, response: InferResponse) -> None:
        if error := response.error:
            where = f"in ensemble '{self._request.model}', step '{step.model}': "
            self._error = self._error or type(error)(where + str(error))
        elif outputs := response.outputs:
            self._forward(outputs, self._wiring.made[step], self._wiring.after[step])
        if response.final:
            self._step_ended()

    def _answer_with(self, tensors: Tensors) -> None:
        try:
            outputs = {name: self._output(name, array) for name, array in tensors.items()}
        except ModelError as error:
            self._error = self._error or error
            return
        if self._ensemble.decoupled:
            self._request.respond(InferResponse(outputs, None, False, self._sequence_parameters()))
        else:
            self._answer = outputs

    def _output(self, name: str, array: Array) -> Array:
        contract = self._ensemble.contract
        tensor = contract.outputs[name]
        try:
            return contract.check_output(tensor, fit_batch_axis(array, tensor), None, 1)
        except ModelError:
            if self._was_passed_on(name, array):
                return array
            raise

    def _was_passed_on(self, name: str, array: Array) -> bool:
        """Whether it differs from its own step's config too, which only a model.py's output may."""
        made = (
            self._ensemble.route(step.model, step.version).contract.outputs[own]
            for step in self._ensemble.steps
            for own, target in step.outputs.items()
            if target == name
        )
        datatype = datatype_of(array.dtype)
        with suppress(WorkbenchError):  # that step has been unloaded since
            return any(datatype != t.datatype or not shape_fits(array.shape, t.shape) for t in made)
        return False

    def _step_ended(self) -> None:
        with self._lock:
            self._unfinished -= 1
            if self._unfinished:
                return
        if self._error:
            last = InferResponse(error=self._error)
        elif self._ensemble.decoupled:
            last = InferResponse()
        elif self._answer is None:
            message = f"in ensemble '{self._request.model}', no step produced {self._wiring.wanted}"
            last = InferResponse(error=ModelError(message))
        else:
            last = InferResponse(self._answer, parameters=self._sequence_parameters())
        self._ensemble.finish(self, self._request, last)

    def _sequence_parameters(self) -> Parameters:
        request = self._request
        return {
            "sequence_id": request.sequence_id,
            "sequence_start": request.sequence_start,
            "sequence_end": request.sequence_end,
        }


class _FollowedRun(_Run):
    def __init__(self, ensemble: EnsembleVersion, request: FollowedRequest) -> None:
        super().__init__(ensemble, request)
        request.steps = ensemble.steps
        self._visits = request.visits

    def _launch(self, step: Step, inputs: Tensors) -> None:
        now = perf_counter_ns()
        visit = self._visits.setdefault(step, Visit(now, now, inputs))
        visit.version = self._ensemble.route(step.model, step.version).version
        super()._launch(step, inputs)

    def _receive(self, step: Step, response: InferResponse) -> None:
        visit = self._visits[step]
        visit.ended_ns = perf_counter_ns()
        visit.outputs = response.outputs or visit.outputs
        visit.error = visit.error or response.error
        super()._receive(step, response)


def _steps_needed(steps: list[Step], outputs: tuple[str, ...]) -> list[Step]:
    wanted, needed = set(outputs), set[Step]()
    while found := [s for s in steps if s not in needed and wanted & set(s.outputs.values())]:
        needed.update(found)
        wanted.update(name for step in found for name in step.inputs.values())
    return [step for step in steps if step in needed]


def _fitted(inputs: Tensors, member: Contract) -> Tensors:
    """Refuses several rows for an unbatched member, whose own error would blame the client."""
    fitted = inputs.copy()
    for name, array in inputs.items():
        if (tensor := member.inputs.get(name)) and array.ndim != len(tensor.shape):
            if not member.max_batch_size and array.ndim - 1 == len(tensor.shape) and len(array) > 1:
                raise RequestError(
                    f"the model is not batched, so '{name}' takes one row at a time, not "
                    f"{len(array)}; see its notices. Write max_batch_size in its config.pbtxt, or "
                    "give the ensemble max_batch_size: 0 and the member's dims"
                )
            fitted[name] = fit_batch_axis(array, tensor)
    return fitted


def fit_batch_axis(array: Array, tensor: TensorConfig | None) -> Array:
    """Add or drop a leading 1 between a model that batches and one that does not."""
    if tensor is None:
        return array
    if array.ndim + 1 == len(tensor.shape):
        return array[None]
    if array.ndim - 1 == len(tensor.shape) and len(array) == 1:
        return array.reshape(array.shape[1:])
    return array
