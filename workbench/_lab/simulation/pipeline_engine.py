"""The engine for an ensemble: a real `Batcher` for each model, joined as the graph says.

The event loop and the client are those of a single model. Instances are numbered through all the
models, so that the engine sees one policy and one device.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle
from operator import attrgetter
from typing import Any

from workbench._base.cpus import core_count
from workbench._lab.simulation.engine import (
    BatchSpeed,
    BatchTiming,
    Device,
    Engine,
    Execution,
    ModelCosts,
    Overheads,
    SimulatedRequest,
)
from workbench._lab.simulation.scenarios import ConfigVariant, RequestSpec
from workbench._models.loading.pipeline_steps import PipelineStep
from workbench._server.scheduling import NEVER, Action, Batch, Batcher, Reason


@dataclass(frozen=True)
class PipelineCosts:
    """An ensemble's graph, and what its models cost."""

    steps: Sequence[PipelineStep]
    models: Mapping[str, ModelCosts]
    # For each input of the ensemble, the request that each step gets. They are sent in turn.
    journeys: Sequence[Sequence[RequestSpec]]

    def of(self, model: str) -> ModelCosts:
        """A model on which no output depends never runs, and so was not timed."""
        return self.models.get(model) or ModelCosts({1: BatchTiming({1: 0})})

    def cores_needed(self, variant: ConfigVariant) -> float:
        """How many cores the instances keep busy when all of them run."""
        return sum(
            step.instances * self.of(name).timing(step.instances).cores
            for name, step in variant.steps.items()
        )


class _Journey:
    """How far a request to the ensemble has come."""

    __slots__ = ("failed", "request", "specs", "unfinished", "waits")

    def __init__(
        self, request: SimulatedRequest, specs: Sequence[RequestSpec], waits: list[int]
    ) -> None:
        self.request, self.specs = request, specs
        self.waits = waits  # for each step, how many of those before it have not ended
        self.unfinished, self.failed = len(waits), False


class StepRequest(SimulatedRequest):
    __slots__ = ("journey", "step")
    journey: _Journey
    step: int


class _Batchers:
    """The models' batchers as one policy, at which requests to the ensemble arrive."""

    next_instance, waiting = None, 0  # which the engine does not read

    def __init__(self, variant: ConfigVariant, costs: PipelineCosts, owners: list[str]) -> None:
        models, steps = variant.steps, costs.steps
        self._batchers = {name: Batcher[Any](each.batching) for name, each in models.items()}
        self._of_instance = [self._batchers[name] for name in owners]
        self._of_step = [self._batchers[step.model] for step in steps]
        self._waits = [len(step.after) for step in steps]
        self._next = [[n for n, s in enumerate(steps) if step.name in s.after] for step in steps]
        self._journeys = cycle(
            [models[step.model].as_queued(spec) for step, spec in zip(steps, specs, strict=True)]
            for specs in costs.journeys
        )

    @property
    def wake_ns(self) -> int:
        return min([each.wake_ns for each in self._of_step])

    @property
    def expiry_ns(self) -> int:
        return min([each.expiry_ns for each in self._of_step])

    def arrive(self, request: SimulatedRequest, now: int) -> list[Action[Any]]:
        journey = _Journey(request, next(self._journeys), self._waits.copy())
        first = [step for step, waits in enumerate(self._waits) if not waits]
        return [action for step in first for action in self._launch(journey, step, now)]

    def go_on(self, ended: StepRequest, now: int) -> list[Action[Any]]:
        """Start each step that was waiting only for this one."""
        journey, actions = ended.journey, list[Action[Any]]()
        journey.unfinished -= 1
        for step in self._next[ended.step]:
            journey.waits[step] -= 1
            if not (journey.waits[step] or journey.failed):
                actions += self._launch(journey, step, now)
        return actions

    def release(self, instance: int, now: int) -> Sequence[Action[Any]]:
        return self._of_instance[instance].release(instance, now)

    def advance(self, now: int) -> list[Action[Any]]:
        return [action for each in self._batchers.values() for action in each.advance(now)]

    flush = advance

    def _launch(self, journey: _Journey, step: int, now: int) -> Sequence[Action[Any]]:
        request = StepRequest(now, now, journey.specs[step])
        request.journey, request.step = journey, step
        request.received = request.queued_ns = now
        return self._of_step[step].arrive(request, now)


