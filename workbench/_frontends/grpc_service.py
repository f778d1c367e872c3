"""Which gRPC call does what."""

import logging
from collections.abc import Callable
from time import perf_counter_ns
from typing import Any

import grpc
from google.protobuf import json_format, message_factory
from grpc_health.v1 import health_pb2
from tritonclient.grpc import service_pb2

from workbench._errors import WorkbenchError, statuses
from workbench._frontends.grpc_inference import GrpcInference, log_call
from workbench._frontends.operations import Json, Operations
from workbench._frontends.settings import LogSettings
from workbench._protocol.grpc_infer import parse, read_parameters, read_version
from workbench._runtime import cores

_MAX_DETAILS = 2400  # bytes, each escaped as up to three; clients drop trailers past 8 KB
_log = logging.getLogger("workbench")


class _Follower(grpc.GenericRpcHandler):
    """Handles nothing. It is our one way onto the thread on which gRPC accepts each call."""

    def service(self, handler_call_details: grpc.HandlerCallDetails) -> None:
        cores.follow(perf_counter_ns())


def handlers(operations: Operations) -> list[grpc.GenericRpcHandler]:
    inference = GrpcInference(operations)
    service = service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"]
    log = operations.log_settings
    calls = {
        name: _answering_with_json(service.methods_by_name[name], operation, log)
        for name, operation in _table(operations).items()
    }
    calls["ModelInfer"] = _unary(service.methods_by_name["ModelInfer"], inference.infer, log)
    calls["ModelStreamInfer"] = grpc.stream_stream_rpc_method_handler(
        inference.stream,
        response_serializer=service_pb2.ModelStreamInferResponse.SerializeToString,
    )
    health = health_pb2.DESCRIPTOR.services_by_name["Health"]
    check = _answering_with_json(
        health.methods_by_name["Check"],
        lambda _: {"status": "SERVING" if operations.runtime.ready else "NOT_SERVING"},
        log,
    )
    return [
        _Follower(),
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


def _answering_with_json(
    method: Any, operation: Callable[[Any], Json | None], log: LogSettings
) -> "grpc.RpcMethodHandler[Any, Any]":
    reply = message_factory.GetMessageClass(method.output_type)

    def answer(asked: Any, _: grpc.ServicerContext) -> Any:
        cores.roam()  # a load starts threads and processes
        return json_format.ParseDict(operation(asked) or {}, reply())

    return _unary(method, answer, log)


def _unary(
    method: Any, answer: Callable[[Any, grpc.ServicerContext], Any], log: LogSettings
) -> "grpc.RpcMethodHandler[Any, Any]":
    kind = message_factory.GetMessageClass(method.input_type)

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
        context.abort(code, details.encode(errors="replace")[:_MAX_DETAILS].decode(errors="ignore"))

    return grpc.unary_unary_rpc_method_handler(
        call,
        response_serializer=message_factory.GetMessageClass(method.output_type).SerializeToString,
    )
