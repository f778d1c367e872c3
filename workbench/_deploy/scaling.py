"""What holds for any set of replicas behind one address."""

from collections.abc import Iterable
from dataclasses import dataclass

from workbench._base.errors import LoadError
from workbench._base.ranges import MAX_REPLICAS, whole_number
from workbench._triton.config import ModelConfig


@dataclass(frozen=True)
class Replicas:
    fewest: int
    most: int

    @classmethod
    def of(cls, replicas: object, max_replicas: object, growth: int = 1) -> "Replicas":
        """With no `max_replicas`, there may be `growth` times as many."""
        fewest = whole_number("replicas", replicas, 1, MAX_REPLICAS)
        if max_replicas is None:
            return cls(fewest, min(growth * fewest, MAX_REPLICAS))
        return cls(fewest, whole_number("max_replicas", max_replicas, fewest, MAX_REPLICAS))


def requests_to_fill(configs: Iterable[ModelConfig]) -> int:
    """The requests in flight that fill a replica's batches. Scaling out sooner thins them."""
    fills = [
        max(1, config.max_batch_size * config.HasField("dynamic_batching"))
        * max(1, sum(group.count or 1 for group in config.instance_group))
        for config in configs
    ]
    return max([2, *fills])


def refuse_sequences(configs: Iterable[ModelConfig], router: str, fix: str) -> None:
    if names := sorted({each.name for each in configs if each.HasField("sequence_batching")}):
        raise LoadError(
            f"sequence_batching cannot be spread over replicas ({', '.join(names)}). A sequence's "
            f"state lives in the replica that saw its start, but {router} may send each request "
            f"to another, and may end a replica at any time. {fix}"
        )
