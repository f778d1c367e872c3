"""The doctor's findings as text, HTML and JSON, and the loop that applies their fixes."""

import contextlib
import difflib
from collections import Counter
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from workbench._base.display import Child, diff_view, note, tag, to_html
from workbench._base.errors import RequestError, WorkbenchError
from workbench._models.doctor.examination import Examine
from workbench._models.doctor.problems import EditConfig, Problem, Remedy
from workbench._models.doctor.trial import Depth
from workbench._models.repository import ModelFolder
from workbench._triton.config import ConfigError
from workbench._triton.config.syntax import LINE_END

_FORMAT_VERSION = 1
# Each fix has the config read again, so one call makes fewer of them in a long one.
_MAX_FIXES, _MAX_REREAD_CHARACTERS = 500, 5_000_000
_MAX_ALIGNED_LINES = 1000  # aligning a diff takes time in the square of its lines


@dataclass(frozen=True)
class Applied:
    """A fix that was applied: its `file`, its `title`, and a `diff` of any changed lines."""

    file: Path
    title: str
    diff: str


class Report:
    """What the doctor found.

    `findings` lists the problems, and `ok` says whether none is an error. `fix()` applies the fixes
    that are certain and returns a new report, whose `changes` lists them.
    """

    def __init__(
        self,
        examine: Examine,
        targets: Sequence[ModelFolder | Path],
        depth: Callable[[], Depth],
        after_fixing: Callable[[], None] = lambda: None,
    ) -> None:
        self._examine, self._targets, self._depth = examine, targets, depth
        self._after_fixing = after_fixing
        self.findings: list[Problem] = []
        self.changes: list[Applied] = []
        self._fix_failures: list[str] = []  # why a fix could not be carried out
        self._notes: list[str] = []
        # Each config's texts so far, so that no fix undoes another.
        self._seen: dict[Path, set[str]] = {}
        self._counts: Counter[ModelFolder | Path] = Counter()  # of the fixes made

    @property
    def ok(self) -> bool:
        """Whether there is no error. There may be warnings."""
        return not any(each.severity == "error" for each in self.findings)

    def fix(self, remedy: Remedy | None = None) -> "Report":
        """Apply fixes, examine the model again, and return the new report.

        `remedy` is one of a finding's `fixes`. Without it, every certain fix is applied.
        """
        if remedy is not None and not isinstance(remedy, Remedy):
            raise RequestError("pass one of a finding's fixes, as in report.findings[0].fixes[0]")
        report = Report(self._examine, self._targets, self._depth, self._after_fixing)
        if remedy is not None:
            report._apply(remedy)
        # A repaired member may uncover a fault of an ensemble that came before it.
        while remedy is None and sum(map(report._fix_certain, self._targets)) > 0:
            pass
        if report.changes:
            self._after_fixing()
        return report._run()

    def _run(self) -> "Report":
        depth = self._depth()
        results = [self._examine(target, depth, None) for target in self._targets]
        self.findings = [problem for exam in results for problem in exam.problems]
        sound = [exam.backend for exam in results if exam.backend and not exam.errors]
        is_python = any(backend.reads_config for backend in sound)
        if is_python and depth is Depth.IMPORT:
            self._notes = ["Each model.py was imported but not initialized; --load does that too."]
        return self

    def _fix_certain(self, target: ModelFolder | Path) -> int:
        """Apply the certain fixes one by one, as each may affect the rest. Return how many."""
        before = len(self.changes)
        while True:
            exam = self._examine(target, Depth.PLAN, None)
            seen = self._seen.setdefault(exam.file, set())
            seen.add(exam.text)
            remedies = certain_remedies(exam.problems, seen)
            if (count := self._counts[target]) >= most_fixes(exam.text) and any(remedies):
                self._fix_failures.append(
                    f"Stopped after {count} fixes of {exam.file}; fix it again."
                )
                break
            if not any(map(self._attempt, remedies)):
                break
            self._counts[target] += 1
        return len(self.changes) - before

    def _attempt(self, remedy: Remedy) -> bool:
        try:
            self._apply(remedy)
        except WorkbenchError as failure:
            self._fix_failures.append(f"Could not {remedy.title}: {failure}")
            return False
        return True

    def _apply(self, remedy: Remedy) -> None:
        remedy._apply()
        first = remedy._operations[0]
        diff = _diff(first) if isinstance(first, EditConfig) else ""
        self.changes.append(Applied(first.file, remedy.title, diff))

    def _summary(self) -> str:
        def counted(count: int, noun: str) -> str:
            return f"{count or 'no'} {noun}{'' if count == 1 else 's'}"

        errors = sum(each.severity == "error" for each in self.findings)
        models = sum(isinstance(target, ModelFolder) for target in self._targets)
        scope = {"model": models, "lone config": len(self._targets) - models}
        checked = " and ".join(counted(count, noun) for noun, count in scope.items() if count)
        found = f"{counted(errors, 'error')}, {counted(len(self.findings) - errors, 'warning')}"
        return f"Checked {checked}: {found}."

    def _closing(self, how_to_fix: str) -> list[str]:
        count = sum(any(fix.certain for fix in each.fixes) for each in self.findings)
        offer = f" {how_to_fix} mends {count} of them." if count and not self._fix_failures else ""
        return [*dict.fromkeys(self._fix_failures), *self._notes, self._summary() + offer]

    def _text(self, how_to_fix: str) -> str:
        lines = []
        for change in self.changes:
            lines.append(f"{_place(change.file)}: fixed: {change.title}")
            lines += [f"    {line}" for line in change.diff.splitlines()]
        for each in self.findings:
            lines.append(f"{_place(each.file, each.line)}: {each.severity}: {each.message}")
            lines += [f"    {_offer(fix)}" for fix in each.fixes]
        text = "\n".join([*lines, *self._closing(how_to_fix)])
        # A config's strings can hold escapes that a terminal would obey.
        return "".join(c if c.isprintable() or c in "\n\t\xa0" else ascii(c)[1:-1] for c in text)

    def __repr__(self) -> str:
        return self._text(".fix()")

    def _repr_html_(self) -> str:
        def entry(tone: str, label: str, place: str, text: str, details: Child) -> Child:
            heading = tag(".heading", tag(f"span.badge.{tone}", label), tag("code", place))
            return note(tone, heading, text, details)

        root = self._targets[0].path if isinstance(self._targets[0], ModelFolder) else Path.cwd()
        entries = []
        for change in self.changes:
            place, diff = _place(change.file, root=root.parent), diff_view(change.diff.splitlines())
            entries.append(entry("good", "fixed", place, change.title, diff))
        for each in self.findings:
            place = _place(each.file, each.line, root.parent)
            offers = [tag(".muted", _offer(fix)) for fix in each.fixes]
            entries.append(entry(each.severity, each.severity, place, each.message, offers))
        *remarks, summary = self._closing(".fix()")
        return to_html(entries, (note("plain", text) for text in remarks), tag("b", summary))

    def _as_json(self) -> dict[str, Any]:
        return {
            "format_version": _FORMAT_VERSION,
            "ok": self.ok,
            "findings": [as_json(problem) for problem in self.findings],
            "changes": [vars(change) | {"file": str(change.file)} for change in self.changes],
            "notes": [*dict.fromkeys(self._fix_failures), *self._notes],
        }


