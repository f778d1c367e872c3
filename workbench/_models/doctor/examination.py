"""Run the loader's stages on one model, and collect what each finds instead of stopping there."""

import difflib
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from workbench._base.errors import LoadError, NotFoundError, WorkbenchError
from workbench._models.backends.base import Backend
from workbench._models.backends.registry import Backends
from workbench._models.doctor import advice, layout
from workbench._models.doctor.problems import Problem
from workbench._models.doctor.trial import (
    Depth,
    InconclusiveError,
    TrialHost,
    guarded_trial,
    try_loading,
)
from workbench._models.loading import planning
from workbench._models.loading.ensemble_steps import Step, member_findings
from workbench._models.loading.options import RuntimeOptions
from workbench._models.repository import ModelFolder, disk
from workbench._models.repository.catalog import stamp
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
MODEL_FILE_FIELDS = ("backend", "platform", "default_model_filename")
_MAX_PASSES = 8
_MAX_CHARACTERS = 50_000  # a longer text is read once

# `Examiner.examine` or `ServerCore.examine`.
Examine = Callable[[ModelFolder | Path, Depth, str | None], "Examination"]


@dataclass
class Examination:
    """What has been found about one config, as the stages of a load add to it."""

    file: Path
    text: str
    repaired: str = ""  # the text after the certain fixes of its syntax errors
    written: ModelConfig | None = None
    backend: Backend | None = None
    served: dict[int, ModelConfig] = field(default_factory=dict)  # by version, where it is known
    findings: list[Finding] = field(default_factory=list)  # in `repaired`, yet to be placed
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
        """Record a failure in the block as a problem at `place`, and carry on after the block."""
        try:
            yield
        except ConfigError as failure:
            self.keep(failure)
        except InconclusiveError as failure:
            self.problems.append(Problem("warning", str(failure), place))
        except Exception as failure:  # the loader reports a framework's own errors too
            self.problems.append(explain(_problem_of(failure, place, self.file.parent)))

    def keep(self, failure: ConfigError) -> None:
        """Record a config's errors. What only the workbench refuses becomes a warning."""
        is_ours = isinstance(failure, UnservedError)
        self.findings += map(_as_warning, failure.findings) if is_ours else failure.findings

    def finish(self) -> None:
        """Give the findings their lines in the original text, and turn them into problems."""
        failed = {each.field for each in self.findings if each.severity == "error"}
        unfinished = set(unfinished_tensors(self.written or ModelConfig(), "warning"))
        findings = [
            finding
            for finding in dict.fromkeys(self.findings)
            if finding.severity == "error"
            or not (finding in unfinished and (self.served or finding.field in failed))
        ]
        placed = map_to_original(self.text, self.repaired, locate(findings, self.repaired))
        self.problems += [Problem._of(finding, self.file, self.text) for finding in placed]
        self.problems.sort(key=lambda each: (each.severity, each.file == self.file, each.line or 0))
        self.findings = []


def _as_warning(finding: Finding) -> Finding:
    message = f"{finding.message}. It cannot be served here, though Triton may load it"
    return warning(message, finding.field)


def _problem_of(failure: Exception, place: Path, folder: Path) -> Problem:
    """A problem for an exception, placed at the innermost line of the model's own code."""
    is_ours = isinstance(failure, WorkbenchError)
    message = str(failure) if is_ours else f"{type(failure).__name__}: {failure}"
    frames = _FRAME.findall(getattr(failure, "traceback", ""))
    own = [(Path(file), int(line)) for file, line in frames if folder in Path(file).parents]
    file, line = own[-1] if own else (place, None)
    # Only a leading path is shortened: a later one may be part of a command to run.
    return Problem("error", message.removeprefix(f"{folder}/"), file, line)


