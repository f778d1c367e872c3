"""Writes the models of an export, with all that they need and with their sample answers.

1. Each model is written in a form that Triton loads. A function first becomes a Python model.
2. The originals answer sample requests. That shows which packages, files and other models each
   Python model uses. Such models join the export, and the trial is repeated.
3. If a model read anything but its own code, the exported copies must answer the samples too.
   What they still read outside the export goes into the image at the same path.
"""

import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from workbench._base.errors import LoadError, NotFoundError, RequestError, WorkbenchError
from workbench._base.files import TemporaryFolder
from workbench._deploy import manifests, python_requirements, trial, used_files
from workbench._deploy.deployment import select_models
from workbench._deploy.functions import FindFunction, as_python_model, check_function
from workbench._deploy.samples import ModelSamples
from workbench._deploy.triton_model import ExportedModel, export_model
from workbench._models.adding.padding_checks import padder_in, store_padder
from workbench._models.adding.padding_step import (
    CHANGED,
    config_digest,
    files_digest,
    stored_digest,
)
from workbench._models.backends.base import NoHost
from workbench._models.backends.function import ArrayFunction, FunctionBackend
from workbench._models.backends.registry import Backends
from workbench._models.loading.ensemble_steps import Step, member_findings
from workbench._models.repository import ModelFolder, Repository
from workbench._triton.config import to_text
from workbench._triton.config.contract import Contract
from workbench._triton.config.findings import raise_errors
from workbench._triton.data_sets import DataSet
from workbench._triton.tensors import Tensors


@dataclass(frozen=True)
class LiveServer:
    """What only a running server holds. Its last repository is the one for its functions."""

    function: FindFunction
    received: Callable[[str], list[Tensors]]  # a model's latest requests


