"""Copies of a user's function: one for a server's own process, and one to test on made-up rows.

A copy takes along, by value, all of the user's own code and variables that the function refers to,
whether they are in the notebook or in a module. Installed packages are referred to by name.

cloudpickle alone does not do this. It pickles a module by name; when told to copy one, it takes
every variable and parts them from the module's functions; and a class that it loads overwrites the
original if that is in the same process.
"""

import builtins
import dis
import importlib
import io
import linecache
import marshal
import os
import pickle
import random
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, lru_cache
from pathlib import Path
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import numpy as np

from workbench._base.errors import LoadError, ModelError

_MAX_TEST_BYTES = 256 << 20
_MAX_SLEEPS = 100_000
_REWIND_SECONDS = 5  # after a longer call the user has moved on, and may have drawn numbers too
# These act on the process or the world, and not only on the copy.
_EFFECT_BUILTINS = {"open", "input", "breakpoint", "exit", "quit"}
_EFFECT_MODULES = """
    os posix nt signal ctypes subprocess multiprocessing threading queue pathlib shutil sqlite3
    socket http urllib urllib3 requests httpx grpc tritonclient"""
_FILE_WRITERS = """
    save savez savez_compressed savetxt tofile memmap open_memmap dump savefig imsave imwrite
    save_weights write_file to_csv to_excel to_feather to_hdf to_json to_parquet to_pickle to_sql"""
_HARMLESS = (os.getenv, os.getpid, os.cpu_count, os.fspath, threading.RLock, threading.Lock)
_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_CACHED_FUNCTION = type(cache(abs))
_registering = threading.Lock()


class FunctionPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Call `dump_all` once, and read what it wrote with `load_all`."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self._names: set[str] = set()  # every name in the code that has been copied
        self._modules: list[ModuleType] = []  # those that this code refers to
        self._namespaces: dict[int, _Namespace] = {}

    def dump_all(self, value: object) -> None:
        """The value, then those attributes of its modules that the copied code has a name for."""
        self.dump(value)
        done: set[tuple[int, str]] = set()
        while wanted := [each for each in self._attributes() if (id(each[0]), each[1]) not in done]:
            done.update((id(module), name) for module, name, _ in wanted)
            self.dump(wanted)
        self.dump([])

    def _attributes(self) -> Iterator[tuple[ModuleType, str, Any]]:
        takes_any = not self._names.isdisjoint({"getattr", "vars", "__dict__"})
        for module in self._modules:
            is_copied = self._copies(module)
            for name, value in vars(module).copy().items():
                is_named = name in self._names
                if is_copied and not name.startswith("__") and (is_named or takes_any):
                    yield module, name, value
                elif is_named and value is sys.modules.get(f"{module.__name__}.{name}", self):
                    yield module, name, value  # a submodule, which the other side must import

    def _copies(self, module: ModuleType) -> bool:
        return type(module) is ModuleType and is_users(module.__name__)

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            # Tracebacks and the debugger need the source, and a cell's text is in no file.
            self._names |= _names_in(value)
            return _new_code, (marshal.dumps(value), linecache.getlines(value.co_filename))
        if isinstance(value, CellType):
            contents = {"cell_contents": value.cell_contents} if value != CellType() else {}
            return _new_cell, (), contents, None, None, _set_attributes
        if isinstance(value, ModuleType):
            self._modules.append(value)
            if self._copies(value):
                return _itself, (self._namespace(vars(value)),)
        if isinstance(value, _CACHED_FUNCTION) and is_users(value.__module__):
            return _new_cached, (value.__wrapped__, value.cache_parameters())
        if issubclass(type(value), type):
            return self._reduce_class(value)
        reduced = super().reducer_override(value)
        if isinstance(value, FunctionType):
            is_importable = reduced is NotImplemented and not is_users(value.__module__)
            return NotImplemented if is_importable else self._reduce_function(value)
        return reduced

    def _reduce_function(self, function: Any) -> tuple[Any, ...]:
        names = "name qualname module doc defaults kwdefaults annotations dict"
        attributes = {f"__{name}__": getattr(function, f"__{name}__") for name in names.split()}
        used = {step.argval for step in instructions(function.__code__, "LOAD_GLOBAL LOAD_NAME")}
        namespace = function.__globals__
        variables = {name: namespace[name] for name in used & namespace.keys()}
        parts = function.__code__, self._namespace(namespace), function.__closure__
        return _new_function, parts, (attributes, variables), None, None, _fill_function

    def _reduce_class(self, kind: type) -> Any:
        with _by_value(kind.__module__):
            reduced = super().reducer_override(kind)
        if reduced is NotImplemented or len(reduced) == 2:
            return reduced
        # Without the id by which cloudpickle would find the original, and overwrite its methods.
        make, (*arguments, _, extra), *state = reduced
        return make, (*arguments, None, extra), *state

    def _namespace(self, variables: dict[str, Any]) -> "_Namespace":
        return self._namespaces.setdefault(id(variables), _Namespace(variables))


