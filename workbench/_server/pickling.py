"""Pickles what crosses the pipe: plain data, and a notebook's function with all it refers to."""

import io
import linecache
import marshal
import pickle
import sys
from types import CodeType
from typing import Any

import cloudpickle
from google.protobuf import descriptor_pool, message_factory
from google.protobuf.message import Message

from workbench._base.errors import LoadError, WorkbenchError
from workbench._models.backends.function import ArrayFunction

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
        _WithSource(file).dump(function)
    except Exception as error:  # each object raises what it likes
        raise _not_copied(error) from None
    return _function, (file.getvalue(), sys.path)


class _WithSource(cloudpickle.Pickler):  # type: ignore[misc]
    """Tracebacks and the debugger need the file's name, and a cell's text is in no file."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            return _code, (marshal.dumps(value), linecache.getlines(value.co_filename))
        return super().reducer_override(value)


def _code(marshalled: bytes, lines: list[str]) -> CodeType:
    code: CodeType = marshal.loads(marshalled)
    if not linecache.getlines(name := code.co_filename):
        linecache.cache[name] = (0, None, lines, name)
    return code


def _function(pickled: bytes, path: list[str]) -> Any:
    sys.path += [each for each in path if each not in sys.path]
    try:
        return pickle.loads(pickled)
    except Exception as error:
        raise _not_copied(error) from None


def _not_copied(error: Exception) -> LoadError:
    return LoadError(
        f"the function cannot be copied to the server's process ({type(error).__name__}: "
        f"{error}). All that it refers to is copied with it, so make such things inside the "
        "function, or serve without process=True"
    )
