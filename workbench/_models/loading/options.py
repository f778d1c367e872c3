"""The server-wide settings that bear on models."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, TypeAlias

from workbench._models.backends.base import Autofill

ControlMode: TypeAlias = Literal["none", "poll", "explicit"]


@dataclass(frozen=True)
class RuntimeOptions:
    control_mode: ControlMode = "explicit"
    startup_models: tuple[str, ...] = ("*",)  # in explicit mode
    poll_seconds: float | None = None
    reload_on_save: bool = False  # Python models only, and never together with polling
    strict_config: bool = False  # no completion from the model
    strict_readiness: bool = True
    strict_devices: bool = False  # a missing GPU or accelerator fails the load
    cache_bytes: int = 0
    # The default max_batch_size by backend name; "" stands for every backend.
    default_max_batch_sizes: Mapping[str, int] = field(default_factory=dict)
    drain_seconds: float = 30
    execution_seconds: float = 300  # for one batch; 0 waits for ever
    max_queued_bytes: int = 1 << 30  # for each version of each model
    pin_cpus: bool = True  # off, every thread and process keeps the affinity it started with
    queue_delays: bool = True  # off, no request waits for others to join its batch
    usage_records: Path | None = None  # a folder, in which Python models list what they use
    as_given: Callable[[str], str] = str  # puts the user's paths for links in a load's error

    def autofill(self, backend: str) -> Autofill:
        sizes = self.default_max_batch_sizes
        size = sizes.get(backend, sizes.get("", Autofill.max_batch_size))
        return Autofill(not self.strict_config, size)
