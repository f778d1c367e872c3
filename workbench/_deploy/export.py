"""Exports a repository for Triton or KServe. If any model cannot go, nothing is written."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypedDict, Unpack

from workbench._base.display import ShownAsTable, Table
from workbench._base.errors import LoadError, NotFoundError, RequestError, WorkbenchError
from workbench._base.files import as_path, explained, scratch
from workbench._deploy import manifests
from workbench._deploy.deployment import Replicas, SelectedModels, refuse_sequences, select_models
from workbench._deploy.triton_model import ExportedModel, export_model, gpus_wanted
from workbench._models.backends.base import NoHost
from workbench._models.backends.registry import Backends
from workbench._models.loading.ensemble_steps import Step, member_findings
from workbench._models.repository import disk
from workbench._triton.config import batching_of, to_text
from workbench._triton.config.contract import Contract
from workbench._triton.config.findings import raise_errors

Target = Literal["triton", "kserve"]
_GROWTH = 4  # times the fewest replicas, unless a most is given
_SERVICE = "inferenceservice.yaml"
_EXPORTED_FILES = (manifests.MODELS, "Dockerfile", "requirements.txt", "compose.yaml", _SERVICE)


class ExportOptions(TypedDict, total=False):
    """The keyword arguments of `export`."""

    models: Iterable[str] | None
    gpu: bool | None
    image: str | None
    replicas: int | None
    max_replicas: int | None
    scale_on: Literal["cpu", "concurrency"] | None
    overwrite: bool


@dataclass(frozen=True, repr=False)
class Export(ShownAsTable):
    """The result of `server.export`.

    `path` is the folder that was written, and `target` is "triton" or "kserve". `notes` are
    sentences that say what was changed in each model, and which command to run next.
    """

    path: Path
    target: str
    notes: list[str]
    _models: list[ExportedModel]

    @property
    def repository(self) -> Path:
        """The exported model repository, which is the folder `model_repository` in `path`."""
        return self.path / manifests.MODELS

    def _table(self) -> Table:
        rows = [
            (
                model.name,
                ", ".join(map(str, model.versions)),
                model.config.backend or model.config.platform,
                model.config.max_batch_size,
                f"{delay:,} µs" if model.config.HasField("dynamic_batching") else "no batching",
            )
            for model in self._models
            for delay in [batching_of(model.config)["max_queue_delay_microseconds"] or 0]
        ]
        header = ["Model", "Versions", "Backend", "Max batch", "Queue delay"]
        return Table(header, rows, f"Exported for {self.target} to {self.path}", self.notes)


def export(
    repositories: Sequence[Path],
    directory: str | os.PathLike[str],
    target: Target,
    **options: Unpack[ExportOptions],
) -> Export:
    """Write the models as they are stored, with the files that run them on `target`."""
    path = as_path(directory).resolve()
    replicas = _check_options(target, options)
    name = manifests.service_name(path.name)
    image = manifests.checked_image(options.get("image") or name)
    selected, gpu = select_models(repositories, options.get("models")), options.get("gpu")
    with explained(f"export to {path}"):
        _check_destination(path, repositories, options.get("overwrite", False))
        path.parent.mkdir(parents=True, exist_ok=True)
        with scratch(path if path.exists() else path.parent) as draft:
            models = _export_models(selected, draft / manifests.MODELS, gpu)
            configs = [model.config for model in models]
            requirements = sorted({each for model in models for each in model.requirements})
            gpus = max([int(bool(gpu)), *map(gpus_wanted, configs)])
            service = manifests.Service(name, image, configs, requirements, gpus)
            files = manifests.image_files(service)
            if target == "triton":
                files["compose.yaml"] = manifests.compose_file(service)
            else:
                if replicas.most > 1:
                    refuse_sequences(configs, "KServe", "Allow one replica at most, or omit it.")
                scale_on = options.get("scale_on") or "cpu"
                files[_SERVICE] = manifests.inference_service(service, replicas, scale_on)
            for filename, text in files.items():
                (draft / filename).write_bytes(text.encode())
            _move_into_place(draft, path)
    notes = [f"{model.name}: {note}" for model in models for note in model.notes]
    return Export(path, target, [*notes, *_next_steps(service, target)], models)


def _check_options(target: str, options: ExportOptions) -> Replicas:
    if target not in ("triton", "kserve"):
        raise RequestError(f'target must be "triton" or "kserve", not {target!r}')
    if unknown := options.keys() - ExportOptions.__annotations__.keys():
        known = ", ".join(ExportOptions.__annotations__)
        raise RequestError(f"export has no option {min(unknown)!r}; it takes {known}")
    if options.get("gpu") not in (None, True, False):
        raise RequestError(f"gpu must be True or False, not {options['gpu']!r}")
    if options.get("scale_on") not in (None, "cpu", "concurrency"):
        raise RequestError(f'scale_on must be "cpu" or "concurrency", not {options["scale_on"]!r}')
    fewest, most = options.get("replicas"), options.get("max_replicas")
    if target == "triton" and (fewest, most, options.get("scale_on")) != (None, None, None):
        raise RequestError('the triton target runs one server; replicas need the target "kserve"')
    return Replicas.of(1 if fewest is None else fewest, most, _GROWTH)


def _check_destination(path: Path, repositories: Sequence[Path], overwrite: bool) -> None:
    for root in (each.resolve() for each in repositories):
        if path.is_relative_to(root) or root.is_relative_to(path / manifests.MODELS):
            raise RequestError(f"an export to {path} would write into the repository {root}")
    if path.is_file():
        raise RequestError(f"{path} is a file; name a new folder")
    if not path.exists() or all(disk.is_clutter(each.name) for each in path.iterdir()):
        return
    dockerfile = path / "Dockerfile"
    if not (dockerfile.is_file() and manifests.HEADER.strip().encode() in dockerfile.read_bytes()):
        raise RequestError(f"{path} holds other files; name a new or empty folder")
    if not overwrite:
        raise RequestError(
            f"{path} holds an earlier export; name another folder, or replace it, with any edits "
            "that you made there, by overwrite=True or --overwrite"
        )


def _export_models(selected: SelectedModels, root: Path, gpu: bool | None) -> list[ExportedModel]:
    backends = Backends(NoHost())
    exported: dict[str, ExportedModel] = {}
    refusals: dict[str, WorkbenchError] = {}
    for folder, written in selected.items():
        try:
            exported[folder.name] = export_model(folder, written, backends, root / folder.name, gpu)
        except WorkbenchError as error:
            refusals[folder.name] = error

    def contract_of(step: Step) -> Contract | None:
        if not (member := exported.get(step.model)):
            raise NotFoundError("it cannot be exported")
        if step.version not in (None, *member.versions):
            raise NotFoundError(f"version {step.version} is not served, only {member.versions}")
        return Contract(member.config) if member.config.input and member.config.output else None

    for name, model in exported.items():
        try:
            if model.config.HasField("ensemble_scheduling"):
                raise_errors(list(member_findings(model.config, contract_of)))
        except WorkbenchError as error:
            refusals[name] = error
        (root / name / "config.pbtxt").write_bytes(to_text(model.config).encode())
    if refusals:
        reasons = "".join(f"\n  {name}: {error}" for name, error in sorted(refusals.items()))
        raise LoadError(
            f"nothing was exported, as these models cannot go to Triton:{reasons}\n"
            "To export the others, name them in models=[...] or with --model"
        )
    return list(exported.values())


def _move_into_place(draft: Path, path: Path) -> None:
    if not path.exists():
        draft.rename(path)
        return
    with scratch(path) as replaced, ExitStack() as undo:  # files that the user added stay
        replaced.mkdir()
        moves = [
            (path / name, replaced / name)
            for name in _EXPORTED_FILES
            if os.path.lexists(path / name)
        ]
        for source, target in [*moves, *((each, path / each.name) for each in draft.iterdir())]:
            source.rename(target)
            undo.callback(target.rename, source)
        undo.pop_all()


def _next_steps(service: manifests.Service, target: str) -> Iterator[str]:
    if service.gpus:
        yield "It needs an NVIDIA GPU. To run on the CPU, export with gpu=False or --gpu=false."
    if target == "triton":
        yield "In that folder, run: docker compose up --build"
        return
    if "/" not in service.image:
        yield "The image has no registry in its name. Give one by image= or --image."
    yield (
        f"In that folder, run: docker build -t {service.image} . && docker push {service.image} "
        f"&& kubectl apply -f {_SERVICE}"
    )
