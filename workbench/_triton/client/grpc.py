"""KServe v2 over gRPC. Importing this takes a while, so it is imported on first use."""

import threading
import time
from collections.abc import Iterator
from typing import Any

import grpc
import numpy as np
from google.protobuf.message import Message
from tritonclient.grpc import service_pb2, service_pb2_grpc

from workbench._base import forks
from workbench._base.errors import RequestError, WorkbenchError
from workbench._triton.client import failures
from workbench._triton.client.endpoint import Address
from workbench._triton.client.http import OpenCall
from workbench._triton.config.contract import Contract
from workbench._triton.messages import Parameters
from workbench._triton.protocol.grpc_infer import write_parameters
from workbench._triton.tensors import Array, Tensors, datatype_of, dtype_of, from_raw, to_raw

_LIVE_SECONDS = 1.0


def encode_request(
    model: str, version: str, inputs: Tensors, parameters: Parameters | None = None
) -> Any:
    request = service_pb2.ModelInferRequest(model_name=model, model_version=version)
    write_parameters(request.parameters, parameters or {})
    for name, array in inputs.items():
        request.inputs.add(name=name, datatype=datatype_of(array.dtype), shape=array.shape)
        request.raw_input_contents.append(to_raw(array))
    return request


def _decode_output(response: Any, index: int) -> Array:
    output = response.outputs[index]
    if response.raw_output_contents:
        raw = response.raw_output_contents[index]
        return from_raw(output.name, output.datatype, tuple(output.shape), raw).copy()
    values = [value for _, field in output.contents.ListFields() for value in field]
    return np.array(values, dtype_of(output.datatype, output.name)).reshape(tuple(output.shape))


def _as_http_gives(message: Message) -> dict[str, Any]:
    """Unlike protobuf's own JSON form, this leaves 64-bit integers as numbers."""

    def plain(field: Any, value: Any) -> Any:
        if isinstance(value, Message):
            return _as_http_gives(value)
        if field.message_type and field.message_type.GetOptions().map_entry:
            inner = field.message_type.fields_by_name["value"]
            return {str(key): plain(inner, value[key]) for key in value}
        if not isinstance(value, str | bytes | int | float):
            return [plain(field, item) for item in value]
        if field.enum_type and value in field.enum_type.values_by_number:
            return field.enum_type.values_by_number[value].name
        return value

    return {
        field.name: plain(field, getattr(message, field.name))
        for field in message.DESCRIPTOR.fields
        if not field.has_presence or message.HasField(field.name)
    }


class GrpcTransport:
    def __init__(self, address: Address, timeout: float) -> None:
        forks.claim_grpc()
        self._address = address
        self._timeout = timeout
        self._metadata = tuple(address.access.headers.items())
        self._lock = threading.Lock()
        self._connection: tuple[grpc.Channel, Any] | None = None
        self._closed = False

    def metadata(self, model: str, version: str) -> dict[str, Any]:
        request = service_pb2.ModelMetadataRequest(name=model, version=version)
        return _as_http_gives(self._call("ModelMetadata", request))

    def config(self, model: str, version: str) -> dict[str, Any]:
        request = service_pb2.ModelConfigRequest(name=model, version=version)
        return _as_http_gives(self._call("ModelConfig", request).config)

    def statistics(self, model: str, version: str) -> dict[str, Any]:
        request = service_pb2.ModelStatisticsRequest(name=model, version=version)
        return _as_http_gives(self._call("ModelStatistics", request))

    def model_names(self) -> list[str]:
        index = self._call("RepositoryIndex", service_pb2.RepositoryIndexRequest())
        return [model.name for model in index.models]

    def infer(
        self,
        model: str,
        version: str,
        inputs: Tensors,
        timeout: float | None,
        parameters: Parameters | None,
    ) -> tuple[Tensors, str, float]:
        """The outputs, the version that gave them and the round trip in seconds."""
        request = encode_request(model, version, inputs, parameters)
        start = time.perf_counter()
        response = self._send("ModelInfer", request, timeout)
        seconds = time.perf_counter() - start
        return self._outputs(response), response.model_version, seconds

    def stream(
        self, model: Contract, version: str, inputs: Tensors, parameters: Parameters | None
    ) -> OpenCall:
        """One request on a stream of its own, which the server ends after the last response."""
        with self._lock:
            connection = self._connect()
        request = encode_request(model.model, version, inputs, parameters)
        call = connection[1].ModelStreamInfer(iter([request]), None, self._metadata)

        def responses() -> Iterator[tuple[Tensors, str]]:
            try:
                for message in call:
                    if message.error_message:
                        raise failures.stream_error(message.error_message)
                    if outputs := self._outputs(message.infer_response):
                        yield outputs, message.infer_response.model_version
            except grpc.RpcError as error:
                raise self._failure(connection, error.code().name, error.details() or "") from None

        return responses(), call.cancel

    def _outputs(self, response: Any) -> Tensors:
        try:
            return {
                output.name: _decode_output(response, index)
                for index, output in enumerate(response.outputs)
            }
        except (ValueError, LookupError, OverflowError, RequestError) as error:
            raise failures.not_kserve(self._address, error) from None

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._connection:
                self._connection[0].close()
            self._connection = None

    def _connect(self) -> tuple[grpc.Channel, Any]:
        if self._closed:
            raise failures.closed(self._address)
        if self._connection is None:
            at = self._address
            channel = at.access.grpc_channel(grpc, at.host, at.port, at.tls)
            self._connection = channel, service_pb2_grpc.GRPCInferenceServiceStub(channel)
        return self._connection

    def _call(self, method: str, request: Message) -> Any:
        return self._send(method, request, self._timeout)

    def _send(self, method: str, request: Message, timeout: float | None) -> Any:
        with self._lock:
            connection = self._connect()
        began = time.monotonic()
        try:
            return getattr(connection[1], method)(request, timeout, self._metadata)
        except ValueError:  # another thread closed the channel just now
            raise failures.unreachable(self._address, "the connection was closed") from None
        except grpc.RpcError as error:
            code, details = error.code().name, error.details() or ""
        # A server may send this code too, for a deadline of its own. gRPC rounds ours a little.
        if code == "DEADLINE_EXCEEDED" and timeout and time.monotonic() - began > 0.95 * timeout:
            raise failures.timed_out(self._address, timeout)
        raise self._failure(connection, code, details)

    def _failure(
        self, connection: tuple[grpc.Channel, Any], code: str, details: str
    ) -> WorkbenchError:
        if self._closed:
            return failures.closed(self._address)
        if code == "UNAVAILABLE" and not self._server_answers(connection[1]):
            # This channel would go on failing until its back-off ends, even with the server back.
            with self._lock:
                if self._connection is connection:
                    self._connection = None
            connection[0].close()
            return failures.unreachable(self._address, details.rpartition(": ")[2])
        return failures.grpc_error(self._address, code, details)

    def _server_answers(self, stub: Any) -> bool:
        """A busy server and an absent one both give UNAVAILABLE, so ask whether it is live."""
        try:
            stub.ServerLive(service_pb2.ServerLiveRequest(), _LIVE_SECONDS, self._metadata)
        except ValueError:  # another thread closed the channel
            return False
        except grpc.RpcError as error:
            return bool(error.code() != grpc.StatusCode.UNAVAILABLE)
        return True
