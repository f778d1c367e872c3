"""The layout of model folders: find the models under a path, and explain misplaced files.

A file's kind is the name that a backend expects it to have, such as "model.onnx". Where a file is
not where Triton looks for it, the problem comes with a fix that moves it there.
"""

import functools
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from workbench._base.errors import LoadError, NotFoundError, RequestError
from workbench._base.files import as_path, explained
from workbench._models.backends.base import NoHost
from workbench._models.backends.formats import WEIGHTS, format_of, holds, why_unreadable
from workbench._models.backends.onnx import external_data
from workbench._models.backends.registry import Backends
from workbench._models.backends.tensorflow.savedmodel_files import PROTO_FILES, is_savedmodel
from workbench._models.doctor.problems import EditConfig, Move, Problem, Remedy
from workbench._models.repository import ModelFolder, disk
from workbench._triton.config import ModelConfig
from workbench._triton.config.findings import Fix, nearest, setting

SAVED_MODEL = "model.savedmodel"
# Any file may have one of these suffixes, so only its content can make it a model.
_COMMON_SUFFIXES = (".json", ".xml", ".zip", ".py", ".pb", ".pbtxt", ".savedmodel")
_MAX_DEPTH = 2  # of the search below a folder that is no repository
_MODEL_SUFFIXES = (".pb", ".py", ".keras", ".h5")  # beside those that a backend reads
_VERSION_LIKE = re.compile(r"(?:v|ver|version)?[ _.-]?0*([0-9]{1,9})(?:\.0)*", re.IGNORECASE)
_CONFIG_LIKE = re.compile(r".*\.pbtxt(\.txt)?|config\.(txt|pbtx|pbtext|prototxt)", re.IGNORECASE)
_SAVED_MODEL_PARTS = (*PROTO_FILES, "variables", "assets", "fingerprint.pb", "keras_metadata.pb")


@functools.cache
def backend_names() -> dict[str, str]:
    """The name of the backend that reads each kind of file."""
    files = Backends(NoHost()).files()
    return {kind: each.name for kind, each in files.items() if kind not in PROTO_FILES}


def kind_of(file: Path) -> str:
    """The file's kind, whatever it is called. Empty if no backend seems to read it."""
    if file.name in PROTO_FILES:
        return SAVED_MODEL
    suffix = file.suffix.lower()
    kinds = [kind for kind in backend_names() if Path(kind).suffix == suffix]
    if suffix in _COMMON_SUFFIXES:
        kinds = [kind for kind in kinds if holds(file, kind)]
    kind, known = kinds[0] if kinds else "", format_of(file)
    if known is None or backend_names().get(kind) in known.readers:
        return kind
    return known.filename  # its content says otherwise than its name


def targets_in(given: Path) -> list[ModelFolder | Path]:
    """What to examine under a path: model folders, and configs that are checked alone."""
    path = _absolute(given)
    if not path.exists():
        raise NotFoundError(f"there is no {given}; name a repository, a model's folder or a config")
    if not path.is_dir():
        is_config = path.suffix == ".pbtxt"
        if not (is_config or kind_of(path)) and (cause := why_unreadable(path, None)):
            raise RequestError(cause)
        if path.suffix in _MODEL_SUFFIXES or kind_of(path):
            raise RequestError(
                f"{given} is a model file; name its model's folder, or try workbench inspect"
            )
        return [path]
    if path.name.isdecimal() and (path.parent / "config.pbtxt").exists():
        return [ModelFolder(path.parent)]
    if targets := list(_search(path, _MAX_DEPTH)):
        return targets
    raise NotFoundError(
        f"{given} holds no model; a repository has NAME/config.pbtxt and NAME/1/model.onnx or the "
        "like for each" + (f". {cause}" if (cause := why_unreadable(path, None)) else "")
    )


def deeper_repositories(given: Path, targets: Sequence[ModelFolder | Path]) -> Iterator[Problem]:
    """Warn of repositories below the given folder, which the doctor finds but a server won't."""
    path = _absolute(given)
    for root in dict.fromkeys(t.path.parent for t in targets if isinstance(t, ModelFolder)):
        if path in root.parents:
            message = "this is the model repository; give a server this folder, not one above it"
            yield Problem("warning", message, root)


