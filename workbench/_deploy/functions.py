"""Turns a function that `server.add` serves into a Python model."""

import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TypeAlias

from workbench._base.errors import LoadError
from workbench._deploy.function_source import write_function
from workbench._deploy.samples import ModelSamples, generated
from workbench._models.backends.base import ModelSource
from workbench._models.backends.function import ArrayFunction
from workbench._models.backends.function_copy import throwaway_copy
from workbench._models.loading.agreement import DisagreementError, check_agreement
from workbench._models.loading.planning import versions_to_serve
from workbench._models.repository import ModelFolder
from workbench._triton.config import ModelConfig, to_text
from workbench._triton.config.contract import Contract
from workbench._triton.messages import InferRequest
from workbench._triton.tensors import Signature, Tensors

FindFunction: TypeAlias = Callable[[ModelSource], tuple[ArrayFunction, Signature]]
_MODEL = Path(__file__).with_name("function_model.py")


def as_python_model(
    folder: ModelFolder, config: ModelConfig, find: FindFunction, notes: list[str]
) -> dict[int, ArrayFunction]:
    """Rewrite `folder`, which is a copy, and `config`. Returns each version's function."""
    is_ragged = config.batch_input or any(each.allow_ragged_batch for each in config.input)
    if is_ragged or config.sequence_batching.state:
        raise LoadError("it is a function with ragged inputs or a state; write it as a model.py")
    notes.append("The function is now a Python model, with its code in function.py.")
    functions = {}
    for version in versions_to_serve(folder, config)[0]:
        functions[version] = find(ModelSource(folder.path, version, config))[0]
        if captured := write_function(functions[version], folder.path / str(version)):
            notes.append(f"The image holds the present value of {', '.join(captured)}.")
        shutil.copyfile(_MODEL, folder.path / str(version) / "model.py")
    config.backend = "python"
    folder.write_config(to_text(config))
    return functions


def check_function(function: ArrayFunction, config: ModelConfig, recorded: ModelSamples) -> None:
    """Raise unless the written source answers the samples as the function in the kernel does.

    A function that could have effects is not called.
    """
    contract = Contract(config)
    try:
        copy = replace(function, call=throwaway_copy(function.call))
    except LoadError:
        return

    def original(inputs: Tensors) -> Tensors:
        request = InferRequest(config.name, None, {k: v.copy() for k, v in inputs.items()})
        contract.accept(request)
        outputs = copy.tensors(request.inputs)
        if function.streams:
            return {f"{name}[0]": array for name, array in outputs.items()}
        return contract.check_outputs(outputs, rows=request.rows, required=())

    answers = {id(each.inputs): each.outputs for each in recorded.samples}
    batches = [each.inputs for each in recorded.samples]
    try:
        check_agreement(original, lambda inputs: answers[id(inputs)], batches, reshaped=True)
        if batches:
            return
        original(next(next(generated(contract))))
        fault = recorded.unchecked  # though the original does answer
    except DisagreementError as error:
        fault = f"its output {error}"
    except Exception:  # the copy refuses random draws, and the user's code runs here
        return
    raise LoadError(
        f"written as source, {fault}. If a file or a class that it uses has changed since it was "
        "defined, restart the kernel; otherwise write it as a model.py"
    )
