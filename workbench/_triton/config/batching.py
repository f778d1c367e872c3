"""A config's batching settings: those that a new model starts with, and later changes to them."""

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from workbench._triton.config.completion import can_batch, complete
from workbench._triton.config.editing import apply_fix, set_field
from workbench._triton.config.findings import ConfigError, Fix, brief, error
from workbench._triton.config.forms import as_list, to_text
from workbench._triton.config.parsing import parse
from workbench._triton.config.paths import keyed
from workbench._triton.config.proto import ModelConfig
from workbench._triton.config.rules_tensors import listed_tensors
from workbench._triton.config.syntax import newline_of
from workbench._triton.tensors import Signature

BATCH_SIZE = 32

_BATCHES = """
# The most rows that one run of the model takes. Requests carry this batch axis first,
# and the dims below leave it out.
"""
_DOES_NOT_BATCH = """
# 0 turns batching off, so the dims below hold every axis.
# Batching needs a variable first axis on every tensor, and rows that do not affect each other.
"""
_BATCHER = """
# Requests that wait at the same time run as one batch.
dynamic_batching {
  # How long a request may wait for others. Longer gives fuller batches and slower answers.
  max_queue_delay_microseconds: 100
}
"""
_INSTANCES = """
# How many copies of the model run side by side.
instance_group [
  {
    count: 1
  }
]
"""


def config_for(
    name: str,
    signature: Signature,
    *,
    platform: str,
    backend: str = "",
    max_batch_size: int = BATCH_SIZE,
) -> str:
    """`backend` is written only where there is no platform to imply it."""
    size = max_batch_size if can_batch(signature) else 0
    config = ModelConfig(max_batch_size=size)
    for tensors, specs in ((config.input, signature.inputs), (config.output, signature.outputs)):
        for spec in specs:
            tensor = tensors.add(name=spec.name, dims=[-1] if spec.shape is None else [])
            if spec.optional:
                tensor.optional = True
    config = complete(config, signature, adds_batching=False)
    return "".join(
        [
            to_text(ModelConfig(name=name, platform=platform, backend="" if platform else backend)),
            _BATCHES if size else _DOES_NOT_BATCH,
            f"max_batch_size: {size}\n",
            "\n# Names, types and shapes must match the model file. A size of -1 can vary.\n",
            to_text(ModelConfig(input=config.input, output=config.output)),
            _BATCHER if size else "",
            _INSTANCES,
        ]
    )


def has_guessed_batching(text: str) -> bool:
    """Whether max_batch_size is still as `config_for` wrote it, and so is not the user's choice."""
    return f"{_BATCHES}max_batch_size: {BATCH_SIZE}\n" in text.replace("\r\n", "\n")


def unbatching(config: ModelConfig) -> list[tuple[str, object]]:
    """The settings that turn the batch axis into a variable axis. Clients send the same shapes."""
    settings: list[tuple[str, object]] = [
        ("max_batch_size", 0),
        ("dynamic_batching.preferred_batch_size", None),
    ]
    for path, _, tensor in listed_tensors(config):
        if tensor.dims:
            settings.append((f"{path}.dims", [-1, *tensor.dims]))
        if tensor.HasField("reshape"):
            settings.append((f"{path}.reshape.shape", [-1, *tensor.reshape.shape]))
    for index, sample in enumerate(config.model_warmup):
        settings.append((f"model_warmup[{index}].batch_size", 1))
        for name, tensor in sample.inputs.items():
            path = keyed(f"model_warmup[{index}].inputs", name)
            settings.append((f"{path}.dims", [1, *tensor.dims]))
    return settings


def without_batching(text: str) -> str:
    """A dynamic_batching block that the user has tuned stays, though it has no effect."""
    text = text.replace(_BATCHES, _DOES_NOT_BATCH).replace(_BATCHER, "")
    return apply_fix(text, Fix("turn batching off", (), unbatching(parse(text))))


def with_batch_axis(text: str) -> str:
    """For a config without batching whose dims all start with -1: that axis becomes the batch.

    Any other config is returned as it is. The caller sets max_batch_size.
    """
    config = parse(text)
    tensors = [(path, tensor) for path, _, tensor in listed_tensors(config)]
    if config.max_batch_size or not tensors or any(t.dims[:1] != [-1] for _, t in tensors):
        return text
    settings: list[tuple[str, object]] = []
    for path, tensor in tensors:
        settings.append((f"{path}.dims", tensor.dims[1:] or [1]))
        if tensor.HasField("reshape") or not tensor.dims[1:]:
            settings.append((f"{path}.reshape.shape", tensor.reshape.shape[1:]))
    if not config.WhichOneof("scheduling_choice"):
        settings.append(("dynamic_batching", {}))
    # Without its comment, so that the size counts as the user's.
    return apply_fix(text, Fix("turn batching on", (), settings)).replace(_DOES_NOT_BATCH, "\n")


