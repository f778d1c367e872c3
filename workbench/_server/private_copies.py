"""Copies of a served model that can be timed or tried without disturbing it."""

import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from copy import copy
from dataclasses import replace
from functools import partial
from queue import Empty, SimpleQueue

from workbench._base.cpus import own_seconds
from workbench._base.errors import ModelError, with_panel_text
from workbench._base.interrupts import uninterrupted
from workbench._models.loading.fallbacks import build_or_fall_back
from workbench._models.loading.instances import build_instances, close_instances, execute
from workbench._models.loading.options import RuntimeOptions
from workbench._models.loading.pipeline_steps import step_names
from workbench._models.loading.planning import Plan
from workbench._models.loading.warmup import unanswered
from workbench._server.frontends.listeners import Listeners
from workbench._server.frontends.operations import LogSettings
from workbench._server.results import BatchTimes
from workbench._server.runtime.ensemble import EnsembleVersion, FollowedRequest, fit_batch_axis
from workbench._server.runtime.loader import Loader
from workbench._server.runtime.model_version import ServedVersion
from workbench._server.runtime.runtime import Runtime
from workbench._triton.config.contract import Contract
from workbench._triton.messages import InferRequest, InferResponse
from workbench._triton.network import Listen, NetworkOptions
from workbench._triton.tensors import Tensors

_LONGEST_STREAM_SECONDS = 60


class _PrivateRuntime:
    """A second runtime, to which private Python models make their calls.

    A model that is called is copied from the main server the first time.
    """

    def __init__(self, main: Runtime) -> None:
        self._main, self._copying = main, defaultdict[str, threading.Lock](threading.Lock)
        self.load, self.unload = main.load, main.unload
        self.runtime = Runtime([], RuntimeOptions(drain_seconds=5))
        # With the main server's backends, because only they hold the functions that were added.
        self._loader = Loader(main.backends, main.options, self.route)
        self._python = copy(main.backends.python)
        self._python.host = self
        self.runtime.start()

    def own(self, plan: Plan) -> Plan:
        is_python = plan.backend is self._main.backends.python
        return replace(plan, backend=self._python) if is_python else plan

    def serve(self, plans: Sequence[Plan]) -> None:
        entry = self.runtime.entry(plans[0].source.config.name)
        self._loader.swap(entry, list(map(self.own, plans)))
        self._loader.wait_until_drained()

    def names(self) -> frozenset[str]:
        return frozenset(entry.name for entry in self.runtime.serving())

    def route(self, name: str, version: int | None) -> ServedVersion:
        if not self.runtime.entry(name).served:
            self._main.route(name, version)
            with self._copying[name]:
                if not self.runtime.entry(name).served:
                    self.serve([each.plan for each in self._main.entry(name).served.values()])
        return self.runtime.route(name, version)

    def submit(self, request: InferRequest) -> None:
        self.route(request.model, request.version)
        self.runtime.submit(request)


class PrivateInstances:
    """Instances with no scheduler or network around them."""

    def __init__(self, main: Runtime, plan: Plan, count: int) -> None:
        self._source, self._contract = plan.source, Contract(plan.source.config)
        with ExitStack() as stack:
            self._called = called = _PrivateRuntime(main)
            stack.callback(called.runtime.stop)
            _, self._built = build_or_fall_back(
                called.own(plan), lambda each: build_instances(each, each.placements[:count])
            )
            stack.callback(close_instances, self._built)
            self.close = stack.pop_all().close

    def run(self, inputs: Tensors) -> Tensors:
        (response,), _, _ = execute(self._built[0].instance, [self._request(inputs)])
        assert response
        if response.error:
            raise response.error
        return response.outputs

    def time(
        self, instance: int, batches: Sequence[Sequence[Tensors]], rounds: int, seconds: float
    ) -> BatchTimes:
        """Run each batch in turn, for at least that many rounds and that many seconds."""
        samples: list[list[tuple[int, int]]] = [[] for _ in batches]
        cpu, began = own_seconds(), time.perf_counter()
        while len(samples[0]) < rounds or time.perf_counter() < began + seconds:
            for batch, times in zip(batches, samples, strict=True):
                times.append(self._time(instance, list(map(self._request, batch))))
        elapsed = time.perf_counter() - began
        return BatchTimes(samples, elapsed, own_seconds() - cpu, self._called.names())

    def _time(self, instance: int, requests: list[InferRequest]) -> tuple[int, int]:
        began = time.perf_counter_ns()
        responses, executing, splitting = execute(self._built[instance].instance, requests)
        ended = time.perf_counter_ns()
        if error := next((each.error for each in responses if each and each.error), None):
            raise _failed(self._contract.model, f"a batch of {len(requests)}", error)
        return ended - began, splitting - executing

    def _request(self, inputs: Tensors) -> InferRequest:
        request = unanswered(self._source, dict(inputs))
        self._contract.accept(request)
        return request


