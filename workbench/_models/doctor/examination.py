"""Run the loader's stages on one model, and collect what each finds instead of stopping there."""

import difflib
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Protocol

from workbench._base.errors import LoadError, NotFoundError, WorkbenchError
from workbench._models.backends.base import Backend, NoHost
from workbench._models.backends.registry import Backends
from workbench._models.doctor import advice, layout
from workbench._models.doctor.problems import Problem
from workbench._models.doctor.trial import Depth, InconclusiveError, judged, try_loading
from workbench._models.loading import planning
from workbench._models.loading.ensemble_steps import Step, member_findings
from workbench._models.loading.options import RuntimeOptions
from workbench._models.repository import ModelFolder, disk
from workbench._triton.config import (
    ConfigError,
    Finding,
    ModelConfig,
    locate,
    parse,
    read_text,
    validate,
    without_effect,
)
from workbench._triton.config.contract import Contract
from workbench._triton.config.editing import apply_fix
from workbench._triton.config.findings import (
    Fix,
    UnservedError,
    error,
    is_typo,
    nearest,
    quoted,
    setting,
    warning,
)
from workbench._triton.config.proto import copy_of
from workbench._triton.config.rules_tensors import unfinished_tensors
from workbench._triton.config.syntax import LINE_END
from workbench._triton.config.validation import MAX_FINDINGS

_FRAME = re.compile(r'File "(.+)", line (\d+)')
_CHOOSE_THE_FILE = ("backend", "platform", "default_model_filename")
_MAX_PASSES = 8
_MAX_CHARACTERS = 50_000  # a longer text is read once


@dataclass
class Examination:
    """What is known of one config."""

    file: Path
    text: str
    mended: str = ""  # the text without its plain slips of syntax
    written: ModelConfig | None = None
    backend: Backend | None = None
    served: dict[int, ModelConfig] = field(default_factory=dict)  # by version, where it is known
    findings: list[Finding] = field(default_factory=list)  # in `mended`, yet to be placed
    problems: list[Problem] = field(default_factory=list)

    @property
    def newest(self) -> ModelConfig | None:
        return self.served[max(self.served)] if self.served else None

    @property
    def errors(self) -> list[Finding | Problem]:
        everything: list[Finding | Problem] = [*self.problems, *self.findings]
        return [each for each in everything if each.severity == "error"]

    @contextmanager
    def stage(self, place: Path, explain: Callable[[Problem], Problem] = replace) -> Iterator[None]:
        """A failure in the block is kept and ends only that block."""
        try:
            yield
        except ConfigError as failure:
            self.keep(failure)
        except InconclusiveError as failure:
            self.problems.append(Problem("warning", str(failure), place))
        except Exception as failure:  # the loader reports a framework's own errors too
            self.problems.append(explain(_problem_of(failure, place, self.file.parent)))

    def keep(self, failure: ConfigError) -> None:
        """What only the workbench refuses is a warning."""
        is_ours = isinstance(failure, UnservedError)
        self.findings += map(_as_warning, failure.findings) if is_ours else failure.findings

    def finish(self) -> None:
        failed = {each.field for each in self.findings if each.severity == "error"}
        unfinished = set(unfinished_tensors(self.written or ModelConfig(), "warning"))
        findings = [
            finding
            for finding in dict.fromkeys(self.findings)
            if finding.severity == "error"
            or not (finding in unfinished and (self.served or finding.field in failed))
        ]
        placed = as_found_in(self.text, self.mended, locate(findings, self.mended))
        self.problems += [Problem._of(finding, self.file, self.text) for finding in placed]
        self.problems.sort(key=lambda each: (each.severity, each.file == self.file, each.line or 0))
        self.findings = []


def _as_warning(finding: Finding) -> Finding:
    message = f"{finding.message}. It cannot be served here, though Triton may load it"
    return warning(message, finding.field)


def _problem_of(failure: Exception, place: Path, folder: Path) -> Problem:
    """At the innermost line of the model's own code, if it has a traceback."""
    is_ours = isinstance(failure, WorkbenchError)
    message = str(failure) if is_ours else f"{type(failure).__name__}: {failure}"
    frames = _FRAME.findall(getattr(failure, "traceback", ""))
    own = [(Path(file), int(line)) for file, line in frames if folder in Path(file).parents]
    file, line = own[-1] if own else (place, None)
    return Problem("error", message.replace(f"{folder}/", ""), file, line)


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
                case.problems += advice.config_encoding(file)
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
        if case.backend or not guess or not (close or is_typo(typed, guess, names)):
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
                case.problems += advice.label_encoding(folder.path / name, is_shared)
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


