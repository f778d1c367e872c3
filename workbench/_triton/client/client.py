"""A client for both protocols, and the results that it returns."""

import re
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self
from weakref import WeakSet

import numpy as np

from workbench._base import forks
from workbench._base.display import ShownAsTable, Table, short_number
from workbench._base.errors import RequestError, WorkbenchError
from workbench._triton.casting import wire_tensors
from workbench._triton.client import failures
from workbench._triton.client.endpoint import Endpoint
from workbench._triton.client.http import HttpTransport
from workbench._triton.config.contract import Contract
from workbench._triton.messages import Parameters
from workbench._triton.tensors import Array, Tensors, datatype_of, format_shape

if TYPE_CHECKING:
    from workbench._triton.client.grpc import GrpcTransport

Version = int | str | None
_SHOWN_VALUES = 10
_SHOWN_BYTES = 40
_LOOKUP_SECONDS = 60.0
_clients: WeakSet["Client"] = WeakSet()
_inherited: list[object] = []  # freeing a gRPC channel in a forked child could hang it


def model_name(model: object) -> str:
    if not isinstance(model, str) or not model:
        raise RequestError(f"give the model's name as text, not {model!r}")
    return model


def version_number(version: Version) -> int | None:
    """Check a version, which may be text as in a model's metadata. None means the newest."""
    if version is None:
        return None
    if not re.fullmatch(r"[0-9]+", str(version)):
        raise RequestError(f"version must be a whole number such as 1, not {version!r}")
    return int(version)


def version_text(version: Version) -> str:
    """The version as the protocol writes it, where empty means the newest."""
    return "" if version is None else str(version_number(version))


class InferResult(ShownAsTable, Mapping[str, Array]):
    """The answer to one request: a mapping from each output's name to its array.

    `model` and `version` say what answered; `version` is None if the server does not number its
    versions. `latency_ms` is the round trip as the client saw it.
    """

    def __init__(
        self, outputs: Tensors, model: str, version: int | None, latency_ms: float
    ) -> None:
        self._outputs = outputs
        self.model = model
        self.version = version
        self.latency_ms = latency_ms

    def __getitem__(self, name: str) -> Array:
        if name not in self._outputs:
            raise KeyError(f"no output {name!r}; the outputs are {list(self._outputs)}")
        return self._outputs[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._outputs)

    def __len__(self) -> int:
        return len(self._outputs)

    def __eq__(self, other: object) -> bool:
        # Mapping's own comparison asks arrays for a truth value, which raises.
        return (
            isinstance(other, Mapping)
            and self.keys() == other.keys()
            and all(np.array_equal(array, other[name]) for name, array in self.items())
        )

    def _table(self) -> Table:
        version = "" if self.version is None else f", version {self.version}"
        return Table(
            ("Output", "Datatype", "Shape", "Values"),
            [
                (name, datatype_of(array.dtype), format_shape(array.shape), _preview(array))
                for name, array in self.items()
            ],
            title=f"{self.model}{version}, answered in {self.latency_ms:.1f} ms",
        )


def _preview(array: Array) -> str:
    def show(item: object) -> str:
        if isinstance(item, bytes):
            return repr(item[:_SHOWN_BYTES]) + "…" * (len(item) > _SHOWN_BYTES)
        return short_number(item) if isinstance(item, float) else str(item)

    shown = ", ".join(map(show, array.flat[:_SHOWN_VALUES].tolist()))
    return shown + ", …" * (array.size > _SHOWN_VALUES)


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
        parameters: Parameters | None = None,
    ) -> InferResult:
        """Send one request, over HTTP unless `protocol` is "grpc" or only that is known."""
        outputs, answered_by, seconds = self._transport(protocol).infer(
            model_name(model),
            version_text(version),
            wire_tensors(inputs),
            self._timeout,
            parameters,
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
        protocol = self.endpoint.protocol(protocol)
        with self._lock:
            if self._closed:
                raise failures.closed(self.endpoint.address(protocol))
            if protocol not in self._transports:
                address, seconds = self.endpoint.address(protocol), self._timeout or _LOOKUP_SECONDS
                if protocol == "http":
                    self._transports["http"] = HttpTransport(address, seconds)
                else:
                    from workbench._triton.client.grpc import GrpcTransport

                    self._transports["grpc"] = GrpcTransport(address, seconds)
                forks.withhold_address(self._transports[protocol], address.host, address.port)
            return self._transports[protocol]


def _drop_connections() -> None:
    for client in _clients:
        _inherited.append(client._transports)
        client._lock, client._transports = threading.Lock(), {}


forks.after_fork(_drop_connections)


@dataclass(frozen=True)
class Description:
    """A server's metadata and config for one model, as JSON."""

    metadata: dict[str, Any] = field(default_factory=dict)
    config: dict[str, Any] = field(default_factory=dict)  # empty without Triton's extension for it
    problem: str = ""  # why there is no metadata

    @property
    def contract(self) -> Contract:
        return Contract.from_metadata(self.metadata, self.config)

    @property
    def versions(self) -> list[int]:
        listed = self.metadata.get("versions") or []
        return sorted(int(each) for each in listed if str(each).isdecimal())


def describe(client: Client, model: str, version: Version) -> Description:
    """Fetch a model's metadata, and its config if the server shows configs."""
    metadata = client.metadata(model, version)
    try:
        return Description(metadata, client.config(model, version))
    except WorkbenchError:
        return Description(metadata)
