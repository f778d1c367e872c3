"""The stepper: the user sends requests by hand, and it explains each move of the batcher."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any, Self

from workbench._base.display import ShownAsTable, Table
from workbench._base.errors import RequestError
from workbench._base.ranges import number, whole_number
from workbench._lab.recording import Recording
from workbench._lab.simulation.costs import CostCurve
from workbench._lab.simulation.engine import Device, Execution, ModelCosts, SimulatedRequest
from workbench._lab.simulation.outcome import recording_of
from workbench._lab.simulation.scenarios import MAX_OUTPUT_LENGTH, ConfigVariant, describe_settings
from workbench._server.scheduling import NEVER, Action, Batch, Batcher, BatchSettings, Reason

_MOST_AT_ONCE = 1024
_BECAUSE = {
    Reason.FULL: "no more fit under max_batch_size {limit}",
    Reason.PREFERRED: "the batch had reached a preferred size",
    Reason.DELAY: "the oldest had waited out the delay of {delay}",
    Reason.NO_DELAY: "it was idle and the config allows no waiting",
    Reason.SHAPES: "the next request has another shape",
    Reason.INSTANCE_FREE: "it had come free",
    Reason.UNBATCHED: "without dynamic batching each request runs alone",
}


class Stepper(ShownAsTable):
    """An ideal server whose clock moves only when you tell it to.

    Call `send`, `step` and `wait`, and read `story` to see what the batcher did and why. Each of
    the three returns the stepper, so calls can be chained. `settings` holds its batching settings.
    """

    _new_request = SimulatedRequest

    @staticmethod
    def _new_policy(variant: ConfigVariant) -> Any:
        return Batcher(variant.batching)

    def __init__(self, name: str, variant: ConfigVariant, curve: CostCurve) -> None:
        self.settings: dict[str, Any] = variant.settings
        self._name, self._variant = name, variant
        self._policy: Batcher[SimulatedRequest] = self._new_policy(variant)
        self._device = Device(ModelCosts.from_curve(curve).speed(variant.instances))
        self._numbers: dict[SimulatedRequest, int] = {}  # from 1, in the order of sending
        self._finished: list[Execution] = []
        self._answered: dict[SimulatedRequest, int] = {}  # and when
        self._first_responses: dict[SimulatedRequest, int] = {}
        self._shapes: dict[SimulatedRequest, int] = {}
        self._now = 0
        self._log: list[tuple[float, str]] = []
        for instance in range(variant.instances):
            self._policy.release(instance, 0)
        self._record(["Nothing has happened yet. Send a request."])

    @property
    def now_ms(self) -> float:
        """The time on the clock, in milliseconds from the start."""
        return self._now / 1e6

    @property
    def next_ms(self) -> float | None:
        """The time of the next event in milliseconds, or None if nothing is due."""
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
        return [self._request(request) for request in self._queued()]

    @property
    def line(self) -> list[dict[str, Any]]:
        """The batches that wait for an instance: requests, rows, open and can_grow.

        `open` means not yet sealed, and `can_grow` that a one-row request sent now would join it.
        """
        policy = self._policy
        return [
            self._batch(batch) | {"open": is_open, "can_grow": is_open and can_grow(policy)}
            for batch in (() if self._variant.is_continuous else policy.line)
            for is_open in [batch is policy.open_batch]
        ]

    @property
    def instances(self) -> list[dict[str, Any] | None]:
        """Each instance's batch, with requests, rows, reason and started_ms, or None if idle."""
        running = {
            batch.instance: self._batch(batch)
            | {"reason": str(batch.reason), "started_ms": batch.started_ns / 1e6}
            for _, _, execution in self._device.running
            for batch in [execution.batch]
        }
        return [running.get(instance) for instance in range(self._variant.instances)]

    @property
    def latencies_ms(self) -> dict[int, float]:
        """The latency of each answered request in milliseconds, by the request's number."""
        return self._since_sent(self._answered)

    @property
    def first_response_ms(self) -> dict[int, float]:
        """How long each request waited for its first response, by its number."""
        return self._since_sent(self._first_responses or self._answered)

    @property
    def recording(self) -> Recording:
        """A Recording of the batches that have finished."""
        return recording_of(self._name, self._variant, self._finished)

    def send(
        self,
        count: int = 1,
        *,
        rows: int = 1,
        shape: int = 1,
        priority: int = 0,
        output_length: int = 1,
    ) -> Self:
        """Make `count` requests arrive now, one after another, and return the stepper.

        Each has `rows` rows. `shape` is a number that stands for its input's shape; only requests
        of equal shape can share a batch. `priority` is its level, where 0 is the config's default.
        For a model that streams, `output_length` is how many responses it gets.
        """
        streams = self._variant.streams
        count = whole_number("count", count, 1, _MOST_AT_ONCE)
        rows = whole_number(
            "rows", rows, 1, 1 if streams else max(1, self._variant.config.max_batch_size)
        )
        output_length = whole_number("output_length", output_length, 1, MAX_OUTPUT_LENGTH)
        if output_length > 1 and not streams:
            raise RequestError(
                "this stepper's requests have one response each; for streams, make it with "
                "batching='static' or batching='continuous'"
            )
        shape = whole_number("shape", shape, 1, 2**31)
        priority = whole_number("priority", priority, 0, 2**31)
        if shape != 1 and not self._variant.batching.variable_shapes:
            raise RequestError("this config's inputs have fixed shapes, so leave out shape")
        requests, actions = [], list[Action[SimulatedRequest]]()
        for _ in range(count):
            request = self._new_request(
                self._now, self._now, (rows, (("input", (shape,)),), priority, output_length)
            )
            request.received = request.queued_ns = self._now
            self._numbers[request] = len(self._numbers) + 1
            self._shapes[request] = shape
            requests.append(request)
            actions += self._policy.arrive(request, self._now)
        return self._record([f"{self._named(requests).capitalize()} arrived."], actions)

    def step(self) -> Self:
        """Move the clock to the next event: a delay or a timeout runs out, or a batch ends."""
        if (due := self._due()) == NEVER:
            return self._record(["Nothing is waiting or running, so nothing will happen."])
        self._now = due
        if due < self._device.due:
            opening = "A timeout ran out." if due == self._policy.expiry_ns else "The timer rang."
            return self._record([opening], self._policy.advance(due))
        execution = self._device.finish()
        execution.ended = execution.released = due
        sentences = self._end(execution)
        return self._record(sentences, self._policy.release(execution.batch.instance, due))

    def wait(self, ms: float) -> Self:
        """Let `ms` milliseconds pass, with every event due in them, and return the stepper."""
        passing = round(number("ms", ms, 0, 3_600_000) * 1e6)
        end = self._now + passing
        while self._due() <= end:
            self.step()
        self._now = end
        return self._record([f"{milliseconds(passing)} passed."])

    def _queued(self) -> list[SimulatedRequest]:
        return self._policy.queued

    def _end(self, execution: Execution) -> list[str]:
        self._finished.append(execution)
        batch, now = execution.batch, self._now
        for request in batch.requests:
            request.replied = self._answered[request] = now
        return [
            f"Instance {batch.instance} answered {self._named(batch.requests)} with a latency of "
            f"{latency_range(batch.requests, now)}, of which the batch ran for "
            f"{milliseconds(now - batch.started_ns)}."
        ]

    def _started(self, batch: Batch[SimulatedRequest]) -> list[str]:
        return [batch_started(batch, self._named(batch.requests), self._policy.settings)]

    def _why_waiting(self) -> list[str]:
        return why_waiting(self._policy, self._named)

    def _since_sent(self, times: dict[SimulatedRequest, int]) -> dict[int, float]:
        return {self._numbers[request]: (at - request.sent) / 1e6 for request, at in times.items()}

    def _due(self) -> int:
        return min(self._policy.wake_ns, self._policy.expiry_ns, self._device.due)

    def _record(
        self, sentences: list[str], actions: Sequence[Action[SimulatedRequest]] = ()
    ) -> Self:
        for action in actions:
            if isinstance(action, Batch):
                self._device.start(Execution(action, self._now, self._now), self._now)
                sentences += self._started(action)
            else:
                refused = self._named([action.request]).capitalize()
                sentences.append(f"{refused} was refused: {action.error}.")
        sentences += self._why_waiting()
        self._log.append((self.now_ms, " ".join(sentences)))
        return self

    def _named(self, requests: Sequence[SimulatedRequest]) -> str:
        return named(sorted(self._numbers[request] for request in requests))

    def _request(self, request: SimulatedRequest) -> dict[str, Any]:
        return {
            "number": self._numbers[request],
            "rows": request.rows,
            "shape": self._shapes[request],
            "waited_ms": (self._now - request.queued_ns) / 1e6,
        }

    def _batch(self, batch: Batch[SimulatedRequest]) -> dict[str, Any]:
        return {
            "requests": [self._request(request) for request in batch.requests],
            "rows": batch.rows,
        }

    def _table(self) -> Table:
        def listed(requests: list[dict[str, Any]]) -> str:
            return f"[{' '.join(map(label, requests))}]"

        def label(request: dict[str, Any]) -> str:
            form = "{number}:{responses}/{output_length}" if self._variant.streams else "{number}"
            return form.format(**request)

        rows = [
            ("Queue", listed(self.queue) if self.queue else "empty"),
            ("Line", " ".join(listed(batch["requests"]) for batch in self.line) or "empty"),
            *(
                (f"Instance {number}", listed(batch["requests"]) if batch else "idle")
                for number, batch in enumerate(self.instances)
            ),
        ]
        title = f"Simulated, at {milliseconds(self._now)}: {describe_settings(self.settings)}"
        return Table(("Where", "Requests"), rows, title, [self.story])


