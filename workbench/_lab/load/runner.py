"""Runs loads on one model: checks the options, encodes the requests and measures each traffic."""

import math
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypedDict

from workbench._base.errors import ModelError, RequestError, WorkbenchError
from workbench._base.ranges import number
from workbench._lab.figures import CACHED, UNSETTLED
from workbench._lab.load.inputs import (
    Inputs,
    build_requests,
    contract_for_load,
    is_made_up,
    rows_in,
    sequence_plan,
    size_notices,
    suited_inputs,
)
from workbench._lab.load.messages import (
    MAX_UNANSWERED,
    OTHER_FILES,
    Failure,
    FinalReport,
    LoadSpec,
    Report,
    WindowEdge,
)
from workbench._lab.load.observation import LoadObserver, Members, batching_from_json
from workbench._lab.load.payloads import choose_wire, encode
from workbench._lab.load.process import GeneratorProcess, most_connections
from workbench._lab.load.settling import LoadTiming
from workbench._lab.recording import Recording, recording_from_trace
from workbench._lab.run import Run, Settings
from workbench._lab.traffic import MAX_SECONDS, Traffic
from workbench._server import ServerCore
from workbench._triton.client import (
    Client,
    Endpoint,
    Version,
    failures,
    version_number,
    version_text,
)

_TIMEOUT_SECONDS = 600  # the server gives a batch 300, and a request may wait behind another
_FIRST_STREAM_SECONDS = 60  # unless a timeout is given, since a stream may never end
_LOOKUP_SECONDS = 10.0
_SHORT_SECONDS = 60


@dataclass(frozen=True)
class LocalServer:
    """A server that was started from here, whose trace and garbage collector a load can reach."""

    core: ServerCore
    model: str
    private_server: int | None = None

    def record(self, since_ns: int, encoding: str) -> Recording:
        """The trace since a time on `perf_counter_ns`, marked with the tensors' encoding."""
        trace = self.core.trace(self.model, since_ns, private_server=self.private_server)
        return recording_from_trace(self.model, trace, encoding)

    @contextmanager
    def hold_collections(self) -> Iterator[None]:
        handle = self.core.hold_collections()
        try:
            yield
        finally:
            self.core.close(handle)


class Options(TypedDict, total=False):
    """The keyword arguments that `Load` and `Benchmark` share. `Load` explains them."""

    protocol: str | None
    binary: bool | None
    version: Version
    inputs: Inputs
    shapes: Mapping[str, Sequence[int]] | None
    batch_size: int | None
    sequence_length: int | None
    warmup: float | None
    timeout: float
    name: str


def checked_seconds(seconds: float | None) -> float | None:
    return None if seconds is None else number("seconds", seconds, 0.01, MAX_SECONDS)


