"""A plain Python function over stacked arrays, served from this process, and safe copies of one."""

import dis
import inspect
import io
import pickle
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from numbers import Number
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import cloudpickle
import numpy as np

from workbench._base.errors import LoadError, ModelError
from workbench._models.backends.arrays import ArrayInstance
from workbench._models.backends.base import Backend, Instance, ModelSource, Placement
from workbench._triton.config import ModelConfig
from workbench._triton.tensors import (
    DTYPES,
    Array,
    Signature,
    Tensors,
    TensorSpec,
    as_array,
    as_bytes_tensor,
    datatype_of,
    is_missing,
)

_LONE_OUTPUT = "output"
_MAX_BYTES = 256 << 20
_MAX_SLEEPS = 100_000
# Built-in names and modules whose effects are not on the copy, but on the process or the world.
_SIDE_EFFECT_NAMES = """
    open input breakpoint exit quit os posix nt signal ctypes subprocess multiprocessing threading
    queue pathlib shutil sqlite3 socket http urllib urllib3 requests httpx grpc tritonclient"""
_SIDE_EFFECTS = frozenset(_SIDE_EFFECT_NAMES.split())
_LOCKS = (type(threading.Lock()), type(threading.RLock()))


@dataclass(frozen=True)
class ArrayFunction:
    """A function whose parameters are the inputs and which returns an array or a dict of them."""

    call: Callable[..., Any]
    parameters: tuple[str, ...]  # the inputs that it takes by position

    @classmethod
    def learn(cls, call: Callable[..., Any], example: Any) -> tuple["ArrayFunction", Signature]:
        """Call it once on `example`, batch axis first, to see its types and shapes."""
        if example is None:
            raise LoadError(
                "a function needs example=, an array or a dict of arrays with the batch axis "
                "first, so that the server can learn its tensors' types and shapes"
            )
        names = list(inspect.signature(call).parameters) or ["input"]
        by_position = () if isinstance(example, Mapping) else (names[0],)
        named = example if isinstance(example, Mapping) else {names[0]: example}
        inputs = {
            name: _as_tensor(name, value, "the example's input") for name, value in named.items()
        }
        try:
            inspect.signature(call).bind(*by_position, **({} if by_position else inputs))
        except TypeError as error:
            raise LoadError(
                f"the example does not fit the function ({error}); pass a dict of arrays whose "
                f"keys are its parameters, {', '.join(names)}"
            ) from None
        function = cls(call, by_position)
        outputs = {name: _as_tensor(name, value) for name, value in function(inputs).items()}
        rows = next((len(array) for array in inputs.values() if array.ndim), 0)
        return function, Signature(_specs("input", inputs, rows), _specs("output", outputs, rows))

    def __call__(self, inputs: Tensors) -> Mapping[str, Any]:
        if self.parameters:
            result = self.call(*[inputs[name] for name in self.parameters])
        else:
            result = self.call(**inputs)
        if result is None:
            raise ModelError("the function returned None; return an array or a dict of arrays")
        if isinstance(result, tuple):
            raise ModelError("the function returned a tuple; return a dict of arrays by name")
        return result if isinstance(result, Mapping) else {_LONE_OUTPUT: result}


class FunctionBackend(Backend):
    name = "function"
    filename = ""
    graph = False

    def __init__(self) -> None:
        super().__init__()
        self._functions: dict[tuple[str, int], tuple[ArrayFunction, Signature]] = {}

    def register(
        self, model: str, version: int, function: ArrayFunction, signature: Signature
    ) -> None:
        self._functions[model, version] = function, signature

    def forget(self, model: str, version: int) -> None:
        self._functions.pop((model, version), None)

    def describe(self, source: ModelSource) -> Signature:
        # One example cannot show which axes may vary, so the config has the last word on shapes.
        signature = self.find(source)[1]
        config = source.config
        listed = {tensor.name for tensor in (*config.input, *config.output)}

        def loosened(specs: tuple[TensorSpec, ...]) -> tuple[TensorSpec, ...]:
            return tuple(
                TensorSpec(spec.name, spec.datatype, None) if spec.name in listed else spec
                for spec in specs
            )

        return Signature(loosened(signature.inputs), loosened(signature.outputs))

    def adds_batching(self, config: ModelConfig) -> bool:
        return False

    def load(self, source: ModelSource, placement: Placement) -> Instance:
        return _FunctionInstance(source.config, self.find(source)[0])

    def find(self, source: ModelSource) -> tuple[ArrayFunction, Signature]:
        key = (source.config.name, source.version)
        if key not in self._functions:
            raise LoadError(
                f"model '{key[0]}' is a Python function that this server does not hold; "
                f"call server.add({key[0]!r}, function, example=...)"
            )
        return self._functions[key]


class _FunctionInstance(ArrayInstance):
    def __init__(self, config: ModelConfig, function: ArrayFunction) -> None:
        super().__init__(config)
        self._function = function

    def execute(self, inputs: Tensors) -> Tensors:
        # A lone request's arrays are views of its message, and a function may work in place.
        writable = {name: np.require(array, requirements="W") for name, array in inputs.items()}
        return {name: _as_tensor(name, value) for name, value in self._function(writable).items()}


def _as_tensor(name: str, value: Any, source: str = "the function's output") -> Array:
    """A copy, because a function may return a buffer that the next batch overwrites."""
    array = as_array(value)
    if array.dtype.kind not in "OSUT":
        return array.copy()
    for item in array.flat:
        if not isinstance(item, bytes | str | Number | np.bool_):
            found = "None or a masked value" if is_missing(item) else f"a {type(item).__name__}"
            raise ModelError(
                f"{source} '{name}' holds {found}; give numbers, text or bytes, in rows of one "
                "length"
            )
    return as_bytes_tensor(array)


def _specs(kind: str, tensors: Tensors, rows: int) -> tuple[TensorSpec, ...]:
    specs = []
    for name, array in tensors.items():
        if (datatype := datatype_of(array.dtype)) not in DTYPES:
            raise LoadError(f"{kind} '{name}' is {datatype}; use one of {', '.join(DTYPES)}")
        if not rows or array.shape[:1] != (rows,):
            raise LoadError(
                f"{kind} '{name}' has shape {list(array.shape)} for the example; every input "
                "and output needs the same first axis, with one row for each item of the batch"
            )
        specs.append(TensorSpec(name, datatype, (-1, *array.shape[1:])))
    return tuple(specs)


def throwaway_copy(function: Callable[..., Any]) -> Callable[..., Any]:
    """A copy that can be called with made-up rows without the user noticing.

    It has its own copies of the variables that it refers to. Raises LoadError if it cannot be made.
    """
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
        if used := _SIDE_EFFECTS.intersection(
            name.partition(".")[0] for name in _names_used(value)
        ):
            raise LoadError(f"the function uses {min(used)}, so a test could have real effects")
        if type(value) in _LOCKS:
            return _new_lock, ()
        if value is time.sleep:
            return _SkippedSleep, ()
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


class _SkippedSleep:
    """The copy's `time.sleep`, so that a stand-in for a slow model is quick to try."""

    def __init__(self) -> None:
        self._left = _MAX_SLEEPS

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
