"""The four batching settings that the sliders and `model.configure` change."""

import numbers
from collections.abc import Sequence
from typing import Any

from workbench._triton.config.editing import set_field
from workbench._triton.config.findings import ConfigError, brief, error
from workbench._triton.config.forms import as_list
from workbench._triton.config.parsing import parse
from workbench._triton.config.proto import ModelConfig
from workbench._triton.config.template import with_batch_axis


def batching_of(config: ModelConfig) -> dict[str, Any]:
    """The settings of `edit_batching`. Pass a served config to see the backend's instance count."""
    groups = config.instance_group
    return {
        "max_queue_delay_microseconds": config.dynamic_batching.max_queue_delay_microseconds,
        "preferred_batch_size": list(config.dynamic_batching.preferred_batch_size),
        "max_batch_size": config.max_batch_size,
        "instance_count": max(1, groups[0].count) if groups else 1,
    }


def edit_batching(
    text: str,
    *,
    max_queue_delay_microseconds: int | None = None,
    preferred_batch_size: Sequence[int] | None = None,
    max_batch_size: int | None = None,
    instance_count: int | None = None,
) -> str:
    """The text with the given settings changed. None leaves a setting as it is.

    `instance_count` is the count of the first instance group. A new `max_batch_size` drops the
    preferred sizes above it, unless new ones are given too.
    """
    config = parse(text)
    sizes = None
    if preferred_batch_size is not None:
        given = as_list("preferred_batch_size", preferred_batch_size)
        sizes = [_whole("each preferred_batch_size", size, 1) for size in given]
    if max_batch_size is not None:
        limit = _whole("max_batch_size", max_batch_size, 0)
        text = set_field(text, "max_batch_size", limit)
        written = config.dynamic_batching.preferred_batch_size
        if sizes is None and any(size > limit for size in written):
            sizes = [size for size in written if size <= limit]
    if sizes is not None:
        text = set_field(text, "dynamic_batching.preferred_batch_size", sizes or None)
    if max_queue_delay_microseconds is not None:
        delay = _whole("max_queue_delay_microseconds", max_queue_delay_microseconds, 0)
        text = set_field(text, "dynamic_batching.max_queue_delay_microseconds", delay)
    if instance_count is not None:
        if config.HasField("ensemble_scheduling"):
            message = "an ensemble has no instances of its own; set those of its steps' models"
            raise ConfigError([error(message)])
        count = _whole("instance_count", instance_count, 1)
        text = set_field(text, "instance_group[0].count", count)
    return text


def edit_served_batching(text: str, served: ModelConfig | None, **settings: Any) -> str:
    """Like `edit_batching`, but it also writes what the settings need from the served config."""
    sizes, maximum = settings.get("preferred_batch_size"), settings.get("max_batch_size")
    if served and sizes is not None and maximum is None and not parse(text).max_batch_size:
        settings["max_batch_size"] = served.max_batch_size or None
    # A model.py and an ensemble have only the axes that their author wrote.
    may_gain_axis = served and not served.max_batch_size and served.backend not in ("", "python")
    if settings.get("max_batch_size") and may_gain_axis:
        text = with_batch_axis(text)
    return edit_batching(text, **settings)


def _whole(name: str, value: object, least: int) -> int:
    if isinstance(value, float) and value.is_integer():  # 2e3, or a slider's 8.0
        value = int(value)
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or int(value) < least:
        message = f"{name} must be a whole number, {least} or more, not {brief(repr(value))}"
        raise ConfigError([error(message)])
    return int(value)
