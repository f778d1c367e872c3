"""Everything about a load but its traffic: checked, encoded and ready to be measured."""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, nullcontext
from typing import Any, TypeAlias, TypedDict

from workbench._client import Client, Endpoint, failures, http
from workbench._client.arguments import Version, version_number, version_text
from workbench._client.endpoint import CHANNEL_OPTIONS
from workbench._errors import RequestError, WorkbenchError
from workbench._lab.collector import no_full_collections
from workbench._lab.load.declared import ModelInputs
from workbench._lab.load.inputs import Inputs, build_requests
from workbench._lab.load.messages import Ending, Failure, Order, Report
from workbench._lab.load.process import generate
from workbench._lab.load.statistics import batching_of, server_side
from workbench._lab.load.tally import Tally
from workbench._lab.recording import Recording
from workbench._lab.run import Run, Settings
from workbench._lab.traffic import MAX_SECONDS, Traffic
from workbench._ranges import number
from workbench._tensors import Tensors

_WARMUP_SECONDS = 0.25
_LOOKUP_SECONDS = 10.0
_SHORT_SECONDS = 60

# Gives the server's trace since a time on `perf_counter_ns`, marked with the tensors' encoding.
Recorder: TypeAlias = Callable[[int, str], Recording]


class Options(TypedDict, total=False):
    """The keyword arguments that `Load` and `Benchmark` share. `Load` explains them."""

    protocol: str | None
    binary: bool | None
    version: Version
    inputs: Inputs
    shapes: Mapping[str, Sequence[int]] | None
    batch_size: int | None
    warmup: float | None
    timeout: float
    name: str


class Plan:
    def __init__(
        self,
        endpoint: Endpoint,
        model: str,
        seconds: float | None,
        options: Options,
        recorder: Recorder | None = None,
    ) -> None:
        if unknown := options.keys() - Options.__annotations__.keys():
            raise RequestError(
                f"a load has no option {min(unknown)!r}; it takes concurrency, rate, arrivals, "
                f"seconds, seed, {', '.join(Options.__annotations__)}"
            )
        self.model = model
        self.name = str(options.get("name") or "")
        self._recorder = recorder
        self.seconds = None if seconds is None else number("seconds", seconds, 0.01, MAX_SECONDS)
        warmup = options.get("warmup")
        self._warmup = None if warmup is None else number("warmup", warmup, 0, MAX_SECONDS)
        self._timeout = number("timeout", options.get("timeout", 60), 0.01, MAX_SECONDS)
        self._address = endpoint.address(options.get("protocol"))
        self._endpoint = endpoint
        self._version = options.get("version")
        binary = options.get("binary")
        if binary not in (None, True, False):
            raise RequestError(f"binary must be True or False, not {binary!r}")
        if self._address.protocol == "grpc" and binary is False:
            raise RequestError("gRPC has no JSON tensors; use HTTP, or send binary tensors")
        with self._client() as client:
            metadata = client.metadata(model, self._version)
            declared = ModelInputs.of(metadata, self._optional(client.config))
            if binary is None:
                binary = self._address.protocol == "grpc" or client.takes_binary()
        requests = build_requests(
            declared, options.get("inputs"), options.get("shapes"), options.get("batch_size")
        )
        self._binary = bool(binary)
        self._rows = sum(map(declared.rows, requests)) / len(requests)
        self._payloads = [self._encode(request) for request in requests]

    def warmup(self, traffic: Traffic) -> float:
        if self._warmup is not None:
            return self._warmup
        return 0.0 if traffic._replayed else _WARMUP_SECONDS

    def measure(
        self, traffic: Traffic, stopping: threading.Event, heard: Callable[[Report], None]
    ) -> Run:
        order, tally = self._order(traffic), Tally()
        is_short = self.seconds is not None and self.seconds <= _SHORT_SECONDS
        with self._client() as client, no_full_collections() if is_short else nullcontext():
            batching = batching_of(self._optional(client.config))
            before = after = self._optional(client.statistics)
            warming, since_ns = order.warmup > 0, time.perf_counter_ns()
            with closing(generate(order, stopping)) as messages:
                for message in messages:
                    if isinstance(message, Ending):
                        self._check(message, tally)
                        after = before if warming else self._optional(client.statistics)
                        continue
                    heard(message)
                    if message.measured:
                        tally.add(message)
                    elif message.ends_warmup:
                        since_ns = time.perf_counter_ns() - int((time.time() - message.epoch) * 1e9)
                        before, warming = self._optional(client.statistics), False
            changed = batching_of(self._optional(client.config)) not in (batching, {})
        encoding = "binary" if self._binary else "json"
        recording = self._recorder(since_ns, encoding) if self._recorder else None
        shortcomings = tally.shortcomings()
        notices = list(shortcomings)
        if tally.first_failure:
            first = self._error(tally.first_failure)
            notices.append(f"{tally.errors:,} requests failed. The first error: {first}")
        if changed:
            notices.append("The model's batching changed during this run; the figures mix both.")
        version = version_number(self._version)
        settings = Settings(
            self.model, traffic, self._address.protocol, self._binary, self._rows, version, batching
        )
        return Run(
            settings,
            tally.seconds,
            tally.requests,
            tally.errors,
            tally.latency_ms(),
            *tally.times(),
            kept_up=not shortcomings,
            notices=tuple(notices),
            _server=server_side(before, after) if before else None,
            name=self.name,
            recording=recording,
        )

    def _client(self) -> Client:
        return Client(self._endpoint, timeout=min(self._timeout, _LOOKUP_SECONDS))

    def _optional(self, fetch: Callable[[str, Version], dict[str, Any]]) -> dict[str, Any]:
        """Configs and statistics are extensions, and a load does not depend on them."""
        try:
            return fetch(self.model, self._version)
        except WorkbenchError:
            return {}

    def _encode(self, request: Tensors) -> bytes:
        address, version = self._address, version_text(self._version)
        if address.protocol == "grpc":
            from workbench._client import grpc

            return bytes(grpc.encode_request(self.model, version, request).SerializeToString())
        headers, body = http.encode_request(request, binary=self._binary)
        headers |= {"Host": address.authority, "Content-Length": str(len(body))}
        headers |= address.access.headers
        lines = [
            f"POST {address.prefix}{http.model_path(self.model, version)}/infer HTTP/1.1",
            *(f"{name}: {value}" for name, value in headers.items()),
        ]
        return "\r\n".join(lines).encode() + b"\r\n\r\n" + body

    def _order(self, traffic: Traffic) -> Order:
        address = self._address
        return Order(
            protocol=address.protocol,
            host=address.host,
            port=address.port,
            tls=address.tls,
            channel_options=CHANNEL_OPTIONS,
            payloads=self._payloads,
            traffic=traffic,
            warmup=self.warmup(traffic),
            seconds=self.seconds,
            timeout=self._timeout,
            access=address.access,
        )

    def _check(self, ending: Ending, tally: Tally) -> None:
        if ending.timed_out:
            raise failures.timed_out(self._address, self._timeout)
        failure = ending.failure or (None if tally.requests else tally.first_failure)
        if failure:
            error = self._error(failure)
            raise type(error)(f"the load ended because every request was failing: {error}")

    def _error(self, failure: Failure) -> WorkbenchError:
        status, body = failure
        if isinstance(status, int):
            return failures.http_error(self._address, status, body)
        if status is None:
            return failures.unreachable(self._address, body.decode())
        return failures.grpc_error(self._address, status, body.decode())
