"""KServe v2 over HTTP."""

import json
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from http.client import HTTPException
from typing import Any, TypeAlias
from urllib.parse import quote

import numpy as np
import urllib3
from urllib3.connection import HTTPConnection, HTTPSConnection

from workbench._base.errors import RequestError, UnavailableError, WorkbenchError
from workbench._triton.casting import cast
from workbench._triton.client import failures
from workbench._triton.client.endpoint import Address
from workbench._triton.config.contract import Contract
from workbench._triton.messages import Parameters
from workbench._triton.tensors import (
    Array,
    Tensors,
    datatype_of,
    format_shape,
    from_raw,
    shape_fits,
    to_raw,
)

# Each response's outputs with the version that gave them, and what cancels the request.
OpenCall: TypeAlias = tuple[Iterator[tuple[Tensors, str]], Callable[[], object]]
JSON_LENGTH = "Inference-Header-Content-Length"
_KEPT_CONNECTIONS = 32
_CONNECT_SECONDS = 5.0
# With no timeout, only keepalive ends the wait for a host that has vanished.
_SOCKET_OPTIONS: list[tuple[int, int, int | bytes]] = [
    (socket.IPPROTO_TCP, socket.TCP_NODELAY, 1),
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
]


def model_path(model: str, version: str) -> str:
    return f"/v2/models/{quote(model, safe='')}" + (version and f"/versions/{version}")


def fits_json(array: Array) -> bool:
    """Whether servers take this tensor as JSON, which has no NaN, half floats or raw bytes."""
    datatype = datatype_of(array.dtype)
    if datatype == "BYTES":
        return all(item.decode(errors="ignore").encode() == item for item in array.flat)
    return datatype not in ("FP16", "BF16") and bool(np.isfinite(array).all())


def describe(name: str, array: Array) -> dict[str, Any]:
    return {"name": name, "shape": list(array.shape), "datatype": datatype_of(array.dtype)}


def encode_request(
    inputs: Tensors, *, binary: bool, parameters: Parameters | None = None
) -> tuple[dict[str, str], bytes]:
    """The headers and body of an inference request."""
    if not binary:
        tensors = [describe(n, a) | {"data": _json_data(n, a)} for n, a in inputs.items()]
        given = {"parameters": parameters} if parameters else {}
        return {"Content-Type": "application/json"}, _compact({**given, "inputs": tensors})
    raws = [to_raw(array) for array in inputs.values()]
    tensors = [
        describe(name, array) | {"parameters": {"binary_data_size": len(raw)}}
        for (name, array), raw in zip(inputs.items(), raws, strict=True)
    ]
    head = _compact(
        {"inputs": tensors, "parameters": {"binary_data_output": True, **(parameters or {})}}
    )
    headers = {"Content-Type": "application/octet-stream", JSON_LENGTH: str(len(head))}
    return headers, b"".join([head, *raws])


def why_not_flat(model: Contract, inputs: Tensors) -> str:
    """Why `generate_stream` would not deliver these inputs as they are, if it would not."""
    for name, array in inputs.items():
        tensor = model.input(name)
        if datatype_of(array.dtype) != tensor.datatype:
            raise RequestError(
                f"input '{name}' is {datatype_of(array.dtype)}, and '{model.model}' takes "
                f"{tensor.datatype}; convert it, or give a list"
            )
        if not shape_fits(array.shape, tensor.shape):
            raise RequestError(
                f"input '{name}' has the shape {format_shape(array.shape)}, and '{model.model}' "
                f"takes {format_shape(tensor.shape)}"
            )
        if not fits_json(array):
            return f"input '{name}' holds FP16, BF16, NaN, infinity or bytes that are not UTF-8"
        if tensor.shape_of_flat(array.size) != array.shape:
            return f"input '{name}' would lose its shape, {format_shape(array.shape)}"
    return ""


def needs_grpc(cause: str) -> RequestError:
    return RequestError(
        f"over HTTP a stream travels as flat JSON, and {cause}; use gRPC, with protocol='grpc' "
        "or an address such as grpc://localhost:8001"
    )


