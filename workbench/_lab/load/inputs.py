"""The requests that a load sends in turn: made up, or cut from a user's data set."""

import itertools
import math
from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any, TypeAlias

import numpy as np

from workbench._base.errors import RequestError, UnavailableError, WorkbenchError
from workbench._base.ranges import whole_number
from workbench._lab.load.messages import SequencePlan
from workbench._triton.client import Client, Endpoint, Version
from workbench._triton.config.contract import Contract, TensorConfig
from workbench._triton.data_sets import DataSet, paths_in, requests_of, streams_of
from workbench._triton.data_sets import rows_in as rows_in
from workbench._triton.input_data import Shapes, check_size, parse_shape, shape_needed
from workbench._triton.samples import may_be_picture, sample_input, usual_dims, with_pictures
from workbench._triton.tensors import Tensors, dtype_of, format_shape

Inputs: TypeAlias = DataSet | None  # or "random" or "zero"
_STRING_LENGTH = 128  # as in perf_analyzer
_STRING_COUNT = 256
_PICTURES = object()  # as "random", with a picture in place of words
_TRY_SECONDS = 2
_SEQUENCE_LENGTH = 20  # as in perf_analyzer


def contract_for_load(metadata: dict[str, Any], config: dict[str, Any]) -> Contract:
    """Describe a model from a server's JSON, or refuse one that a load cannot measure."""
    contract = Contract.from_metadata(metadata, config)
    if not contract.inputs:
        raise WorkbenchError(f"the server names no inputs for the model '{contract.model}'")
    return contract


def is_made_up(inputs: Inputs) -> bool:
    is_named = isinstance(inputs, str) and inputs in ("random", "zero")
    return is_named or inputs is None or inputs is _PICTURES


def suited_inputs(
    endpoint: Endpoint, model: Contract, version: Version, inputs: Inputs, shapes: Any
) -> Inputs:
    """`inputs`, unless they are random words that the model fails on, and it takes a picture."""
    is_unsure = any(map(may_be_picture, model.inputs.values())) and not model.decoupled
    if not (is_unsure and is_made_up(inputs) and inputs != "zero"):
        return inputs

    def fails(kind: Inputs) -> bool:
        [request] = build_requests(model, kind, shapes)
        try:
            with closing(Client(endpoint, timeout=_TRY_SECONDS)) as client:
                client.infer(model.model, request, version=version)
        except WorkbenchError as error:
            return not isinstance(error, UnavailableError)  # a slow answer is no refusal
        return False

    return _PICTURES if fails(inputs) and not fails(_PICTURES) else inputs


def size_notices(model: Contract, inputs: Inputs, shapes: Mapping[str, Any] | None) -> list[str]:
    """Say which sizes made-up data gives to the variable inputs, if the user chose none."""
    sent = [
        f"'{tensor.name}' as {format_shape(_dims(model, tensor))}"
        for tensor in model.inputs.values()
        if -1 in tensor.dims and not tensor.optional and tensor.name not in (shapes or {})
    ]
    if not (sent and is_made_up(inputs)):
        return []
    return [
        f"The inputs vary in size, and were made up: {', '.join(sent)}. Your own inputs or "
        "shapes would measure real sizes."
    ]


def build_requests(
    model: Contract,
    inputs: Inputs,
    shapes: Mapping[str, Sequence[int]] | None = None,
    batch_size: int | None = None,
) -> list[Tensors]:
    """Turn a load's `inputs`, `shapes` and `batch_size` options into its requests."""
    if not isinstance(shapes, Mapping | None):
        raise RequestError(f"shapes must be a dict such as {{'INPUT': [3, 224]}}, not {shapes!r}")
    chosen = {name: parse_shape(model, name, shape) for name, shape in (shapes or {}).items()}
    rows = 1 if batch_size is None else whole_number("batch_size", batch_size, 1, 2**20)
    _check_rows(model, rows)
    if is_made_up(inputs):
        request = _made_up(model, chosen, rows, zero=inputs == "zero")
        return [(inputs is _PICTURES and with_pictures(model.inputs.values(), request)) or request]
    requests = requests_of(model, inputs, chosen)
    if batch_size is not None and model.batched:
        samples = [
            {name: array[row, ...] for name, array in request.items()}
            for request in requests
            for row in range(rows_in(model, request))
        ]
        return _batched(samples, rows)
    _check_rows(model, max(rows_in(model, request) for request in requests))
    check_size(sum(map(_size, requests)), "these arrays")
    return requests


