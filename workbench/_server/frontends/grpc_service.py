"""Which gRPC call does what, and the calls that run a model."""

import logging
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import lru_cache, partial
from time import perf_counter_ns
from typing import Any
from urllib.parse import unquote

from google.protobuf import json_format, message_factory
from grpc_health.v1 import health_pb2
from tritonclient.grpc import service_pb2

from workbench._base.accounts import NOT_OWNER, TRUSTED, Address, Caller, OwnerCheck
from workbench._base.errors import ModelError, WorkbenchError, statuses, without_frames
from workbench._server.frontends.backlog import Backlog
from workbench._server.frontends.credentials import NO_TOKEN, has_token
from workbench._server.frontends.grpc_server import Call
from workbench._server.frontends.headers import forward_headers
from workbench._server.frontends.intake import Intake
from workbench._server.frontends.operations import Json, Operations
from workbench._triton.messages import InferRequest, InferResponse
from workbench._triton.protocol import grpc_infer
from workbench._triton.protocol.grpc_infer import parse, read_parameters, read_version
from workbench._triton.protocol.limits import LARGE_BYTES
from workbench._triton.tensors import Buffer

_SERVICE = service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"].methods_by_name
_HEALTH_CHECK = health_pb2.DESCRIPTOR.services_by_name["Health"].methods_by_name["Check"]
_OPEN_CALLS = ("ServerLive", "ServerReady", "Check")  # health probes cannot carry a token
_INFERENCE_CALLS = ("ModelInfer", "ModelStreamInfer")
_CONTROL_CALLS = ("RepositoryModelLoad", "RepositoryModelUnload")
_SETTINGS_CALLS = ("TraceSetting", "LogSettings")  # which only read, if they bring no settings
# The replies on a stream. Past either limit, a client that reads none is not read either.
_MAX_UNSENT, _MAX_UNSENT_BYTES = 1024, 256 << 20
_log = logging.getLogger("workbench")


class GrpcService:
    """Checks who calls, and answers. It all runs on the polling thread, unless it may be slow."""

    def __init__(self, operations: Operations, owner_check: OwnerCheck | None) -> None:
        self._log_settings, self._owner_check = operations.log_settings.values, owner_check
        self._token = operations.options.token and operations.options.token.encode()
        self._table = _table(operations)
        self._inference = _Inference(operations)
        self._methods = {
            f"/{method.containing_service.full_name}/{method.name}".encode(): method
            for method in (*_SERVICE.values(), _HEALTH_CHECK)
        }
        self.intake = self._inference.intake

    def handle(self, call: Call) -> None:
        """A caller is refused before its message is taken in."""
        method = self._methods.get(call.method)
        name = method.name if method else ""
        caller = self._identify(call, name)
        if name not in _OPEN_CALLS:
            if self._token and not has_token(self._token, _authorization(call)):
                return call.finish(None, "UNAUTHENTICATED", NO_TOKEN)
            if not caller.admitted:
                return call.finish(None, "PERMISSION_DENIED", NOT_OWNER)
        if name == "ModelInfer":
            call.receive(partial(self._inference.infer, call))
        elif name == "ModelStreamInfer":
            _Stream(self._inference, call).read()
        elif name in self._table:
            call.receive(partial(self._answer, call, method, caller))
        else:
            call.finish(None, "UNIMPLEMENTED", "Method not found!")

    def _identify(self, call: Call, method: str) -> Caller:
        """gRPC does not say when a connection closes, and another account can then take its port.

        So no verdict is kept. Each is reached before the call's message is read, which fails if
        the client has left by then.
        """
        if not self._owner_check:
            return TRUSTED
        if method in _INFERENCE_CALLS and not self._owner_check.private:
            return self._owner_check.other  # anyone may make these
        peer = _address(call.peer())
        return self._owner_check.identify(peer) if peer else self._owner_check.other

    def _answer(self, call: Call, method: Any, caller: Caller, wire: bytes | None) -> None:
        if wire is None:
            return call.finish(None, "UNIMPLEMENTED", f"{method.name} needs one message")
        started_ns, model, verbose = perf_counter_ns(), "", self._log_settings["log_verbose_level"]

        def work() -> bytes:
            nonlocal model
            asked = parse(message_factory.GetMessageClass(method.input_type), wire)
            model = getattr(asked, "model_name", "") or getattr(asked, "name", "")
            if method.name in _CONTROL_CALLS or (method.name in _SETTINGS_CALLS and asked.settings):
                caller.check_control()
            reply = message_factory.GetMessageClass(method.output_type)()
            json_format.ParseDict(self._table[method.name](asked) or {}, reply)
            return reply.SerializeToString()

        def send(outcome: Future[bytes]) -> None:
            answer = outcome.exception() or outcome.result()
            _finish(call, answer, (method.name, model, started_ns) if verbose else None)

        call.run(work, send)


