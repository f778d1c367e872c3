"""A copy of a user's function that can be called with made-up rows without the user noticing."""

import dis
import io
import pickle
import threading
import time
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import cloudpickle

from workbench._base.errors import LoadError

_MAX_BYTES = 256 << 20
_MAX_NAPS = 100_000
# Built-in names and modules whose effects are not on the copy, but on the process or the world.
_OUTSIDE_WORDS = """
    open input breakpoint exit quit os posix nt signal ctypes subprocess multiprocessing threading
    queue pathlib shutil sqlite3 socket http urllib urllib3 requests httpx grpc tritonclient"""
_OUTSIDE = frozenset(_OUTSIDE_WORDS.split())
_LOCKS = (type(threading.Lock()), type(threading.RLock()))


def throwaway_copy(function: Callable[..., Any]) -> Callable[..., Any]:
    """With its own copies of the variables that it refers to. Raises LoadError if it has none."""
    file = _BoundedFile()
    try:
        _Copier(file, getattr(function, "__globals__", {})).dump(function)
        copy: Callable[..., Any] = pickle.loads(file.getbuffer())
    except LoadError:
        raise
    except Exception as error:  # each object raises what it likes
        raise LoadError(f"the function cannot be copied: {error}") from None
    return copy


class _BoundedFile(io.BytesIO):
    def write(self, content: Any) -> int:
        if self.tell() + memoryview(content).nbytes > _MAX_BYTES:
            raise LoadError(f"the function refers to over {_MAX_BYTES >> 20} MiB of data")
        return super().write(content)


class _Copier(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, namespace: dict[str, Any]) -> None:
        super().__init__(file)
        self._namespace, self._quiet = namespace, {**namespace, "print": _print_nothing}
        self._twins: dict[FunctionType, FunctionType] = {}

    def reducer_override(self, value: Any) -> Any:
        if used := _OUTSIDE.intersection(name.partition(".")[0] for name in _names_used(value)):
            raise LoadError(f"the function uses {min(used)}, so a test could have real effects")
        if type(value) in _LOCKS:
            return _new_lock, ()
        if value is time.sleep:
            return _Naps, ()
        if value is time:
            return SimpleNamespace, (), {n: v for n, v in vars(time).items() if n[0] != "_"}
        if isinstance(value, FunctionType) and value.__globals__ is self._namespace:
            # A function that can be imported is pickled by name, and would share its variables.
            return _itself, (self._twins.setdefault(value, self._twin(value)),)
        return super().reducer_override(value)

    def _twin(self, function: FunctionType) -> FunctionType:
        twin = FunctionType(
            function.__code__, self._quiet, None, function.__defaults__, function.__closure__
        )
        twin.__kwdefaults__, twin.__dict__ = function.__kwdefaults__, function.__dict__
        return twin


class _Naps:
    """The copy's `time.sleep`, so that a stand-in for a slow model is quick to try."""

    def __init__(self) -> None:
        self._left = _MAX_NAPS

    def __call__(self, seconds: float) -> None:
        self._left -= 1
        if self._left < 0:  # it polls a variable, and nobody can set the copy's
            raise TimeoutError("the function waits for something")


def _names_used(value: Any) -> Iterator[str]:
    if isinstance(value, CodeType):
        steps = dis.get_instructions(value)
        yield from (step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "IMPORT_NAME"))
    elif isinstance(value, ModuleType):
        yield value.__name__
    else:
        yield str(getattr(value, "__module__", ""))


def _new_lock() -> object:
    return threading.RLock()


def _itself(value: object) -> object:
    return value


def _print_nothing(*values: object, **options: object) -> None:
    """The copy's `print`."""
