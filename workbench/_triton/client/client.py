"""One object for both protocols."""

import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self
from weakref import WeakSet

from workbench._base import forks
from workbench._triton.casting import wire_tensors
from workbench._triton.client import failures
from workbench._triton.client.arguments import Version, model_name, version_text
from workbench._triton.client.endpoint import Endpoint
from workbench._triton.client.http import HttpTransport
from workbench._triton.client.result import InferResult

if TYPE_CHECKING:
    from workbench._triton.client.grpc import GrpcTransport

_LOOKUP_SECONDS = 60.0

_clients: WeakSet["Client"] = WeakSet()
_inherited: list[object] = []  # freeing a gRPC channel in a forked child could hang it


class Client:
    """Calls a KServe v2 server from any thread, keeping its connections until `close()`.

    It connects directly, never through a proxy, and a forked child makes connections of its own.
    `timeout` is the longest wait for an answer, in seconds. With none, an inference waits for as
    long as the server takes, and other calls for a minute. Descriptions come back as HTTP gives
    them, whichever protocol fetched them.
    """

    def __init__(self, endpoint: Endpoint, *, timeout: float | None = None) -> None:
        self.endpoint = endpoint
        self._timeout = timeout
        self._lock = threading.Lock()
        self._transports: dict[str, HttpTransport | GrpcTransport] = {}
        self._closed = False
        _clients.add(self)

    def metadata(self, model: str, version: Version = None) -> dict[str, Any]:
        return self._transport().metadata(model_name(model), version_text(version))

    def config(self, model: str, version: Version = None) -> dict[str, Any]:
        return self._transport().config(model_name(model), version_text(version))

    def statistics(self, model: str, version: Version = None) -> dict[str, Any]:
        return self._transport().statistics(model_name(model), version_text(version))

    def model_names(self) -> list[str]:
        """Every model in the server's repository, loaded or not."""
        return sorted(set(self._transport().model_names()))

    def takes_binary(self) -> bool:
        """Whether tensors can travel as bytes; a server without that extension gets JSON."""
        transport = self._transport()
        return not isinstance(transport, HttpTransport) or transport.takes_binary()

    def infer(
        self,
        model: str,
        inputs: Mapping[str, object],
        *,
        version: Version = None,
        protocol: str | None = None,
    ) -> InferResult:
        """Send one request, over HTTP unless `protocol` is "grpc" or only that is known."""
        outputs, answered_by, seconds = self._transport(protocol).infer(
            model_name(model), version_text(version), wire_tensors(inputs), self._timeout
        )
        number = int(answered_by) if answered_by.isdecimal() else None
        return InferResult(outputs, model, number, seconds * 1000)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for transport in self._transports.values():
                transport.close()
                forks.release_addresses(transport)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _transport(self, protocol: str | None = None) -> "HttpTransport | GrpcTransport":
        address = self.endpoint.address(protocol)
        with self._lock:
            if self._closed:
                raise failures.closed(address)
            if address.protocol not in self._transports:
                seconds = self._timeout or _LOOKUP_SECONDS
                if address.protocol == "http":
                    self._transports["http"] = HttpTransport(address, seconds)
                else:
                    from workbench._triton.client.grpc import GrpcTransport

                    self._transports["grpc"] = GrpcTransport(address, seconds)
                forks.withhold_address(
                    self._transports[address.protocol], address.host, address.port
                )
            return self._transports[address.protocol]


def _drop_connections() -> None:
    for client in _clients:
        _inherited.append(client._transports)
        client._lock, client._transports = threading.Lock(), {}


forks.after_fork(_drop_connections)