def _authorization(call: Call) -> bytes:
    return str(dict(call.metadata).get("authorization", "")).encode(errors="replace")


@lru_cache(4096)
def _address(peer: bytes) -> Address | None:
    """Parse "ipv4:127.0.0.1:50000" or "ipv6:%5B::1%5D:50000"."""
    scheme, _, authority = unquote(peer).partition(":")
    host, _, port = authority.rpartition(":")
    return (host.strip("[]"), int(port)) if scheme in ("ipv4", "ipv6") else None


def _finish(call: Call, answer: bytes | BaseException, logged: tuple[str, str, int] | None) -> None:
    """End a call with its reply or its error. `logged` is its method, its model and its start."""
    reply, status = (answer, ("OK", "")) if isinstance(answer, bytes) else (None, _status(answer))
    if logged:
        _log_call(*logged, *status)
    call.finish(reply, *status)


def _status(error: BaseException) -> tuple[str, str]:
    if isinstance(error, WorkbenchError):
        return statuses(error)[1], str(error)
    _log.error("fault while answering a gRPC call", exc_info=error)
    return "INTERNAL", f"fault in the server: {type(error).__name__}: {error}"


def _table(ops: Operations) -> dict[str, Callable[[Any], Json | None]]:
    shared = ops.shared_memory

    def model(message: Any) -> tuple[str, int | None]:
        return message.name, read_version(message.version)

    return {
        "Check": lambda _: {"status": "SERVING" if ops.runtime.ready else "NOT_SERVING"},
        "ServerLive": lambda _: {"live": True},
        "ServerReady": lambda _: {"ready": ops.runtime.ready},
        "ServerMetadata": lambda _: ops.server_metadata(),
        "ModelReady": lambda m: {"ready": ops.model_ready(*model(m))},
        "ModelMetadata": lambda m: ops.model_metadata(*model(m)),
        "ModelConfig": lambda m: {"config": ops.model_config(*model(m))},
        "ModelStatistics": lambda m: ops.statistics(*model(m)),
        "RepositoryIndex": lambda m: {"models": ops.index(m.ready)},
        "RepositoryModelLoad": lambda m: ops.load(m.model_name, read_parameters(m.parameters)),
        "RepositoryModelUnload": lambda m: ops.unload(m.model_name, read_parameters(m.parameters)),
        "SystemSharedMemoryStatus": lambda m: {
            "regions": {region["name"]: region for region in shared.status(m.name)}
        },
        "SystemSharedMemoryRegister": lambda m: shared.register(
            m.name, m.key, m.offset, m.byte_size
        ),
        "SystemSharedMemoryUnregister": lambda m: shared.unregister(m.name),
        "CudaSharedMemoryStatus": lambda _: None,
        "CudaSharedMemoryRegister": lambda _: ops.register_cuda_memory(),
        "CudaSharedMemoryUnregister": lambda _: None,
        "TraceSetting": lambda m: _trace_settings(ops, m),
        "LogSettings": lambda m: _log_settings(ops, m),
    }


def _trace_settings(ops: Operations, message: Any) -> Json:
    changes = {
        name: (list(setting.value) if name == "trace_level" else "".join(setting.value)) or None
        for name, setting in message.settings.items()
    }
    settings = ops.trace_settings(message.model_name, changes)
    return {
        "settings": {
            name: {"value": value if isinstance(value, list) else [value]}
            for name, value in settings.items()
        }
    }


