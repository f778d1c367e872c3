"""Sends one request to a private copy of a model, and compares the answer with its config.

The models that it calls are private copies too. So a trial leaves no trace in any statistics,
cache, log or metric, and changes the state of no model that serves.
"""

import queue
import re
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from time import monotonic

from workbench._base.errors import UnavailableError, WorkbenchError, traceback_of
from workbench._models.backends.base import NoHost
from workbench._models.backends.python.backend import PythonBackend
from workbench._models.loading.options import RuntimeOptions
from workbench._models.loading.planning import Plan
from workbench._server.runtime.ensemble import EnsembleVersion, Route
from workbench._server.runtime.model_version import BackendVersion, ServedVersion
from workbench._server.telemetry import Captures, Statistics, Telemetry, Trace
from workbench._triton.config.contract import Contract
from workbench._triton.config.proto import config_type, copy_of
from workbench._triton.messages import InferRequest, InferResponse
from workbench._triton.tensors import Tensors, datatype_of, format_shape, shape_fits

_SECONDS, _CLOSING_SECONDS = 15, 5
_FRAME = re.compile(r'File ".+", line \d+')


class InconclusiveError(WorkbenchError):
    """The trial shows nothing, and the message says why."""


@dataclass(frozen=True)
class Fault:
    """One thing that went wrong in a trial."""

    message: str
    field: str  # of the config; empty if the request failed as a whole
    identity: object  # equal for the same fault under two configs


def faults_in_trial(
    plan: Plan, inputs: Tensors, route: Route, options: RuntimeOptions
) -> list[Fault]:
    """`route` finds the served models, which are copied if the model calls them."""
    with ExitStack() as copies:
        response = _PrivateCopies(route, options, copies).answer(plan, inputs)
    if error := response.error:
        frames = _FRAME.findall(traceback_of(error))
        return [Fault(str(error), "", (type(error), frames))]
    return list(_output_faults(Contract(plan.source.config), response))


def _output_faults(contract: Contract, response: InferResponse) -> Iterator[Fault]:
    """A model.py's outputs reach clients whatever the config says, so they are compared here."""
    for index, (name, declared) in enumerate(contract.outputs.items()):
        array, path = response.outputs.get(name), f"output[{index}]"
        if array is None:
            # One response of a stream need not hold every output.
            if response.final:
                message = f"the model returns no output named '{name}'"
                yield Fault(message, f"{path}.name", name)
        elif (given := datatype_of(array.dtype)) != declared.datatype:
            message = f"the model returns '{name}' as {config_type(given)}"
            message += f", not {config_type(declared.datatype)}"
            yield Fault(message, f"{path}.data_type", (name, given, declared.datatype))
        elif not shape_fits(array.shape, declared.shape):
            message = f"the model returns '{name}' with shape {format_shape(array.shape)}"
            message += f", not {format_shape(declared.shape)}"
            yield Fault(message, f"{path}.dims", (name, array.ndim, declared.shape))


class _PrivateCopies(NoHost):
    """The server, as the model on trial sees it."""

    def __init__(self, route: Route, options: RuntimeOptions, copies: ExitStack) -> None:
        self._route_served, self._options, self._copies = route, options, copies
        self._python = PythonBackend(self)
        self._called: dict[tuple[str, int | None], ServedVersion] = {}
        self._obstacle = ""

    def answer(self, plan: Plan, inputs: Tensors) -> InferResponse:
        inbox = queue.SimpleQueue[InferResponse]()
        request = InferRequest(plan.source.config.name, None, dict(inputs), streaming=True)
        request.respond = inbox.put
        try:
            self._copy(plan).submit(request)
            response = inbox.get(timeout=_SECONDS)
        except queue.Empty:
            raise InconclusiveError(f"it gave no answer to a sample in {_SECONDS} s") from None
        except WorkbenchError as error:
            response = InferResponse(error=error)
        finally:
            request.cancelled = True
        if self._obstacle:
            raise InconclusiveError(self._obstacle)
        return response

    def route(self, name: str, version: int | None) -> ServedVersion:  # type: ignore[override]
        if (name, version) not in self._called:
            self._called[name, version] = self._copy(self._route_served(name, version).plan)
        return self._called[name, version]

    def submit(self, request: InferRequest) -> None:  # type: ignore[override]
        self.route(request.model, request.version).submit(request)

    def _refuse_control(self, *_: object) -> None:
        self._obstacle = "it loads or unloads other models"
        raise UnavailableError(self._obstacle)

    load = unload = _refuse_control  # type: ignore[assignment]

    def _copy(self, plan: Plan) -> ServedVersion:
        config, telemetry = plan.source.config, Telemetry(Statistics(), Trace(), Captures())
        if config.HasField("sequence_batching"):
            self._obstacle = f"'{config.name}' is a sequence model"
            raise UnavailableError(self._obstacle)
        if plan.backend is None:
            return EnsembleVersion(plan, telemetry, None, self.route)
        alone = copy_of(config)
        if alone.dynamic_batching.max_queue_delay_microseconds:
            alone.dynamic_batching.max_queue_delay_microseconds = 0
        plan = replace(
            plan,
            source=replace(plan.source, config=alone),
            backend=self._python if isinstance(plan.backend, PythonBackend) else plan.backend,
            placements=plan.placements[:1],
        )
        try:
            copy = BackendVersion(plan, telemetry, None, self._options)
        except WorkbenchError as error:  # if the config is the cause, the real load says so too
            self._obstacle = self._obstacle or f"a copy of '{config.name}' did not load: {error}"
            raise
        self._copies.callback(_close, copy)
        return copy


def _close(copy: ServedVersion) -> None:
    deadline = monotonic() + _CLOSING_SECONDS
    copy.close(lambda: monotonic() > deadline)
