"""A served model, and private copies of it that can be measured without disturbing it."""

import hashlib
import threading
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property, partial

from workbench._client import Endpoint
from workbench._config import ModelConfig, parse
from workbench._errors import UnsupportedError
from workbench._frontends import Listen, Listeners, NetworkOptions
from workbench._frontends.settings import LogSettings
from workbench._lab.capture import capture
from workbench._lab.collector import no_full_collections
from workbench._lab.load.declared import Input, ModelInputs
from workbench._lab.load.inputs import Inputs, build_requests
from workbench._lab.load.plan import Inside, Options
from workbench._lab.load.plan import Plan as LoadPlan
from workbench._lab.load.settling import Timing
from workbench._lab.marks import SHARED
from workbench._lab.recording import Recording
from workbench._lab.run import Run
from workbench._lab.simulation.engine import Kind
from workbench._lab.simulation.setups import Setup, Setups
from workbench._lab.traffic import Traffic
from workbench._proxies import Proxy, beside_server
from workbench._runtime import ModelEntry, Runtime, RuntimeOptions, ServedVersion
from workbench._runtime.loader import Loader, explained
from workbench._runtime.planning import Plan
from workbench._tensors import Tensors, to_raw

DISTURBING_REQUESTS = 20  # to the real server, while a private copy is measured
_SHARED = (
    "The server had other traffic during this run, which took time from it. Stop that traffic."
)


class Subject:
    """The newest served version of a model, with its config as it was when this was made."""

    def __init__(
        self,
        runtime: Runtime,
        name: str,
        inputs: Inputs = None,
        shapes: Mapping[str, Sequence[int]] | None = None,
    ) -> None:
        entry = runtime.entry(name)
        with entry.lock:  # or, during a change, the text could be that of the config before
            served, text = runtime.route(name, None), entry.written_text
        _check_supported(served)
        self.name = name
        self.config = served.config
        self._served = served.plan
        self._runtime = runtime
        self._folder = runtime.folder(name)
        self.setups = Setups(text, self._complete)
        declared = _declared(served)
        self.requests = build_requests(declared, inputs, shapes)
        variable = [port.name for port in declared.inputs.values() if -1 in port.dims]
        ragged = {port.name for port in served.contract.inputs.values() if port.ragged}
        self.kinds: list[Kind] = [
            (
                declared.rows(request),
                tuple((n, request[n].shape[1:]) for n in variable if n in request.keys() - ragged),
                0,
            )
            for request in self.requests
        ]

    @cached_property
    def identity(self) -> Hashable:
        """Stays the same while only the batching changes, so measurements remain good."""
        config = ModelConfig()
        config.CopyFrom(self.config)
        config.max_batch_size = min(config.max_batch_size, 1)
        for field in ("dynamic_batching", "instance_group", "version_policy"):
            config.ClearField(field)
        source = self._served.source
        return (
            source.folder,
            source.version,
            source.fingerprint,
            config.SerializeToString(deterministic=True),
            frozenset(placement.gpu for placement in self._served.placements),
            _digest(self.requests),
        )

    @property
    def threads(self) -> int:
        """That each served instance may use."""
        return self._served.placements[0].threads

    def collections_held(self) -> AbstractContextManager[None]:
        """For a simulation. If the server is in another process, this one is left alone."""
        runtime = self._runtime
        return nullcontext() if isinstance(runtime, Proxy) else no_full_collections(runtime)

    def requests_served(self) -> int:
        """By the whole of its server."""
        serving = [each for entry in self._runtime.serving() for each in entry.served.values()]
        return sum(version.statistics.totals().successes for version in serving)

    @beside_server
    def loader(self) -> Loader:
        # The server's backends, because only they hold the functions that a notebook added.
        runtime = self._runtime
        return Loader(runtime.backends, runtime.options, runtime.route)

    @beside_server
    def plan(self, text: str) -> Plan:
        with explained(self._folder, text):
            written = parse(text)
            written.version_policy.specific.versions[:] = [self._served.source.version]
            written.ClearField("response_cache")  # a load repeats its inputs
            return self.loader().plan(self._folder, written)[0]

    @beside_server
    @contextmanager
    def rig(self) -> Iterator["Rig"]:
        with ExitStack() as stack:
            runtime = Runtime([], RuntimeOptions(drain_seconds=5))
            runtime.start()
            stack.callback(runtime.stop)
            network = NetworkOptions(Listen(0), None, None, max_input_bytes=1 << 30)
            listeners = Listeners(runtime, network, LogSettings())
            stack.callback(listeners.stop)
            yield Rig(self, runtime.entry(self.name), Endpoint(listeners.urls["HTTP"], None))

    def _complete(self, text: str) -> Setup:
        plan = self.plan(text)
        return Setup(text, plan.source.config, len(plan.placements))


class Rig:
    """A private server. It reads the model's files and keeps its configs in memory."""

    def __init__(self, subject: Subject, entry: ModelEntry, endpoint: Endpoint) -> None:
        self.entry = entry
        self._subject = subject
        self._endpoint = endpoint
        self._loader = subject.loader()

    def measure(
        self,
        setup: Setup,
        traffic: Traffic,
        timing: Timing,
        stopping: threading.Event,
    ) -> Run:
        subject = self._subject
        self._loader.swap(self.entry, [subject.plan(setup.text)])
        self._loader.wait_until_drained()
        options: Options = {"inputs": subject.requests, "warmup": timing.warmup}
        inside = Inside(self._record, partial(no_full_collections, self.entry))
        load = LoadPlan(self._endpoint, subject.name, timing, options, inside)
        load.check(traffic)
        before = subject.requests_served()
        run = load.measure(traffic, stopping, lambda report: None)
        if subject.requests_served() - before > DISTURBING_REQUESTS:
            return replace(run, marks=(*run.marks, SHARED), notices=(_SHARED, *run.notices))
        return run

    def _record(self, since_ns: int, encoding: str) -> Recording:
        history = self.entry.trace.history()
        return capture(self.entry.name, history, since_ns=since_ns, encoding=encoding)


def _digest(requests: Sequence[Tensors]) -> bytes:
    """Of the values too, since a model's time can depend on them."""
    digest = hashlib.sha256()
    for request in requests:
        for name, array in request.items():
            digest.update(repr((name, array.shape)).encode())
            digest.update(to_raw(array))
    return digest.digest()


def _check_supported(served: ServedVersion) -> None:
    config = served.config
    if config.HasField("ensemble_scheduling"):
        members = ", ".join(dict.fromkeys(s.model_name for s in config.ensemble_scheduling.step))
        raise UnsupportedError(
            f"'{config.name}' is an ensemble and forms no batches itself; "
            f"try one of its models: {members}"
        )
    if served.decoupled or config.HasField("sequence_batching"):
        raise UnsupportedError(
            f"'{config.name}' {'streams its responses' if served.decoupled else 'takes sequences'}"
            ", and the simulator knows only single requests that have one response"
        )


def _declared(served: ServedVersion) -> ModelInputs:
    contract = served.contract
    batches = contract.max_batch_size > 0
    inputs = {
        name: Input(name, port.datatype, port.shape[batches:], port.optional)
        for name, port in contract.inputs.items()
    }
    return ModelInputs(contract.model, inputs, batches, contract.max_batch_size)
