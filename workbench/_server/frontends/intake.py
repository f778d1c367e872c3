"""Holds the requests of one turn of a front end's thread, and submits them together at its end.

Submitted one by one, each would wake an instance's thread to compete for the GIL.
"""

from asyncio import AbstractEventLoop
from collections.abc import Callable
from time import perf_counter_ns

from workbench._server.runtime import cpu_affinity
from workbench._server.runtime.runtime import Runtime
from workbench._triton.messages import InferRequest

_LONGEST_HOLD_NS = 2_000_000  # large requests make a long turn, with the instances idle
Refuse = Callable[[Exception], None]


class Intake:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self.held: list[tuple[InferRequest, Refuse]] = []
        self.due_ns = 0  # the front end ends its turn by then

    def hold(self, request: InferRequest, refuse: Refuse) -> bool:
        """True for the first request of a turn."""
        self.held.append((request, refuse))
        if len(self.held) > 1:
            return False
        now = perf_counter_ns()
        self.due_ns = now + _LONGEST_HOLD_NS
        if self._runtime.options.pin_cpus:
            cpu_affinity.pin_to_shared_core(now)
        return True

    def hold_on(self, loop: AbstractEventLoop, request: InferRequest, refuse: Refuse) -> None:
        """As `hold`, for the thread of an event loop, which then submits them."""
        if self.hold(request, refuse):
            loop.call_soon(self.submit)
        elif perf_counter_ns() > self.due_ns:
            self.submit()

    def submit(self) -> None:
        held, self.held = self.held, []
        for request, refuse in held:
            try:
                self._runtime.submit(request)
            except Exception as error:
                refuse(error)
                request.forget_sender()