class Examiner:
    """Examines models. `find` locates an ensemble's members, by default beside the ensemble."""

    def __init__(
        self,
        backends: Backends,
        options: RuntimeOptions,
        find: Callable[[str], ModelFolder | None] | None = None,
    ) -> None:
        self._backends, self._options, self._find = backends, options, find
        # Those that passed their trial, so that an ensemble's members are not tried again.
        self._sound: dict[tuple[Path, Depth], tuple[Hashable, Examination]] = {}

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
        exam, is_stored = Examination(file, ""), text is None
        known = self._sound.get((file, depth))
        if folder and is_stored and known and known[0] == stamp(folder):
            return known[1]
        with exam.stage(file):
            if text is None:
                text = folder.read_config() if folder else read_text(file)
            if text is None and folder:
                exam.problems += layout.misnamed_configs(folder)
            exam.text = text or ""
            syntax_errors, exam.repaired, exam.written = parse_with_recovery(exam.text)
            syntax_errors += advice.unusual_spaces(exam.text)
            exam.problems += [Problem._of(finding, file, exam.text) for finding in syntax_errors]
            if is_stored:
                exam.problems += advice.config_encoding(file)
        written = exam.written or ModelConfig()
        exam.findings += validate(written, folder.name if folder else None)
        if folder:
            self._examine_folder(exam, folder, written, depth, within)
        if exam.written is not None:
            self._advise(exam, written)
        exam.finish()
        if folder and is_stored and depth >= Depth.IMPORT and exam.backend and not exam.errors:
            self._sound[file, depth] = stamp(folder), exam
        return exam

    def _advise(self, exam: Examination, written: ModelConfig) -> None:
        is_ensemble = written.HasField("ensemble_scheduling") or written.platform == "ensemble"
        is_named = (written.backend or written.platform) and not is_ensemble
        if is_named and exam.backend is None and not _fails_at(exam, *MODEL_FILE_FIELDS):
            with exam.stage(exam.file):
                exam.backend = planning.choose_backend(written, exam.file.parent, self._backends)
            self._suggest_backend(exam, written)
        backend = exam.backend
        if backend or is_ensemble:  # what another backend honours is not for us to say
            exam.findings += without_effect(written, backend.parameters if backend else frozenset())
        exam.findings += advice.retired_backend(written, backend)
        exam.findings += advice.missing_scheduler(written, backend, exam.newest)
        if served := exam.newest:
            if all(each.field != "max_batch_size" for each in exam.findings):  # which says why
                exam.findings += advice.ineffective_batcher(served)
            exam.findings += advice.scalars(written, served)
        else:
            exam.findings += advice.absent_gpu(written, backend)

    def _suggest_backend(self, exam: Examination, written: ModelConfig) -> None:
        names = [backend.name for backend in self._backends if backend.filename]
        typed = written.backend.lower()
        close = [name for name in names if typed and (name.startswith(typed) or name in typed)]
        guess = close[0] if close else nearest(typed, names)
        if exam.backend or not guess or not (close or is_typo(typed, guess, names)):
            return
        # Triton takes any name as that of a custom backend, so this stays a suggestion.
        fix = setting(f'write backend: "{guess}"', "backend", guess, certain=typed == guess)
        exam.findings = [
            replace(each, _fixes=[fix]) if each.field == "backend" else each
            for each in exam.findings
        ]

    def _examine_folder(
        self,
        exam: Examination,
        folder: ModelFolder,
        written: ModelConfig,
        depth: Depth,
        within: tuple[str, ...],
    ) -> None:
        versions: list[int] = []
        with exam.stage(folder.path, partial(layout.explain_no_versions, folder, exam.written)):
            versions, warnings = planning.versions_to_serve(folder, written)
            exam.findings += warnings
        if exam.written is None:
            return
        if written.HasField("ensemble_scheduling"):
            chain = (*within, folder.name)
            inner = Depth.PLAN if depth is Depth.SERVED else depth  # only errors matter here
            examine = partial(self.examine, depth=inner, within=chain)
            exam.findings += EnsembleChecker(folder, chain, self._find, examine).findings(written)
        elif versions:
            exam.problems += layout.ignored_versions(folder, versions)
        before, by_version = exam.findings, {}
        for version in () if _fails_at(exam, *MODEL_FILE_FIELDS) else versions:
            exam.findings = list(before)
            self._examine_version(exam, folder, version, written, depth)
            by_version[version] = exam.findings[len(before) :]
        exam.findings = [*before, *_merged(by_version)]
        exam.findings += planning.unused_cache(written, self._options)
        _examine_labels(exam, folder, exam.newest or written)

    def _examine_version(
        self,
        exam: Examination,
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
            return layout.explain_no_model_file(folder, path, wanted, exam.text, problem)

        with exam.stage(path, explain):
            source, exam.backend = planning.choose_source(folder, version, written, self._backends)
            wanted = source.config.default_model_filename
            if source.file == path:
                exam.problems += layout.in_version_folder(folder, path)
            with guarded_trial(source, exam.backend):
                try:
                    plan = planning.plan_version(source, exam.backend, self._options)
                    exam.served[version] = plan.source.config
                    # Why batching was not inferred is beside the point if the model does not load.
                    if_loaded = [w for w in plan.warnings if w.field == "max_batch_size"]
                    exam.findings += [w for w in plan.warnings if w not in if_loaded]
                    exam.findings += advice.stateful_instances(written, plan)
                except ConfigError as failure:
                    if isinstance(failure, UnservedError) and not source.file.exists():
                        raise LoadError(f"{source.file} is missing") from None  # on any machine
                    exam.keep(failure)
                    plan, if_loaded = None, []
                sound = None if exam.errors else plan
                exam.findings += try_loading(source, exam.backend, sound, depth) + if_loaded


def standalone_examiner() -> Examiner:
    return Examiner(Backends(TrialHost()), RuntimeOptions())


def _merged(by_version: dict[int, list[Finding]]) -> Iterator[Finding]:
    """Merge each version's findings. A fix that only some versions need is never certain."""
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


def _examine_labels(exam: Examination, folder: ModelFolder, config: ModelConfig) -> None:
    failed = {each.field for each in exam.errors}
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
                exam.problems += advice.label_encoding(folder.path / name, is_shared)
            exam.findings += advice.label_count(config, index, counts[name])
        except UnservedError as failure:
            exam.keep(failure)
        except ConfigError as failure:
            unread += failure.findings
            names.append(name)
    placed = (
        map_to_original(exam.text, exam.repaired, locate(unread, exam.repaired)) if unread else []
    )
    for finding, name in zip(placed, names, strict=True):
        fixes = layout.label_fixes(folder, name, finding.field, exam.text)
        exam.problems.append(replace(Problem._of(finding, exam.file, exam.text), fixes=fixes))


def _fails_at(exam: Examination, *fields: str) -> bool:
    return any(each.field in fields for each in exam.errors)


class EnsembleChecker:
    """Checks an ensemble's steps against its members as they are stored.

    `chain` names the ensembles that led here, ending with this one.
    """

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
        self._results: dict[str, Examination] = {}

    def findings(self, written: ModelConfig) -> Iterator[Finding]:
        config = copy_of(written)
        config.name = self._folder.name
        found = list(member_findings(config, self._contract))
        named = {
            f"ensemble_scheduling.step[{index}].model_name": step.model_name
            for index, step in enumerate(config.ensemble_scheduling.step)
        }
        broken = {name: exam.errors[0] for name, exam in self._results.items() if exam.errors}
        for finding in found:
            if finding.field in named and named[finding.field] not in self._results:
                fixes = self._rename_fixes(named[finding.field], finding.field)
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
        if step.model not in self._results:
            self._results[step.model] = self._examine(folder)
        return _contract_in(self._results[step.model], step)

    def _rename_fixes(self, name: str, path: str) -> list[Fix]:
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


def parse_with_recovery(text: str) -> tuple[list[Finding], str, ModelConfig | None]:
    """Parse past the syntax errors whose fix is certain, so that one run shows later errors too.

    Returns the syntax errors, the text as repaired in memory, and its config if it can be read.
    """
    findings: list[Finding] = []
    repaired = text
    for _ in range(_MAX_PASSES if len(text) <= _MAX_CHARACTERS else 1):
        try:
            return findings, repaired, parse(repaired)
        except ConfigError as failure:
            known = {(each.message, each.line) for each in findings}
            found = map_to_original(text, repaired, failure.findings)
            findings += [each for each in found if (each.message, each.line) not in known]
            fixes = [fix for each in failure.findings for fix in each._fixes[:1] if fix.certain]
        if not fixes:
            break
        splices = [splice for fix in fixes for splice in fix.splices]
        try:
            repaired = apply_fix(
                repaired, Fix("", splices, [s for fix in fixes for s in fix.settings])
            )
        except ConfigError:
            break
    return findings, repaired, None


def map_to_original(text: str, repaired: str, findings: list[Finding]) -> list[Finding]:
    """Move findings in `repaired` to their lines in `text`. Their fixes keep only the title."""
    if repaired == text or not findings:
        return findings
    old, new = LINE_END.split(text), LINE_END.split(repaired)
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
