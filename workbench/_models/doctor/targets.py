"""What a path given to the doctor stands for."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from workbench._base.errors import NotFoundError, RequestError
from workbench._base.files import as_path
from workbench._models.backends.formats import why_unreadable
from workbench._models.doctor import layout
from workbench._models.doctor.kinds import kind_of
from workbench._models.doctor.problems import Problem
from workbench._models.repository import ModelFolder

_MAX_DEPTH = 2  # of the search below a folder that is no repository
_MODEL_SUFFIXES = (".pb", ".py", ".keras", ".h5")  # beside those that a backend reads


def targets_in(given: Path) -> list[ModelFolder | Path]:
    """Model folders, and configs that are to be checked alone."""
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
    """The doctor searches below the folder that it is given, and a server does not."""
    path = _absolute(given)
    for root in dict.fromkeys(t.path.parent for t in targets if isinstance(t, ModelFolder)):
        if path in root.parents:
            message = "this is the model repository; give a server this folder, not one above it"
            yield Problem("warning", message, root)


def _absolute(given: Path) -> Path:
    # Not resolved, since a link's own name is the model's name.
    return Path(os.path.abspath(as_path(given)))  # noqa: PTH100


def _search(path: Path, depth: int) -> Iterator[ModelFolder | Path]:
    children = [each for each in layout.entries(path) if each.is_dir()]
    # A model may be called v2, so a folder with a name like a version's is judged by its content.
    holds_models = any(
        _has_versions(child) or (_is_model(child) and not layout.is_near_version(child))
        for child in children
        if child not in layout.model_files(path)
    )
    if (path / "config.pbtxt").exists() or (_is_model(path) and not holds_models):
        yield ModelFolder(path)
    elif holds_models:
        yield from map(ModelFolder, children)  # Triton tries each, model or not
    else:
        yield from layout.near_configs(path)
        for child in children if depth else ():
            yield from _search(child, depth - 1)


def _has_versions(path: Path) -> bool:
    return any(map(layout.is_near_version, layout.entries(path)))


def _is_model(path: Path) -> bool:
    return (path / "config.pbtxt").exists() or _has_versions(path) or bool(layout.model_files(path))
