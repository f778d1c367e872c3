"""Serves a Python function as a model. It stays in memory, so its version folder is empty."""

from collections.abc import Container, Mapping
from functools import partial
from typing import Any

import numpy as np

from workbench._base.errors import LoadError
from workbench._models.backends.base import ModelSource
from workbench._models.backends.function import ArrayFunction, FunctionBackend
from workbench._models.loading.agreement import allowed_difference, difference_between
from workbench._models.loading.planning import unbatched_note
from workbench._models.loading.row_check import RowVerdict, check_rows
from workbench._models.repository import ModelFolder
from workbench._triton.config import ModelConfig, complete, config_for, parse
from workbench._triton.config.batching import has_guessed_batching, without_batching
from workbench._triton.tensors import Signature, Tensors, as_array, as_bytes_tensor

_STREAMS = """
# The function yields any number of responses. Each instance runs one stream at a time.
model_transaction_policy { decoupled: true }
"""


def learn_function(call: Any, example: object) -> tuple[ArrayFunction, Signature, Tensors]:
    """The function, its tensors, and the example as arrays by input name."""
    function, signature = ArrayFunction.learn(call, example)
    named = example if isinstance(example, Mapping) else {signature.inputs[0].name: example}
    rows = {}
    for spec in signature.inputs:
        array = as_array(named[spec.name])
        rows[spec.name] = as_bytes_tensor(array) if spec.datatype == "BYTES" else array
    return function, signature, rows


def store_function(
    function: ArrayFunction,
    signature: Signature,
    example: Tensors,
    folder: ModelFolder,
    backend: FunctionBackend,
) -> list[str]:
    name = folder.name
    write = partial(config_for, name, signature, platform="", backend=FunctionBackend.name)
    text = folder.read_config()
    notes = [_check_imported(function, example)] if function.imported_because else []
    if text == without_batching(write()):  # it was written for an earlier function's rows
        text = None
    if text is not None and _is_decoupled(text) != function.streams:
        text = None
        notes.append("Only one of the two functions streams, so the config is a new one.")
    if text is not None:
        try:
            complete(parse(text), signature)
        except LoadError:
            text = None
            notes.append("The function's tensors changed, so its config is a new one.")
    if text is None:
        text = write(max_batch_size=0) + _STREAMS if function.streams else write()
    if has_guessed_batching(text):
        verdict = _check_function(folder, function, signature, parse(text), example)
        if not verdict.independent:
            text = without_batching(text)  # clients send the same shapes either way
            notes.append(unbatched_note(verdict))
    with folder.new_version() as version:
        backend.register(name, version.number, function, signature)
    folder.write_config(text)
    return notes


def _is_decoupled(text: str) -> bool:
    try:
        return bool(parse(text).model_transaction_policy.decoupled)
    except LoadError:
        return False


def _check_imported(function: ArrayFunction, example: Tensors) -> str:
    """A module that the server imports lacks what the notebook has changed in it since."""
    cause = f"the function could not be copied whole ({function.imported_because})"
    answers = function.tensors({name: array.copy() for name, array in example.items()})
    for name, expected in function.example_outputs.items():
        if difference_between(expected, answers.get(name, np.empty(0))) > allowed_difference(
            expected
        ):
            raise LoadError(
                f"{cause}, and with your modules imported afresh it gives another answer to the "
                "example. Set up its state when the module is imported, or serve without "
                "process=True"
            )
    return f"The server imported your modules from their files, because {cause}."


def _check_function(
    folder: ModelFolder,
    function: ArrayFunction,
    signature: Signature,
    config: ModelConfig,
    example: Tensors,
) -> RowVerdict:
    """Check its rows on a backend of its own, so that the server never sees the test."""
    backend = FunctionBackend()
    backend.register(folder.name, 1, function, signature)
    config.name, config.backend = folder.name, backend.name
    return check_rows(ModelSource(folder.path, 1, config), backend, example)


def forget_functions(folder: ModelFolder, backend: FunctionBackend, keep: Container[int]) -> None:
    """Drop the older functions, or each run of a cell would keep all that they refer to."""
    for version in folder.versions()[:-1]:
        if version not in keep:
            backend.forget(folder.name, version)
            (folder.path / str(version)).rmdir()
