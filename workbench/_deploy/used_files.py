"""Brings along the files and the user's modules that a Python model read when it ran."""

import ast
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from workbench._deploy import hub_cache
from workbench._deploy.credentials import Credentials
from workbench._deploy.triton_model import ExportedModel, copy_file, copy_folder
from workbench._models.backends.python.observer import Usage
from workbench._models.repository import ModelFolder, disk

_WORKBENCH = Path(__file__).parents[1]
_IN_EVERY_ENVIRONMENT = {"_", "HOME", "PATH"}
# The image has its own of these.
_SYSTEM = re.compile(
    r"/(dev|etc|proc|run|sys|lib|lib64|usr/lib|usr/share)/|.*/((site|dist)-packages|python3\.\d+)/"
)


def own_files(usage: Usage) -> list[Path]:
    """Those that came with neither the system nor an installed package."""
    return sorted(filter(_is_own, usage.files | set(usage.modules.values())))


def _is_own(file: Path) -> bool:
    is_installed = _SYSTEM.match(file.as_posix()) or file.is_relative_to(_WORKBENCH)
    return not is_installed and "__pycache__" not in file.parts and file.is_file()


def _inside(file: Path, folder: Path) -> Path | None:
    roots = (folder.absolute(), folder.resolve())
    return next((file.relative_to(root) for root in roots if file.is_relative_to(root)), None)


def models_read_from(usage: Usage, folder: ModelFolder) -> Iterator[str]:
    """The models beside it, of which it read a file."""
    for file in own_files(usage):
        relative = _inside(file, folder.path.parent)
        if relative and ModelFolder(folder.path.parent / relative.parts[0]).versions():
            yield relative.parts[0]


def carry_nearby(usage: Usage, folder: ModelFolder, model: ExportedModel, root: Path) -> bool:
    """Copy what it read in its repository, and its modules from elsewhere, into the export's.

    Returns whether it read anything but its own code, and so might miss that in another place.
    """
    code = set(usage.modules.values())
    for name, file in usage.modules.items():
        if "." not in name and _is_own(file) and not _inside(file, folder.path):
            # Triton has the model's folder on sys.path.
            if file.stem == "__init__":
                copy_folder(file.parent, root / model.name / name, lambda top: True)
            else:
                copy_file(file, root / model.name / file.name)
            model.notes.append(f"Your module {name} was copied into its folder, from {file}.")
    for file in own_files(usage):
        relative = _inside(file, folder.path.parent)
        if relative is None or (root / relative).exists() or file.name == "config.pbtxt":
            continue
        # Triton would take a further folder at the top for a model.
        top = relative.parts[0]
        if Credentials().in_file(file):
            model.notes.append(_left_out([file]))
        elif len(relative.parts) == 1 or disk.is_clutter(top) or (root / top).is_dir():
            copy_file(file, root / relative)
            model.notes.append(f"It reads {relative}, so that is in the image too.")
    return any(file not in code or not _inside(file, folder.path) for file in own_files(usage))


def note_what_is_named(usage: Usage, model: ExportedModel) -> None:
    """Point out the environment variables in its text, and the paths that native code may read."""
    texts = {each.string_value for each in model.config.parameters.values()}
    code = set(usage.modules.values())
    for file in filter(_is_own, code):
        with suppress(SyntaxError, ValueError):  # it may be compiled
            nodes = ast.walk(ast.parse(file.read_bytes()))
            texts |= {
                n.value for n in nodes if isinstance(n, ast.Constant) and type(n.value) is str
            }
    if variables := sorted(texts & os.environ.keys() - _IN_EVERY_ENVIRONMENT):
        model.notes.append(
            f"It names the environment's {', '.join(variables)}, which the image does NOT have. "
            "Set what it reads where the model runs."
        )
    paths = {Path(text) for text in texts if os.path.exists(text)}  # noqa: PTH110 - any text
    deep = {p for p in paths if p.is_absolute() and len(p.parts) > 2 and p.suffix != ".py"}
    on_path = {file.parents[file.stem == "__init__"] for file in code}
    unseen = deep - usage.files - on_path - {file.parent for file in code}
    if named := sorted(path for path in unseen if not _SYSTEM.match(f"{path.as_posix()}/")):
        model.notes.append(
            f"It names {_listed(named)}. What native code reads there is NOT exported; move such "
            "files into the model's folder."
        )


def carry_outside(usage: Usage, model: ExportedModel, export: Path, target: Path) -> None:
    """Copy what the exported model still reads elsewhere, to go at the same path in the image."""
    outside = [file for file in own_files(usage) if not _inside(file, export)]
    model.notes += hub_cache.carry(outside, target)
    outside = [file for file in outside if not hub_cache.entry_of(file)]
    private = [file for file in outside if _may_be_private(file)]
    if copied := [file for file in outside if file not in private]:
        for file in copied:
            copy_file(file, target / file.relative_to(file.anchor))
        model.notes.append(f"It reads {_listed(copied)}, copied to the same path in the image.")
        model.uses_working_directory |= usage.uses_working_directory
    if private:
        model.notes.append(_left_out(private))
    for folder in filter(Path.is_dir, target.rglob("*")):
        folder.chmod(0o755)  # whatever the umask, as the container does not run as root


def _left_out(files: Iterable[Path]) -> str:
    return (
        f"It reads {_listed(files)}, NOT exported, as that may hold credentials. If it is needed, "
        "mount it in the container, or move it into the model's folder under a name with no "
        "leading dot."
    )


def _may_be_private(file: Path) -> bool:
    is_hidden = any(part.startswith(".") for part in file.parts)
    return is_hidden or not file.stat().st_mode & 0o044 or bool(Credentials().in_file(file))


def _listed(files: Iterable[Path]) -> str:
    names = list(map(str, files))
    return ", ".join(names[:5]) + f" and {len(names) - 5:,} more" * (len(names) > 5)
