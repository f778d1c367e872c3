"""The values that Triton gives to the fields that a config leaves out."""

from collections.abc import Sequence

from workbench._triton.config.findings import raise_errors
from workbench._triton.config.proto import ModelConfig, copy_of, schema
from workbench._triton.config.rules_tensors import unfinished_tensors
from workbench._triton.config.validation import validate

_SEQUENCE_IDLE_MICROSECONDS = 1_000_000


def with_defaults(
    config: ModelConfig, *, cpu_instances: int = 1, gpus: Sequence[int] = ()
) -> ModelConfig:
    """The config as it is served. `gpus` are the devices that the model's runtime can use."""
    raise_errors([*validate(config, None), *unfinished_tensors(config, "error")])
    config = copy_of(config)
    if not config.HasField("version_policy"):
        config.version_policy.latest.num_versions = 1
    _fill_scheduler(config)
    if config.HasField("ensemble_scheduling"):
        config.model_transaction_policy.SetInParent()
    else:
        for side in ("input_pinned_memory", "output_pinned_memory"):
            if not config.optimization.HasField(side):
                getattr(config.optimization, side).enable = True
        _fill_groups(config, cpu_instances, gpus)
    return config


def _fill_scheduler(config: ModelConfig) -> None:
    batcher = config.dynamic_batching if config.HasField("dynamic_batching") else None
    if config.HasField("sequence_batching"):
        sequences = config.sequence_batching
        if not sequences.max_sequence_idle_microseconds:
            sequences.max_sequence_idle_microseconds = _SEQUENCE_IDLE_MICROSECONDS
        batcher = sequences.oldest if sequences.HasField("oldest") else None
    if batcher is not None and not batcher.preferred_batch_size and config.max_batch_size > 0:
        batcher.preferred_batch_size.append(config.max_batch_size)


def _fill_groups(config: ModelConfig, cpu_instances: int, gpus: Sequence[int]) -> None:
    kinds = schema.ModelInstanceGroup
    if not config.instance_group:
        config.instance_group.add(name=config.name)
    for index, group in enumerate(config.instance_group):
        group.name = group.name or f"{config.name}_{index}"
        if group.kind == kinds.KIND_AUTO:
            # A group that lists GPUs asks for them, and is treated like any such request.
            group.kind = kinds.KIND_GPU if gpus or group.gpus else kinds.KIND_CPU
        if group.count < 1:
            group.count = cpu_instances if group.kind == kinds.KIND_CPU else 1
        if group.kind == kinds.KIND_GPU and not group.gpus:
            group.gpus.extend(gpus)