def sequence_plan(
    model: Contract,
    configs: Sequence[dict[str, Any]],
    count: int,
    inputs: Inputs,
    shapes: Mapping[str, Sequence[int]] | None,
    length: int | None,
) -> SequencePlan | None:
    """How `count` requests form sequences, or None if the model needs none from its clients.

    `configs` are the model's and its members'. Unless `length` is given, a file's streams are the
    sequences.
    """
    batchers = [each["sequence_batching"] for each in configs if "sequence_batching" in each]
    batchers = [each for each in batchers if not each.get("iterative_sequence")]
    if not batchers:
        if length is not None:
            raise RequestError(f"'{model.model}' takes no sequences; leave out the sequence length")
        return None
    if length is None and not is_made_up(inputs) and (paths := paths_in(inputs)):
        chosen = {name: parse_shape(model, name, shape) for name, shape in (shapes or {}).items()}
        lengths = [len(stream) for stream in streams_of(model, paths, chosen)]
    else:
        length = whole_number(
            "sequence_length", _SEQUENCE_LENGTH if length is None else length, 1, 10**6
        )
        lengths = [length] * math.ceil(count / length)
    steps = itertools.cycle(range(count))
    text_ids = any(
        control.get("data_type") == "TYPE_STRING"
        for batcher in batchers
        for tensor in batcher.get("control_input", [])
        for control in tensor.get("control", [])
    )
    return SequencePlan([list(itertools.islice(steps, each)) for each in lengths], text_ids)


def _size(tensors: Tensors) -> int:
    return sum(
        array.nbytes + (sum(map(len, array.flat)) if array.dtype == object else 0)
        for array in tensors.values()
    )


def _dims(model: Contract, tensor: TensorConfig) -> tuple[int, ...]:
    dims = tensor.dims
    if not model.batched and all(each.dims[:1] == (-1,) for each in model.inputs.values()):
        # One row, as a model that lost its batch axis expects.
        return (1, *usual_dims(tensor, dims[1:], model.decoupled))
    return usual_dims(tensor, dims, model.decoupled)


def _made_up(model: Contract, shapes: Shapes, rows: int, *, zero: bool) -> Tensors:
    everything = list(model.inputs.values())
    wanted = [tensor for tensor in everything if not tensor.optional or tensor.name in shapes]
    random, request, size = np.random.default_rng(0), {}, 0
    letters = random.integers(ord("a"), ord("z") + 1, (_STRING_COUNT, _STRING_LENGTH), np.uint8)
    words = [row.tobytes() for row in letters]
    for tensor in wanted or everything:
        dims = shapes.get(tensor.name, _dims(model, tensor))
        if -1 in dims:
            raise shape_needed(tensor)
        shape = (rows, *dims) if model.batched else dims
        dtype = dtype_of(tensor.datatype, tensor.name)
        width = _STRING_LENGTH if tensor.datatype == "BYTES" else dtype.itemsize
        size += math.prod(shape) * width
        check_size(size, f"input '{tensor.name}'")
        if zero:
            nothing = b"0" if tensor.datatype == "BYTES" else 0
            request[tensor.name] = np.full(shape, nothing, dtype)
        else:
            request[tensor.name], _ = sample_input(
                random, tensor, shape, words=words, streams=model.decoupled
            )
    return request


def _batched(samples: list[Tensors], rows: int) -> list[Tensors]:
    """Consecutive samples as requests of `rows` rows, going round again to fill the last."""
    count = math.ceil(len(samples) / rows)
    check_size(sum(map(_size, samples)) * count * rows / len(samples), "these samples")
    requests = []
    for first in range(0, len(samples), rows):
        group = [samples[(first + row) % len(samples)] for row in range(rows)]
        forms = [{name: array.shape for name, array in sample.items()} for sample in group]
        if other := next((form for form in forms if form != forms[0]), None):
            raise RequestError(
                f"samples of the shapes {forms[0]} and {other} cannot share a request; "
                "use a batch size of 1"
            )
        requests.append({name: np.stack([sample[name] for sample in group]) for name in group[0]})
    return requests


def _check_rows(model: Contract, rows: int) -> None:
    if rows > 1 and not model.batched:
        raise RequestError(f"'{model.model}' takes no batches, so the batch size must be 1")
    if model.max_batch_size and rows > model.max_batch_size:
        raise RequestError(
            f"a request of {rows} rows is more than the max_batch_size of '{model.model}', "
            f"{model.max_batch_size}; give a batch size of at most that"
        )
