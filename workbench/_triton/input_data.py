"""Reads the files and folders that perf_analyzer's --input-data takes."""

import base64
import json
from codecs import BOM_UTF8, BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from workbench._base.errors import RequestError, with_panel_text
from workbench._base.files import decode_text
from workbench._base.ranges import whole_number
from workbench._triton.casting import arranged, cast, wire_array
from workbench._triton.config.contract import Contract, TensorConfig
from workbench._triton.tensors import (
    Array,
    Tensors,
    TensorSpec,
    datatype_of,
    dtype_of,
    format_shape,
    shape_fits,
    split_bytes,
)

Shapes: TypeAlias = Mapping[str, tuple[int, ...]]
MAX_INPUT_BYTES = 256 * 2**20  # of a file, and of all the requests that a load holds ready
_FORM = '{"data": [{"INPUT_NAME": [1, 2, 3]}]}'


def read_streams(path: Path, model: Contract, shapes: Shapes) -> list[list[Tensors]]:
    """The samples, grouped as in the file. Each is one row: its tensors have no batch axis."""

    def sample(step: Mapping[str, Any]) -> Tensors:
        tensors = {name: _tensor(model, name, value, shapes) for name, value in step.items()}
        check_complete(model, tensors)
        return tensors

    with _reading(path):
        return [[_from_folder(path, model, shapes)]] if path.is_dir() else _from_json(path, sample)


def read_samples(path: Path, row_like: Callable[[str], Array | None]) -> list[Tensors]:
    """The samples, where no model declares their tensors.

    `row_like` may give a row for an input's name. Flat values then take its shape if they fit it,
    and raw bytes take its type too.
    """

    def sample(step: Mapping[str, Any]) -> Tensors:
        if not step:
            raise RequestError("it holds no input")
        return {name: _undeclared(name, value, row_like(name)) for name, value in step.items()}

    with _reading(path):
        if path.is_dir():
            return [sample({file.name: _read(file) for file in sorted(path.glob("[!.]*"))})]
        return [each for stream in _from_json(path, sample) for each in stream]


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RequestError(
            f"cannot read the input data {path}: {error.strerror}. Give a JSON file or a folder; "
            "a load also takes 'random' or 'zero'"
        ) from None
    except json.JSONDecodeError as error:
        raise RequestError(f"{path}:{error.lineno}: not valid JSON: {error.msg}") from None
    except (UnicodeError, RecursionError):
        raise RequestError(f"{path}: cannot be read as text; save it as UTF-8") from None
    except RequestError as error:
        raise RequestError(f"{path}: {error}") from None


def parse_shape(model: Contract, name: str, given: object) -> tuple[int, ...]:
    """A sample's shape as a user wrote it, even with a batch axis of 1 in front."""
    tensor, shape = model.input(name), _sizes(name, given)
    if model.batched and len(shape) == len(tensor.dims) + 1 and shape[0] == 1:
        shape = shape[1:]
    check_shape(tensor, shape)
    return shape


def _read(path: Path) -> bytes:
    check_size(path.stat().st_size, "the file")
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
    check_complete(model, sample)
    return sample


def _from_json(path: Path, sample: Callable[[Mapping[str, Any]], Tensors]) -> list[list[Tensors]]:
    document = json.loads(decode_text(_read(path)))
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
            samples.append(sample(step))
        except RequestError as error:
            raise RequestError(f"sample {position}: {error}") from None
    if not all(isinstance(entry, list) for entry in entries):
        return [samples]
    rest = iter(samples)
    return [[next(rest) for _ in entry] for entry in entries if entry]


def _tensor(model: Contract, name: str, value: Any, shapes: Shapes) -> Array:
    tensor, shape = model.input(name), shapes.get(name)
    if isinstance(value, dict):
        if "shape" in value:
            shape = parse_shape(model, name, value["shape"])
        value = value.get("content", value)
    if isinstance(value, dict):
        return _arranged(tensor, _from_bytes(tensor, _base64(name, value)), shape)
    if isinstance(value, list) and tensor.datatype == "BYTES":
        value = [_base64(name, item) if isinstance(item, dict) else item for item in value]
    array = cast(tensor.name, tensor.datatype, value)
    if shape is None and array.ndim > 1 and -1 in tensor.dims:  # nested lists show their shape
        shape = parse_shape(model, name, array.shape)
    return _arranged(tensor, array.ravel(), shape)


def _undeclared(name: str, value: Any, like: Array | None) -> Array:
    shape = None
    if isinstance(value, dict):
        shape = _sizes(name, value["shape"]) if "shape" in value else None
        value = value.get("content", value)
    if isinstance(value, dict | bytes):
        if like is None:
            raise RequestError(
                f"input '{name}' is raw bytes, and nothing here tells their type; list its values"
            )
        raw = value if isinstance(value, bytes) else _base64(name, value)
        flat = _from_bytes(TensorSpec(name, datatype_of(like.dtype), None), raw)
        return arranged(name, flat, like.shape if shape is None else shape)
    if isinstance(value, list):
        value = [_base64(name, item) if isinstance(item, dict) else item for item in value]
    array = wire_array(name, value)
    if shape is None and like is not None and array.ndim < 2 and array.size == like.size:
        shape = like.shape
    return array if shape is None else arranged(name, array.ravel(), shape)


def _sizes(name: str, given: object) -> tuple[int, ...]:
    sizes = given if isinstance(given, list | tuple | np.ndarray) else [given]
    return tuple(whole_number(f"each size of input '{name}'", n, 0, 2**31) for n in sizes)


def _base64(name: str, value: dict[str, Any]) -> bytes:
    if not isinstance(value.get("b64"), str):
        raise RequestError(f"""input '{name}' needs a list of values, "content" or "b64\"""")
    try:
        # The base64 command breaks its output into lines.
        return base64.b64decode("".join(value["b64"].split()), validate=True)
    except ValueError as error:
        raise RequestError(f"input '{name}' is not valid base64: {error}") from None


def _from_bytes(tensor: TensorSpec, raw: bytes) -> Array:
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
        raise shape_needed(tensor)
    return arranged(tensor.name, flat, wanted)


def check_size(size: float, what: str) -> None:
    if size > MAX_INPUT_BYTES:
        raise RequestError(
            f"{what} would pass the limit of {MAX_INPUT_BYTES >> 20} MiB on prepared inputs; "
            "use smaller shapes, a smaller batch size or fewer samples"
        )


def check_shape(tensor: TensorConfig, shape: Sequence[int]) -> None:
    if not shape_fits(shape, tensor.dims):
        raise RequestError(
            f"input '{tensor.name}' has the shape {format_shape(tensor.dims)} without any batch "
            f"axis, which {format_shape(shape)} does not fit"
        )


def shape_needed(tensor: TensorConfig) -> RequestError:
    example = [16 if size == -1 else size for size in tensor.dims]
    error = RequestError(
        f"input '{tensor.name}' has the variable shape {format_shape(tensor.dims)}; choose one, "
        f"such as shapes={{{tensor.name!r}: {example}}} in Python or "
        f"--shape {tensor.name}:{','.join(map(str, example))} on the command line"
    )
    return with_panel_text(
        error,
        f"The input '{tensor.name}' varies in size, so this tab cannot make up requests. Start "
        "from a cell, with your own inputs, and the traffic shows here.",
    )


def check_complete(model: Contract, names: Collection[str]) -> None:
    missing = [n for n, tensor in model.inputs.items() if n not in names and not tensor.optional]
    if missing or not names:
        raise RequestError(f"'{model.model}' also needs data for {missing or list(model.inputs)}")
