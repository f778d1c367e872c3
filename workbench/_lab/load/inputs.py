"""The requests that a load sends in turn.

They are made up, given as arrays, or read from the files that perf_analyzer's --input-data takes.
"""

import base64
import json
import math
import os
from codecs import BOM_UTF8, BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from workbench._base.errors import RequestError, UnsupportedError, WorkbenchError
from workbench._base.files import as_path, decode_text
from workbench._base.ranges import whole_number
from workbench._triton.casting import arranged, cast
from workbench._triton.config.contract import Contract, TensorConfig
from workbench._triton.samples import sample_tensor
from workbench._triton.tensors import (
    Array,
    Tensors,
    dtype_of,
    format_shape,
    shape_fits,
    split_bytes,
)

Inputs: TypeAlias = str | os.PathLike[str] | Array | Mapping[str, Any] | Sequence[Any] | None
Shapes: TypeAlias = Mapping[str, tuple[int, ...]]
MAX_INPUT_BYTES = 256 * 2**20  # of all the requests that a load holds ready
_STRING_LENGTH = 128  # as in perf_analyzer
_STRING_COUNT = 256
_FORM = '{"data": [{"INPUT_NAME": [1, 2, 3]}]}'


def contract_for_load(metadata: dict[str, Any], config: dict[str, Any]) -> Contract:
    """Describe a model from a server's JSON, or refuse one that a load cannot measure."""
    contract = Contract.from_metadata(metadata, config)
    if not contract.inputs:
        raise WorkbenchError(f"the server names no inputs for the model '{contract.model}'")
    decoupled = config.get("model_transaction_policy", {}).get("decoupled")
    if decoupled or "sequence_batching" in config:
        raise UnsupportedError(
            f"'{contract.model}' {'streams its responses' if decoupled else 'takes sequences'}, "
            "and a load sends only single requests that have one response"
        )
    return contract


def is_made_up(inputs: Inputs) -> bool:
    return inputs is None or (isinstance(inputs, str) and inputs in ("random", "zero"))


def has_free_first_axis(model: Contract) -> bool:
    """Made-up inputs then have one row, as a model that lost its batch axis expects."""
    return not model.batched and all(each.dims[:1] == (-1,) for each in model.inputs.values())


def rows_in(model: Contract, request: Tensors) -> int:
    return len(next(iter(request.values()))) if model.batched else 1


def build_requests(
    model: Contract,
    inputs: Inputs,
    shapes: Mapping[str, Sequence[int]] | None = None,
    batch_size: int | None = None,
) -> list[Tensors]:
    """Turn a load's `inputs`, `shapes` and `batch_size` options into its requests."""
    if not isinstance(shapes, Mapping | None):
        raise RequestError(f"shapes must be a dict such as {{'INPUT': [3, 224]}}, not {shapes!r}")
    chosen = {name: _parse_shape(model, name, shape) for name, shape in (shapes or {}).items()}
    rows = 1 if batch_size is None else whole_number("batch_size", batch_size, 1, 2**20)
    _check_rows(model, rows)
    source = "random" if inputs is None else inputs
    if is_made_up(source):
        return [_made_up(model, chosen, rows, zero=source == "zero")]
    if paths := _paths(source):
        samples = [sample for path in paths for sample in _read_samples(path, model, chosen)]
        return _batched(model, samples, rows)
    if chosen:
        raise RequestError("arrays have their own shapes; leave out shapes")
    several = isinstance(source, list | tuple) and source and isinstance(source[0], Mapping)
    given: Any = source if several else [source]
    requests = [_from_arrays(model, arrays) for arrays in given]
    if batch_size is not None and model.batched:
        samples = [
            {name: array[row, ...] for name, array in request.items()}
            for request in requests
            for row in range(rows_in(model, request))
        ]
        return _batched(model, samples, rows)
    _check_rows(model, max(rows_in(model, request) for request in requests))
    _check_size(sum(map(_size, requests)), "these arrays")
    return requests


def _paths(source: object) -> list[Path]:
    """The files that `source` names. In a list, only path objects count: text there is data."""
    if isinstance(source, str | os.PathLike):
        return [as_path(source)]
    if isinstance(source, list | tuple) and all(isinstance(item, os.PathLike) for item in source):
        return [as_path(item) for item in source]
    return []


def _size(tensors: Tensors) -> int:
    return sum(
        array.nbytes + (sum(map(len, array.flat)) if array.dtype == object else 0)
        for array in tensors.values()
    )


