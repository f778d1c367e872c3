"""Runs the loader's stages on one model, and keeps whatever each of them finds."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Protocol

from workbench._base.errors import LoadError
from workbench._models.backends.base import NoHost
from workbench._models.backends.registry import Backends
from workbench._models.doctor import advice, encodings, layout
from workbench._models.doctor.cases import Examination
from workbench._models.doctor.members import Members
from workbench._models.doctor.problems import Problem
from workbench._models.doctor.syntax import as_found_in, read_past_slips
from workbench._models.doctor.trial import Depth, judged, try_loading
from workbench._models.loading import planning
from workbench._models.loading.options import RuntimeOptions
from workbench._models.repository import ModelFolder
from workbench._triton.config import (
    ConfigError,
    Finding,
    ModelConfig,
    locate,
    read_text,
    validate,
    without_effect,
)
from workbench._triton.config.findings import UnservedError, is_slip, nearest, setting
from workbench._triton.config.validation import MAX_FINDINGS

_CHOOSE_THE_FILE = ("backend", "platform", "default_model_filename")


class Examines(Protocol):
    """An `Examiner`, or the server that has one."""

    def examine(
        self, target: ModelFolder | Path, depth: Depth, text: str | None
    ) -> Examination: ...


class Examiner:
    """`find` gives the folder of an ensemble's member. By default that is beside the ensemble."""

    def __init__(
        self,
        backends: Backends,
        options: RuntimeOptions,
        find: Callable[[str], ModelFolder | None] | None = None,
    ) -> None:
        self._backends, self._options, self._find = backends, options, find

    def examine(
        self,
        target: ModelFolder | Path,
        depth: Depth,
        text: str | None = None,
        within: tuple[str, ...] = (),
    ) -> Examination:
        """`text` stands in for the stored config. `within` names the ensembles that led here."""
        folder = target if isinstance(target, ModelFolder) else None
        file = target.config_path if isinstance(target, ModelFolder) else target
        case, is_stored = Examination(file, ""), text is None
        with case.stage(file):
            if text is None:
                text = folder.read_config() if folder else read_text(file)
            if text is None and folder:
                case.problems += layout.stray_config(folder)
            case.text = text or ""
            slips, case.mended, case.written = read_past_slips(case.text)
            slips += advice.odd_spaces(case.text)
            case.problems += [Problem._of(finding, file, case.text) for finding in slips]
            if is_stored:
                case.problems += encodings.config_encoding(file)
        written = case.written or ModelConfig()
        case.findings += validate(written, folder.name if folder else None)
        if folder:
            self._examine_folder(case, folder, written, depth, within)
        if case.written is not None:
            self._advise(case, written)
        case.finish()
        return case

    def _advise(self, case: Examination, written: ModelConfig) -> None:
        is_ensemble = written.HasField("ensemble_scheduling") or written.platform == "ensemble"
        is_named = (written.backend or written.platform) and not is_ensemble
        if is_named and case.backend is None and not _fails_at(case, *_CHOOSE_THE_FILE):
            with case.stage(case.file):
                case.backend = planning.choose_backend(written, case.file.parent, self._backends)
            self._suggest_backend(case, written)
        backend = case.backend
        if backend or is_ensemble:  # what another backend honours is not for us to say
            case.findings += without_effect(written, backend.parameters if backend else frozenset())
        case.findings += advice.retired_backend(written, backend)
        case.findings += advice.missing_scheduler(written, backend, case.newest)
        if served := case.newest:
            if all(each.field != "max_batch_size" for each in case.findings):  # which says why
                case.findings += advice.idle_batcher(served)
            case.findings += advice.scalars(written, served)
        else:
            case.findings += advice.absent_gpu(written, backend)

    def _suggest_backend(self, case: Examination, written: ModelConfig) -> None:
        names = [backend.name for backend in self._backends if backend.filename]
        typed = written.backend.lower()
        close = [name for name in names if typed and (name.startswith(typed) or name in typed)]
        guess = close[0] if close else nearest(typed, names)
        if case.backend or not guess or not (close or is_slip(typed, guess, names)):
            return
        # Triton takes any name as that of a custom backend, so this stays a suggestion.
        fix = setting(f'write backend: "{guess}"', "backend", guess, certain=typed == guess)
        case.findings = [
            replace(each, _fixes=[fix]) if each.field == "backend" else each
            for each in case.findings
        ]

    def _examine_folder(
        self,
        case: Examination,
        folder: ModelFolder,
        written: ModelConfig,
        depth: Depth,
        within: tuple[str, ...],
    ) -> None:
        versions: list[int] = []
        with case.stage(folder.path, partial(layout.without_versions, folder, case.written)):
            versions, warnings = planning.versions_to_serve(folder, written)
            case.findings += warnings
        if case.written is None:
            return
        if written.HasField("ensemble_scheduling"):
            chain = (*within, folder.name)
            inner = Depth.PLAN if depth is Depth.SERVED else depth  # only errors matter here
            examine = partial(self.examine, depth=inner, within=chain)
            case.findings += Members(folder, chain, self._find, examine).findings(written)
        elif versions:
            case.problems += layout.stray_versions(folder, versions)
        before, by_version = case.findings, {}
        for version in () if _fails_at(case, *_CHOOSE_THE_FILE) else versions:
            case.findings = list(before)
            self._examine_version(case, folder, version, written, depth)
            by_version[version] = case.findings[len(before) :]
        case.findings = [*before, *_merged(by_version)]
        case.findings += planning.unused_cache(written, self._options)
        _examine_labels(case, folder, case.newest or written)

    def _examine_version(
        self,
        case: Examination,
        folder: ModelFolder,
        version: int,
        written: ModelConfig,
        depth: Depth,
    ) -> None:
        path = folder.path / str(version)
        wanted = written.default_model_filename

        def explain(problem: Problem) -> Problem:
            if wanted and (path / wanted).exists():
                return problem
            return layout.without_model_file(folder, path, wanted, case.text, problem)

        with case.stage(path, explain):
            source, case.backend = planning.choose_source(folder, version, written, self._backends)
            wanted = source.config.default_model_filename
            if source.file == path:
                case.problems += layout.in_version_folder(folder, path)
            with judged(source, case.backend):
                try:
                    plan = planning.plan_version(source, case.backend, self._options)
                    case.served[version] = plan.source.config
                    # Why batching was not inferred is beside the point if the model does not load.
                    if_loaded = [w for w in plan.warnings if w.field == "max_batch_size"]
                    case.findings += [w for w in plan.warnings if w not in if_loaded]
                    case.findings += advice.split_state(written, plan)
                except ConfigError as failure:
                    if isinstance(failure, UnservedError) and not source.file.exists():
                        raise LoadError(f"{source.file} is missing") from None  # on any machine
                    case.keep(failure)
                    plan, if_loaded = None, []
                sound = None if case.errors else plan
                case.findings += try_loading(source, case.backend, sound, depth) + if_loaded