def load_all(file: io.BytesIO) -> Any:
    unpickler = pickle.Unpickler(file)
    value = unpickler.load()
    while attributes := unpickler.load():
        for module, name, attribute in attributes:
            vars(module)[name] = attribute
    return value


def load_afresh(pickled: bytes) -> Any:
    """Unpickle, importing the user's modules from their files as they are now.

    Those that this process had imported already are left as they were.
    """
    own = [name for name in list(sys.modules) if name != "__main__" and is_users(name)]
    earlier = {name: sys.modules.pop(name) for name in own}
    try:
        importlib.invalidate_caches()
        return pickle.loads(pickled)
    finally:
        sys.modules.update(earlier)


class _Namespace:
    """Loads as an empty module, which the copies of a module's functions share as their globals."""

    def __init__(self, variables: dict[str, Any]) -> None:
        self._variables = variables

    def __reduce__(self) -> tuple[Any, ...]:
        names = {"__name__", "__package__", "__file__"} & self._variables.keys()
        return _new_module, ({name: self._variables[name] for name in names},)


def is_users(module_name: object) -> bool:
    """Whether a module is Python source from outside Python itself and the installed packages."""
    package = str(module_name).partition(".")[0]
    if package == "__main__" or package not in sys.modules:
        return True
    if package == "workbench" or package in sys.stdlib_module_names:
        return False
    file = getattr(sys.modules.get(str(module_name)), "__file__", None)
    top = sys.modules[package]
    place = next(iter(getattr(top, "__path__", ())), getattr(top, "__file__", None))
    is_source = not file or file.endswith(".py")
    return bool(place and is_source and not _holds_installed_packages(Path(place).parent))


@cache
def _holds_installed_packages(folder: Path) -> bool:
    return folder.name in ("site-packages", "dist-packages") or any(folder.glob("*.dist-info"))


@contextmanager
def _by_value(name: str) -> Iterator[None]:
    with _registering:
        is_new = name in sys.modules and name not in cloudpickle.list_registry_pickle_by_value()
        if registers := is_new and is_users(name):
            cloudpickle.register_pickle_by_value(sys.modules[name])
        try:
            yield
        finally:
            if registers:
                cloudpickle.unregister_pickle_by_value(sys.modules[name])


def instructions(code: CodeType, operations: str) -> Iterator[dis.Instruction]:
    """Also those of the functions that are defined inside it."""
    yield from (each for each in dis.get_instructions(code) if each.opname in operations.split())
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from instructions(constant, operations)


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    return set(code.co_names).union(*inner)


def _new_code(marshalled: bytes, lines: list[str]) -> CodeType:
    code: CodeType = marshal.loads(marshalled)
    if not linecache.getlines(name := code.co_filename):
        linecache.cache[name] = (0, None, lines, name)
    return code


def _new_module(variables: dict[str, Any]) -> ModuleType:
    module = ModuleType("")
    vars(module).update(variables, __builtins__=builtins)
    return module


def _new_function(code: CodeType, module: ModuleType, cells: Any) -> FunctionType:
    return FunctionType(code, vars(module), closure=cells)


def _fill_function(function: FunctionType, state: tuple[dict[str, Any], dict[str, Any]]) -> None:
    _set_attributes(function, state[0])
    function.__globals__.update(state[1])


def _new_cached(function: Callable[..., Any], parameters: dict[str, Any]) -> object:
    return lru_cache(**parameters)(function)


def _new_cell() -> CellType:
    return CellType()