def _log_settings(ops: Operations, message: Any) -> Json:
    kinds = {bool: "bool_param", int: "uint32_param", str: "string_param"}
    settings = ops.log_settings.update(read_parameters(message.settings))
    return {"settings": {name: {kinds[type(value)]: value} for name, value in settings.items()}}


class _Inference:
    """ModelInfer, and the steps that it shares with a stream."""

    def __init__(self, operations: Operations) -> None:
        self.operations, self.intake = operations, Intake(operations.runtime)
        self._decoder = grpc_infer.Decoder(operations.shared_memory, operations.options)

    def decode(
        self, call: Call, wire: bytes, then: Callable[[InferRequest, WorkbenchError | None], None]
    ) -> None:
        """Hand on the request, or what could be read of it and why it is refused."""
        if len(wire) > LARGE_BYTES and not grpc_infer.is_only_copied(wire):
            call.run(partial(self._decode, wire), lambda outcome: then(*outcome.result()))
        else:
            then(*self._decode(wire))

    def _decode(self, wire: bytes) -> tuple[InferRequest, WorkbenchError | None]:
        received_ns = perf_counter_ns()
        try:
            request = self._decoder.decode(wire)
        except Exception as error:
            model, request_id = grpc_infer.model_and_id(wire)
            return InferRequest(model, None, {}, request_id, received_ns=received_ns), _known(error)
        request.received_ns = received_ns
        return request, None

    def hold(self, call: Call, request: InferRequest) -> None:
        options = self.operations.options
        if pattern := options.grpc_header_pattern:
            forward_headers(request, call.metadata, pattern, options.token)
        self.intake.hold(request, partial(_refuse, request))

    def infer(self, call: Call, wire: bytes | None) -> None:
        if wire is None:
            call.finish(None, "UNIMPLEMENTED", "ModelInfer needs one message")
        else:
            self.decode(call, wire, partial(self._queue, call))

    def _queue(self, call: Call, request: InferRequest, refusal: WorkbenchError | None) -> None:
        if refusal:
            return self._finish(call, request, refusal)
        request.reply_through(partial(call.post_last, self._reply, call, request))
        request.cancelled = not call.active
        call.on_cancel = partial(setattr, request, "cancelled", True)
        self.hold(call, request)
        if call.alone:  # no request can join it in this turn
            self.intake.submit()

    def _reply(self, call: Call, request: InferRequest, response: InferResponse) -> None:
        try:
            answer = response.error or b"".join(self.encode(request, response))
        except Exception as error:
            return self._finish(call, request, error)
        self._finish(call, request, answer)

    def encode(self, request: InferRequest, response: InferResponse) -> list[Buffer]:
        reply = grpc_infer.encode(request, response, self.operations.shared_memory)
        if request.trace:
            request.trace.replied_ns = perf_counter_ns()
        return reply

    def _finish(self, call: Call, request: InferRequest, answer: bytes | Exception) -> None:
        verbose = self.operations.log_settings.values["log_verbose_level"]
        logged = ("ModelInfer", request.model, request.received_ns) if verbose else None
        _finish(call, answer, logged)


def _refuse(request: InferRequest, error: Exception) -> None:
    request.respond(InferResponse(error=_known(error)))


def _known(error: Exception) -> WorkbenchError:
    """An error that can be kept: the frames of a traceback would hold the message."""
    known = error if isinstance(error, WorkbenchError) else ModelError(_status(error)[1])
    return without_frames(known)


@dataclass(slots=True, eq=False)
class _Pending:
    """One request on a stream."""

    request: InferRequest
    decoupled: bool
    response: InferResponse | None = None  # held back while an earlier request is unanswered


