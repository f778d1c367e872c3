"""The gRPC calls that run a model. Each waits on a thread of gRPC's pool."""

import logging
import threading
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from queue import SimpleQueue
from time import perf_counter_ns
from typing import Any

import grpc
from tritonclient.grpc import service_pb2

from workbench._base.errors import WorkbenchError
from workbench._server.frontends.operations import Operations
from workbench._server.runtime import cpu_affinity
from workbench._triton.messages import InferRequest, InferResponse
from workbench._triton.protocol import grpc_infer
from workbench._triton.protocol.grpc_layouts import Layouts

_MAX_UNSENT = 1024  # replies on a stream; past this, a client that reads none is not read either
_log = logging.getLogger("workbench")


class GrpcInference:
    def __init__(self, operations: Operations) -> None:
        self._operations = operations
        self._runtime = operations.runtime
        self._pins = operations.runtime.options.pin_cpus
        self._shared = operations.shared_memory
        self._layouts = Layouts(self._shared, operations.options)

    def infer(self, message: Any, context: grpc.ServicerContext) -> Any:
        received_ns = perf_counter_ns()
        if self._pins:
            cpu_affinity.follow(received_ns)
        request = self._layouts.decode(message)
        request.received_ns = received_ns
        inbox: SimpleQueue[InferResponse] = SimpleQueue()
        request.respond = inbox.put

        def on_end() -> None:
            request.cancelled = True
            inbox.put(InferResponse())  # frees this thread if the client has left

        if not context.add_callback(on_end):
            on_end()
        self._runtime.submit(request)
        response = inbox.get()
        if response.error:
            raise response.error
        reply = grpc_infer.encode(request, response, self._shared)
        if request.trace:
            request.trace.replied_ns = perf_counter_ns()
        return reply

    def stream(self, messages: Iterator[Any], context: grpc.ServicerContext) -> Iterator[Any]:
        cpu_affinity.roam()  # a stream may outlast the core's lease
        return _Stream(self._operations, self._layouts, messages, context).replies()


@dataclass(slots=True, eq=False)
class _Call:
    """One request on a stream."""

    request: InferRequest
    decoupled: bool = False
    response: InferResponse | None = None  # held back while an earlier request is unanswered


class _Stream:
    """An error travels as a message, and the stream goes on.

    Replies keep the order of their requests, except those of decoupled models.
    """

    def __init__(
        self,
        operations: Operations,
        layouts: Layouts,
        messages: Iterator[Any],
        context: grpc.ServicerContext,
    ) -> None:
        self._operations, self._messages, self._context = operations, messages, context
        self._layouts = layouts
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
        runtime, received_ns = self._operations.runtime, perf_counter_ns()
        call = _Call(InferRequest("", None, {}))
        refusal = None
        try:
            message = grpc_infer.parse(service_pb2.ModelInferRequest, wire)
            call.request.model, call.request.id = message.model_name, message.id
            call.request = self._layouts.decode(message)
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
            reply = grpc_infer.encode(request, response, self._operations.shared_memory)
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
                log_call("ModelStreamInfer", request.model, request.received_ns, outcome, failure)
        only_a_flag = call.decoupled and response.final and not (response.outputs or response.error)
        if not only_a_flag or request.parameters.get("triton_enable_empty_final_response"):
            if request.trace:
                request.trace.replied_ns = perf_counter_ns()
            yield message


def log_call(method: str, model: str, started_ns: int, outcome: str, details: str) -> None:
    took_ms = (perf_counter_ns() - started_ns) / 1e6
    what = f"{method} {model!r}" if model else method
    _log.debug("gRPC %s (%.1f ms): %s%s", what, took_ms, outcome, details and f" {details!r}")
