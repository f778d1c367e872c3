"""Reading samples from the files and folders that perf_analyzer's --input-data takes."""

import base64
import json
from codecs import BOM_UTF8, BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from workbench._base.errors import RequestError
from workbench._base.files import decode_text
from workbench._base.ranges import whole_number
from workbench._lab.load.declared import Input, ModelInputs, check_size
from workbench._triton.tensors import Array, Tensors, split_bytes

Shapes = Mapping[str, tuple[int, ...]]
_FORM = '{"data": [{"INPUT_NAME": [1, 2, 3]}]}'


def read_samples(path: Path, model: ModelInputs, shapes: Shapes) -> list[Tensors]:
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


def parse_shape(model: ModelInputs, name: str, given: object) -> tuple[int, ...]:
    """A sample's shape as a user wrote it, even with a batch axis of 1 in front."""
    tensor = model.named(name)
    sizes = given if isinstance(given, list | tuple | np.ndarray) else [given]
    shape = tuple(whole_number(f"each size of input '{name}'", n, 0, 2**31) for n in sizes)
    if model.batches and len(shape) == len(tensor.dims) + 1 and shape[0] == 1:
        shape = shape[1:]
    tensor.check_shape(shape)
    return shape


def _read(path: Path) -> bytes:
    check_size(path.stat().st_size, "the file")
    return path.read_bytes()


def _lines(content: bytes) -> list[bytes]:
    """As UTF-8 if the file is text, and otherwise as they are."""
    with suppress(UnicodeError):
        if content.startswith((BOM_UTF8, BOM_UTF16_LE, BOM_UTF16_BE)):
            content = decode_text(content).encode()
    return content.splitlines()


def _from_folder(folder: Path, model: ModelInputs, shapes: Shapes) -> Tensors:
    sample = {}
    for file in folder.iterdir():
        if tensor := model.inputs.get(file.name):
            if tensor.datatype == "BYTES":
                flat = tensor.cast(_lines(_read(file)))
            else:
                flat = _from_bytes(tensor, _read(file))
            sample[tensor.name] = tensor.arrange(flat, shapes.get(tensor.name))
    model.check_complete(sample)
    return sample


def _from_json(document: Any, model: ModelInputs, shapes: Shapes) -> list[Tensors]:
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
            model.check_complete(sample)
        except RequestError as error:
            raise RequestError(f"sample {position}: {error}") from None
        samples.append(sample)
    return samples


def _tensor(model: ModelInputs, name: str, value: Any, shapes: Shapes) -> Array:
    tensor, shape = model.named(name), shapes.get(name)
    if isinstance(value, dict):
        if "shape" in value:
            shape = parse_shape(model, name, value["shape"])
        value = value.get("content", value)
    if isinstance(value, dict):
        return tensor.arrange(_from_bytes(tensor, _base64(name, value)), shape)
    if isinstance(value, list) and tensor.datatype == "BYTES":
        value = [_base64(name, item) if isinstance(item, dict) else item for item in value]
    array = tensor.cast(value)
    if shape is None and array.ndim > 1 and -1 in tensor.dims:  # nested lists show their shape
        shape = parse_shape(model, name, array.shape)
    return tensor.arrange(array.ravel(), shape)


def _base64(name: str, value: dict[str, Any]) -> bytes:
    if not isinstance(value.get("b64"), str):
        raise RequestError(f"""input '{name}' needs a list of values, "content" or "b64\"""")
    try:
        # The base64 command breaks its output into lines.
        return base64.b64decode("".join(value["b64"].split()), validate=True)
    except ValueError as error:
        raise RequestError(f"input '{name}' is not valid base64: {error}") from None


def _from_bytes(tensor: Input, raw: bytes) -> Array:
    if tensor.datatype == "BYTES":
        try:
            return np.array(split_bytes(tensor.name, raw), dtype=object)
        except RequestError:  # no lengths in it, so it is one element, such as a JPEG file
            return np.array([raw], dtype=object)
    if len(raw) % tensor.dtype.itemsize:
        raise RequestError(
            f"input '{tensor.name}' has {len(raw)} bytes, which is not a whole number of "
            f"{tensor.datatype} values"
        )
    return np.frombuffer(raw, tensor.dtype)