@dataclass(eq=False)
class _Member:
    device: Device
    cores: float  # that one running batch keeps busy
    holds_interpreter: bool  # a function in the server's process, which the GIL runs one at a time
    slowed: float = 1


class _Machine:
    """The models' devices as one. Batches slow each other once they need more cores than exist."""

    def __init__(self, members: list[_Member]) -> None:
        self._of_instance, self._members = members, list(dict.fromkeys(members))
        self._cores = core_count()
        self.due, self.crowding = NEVER, 0.0

    def start(self, execution: Execution, now: int) -> None:
        member = self._of_instance[execution.batch.instance]
        member.device.start(execution, now)
        member.slowed = 0  # so that the new batch is slowed too
        self._share(now)

    def finish(self) -> Execution:
        now = self.due
        execution = min((each.device for each in self._members), key=attrgetter("due")).finish()
        self._share(now)
        return execution

    def crowd(self, cpu_ns: int) -> None:
        for each in self._members:
            if each.device.running:
                each.device.crowd(cpu_ns)
        self.due = min([each.device.due for each in self._members])

    def _share(self, now: int) -> None:
        busy = [(each, count) for each in self._members if (count := len(each.device.running))]
        demands = [count * each.cores for each, count in busy]
        in_python = sum([count for each, count in busy if each.holds_interpreter])
        self.due, self.crowding = NEVER, 0.0
        for (member, count), own in zip(busy, demands, strict=True):
            # Its device counts what its own instances cost each other. Only computing is slowed.
            short = max(self._cores, sum(demands)) / max(self._cores, own)
            slowed = 1 + (short - 1) * min(1, member.cores)
            if member.holds_interpreter:
                slowed = max(slowed, in_python / count)
            if slowed != member.slowed:
                member.slowed = slowed
                member.device.slow_down(slowed, now)
            self.due = min(self.due, member.device.due)
            self.crowding += member.device.crowding


class PipelineEngine(Engine):
    """Its `executions` are as the server records an ensemble's: one for each request."""

    def __init__(
        self,
        variant: ConfigVariant,
        costs: PipelineCosts,
        speeds: Mapping[str, BatchSpeed],
        overheads: Overheads,
    ) -> None:
        self.owners = [name for name, step in variant.steps.items() for _ in range(step.instances)]
        self.step_executions: dict[str, list[Execution]] = {name: [] for name in variant.steps}
        members = {}
        for name, step in variant.steps.items():
            own = costs.of(name)
            in_python = step.config.backend == "function" and own.takes_turns
            cores = own.timing(step.instances).cores
            members[name] = _Member(Device(speeds[name]), cores, in_python)
        self._batchers = _Batchers(variant, costs, self.owners)
        machine = _Machine([members[name] for name in self.owners])
        super().__init__(self._batchers, len(self.owners), machine, overheads)

    def _hand_on(self, execution: Execution, now: int) -> None:
        batch: Batch[Any] = execution.batch
        self.step_executions[self.owners[batch.instance]].append(execution)
        for ended in batch.requests:
            ended.replied = now
            self._carry_out(self._batchers.go_on(ended, now), self._wake)
            if not ended.journey.unfinished:
                request = ended.journey.request
                began = request.queued_ns
                whole = Batch([request], request.rows, Reason.UNBATCHED, began, 0, began)
                super()._hand_on(Execution(whole, began, began, now, now, now), now)

    def _refuse(self, request: SimulatedRequest, now: int) -> None:
        assert isinstance(request, StepRequest)
        if not request.journey.failed:
            request.journey.failed = True
            super()._refuse(request.journey.request, now)