def _absolute(given: Path) -> Path:
    # Not resolved, since a link's own name is the model's name.
    return Path(os.path.abspath(as_path(given)))  # noqa: PTH100


def _search(path: Path, depth: int) -> Iterator[ModelFolder | Path]:
    children = [each for each in entries(path) if each.is_dir()]
    # A model may be called v2, so a folder with a name like a version's is judged by its content.
    holds_models = any(
        _has_versions(child) or (_is_model(child) and not looks_like_version(child))
        for child in children
        if child not in model_files(path)
    )
    if (path / "config.pbtxt").exists() or (_is_model(path) and not holds_models):
        yield ModelFolder(path)
    elif holds_models:
        yield from map(ModelFolder, children)  # Triton tries each, model or not
    else:
        yield from config_lookalikes(path)
        for child in children if depth else ():
            yield from _search(child, depth - 1)


def _has_versions(path: Path) -> bool:
    return any(map(looks_like_version, entries(path)))


def _is_model(path: Path) -> bool:
    return (path / "config.pbtxt").exists() or _has_versions(path) or bool(model_files(path))


def entries(folder: Path) -> list[Path]:
    if not folder.is_dir():
        return []
    with explained(f"read {folder}"):
        return sorted(path for path in folder.iterdir() if not disk.is_clutter(path.name))


def model_files(folder: Path) -> dict[Path, str]:
    """What looks like a model directly in a folder, each with its kind."""
    found = {}
    for path in entries(folder):
        if not path.is_dir():
            found[path] = kind_of(path)
        elif is_savedmodel(path) and not looks_like_version(path):
            found[path] = SAVED_MODEL
    return {path: kind for path, kind in found.items() if kind}


def looks_like_version(path: Path) -> bool:
    return path.is_dir() and bool(_VERSION_LIKE.fullmatch(path.name))


def config_lookalikes(folder: Path) -> list[Path]:
    files = [path for path in entries(folder) if path.is_file() and path.name not in PROTO_FILES]
    return [path for path in files if _CONFIG_LIKE.fullmatch(path.name)]


def misnamed_configs(folder: ModelFolder) -> Iterator[Problem]:
    """Find files that were meant as the config of a model that has no config.pbtxt."""
    places = [folder.path, *(folder.path / str(version) for version in folder.versions())]
    found = [path for place in places for path in config_lookalikes(place)]
    for path in found:
        certain = len(found) == 1 and path.name.lower().startswith("config.")
        message = "this file is not read: a config is called config.pbtxt, beside the versions"
        fixes = _move_fixes(folder, path, folder.config_path, certain)
        yield Problem("warning", message, path, fixes=fixes)


def ignored_versions(folder: ModelFolder, served: Sequence[int]) -> Iterator[Problem]:
    """Warn of folders that look like versions but are skipped, or are empty."""
    versions = [str(version) for version in folder.versions()]
    for path in filter(looks_like_version, entries(folder.path)):
        if path.name not in versions:
            message = "this folder is skipped: a version's name is a plain number, such as 1"
            # Beside real versions, renaming it could change what is served.
            fixes = _move_fixes(folder, path, _as_version(path), certain=False)
            yield Problem("warning", message, path, fixes=fixes)
        elif int(path.name) not in served and not entries(path):
            yield Problem("warning", "this version is empty, and would fail if served", path)


def _as_version(path: Path) -> Path:
    return path.with_name(_VERSION_LIKE.sub(r"\1", path.name, count=1))


