"""Exports a repository for Triton or KServe. If any model cannot go, nothing is written."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, TypedDict, Unpack

from workbench._base.display import ShownAsTable, Table
from workbench._base.errors import RequestError
from workbench._base.files import FilePath, as_path, explained, scratch
from workbench._base.ranges import whole_number
from workbench._deploy import manifests, samples
from workbench._deploy.deployment import Replicas, refuse_sequences, select_models
from workbench._deploy.exported_repository import ExportedRepository, LiveServer
from workbench._deploy.samples import Verification
from workbench._deploy.triton_model import ExportedModel, gpus_wanted, limit_threads
from workbench._models.repository import disk
from workbench._triton.config import batching_of
from workbench._triton.data_sets import DataSet

Target = Literal["triton", "kserve"]
_GROWTH = 4  # times the fewest replicas, unless a most is given
_SERVICE = "inferenceservice.yaml"
_CPUS = 2  # for each replica
_EXPORTED_FILES = (
    *(manifests.MODELS, "Dockerfile", "requirements.txt", "compose.yaml", _SERVICE),
    *(manifests.FILES, samples.FILE),
)


class ExportOptions(TypedDict, total=False):
    """The keyword arguments of `export`."""

    models: Iterable[str] | None
    gpu: bool | None
    image: str | None
    replicas: int | None
    max_replicas: int | None
    scale_on: Literal["cpu", "concurrency"] | None
    cpus: int | None
    inputs: Mapping[str, DataSet] | None
    recorded: bool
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

    def verify(
        self, url: str, *, token: str | None = None, ca_file: FilePath | None = None
    ) -> Verification:
        """Call `verify_export` on this export, with `url`, `token` and `ca_file`."""
        return samples.verify_export(self.path, url, token=token, ca_file=ca_file)

    def _table(self) -> Table:
        rows = [
            (
                model.name,
                ", ".join(map(str, model.versions)),
                model.config.backend or model.config.platform,
                model.config.max_batch_size,
                f"{delay:,} µs" if model.config.HasField("dynamic_batching") else "no batching",
                model.sample_count or "unchecked",
            )
            for model in self._models
            for delay in [batching_of(model.config)["max_queue_delay_microseconds"] or 0]
        ]
        header = ["Model", "Versions", "Backend", "Max batch", "Queue delay", "Samples"]
        return Table(header, rows, f"Exported for {self.target} to {self.path}", self.notes)


def export(
    repositories: Sequence[Path],
    directory: str | os.PathLike[str],
    target: Target,
    live: LiveServer | None = None,
    /,
    **options: Unpack[ExportOptions],
) -> Export:
    """Write the models as they are stored, with the files that run them on `target`."""
    path = as_path(directory).resolve()
    replicas = _check_options(target, options)
    name = manifests.service_name(path.name)
    image = manifests.checked_image(options.get("image") or name)
    selected, gpu = select_models(repositories, options.get("models")), options.get("gpu")
    cpus = whole_number("cpus", _CPUS if (c := options.get("cpus")) is None else c, 1, 1024)
    with explained(f"export to {path}"):
        _check_destination(path, repositories, options.get("overwrite", False))
        path.parent.mkdir(parents=True, exist_ok=True)
        with scratch(path if path.exists() else path.parent) as draft:
            exported = ExportedRepository(repositories, live, draft, gpu)
            names = [folder.name for folder in selected]
            models = exported.write(names, options.get("inputs") or {}, options.get("recorded"))
            configs = [model.config for model in models]
            if target == "kserve":
                if replicas.most > 1:
                    refuse_sequences(configs, "KServe", "Allow one replica at most, or omit it.")
                for model in models:
                    limit_threads(model, cpus)
                exported.write_configs()
            exported.renew_padding_checks()
            service = manifests.Service(
                name,
                image,
                configs,
                exported.requirements(),
                gpus=max([int(bool(gpu)), *map(gpus_wanted, configs)]),
                files=draft / manifests.FILES,
                working_directory=exported.working_directory,
            )
            _write(draft, manifests.image_files(service))
            if target == "triton":
                _write(draft, {"compose.yaml": manifests.compose_file(service)})
            else:
                digest, scale_on = manifests.digest_of(draft), options.get("scale_on") or "cpu"
                service = replace(service, image=manifests.tagged(image, digest))
                text = manifests.inference_service(service, replicas, scale_on, cpus, digest)
                _write(draft, {_SERVICE: text})
            _write(draft, {samples.FILE: samples.to_json(exported.samples)})
            _move_into_place(draft, path)
    notes = [f"{m.name}: {note}" for m in models for note in dict.fromkeys(m.notes) if note]
    return Export(path, target, [*notes, *_next_steps(service, target)], models)


def _write(folder: Path, files: Mapping[str, str]) -> None:
    for filename, text in files.items():
        (folder / filename).write_bytes(text.encode())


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
    if not isinstance(options.get("inputs"), Mapping | None):
        raise RequestError("inputs must be a dict of data by model, as in {'mnist': digits}")
    if options.get("recorded", False) not in (True, False):
        raise RequestError(f"recorded must be True or False, not {options['recorded']!r}")
    if target == "triton" and options.get("cpus") is not None:
        raise RequestError('cpus limits a replica, so it needs the target "kserve"')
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
        yield "Then check its answers, in that folder: workbench verify . localhost:8000"
        return
    if "/" not in service.image:
        yield "The image has no registry in its name. Give one by image= or --image."
    yield (
        f"In that folder, run: docker build --platform {manifests.PLATFORM} -t {service.image} . "
        f"&& docker push {service.image} && kubectl apply -f {_SERVICE}"
    )
    yield "Then check its answers, in that folder: workbench verify . URL_OF_THE_SERVICE"
