"""Which gRPC call does what, and the calls that run a model. Each runs on a thread of a pool."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue
from time import perf_counter_ns
from typing import Any
from urllib.parse import unquote

import grpc
from google.protobuf import json_format, message_factory
from grpc_health.v1 import health_pb2
from tritonclient.grpc import service_pb2

from workbench._base.accounts import NOT_OWNER, Address, Caller, OwnerCheck
from workbench._base.errors import WorkbenchError, statuses
from workbench._server.frontends.credentials import OPEN_CALLS
from workbench._server.frontends.operations import Json, Operations
from workbench._server.runtime import cpu_affinity
from workbench._triton.messages import InferRequest, InferResponse
from workbench._triton.protocol.grpc_infer import (
    decode,
    encode,
    parse,
    read_parameters,
    read_version,
)

_MAX_DETAILS = 2400  # bytes, each escaped as up to three; clients drop trailers past 8 KB
_CONTROL_CALLS = ("RepositoryModelLoad", "RepositoryModelUnload")
_SETTINGS_CALLS = ("TraceSetting", "LogSettings")  # which only read, if they bring no settings
_MAX_UNSENT = 1024  # replies on a stream; past this, a client that reads none is not read either
_log = logging.getLogger("workbench")


class _AffinityHook(grpc.GenericRpcHandler):
    """grpcio calls this on its polling thread, which lets us set that thread's CPU affinity."""

    def service(self, handler_call_details: grpc.HandlerCallDetails) -> None:
        cpu_affinity.pin_to_shared_core(perf_counter_ns())


def handlers(
    operations: Operations, owner_check: OwnerCheck | None
) -> list[grpc.GenericRpcHandler]:
    make = _Handlers(operations, owner_check)
    service = service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"]
    calls = {
        name: make.answering_with_json(service.methods_by_name[name], operation)
        for name, operation in _table(operations).items()
    }
    calls["ModelInfer"] = make.unary(
        service.methods_by_name["ModelInfer"], partial(_infer, operations)
    )
    calls["ModelStreamInfer"] = make.stream()
    health = health_pb2.DESCRIPTOR.services_by_name["Health"]
    check = make.answering_with_json(
        health.methods_by_name["Check"],
        lambda _: {"status": "SERVING" if operations.runtime.ready else "NOT_SERVING"},
    )
    return [
        *([_AffinityHook()] if operations.runtime.options.pin_cpus else []),
        grpc.method_handlers_generic_handler(service.full_name, calls),
        grpc.method_handlers_generic_handler(health.full_name, {"Check": check}),
    ]