def explain_no_versions(
    folder: ModelFolder, config: ModelConfig | None, problem: Problem
) -> Problem:
    """Add the likely cause to "no version folder". `config` is None if it cannot be read."""
    written = config or ModelConfig()
    first = folder.path / "1"
    if near := list(filter(looks_like_version, entries(folder.path))):
        message = f"'{near[0].name}' is not a version folder: that is a plain number, such as 1"
        fixes = _move_fixes(folder, near[0], _as_version(near[0]), certain=len(near) == 1)
        return Problem("error", message, near[0], fixes=fixes)
    if written.HasField("ensemble_scheduling"):
        return replace(
            problem, fixes=[Remedy("make the empty folder 1", True, [Move(None, first)])]
        )
    loose = model_files(folder.path)
    if not loose:
        return problem
    fixes = [
        remedy
        for path, kind in loose.items()
        for name in [written.default_model_filename or kind]
        for certain in [config is not None and len(loose) == 1 and _is_like(name, kind)]
        for remedy in _move_model_fixes(folder, path, first / name, certain)
    ]
    path = next(iter(loose))
    message = f"{path.name} is outside a version folder; a model file goes in one, such as 1/"
    return Problem("error", message, path, fixes=fixes)


def explain_no_model_file(
    folder: ModelFolder, version: Path, wanted: str, text: str, problem: Problem
) -> Problem:
    """Add the likely cause to a missing model file. `wanted` is its name, if the config says."""
    inner = [path for path in entries(version) if path.is_dir()]
    found = model_files(version) | model_files(folder.path)
    found = found or {path: kind for each in inner for path, kind in model_files(each).items()}
    names = {each: _name_to_give(kind, wanted, text) for each, kind in found.items()}
    fitting = {each: name for each, name in names.items() if name and each != version / name}
    if fitting:
        fixes, path = [], next(iter(fitting))
        for each, name in fitting.items():
            fixes += _move_model_fixes(folder, each, version / name, certain=len(fitting) == 1)
        if path.parent == version and wanted and path.name not in PROTO_FILES:
            title = f'write default_model_filename: "{path.name}"'
            fix = setting(title, "default_model_filename", path.name)
            fixes.append(Remedy(title, False, [EditConfig(folder.config_path, text, fix)]))
        name = fitting[path]
        fault = "has the wrong name" if path.parent == version else "is in the wrong place"
        message = f"{_shown(folder, path)} {fault}: Triton looks for {version.name}/{name}"
        return Problem("error", message, path, fixes=fixes)
    if others := model_files(version):
        path, kind = next(iter(others.items()))
        backend = backend_names()[kind]
        fields = [("backend", backend), ("platform", None), ("default_model_filename", None)]
        fix = Fix(f'write backend: "{backend}"', (), fields)
        is_sibling = backend_names().get(wanted) == backend
        found_instead = f"a {kind}" if is_sibling else f"for the backend {backend}"
        message = f"the config calls for {wanted}, but {path.name} is {found_instead}"
        remedy = Remedy(fix.title, False, [EditConfig(folder.config_path, text, fix)])
        return Problem("error", message, path, fixes=[remedy])
    return problem if entries(version) else _empty_version(folder, version, wanted)


def in_version_folder(folder: ModelFolder, version: Path) -> Iterator[Problem]:
    """Warn of a SavedModel whose files lie directly in the version folder."""
    for file in filter(Path.is_file, (version / name for name in PROTO_FILES)):
        message = (
            "this is TensorFlow Serving's layout, which loads here; Triton looks for "
            f"{version.name}/{SAVED_MODEL}"
        )
        fixes = _move_model_fixes(folder, file, version / SAVED_MODEL, certain=False)
        yield Problem("warning", message, file, fixes=fixes)


def _name_to_give(kind: str, wanted: str, text: str) -> str:
    """The name under which the config would find a model of this kind, if there is one."""
    if not wanted:
        return kind
    if _is_like(wanted, kind):
        return wanted
    # Only a config that names nothing but the backend takes each of its kinds.
    is_open = not re.search(r"^[ \t]*(platform|default_model_filename)\b", text, re.MULTILINE)
    return kind if is_open and backend_names().get(wanted) == backend_names()[kind] else ""


def _is_like(name: str, kind: str) -> bool:
    """Whether `name` suits a model of this kind. Two backends read .json files."""
    return name == kind if name in backend_names() else Path(name).suffix in ("", Path(kind).suffix)


