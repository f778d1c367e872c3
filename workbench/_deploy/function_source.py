"""Writes a function that lives in the kernel as a module, with all that it refers to.

Pickled code loads only on the Python that pickled it, and Triton's image has its own. So the
user's functions and classes are written as source, whether they come from cells, closures or
modules. They all share the one module, and a name that is taken there gets a number. Installed
packages are imported, and data is written as a literal or else pickled.
"""

import ast
import builtins
import inspect
import io
import linecache
import os
import pickle
import sys
from collections import ChainMap
from collections.abc import Hashable, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from itertools import count
from pathlib import Path
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, TypeAlias, cast

from workbench._base.errors import LoadError
from workbench._deploy.credentials import Credentials
from workbench._deploy.python_requirements import PORTABLE
from workbench._models.backends.function import ArrayFunction
from workbench._models.backends.function_copy import instructions, is_users

_FUTURE = "from __future__ import annotations"
_HEAD = f'"""A function from a notebook, written by `workbench export`."""\n\n{_FUTURE}'
_LOADER = '''def _load(name):
    """Data, in which a function or a class of this module is stored by its name."""
    import pathlib, pickle

    class Unpickler(pickle.Unpickler):
        persistent_load = staticmethod(globals().__getitem__)

    with pathlib.Path(__file__).with_name(name).open("rb") as file:
        return Unpickler(file).load()'''
_LONGEST_LITERAL = 400
_Definition: TypeAlias = ast.FunctionDef | ast.ClassDef


def write_function(function: ArrayFunction, folder: Path) -> list[str]:
    """Write function.py and its data files, and return the names of the values that they hold.

    Raises LoadError that names a part which cannot go.
    """
    module = _Module(folder)
    name = module.defined(function.call)
    while module.pending:
        module.define(next(iter(module.pending)))
    parts = [_HEAD, "\n".join(sorted(module.imports)), *module.statements]
    parts.append(f"FUNCTION = {name}\nBY_POSITION = {function.parameters!r}")
    (folder / "function.py").write_bytes(("\n\n\n".join(filter(None, parts)) + "\n").encode())
    return sorted(module.captured)


