"""Finds the packages that a Python model needs in Triton's image."""

import ast
import shutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

from workbench._base.errors import LoadError

_IN_THE_IMAGE = {*sys.stdlib_module_names, "numpy", "triton_python_backend_utils"}
_PACKAGES = Path(__file__).parents[2]
# The workbench is too large to install there, so these few names are copied as source.
_PORTABLE = {
    "workbench.WorkbenchError": "workbench._base.errors",
    "workbench.mnist.normalize": "workbench.mnist._normalize",
}


@dataclass
class Requirements:
    pinned: set[str] = field(default_factory=set)  # lines for requirements.txt
    unknown: set[str] = field(default_factory=set)  # imported, but not installed here


def collect(model_file: Path) -> Requirements:
    """Follow an exported model.py's imports, and copy those from the workbench beside it."""
    version = model_file.parent
    own = [*version.rglob("*.py"), *version.parent.glob("*.py")]
    own += version.parent.glob("[!0-9]*/**/*.py")
    local = {part.removesuffix(".py") for f in own for part in f.relative_to(version.parent).parts}
    imported = set(_imports(model_file))
    reached = {model_file}
    # A training script may lie beside the model, and its packages are not wanted.
    while found := {f for f in own if _is_named(f, imported)} - reached:
        reached |= found
        imported |= {name for file in found for name in _imports(file)}
    if "workbench" not in local:
        for name in sorted(each for each in imported if _top(each) == "workbench"):
            imported |= _copy_part(name, version)
    needs, providers = Requirements(), metadata.packages_distributions()
    for module in {_top(name) for name in imported} - local - _IN_THE_IMAGE - {"workbench", ""}:
        needs.pinned |= {_pinned(each) for each in providers.get(module, ())}
        if module not in providers:
            needs.unknown.add(module)
    return needs


def _top(name: str) -> str:
    return name.partition(".")[0]


def _is_named(file: Path, imported: set[str]) -> bool:
    name = file.parent.name if file.stem == "__init__" else file.stem
    return any(name in each.split(".") for each in imported)


def _imports(file: Path) -> Iterator[str]:
    """Dotted names; a relative one starts with a dot."""
    try:
        tree = ast.parse(file.read_bytes(), file.name)
    except (SyntaxError, ValueError) as error:
        raise LoadError(f"{file.name} is not valid Python: {error}") from None
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = "." * node.level + (node.module or "")
            yield from (f"{module}.{alias.name}" for alias in node.names)


def _copy_part(name: str, version: Path) -> set[str]:
    """Copy the source of one of the workbench's names. Returns what the copied files import."""
    if name not in _PORTABLE:
        raise LoadError(
            f"it imports {name}, and Triton's image has no workbench. Only "
            f"{' and '.join(_PORTABLE)} can be exported, each imported with `from ... import`"
        )
    imported: set[str] = set()
    modules = [_PORTABLE[name]]
    for module in modules:
        file = Path(*module.split(".")).with_suffix(".py")
        (version / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(_PACKAGES / file, version / file)
        imported |= set(_imports(version / file))
        parts = {each.rpartition(".")[0] for each in imported if _top(each) == "workbench"}
        modules += sorted(parts - set(modules))
    package, _, attribute = name.rpartition(".")
    init_file = version.joinpath(*package.split("."), "__init__.py")
    init_file.write_text(f"from {_PORTABLE[name]} import {attribute}\n")
    return imported


def _pinned(distribution: str) -> str:
    # A local part, such as +cpu, is in no public index.
    return f"{distribution}=={metadata.version(distribution).partition('+')[0]}"
