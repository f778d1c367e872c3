"""A served model, and private copies of it that can be measured without disturbing it."""

import threading
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

from workbench._client import Endpoint
from workbench._config import ModelConfig, parse
from workbench._errors import UnsupportedError
from workbench._frontends import Listen, Listeners, NetworkOptions
from workbench._frontends.settings import LogSettings
from workbench._lab.capture import capture
from workbench._lab.load.declared import Input, ModelInputs
from workbench._lab.load.inputs import Inputs, build_requests
from workbench._lab.load.plan import Options
from workbench._lab.load.plan import Plan as LoadPlan
from workbench._lab.recording import Recording
from workbench._lab.run import Run
from workbench._lab.simulation.engine import Kind
from workbench._lab.simulation.setups import Setup, Setups
from workbench._lab.traffic import Traffic
from workbench._proxies import beside_server
from workbench._runtime import ModelEntry, Runtime, RuntimeOptions, ServedVersion
from workbench._runtime.loader import Loader, explained
from workbench._runtime.planning import Plan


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

    @property
    def identity(self) -> Hashable:
        """Stays the same while only the batching changes, so measurements remain good."""
        config = ModelConfig()
        config.CopyFrom(self.config)
        config.max_batch_size = min(config.max_batch_size, 1)
        for field in ("dynamic_batching", "instance_group", "version_policy"):
            config.ClearField(field)
        source = self._served.source
        return (
            source.version,
            source.fingerprint,
            config.SerializeToString(deterministic=True),
            frozenset(placement.gpu for placement in self._served.placements),
            tuple((name, array.shape) for name, array in self.requests[0].items()),
        )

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
        seconds: float | None,
        stopping: threading.Event,
        warmup: float | None = None,
    ) -> Run:
        subject = self._subject
        self._loader.swap(self.entry, [subject.plan(setup.text)])
        self._loader.wait_until_drained()
        options: Options = {"inputs": subject.requests, "warmup": warmup}
        load = LoadPlan(self._endpoint, subject.name, seconds, options, self._record)
        return load.measure(traffic, stopping, lambda report: None)

    def _record(self, since_ns: int, encoding: str) -> Recording:
        history = self.entry.trace.history()
        return capture(self.entry.name, history, since_ns=since_ns, encoding=encoding)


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
