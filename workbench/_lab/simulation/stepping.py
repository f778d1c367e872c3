"""The batcher by hand: send requests, and advance one event at a time."""

from collections.abc import Sequence
from typing import Any, Self

from workbench._base.display import ShownAsTable, Table
from workbench._base.errors import RequestError
from workbench._base.ranges import number, whole_number
from workbench._lab.recording import Recording
from workbench._lab.simulation.costs import CostCurve
from workbench._lab.simulation.engine import Device, Execution, Visit
from workbench._lab.simulation.machine import Costs
from workbench._lab.simulation.narration import batch_started, milliseconds, named, why_waiting
from workbench._lab.simulation.outcome import recording_of
from workbench._lab.simulation.setups import Setup, describe
from workbench._server.scheduling import NEVER, Action, Batch, Batcher

_MOST_AT_ONCE = 1024


class Stepper(ShownAsTable):
    """An ideal server whose clock moves only when it is told to. Each action returns it."""

    def __init__(self, name: str, setup: Setup, curve: CostCurve) -> None:
        self.settings: dict[str, Any] = setup.settings
        self._name, self._setup = name, setup
        self._policy: Batcher[Visit] = Batcher(setup.batching)
        self._device = Device(Costs.typed(curve).pace(setup.instances))
        self._numbers: dict[Visit, int] = {}  # from 1, in the order of sending
        self._finished: list[Execution] = []
        self._shapes: dict[Visit, int] = {}
        self._now = 0
        self._log: list[tuple[float, str]] = []
        for instance in range(setup.instances):
            self._policy.release(instance, 0)
        self._tell(["Nothing has happened yet. Send a request."])

    @property
    def now_ms(self) -> float:
        return self._now / 1e6

    @property
    def next_ms(self) -> float | None:
        """When the next event is due, if one is."""
        return None if self._due() == NEVER else self._due() / 1e6

    @property
    def story(self) -> str:
        """What just happened, and why."""
        return self._log[-1][1]

    @property
    def log(self) -> list[tuple[float, str]]:
        """Every story so far, with its time in milliseconds."""
        return self._log[1:]

    @property
    def queue(self) -> list[dict[str, Any]]:
        """The requests that are in no batch yet: number, rows, shape and waited_ms."""
        return [self._request(visit) for visit in self._policy.queued]

    @property
    def line(self) -> list[dict[str, Any]]:
        """The batches that wait for an instance: requests, rows, and open if it may still grow."""
        return [
            self._batch(batch) | {"open": batch is self._policy.open_batch}
            for batch in self._policy.line
        ]

    @property
    def instances(self) -> list[dict[str, Any] | None]:
        """Each one's batch, with requests, rows, reason and started_ms, or None if it is idle."""
        running = {
            batch.instance: self._batch(batch)
            | {"reason": str(batch.reason), "started_ms": batch.started_ns / 1e6}
            for _, _, execution in self._device.running
            for batch in [execution.batch]
        }
        return [running.get(instance) for instance in range(self._setup.instances)]

    @property
    def latencies_ms(self) -> dict[int, float]:
        """Of each request that has been answered, by its number."""
        return {
            self._numbers[visit]: (each.ended - visit.sent) / 1e6
            for each in self._finished
            for visit in each.batch.requests
        }

    @property
    def recording(self) -> Recording:
        """The batches that have finished."""
        return recording_of(self._name, self._setup, self._finished)

    def send(self, count: int = 1, *, rows: int = 1, shape: int = 1, priority: int = 0) -> Self:
        """Requests arrive now, one after another. Only equal `shape`s can share a batch."""
        count = whole_number("count", count, 1, _MOST_AT_ONCE)
        rows = whole_number("rows", rows, 1, max(1, self._setup.config.max_batch_size))
        shape = whole_number("shape", shape, 1, 2**31)
        priority = whole_number("priority", priority, 0, 2**31)
        if shape != 1 and not self._setup.batching.variable_shapes:
            raise RequestError("this config's inputs have fixed shapes, so leave out shape")
        visits, actions = [], list[Action[Visit]]()
        for _ in range(count):
            visit = Visit(self._now, self._now, (rows, (("input", (shape,)),), priority))
            visit.received = visit.queued_ns = self._now
            self._numbers[visit] = len(self._numbers) + 1
            self._shapes[visit] = shape
            visits.append(visit)
            actions += self._policy.arrive(visit, self._now)
        return self._tell([f"{self._named(visits).capitalize()} arrived."], actions)

    def step(self) -> Self:
        """Move the clock to the next event: a delay or a timeout runs out, or a batch ends."""
        if (due := self._due()) == NEVER:
            return self._tell(["Nothing is waiting or running, so nothing will happen."])
        self._now = due
        if due < self._device.due:
            opening = "A timeout ran out." if due == self._policy.expiry_ns else "The timer rang."
            return self._tell([opening], self._policy.advance(due))
        execution = self._device.finish()
        execution.ended = execution.released = due
        self._finished.append(execution)
        batch = execution.batch
        for visit in batch.requests:
            visit.replied = due
        took = milliseconds(due - batch.started_ns)
        opening = f"Instance {batch.instance} answered {self._named(batch.requests)} after {took}."
        return self._tell([opening], self._policy.release(batch.instance, due))

    def wait(self, ms: float) -> Self:
        """Let that much time pass, with whatever falls due in it."""
        passing = round(number("ms", ms, 0, 3_600_000) * 1e6)
        end = self._now + passing
        while self._due() <= end:
            self.step()
        self._now = end
        return self._tell([f"{milliseconds(passing)} passed."])

    def _due(self) -> int:
        return min(self._policy.wake_ns, self._policy.expiry_ns, self._device.due)

    def _tell(self, sentences: list[str], actions: Sequence[Action[Visit]] = ()) -> Self:
        for action in actions:
            if isinstance(action, Batch):
                self._device.start(Execution(action, self._now, self._now), self._now)
                taken = self._named(action.requests)
                sentences.append(batch_started(action, taken, self._policy.settings))
            else:
                refused = self._named([action.request]).capitalize()
                sentences.append(f"{refused} was refused: {action.error}.")
        sentences += why_waiting(self._policy, self._named)
        self._log.append((self.now_ms, " ".join(sentences)))
        return self

    def _named(self, visits: Sequence[Visit]) -> str:
        return named([self._numbers[visit] for visit in visits])

    def _request(self, visit: Visit) -> dict[str, Any]:
        return {
            "number": self._numbers[visit],
            "rows": visit.rows,
            "shape": self._shapes[visit],
            "waited_ms": (self._now - visit.queued_ns) / 1e6,
        }

    def _batch(self, batch: Batch[Visit]) -> dict[str, Any]:
        return {"requests": [self._request(visit) for visit in batch.requests], "rows": batch.rows}

    def _table(self) -> Table:
        def listed(requests: list[dict[str, Any]]) -> str:
            return f"[{' '.join(str(request['number']) for request in requests)}]"

        rows = [
            ("Queue", listed(self.queue) if self.queue else "empty"),
            ("Line", " ".join(listed(batch["requests"]) for batch in self.line) or "empty"),
            *(
                (f"Instance {number}", listed(batch["requests"]) if batch else "idle")
                for number, batch in enumerate(self.instances)
            ),
        ]
        title = f"Simulated, at {milliseconds(self._now)}: {describe(self.settings)}"
        return Table(("Where", "Requests"), rows, title, [self.story])
