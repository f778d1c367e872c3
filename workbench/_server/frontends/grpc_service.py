"""Which gRPC call does what."""

import logging
from collections.abc import Callable, Iterator
from functools import lru_cache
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
from workbench._server.frontends.grpc_inference import GrpcInference, log_call
from workbench._server.frontends.operations import Json, Operations
from workbench._server.runtime import cpu_affinity
from workbench._triton.protocol.grpc_infer import parse, read_parameters, read_version

_MAX_DETAILS = 2400  # bytes, each escaped as up to three; clients drop trailers past 8 KB
_CONTROL_CALLS = ("RepositoryModelLoad", "RepositoryModelUnload")
_SETTINGS_CALLS = ("TraceSetting", "LogSettings")  # which only read, if they bring no settings
_log = logging.getLogger("workbench")


class _Follower(grpc.GenericRpcHandler):
    """Handles nothing. It is our one way onto the thread on which gRPC accepts each call."""

    def service(self, handler_call_details: grpc.HandlerCallDetails) -> None:
        cpu_affinity.follow(perf_counter_ns())


def handlers(
    operations: Operations, owner_check: OwnerCheck | None
) -> list[grpc.GenericRpcHandler]:
    inference, make = GrpcInference(operations), _Handlers(operations, owner_check)
    service = service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"]
    calls = {
        name: make.answering_with_json(service.methods_by_name[name], operation)
        for name, operation in _table(operations).items()
    }
    calls["ModelInfer"] = make.unary(service.methods_by_name["ModelInfer"], inference.infer)
    calls["ModelStreamInfer"] = make.stream(inference.stream)
    health = health_pb2.DESCRIPTOR.services_by_name["Health"]
    check = make.answering_with_json(
        health.methods_by_name["Check"],
        lambda _: {"status": "SERVING" if operations.runtime.ready else "NOT_SERVING"},
    )
    return [
        *([_Follower()] if operations.runtime.options.pin_cpus else []),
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
    """Wraps what answers a call in the check of its caller, its log line and its errors.

    grpcio does not say when a connection opens or closes, and another account can take over the
    port of one that has closed. So no verdict is kept, and Linux is asked again for each call.
    """

    def __init__(self, operations: Operations, owner_check: OwnerCheck | None) -> None:
        self._log_settings, self._owner_check = operations.log_settings, owner_check
        self._private = bool(owner_check and owner_check.private)

    def answering_with_json(
        self, method: Any, operation: Callable[[Any], Json | None]
    ) -> "grpc.RpcMethodHandler[Any, Any]":
        reply = message_factory.GetMessageClass(method.output_type)

        def answer(asked: Any, context: grpc.ServicerContext) -> Any:
            cpu_affinity.roam()  # a load starts threads and processes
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
        kind, log = message_factory.GetMessageClass(method.input_type), self._log_settings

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
                    log_call(method.name, model, verbose_since_ns, code.name, details)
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
            # As a stream, it can refuse a stranger before it takes in the message.
            return grpc.stream_unary_rpc_method_handler(checked_call, None, serialize)
        return grpc.unary_unary_rpc_method_handler(call, None, serialize)

    def stream(
        self, answer: Callable[[Iterator[bytes], grpc.ServicerContext], Iterator[Any]]
    ) -> "grpc.RpcMethodHandler[Any, Any]":
        def call(messages: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[Any]:
            if self._private:
                self._admit(context)
            return answer(messages, context)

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


@lru_cache(4096)
def _address(peer: str) -> Address | None:
    """From "ipv4:127.0.0.1:50000" or "ipv6:%5B::1%5D:50000"."""
    scheme, _, authority = unquote(peer).partition(":")
    host, _, port = authority.rpartition(":")
    return (host.strip("[]"), int(port)) if scheme in ("ipv4", "ipv6") else None
