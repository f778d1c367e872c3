"""Pickles what crosses the pipe: plain data, and a notebook's function with all it refers to."""

import io
import pickle
import sys
from typing import Any

from google.protobuf import descriptor_pool, message_factory
from google.protobuf.message import Message

from workbench._base.errors import LoadError, WorkbenchError
from workbench._models.backends.function import ArrayFunction
from workbench._models.backends.function_copy import FunctionPickler, load_all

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
    file = io.BytesIO()
    try:
        FunctionPickler(file).dump_all(function)
    except Exception as error:  # each object raises what it likes
        raise _not_copied(error) from None
    return _function, (file.getvalue(), sys.path)


def _function(pickled: bytes, path: list[str]) -> Any:
    sys.path += [each for each in path if each not in sys.path]
    try:
        return load_all(io.BytesIO(pickled))
    except Exception as error:
        raise _not_copied(error) from None


def _not_copied(error: Exception) -> LoadError:
    return LoadError(
        f"the function cannot be copied to the server's process ({type(error).__name__}: "
        f"{error}). All that it refers to is copied with it, so make such things inside the "
        "function, or serve without process=True"
    )