def _made_up(model: Contract, shapes: Shapes, rows: int, *, zero: bool) -> Tensors:
    everything = list(model.inputs.values())
    wanted = [tensor for tensor in everything if not tensor.optional or tensor.name in shapes]
    random, request, size = np.random.default_rng(0), {}, 0
    letters = random.integers(ord("a"), ord("z") + 1, (_STRING_COUNT, _STRING_LENGTH), np.uint8)
    words = [row.tobytes() for row in letters]
    takes_rows = has_free_first_axis(model)
    for tensor in wanted or everything:
        dims = shapes.get(tensor.name, (1, *tensor.dims[1:]) if takes_rows else tensor.dims)
        if -1 in dims:
            raise _shape_needed(tensor)
        shape = (rows, *dims) if model.batched else dims
        dtype = dtype_of(tensor.datatype, tensor.name)
        width = _STRING_LENGTH if tensor.datatype == "BYTES" else dtype.itemsize
        size += math.prod(shape) * width
        _check_size(size, f"input '{tensor.name}'")
        if zero:
            nothing = b"0" if tensor.datatype == "BYTES" else 0
            request[tensor.name] = np.full(shape, nothing, dtype)
        else:
            request[tensor.name] = sample_tensor(random, tensor.datatype, shape, words=words)
    return request


def _from_arrays(model: Contract, arrays: Any) -> Tensors:
    request = {}
    for name, value in model.name_values(arrays).items():
        tensor = model.input(name)
        array = cast(tensor.name, tensor.datatype, value)
        if model.batched and array.ndim <= len(tensor.dims):
            _check_shape(tensor, array.shape)
            array = array[np.newaxis]
        _check_shape(tensor, array.shape[model.batched :])
        request[name] = array
    _check_complete(model, request)
    if model.batched:
        rows = {name: len(array) for name, array in request.items()}
        if len(set(rows.values())) > 1 or 0 in rows.values():
            raise RequestError(f"the inputs need the same number of rows, at least 1, not {rows}")
    return request


def _batched(model: Contract, samples: list[Tensors], rows: int) -> list[Tensors]:
    """Consecutive samples as requests of `rows` rows, going round again to fill the last."""
    count = math.ceil(len(samples) / rows)
    _check_size(sum(map(_size, samples)) * count * rows / len(samples), "these samples")
    if not model.batched:
        return samples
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


def _read_samples(path: Path, model: Contract, shapes: Shapes) -> list[Tensors]:
    """Each sample is one row: its tensors have no batch axis."""
    try:
        if path.is_dir():
            return [_from_folder(path, model, shapes)]
        return _from_json(json.loads(decode_text(_read(path))), model, shapes)
    except OSError as error:
        raise RequestError(
            f"cannot read the input data {path}: {error.strerror}. Give 'random', 'zero', "
            "a JSON file or a folder"
        ) from None
    except json.JSONDecodeError as error:
        raise RequestError(f"{path}:{error.lineno}: not valid JSON: {error.msg}") from None
    except (UnicodeError, RecursionError):
        raise RequestError(f"{path}: cannot be read as text; save it as UTF-8") from None
    except RequestError as error:
        raise RequestError(f"{path}: {error}") from None


def _parse_shape(model: Contract, name: str, given: object) -> tuple[int, ...]:
    """A sample's shape as a user wrote it, even with a batch axis of 1 in front."""
    tensor = model.input(name)
    sizes = given if isinstance(given, list | tuple | np.ndarray) else [given]
    shape = tuple(whole_number(f"each size of input '{name}'", n, 0, 2**31) for n in sizes)
    if model.batched and len(shape) == len(tensor.dims) + 1 and shape[0] == 1:
        shape = shape[1:]
    _check_shape(tensor, shape)
    return shape


def _read(path: Path) -> bytes:
    _check_size(path.stat().st_size, "the file")
    return path.read_bytes()


def _lines(content: bytes) -> list[bytes]:
    """The file's lines, converted to UTF-8 if it starts with a byte order mark."""
    with suppress(UnicodeError):
        if content.startswith((BOM_UTF8, BOM_UTF16_LE, BOM_UTF16_BE)):
            content = decode_text(content).encode()
    return content.splitlines()


def _from_folder(folder: Path, model: Contract, shapes: Shapes) -> Tensors:
    sample = {}
    for file in folder.iterdir():
        if tensor := model.inputs.get(file.name):
            if tensor.datatype == "BYTES":
                flat = cast(tensor.name, tensor.datatype, _lines(_read(file)))
            else:
                flat = _from_bytes(tensor, _read(file))
            sample[tensor.name] = _arranged(tensor, flat, shapes.get(tensor.name))
    _check_complete(model, sample)
    return sample


