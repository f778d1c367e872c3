"""The server's side of one model process: its open requests, and what it asks of the server.

`pb_utils.link` is the other end.
"""

import json
import logging
import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from itertools import count
from time import monotonic, perf_counter_ns
from typing import Any, Protocol

from workbench._base.errors import (
    CancelledError,
    LoadError,
    ModelError,
    NotFoundError,
    RequestError,
    UnavailableError,
    UnsupportedError,
    WorkbenchError,
    statuses,
)
from workbench._models.backends.base import Host
from workbench._models.backends.python.environments import Environment
from workbench._models.backends.python.messages import (
    SEQUENCE_END,
    SEQUENCE_START,
    Answer,
    Failure,
    FailureError,
    RequestMessage,
    ResponseMessage,
    pack,
    unpack,
)
from workbench._models.backends.python.metrics import CustomMetrics, Family, Series
from workbench._models.backends.python.outputs import Mismatches, OutputCheck
from workbench._models.backends.python.readiness import ReadinessHook
from workbench._triton.config import ConfigError, Finding, ModelConfig, from_json
from workbench._triton.config.contract import Contract
from workbench._triton.messages import RESERVED_PARAMETERS, InferRequest, InferResponse

_STALL_SECONDS = 60


class PythonModelError(ModelError):
    """The model's own code went wrong."""

    traceback = ""  # as Python would print it, from the model's first frame; empty if none


class PythonLoadError(LoadError):
    """The model's own code went wrong while it loaded."""

    traceback = ""


class UnknownError(WorkbenchError):
    _grpc_status = "UNKNOWN"


class AlreadyExistsError(WorkbenchError):
    _grpc_status = "ALREADY_EXISTS"


_BY_CODE: dict[str, type[WorkbenchError]] = {
    "UNKNOWN": UnknownError,
    "INTERNAL": PythonModelError,
    "NOT_FOUND": NotFoundError,
    "INVALID_ARG": RequestError,
    "UNAVAILABLE": UnavailableError,
    "UNSUPPORTED": UnsupportedError,
    "ALREADY_EXISTS": AlreadyExistsError,
    "CANCELLED": CancelledError,
}
_CODES = {kind._grpc_status: code for code, kind in _BY_CODE.items()}


def as_error(failure: Failure) -> WorkbenchError:
    error = _BY_CODE[failure.code](failure.message)
    if isinstance(error, PythonModelError):
        error.traceback = failure.traceback
    return error


def as_load_error(failure: Failure) -> LoadError:
    if failure.field:
        return ConfigError([Finding("error", failure.message, failure.field)])
    error = PythonLoadError(failure.message)
    error.traceback = failure.traceback
    return error


def as_failure(error: WorkbenchError) -> Failure:
    return Failure(str(error), _CODES.get(statuses(error)[1], "INTERNAL"))


@dataclass(slots=True)
class _OpenRequest:
    request: InferRequest
    in_batch: bool = True  # its `execute` has not returned yet
    responded: bool = False  # it has had a response
    abandoned: bool = False