def milliseconds(ns: int) -> str:
    return f"{ns / 1e6:,.3f}".rstrip("0").rstrip(".") + " ms"


def latency_range(requests: Sequence[SimulatedRequest], now: int) -> str:
    least, most = (pick(now - each.sent for each in requests) for pick in (min, max))
    return " to ".join(dict.fromkeys(map(milliseconds, (least, most))))


def named(numbers: Sequence[int]) -> str:
    if len(numbers) == 1:
        return f"request {numbers[0]}"
    if len(numbers) > 2 and list(numbers) == list(range(numbers[0], numbers[-1] + 1)):
        return f"requests {numbers[0]} to {numbers[-1]}"
    return f"requests {', '.join(map(str, numbers[:-1]))} and {numbers[-1]}"


def batch_started(batch: Batch[SimulatedRequest], taken: str, settings: BatchSettings) -> str:
    because = _BECAUSE[batch.reason].format(
        limit=settings.max_batch_size, delay=milliseconds(settings.delay_ns)
    )
    if batch.merged:
        because = f"it came free, and {batch.merged + 1} overdue batches in the line fit together"
    elif batch.reason is Reason.PREFERRED and batch.rows not in settings.preferred:
        because = "the next request would have passed the largest preferred size"
    return f"Instance {batch.instance} took {taken}, because {because}."