def _set_attributes(target: object, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        setattr(target, name, value)


def _itself(value: object) -> object:
    return value


def throwaway_copy(function: Callable[..., Any]) -> Callable[..., Any]:
    """A copy that can be called with made-up rows without the user noticing.

    It neither prints nor sleeps. Raises LoadError if a call could have effects outside the copy.
    """
    file = _BoundedFile()
    try:
        _ThrowawayPickler(file).dump_all(function)
        file.seek(0)
        with suppress(ModelError), _refusing_random_draws():  # rebuilding a Keras model draws
            copy: Callable[..., Any] = load_all(file)
    except LoadError:
        raise
    except Exception as error:  # each object raises what it likes
        raise LoadError(f"the function cannot be copied: {error}") from None
    return _refusing_random_draws()(copy)


class _BoundedFile(io.BytesIO):
    def write(self, content: Any) -> int:
        if self.tell() + memoryview(content).nbytes > _MAX_TEST_BYTES:
            raise LoadError(f"the function refers to over {_MAX_TEST_BYTES >> 20} MiB of data")
        return super().write(content)


class _ThrowawayPickler(FunctionPickler):
    def _copies(self, module: ModuleType) -> bool:
        # These three are copied attribute by attribute, so that their harmless parts can be used.
        return module in (os, threading, time) or super()._copies(module)

    def reducer_override(self, value: Any) -> Any:
        if any(value is each for each in _HARMLESS):
            return NotImplemented
        if value is os.environ:
            return dict, (dict(value),)
        if type(value) in _LOCKS:
            return threading.RLock, ()
        if value is time.sleep:
            return _SkippedSleep, ()
        if effect := min(self._effects(value), default=None):
            raise LoadError(f"the function uses {effect}, so a test could have real effects")
        return super().reducer_override(value)

    def _effects(self, value: Any) -> set[str]:
        modules, writers = set(_EFFECT_MODULES.split()), set(_FILE_WRITERS.split())
        if isinstance(value, ModuleType):
            return set() if self._copies(value) else modules & {value.__name__.partition(".")[0]}
        if not isinstance(value, CodeType):
            package = str(getattr(value, "__module__", "")).partition(".")[0]
            name = getattr(value, "__name__", "") if callable(value) else ""
            return modules & {package} | writers & {str(name)}
        imported = {step.argval.partition(".")[0] for step in instructions(value, "IMPORT_NAME")}
        # An import inside the function would reach the user's real module, not its copy.
        return (
            modules & imported
            | set(filter(is_users, imported & sys.modules.keys()))
            | _EFFECT_BUILTINS & {step.argval for step in instructions(value, "LOAD_GLOBAL")}
            | writers & _names_in(value)
        )

    def _reduce_function(self, function: Any) -> tuple[Any, ...]:
        reduced = super()._reduce_function(function)
        _, variables = reduced[2]
        variables["print"] = _print_nothing
        return reduced


class _SkippedSleep:
    """The copy's `time.sleep`, so that a stand-in for a slow model is quick to try."""

    def __init__(self) -> None:
        self._left = _MAX_SLEEPS

    def __call__(self, seconds: float) -> None:
        self._left -= 1
        if self._left < 0:  # it polls a variable, and nobody can set the copy's
            raise TimeoutError("the function waits for something")


def _print_nothing(*values: object, **options: object) -> None:
    """The copy's `print`."""


@contextmanager
def _refusing_random_draws() -> Iterator[None]:
    """If the copy draws from a global generator, which the user may have seeded, rewind that."""
    before, started = _random_states(), time.monotonic()
    try:
        yield
    finally:
        after = _random_states()
        changed = [put for put in before if pickle.dumps(before[put]) != pickle.dumps(after[put])]
        for put in changed if time.monotonic() - started < _REWIND_SECONDS else ():
            put(before[put])
    if changed:
        raise ModelError("the function draws random numbers")


def _random_states() -> dict[Callable[[Any], None], Any]:
    """The state of each global generator, by the function that sets it."""
    states: dict[Callable[[Any], None], Any] = {
        random.setstate: random.getstate(),
        np.random.set_state: np.random.get_state(),
    }
    if hasattr(torch := sys.modules.get("torch"), "get_rng_state"):
        states[_set_torch_state] = torch.get_rng_state().numpy()  # type: ignore[union-attr]
    return states


def _set_torch_state(state: Any) -> None:
    torch = sys.modules["torch"]
    torch.set_rng_state(torch.from_numpy(state))