class _Module:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.imports: set[str] = set()
        self.statements: list[str] = []
        self.captured: set[str] = set()
        self._credentials = Credentials()
        self.pending: dict[str, Any] = {}  # variables that have a name, and no statement yet
        self._names: dict[Hashable, str] = {}
        self._values: dict[str, Any] = dict.fromkeys(
            ["__name__", "__file__", "_load", "FUNCTION", "BY_POSITION"]
        )
        self._first_names: dict[int, str] = {}  # by id, so that shared data stays shared
        self._labels: dict[str, str] = {}  # what the user calls each variable

    def variable(self, place: Hashable, name: str, value: Any, label: str = "") -> str:
        """The module's name for the variable that is called `name` in that place."""
        if (place, name) not in self._names:
            is_same = name in self._values and self._values[name] is value
            if is_same and (callable(value) or isinstance(value, ModuleType)):
                return name
            choices = (f"{name}_{number}" if number > 1 else name for number in count(1))
            free = next(each for each in choices if each not in self._values)
            self._names[place, name], self._labels[free] = free, label or name
            self._values[free] = self.pending[free] = value
        return self._names[place, name]

    def defined(self, value: Any) -> str:
        """The name of a value that the next statement needs at once."""
        own = str(getattr(value, "__name__", ""))
        label = own or f"the {type(value).__name__} object"
        name = self.variable(id(value), own if own.isidentifier() else "function", value, label)
        self.define(name)
        return name

    def _part(self, owner: str, key: str, value: Any) -> str:
        """An expression for a default or an attribute of a definition."""
        label = f"{self._labels[owner]}.{key}"
        if _is_literal(value):
            self._capture(label, value)
            return repr(value)
        self.define(name := self.variable(id(value), f"_{key}", value, label))
        return name

    def _capture(self, label: str, value: Any) -> None:
        _refuse_credential(label, self._credentials.in_variable(label, value))
        self.captured.add(label)

    def define(self, name: str) -> None:
        if name not in self.pending:
            return
        value = self.pending.pop(name)
        if _is_literal(value):
            self._capture(self._labels[name], value)
            self.statements.append(f"{name} = {value!r}")
        elif (first := self._first_names.setdefault(id(value), name)) != name:
            self.statements.append(f"{name} = {first}")
        elif statement := _import_of(name, value):
            self.imports.add(statement)
        elif _is_code(value):
            self._write_code(name, value)
        else:
            self._write_data(name, value)

    def _write_data(self, name: str, value: Any) -> None:
        module, label = self, self._labels[name]
        self._capture(label, value)

        class Pickler(pickle.Pickler):
            def persistent_id(self, part: Any) -> str | None:
                if _is_ours(type(part).__module__):
                    raise LoadError(
                        f"it uses '{label}', which holds the workbench's {type(part).__name__}, "
                        "and Triton's image has no workbench; to call a model, use add_pipeline"
                    )
                _refuse_credential(label, module._credentials.in_data(part))
                is_named = isinstance(part, ModuleType) or _is_code(part) or _portable_name(part)
                return module.defined(part) if is_named else None

        try:
            Pickler(content := io.BytesIO(), 5).dump(value)
        except LoadError:
            raise
        except Exception as error:  # each object raises what it likes
            raise LoadError(
                f"it uses '{label}', a {type(value).__name__} that cannot be saved "
                f"({error!s:.200}); create that inside the function, or write a model.py"
            ) from None
        file = f"{name}.{len(self.statements)}.pkl"  # a file system may ignore case
        (self._folder / file).write_bytes(content.getbuffer())
        self.statements += [_LOADER] * (_LOADER not in self.statements)
        self.statements.append(f"{name} = _load({file!r})")

    def _write_code(self, name: str, value: Any) -> None:
        node: _Definition
        if isinstance(value, type):
            functions = _methods(value)
            node = _class_node(value, functions)
        else:
            functions = [value if _is_function(value) else inspect.unwrap(value)]
            node = _function_node(functions[0])
        # A closure or a user's decorator is written as the function that it made.
        if _is_function(value):
            node.decorator_list = []
        elif not (isinstance(value, type) or node.decorator_list):
            raise LoadError(f"'{name}' was wrapped by a call; apply that wrapper with @")
        defaults = [] if isinstance(node, ast.ClassDef) else _take_defaults(node, functions[0])
        node.name = name
        _refuse_own_imports(node)
        for each in ast.walk(node):
            if isinstance(each, ast.Constant):
                _refuse_credential(self._labels[name], self._credentials.in_data(each.value))
        attributes = _later_attributes(value, node)
        scope = _Scope(self, node, functions, sys.modules.get(value.__module__))
        node = scope.visit(node)
        for listed, index, parameter, default in defaults:
            listed[index] = ast.parse(self._part(name, parameter, default), mode="eval").body
        for needed in _names(node, "LOAD_NAME"):  # bases, decorators and the body of a class
            self.define(needed)
        self.statements.append(ast.unparse(node))
        for key, attribute in attributes.items():
            self.statements.append(f"{name}.{key} = {self._part(name, key, attribute)}")


class _Scope(ast.NodeTransformer):
    """Points a definition's outer names at the module's variables."""

    def __init__(
        self, module: _Module, node: _Definition, functions: list[Any], home: ModuleType | None
    ) -> None:
        self._module = module
        self._cells: dict[str, CellType] = {
            name: cell
            for each in functions
            for name, cell in zip(each.__code__.co_freevars, each.__closure__ or (), strict=True)
            if cell != CellType() and name != "__class__"
        }
        self._globals = ChainMap(*(each.__globals__ for each in functions), vars(home or ast))
        for each in ast.walk(node):
            if isinstance(each, ast.Nonlocal) and set(each.names) <= self._cells.keys():
                each.__class__ = ast.Global  # type: ignore[assignment]
        used = _names(node, "LOAD_GLOBAL STORE_GLOBAL LOAD_NAME")
        self._outer = {name for name in used if name in self._cells or name in self._globals}
        self._outer -= {"__name__"} if isinstance(node, ast.ClassDef) else set()

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Name(self._renamed(node.id), node.ctx)

    def visit_arg(self, node: ast.arg) -> ast.AST:
        is_module = node.arg in self._outer and _is_inlined(self._find(node.arg)[1])
        return node if is_module else ast.arg(self._renamed(node.arg), node.annotation)

    def visit_Global(self, node: ast.Global) -> ast.AST:
        return ast.Global(list(map(self._renamed, node.names)))

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        """`helpers.scale` becomes `scale`, since the user's module will not be there."""
        owner, value = self._module_of(node.value), self._module_of(node)
        if owner and _is_inlined(owner) and hasattr(owner, node.attr):
            part = getattr(owner, node.attr)
            return ast.Name(self._module.variable(id(vars(owner)), node.attr, part), node.ctx)
        if owner and value and value.__name__ == f"{owner.__name__}.{node.attr}":
            self._module.imports.add(f"import {value.__name__} as _")  # a submodule
        return self.generic_visit(node)

    def _module_of(self, node: ast.expr) -> ModuleType | None:
        value = None
        if isinstance(node, ast.Name) and node.id in self._outer:
            value = self._find(node.id)[1]
        elif isinstance(node, ast.Attribute) and (owner := self._module_of(node.value)):
            value = getattr(owner, node.attr, None)
        return value if isinstance(value, ModuleType) else None

    def _renamed(self, name: str) -> str:
        if name not in self._outer:
            return name
        place, value = self._find(name)
        return self._module.variable(place, name, value)

    def _find(self, name: str) -> tuple[int, Any]:
        if cell := self._cells.get(name):
            return id(cell), cell.cell_contents
        return next((id(each), each[name]) for each in self._globals.maps if name in each)


