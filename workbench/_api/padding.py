"""`Model.pad`: checks that padding leaves a model's answers alone, and serves the padding step."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from workbench._base.errors import RequestError, UnsupportedError, WorkbenchError
from workbench._base.ranges import whole_number
from workbench._models.adding import padding_step
from workbench._models.adding.generated import check_replaceable, header
from workbench._models.adding.padding_checks import padder_in, store_padder
from workbench._models.adding.padding_step import CHANGED, Padder
from workbench._models.loading.agreement import Agreement, DisagreementError, check_agreement
from workbench._server import ModelStatus, ServedModel, ServerCore
from workbench._triton.casting import cast
from workbench._triton.config import ModelConfig, batching_of, edit_batching, parse, to_text
from workbench._triton.config.contract import Contract, TensorConfig
from workbench._triton.config.findings import quoted
from workbench._triton.data_sets import DataSet, requests_of
from workbench._triton.samples import role_of, sample_input, sample_shape
from workbench._triton.tensors import Tensors

if TYPE_CHECKING:
    from workbench._api.model import Model

_SAMPLE_LENGTHS = (3, 7, 16)
_MOST_CHECKED, _MAX_LENGTH = 32, 1 << 24
_LONG_DELAY = 1000  # microseconds


def add_padding(
    model: "Model", name: str, to: int | str, inputs: DataSet, values: Mapping[str, float]
) -> list[str]:
    """Serve the step as `name`. Returns a few sentences on what was done."""
    served = model._served(None)
    contract = served.contract
    _check_paddable(served)
    batching = batching_of(served.config)
    batching["instance_count"] = max(1, len(served.placements))
    if name in model._server:
        check_replaceable(model._core.folder(name), "pad")
        tuned = batching_of(parse(model._core.folder(name).read_config() or ""))
        batching = tuned if tuned["max_batch_size"] <= contract.max_batch_size else batching
    if name == model.name:
        raise RequestError(f"the step calls '{name}', so it needs a name of its own")
    length = (
        0 if to == "longest" else whole_number('to, unless it is "longest",', to, 1, _MAX_LENGTH)
    )
    if not isinstance(values, Mapping):
        raise RequestError("values must be a dict by input name, as in {'input_ids': 50256}")
    fill = {key: cast(key, contract.input(key).datatype, v).item() for key, v in values.items()}
    axes = {key: _free_axes(spec) for key, spec in contract.inputs.items()}
    padder = Padder(model.name, served.version, length, axes, {}, fill)
    padder.digest = model._core.digest(model.name, served.version)
    if not padder.digest:
        raise RequestError(
            f"the files of '{model.name}' have changed since it was loaded; take them in with "
            f"server.load({model.name!r}) first"
        )
    requests = _test_requests(contract, padder, inputs)
    answers = {size: model.infer(request) for size, request in requests.items()}
    padder.outputs = {
        key: [
            axis
            for axis in _free_axes(spec)
            if all(answer[key].shape[axis] == size for size, answer in answers.items())
        ]
        for key, spec in contract.outputs.items()
    }
    notes = [_check_answers(model, padder, requests)]
    delay = served.config.dynamic_batching.max_queue_delay_microseconds
    if delay >= _LONG_DELAY:
        notes.append(
            f"A batch waits up to {delay:,} µs here, and again in '{model.name}'; set that "
            "model's max_queue_delay_microseconds to 0."
        )
    text = header("pad") + edit_batching(to_text(_config(name, served, padder)), **batching)
    code = Path(padding_step.__file__).read_bytes()
    return [*notes, *model._core.add_generated(name, text, [model.name], code)]


def notes_on_steps(core: ServerCore, name: str) -> Iterator[str]:
    """For a model that has a new version, a sentence on each step that pads for it."""
    for step in core.statuses():
        if step.newest and (padder := padder_in(step.newest)) and padder.model == name:
            yield f"'{step.name}' will not pad for this version until you call pad() again."


def why_not_padding(core: ServerCore, step: ModelStatus) -> str:
    """A sentence, if this is a padding step and the model that was checked is not served."""
    if not (step.newest and (padder := padder_in(step.newest))):
        return ""
    with suppress(WorkbenchError):
        if padder.digest and core.digest(padder.model, padder.version) == padder.digest:
            return ""
    return f"Requests run alone and unpadded, as {CHANGED.format(padder.model)}."


def _free_axes(spec: TensorConfig) -> list[int]:
    return [axis for axis, size in enumerate(spec.shape) if axis and size == -1]


def _check_paddable(served: ServedModel) -> None:
    name = served.config.name
    if served.decoupled or served.config.HasField("sequence_batching"):
        raise UnsupportedError(f"'{name}' streams or keeps sequences, so it cannot be padded")
    if served.steps:  # whose models can change after the check, with no new version of it
        steps = quoted(step.model for step in served.steps)
        raise RequestError(f"'{name}' is an ensemble; call pad() on one of its steps, {steps}")
    if served.contract.max_batch_size < 2:
        raise RequestError(
            f"'{name}' does not batch, so padding would gain nothing; see its notices, or call "
            "configure(max_batch_size=32) first"
        )
    if not any(map(_free_axes, served.contract.inputs.values())):
        raise RequestError(f"no input of '{name}' has a -1 in its dims, so none varies")


def _test_requests(contract: Contract, padder: Padder, inputs: DataSet) -> dict[int, Tensors]:
    """One row for each of a few lengths, from the shortest to the longest."""
    if inputs is None:
        has_mask = any(role_of(spec) == "mask" for spec in contract.inputs.values())
        # Made-up texts are all alike to a classifier, which gives them one label, padded or not.
        if not (has_mask and any("FP" in spec.datatype for spec in contract.outputs.values())):
            why = "gives no scores" if has_mask else "takes no mask"
            raise RequestError(
                f"'{contract.model}' {why}, so only real data can show that padding leaves "
                "its answers alone; give some of different lengths as inputs="
            )
        random, specs = np.random.default_rng(0), contract.inputs.values()
        requests = [
            {s.name: sample_input(random, s, sample_shape(s, 1, length))[0] for s in specs}
            for length in _SAMPLE_LENGTHS
        ]
    else:
        requests = requests_of(contract, inputs)
    by_length = {length: each for each in requests if (length := padder.length_of(each))}
    if len(by_length) < 2:
        raise RequestError(
            "inputs must have at least two lengths. A request has a length if all its variable "
            "axes are of one size"
        )
    lengths = sorted(by_length)
    chosen = [lengths[round(at)] for at in np.linspace(0, len(lengths) - 1, _MOST_CHECKED)]
    return {size: {key: rows[:1] for key, rows in by_length[size].items()} for size in chosen}


def _check_answers(model: "Model", padder: Padder, requests: Mapping[int, Tensors]) -> str:
    longest = requests[max(requests)]

    def padded(request: Tensors) -> Tensors:
        has_same_inputs = request.keys() == longest.keys()
        return padder.answer([request, longest if has_same_inputs else request], alone)[0]

    def alone(request: Tensors) -> Tensors:
        return dict(model.infer(request, version=padder.version))

    def on_either_side() -> Agreement:
        try:
            return check_agreement(alone, padded, requests.values())
        except DisagreementError:
            padder.left = True  # as a decoder needs that answers from its last position
            with suppress(WorkbenchError):
                return check_agreement(alone, padded, requests.values())
            raise

    try:
        agreement = on_either_side()
    except DisagreementError as error:
        raise RequestError(
            f"nothing was added, as padding changes the answers of '{model.name}': output {error}. "
            "The model must take a mask and use it. If it needs other padding than 0, give that as "
            "in values={'input_ids': tokenizer.pad_token_id}"
        ) from None
    except WorkbenchError as error:
        size = max(padder.length, *requests)
        raise RequestError(f"'{model.name}' fails on a batch padded to {size}: {error}") from None
    if agreement.unchecked:
        raise RequestError(
            f"nothing was added, as {quoted(sorted(agreement.unchecked))} is random or NaN, so "
            "padded answers cannot be checked; give inputs= that have a definite answer"
        )
    return (
        f"At {len(requests)} lengths from {min(requests)} to {max(requests)}, padded answers equal "
        f"unpadded ones, {agreement.closeness}.{' It pads on the left.' * padder.left}"
    )


def _config(name: str, served: ServedModel, padder: Padder) -> ModelConfig:
    config = ModelConfig(name=name, backend="python")
    config.max_batch_size = served.contract.max_batch_size
    for tensor in served.config.input:
        own = config.input.add(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims)
        own.optional, own.allow_ragged_batch = tensor.optional, -1 in tensor.dims
    for tensor in served.config.output:
        config.output.add(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims)
    config.instance_group.add(kind="KIND_CPU")
    store_padder(config, padder)
    return config