class Members:
    """`chain` names the ensembles that led here, ending with this one."""

    def __init__(
        self,
        folder: ModelFolder,
        chain: tuple[str, ...],
        find: Callable[[str], ModelFolder | None] | None,
        examine: Callable[[ModelFolder], Examination],
    ) -> None:
        self._folder, self._chain, self._examine = folder, chain, examine
        self._find = find or self._beside
        self._neighbours = [n for n in disk.subfolders(folder.path.parent) if n != folder.name]
        self._cases: dict[str, Examination] = {}

    def findings(self, written: ModelConfig) -> Iterator[Finding]:
        config = copy_of(written)
        config.name = self._folder.name
        found = list(member_findings(config, self._contract))
        named = {
            f"ensemble_scheduling.step[{index}].model_name": step.model_name
            for index, step in enumerate(config.ensemble_scheduling.step)
        }
        broken = {name: case.errors[0] for name, case in self._cases.items() if case.errors}
        for finding in found:
            if finding.field in named and named[finding.field] not in self._cases:
                fixes = self._renamings(named[finding.field], finding.field)
            else:  # a member that does not load is no safe guide
                fixes = [replace(f, certain=f.certain and not broken) for f in finding._fixes]
            yield replace(finding, _fixes=fixes)
        for path, name in named.items():
            if cause := broken.pop(name, None):
                message = f"the ensemble depends on '{name}', which does not load"
                yield error(f"{message}: {cause.message}", path)

    def _beside(self, name: str) -> ModelFolder | None:
        return ModelFolder(self._folder.path.parent / name) if name in self._neighbours else None

    def _contract(self, step: Step) -> Contract | None:
        if step.model in (self._folder.name, ""):
            return None  # the config's own rules refuse these
        if step.model in self._chain:
            circle = " -> ".join((*self._chain, step.model))
            raise LoadError(f"ensembles depend on each other in a circle: {circle}")
        if not (folder := self._find(step.model)):
            guess = nearest(step.model, self._neighbours)
            others = f"it holds {quoted(self._neighbours[:20])} besides"
            hint = f"did you mean '{guess}'?" if guess else others
            raise NotFoundError(f"the repository has no such model; {hint}")
        if step.model not in self._cases:
            self._cases[step.model] = self._examine(folder)
        return _contract_in(self._cases[step.model], step)

    def _renamings(self, name: str, path: str) -> list[Fix]:
        if name in self._neighbours or not (guess := nearest(name, self._neighbours)):
            return []
        # A model that is yet to be copied in may well differ from another in one letter.
        certain = guess.lower().replace("-", "_") == name.lower().replace("-", "_")
        return [setting(f'write model_name: "{guess}"', path, guess, certain=certain)]


def _contract_in(member: Examination, step: Step) -> Contract | None:
    """From the member's config as served or, failing that, as written if it can be trusted."""
    if member.served and step.version is not None and step.version not in member.served:
        raise NotFoundError(f"version {step.version} is not served, only {list(member.served)}")
    if config := member.newest if step.version is None else member.served.get(step.version):
        return Contract(config)
    config = member.written or ModelConfig()
    is_whole = config.input and config.output and not any(unfinished_tensors(config, "warning"))
    is_wrong = any(each.field.startswith(("input", "output")) for each in member.errors)
    may_add_tensors = member.backend is not None and member.backend.reads_config
    listed = {tensor.name for tensor in (*config.input, *config.output)}
    is_unsure = may_add_tensors and not {*step.inputs, *step.outputs} <= listed
    return Contract(config) if is_whole and not (is_wrong or is_unsure) else None


def read_past_slips(text: str) -> tuple[list[Finding], str, ModelConfig | None]:
    """The syntax errors, the text as mended in memory, and its config if it can then be read."""
    findings: list[Finding] = []
    mended = text
    for _ in range(_MAX_PASSES if len(text) <= _MAX_CHARACTERS else 1):
        try:
            return findings, mended, parse(mended)
        except ConfigError as failure:
            known = {(each.message, each.line) for each in findings}
            found = as_found_in(text, mended, failure.findings)
            findings += [each for each in found if (each.message, each.line) not in known]
            fixes = [fix for each in failure.findings for fix in each._fixes[:1] if fix.certain]
        if not fixes:
            break
        splices = [splice for fix in fixes for splice in fix.splices]
        try:
            mended = apply_fix(mended, Fix("", splices, [s for fix in fixes for s in fix.settings]))
        except ConfigError:
            break
    return findings, mended, None


def as_found_in(text: str, mended: str, findings: list[Finding]) -> list[Finding]:
    """Findings in `mended` at their places in `text`. Their fixes keep only the title."""
    if mended == text or not findings:
        return findings
    old, new = LINE_END.split(text), LINE_END.split(mended)
    lines = {}
    for _, start, end, first, last in difflib.SequenceMatcher(None, old, new).get_opcodes():
        for index in range(first, last):
            lines[index + 1] = max(1, min(start + index - first + 1, end))

    def moved(finding: Finding) -> Finding:
        fixes = [Fix(fix.title, certain=fix.certain) for fix in finding._fixes]
        if finding.line is None:
            return replace(finding, _fixes=fixes)
        line = lines.get(finding.line, len(old))
        column = finding.column if old[line - 1 : line] == new[finding.line - 1 :][:1] else None
        return replace(finding, line=line, column=column, _fixes=fixes)

    return [moved(finding) for finding in findings]
