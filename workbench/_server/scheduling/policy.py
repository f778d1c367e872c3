"""What every scheduling policy takes and gives. Times are integer nanoseconds on any clock."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Generic, Protocol, TypeAlias, TypeVar

from workbench._base.errors import WorkbenchError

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
        """No more requests will come, so stop waiting for company."""
