"""The parts of a config that decide how batches form."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from workbench._triton.config import ModelConfig, schema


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

    @property
    def prefetches(self) -> bool:
        """Whether batches may form before an instance is free to take them."""
        policy = self.queue_policy
        limited = policy.max_size or policy.timeout_ns or policy.allow_timeout_override
        return self.forms_ahead and not (self.priority_levels or limited)


def has_variable_shapes(config: ModelConfig) -> bool:
    return any(-1 in tensor.dims and not tensor.allow_ragged_batch for tensor in config.input)