class OpenRequests:
    """The requests that one process has yet to answer. Each gets exactly one final response."""

    def __init__(self, config: ModelConfig, context: "InstanceContext") -> None:
        self._contract = Contract(config)
        self._check = OutputCheck(config, context.mismatches, context.log)
        self._decoupled: bool = config.model_transaction_policy.decoupled
        self._iterative: bool = config.sequence_batching.iterative_sequence
        self._log = context.log
        self._rescheduled: dict[InferRequest, int] = {}  # their keys, between two iterations
        self.calls: list[Any] | None = None  # to other models, from the `execute` under way
        self._keys = count()
        self._open: dict[int, _OpenRequest] = {}
        self._lock = threading.Lock()
        self._death: Failure | None = None

    @property
    def awaited(self) -> bool:
        """Whether a client still waits for any. Nobody waits for a warm-up."""
        requests = [entry.request for entry in self._open.copy().values()]
        return any(request.queued_ns and not request.cancelled for request in requests)

    def add(self, request: InferRequest) -> RequestMessage:
        if self.calls is None:
            self.calls = request.calls = []
        if request.iteration:
            key = self._resume(request)
        else:
            self._open[key := next(self._keys)] = _OpenRequest(request)
        return (
            key,
            pack(request.inputs),
            request.id,
            list(request.outputs or self._contract.outputs),
            "{}" if RESERVED_PARAMETERS.issuperset(request.parameters) else _shown(request),
            request.sequence_id,
            SEQUENCE_START * request.sequence_start | SEQUENCE_END * request.sequence_end,
            request.timeout_ns // 1000,
        )

    def _resume(self, request: InferRequest) -> int:
        """A request keeps its key, so the sender from any of its iterations reaches it."""
        with self._lock:
            key = self._rescheduled.pop(request, None)
            if key is None:  # it was ended or cancelled just as this batch started
                self._open[key := next(self._keys)] = _OpenRequest(request)
            self._open[key].in_batch = True
        return key

    def finish_batch(
        self, messages: Sequence[RequestMessage], answers: Sequence[Answer | None]
    ) -> list[InferResponse | None]:
        """The responses that the end of a batch brings. The other requests stay open."""
        responses: list[InferResponse | None] = []
        self.calls = None
        with self._lock:
            if self._rescheduled:
                self._forget_cancelled()
            for message, answer in zip(messages, answers, strict=True):
                entry = self._open.get(key := message[0])
                if entry and answer and answer[-1]:
                    answer = self._reschedule(key, entry.request)
                if entry and (answer := answer or self._forced_response(entry)):
                    del self._open[key]
                    responses.append(self._response(entry.request, answer))
                    continue
                if entry:
                    entry.in_batch = False
                responses.append(None)
        return responses

    def _reschedule(self, key: int, request: InferRequest) -> ResponseMessage | None:
        """None, or the request's last answer if it cannot run again."""
        if not request.queued_ns:  # a warm-up, or a filler for an empty slot
            return ResponseMessage([])
        if self._death:
            return ResponseMessage([], self._death)
        if self._iterative and not request.sequence_end:
            self._rescheduled[request], request.rescheduled = key, True
            return None
        fix = (
            "send it without sequence_end"
            if self._iterative
            else "add sequence_batching { iterative_sequence: true } to its config"
        )
        message = (
            "Request is released with TRITONSERVER_REQUEST_RELEASE_RESCHEDULE, while the model is "
            f"not configured to handle such a flag; {fix}"
        )
        return ResponseMessage([], Failure(message, "INVALID_ARG"))

    def _forget_cancelled(self) -> None:
        """The scheduler answers a request whose client leaves between two iterations."""
        for request in [each for each in self._rescheduled if each.cancelled]:
            del self._open[self._rescheduled.pop(request)]

    def respond(self, key: int, answer: Answer) -> None:
        """A response from the model's sender. While it waits, the sender's channel fills up."""
        final = answer[2]
        if not final and (entry := self._open.get(key)) and self._has_stalled(entry.request):
            message = (
                f"the client read no responses for {_STALL_SECONDS} s, so its stream was ended"
            )
            answer = ResponseMessage([], Failure(message, "CANCELLED"))
        with self._lock:
            if (entry := self._open.get(key)) is None:
                return
            entry.responded = True
            response = self._response(entry.request, answer)
            if response.final:
                del self._open[key]
            ended_early = response.final and self._rescheduled.pop(entry.request, None) is not None
        entry.request.respond(response)
        if ended_early:  # which frees its slot
            entry.request.cancelled = True

    def _has_stalled(self, request: InferRequest) -> bool:
        """The wait has a limit, because it holds up the other requests of this process too."""
        deadline = monotonic() + _STALL_SECONDS
        request.wait_for_reader(until=lambda: self._death or monotonic() > deadline)
        return monotonic() > deadline

    def abandon(self, key: int) -> None:
        """The model can no longer answer this one."""
        with self._lock:
            if (entry := self._open.get(key)) is None:
                return
            entry.abandoned = True
            answer = None if entry.in_batch else self._forced_response(entry)
        if answer:
            self.respond(key, answer)

    def end(self, death: Failure) -> None:
        with self._lock:
            self._death = death
            keys = [key for key, entry in self._open.copy().items() if not entry.in_batch]
        for key in keys:
            self.respond(key, ResponseMessage([], death))

    def is_cancelled(self, key: int) -> bool:
        """Also true once the request has ended, since nobody waits for it then."""
        entry = self._open.get(key)
        return entry is None or entry.request.cancelled

    def _forced_response(self, entry: _OpenRequest) -> ResponseMessage | None:
        """The last answer to a request that the model will never finish."""
        if self._death:
            return ResponseMessage([], self._death)
        if not entry.abandoned:
            return None
        message = (
            f"model '{self._contract.model}' let go of a request without ending it; call "
            "send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL) on its response sender"
        )
        if entry.request.queued_ns:
            self._log(logging.WARNING, message)
        return ResponseMessage([], None if entry.responded else Failure(message))

    def _response(self, request: InferRequest, answer: Answer) -> InferResponse:
        packed, failure, final, parameters, places, _ = answer
        if failure:
            return InferResponse(error=as_error(failure), final=final)
        try:
            outputs = self._check.outputs_for(request, packed, places or {})
        except ModelError as error:
            if request.queued_ns:  # a model may answer an empty sequence slot with anything
                self._log(logging.ERROR, str(error))
            return InferResponse(error=as_error(Failure(str(error))))
        return InferResponse(outputs, None, final, parameters)


