"""`:classify` and `:regress`, whose requests list the features of each example."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from workbench._base.errors import RequestError
from workbench._base.tensorflow import import_tensorflow
from workbench._triton.config.findings import brief, quoted
from workbench._triton.protocol import json_values
from workbench._triton.protocol.json_pieces import LISTS, LongList
from workbench._triton.protocol.limits import Limits
from workbench._triton.protocol.v1 import predict, values
from workbench._triton.tensors import Array, Tensors, TensorSpec, format_shape

Features = dict[str, Any]
Examples = list[Features] | LongList
_MOST_MESSAGES = _MOST_VALUES = 1_000_000  # of tf.Example, and in one; each takes about 50 bytes


def read(fields: dict[str, Any]) -> tuple[Examples, Features]:
    """The examples, and the context that they share."""
    examples, context = fields.get("examples"), fields.get("context", {})
    if not (isinstance(examples, LISTS) and set(map(type, examples)) == {dict}):
        raise RequestError("the request needs 'examples': a list of objects, each of features")
    if not isinstance(context, dict):
        raise RequestError("'context' must be an object of features")
    for example in examples if context else ():
        for name in example:
            if name in context:
                raise RequestError(f"'{brief(name)}' is in 'context' and in an example; keep one")
    return examples, context


def as_serialized(
    spec: TensorSpec, examples: Examples, context: Features, limits: Limits
) -> Tensors:
    """For a signature that parses tf.Example messages."""
    if len(examples) > _MOST_MESSAGES:
        raise RequestError(f"send at most {_MOST_MESSAGES:,} examples in one request")
    shared = _serialized(context, limits)
    limits.check_tensor(spec.name, "UINT8", [len(examples), len(shared)])
    # Two protobuf messages, one after the other, read as their union.
    return {spec.name: np.array([shared + _serialized(each, limits) for each in examples], object)}


def _serialized(features: Features, limits: Limits) -> bytes:
    example, count = import_tensorflow().train.Example(), 0
    for name, value in features.items():
        items = value if isinstance(value, LISTS) else [value]
        if (count := count + len(items)) > _MOST_VALUES:
            raise RequestError(
                f"an example may hold {_MOST_VALUES:,} values; send larger ones to :predict"
            )
        kinds = set(map(type, items))
        if kinds.intersection(LISTS):
            raise RequestError(f"feature '{brief(name)}' must be one value or a flat list")
        if kinds & {str, dict}:
            datatype, field = "BYTES", "bytes_list"
        elif float in kinds:
            datatype, field = "FP32", "float_list"
        else:
            datatype, field = "INT64", "int64_list"
        feature = example.features.feature[name]
        if items:
            array = values.read(TensorSpec(brief(name), datatype, None), items, limits)
            getattr(feature, field).value.extend(array.tolist())
    return bytes(example.SerializeToString())


def as_inputs(
    specs: Sequence[TensorSpec], examples: Examples, context: Features, limits: Limits
) -> Tensors:
    """For any other model: each feature is the input of that name."""
    first = next(iter(examples))

    def read_some(rows: list[Features], start: int) -> Tensors:
        named = predict.columns("examples", first, rows, start)
        values.check_names(specs, [*named, *context])
        return {s.name: values.read(s, named[s.name], limits) for s in specs if s.name in named}

    columns, inputs = values.read_rows(examples, read_some, limits), {}
    for spec in specs:
        if spec.name in columns:
            array = columns[spec.name]
        elif spec.name in context:
            row = values.read(spec, [context[spec.name]], limits)
            limits.check_tensor(spec.name, spec.datatype, [len(examples), row.size])
            array = row.repeat(len(examples), axis=0)
        else:
            continue
        wanted = (len(examples), *(spec.shape or ())[1:])
        fits = spec.shape and -1 not in wanted and math.prod(wanted) == array.size
        inputs[spec.name] = array.reshape(wanted) if fits else array
    return inputs


def encode_regression(count: int, outputs: Tensors) -> dict[str, Any]:
    name = _numbers(outputs, "outputs")
    if name is None or outputs[name].size != count:
        raise _unfit(":regress needs one number", outputs)
    return {"results": values.write(name, outputs[name].ravel())}


def encode_classes(
    count: int, labels: Mapping[str, Sequence[str]], outputs: Tensors
) -> dict[str, Any]:
    name, classes = _numbers(outputs, "scores"), outputs.get("classes")
    if classes is not None and (classes.dtype != object or classes.ndim != 2):
        classes = None
    scores: Array = outputs[name] if name else np.zeros(() if classes is None else classes.shape)
    if (
        scores.ndim != 2
        or len(scores) != count
        or (classes is not None and classes.shape != scores.shape)
    ):
        raise _unfit(":classify needs a list of scores", outputs)
    width = scores.shape[1]
    listed = [*labels.get(name or "", ()), *[""] * width][:width]

    def write(some: slice) -> object:
        numbers = scores[some].tolist()
        names = (
            [listed] * len(numbers) if classes is None else values.listed("classes", classes[some])
        )
        return [list(zip(*row, strict=True)) for row in zip(names, numbers, strict=True)]

    return {"results": json_values.write_rows(count, scores.size, write)}


def _numbers(outputs: Tensors, usual: str) -> str | None:
    """The output that has the usual name, or else the only one of floats."""
    floats = [name for name, array in outputs.items() if "float" in array.dtype.name]
    return usual if usual in floats else floats[0] if len(floats) == 1 else None


def _unfit(need: str, outputs: Tensors) -> RequestError:
    shapes = quoted(f"{name} {format_shape(array.shape)}" for name, array in outputs.items())
    return RequestError(
        f"{need} for each example, but the model gives {shapes}; name another signature_name, "
        "or call :predict"
    )