def _empty_version(folder: ModelFolder, version: Path, wanted: str) -> Problem:
    message = f"version {version.name} is empty; put {wanted or 'the model file'} in it"
    filled = [number for number in folder.versions() if entries(folder.path / str(number))]
    if not filled:
        return Problem("error", message, version)
    message += f", or remove it: Triton does not fall back to version {filled[-1]}"
    # A copy may be under way, and the older version is another model.
    fixes = [Remedy("remove the empty folder", False, [Move(version, None)])]
    return Problem("error", message, version, fixes=[] if any(version.iterdir()) else fixes)


def label_fixes(folder: ModelFolder, name: str, field: str, text: str) -> list[Remedy]:
    inside = [folder.path / str(version) / name for version in folder.versions()]
    if found := [path for path in inside if path.is_file()]:
        # A model.py may read the file from beside itself too.
        is_shared = "model.py" in model_files(found[-1].parent).values()
        return _move_fixes(folder, found[-1], folder.path / name, len(found) == 1 and not is_shared)
    files = [path.name for path in entries(folder.path) if path.is_file()]
    if name not in files and (guess := nearest(name, set(files) - {folder.config_path.name})):
        fix = setting(f'write label_filename: "{guess}"', field, guess)
        certain = Path(guess).stem.lower().rstrip("s") == Path(name).stem.lower().rstrip("s")
        return [Remedy(fix.title, certain, [EditConfig(folder.config_path, text, fix)])]
    return []


def _move_model_fixes(folder: ModelFolder, path: Path, target: Path, certain: bool) -> list[Remedy]:
    """Offer to move a model, together with the files that must stay beside it."""
    beside = [each for each in entries(path.parent) if each != path]
    if path.name in PROTO_FILES:
        parts = [each for each in (path, *beside) if each.name in _SAVED_MODEL_PARTS]
        title = f"move the SavedModel's files into {_shown(folder, target)}"
        return _remedy(title, certain, [Move(each, target / each.name) for each in parts])
    companions = {}
    if (suffix := WEIGHTS.get(kind_of(path))) and path.with_suffix(suffix).is_file():
        companions = {path.with_suffix(suffix): target.with_suffix(suffix)}
    elif path.parent != target.parent and path.suffix == ".onnx":
        companions = {each: target.parent / each.name for each in _external_data(path)}
    elif path.parent != target.parent and path.suffix == ".py":
        # It may open any of its neighbours by a path that starts from its own.
        others = [each for each in beside if each != folder.config_path and each != target.parent]
        certain = certain and not others
    moves = [Move(old, new) for old, new in companions.items() if old != new]
    return _move_fixes(folder, path, target, certain, moves)


def _external_data(file: Path) -> list[Path]:
    try:
        firsts = {part for name in external_data(file) for part in name.parts[:1]}
    except (LoadError, OSError):  # the loader says what is wrong with it once it is in place
        return []
    return [path for path in entries(file.parent) if path.name in firsts]


def _move_fixes(
    folder: ModelFolder, path: Path, target: Path, certain: bool, companions: Sequence[Move] = ()
) -> list[Remedy]:
    verb = "rename" if path.parent == target.parent else "move"
    title = f"{verb} {_shown(folder, path)} to {_shown(folder, target)}"
    title += "".join(f", with {each.source.name}" for each in companions[:3] if each.source)
    return _remedy(title, certain, [Move(path, target), *companions])


def _remedy(title: str, certain: bool, moves: list[Move]) -> list[Remedy]:
    """The remedy, unless it would replace a file or break a link by moving it elsewhere."""
    for move in moves:
        assert move.source and move.target
        breaks_link = move.source.is_symlink() and move.source.parent != move.target.parent
        is_taken = os.path.lexists(move.target) or move.target.parent.is_file()
        if breaks_link or is_taken or move.source in move.target.parents:
            return []
    return [Remedy(title, certain, moves)]


def _shown(folder: ModelFolder, path: Path) -> str:
    return path.relative_to(folder.path).as_posix()