class PrivateServer:
    """A second server on a free HTTP port, for one model or ensemble. Configs stay in memory."""

    def __init__(self, main: Runtime) -> None:
        with ExitStack() as stack:
            self._private = _PrivateRuntime(main)
            self.runtime = runtime = self._private.runtime
            self.names = self._private.names
            stack.callback(runtime.stop)
            network = NetworkOptions(Listen(0), None, None, max_input_bytes=1 << 30)
            listeners = Listeners(runtime, network, LogSettings())
            stack.callback(listeners.stop)
            self.url = listeners.urls["HTTP"]
            self.close = stack.pop_all().close

    def serve(self, plan: Plan) -> None:
        self._private.serve([plan])

    def response_times(
        self, model: str, inputs: Sequence[Tensors], most: int | None
    ) -> list[list[int]]:
        """Send these at once. Gives the nanoseconds to each one's responses, up to `most`."""
        inbox = SimpleQueue[tuple[int, InferResponse, int]]()

        def receive(index: int, response: InferResponse) -> None:
            inbox.put((index, response, time.perf_counter_ns()))

        requests = [InferRequest(model, None, dict(each), streaming=True) for each in inputs]
        times: list[list[int]] = [[] for _ in requests]
        began, running = time.perf_counter_ns(), len(requests)
        try:
            for index, request in enumerate(requests):
                request.respond = partial(receive, index)
                uninterrupted(self.runtime.submit, request)
            while running:
                left = _LONGEST_STREAM_SECONDS - (time.perf_counter_ns() - began) / 1e9
                if left < 0:
                    raise Empty
                index, response, at = inbox.get(timeout=left)
                running -= response.final
                if requests[index].cancelled:
                    continue
                if response.error:
                    raise _failed(model, "a request", response.error)
                if response.outputs:
                    times[index].append(at - began)
                    requests[index].cancelled = len(times[index]) == most
        except Empty:
            raise ModelError(
                f"cannot time '{model}', because a stream did not end within "
                f"{_LONGEST_STREAM_SECONDS} seconds; give inputs that get shorter answers"
            ) from None
        finally:
            for request in requests:
                request.cancelled = True
        return times

    def step_inputs(self, ensemble: str, inputs: Tensors) -> dict[str, Tensors]:
        """What each step is sent when the ensemble gets these inputs, by the step's name."""
        request, inbox = FollowedRequest(ensemble, None, dict(inputs)), SimpleQueue[InferResponse]()
        request.respond = inbox.put
        uninterrupted(self.runtime.submit, request)
        if error := inbox.get().error:
            raise _failed(ensemble, "a request", error)
        found: dict[str, Tensors] = {}
        names = step_names([step.model for step in request.steps])
        for name, step, visit in zip(names, request.steps, request.visited(), strict=True):
            if visit is None:
                continue
            member = self.runtime.route(step.model, step.version)
            expected = member.contract.inputs
            given = {n: fit_batch_axis(a, expected.get(n)) for n, a in visit.inputs.items()}
            if isinstance(member, EnsembleVersion):
                found |= {f"{name}/{n}": t for n, t in self.step_inputs(step.model, given).items()}
            else:
                found[name] = given
        return found


def _failed(model: str, what: str, error: Exception) -> ModelError:
    cause = f"cannot time '{model}', because {what} failed: {error}"
    hint = "If made-up inputs do not suit it, give real ones as inputs="
    return with_panel_text(ModelError(f"{cause}\n{hint}"), cause)