def _from_json(document: Any, model: Contract, shapes: Shapes) -> list[Tensors]:
    entries = document.get("data") if isinstance(document, dict) else None
    if not isinstance(entries, list):
        raise RequestError(f'there is no "data" list; the form is {_FORM}')
    # Entries may be grouped into streams, which matter only to sequence models.
    steps = [step for entry in entries for step in (entry if isinstance(entry, list) else [entry])]
    if not steps or not all(isinstance(step, dict) for step in steps):
        raise RequestError(f'"data" must hold an object for each sample; the form is {_FORM}')
    samples = []
    for position, step in enumerate(steps, 1):
        try:
            sample = {name: _tensor(model, name, value, shapes) for name, value in step.items()}
            _check_complete(model, sample)
        except RequestError as error:
            raise RequestError(f"sample {position}: {error}") from None
        samples.append(sample)
    return samples


def _tensor(model: Contract, name: str, value: Any, shapes: Shapes) -> Array:
    tensor, shape = model.input(name), shapes.get(name)
    if isinstance(value, dict):
        if "shape" in value:
            shape = _parse_shape(model, name, value["shape"])
        value = value.get("content", value)
    if isinstance(value, dict):
        return _arranged(tensor, _from_bytes(tensor, _base64(name, value)), shape)
    if isinstance(value, list) and tensor.datatype == "BYTES":
        value = [_base64(name, item) if isinstance(item, dict) else item for item in value]
    array = cast(tensor.name, tensor.datatype, value)
    if shape is None and array.ndim > 1 and -1 in tensor.dims:  # nested lists show their shape
        shape = _parse_shape(model, name, array.shape)
    return _arranged(tensor, array.ravel(), shape)


def _base64(name: str, value: dict[str, Any]) -> bytes:
    if not isinstance(value.get("b64"), str):
        raise RequestError(f"""input '{name}' needs a list of values, "content" or "b64\"""")
    try:
        # The base64 command breaks its output into lines.
        return base64.b64decode("".join(value["b64"].split()), validate=True)
    except ValueError as error:
        raise RequestError(f"input '{name}' is not valid base64: {error}") from None


def _from_bytes(tensor: TensorConfig, raw: bytes) -> Array:
    if tensor.datatype == "BYTES":
        try:
            return np.array(split_bytes(tensor.name, raw), dtype=object)
        except RequestError:  # no lengths in it, so it is one element, such as a JPEG file
            return np.array([raw], dtype=object)
    dtype = dtype_of(tensor.datatype, tensor.name)
    if len(raw) % dtype.itemsize:
        raise RequestError(
            f"input '{tensor.name}' has {len(raw)} bytes, which is not a whole number of "
            f"{tensor.datatype} values"
        )
    return np.frombuffer(raw, dtype)


def _arranged(tensor: TensorConfig, flat: Array, shape: Sequence[int] | None) -> Array:
    """One sample's values in `shape`, or else in the only shape that fits them."""
    wanted = tensor.dims if shape is None else shape
    if wanted.count(-1) > 1:
        raise _shape_needed(tensor)
    return arranged(tensor.name, flat, wanted)


def _check_size(size: float, what: str) -> None:
    if size > MAX_INPUT_BYTES:
        raise RequestError(
            f"{what} would pass the limit of {MAX_INPUT_BYTES >> 20} MiB on a load's inputs; "
            "use smaller shapes, a smaller batch size or fewer samples"
        )


def _check_shape(tensor: TensorConfig, shape: Sequence[int]) -> None:
    if not shape_fits(shape, tensor.dims):
        raise RequestError(
            f"input '{tensor.name}' has the shape {format_shape(tensor.dims)} without any batch "
            f"axis, which {format_shape(shape)} does not fit"
        )


def _shape_needed(tensor: TensorConfig) -> RequestError:
    example = [16 if size == -1 else size for size in tensor.dims]
    return RequestError(
        f"input '{tensor.name}' has the variable shape {format_shape(tensor.dims)}; choose one, "
        f"such as shapes={{{tensor.name!r}: {example}}} in Python or "
        f"--shape {tensor.name}:{','.join(map(str, example))} on the command line"
    )


def _check_complete(model: Contract, names: Collection[str]) -> None:
    missing = [n for n, tensor in model.inputs.items() if n not in names and not tensor.optional]
    if missing or not names:
        raise RequestError(f"'{model.model}' also needs data for {missing or list(model.inputs)}")


def _check_rows(model: Contract, rows: int) -> None:
    if rows > 1 and not model.batched:
        raise RequestError(f"'{model.model}' takes no batches, so the batch size must be 1")
    if model.max_batch_size and rows > model.max_batch_size:
        raise RequestError(
            f"a request of {rows} rows is more than the max_batch_size of '{model.model}', "
            f"{model.max_batch_size}; give a batch size of at most that"
        )
