"""The config that a prediction is about."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from workbench._base.errors import RequestError
from workbench._base.ranges import whole_number
from workbench._server.scheduling import BatchSettings
from workbench._triton.config import ModelConfig, batching_of, edit_batching, parse, with_defaults

SETTINGS = (
    "max_queue_delay_microseconds",
    "preferred_batch_size",
    "max_batch_size",
    "instance_count",
)
_MAX_INSTANCES = 256
_MAX_DELAY_US = 3_600_000_000
_PLAIN_CONFIG = """
name: "typed" backend: "none" max_batch_size: %d
input { name: "x" data_type: TYPE_FP32 dims: %d }
output { name: "y" data_type: TYPE_FP32 dims: 1 }
dynamic_batching { }
"""


@dataclass(frozen=True)
class Setup:
    text: str  # as config.pbtxt would read
    config: ModelConfig  # as it would be served
    instances: int

    @property
    def batching(self) -> BatchSettings:
        return BatchSettings.of(self.config)

    @property
    def settings(self) -> dict[str, Any]:
        """As `configure` takes them. The delay is None if there is no dynamic batching."""
        settings = batching_of(self.config)
        if not self.config.HasField("dynamic_batching"):
            settings["max_queue_delay_microseconds"] = settings["preferred_batch_size"] = None
        return settings


@dataclass(frozen=True)
class Setups:
    """A config, and what `configure` would make of it."""

    text: str
    complete: Callable[[str], Setup]

    @classmethod
    def plain(cls, max_batch_size: int, variable_shapes: bool = False) -> "Setups":
        """One instance and dynamic batching with no delay, for when there is no model."""

        def complete(text: str) -> Setup:
            config = with_defaults(parse(text))
            count = config.instance_group[0].count
            return Setup(text, config, whole_number("instance_count", count, 1, _MAX_INSTANCES))

        return cls(_PLAIN_CONFIG % (max_batch_size, -1 if variable_shapes else 1), complete)

    def changed(self, settings: Mapping[str, Any]) -> Setup:
        if unknown := settings.keys() - SETTINGS:
            raise RequestError(
                f"there is no setting {min(unknown)!r}; the settings are {', '.join(SETTINGS)}"
            )
        setup = self.complete(edit_batching(self.text, **settings))
        delay = setup.config.dynamic_batching.max_queue_delay_microseconds
        whole_number("max_queue_delay_microseconds", delay, 0, _MAX_DELAY_US)
        return setup


def describe(settings: Mapping[str, Any]) -> str:
    delay, preferred = settings["max_queue_delay_microseconds"], settings["preferred_batch_size"]
    parts = [
        f"max batch {settings['max_batch_size']}",
        "no dynamic batching" if delay is None else f"delay {delay:,} µs",
        *([f"preferred {preferred}"] if preferred else []),
        f"instances {settings['instance_count']}",
    ]
    return ", ".join(parts)
