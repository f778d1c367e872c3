"""A served model, and private copies of it that can be measured without disturbing it."""

import hashlib
import math
import random
import threading
import time
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import Any

from workbench._base.collector import no_full_collections
from workbench._base.errors import CancelledError, UnsupportedError, WorkbenchError
from workbench._lab.figures import SHARED
from workbench._lab.load.inputs import Inputs, build_requests, rows_in, size_notices
from workbench._lab.load.process import GeneratorProcess
from workbench._lab.load.runner import LoadRunner, LocalServer, Options
from workbench._lab.load.settling import LoadTiming
from workbench._lab.run import Run
from workbench._lab.simulation.scenarios import BaseConfig, ConfigVariant, RequestSpec, length_of
from workbench._lab.traffic import Traffic
from workbench._models.loading.pipeline_steps import pipeline_steps
from workbench._server import ServedModel, ServerCore
from workbench._triton.client import Endpoint
from workbench._triton.config import ModelConfig, set_field
from workbench._triton.config.proto import copy_of
from workbench._triton.tensors import Tensors, to_raw

DISTURBING_REQUESTS = 20  # to the real server, while a private copy is measured
_FOLLOWED_INPUTS, _FOLLOWING_SECONDS = 200, 3
_SHARED = (
    "The server had other traffic during this run, which took time from it. Stop that traffic."
)
_OVERLAP = (
    "Another private copy was being measured at the same time, which took time from this run. "
    "Wait for the result() of one measurement before you start the next."
)
_last_timed: dict[int, float] = {}  # by thread; infinite while it has a private copy


@contextmanager
def timing_a_copy() -> Iterator[None]:
    _last_timed[threading.get_ident()] = math.inf
    try:
        yield
    finally:
        _last_timed[threading.get_ident()] = time.monotonic()


def others_timed_since(began: float) -> bool:
    """Whether another thread did. The servers of one process share its cores."""
    own = threading.get_ident()
    return any(at > began for thread, at in _last_timed.copy().items() if thread != own)


class MeasuredModel:
    """A served version of a model, with its config as it was when this was made.

    An ensemble has `steps`, and `members` by name, nested ensembles among them. A member has no
    requests until it is `given` those that reach it.
    """

    def __init__(
        self,
        core: ServerCore,
        served: ServedModel,
        text: str,
        requests: Sequence[Tensors] = (),
        notices: Sequence[str] = (),
    ) -> None:
        _check_supported(served)
        self.name: str = served.config.name
        self.config = served.config
        self.version = served.version
        self.core = core
        self._served = served
        self.requests, self.notices = list(requests), notices
        self.request_specs = [self.spec_of(request) for request in requests]
        self.members: dict[str, MeasuredModel] = {}
        self.steps = pipeline_steps(served.config, self._add_member)
        bases = {step.model: self.members[step.model].base_config for step in self.steps}
        self.base_config: BaseConfig = BaseConfig(text, self._complete, bases, served.decoupled)

    @classmethod
    def of(
        cls,
        core: ServerCore,
        name: str,
        inputs: Inputs = None,
        shapes: Mapping[str, Sequence[int]] | None = None,
    ) -> "MeasuredModel":
        """The newest version, with the requests that a load would send."""
        served, text = core.served_with_text(name)
        requests = build_requests(served.contract, inputs, shapes)
        return cls(core, served, text, requests, size_notices(served.contract, inputs, shapes))

    def given(self, requests: Sequence[Tensors]) -> "MeasuredModel":
        """The same model and configs, with other requests."""
        other = copy(self)
        other.__dict__.pop("identity", None)
        other.requests, other.request_specs = list(requests), list(map(self.spec_of, requests))
        return other

    def without_queue_limits(self) -> "MeasuredModel":
        """For timing. Requests that are turned away would spoil it, or leave nothing to time."""
        other, text = copy(self), self.base_config.text
        for field in ("default_queue_policy", "priority_queue_policy"):
            text = set_field(text, f"dynamic_batching.{field}", None)
        other.members = {name: each.without_queue_limits() for name, each in self.members.items()}
        bases = {name: other.members[name].base_config for name in self.base_config.steps}
        other.base_config = replace(self.base_config, text=text, steps=bases)
        return other

    def spec_of(self, request: Tensors) -> RequestSpec:
        contract = self._served.contract
        rows = rows_in(contract, request)
        shapes = {name: array.shape[contract.batched :] for name, array in request.items()}
        key = tuple(
            (name, shapes[name])
            for name, each in contract.inputs.items()
            if name in shapes and -1 in each.dims and not each.ragged
        )
        text = sum(len(each) for a in request.values() if a.dtype == object for each in a.flat)
        return rows, key, 0, length_of(self.config, shapes) or text // rows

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
            tuple(member.identity for member in self.members.values()),
        )

    @property
    def threads(self) -> int:
        """How many threads each served instance may use."""
        return self._served.placements[0].threads

    def others(self) -> dict[str, object]:
        """The state of each model outside this one. Which of them it calls shows only later."""
        names = {status.name for status in self.core.statuses()} - {self.name, *self.members}
        return {name: self._state_of(name) for name in names}

    def have_changed(self, others: Mapping[str, object]) -> bool:
        return any(self._state_of(name) != state for name, state in others.items())

    def _state_of(self, name: str) -> object:
        try:
            served = self.core.served(name)
        except WorkbenchError:  # it is not served
            return None
        return served.version, served.config, served.source.fingerprint

    def has_other_files(self) -> bool:
        """Whether a private copy would now load other files than those that were served."""
        return any(
            each.plan(each.base_config.text).source.fingerprint != each._served.source.fingerprint
            for each in (self, *self.members.values())
        )

    def no_waiting(self, instances: int) -> dict[str, Any]:
        """Settings under which a request waits only for a free instance."""
        batching = {"max_queue_delay_microseconds": 0, "preferred_batch_size": []}
        return {"instance_count": instances} | (batching if self.config.max_batch_size else {})

    def without_full_gc(self) -> AbstractContextManager[None]:
        """Hold off full garbage collections during a simulation, if they would pause the server."""
        return no_full_collections() if isinstance(self.core, ServerCore) else nullcontext()

    def plan(self, text: str) -> ServedModel:
        return self.core.plan(self.name, self.version, text)

    @contextmanager
    def open_private_server(self) -> Iterator["PrivateServer"]:
        handle, url = self.core.open_private_server()
        try:
            with timing_a_copy(), closing(GeneratorProcess()) as generator:
                yield PrivateServer(self, handle, Endpoint(url, None), generator)
        finally:
            self.core.close(handle)

    def _complete(self, text: str) -> ConfigVariant:
        plan = self.plan(text)
        return ConfigVariant(text, plan.config, max(1, len(plan.placements)))

    def _add_member(self, name: str, version: int | None) -> ModelConfig:
        served = self.core.served(name, version)
        if name not in self.members:
            self.members[name] = MeasuredModel(
                self.core, served, self.core.served_with_text(name)[1]
            )
        if self.members[name].version != served.version:
            raise UnsupportedError(
                f"'{self.name}' uses two versions of '{name}', and the simulator takes only one"
            )
        return served.config


