"""Completes a config from its model, keeping a guessed batch axis only if the model bears it out.

Triton takes any variable first axis for a batch. That axis may as well be a picture's channels or
a signal's time, and then merging requests or cutting one would change the answers.
"""

from dataclasses import replace

from workbench._models.backends.base import Autofill, Backend, ModelSource
from workbench._models.backends.formats import explaining_format
from workbench._models.loading.row_check import check_rows
from workbench._models.loading.row_comparison import RowVerdict
from workbench._triton.config import Finding, ModelConfig, parse, to_text
from workbench._triton.config.batching import BATCH_SIZE, without_batching
from workbench._triton.config.findings import setting, warning
from workbench._triton.config.proto import copy_of


def completed_config(
    source: ModelSource, backend: Backend, autofill: Autofill
) -> tuple[ModelConfig, list[Finding]]:
    """The config to serve or export, and a warning if a batch axis was given up."""
    with explaining_format(source.file, source.folder, backend.name):
        completed = backend.complete(source, autofill)
    written, size = source.config, completed.max_batch_size
    # A model.py that sets the size, and a config with a ragged input, ask for batches themselves.
    is_asked = written.max_batch_size or any(each.allow_ragged_batch for each in written.input)
    if is_asked or not size or not backend.graph:
        return completed, []
    verdict = check_rows(replace(source, config=completed), backend)
    if verdict.independent:
        return completed, []
    if written.HasField("sequence_batching"):  # its state and controls keep their batch axis
        config = copy_of(written)
        config.max_batch_size = 1
    else:
        config = parse(without_batching(to_text(written)))
    completed = backend.complete(replace(source, config=config), replace(autofill, enabled=False))
    line = f"max_batch_size: {size}"
    message = (
        f"the model is not batched, because {verdict.reason}. If its first axis is a batch all the "
        f"same, write {line} in config.pbtxt"
    )
    fix = setting(f"write {line}", "max_batch_size", size, certain=False)
    return completed, [warning(message, "max_batch_size", fix)]


def unbatched_note(verdict: RowVerdict) -> str:
    """For a config that was written with every axis in its dims."""
    return (
        f"The model is not batched, because {verdict.reason}. If its first axis is a batch all the "
        f"same, write max_batch_size: {BATCH_SIZE} and dynamic_batching {{ }} in config.pbtxt and "
        f"drop the first -1 of each dims, as configure(max_batch_size={BATCH_SIZE}) does."
    )
