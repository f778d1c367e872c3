"""The config that a freshly exported model starts with, and switching its batch axis off and on."""

from collections.abc import Iterator
from typing import Any

from workbench._triton.config.completion import can_batch, complete
from workbench._triton.config.editing import fixed
from workbench._triton.config.findings import Fix
from workbench._triton.config.forms import to_text
from workbench._triton.config.parsing import parse
from workbench._triton.config.paths import keyed
from workbench._triton.config.proto import ModelConfig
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
    for path, tensor in _tensors(config):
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
    return fixed(text, Fix("turn batching off", (), unbatching(parse(text))))


def with_batch_axis(text: str) -> str:
    """For a config without batching whose dims all start with -1: that axis becomes the batch.

    Any other config is returned as it is. The caller sets max_batch_size.
    """
    config = parse(text)
    tensors = list(_tensors(config))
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
    return fixed(text, Fix("turn batching on", (), settings)).replace(_DOES_NOT_BATCH, "\n")


def _tensors(config: ModelConfig) -> Iterator[tuple[str, Any]]:
    for side in ("input", "output"):
        for index, tensor in enumerate(getattr(config, side)):
            yield f"{side}[{index}]", tensor
