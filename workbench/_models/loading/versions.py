"""The format of each stored version, and the edits of a config that choose among the versions.

All versions of a model share one config. If it names a format, only versions in that one can serve.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from workbench._base.errors import LoadError
from workbench._models.backends.base import Backend, NoHost
from workbench._models.backends.registry import Backends
from workbench._models.backends.tensorflow.savedmodel import IN_VERSION_FOLDER
from workbench._models.repository import ModelFolder, disk, select_versions
from workbench._triton.config import ModelConfig, parse, set_field
from workbench._triton.config.proto import copy_of

# By a file's suffix, where that is enough to tell. Other formats go by their backend's name.
TITLES = {
    ".savedmodel": "SavedModel",
    ".graphdef": "GraphDef",
    ".onnx": "ONNX",
    ".plan": "TensorRT",
    ".pt": "TorchScript",
    ".pt2": "PyTorch export",
}


class ModelFile(NamedTuple):
    name: str
    backend: Backend
    fits: bool  # the config can serve it as it is

    @property
    def title(self) -> str:
        if self.name == IN_VERSION_FOLDER:
            return TITLES[".savedmodel"]
        return TITLES.get(Path(self.name).suffix, self.backend.name)


def model_file(folder: ModelFolder, version: int, config: ModelConfig) -> ModelFile | None:
    """The file that the config asks for, or else one that another config could serve."""
    path = folder.path / str(version)
    if config.HasField("ensemble_scheduling"):
        return None
    names = sorted(each.name for each in path.glob("*") if not disk.is_clutter(each.name))
    others = [ModelConfig(default_model_filename=n) for n in names if Path(n).suffix in TITLES]
    for candidate in (config, ModelConfig(), *others):
        with suppress(LoadError, OSError):
            backend = _backends().choose(completed := copy_of(candidate), path)
            backend.fill_in(completed, path)
            if (path / completed.default_model_filename).exists():
                return ModelFile(completed.default_model_filename, backend, candidate is config)
    return None


def serving(folder: ModelFolder, text: str, wanted: Sequence[int] | str) -> str:
    """The config `text`, edited to serve "latest", "all" or these versions, in their format."""
    policies: dict[str, dict[str, object]]
    policies = {"latest": {"latest": {"num_versions": 1}}, "all": {"all": {}}}
    policy = policies[wanted] if isinstance(wanted, str) else {"specific": {"versions": wanted}}
    for kind in {"latest", "all", "specific"} - set(policy):
        text = set_field(text, f"version_policy.{kind}", None)
    text = set_field(text, "version_policy", policy)
    config = parse(text)
    chosen = select_versions(config, folder.versions())
    files = {version: file for version in chosen if (file := model_file(folder, version, config))}
    if all(file.fits for file in files.values()):
        return text
    if len({file.title for file in files.values()}) > 1:
        listed = ", ".join(f"version {version} is {file.title}" for version, file in files.items())
        raise LoadError(
            f"versions that serve together share one config and so one format, but {listed}. "
            "Choose versions of one format, or add one of them under another name"
        )
    file = files[max(files)]
    for field, value in format_changes(config, file.backend, file.name, _backends()).items():
        text = set_field(text, field, value or None)
    if file.name not in file.backend.files() or config.default_model_filename:
        text = set_field(text, "default_model_filename", file.name)
    return text


def format_changes(
    config: ModelConfig, backend: Backend, filename: str, backends: Backends
) -> dict[str, str]:
    """The new value of each field that must change for this file. An empty one removes it."""
    wanted = ModelConfig(default_model_filename=filename)
    backend.fill_in(wanted, Path())
    changes = {}
    if config.platform not in ("", wanted.platform):
        changes["platform"] = wanted.platform
    if config.backend != backend.name and (config.backend or "" in changes.values()):
        changes["backend"] = backend.name
    suffix = Path(config.default_model_filename).suffix
    if config.default_model_filename and suffix != Path(filename).suffix:
        # A name such as "net" suits any format that the config names.
        names_format = suffix in {Path(name).suffix for name in backends.files()}
        if changes or names_format or not (config.platform or config.backend):
            changes["default_model_filename"] = filename
    return changes


@cache
def _backends() -> Backends:
    return Backends(NoHost())