class PrivateServer:
    """A server for measurements. It reads the model's files and keeps its configs in memory."""

    def __init__(
        self, model: MeasuredModel, handle: int, endpoint: Endpoint, generator: GeneratorProcess
    ) -> None:
        self._model, self._handle, self._endpoint = model, handle, endpoint
        self._generator = generator
        self._may_lack_callees = any(
            each.config.backend == "python" for each in (model, *model.members.values())
        )

    def serve(self, variant: ConfigVariant) -> None:
        # A nested ensemble is listed before its members, and needs them only to answer.
        for model in (*self._model.members.values(), self._model):
            own = variant if model is self._model else variant.steps.get(model.name)
            text = (own or model.base_config).text
            model.core.serve_privately(self._handle, model.name, model.version, text)
        if self._may_lack_callees:  # the first call to a model loads its copy
            self._may_lack_callees = False
            self.response_times(self._model.requests[:1], 1)

    def callees(self) -> frozenset[str]:
        return self._model.core.served_privately(self._handle) - {self._model.name}

    def response_times(self, requests: Sequence[Tensors], most: int | None) -> list[list[int]]:
        return self._model.core.response_times(self._handle, self._model.name, requests, most)

    def follow_inputs(self, stopping: threading.Event) -> dict[int, dict[str, Tensors]]:
        """What each step of an ensemble gets for a sample of its inputs, by their positions."""
        model, found = self._model, dict[int, dict[str, Tensors]]()
        deadline, count = time.monotonic() + _FOLLOWING_SECONDS, len(model.requests)
        for index in random.Random(0).sample(range(count), min(count, _FOLLOWED_INPUTS)):
            if stopping.is_set():
                raise CancelledError("the measurement was stopped")
            found[index] = model.core.step_inputs(self._handle, model.name, model.requests[index])
            if time.monotonic() > deadline:
                break
        return dict(sorted(found.items()))

    def measure(
        self,
        variant: ConfigVariant,
        traffic: Traffic,
        timing: LoadTiming,
        stopping: threading.Event,
    ) -> Run:
        model, core = self._model, self._model.core
        self.serve(variant)
        options: Options = {"inputs": model.requests, "warmup": timing.warmup}
        local = LocalServer(core, model.name, self._handle)
        load = LoadRunner(self._endpoint, model.name, timing, options, local)
        load.check(traffic)
        before, began = core.requests_served(), time.monotonic()
        run = load.measure(traffic, stopping, lambda report: None, self._generator)
        had_traffic = core.requests_served() - before > DISTURBING_REQUESTS
        if had_traffic or others_timed_since(began):
            why = _SHARED if had_traffic else _OVERLAP
            return replace(run, marks=(*run.marks, SHARED), notices=(why, *run.notices))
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
    sequences = config.sequence_batching
    if config.HasField("sequence_batching") and not sequences.iterative_sequence:
        why = "takes sequences, and the simulator knows only requests that stand alone"
    elif sequences.iterative_sequence and not served.decoupled:
        why = (
            "sends one response after all its iterations, so they cannot be timed; give their "
            "cost as a CostCurve, and call its simulate with output_lengths"
        )
    elif served.decoupled and served.steps:
        why = (
            "is an ensemble that streams, which the simulator does not know; try one of its models"
        )
    else:
        return
    raise UnsupportedError(f"'{config.name}' {why}")
