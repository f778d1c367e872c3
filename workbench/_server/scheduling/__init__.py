"""Pure scheduling policies: events and the time go in, batches and refusals come out."""

from workbench._server.scheduling.dynamic_batcher import Batcher
from workbench._server.scheduling.policy import (
    NEVER,
    Action,
    Batch,
    BatchSettings,
    Policy,
    QueuePolicy,
    Reason,
    Refusal,
    Waiting,
    cheap_batch_ns,
)
from workbench._server.scheduling.sequence_batcher import SequenceBatcher, slots_of

__all__ = [
    "NEVER",
    "Action",
    "Batch",
    "BatchSettings",
    "Batcher",
    "Policy",
    "QueuePolicy",
    "Reason",
    "Refusal",
    "SequenceBatcher",
    "Waiting",
    "cheap_batch_ns",
    "slots_of",
]