class ExportedRepository:
    def __init__(
        self, repositories: Sequence[Path], live: LiveServer | None, draft: Path, gpu: bool | None
    ) -> None:
        self._repositories, self._live, self._gpu = list(repositories), live, gpu
        self._originals = [Repository(root) for root in repositories]
        self._draft, self._root = draft, draft / manifests.MODELS
        if live:  # functions are rewritten in a copy
            self._staging = TemporaryFolder("workbench-functions-")
            shutil.copytree(repositories[-1], self._staging.path, dirs_exist_ok=True)
            self._repositories[-1] = self._staging.path
        self._folders: dict[str, ModelFolder] = {}
        self._models: dict[str, ExportedModel] = {}
        self._functions: dict[str, dict[int, ArrayFunction]] = {}
        self._trials: dict[str, trial.Trial] = {}
        self._refusals: dict[str, WorkbenchError] = {}

    @property
    def samples(self) -> list[ModelSamples]:
        return [each for _, tried in sorted(self._trials.items()) for each in tried.samples]

    @property
    def working_directory(self) -> Path | None:
        return Path.cwd() if any(m.uses_working_directory for m in self._models.values()) else None

    def write(
        self, names: Sequence[str], inputs: Mapping[str, DataSet], recorded: bool | None
    ) -> list[ExportedModel]:
        """Raises LoadError, with the reason of each model that cannot go."""
        stored = {name for root in self._repositories for name in Repository(root).names()}
        if unknown := inputs.keys() - stored:
            raise RequestError(f"inputs names {min(map(repr, unknown))}, which is not a model")
        while names:
            self._add(names)
            given = {**(self._received() if recorded else {}), **inputs}
            self._trials = trial.record(self._repositories, list(self._models.values()), given)
            names = self._also_needed(stored)
        self._check_functions()
        self._describe_samples()
        self._carry_files()
        self._follow_loaded_modules()
        return [model for _, model in sorted(self._models.items())]

    def write_configs(self) -> None:
        for name, model in self._models.items():
            (self._root / name / "config.pbtxt").write_bytes(to_text(model.config).encode())

    def renew_padding_checks(self) -> None:
        """Let each padding step accept the copy of the model that it was checked on.

        It comes last, as any later change to that copy would stop the padding.
        """
        for step in self._models.values():
            if not (padder := padder_in(step.config)) or padder.model not in self._models:
                continue
            folders = (repository.model(padder.model) for repository in self._originals)
            original = next(folder for folder in folders if folder.exists)
            config = config_digest(original.read_config() or "")
            if files_digest(original.path, padder.version) + config == padder.digest:
                padder.digest = stored_digest(self._root / padder.model, padder.version)
                store_padder(step.config, padder)
            else:
                step.notes.append(f"It will not pad, as {CHANGED.format(padder.model)}.")
        self.write_configs()

    def requirements(self) -> list[str]:
        """The lines of requirements.txt. A package that pip may not find is noted for its model."""
        models = [model for model in self._models.values() if model.imports is not None]
        if not models:
            return []
        packages, lines = python_requirements.Packages(), set()
        for model in models:
            loaded = self._trials[model.name].usage.modules
            imports = (model.imports or set()) - loaded.keys()
            needed = packages.needed(imports, loaded.values())
            lines |= set(map(python_requirements.pinned, needed))
            if absent := sorted(name for name in imports if name not in packages):
                model.notes.append(
                    f"It imports {', '.join(absent)}, which is not installed here; "
                    "if the model needs that, add it to the image."
                )
            model.notes += [
                f"{name} was installed from a file or a URL; give that in requirements.txt."
                for name in sorted(needed)
                if not python_requirements.is_from_an_index(name)
            ]
        return sorted(lines, key=str.lower)

    def _add(self, names: Sequence[str]) -> None:
        backends = Backends(NoHost())
        for folder, written in select_models(self._repositories, names).items():
            name = folder.name
            if self._folders.setdefault(name, folder) is not folder:
                continue
            with self._refusing(name):
                is_staged = self._live and folder.path.parent == self._staging.path
                notes: list[str] = []
                if self._live and is_staged and written.backend == FunctionBackend.name:
                    find = self._live.function
                    self._functions[name] = as_python_model(folder, written, find, notes)
                model = export_model(folder, written, backends, self._root / name, self._gpu)
                model.notes += notes
                self._models[name] = model
        for name, model in self._models.items():
            if model.config.HasField("ensemble_scheduling"):
                with self._refusing(name):
                    raise_errors(list(member_findings(model.config, self._contract_of)))
        self._raise_refusals()
        self.write_configs()

    def _contract_of(self, step: Step) -> Contract | None:
        if not (member := self._models.get(step.model)):
            raise NotFoundError("it cannot be exported")
        if step.version not in (None, *member.versions):
            raise NotFoundError(f"version {step.version} is not served, only {member.versions}")
        return Contract(member.config) if member.config.input and member.config.output else None

    def _received(self) -> dict[str, DataSet]:
        live = self._live
        return {name: sent for name in self._models if live and (sent := live.received(name))}

    def _also_needed(self, stored: set[str]) -> list[str]:
        needed = set()
        for name, tried in self._trials.items():
            read = used_files.models_read_from(tried.usage, self._folders[name])
            for other in sorted({*tried.usage.models, *read} & stored - self._models.keys()):
                self._models[name].notes.append(f"It uses the model {other}, which came along.")
                needed.add(other)
        return sorted(needed)

    def _check_functions(self) -> None:
        for name, functions in self._functions.items():
            model, tried = self._models[name], self._trials[name]
            with self._refusing(name):
                if tried.error:
                    raise LoadError(f"written as a model.py, it does not load: {tried.error}")
                for each in tried.samples:
                    check_function(functions[each.version], model.config, each)
        self._raise_refusals()

    def _describe_samples(self) -> None:
        for each in self.samples:
            model = self._models[each.model]
            each.half_precision = self._may_use_half_precision(model)
            if each.unchecked:
                model.notes.append(f"Version {each.version} is UNCHECKED, as {each.unchecked}.")
            else:
                model.sample_count += len(each.samples)

    def _may_use_half_precision(self, model: ExportedModel) -> bool:
        members = [self._models[step.model_name] for step in model.config.ensemble_scheduling.step]
        return model.is_accelerated or any(map(self._may_use_half_precision, members))

    def _carry_files(self) -> None:
        for name, tried in self._trials.items():
            used_files.note_what_is_named(tried.usage, self._models[name])
        readers = [
            name
            for name, tried in self._trials.items()
            if used_files.carry_nearby(
                tried.usage, self._folders[name], self._models[name], self._root
            )
        ]
        if not readers:
            return
        again = trial.repeat(self._root, [each for each in self.samples if each.model in readers])
        for name in readers:
            tried, target = again[name], self._draft / manifests.FILES
            # One that never loaded here is exported as it is.
            if tried.error and not self._trials[name].error:
                self._refusals[name] = LoadError(
                    f"its exported copy does not answer as the original does ({tried.error}); "
                    "keep the files that it reads in the model's folder, and seed what is random"
                )
            used_files.carry_outside(tried.usage, self._models[name], self._draft, target)
        self._raise_refusals()

    def _follow_loaded_modules(self) -> None:
        """A module that importlib or a pickle loads, as function.py is, has imports too."""
        for name, model in self._models.items():
            folder, loaded = self._folders[name].path.absolute(), self._trials[name].usage.modules
            own = [f for f in loaded.values() if f.is_relative_to(folder) and f.suffix == ".py"]
            files = [self._root / name / file.relative_to(folder) for file in own]
            for version in model.versions if model.imports is not None else ():
                with self._refusing(name):
                    found = python_requirements.imported_packages(
                        self._root / name / str(version), filter(Path.is_file, files)
                    )
                    model.imports = found | (model.imports or set())
        self._raise_refusals()

    @contextmanager
    def _refusing(self, name: str) -> Iterator[None]:
        try:
            yield
        except WorkbenchError as error:
            self._refusals[name] = error

    def _raise_refusals(self) -> None:
        if self._refusals:
            reasons = "".join(f"\n  {name}: {why}" for name, why in sorted(self._refusals.items()))
            raise LoadError(
                f"nothing was exported, as these models cannot go to Triton:{reasons}\n"
                "To export the others, name them in models=[...] or with --model"
            )
