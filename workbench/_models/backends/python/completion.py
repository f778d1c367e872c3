"""The parts of `auto_complete_config` that need no process."""

import ast
from collections.abc import Hashable
from pathlib import Path

from workbench._base.errors import LoadError
from workbench._triton.config import ModelConfig
from workbench._triton.config.proto import copy_of


def may_complete(file: Path) -> bool:
    """False if the text shows that there is no `auto_complete_config`, which saves a process."""
    if file.suffix != ".py":
        raise LoadError(f"{file} must end in .py; rename it, and change default_model_filename")
    try:
        source = file.read_bytes()
    except OSError as error:
        raise LoadError(
            f"cannot read {file}: {error.strerror}; a Python model's version folder needs "
            "that file, with a class TritonPythonModel"
        ) from None
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return True  # importing it gives the whole story
    is_plain = any(
        isinstance(node, ast.ClassDef)
        and node.name == "TritonPythonModel"
        and not (node.bases or node.keywords or node.decorator_list)
        for node in tree.body
    )
    return not is_plain or b"auto_complete_config" in source


def what_matters(config: ModelConfig) -> Hashable:
    """Equal for configs that differ only in the queue delay, which a slider changes often."""
    config = copy_of(config)
    if config.HasField("dynamic_batching"):
        config.dynamic_batching.max_queue_delay_microseconds = 0
    key: bytes = config.SerializeToString(deterministic=True)
    return key


def merged(written: ModelConfig, completed: ModelConfig) -> ModelConfig:
    """The written config with those of the model's changes that Triton takes."""
    config = copy_of(written)
    config.max_batch_size = completed.max_batch_size
    for side in ("input", "output"):
        config.ClearField(side)
        getattr(config, side).extend(getattr(completed, side))
    blocks = ["model_transaction_policy"]
    if not written.WhichOneof("scheduling_choice"):
        blocks += ["dynamic_batching", "sequence_batching"]
    for block in blocks:
        if completed.HasField(block):
            getattr(config, block).CopyFrom(getattr(completed, block))
    return config
