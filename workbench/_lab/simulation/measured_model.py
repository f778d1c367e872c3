"""A served model, and private copies of it that can be measured without disturbing it."""

import hashlib
import threading
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property

from workbench._base.collector import no_full_collections
from workbench._base.errors import UnsupportedError
from workbench._lab.figures import SHARED
from workbench._lab.load.inputs import Inputs, build_requests, rows_in
from workbench._lab.load.runner import LoadRunner, LocalServer, Options
from workbench._lab.load.settling import LoadTiming
from workbench._lab.run import Run
from workbench._lab.simulation.scenarios import BaseConfig, ConfigVariant, RequestSpec
from workbench._lab.traffic import Traffic
from workbench._server import ServedModel, ServerCore
from workbench._triton.client import Endpoint
from workbench._triton.config.proto import copy_of
from workbench._triton.tensors import Tensors, to_raw

DISTURBING_REQUESTS = 20  # to the real server, while a private copy is measured
_SHARED = (
    "The server had other traffic during this run, which took time from it. Stop that traffic."
)


class MeasuredModel:
    """The newest served version of a model, with its config as it was when this was made."""

    def __init__(
        self,
        core: ServerCore,
        name: str,
        inputs: Inputs = None,
        shapes: Mapping[str, Sequence[int]] | None = None,
    ) -> None:
        served, text = core.served_with_text(name)
        _check_supported(served)
        self.name = name
        self.config = served.config
        self.version = served.version
        self.core = core
        self._served = served
        self.base_config = BaseConfig(text, self._complete)
        contract = served.contract
        self.requests = build_requests(contract, inputs, shapes)
        variable = [each.name for each in contract.inputs.values() if -1 in each.dims]
        ragged = {each.name for each in contract.inputs.values() if each.ragged}
        self.request_specs: list[RequestSpec] = [
            (
                rows_in(contract, request),
                tuple((n, request[n].shape[1:]) for n in variable if n in request.keys() - ragged),
                0,
            )
            for request in self.requests
        ]

    @cached_property
    def identity(self) -> Hashable:
        """Stays the same while only the batching changes, so measurements remain good."""
        config = copy_of(self.config)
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
        """How many threads each served instance may use."""
        return self._served.placements[0].threads

    def without_full_gc(self) -> AbstractContextManager[None]:
        """Hold off full garbage collections during a simulation, if they would pause the server."""
        return no_full_collections() if isinstance(self.core, ServerCore) else nullcontext()

    def plan(self, text: str) -> ServedModel:
        return self.core.plan(self.name, self.version, text)

    @contextmanager
    def open_private_server(self) -> Iterator["PrivateServer"]:
        handle, url = self.core.open_private_server(self.name)
        try:
            yield PrivateServer(self, handle, Endpoint(url, None))
        finally:
            self.core.close(handle)

    def _complete(self, text: str) -> ConfigVariant:
        plan = self.plan(text)
        return ConfigVariant(text, plan.config, len(plan.placements))


class PrivateServer:
    """A server for measurements. It reads the model's files and keeps its configs in memory."""

    def __init__(self, model: MeasuredModel, handle: int, endpoint: Endpoint) -> None:
        self._model, self._handle, self._endpoint = model, handle, endpoint

    def measure(
        self,
        variant: ConfigVariant,
        traffic: Traffic,
        timing: LoadTiming,
        stopping: threading.Event,
    ) -> Run:
        model, core = self._model, self._model.core
        core.serve_privately(self._handle, model.name, model.version, variant.text)
        options: Options = {"inputs": model.requests, "warmup": timing.warmup}
        local = LocalServer(core, model.name, self._handle)
        load = LoadRunner(self._endpoint, model.name, timing, options, local)
        load.check(traffic)
        before = core.requests_served()
        run = load.measure(traffic, stopping, lambda report: None)
        if core.requests_served() - before > DISTURBING_REQUESTS:
            return replace(run, marks=(*run.marks, SHARED), notices=(_SHARED, *run.notices))
        return run


def _digest(requests: Sequence[Tensors]) -> bytes:
    """A hash of the shapes and the values, since a model's time can depend on both."""
    digest = hashlib.sha256()
    for request in requests:
        for name, array in request.items():
            digest.update(repr((name, array.shape)).encode())
            digest.update(to_raw(array))
    return digest.digest()


def _check_supported(served: ServedModel) -> None:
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
