"""Copies of a served model that can be timed or tried without disturbing it."""

import time
from collections.abc import Sequence
from contextlib import ExitStack

from workbench._base.cpus import own_seconds
from workbench._base.errors import ModelError
from workbench._models.loading.instances import build_instances, close_instances, execute
from workbench._models.loading.options import RuntimeOptions
from workbench._models.loading.planning import Plan
from workbench._models.loading.warmup import unanswered
from workbench._server.frontends.listeners import Listeners
from workbench._server.frontends.operations import LogSettings
from workbench._server.results import BatchTimes
from workbench._server.runtime.loader import Loader
from workbench._server.runtime.runtime import Runtime
from workbench._triton.config.contract import Contract
from workbench._triton.messages import InferRequest
from workbench._triton.network import Listen, NetworkOptions
from workbench._triton.tensors import Tensors


class PrivateInstances:
    """Instances with no scheduler or network around them."""

    def __init__(self, plan: Plan, count: int) -> None:
        self._source, self._contract = plan.source, Contract(plan.source.config)
        self._built = build_instances(plan, plan.placements[:count])

    def run(self, inputs: Tensors) -> Tensors:
        (response,), _, _ = execute(self._built[0].instance, [self._request(inputs)])
        assert response
        if response.error:
            raise response.error
        return response.outputs

    def time(
        self, instance: int, row: Tensors, sizes: Sequence[int], rounds: int, seconds: float
    ) -> BatchTimes:
        """Run each size in turn, for at least that many rounds and that many seconds."""
        samples: dict[int, list[tuple[int, int]]] = {size: [] for size in sizes}
        cpu, began = own_seconds(), time.perf_counter()
        while len(samples[sizes[0]]) < rounds or time.perf_counter() < began + seconds:
            for size, times in samples.items():
                times.append(self._time(instance, [self._request(row) for _ in range(size)]))
        elapsed = time.perf_counter() - began
        return BatchTimes(samples, elapsed, own_seconds() - cpu)

    def close(self) -> None:
        close_instances(self._built)

    def _time(self, instance: int, requests: list[InferRequest]) -> tuple[int, int]:
        began = time.perf_counter_ns()
        responses, executing, splitting = execute(self._built[instance].instance, requests)
        ended = time.perf_counter_ns()
        if error := next((each.error for each in responses if each and each.error), None):
            raise ModelError(
                f"cannot time '{self._contract.model}', because a batch of {len(requests)} failed: "
                f"{error}\nIf made-up inputs do not suit it, give real ones as inputs="
            )
        return ended - began, splitting - executing

    def _request(self, inputs: Tensors) -> InferRequest:
        request = unanswered(self._source, dict(inputs))
        self._contract.accept(request)
        return request


class PrivateServer:
    """A second server for one model, on a free HTTP port. Its configs stay in memory."""

    def __init__(self, name: str, loader: Loader) -> None:
        self._loader = loader
        with ExitStack() as stack:
            runtime = Runtime([], RuntimeOptions(drain_seconds=5))
            runtime.start()
            stack.callback(runtime.stop)
            network = NetworkOptions(Listen(0), None, None, max_input_bytes=1 << 30)
            listeners = Listeners(runtime, network, LogSettings())
            stack.callback(listeners.stop)
            self.entry, self.url = runtime.entry(name), listeners.urls["HTTP"]
            self.close = stack.pop_all().close

    def serve(self, plan: Plan) -> None:
        self._loader.swap(self.entry, [plan])
        self._loader.wait_until_drained()