def most_fixes(text: str) -> int:
    return min(_MAX_FIXES, _MAX_REREAD_CHARACTERS // (len(text) + 1))


def certain_remedies(problems: Sequence[Problem], seen: Container[str]) -> Iterator[Remedy]:
    """The certain remedies that can be applied now, and do not lead back to a `seen` text."""
    for remedy in (fix for problem in problems for fix in problem.fixes):
        if remedy.certain and remedy._operations:
            with contextlib.suppress(ConfigError):  # the text is too broken for it as yet
                operation = remedy._operations[0]
                if not isinstance(operation, EditConfig) or operation.after() not in seen:
                    yield remedy


def as_json(problem: Problem) -> dict[str, Any]:
    fixes = [{"title": fix.title, "certain": fix.certain} for fix in problem.fixes]
    return vars(problem) | {"file": str(problem.file), "fixes": fixes}


def _offer(remedy: Remedy) -> str:
    return f"{'fix' if remedy.certain else 'option'}: {remedy.title}"


def _place(file: Path, line: int | None = None, root: Path | None = None) -> str:
    root = root or Path.cwd()
    shown = file.relative_to(root) if root in file.parents else file
    return f"{shown}:{line}" if line else str(shown)


def _diff(edit: EditConfig) -> str:
    old, new = (LINE_END.split(text) for text in (edit.before, edit.after()))
    if len(old) > _MAX_ALIGNED_LINES:
        gone, added = Counter(old) - Counter(new), Counter(new) - Counter(old)
        signed = (("-", gone), ("+", added))
        return "\n".join(sign + line for sign, lines in signed for line in lines.elements())
    lines = list(difflib.unified_diff(old, new, lineterm="", n=0))[2:]
    return "\n".join(line for line in lines if not line.startswith("@@"))