def _has_room(policy: Batcher[SimulatedRequest]) -> bool:
    last = policy.open_batch
    return last is not None and last.rows < policy.settings.max_batch_size


def can_grow(policy: Batcher[SimulatedRequest]) -> bool:
    """Whether a one-row request would join the open batch now. It tries that on a copy."""
    if not _has_room(policy):
        return False
    trial = deepcopy(policy)
    batch = trial.open_batch
    assert batch
    now = max(each.queued_ns for each in (*batch.requests, *trial.queued))
    request = SimulatedRequest(now, now, (1, batch.requests[0].shape_key, 0, 0))
    request.queued_ns = now = max(now, batch.formed_ns)
    trial.arrive(request, now)
    return request in batch.requests


def why_waiting(
    policy: Batcher[SimulatedRequest], name: Callable[[Sequence[SimulatedRequest]], str]
) -> list[str]:
    sentences = []
    if lined := [request for batch in policy.line for request in batch.requests]:
        sentences.append(f"The line holds {name(lined)} until an instance is free.")
        if can_grow(policy):
            sentences.append("The last batch there can still grow.")
        elif _has_room(policy) and not policy.queued and policy.rows_to_wake > 1:
            sentences.append(
                "The last batch there has room, but a lone latecomer would not wake the batcher "
                "to join it."
            )
    if not (queued := policy.queued):
        return sentences
    if policy.wake_ns < NEVER and policy.wake_ns > queued[-1].queued_ns + policy.settings.delay_ns:
        sentences.append(
            f"The batcher has not noticed {name(queued)} yet. As in Triton, it sleeps until the "
            f"queue holds {policy.rows_to_wake} rows, an instance comes free and takes what is in "
            "the line, or at most half a second passes."
        )
    elif policy.wake_ns < NEVER:
        rows = sum(request.rows for request in queued)
        larger = [size for size in sorted(policy.settings.preferred) if size > rows]
        enough = f", or until there are {larger[0]} rows" if larger and not lined else ""
        until = milliseconds(policy.wake_ns)
        sentences.append(f"The queue holds {name(queued)} until {until} on the clock{enough}.")
    else:
        blocker = "there is room in the line" if lined else "an instance is free"
        sentences.append(f"The queue holds {name(queued)} until {blocker}.")
    return sentences