def standalone_examiner() -> Examiner:
    return Examiner(Backends(NoHost()), RuntimeOptions())


def _merged(by_version: dict[int, list[Finding]]) -> Iterator[Finding]:
    """Where the versions differ, a fix that suits one may break another."""
    counts = Counter(finding for findings in by_version.values() for finding in set(findings))
    for version, findings in by_version.items():
        for finding in findings:
            if counts[finding] == len(by_version):
                yield finding
            else:
                fixes = [replace(fix, certain=False) for fix in finding._fixes]
                yield replace(
                    finding, message=f"version {version}: {finding.message}", _fixes=fixes
                )


def _examine_labels(case: Examination, folder: ModelFolder, config: ModelConfig) -> None:
    failed = {each.field for each in case.errors}
    counts: dict[str, int] = {}  # by file, since many outputs may share one
    unread: list[Finding] = []
    names: list[str] = []
    for index, output in enumerate(config.output):
        name = output.label_filename
        if not name or f"output[{index}].label_filename" in failed or len(unread) >= MAX_FINDINGS:
            continue
        try:
            if name not in counts:
                labels = planning.read_label_file(folder.path, name, index)
                counts[name] = max(
                    (n for n, each in enumerate(labels, 1) if each.strip()), default=0
                )
                is_shared = config.backend == "python"
                case.problems += encodings.label_encoding(folder.path / name, is_shared)
            case.findings += advice.label_count(config, index, counts[name])
        except UnservedError as failure:
            case.keep(failure)
        except ConfigError as failure:
            unread += failure.findings
            names.append(name)
    placed = as_found_in(case.text, case.mended, locate(unread, case.mended)) if unread else []
    for finding, name in zip(placed, names, strict=True):
        fixes = layout.label_fixes(folder, name, finding.field, case.text)
        case.problems.append(replace(Problem._of(finding, case.file, case.text), fixes=fixes))


def _fails_at(case: Examination, *fields: str) -> bool:
    return any(each.field in fields for each in case.errors)