class LoadRunner:
    """Holds a model's encoded requests, and measures them under any traffic."""

    def __init__(
        self,
        endpoint: Endpoint,
        model: str,
        timing: LoadTiming,
        options: Options,
        local: LocalServer | None = None,
    ) -> None:
        if unknown := options.keys() - Options.__annotations__.keys():
            raise RequestError(
                f"a load has no option {min(unknown)!r}; it takes concurrency, rate, arrivals, "
                f"seconds, seed, {', '.join(Options.__annotations__)}"
            )
        self.model = model
        self.name = str(options.get("name") or "")
        self._local = local
        warmup = options.get("warmup")
        self.timing = replace(
            timing, warmup=None if warmup is None else number("warmup", warmup, 0, MAX_SECONDS)
        )
        timeout = options.get("timeout", _TIMEOUT_SECONDS)
        self._timeout = number("timeout", timeout, 0.01, MAX_SECONDS)
        self._longest_stream = self._timeout if "timeout" in options else _FIRST_STREAM_SECONDS
        self._endpoint = endpoint
        self._version = options.get("version")
        inputs, shapes = options.get("inputs"), options.get("shapes")
        with self._client() as client:
            metadata, config = client.metadata(model, self._version), self._optional(client.config)
            contract = contract_for_load(metadata, config)
            contract.model = model  # a gateway may know it by another name than its server
            inputs = suited_inputs(endpoint, contract, self._version, inputs, shapes)
            requests = build_requests(contract, inputs, shapes, options.get("batch_size"))
            self._address, self._binary = choose_wire(
                client, contract, requests, options.get("protocol"), options.get("binary")
            )
            config_of = partial(self._optional, client.config)
            configs = [config, *map(config_of, Members(config, config_of).calls)]
        self._streams = contract.decoupled
        self._sequences = sequence_plan(
            contract, configs, len(requests), inputs, shapes, options.get("sequence_length")
        )
        self._made_up_inputs = is_made_up(inputs)
        self._size_notices = size_notices(contract, inputs, shapes)
        rows = [rows_in(contract, request) for request in requests]
        self._rows, self._most_rows = sum(rows) / len(rows), max(rows)
        version, gap = version_text(self._version), self._sequences is not None
        self._payloads = [
            encode(self._address, contract, version, each, self._binary, gap) for each in requests
        ]

    def check(self, traffic: Traffic) -> None:
        """Refuse more HTTP clients than the limit on open files allows."""
        clients = traffic.concurrency or 0
        if self._address.protocol == "http" and clients > (most := most_connections()):
            raise RequestError(
                f"{clients:,} clients need {clients + OTHER_FILES:,} open files, and the hard "
                f"limit here is {most + OTHER_FILES:,}. Raise it (ulimit -Hn, or docker run "
                f"--ulimit nofile), or use at most {most:,} clients"
            )

    def measure(
        self,
        traffic: Traffic,
        stopping: threading.Event,
        on_report: Callable[[Report], None],
        process: GeneratorProcess | None = None,
    ) -> Run:
        """Run the generator until it ends or `stopping` is set, and return the figures."""
        if process is None:
            with closing(GeneratorProcess()) as own:
                return self.measure(traffic, stopping, on_report, own)
        spec, local = self._spec(traffic), self._local
        is_short = (self.timing.seconds or 0) <= _SHORT_SECONDS
        held = local.hold_collections() if local and is_short else nullcontext()
        with self._client() as client, held:
            config = self._optional(client.config)
            batching = batching_from_json(config)
            members = Members(config, partial(self._optional, client.config))
            statistics_of = partial(self._optional, client.statistics)
            observer = LoadObserver(spec, self._most_rows, statistics_of, members.calls)
            final = FinalReport()  # unless a generator that was stopped had to be killed
            with closing(process.generate(spec, stopping)) as messages:
                for message in messages:
                    if isinstance(message, Report):
                        on_report(message)
                        observer.add(message)
                    elif isinstance(message, WindowEdge):
                        observer.add_edge(message)
                    else:
                        self._check(final := message)
            observer.finish(final)
            changed = batching_from_json(self._optional(client.config)) not in (batching, {})
        totals = observer.totals
        if totals.errors and math.isnan(totals.latency_ms()["mean"]):
            self._check(FinalReport(totals.first_failure))
        since_ns = time.perf_counter_ns() - int((time.time() - observer.opened_epoch) * 1e9)
        recording = local.record(since_ns, "binary" if self._binary else "json") if local else None
        marks = observer.marks(self._made_up_inputs)
        if changed:
            marks[UNSETTLED] = "The model's batching changed during this run; the figures mix both."
        generator_warnings = totals.generator_warnings(spec.most_unanswered)
        notices = [*marks.values(), *generator_warnings]
        if CACHED not in marks and (hits := observer.cache_notice()):
            notices.append(hits)
        notices += self._size_notices
        if totals.errors and totals.first_failure:
            first = self._error(totals.first_failure)
            notices.append(f"{totals.errors:,} requests failed. The first error: {first}")
        server = observer.server_side()
        steps = (recording and recording.steps) or members.figures(*observer.readings())
        if server and members.calls:  # an ensemble's own statistics leave out its steps' queues
            server = replace(server, queue_ms=server.queue_ms + steps._total("queue_ms"))
        if self._streams and totals.requests and not totals.responses:
            notices.append("No request got a response. Your own inputs may make the model answer.")
        version = version_number(self._version)
        settings = Settings(
            self.model, traffic, self._address.protocol, self._binary, self._rows, version, batching
        )
        return Run(
            settings,
            observer.seconds,
            totals.requests,
            totals.errors,
            totals.latency_ms(),
            *totals.times(),
            kept_up=not generator_warnings,
            notices=tuple(notices),
            _server=server,
            name=self.name,
            recording=recording,
            marks=tuple(marks),
            responses=totals.responses if self._streams else None,
            first_response_ms=totals.first_responses.figures() if self._streams else None,
            between_responses_ms=totals.gaps.figures() if self._streams else None,
            steps=steps,
        )

    def _client(self) -> Client:
        return Client(self._endpoint, timeout=min(self._timeout, _LOOKUP_SECONDS))

    def _optional(
        self,
        fetch: Callable[[str, Version], dict[str, Any]],
        member: str | None = None,
        version: Version = None,
    ) -> dict[str, Any]:
        """Ask about the model or an ensemble's member. A server without that extension gives {}."""
        try:
            return fetch(member, version) if member else fetch(self.model, self._version)
        except WorkbenchError:
            return {}

    def _spec(self, traffic: Traffic) -> LoadSpec:
        address, timing, most = self._address, self.timing, MAX_UNANSWERED
        if traffic._replayed:
            timing = replace(timing, warmup=timing.warmup or 0, seconds=timing.seconds or math.inf)
        if address.protocol == "http":
            most = int(min(most, most_connections()))
        return LoadSpec(
            protocol=address.protocol,
            host=address.host,
            port=address.port,
            tls=address.tls,
            payloads=self._payloads,
            traffic=traffic,
            timing=timing,
            timeout=self._timeout,
            most_unanswered=most,
            access=address.access,
            streams=self._streams,
            sequences=self._sequences,
            longest_stream=self._longest_stream,
        )

    def _check(self, final: FinalReport) -> None:
        if final.endless:
            raise ModelError(
                f"'{self.model}' responds, but no stream ended within {self._longest_stream:g} s; "
                "give inputs that get shorter answers, or give the load a longer timeout"
            )
        if final.timed_out:
            raise failures.timed_out(self._address, self._timeout)
        if final.failure:
            error = self._error(final.failure)
            raise type(error)(f"the load ended because every request was failing: {error}")

    def _error(self, failure: Failure) -> WorkbenchError:
        status, body = failure
        if isinstance(status, int):
            return failures.http_error(self._address, status, body)
        if status is None:
            return failures.unreachable(self._address, body.decode())
        return failures.grpc_error(self._address, status, body.decode())