def _names(node: _Definition, operations: str) -> list[str]:
    code = compile(f"{_FUTURE}\n{ast.unparse(node)}", node.name, "exec")
    return sorted({step.argval for step in instructions(code, operations)})


def _is_ours(module: object) -> bool:
    return str(module).partition(".")[0] == "workbench"


def _is_inlined(value: Any) -> bool:
    return isinstance(value, ModuleType) and (is_users(value.__name__) or _is_ours(value.__name__))


def _is_function(value: Any) -> bool:
    return isinstance(value, FunctionType) and is_users(value.__globals__.get("__name__"))


def _is_code(value: Any) -> bool:
    """Whether it is the user's class or function, which a library's decorator may have wrapped."""
    if isinstance(value, type):
        return is_users(value.__module__)
    if inspect.ismethod(value) or not callable(value):
        return False
    return _is_function(value) or _is_function(inspect.unwrap(value))


def _is_literal(value: Any) -> bool:
    """Only what cannot change, since a list may also be part of other data."""
    if type(value) is tuple:
        return len(value) <= _LONGEST_LITERAL and all(map(_is_literal, value))
    is_plain = type(value) in (type(None), bool, int, float, str, bytes)
    return (
        is_plain
        and len(text := repr(value)) <= _LONGEST_LITERAL
        and text.lstrip("-") not in ("inf", "nan")
    )


def _portable_name(value: Any) -> str:
    if not isinstance(value, type | FunctionType) or not _is_ours(value.__module__):
        return ""
    listed = (n for n, home in PORTABLE.items() if home == value.__module__)
    own = f"{value.__module__}.{value.__name__}"
    return next((each for each in listed if each.endswith(f".{value.__name__}")), own)


def _import_of(name: str, value: Any) -> str:
    """The statement that imports it from an installed package, if there is one."""
    if isinstance(value, ModuleType):
        if _is_inlined(value):
            raise LoadError(
                f"it uses the module {value.__name__} as a whole; name each part, as in {name}.NAME"
            )
        return f"import {value.__name__} as {name}".removesuffix(f" as {value.__name__}")
    if value is os.environ:
        return f"from os import environ as {name}".removesuffix(" as environ")
    if not callable(value):
        return ""
    if isinstance(value, FunctionType) and inspect.unwrap(value) is builtins.open:  # IPython's
        return f"from builtins import open as {name}".removesuffix(" as open")
    home, own = getattr(value, "__module__", None), str(getattr(value, "__name__", ""))
    if portable := _portable_name(value):  # the others are refused when imports are collected
        home = portable.rpartition(".")[0]
    elif is_users(home) or getattr(sys.modules.get(str(home)), own, None) is not value:
        return ""
    return f"from {home} import {own} as {name}".removesuffix(f" as {own}")


def _refuse_credential(label: str, found: str) -> None:
    if found:
        raise LoadError(
            f"'{label}' holds {found}, and anyone with the image could read it; look it up in "
            "os.environ inside the function, and set that variable where the model runs"
        )


def _later_attributes(value: Any, node: _Definition) -> dict[str, Any]:
    """What was set on a function or a class after its definition, which its source lacks."""
    if isinstance(node, ast.FunctionDef):
        own = vars(value) if _is_function(value) else {}
        return {key: each for key, each in own.items() if key != "__wrapped__"}
    written: dict[str, str] = {}
    for line in node.body:
        if isinstance(line, ast.Assign | ast.AnnAssign) and line.value:
            target = line.targets[0] if isinstance(line, ast.Assign) else line.target
            with suppress(ValueError, TypeError):
                written[ast.unparse(target)] = repr(ast.literal_eval(line.value))
    assigned = _names(node, "STORE_NAME")
    return {
        key: each
        for key, each in vars(value).items()
        if not (issubclass(value, Enum) or key.startswith("__") or hasattr(each, "__get__"))
        and (written[key] != repr(each) if key in written else key not in assigned)
        and (key in written or not key.startswith("_"))
    }