def encode_generate(
    model: Contract, inputs: Tensors, parameters: Parameters | None = None
) -> tuple[dict[str, str], bytes]:
    """The headers and body of a request to `generate_stream`."""
    if cause := why_not_flat(model, inputs):
        raise needs_grpc(cause)
    fields = {name: _json_data(name, array) for name, array in inputs.items()}
    return {"Content-Type": "application/json"}, _compact({**(parameters or {}), **fields})


def _decode_event(model: Contract, event: dict[str, Any], rows: int) -> Tensors:
    outputs = {}
    for name in filter(event.__contains__, model.outputs):
        tensor = model.outputs[name]
        flat = cast(name, tensor.datatype, event[name], tabular=True)
        if tensor.batched and -1 in tensor.dims:
            tensor = replace(tensor, shape=(rows, *tensor.dims))
        outputs[name] = flat.reshape(tensor.shape_of_flat(flat.size))
    return outputs


def _compact(document: object) -> bytes:
    return json.dumps(document, separators=(",", ":")).encode()


def _json_data(name: str, array: Array) -> list[Any]:
    if not fits_json(array):
        raise RequestError(
            f"input '{name}' cannot be sent as JSON, which has no FP16, BF16, NaN, infinity or "
            "bytes that are not UTF-8; send binary tensors"
        )
    values: list[Any] = array.ravel().tolist()
    return [item.decode() for item in values] if array.dtype == object else values


def _decode_response(body: bytes, json_length: int) -> tuple[Tensors, str]:
    document = json.loads(body[:json_length])
    outputs: Tensors = {}
    offset = json_length
    for output in document["outputs"]:
        name, datatype, shape = output["name"], output["datatype"], output["shape"]
        size = (output.get("parameters") or {}).get("binary_data_size")
        if size is None:
            # Some servers write NaN as null, as a table marks a missing value.
            outputs[name] = cast(name, datatype, output["data"], tabular=True).reshape(shape)
        else:
            raw = memoryview(body)[offset : offset + size]
            outputs[name] = from_raw(name, datatype, shape, raw).copy()
            offset += size
    return outputs, str(document.get("model_version"))