def _shown(request: InferRequest) -> str:
    """The parameters that a model sees, as JSON."""
    shown = {name: v for name, v in request.parameters.items() if name not in RESERVED_PARAMETERS}
    return json.dumps(shown, separators=(",", ":"), ensure_ascii=False)


class Reply(Protocol):
    def __call__(self, value: Any, last: bool = True) -> None: ...


@dataclass(frozen=True)
class InstanceContext:
    """What an instance shares with the rest of its server."""

    host: Host
    metrics: CustomMetrics
    log: Callable[[int, str], None]
    environment: Environment | None = None  # None is the server's own Python
    mismatches: Mismatches = field(default_factory=Mismatches)


class Services:
    """Answers what one process asks of the server. `owner` holds the metrics that it declares."""

    def __init__(self, config: ModelConfig, context: InstanceContext, owner: Hashable) -> None:
        self._model: str = config.name
        self._host, self._metrics, self._owner = context.host, context.metrics, owner
        self._log = context.log
        self.requests = requests = OpenRequests(config, context)
        self.readiness = ReadinessHook()
        self.loading = True
        self.death: Failure | None = None
        self._calls: dict[int, InferRequest] = {}  # to other models, under way
        self._immediate: dict[str, Callable[..., Any]] = {
            "log": self.log,
            "respond": requests.respond,
            "abandon": requests.abandon,
            "is_cancelled": requests.is_cancelled,
            "cancel": self._cancel,
            "declare_metric": self._declare_metric,
            "change_metric": self._metrics.change,
            "metric_value": self._metrics.value,
        }
        self._threaded: dict[str, Callable[..., Any]] = {
            "is_model_ready": self._is_model_ready,
            "load_model": self._load_model,
            "unload_model": self._unload_model,
        }

    def log(self, level: int, text: str) -> None:
        self._log(level, text)

    def handle(self, service: str, arguments: tuple[Any, ...], reply: Reply) -> None:
        """The process's other messages queue behind this one, so only a backed-up stream waits."""
        if service == "infer":
            if failure := _attempt(self._infer, reply, *arguments):
                reply(_not_started(arguments[0], failure))
        elif service == "readiness":
            self.readiness.answer(reply, *arguments)
        elif slow := self._threaded.get(service):
            threading.Thread(target=lambda: reply(_attempt(slow, *arguments)), daemon=True).start()
        else:
            reply(_attempt(self._immediate[service], *arguments))

    def end(self, death: Failure) -> None:
        self.requests.end(death)
        for key in self._calls.copy():
            self._cancel(key)

    def _cancel(self, key: int) -> None:
        if request := self._calls.get(key):
            request.cancelled = True

    def _infer(
        self, reply: Reply, model: str, version: int, message: RequestMessage, decoupled: bool
    ) -> None:
        chosen = None if version == -1 else version
        if not decoupled and self._host.route(model, chosen).decoupled:
            raise RequestError(
                f"Model {model} is using the decoupled. The current BLS request call doesn't "
                "support models using the decoupled transaction policy; use exec(decoupled=True)"
            )
        key, inputs, request_id, outputs, as_json, correlation_id, flags, timeout = message
        parameters = json.loads(as_json)
        if correlation_id:
            parameters["sequence_id"] = correlation_id
            parameters["sequence_start"] = bool(flags & SEQUENCE_START)
            parameters["sequence_end"] = bool(flags & SEQUENCE_END)
        if timeout:
            parameters["timeout"] = timeout
        request = InferRequest(
            model,
            chosen,
            unpack(inputs),
            request_id,
            {name: {} for name in outputs},
            parameters,
            streaming=decoupled,
            received_ns=perf_counter_ns(),
        )

        def respond(response: InferResponse) -> None:
            if response.final:
                self._calls.pop(key, None)
            failure = as_failure(response.error) if response.error else None
            answer = ResponseMessage(
                pack(response.outputs), failure, response.final, response.parameters
            )
            reply(answer, response.final)

        request.respond = respond
        if (calls := self.requests.calls) is not None:
            request.step, request.on_run = model, calls.append
        self._calls[key] = request
        try:
            self._host.submit(request)
        except BaseException:
            self._calls.pop(key, None)
            raise

    def _is_model_ready(self, model: str, version: int) -> bool:
        try:
            served = self._host.route(model, None if version == -1 else version)
            return not served.why_unavailable() and served.says_ready()
        except WorkbenchError:
            return False

    def _load_model(self, model: str, config: str, files: dict[str, bytes]) -> None:
        self._refuse_own_load(model)
        if files and not config:
            raise RequestError("load_model needs config= as well when it is given files=")
        contents = {name.removeprefix("file:"): content for name, content in files.items()}
        self._host.load(model, from_json(config) if config else None, contents or None)

    def _unload_model(self, model: str, with_members: bool) -> None:
        self._refuse_own_load(model)
        self._host.unload(model, with_members)

    def _refuse_own_load(self, model: str) -> None:
        if self.loading and model == self._model:  # each would wait for the other
            raise RequestError(f"model '{model}' cannot load or unload itself while it loads")

    def _declare_metric(self, family: Family, series: Series, bounds: tuple[float, ...]) -> None:
        self._metrics.declare(self._owner, family, series, bounds)


def _not_started(model: str, failure: Failure) -> Failure:
    """With Triton's phrases, which callers look for."""
    message = failure.message
    if failure.code == "NOT_FOUND":
        message = (
            f"Failed for execute the inference request. Model '{model}' is not ready. {message}"
        )
    return failure._replace(message=f"Model {model} - Error when running inference: {message}")


def _attempt(service: Callable[..., Any], *arguments: Any) -> Any:
    """Its result, or the Failure that the model should hear of."""
    try:
        return service(*arguments)
    except FailureError as error:
        return error.failure
    except WorkbenchError as error:
        return as_failure(error)
    except Exception as error:  # the model waits for a reply, whatever went wrong
        return Failure(f"{type(error).__name__}: {error}")
