"""Finds the packages that a Python model needs in Triton's image."""

import ast
import re
import shutil
import sys
from collections.abc import Iterable, Iterator
from importlib import metadata
from pathlib import Path

from workbench._base.errors import LoadError

_IN_THE_IMAGE = {*sys.stdlib_module_names, "triton_python_backend_utils", "c_python_backend_utils"}
_BRIDGE = Path(__file__).with_name("numpy_bridge.py")
_INSTALL_BRIDGE = b"\nfrom . import _numpy_bridge\n\n_numpy_bridge.install()\n"
_PACKAGES = Path(__file__).parents[2]
# The workbench is too large to install there, so these few names are copied as source.
PORTABLE = {
    "workbench.WorkbenchError": "workbench._base.errors",
    "workbench.mnist.normalize": "workbench.mnist._normalize",
}


def imported_packages(version: Path, starts: Iterable[Path]) -> set[str]:
    """Follow the imports of an exported model's files, and copy those from the workbench.

    A run finds more, but it may not reach every branch.
    """
    own = [*version.rglob("*.py"), *version.parent.glob("*.py")]
    own += version.parent.glob("[!0-9]*/**/*.py")
    local = {part.removesuffix(".py") for f in own for part in f.relative_to(version.parent).parts}
    reached = set(starts)
    imported = {name for file in reached for name in _imports(file)}
    # A training script may lie beside the model, and its packages are not wanted.
    while found := {f for f in own if _is_named(f, imported)} - reached:
        reached |= found
        imported |= {name for file in found for name in _imports(file)}
    for name in sorted(each for each in imported if _top(each) == "workbench"):
        if not version.joinpath(*name.split(".")[:-1]).with_suffix(".py").is_file():
            imported |= _copy_part(name, version)
    return {_top(name) for name in imported} - local - _IN_THE_IMAGE - {"workbench", ""}


def add_numpy_bridge(version: Path) -> None:
    """Triton imports a version folder as a package, so its __init__.py runs before model.py."""
    shutil.copyfile(_BRIDGE, version / "_numpy_bridge.py")
    with (version / "__init__.py").open("a+b") as file:
        file.seek(0)
        if _INSTALL_BRIDGE not in file.read():
            file.write(_INSTALL_BRIDGE)


class Packages:
    """The distributions that are installed here."""

    def __init__(self) -> None:
        self._providers = metadata.packages_distributions()

    def __contains__(self, module: str) -> bool:
        return module in self._providers

    def needed(self, imported: Iterable[str], loaded: Iterable[Path]) -> set[str]:
        """Those that provide the named modules and the loaded files. NumPy is always one."""
        files: dict[str, set[str]] = {name: set() for name in ("numpy", *imported)}
        for file in loaded:
            if found := re.search(r".*/(?:site|dist)-packages/(([^/.]+).*)", file.as_posix()):
                files.setdefault(found[2], set()).add(found[1])
        needed = set()
        for top, used in files.items():
            providers = set(self._providers.get(top, ()))
            if used and len(providers) > 1:  # several share a namespace, such as google
                providers = {p for p in providers if used & set(map(str, metadata.files(p) or ()))}
            needed |= providers
        return needed - set(self._providers.get("workbench", ()))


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
    if name not in PORTABLE:
        raise LoadError(
            f"it imports {name}, and Triton's image has no workbench. Only "
            f"{' and '.join(PORTABLE)} can be exported, each imported with `from ... import`"
        )
    imported: set[str] = set()
    modules = [PORTABLE[name]]
    for module in modules:
        file = Path(*module.split(".")).with_suffix(".py")
        (version / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(_PACKAGES / file, version / file)
        imported |= set(_imports(version / file))
        parts = {each.rpartition(".")[0] for each in imported if _top(each) == "workbench"}
        modules += sorted(parts - set(modules))
    package, _, attribute = name.rpartition(".")
    init_file = version.joinpath(*package.split("."), "__init__.py")
    init_file.write_text(f"from {PORTABLE[name]} import {attribute}\n")
    return imported


def pinned(distribution: str) -> str:
    # A local part, such as +cpu, is in no public index.
    installed = metadata.distribution(distribution)
    return f"{installed.name}=={installed.version.partition('+')[0]}"


def is_from_an_index(distribution: str) -> bool:
    """pip keeps this file for a folder, an archive or a URL. So does conda, for its builds."""
    installed = metadata.distribution(distribution)
    is_condas = (installed.read_text("INSTALLER") or "").strip() == "conda"
    return is_condas or installed.read_text("direct_url.json") is None