class _Stream:
    """ModelStreamInfer. An error travels as a message, and the stream goes on.

    With the header `triton_grpc_error: true`, the first error ends the stream with its status.
    Replies keep the order of their requests, except those of decoupled models.
    """

    def __init__(self, inference: _Inference, call: Call) -> None:
        self._inference, self._call = inference, call
        self._unanswered: set[_Pending] = set()
        self._in_order: deque[_Pending] = deque()
        self._unsent: deque[bytes] = deque()
        self._unsent_bytes = 0
        self._sending = self._paused = self._all_read = False
        self._ends_on_error = dict(call.metadata).get("triton_grpc_error") == "true"
        self._status: tuple[str, str] | None = None  # that of the error which has ended it
        call.on_cancel = self._cancel

    def read(self) -> None:
        self._paused = len(self._unsent) > _MAX_UNSENT or self._unsent_bytes > _MAX_UNSENT_BYTES
        if not self._paused:
            self._call.receive(self._received)

    def _received(self, wire: bytes | None) -> None:
        if wire is None or self._status:
            self._all_read = True
            self._send_next()
        else:
            self._inference.decode(self._call, wire, self._accept)

    def _accept(self, request: InferRequest, refusal: WorkbenchError | None) -> None:
        pending = _Pending(request, decoupled=False)
        try:
            if not refusal:
                served = self._inference.operations.runtime.route(request.model, request.version)
                pending.decoupled = served.decoupled
        except WorkbenchError as error:
            refusal = _known(error)
        request.streaming = pending.decoupled  # the model may change before it is submitted
        request.cancelled = bool(self._status) or not self._call.active
        self._unanswered.add(pending)
        respond = partial(self._respond, pending)
        if pending.decoupled:
            backlog = Backlog(self._call.post, respond, lambda: self._unsent_bytes)
            request.reply_through(backlog.respond)
            request.is_backed_up = backlog.is_full
        else:
            request.reply_through(partial(self._call.post, respond))
            self._in_order.append(pending)
        if refusal:
            request.respond(InferResponse(error=refusal))
        else:
            self._inference.hold(self._call, request)
        self.read()

    def _cancel(self) -> None:
        for pending in self._unanswered:
            pending.request.cancelled = True
        self._unsent.clear()

    def _respond(self, pending: _Pending, response: InferResponse) -> None:
        if pending.decoupled:
            self._write(pending, response)
        else:
            pending.response = response
            while self._in_order and (due := self._in_order[0].response):
                self._write(self._in_order.popleft(), due)
        self._send_next()

    def _write(self, pending: _Pending, response: InferResponse) -> None:
        request, reply, error = pending.request, [], response.error
        try:
            if not error:
                reply = self._inference.encode(request, response)
        except Exception as raised:
            error = _known(raised)
        if response.final:
            self._unanswered.discard(pending)
            if self._inference.operations.log_settings.values["log_verbose_level"]:
                outcome = ("failed", str(error)) if error else ("OK", "")
                _log_call("ModelStreamInfer", request.model, request.received_ns, *outcome)
        if error and self._ends_on_error and not self._status:
            self._status = _status(error)
            for other in self._unanswered:
                other.request.cancelled = True
        if self._status:
            return
        only_a_flag = pending.decoupled and response.final and not (response.outputs or error)
        if not only_a_flag or request.parameters.get("triton_enable_empty_final_response"):
            self._unsent.append(grpc_infer.for_stream(request.id, reply, error, response.final))
            self._unsent_bytes += len(self._unsent[-1])

    def _send_next(self) -> None:
        if self._sending:
            return
        if self._unsent:
            self._sending = True
            self._unsent_bytes -= len(self._unsent[0])
            self._call.send(self._unsent.popleft(), self._sent)
        elif self._status or (self._all_read and not self._unanswered):
            self._sending = True  # for good
            self._call.finish(None, *self._status or ())

    def _sent(self) -> None:
        self._sending = False
        if self._paused:
            self.read()
        self._send_next()


def _log_call(method: str, model: str, started_ns: int, outcome: str, details: str) -> None:
    took_ms = (perf_counter_ns() - started_ns) / 1e6
    what = f"{method} {model!r}" if model else method
    _log.debug("gRPC %s (%.1f ms): %s%s", what, took_ms, outcome, details and f" {details!r}")
