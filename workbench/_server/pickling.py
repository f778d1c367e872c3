"""Pickles what crosses the pipe: plain data, and a notebook's function with all it refers to."""

import contextlib
import io
import pickle
import sys
from dataclasses import replace
from typing import Any

import cloudpickle
from google.protobuf import descriptor_pool, message_factory
from google.protobuf.message import Message

from workbench._base.errors import LoadError, WorkbenchError
from workbench._models.backends.function import ArrayFunction
from workbench._models.backends.function_copy import FunctionPickler, load_afresh, load_all

unpack = pickle.loads


def pack(value: object) -> bytes:
    _Packer(file := io.BytesIO(), 5).dump(value)
    return file.getvalue()


class _Packer(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, ArrayFunction):
            return _reduce_function(value)
        if isinstance(value, Message):  # tritonclient's classes do not know their own module
            return _message, (value.DESCRIPTOR.full_name, value.SerializeToString())
        if isinstance(value, WorkbenchError):  # some are not made from their `args`
            return _error, (type(value), value.args), vars(value)
        return NotImplemented


def _message(name: str, content: bytes) -> Message:
    descriptor = descriptor_pool.Default().FindMessageTypeByName(name)
    return message_factory.GetMessageClass(descriptor).FromString(content)


def _error(kind: type[WorkbenchError], arguments: tuple[object, ...]) -> WorkbenchError:
    return kind.__new__(kind, *arguments)


def _reduce_function(function: ArrayFunction) -> tuple[Any, ...]:
    """As a whole copy, and for when that fails, with the user's modules referred to by name."""
    copy, by_name, failure = io.BytesIO(), b"", ""
    try:
        FunctionPickler(copy).dump_all(function)
    except Exception as error:  # each object raises what it likes
        copy, failure = io.BytesIO(), _brief(error)
    with contextlib.suppress(Exception):
        by_name = cloudpickle.dumps(function)
    if failure and not by_name:
        raise _not_copied(failure)
    return _function, (copy.getvalue(), by_name, failure, sys.path)


def _function(copy: bytes, by_name: bytes, failure: str, path: list[str]) -> Any:
    sys.path += [each for each in path if each not in sys.path]
    try:
        if copy:
            return load_all(io.BytesIO(copy))
    except Exception as error:
        failure = _brief(error)
    try:
        return replace(load_afresh(by_name), imported_because=failure)
    except Exception:
        raise _not_copied(failure) from None


def _brief(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).splitlines()[0] if str(error) else '':.200}"


def _not_copied(cause: str) -> LoadError:
    return LoadError(
        f"the function cannot be copied to the server's process ({cause}). Move what it refers to "
        "into a module that the server can import, or serve without process=True"
    )
