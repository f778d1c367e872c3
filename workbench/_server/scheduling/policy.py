"""What a scheduling policy takes and gives, and the settings of a config that it follows.

Times are integer nanoseconds on any clock.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any, Generic, Protocol, TypeAlias, TypeVar

from workbench._base.errors import WorkbenchError
from workbench._triton.config import ModelConfig, schema

NEVER = 1 << 62


class Waiting(Protocol):
    """What the batcher reads of a request."""

    queued_ns: int
    rows: int
    shape_key: Hashable
    priority: int
    timeout_ns: int


Request = TypeVar("Request", bound=Waiting)


class Reason(StrEnum):
    """Why a batch stopped growing."""

    FULL = "full"  # it reached max_batch_size, or the next request would have passed it
    PREFERRED = "preferred"  # it reached a preferred size, or the next would pass the largest
    DELAY = "delay"  # its oldest request had waited out the delay
    NO_DELAY = "no_delay"  # an instance was idle and the config allows no waiting
    SHAPES = "shapes"  # the next request had another shape
    INSTANCE_FREE = "instance_free"  # it could grow until an instance came free
    UNBATCHED = "unbatched"  # the model has no dynamic batching
    SEQUENCE = "sequence"  # it holds the next step of each sequence that had one


@dataclass(slots=True, eq=False)
class Batch(Generic[Request]):
    """Start these requests on that instance."""

    requests: list[Request]
    rows: int
    reason: Reason
    formed_ns: int  # when its last request joined
    instance: int = -1
    started_ns: int = 0
    merged: int = 0  # how many later batches joined it as the instance took it
    mergeable: bool = True
    settings: "BatchSettings | None" = None  # the dynamic batcher's, as it left


@dataclass(slots=True)
class Refusal(Generic[Request]):
    """Answer this request with that error."""

    request: Request
    error: WorkbenchError


Action: TypeAlias = Batch[Request] | Refusal[Request]


class Policy(Protocol[Request]):
    """Each event first plays any timers that fell due, at their own times.

    The outcome therefore depends on the events alone, not on how late the driver woke.
    """

    @property
    def wake_ns(self) -> int:
        """When an idle instance may get work without a further event."""

    @property
    def expiry_ns(self) -> int:
        """When something runs out, even though every instance is busy."""

    @property
    def next_instance(self) -> int | None:
        """An idle instance, the one first in line."""

    @property
    def waiting(self) -> int:
        """How many requests are accepted and not yet started."""

    def arrive(self, request: Request, now: int) -> Sequence[Action[Request]]: ...

    def release(self, instance: int, now: int) -> Sequence[Action[Request]]:
        """An instance finished its batch, or is new."""

    def advance(self, now: int) -> Sequence[Action[Request]]: ...

    def flush(self, now: int) -> Sequence[Action[Request]]:
        """No more requests will come, so stop waiting for fuller batches."""


@dataclass(frozen=True)
class QueuePolicy:
    max_size: int = 0  # 0 is unbounded
    timeout_ns: int = 0  # 0 is none
    allow_timeout_override: bool = False
    keeps_expired: bool = False  # DELAY instead of REJECT

    @classmethod
    def of(cls, message: Any) -> "QueuePolicy":
        return cls(
            message.max_queue_size,
            message.default_timeout_microseconds * 1000,
            message.allow_timeout_override,
            message.timeout_action == schema.ModelQueuePolicy.DELAY,
        )

    def timeout_for(self, asked_ns: int) -> int:
        """A request can only shorten the default, so with no default it gets no timeout."""
        if self.allow_timeout_override and 0 < asked_ns < self.timeout_ns:
            return asked_ns
        return self.timeout_ns


@dataclass(frozen=True)
class BatchSettings:
    enabled: bool = True
    max_batch_size: int = 1
    preferred: tuple[int, ...] = ()  # empty means the maximum
    delay_ns: int = 0
    variable_shapes: bool = False  # some input that is not ragged has a -1 in its dims
    forms_ahead: bool = True
    priority_levels: int = 0
    default_priority: int = 0
    queue_policy: QueuePolicy = QueuePolicy()
    level_policies: Mapping[int, QueuePolicy] = field(default_factory=dict)

    @classmethod
    def of(cls, config: ModelConfig) -> "BatchSettings":
        if not config.HasField("dynamic_batching"):
            return cls(enabled=False)
        block = config.dynamic_batching
        return cls(
            max_batch_size=max(1, config.max_batch_size),
            preferred=tuple(block.preferred_batch_size) if config.max_batch_size else (),
            delay_ns=block.max_queue_delay_microseconds * 1000,
            variable_shapes=has_variable_shapes(config),
            priority_levels=block.priority_levels,
            default_priority=block.default_priority_level,
            queue_policy=QueuePolicy.of(block.default_queue_policy),
            level_policies={
                level: QueuePolicy.of(policy)
                for level, policy in block.priority_queue_policy.items()
            },
        )

    def flushing(self) -> "BatchSettings":
        """These settings once no more requests will come, so that no batch waits for any."""
        return replace(self, delay_ns=min(self.delay_ns, 1))

    @property
    def prefetches(self) -> bool:
        """Whether batches may form before an instance is free to take them."""
        policy = self.queue_policy
        limited = policy.max_size or policy.timeout_ns or policy.allow_timeout_override
        return self.forms_ahead and not (self.priority_levels or limited)


def has_variable_shapes(config: ModelConfig) -> bool:
    return any(-1 in tensor.dims and not tensor.allow_ragged_batch for tensor in config.input)


def cheap_batch_ns(requests: int) -> int:
    """Below this CPU time, waking another core costs a batch more than that core gives it."""
    return 500_000 + 15_000 * requests