def batching_of(config: ModelConfig) -> dict[str, Any]:
    """The settings of `edit_batching`. Pass a served config to see the backend's instance count."""
    return {
        "max_queue_delay_microseconds": config.dynamic_batching.max_queue_delay_microseconds,
        "preferred_batch_size": list(config.dynamic_batching.preferred_batch_size),
        "max_batch_size": config.max_batch_size,
        "instance_count": sum(_instance_counts(config).values()) or 1,
    }


def _instance_counts(config: ModelConfig) -> dict[int, int]:
    """By the index of each group that takes requests."""
    groups = enumerate(config.instance_group)
    return {index: max(1, group.count) for index, group in groups if not group.passive}


def edit_batching(
    text: str,
    *,
    max_queue_delay_microseconds: int | None = None,
    preferred_batch_size: Sequence[int] | None = None,
    max_batch_size: int | None = None,
    instance_count: int | None = None,
) -> str:
    """The text with the given settings changed. None leaves a setting as it is.

    `instance_count` is the total of all instance groups. A new `max_batch_size` drops the preferred
    sizes above it, unless new ones are given too.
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
        text = _with_instances(text, config, _whole("instance_count", instance_count, 1))
    return text


def _with_instances(text: str, config: ModelConfig, total: int) -> str:
    """The first group grows. To shrink, later groups give up instances first, and go at none."""
    counts = _instance_counts(config) or {len(config.instance_group): 1}
    first, *later = counts
    surplus = sum(counts.values()) - total
    for index in reversed(later):
        count = max(0, counts[index] - max(0, surplus))
        surplus -= counts[index] - count
        path = f"instance_group[{index}]"
        text = set_field(text, f"{path}.count", count) if count else set_field(text, path, None)
    return set_field(text, f"instance_group[{first}].count", counts[first] - surplus)


def edit_served_batching(text: str, served: ModelConfig | None, **settings: Any) -> str:
    """Like `edit_batching`, but it also writes what the settings need from the served config."""
    sizes, maximum = settings.get("preferred_batch_size"), settings.get("max_batch_size")
    if served and sizes is not None and maximum is None and not parse(text).max_batch_size:
        settings["max_batch_size"] = served.max_batch_size or None
    # A model.py and an ensemble have only the axes that their author wrote.
    may_gain_axis = served and not served.max_batch_size and served.backend not in ("", "python")
    if settings.get("max_batch_size") and may_gain_axis:
        text = with_batch_axis(text)
    if settings.get("max_batch_size") and served and not served.max_batch_size:
        # A guessed size that the row check refused becomes the user's once its comment is gone.
        newline = newline_of(text)
        text = text.replace(_BATCHES.replace("\n", newline), newline)
    return edit_batching(text, **settings)


def shown_batching(written: ModelConfig, served: ModelConfig | None) -> dict[str, Any]:
    """What controls show. The preferred size that is filled in, the maximum, has no effect."""
    sizes = list(written.dynamic_batching.preferred_batch_size)
    config = served or written
    scheduler = config.WhichOneof("scheduling_choice")
    return batching_of(config) | {"preferred_batch_size": sizes, "scheduler": scheduler}


@dataclass(frozen=True)
class BatchingEdits:
    """Edits in a row. Each is made to the text before the first, so going back loses nothing."""

    origin: str
    served: ModelConfig | None  # what `origin` serves
    settings: Mapping[str, Any]
    text: str

    @classmethod
    def of(cls, text: str, served: ModelConfig | None) -> "BatchingEdits":
        return cls(text, served, {}, text)

    def then(self, settings: Mapping[str, Any], *, by_slider: bool) -> "BatchingEdits":
        """A slider that is back where it began writes nothing, not even a default."""
        given = {name: value for name, value in settings.items() if value is not None}
        if "preferred_batch_size" in given:
            given["preferred_batch_size"] = as_list(
                "preferred_batch_size", given["preferred_batch_size"]
            )
        merged = {**self.settings, **given}
        for name in given if by_slider else ():
            others = {key: value for key, value in merged.items() if key != name}
            written = parse(self._edited(others, {}))
            if shown_batching(written, self.served)[name] == given[name]:
                merged = others
        return replace(self, settings=merged, text=self._edited(merged, given))

    def _edited(self, settings: Mapping[str, Any], given: Mapping[str, Any]) -> str:
        sizes, limit = settings.get("preferred_batch_size"), settings.get("max_batch_size")
        if sizes and limit is not None and "preferred_batch_size" not in given:
            most = _whole("max_batch_size", limit, 0)
            settings = {**settings, "preferred_batch_size": [n for n in sizes if n <= most]}
        return edit_served_batching(self.origin, self.served, **settings)


def _whole(name: str, value: object, least: int) -> int:
    if isinstance(value, float) and value.is_integer():  # 2e3, or a slider's 8.0
        value = int(value)
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or int(value) < least:
        message = f"{name} must be a whole number, {least} or more, not {brief(repr(value))}"
        raise ConfigError([error(message)])
    return int(value)
