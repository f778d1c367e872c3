"""Pure scheduling policies: events and the time go in, batches and refusals come out."""

from workbench._server.scheduling.batcher import Batcher
from workbench._server.scheduling.policy import (
    NEVER,
    Action,
    Batch,
    Policy,
    Reason,
    Refusal,
    Waiting,
)
from workbench._server.scheduling.sequences import SequenceBatcher
from workbench._server.scheduling.settings import BatchSettings, QueuePolicy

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
]
