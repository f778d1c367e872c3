"""What a trace is made of. Times are on `time.perf_counter_ns`."""

from dataclasses import dataclass

from workbench._triton.config import ModelConfig
from workbench._triton.messages import RequestTrace


@dataclass(slots=True)
class BatchRecord:
    version: int
    instance: str
    reason: str  # why it stopped growing
    rows: int
    merged: int
    formed_ns: int  # when its last request joined
    assigned_ns: int  # when the policy gave it to the instance
    started_ns: int  # gathering the inputs
    executing_ns: int
    splitting_ns: int
    ended_ns: int
    requests: list[RequestTrace]  # those that succeeded
    released_ns: int = 0  # when the policy learnt that the instance was free again


@dataclass(frozen=True)
class ConfigRecord:
    """What the newest version served from this moment on."""

    at_ns: int
    config: ModelConfig
    summary: str  # a few words on the change; empty for a first load
    reloaded: bool  # whether the model itself was loaded anew, and so may be another