class HttpTransport:
    def __init__(self, address: Address, timeout: float) -> None:
        self._address = address
        self._timeout = timeout
        self._takes_binary: bool | None = None
        # A pool connects directly, whatever the proxy variables say, and replaces a connection
        # that the server has closed. It must not retry: the model might run twice.
        kind = urllib3.HTTPSConnectionPool if address.tls else urllib3.HTTPConnectionPool
        self._tls: dict[str, Any] = {}
        if address.tls:
            access = address.access
            self._tls = {"ssl_context": access.ssl_context(), "server_hostname": access.server_name}
        self._pool = kind(
            address.host,
            address.port,
            socket_options=_SOCKET_OPTIONS,
            maxsize=_KEPT_CONNECTIONS,
            retries=False,
            **self._tls,
        )

    def metadata(self, model: str, version: str) -> dict[str, Any]:
        return self._get(model_path(model, version))

    def config(self, model: str, version: str) -> dict[str, Any]:
        return self._get(f"{model_path(model, version)}/config")

    def statistics(self, model: str, version: str) -> dict[str, Any]:
        return self._get(f"{model_path(model, version)}/stats")

    def model_names(self) -> list[str]:
        response = self._request("POST", "/v2/repository/index", self._timeout, b"{}")
        try:
            return [model["name"] for model in json.loads(response.data)]
        except (ValueError, LookupError, TypeError) as error:
            raise failures.not_kserve(self._address, error) from None

    def takes_binary(self) -> bool:
        """Binary tensors are an extension, which not every server has."""
        if self._takes_binary is None:
            try:
                extensions = self._get("/v2").get("extensions") or ()
            except UnavailableError:
                raise
            except WorkbenchError:  # a gateway may pass on only the models' routes
                extensions = ()
            self._takes_binary = "binary_tensor_data" in extensions
        return self._takes_binary

    def infer(
        self,
        model: str,
        version: str,
        inputs: Tensors,
        timeout: float | None,
        parameters: Parameters | None,
    ) -> tuple[Tensors, str, float]:
        """The outputs, the version that gave them and the round trip in seconds."""
        binary = self.takes_binary() or not all(map(fits_json, inputs.values()))
        headers, body = encode_request(inputs, binary=binary, parameters=parameters)
        start = time.perf_counter()
        response = self._request(
            "POST", f"{model_path(model, version)}/infer", timeout, body, headers
        )
        seconds = time.perf_counter() - start
        try:
            json_length = int(response.headers.get(JSON_LENGTH, len(response.data)))
            return *_decode_response(response.data, json_length), seconds
        except (ValueError, LookupError, TypeError, OverflowError, RequestError) as error:
            raise failures.not_kserve(self._address, error) from None

    def stream(
        self, model: Contract, version: str, inputs: Tensors, parameters: Parameters | None
    ) -> OpenCall:
        """Call `generate_stream`, on a connection of its own so that closing it cancels."""
        if free := [name for name, each in model.outputs.items() if each.dims.count(-1) > 1]:
            raise needs_grpc(f"output '{free[0]}' would lose its shape")
        address, (headers, body) = self._address, encode_generate(model, inputs, parameters)
        connection = (HTTPSConnection if address.tls else HTTPConnection)(
            address.host,
            address.port,
            timeout=_CONNECT_SECONDS,
            socket_options=_SOCKET_OPTIONS,
            **self._tls,
        )
        path = f"{address.prefix}{model_path(model.model, version)}/generate_stream"
        with self._explained():
            connection.connect()
            connection.timeout = None
            connection.request(
                "POST", path, body, address.access.headers | headers, preload_content=False
            )
        sock, rows = connection.sock, len(next(iter(inputs.values()), [0]))

        def cancel() -> None:
            with suppress(OSError):
                socket.socket.shutdown(sock, socket.SHUT_RDWR)  # wakes a thread that is reading
            sock.close()

        return self._events(model, connection, rows), cancel

    def _events(
        self, model: Contract, connection: HTTPConnection, rows: int
    ) -> Iterator[tuple[Tensors, str]]:
        with self._explained(), closing(connection.getresponse()) as response:
            if response.status != 200:
                raise failures.http_error(self._address, response.status, response.data)
            for line in response:
                if not line.startswith(b"data:"):
                    continue
                try:
                    event = json.loads(line.removeprefix(b"data:"))
                    if "model_name" not in event:
                        raise failures.stream_error(event["error"])
                    outputs = _decode_event(model, event, rows)
                except (ValueError, LookupError, TypeError, RequestError) as error:
                    raise failures.not_kserve(self._address, error) from None
                if outputs:
                    yield outputs, str(event.get("model_version"))

    def close(self) -> None:
        self._pool.close()

    def _get(self, path: str) -> dict[str, Any]:
        response = self._request("GET", path, self._timeout)
        try:
            return {**json.loads(response.data)}
        except (ValueError, TypeError):
            raise failures.not_kserve(self._address, "it is not a JSON object") from None

    def _request(
        self,
        method: str,
        path: str,
        timeout: float | None,
        body: bytes | None = None,
        headers: dict[str, str] | None = None,
    ) -> urllib3.BaseHTTPResponse:
        address = self._address
        headers = address.access.headers | (headers or {})
        limits = urllib3.Timeout(connect=min(self._timeout, _CONNECT_SECONDS), read=timeout)
        with self._explained():
            response = self._pool.urlopen(
                method, address.prefix + path, body, headers, redirect=False, timeout=limits
            )
        if response.status != 200:
            raise failures.http_error(address, response.status, response.data)
        return response

    @contextmanager
    def _explained(self) -> Iterator[None]:
        address = self._address
        try:
            yield
        except urllib3.exceptions.ClosedPoolError:
            raise failures.closed(address) from None
        except urllib3.exceptions.ReadTimeoutError:
            raise failures.timed_out(address, self._timeout) from None
        except urllib3.exceptions.SSLError as error:
            raise failures.unreachable(address, error) from None
        except urllib3.exceptions.HTTPError as error:
            cause = error.__cause__ or error.args[-1]
            reason = (cause.strerror or cause) if isinstance(cause, OSError) else "not valid HTTP"
            raise failures.unreachable(address, reason) from None
        except (OSError, HTTPException) as error:  # outside a pool, urllib3 passes these on
            raise failures.unreachable(address, error) from None