def _table(ops: Operations) -> dict[str, Callable[[Any], Json | None]]:
    shared = ops.shared_memory

    def model(message: Any) -> tuple[str, int | None]:
        return message.name, read_version(message.version)

    return {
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


class _Handlers:
    """Makes the handlers, which check the caller, log the call and turn errors into statuses.

    grpcio does not say when a connection opens or closes, and another account can take over the
    port of one that has closed. So no verdict is kept, and Linux is asked again for each call.
    """

    def __init__(self, operations: Operations, owner_check: OwnerCheck | None) -> None:
        self._operations, self._owner_check = operations, owner_check
        self._private = bool(owner_check and owner_check.private)

    def answering_with_json(
        self, method: Any, operation: Callable[[Any], Json | None]
    ) -> "grpc.RpcMethodHandler[Any, Any]":
        reply = message_factory.GetMessageClass(method.output_type)

        def answer(asked: Any, context: grpc.ServicerContext) -> Any:
            cpu_affinity.unpin()  # a load starts threads and processes
            controls = method.name in _CONTROL_CALLS or (
                method.name in _SETTINGS_CALLS and asked.settings
            )
            if controls and self._owner_check:
                self._caller(context).check_control()
            return json_format.ParseDict(operation(asked) or {}, reply())

        return self.unary(method, answer)

    def unary(
        self, method: Any, answer: Callable[[Any, grpc.ServicerContext], Any]
    ) -> "grpc.RpcMethodHandler[Any, Any]":
        kind, log = (
            message_factory.GetMessageClass(method.input_type),
            self._operations.log_settings,
        )

        def call(wire: bytes, context: grpc.ServicerContext) -> Any:
            verbose_since_ns = log.values["log_verbose_level"] and perf_counter_ns()
            code, details, message = grpc.StatusCode.OK, "", None
            try:
                message = parse(kind, wire)
                return answer(message, context)
            except WorkbenchError as error:
                code, details = grpc.StatusCode[statuses(error)[1]], str(error)
            except Exception as error:
                _log.exception("fault while answering %s", method.name)
                code = grpc.StatusCode.INTERNAL
                details = f"fault in the server: {type(error).__name__}: {error}"
            finally:
                if verbose_since_ns:
                    model = getattr(message, "model_name", "") or getattr(message, "name", "")
                    _log_call(method.name, model, verbose_since_ns, code.name, details)
            cut = details.encode(errors="replace")[:_MAX_DETAILS]
            context.abort(code, cut.decode(errors="ignore"))

        def checked_call(messages: Iterator[bytes], context: grpc.ServicerContext) -> Any:
            self._admit(context)
            if (wire := next(messages, None)) is None:
                context.abort(grpc.StatusCode.UNIMPLEMENTED, f"{method.name} needs one message")
            return call(wire, context)

        serialize = message_factory.GetMessageClass(method.output_type).SerializeToString
        if (
            self._private
            and f"/{method.containing_service.full_name}/{method.name}" not in OPEN_CALLS
        ):
            # As a stream, it can refuse another account before it takes in the message.
            return grpc.stream_unary_rpc_method_handler(checked_call, None, serialize)
        return grpc.unary_unary_rpc_method_handler(call, None, serialize)

    def stream(self) -> "grpc.RpcMethodHandler[Any, Any]":
        def call(messages: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[Any]:
            if self._private:
                self._admit(context)
            cpu_affinity.unpin()  # a stream may outlast the core's lease
            return _Stream(self._operations, messages, context).replies()

        serialize = service_pb2.ModelStreamInferResponse.SerializeToString
        return grpc.stream_stream_rpc_method_handler(call, None, serialize)

    def _admit(self, context: grpc.ServicerContext) -> None:
        if not self._caller(context).admitted:
            context.abort(grpc.StatusCode.PERMISSION_DENIED, NOT_OWNER)

    def _caller(self, context: grpc.ServicerContext) -> Caller:
        assert self._owner_check
        peer = _address(context.peer())
        caller = peer and self._owner_check.identify(peer)
        # If the client has left, the socket just identified may be another's.
        return caller if caller and context.is_active() else self._owner_check.other


def _address(peer: str) -> Address | None:
    """Parse "ipv4:127.0.0.1:50000" or "ipv6:%5B::1%5D:50000"."""
    scheme, _, authority = unquote(peer).partition(":")
    host, _, port = authority.rpartition(":")
    return (host.strip("[]"), int(port)) if scheme in ("ipv4", "ipv6") else None


def _infer(operations: Operations, message: Any, context: grpc.ServicerContext) -> Any:
    """ModelInfer. The calling thread waits for the response."""
    runtime, shared, received_ns = operations.runtime, operations.shared_memory, perf_counter_ns()
    if runtime.options.pin_cpus:
        cpu_affinity.pin_to_shared_core(received_ns)
    request = decode(message, shared, operations.options)
    request.received_ns = received_ns
    inbox: SimpleQueue[InferResponse] = SimpleQueue()
    request.respond = inbox.put

    def on_end() -> None:
        request.cancelled = True
        inbox.put(InferResponse())  # frees this thread if the client has left

    if not context.add_callback(on_end):
        on_end()
    runtime.submit(request)
    response = inbox.get()
    if response.error:
        raise response.error
    reply = encode(request, response, shared)
    if request.trace:
        request.trace.replied_ns = perf_counter_ns()
    return reply


@dataclass(slots=True, eq=False)
class _Call:
    """One request on a stream."""

    request: InferRequest
    decoupled: bool = False
    response: InferResponse | None = None  # held back while an earlier request is unanswered


class _Stream:
    """ModelStreamInfer. An error travels as a message, and the stream goes on.

    Replies keep the order of their requests, except those of decoupled models.
    """

    def __init__(
        self, operations: Operations, messages: Iterator[Any], context: grpc.ServicerContext
    ) -> None:
        self._operations, self._messages, self._context = operations, messages, context
        self._events: SimpleQueue[tuple[_Call, InferResponse] | None] = SimpleQueue()
        self._unanswered: set[_Call] = set()
        self._in_order: deque[_Call] = deque()
        self._reading = True

    def replies(self) -> Iterator[Any]:
        self._context.add_callback(self._on_end)
        threading.Thread(target=self._read, name="workbench-grpc-stream", daemon=True).start()
        while self._context.is_active() and (self._reading or self._unanswered):
            if not (event := self._events.get()):
                continue
            call, response = event
            if call.decoupled:
                yield from self._reply(call, response)
                continue
            call.response = response
            while self._in_order and (next_due := self._in_order[0].response):
                yield from self._reply(self._in_order.popleft(), next_due)

    def _on_end(self) -> None:
        for call in list(self._unanswered):
            call.request.cancelled = True
        self._events.put(None)

    def _read(self) -> None:
        try:
            for wire in self._messages:
                self._accept(wire)
                if self._events.qsize() > _MAX_UNSENT:
                    self._pause()
        except grpc.RpcError:  # the client left
            self._on_end()
        finally:
            self._reading = False
            self._events.put(None)

    def _pause(self) -> None:
        while self._events.qsize() > _MAX_UNSENT and self._context.is_active():
            time.sleep(0.01)

    def _accept(self, wire: bytes) -> None:
        operations, received_ns = self._operations, perf_counter_ns()
        runtime = operations.runtime
        call = _Call(InferRequest("", None, {}))
        refusal = None
        try:
            message = parse(service_pb2.ModelInferRequest, wire)
            call.request.model, call.request.id = message.model_name, message.id
            call.request = decode(message, operations.shared_memory, operations.options)
            call.decoupled = runtime.route(call.request.model, call.request.version).decoupled
        except WorkbenchError as error:
            refusal = error
        request = call.request
        request.streaming, request.received_ns = True, received_ns
        request.respond = lambda response: self._events.put((call, response))
        self._unanswered.add(call)
        if not call.decoupled:
            self._in_order.append(call)
        try:
            if refusal:
                raise refusal
            runtime.submit(request)
        except WorkbenchError as error:
            self._events.put((call, InferResponse(error=error)))

    def _reply(self, call: _Call, response: InferResponse) -> Iterator[Any]:
        request, message = call.request, service_pb2.ModelStreamInferResponse()
        try:
            if response.error:
                raise response.error
            reply = encode(request, response, self._operations.shared_memory)
            message.infer_response.CopyFrom(reply)
        except WorkbenchError as error:
            message.error_message = str(error)
            message.infer_response.id = request.id
        message.infer_response.parameters["triton_final_response"].bool_param = response.final
        if response.final:
            self._unanswered.discard(call)
            del request.respond  # it refers back to the request, which would then wait for the GC
            if self._operations.log_settings.values["log_verbose_level"]:
                failure = message.error_message
                outcome = "failed" if failure else "OK"
                _log_call("ModelStreamInfer", request.model, request.received_ns, outcome, failure)
        only_a_flag = call.decoupled and response.final and not (response.outputs or response.error)
        if not only_a_flag or request.parameters.get("triton_enable_empty_final_response"):
            if request.trace:
                request.trace.replied_ns = perf_counter_ns()
            yield message


def _log_call(method: str, model: str, started_ns: int, outcome: str, details: str) -> None:
    took_ms = (perf_counter_ns() - started_ns) / 1e6
    what = f"{method} {model!r}" if model else method
    _log.debug("gRPC %s (%.1f ms): %s%s", what, took_ms, outcome, details and f" {details!r}")