def _refuse_own_imports(node: _Definition) -> None:
    for each in ast.walk(node):
        names = [alias.name for alias in each.names] if isinstance(each, ast.Import) else []
        if isinstance(each, ast.ImportFrom):
            names = ["__main__" if each.level else str(each.module)]
        if any(name in sys.modules and is_users(name) for name in names):
            raise LoadError(
                f"'{node.name}' has `{ast.unparse(each)}` inside it, and that is your own module; "
                "move the line out of the function"
            )


def _take_defaults(node: ast.FunctionDef, function: Any) -> list[tuple[list[Any], int, str, Any]]:
    """Blank the defaults, whose names may mean something else by now. Returns their places."""
    arguments, values = node.args, function.__defaults__ or ()
    names = [each.arg for each in (*arguments.posonlyargs, *arguments.args)]
    named: Mapping[str, Any] = function.__kwdefaults__ or {}
    arguments.defaults = [ast.Constant(None) for _ in values]
    arguments.kw_defaults = [None] * len(arguments.kwonlyargs)
    pairs = zip(names[len(names) - len(values) :], values, strict=True)
    return [(arguments.defaults, at, name, value) for at, (name, value) in enumerate(pairs)] + [
        (arguments.kw_defaults, at, each.arg, named[each.arg])
        for at, each in enumerate(arguments.kwonlyargs)
        if each.arg in named
    ]


def _nodes(file: str) -> Iterator[ast.AST]:
    with suppress(SyntaxError, ValueError):
        yield from ast.walk(ast.parse("".join(linecache.getlines(file))))


def _function_node(function: Any) -> ast.FunctionDef:
    code: CodeType = function.__code__
    # Inner ones first, because a lambda's body also holds those that are nested in it.
    for node in reversed(list(_nodes(code.co_filename))):
        if isinstance(node, ast.FunctionDef) and node.name == code.co_name:
            if code.co_firstlineno in [node.lineno, *(each.lineno for each in node.decorator_list)]:
                return node
        elif isinstance(node, ast.Lambda) and _is_compiled_from(code, node):
            [written] = ast.parse(f"def f(): return {ast.unparse(node.body)}").body
            assert isinstance(written, ast.FunctionDef)
            written.args = node.args
            return written
    raise _no_source(code.co_qualname)


def _is_compiled_from(code: CodeType, node: ast.Lambda) -> bool:
    """One line may hold several lambdas."""
    body = node.body
    span = body.lineno, body.end_lineno, body.col_offset, body.end_col_offset
    start, end = (span[0], span[2]), (span[1] or 0, span[3] or 0)
    places = [(p[0] or 0, p[2] or 0) for p in code.co_positions() if p[3]]
    is_inside = any(start <= place < end for place in places)
    return code.co_name == "<lambda>" and code.co_firstlineno == node.lineno and is_inside


def _methods(kind: type) -> list[Any]:
    members = [getattr(m, "__func__", None) or getattr(m, "fget", m) for m in vars(kind).values()]
    functions = [inspect.unwrap(each) for each in members if callable(each)]
    own = f"{kind.__name__}."
    return [f for f in filter(_is_function, functions) if own in f.__code__.co_qualname]


def _class_node(kind: type, methods: list[Any]) -> ast.ClassDef:
    """A class does not know where it was written. With no method, its last definition counts."""
    places = [(each.__code__.co_filename, each.__code__.co_firstlineno) for each in methods]
    if not places:
        file = getattr(sys.modules.get(kind.__module__), "__file__", None)
        cells = [name for name in reversed(list(linecache.cache)) if not Path(name).exists()]
        places = [(each, 0) for each in ([file] if file else cells)]
    for file, line in places:
        classes = [node for node in _nodes(file) if isinstance(node, ast.ClassDef)]
        for node in reversed(classes):
            holds_line = not line or node.lineno <= line <= (node.end_lineno or 0)
            if node.name == kind.__name__ and holds_line:
                return node
    if hasattr(kind, "_field_defaults") and kind.__bases__ == (tuple,):  # made by namedtuple
        fields, defaults = vars(kind)["_fields"], list(vars(kind)["_field_defaults"].values())
        if all(map(_is_literal, defaults)):
            base = f"__import__('collections').namedtuple('Fields', {fields}, defaults={defaults})"
            [made] = ast.parse(f"class {kind.__name__}({base}): pass").body
            return cast(ast.ClassDef, made)
    raise _no_source(kind.__qualname__)


def _no_source(name: str) -> LoadError:
    return LoadError(
        f"the source of '{name}' cannot be found; define it with def or class, in a cell or a file"
    )
