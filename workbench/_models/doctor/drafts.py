"""The doctor at work on a config that is being edited. Its fixes change the draft, not the file."""

from dataclasses import dataclass
from typing import Any

from workbench._base.errors import ConflictError
from workbench._models.doctor.cases import Examination
from workbench._models.doctor.completed import completed_lines
from workbench._models.doctor.examination import Examines
from workbench._models.doctor.problems import Edit, Problem, Remedy
from workbench._models.doctor.report import certain_remedies, most_fixes
from workbench._models.doctor.trial import Depth
from workbench._models.repository import ModelFolder

_MAX_FIXES = 100  # for one click


@dataclass(frozen=True)
class DraftDoctor:
    examiner: Examines
    folder: ModelFolder

    def check(self, text: str) -> dict[str, Any]:
        case = self._examine(text)
        is_complete = case.written is not None and case.newest is not None and not case.errors
        return {
            "findings": [self._shown(problem) for problem in case.problems],
            "completed": completed_lines(case.written, case.newest) if is_complete else None,
        }

    def fix(self, text: str, message: str, line: int | None, title: str) -> str:
        """The draft after a fix that `check` offered. One for other files is made at once."""
        # The draft may have been edited since, so the finding is known by its words.
        problems = [each for each in self._examine(text).problems if each.message == message]
        problems.sort(key=lambda each: abs((each.line or 0) - (line or 0)))
        remedy = next((r for each in problems for r in each.fixes if r.title == title), None)
        if remedy is None:
            raise ConflictError("That fix no longer applies: the text or the files have changed.")
        if edit := _edit_of(remedy):
            return edit.after()
        remedy._apply()
        return text

    def fix_all(self, text: str) -> str:
        """The draft after every certain edit. No file is moved."""
        seen = {text}
        while len(seen) <= min(_MAX_FIXES, most_fixes(text)):
            remedies = certain_remedies(self._examine(text).problems, seen)
            if not (edit := next(filter(None, map(_edit_of, remedies)), None)):
                break
            seen.add(text := edit.after())
        return text

    def _examine(self, text: str) -> Examination:
        return self.examiner.examine(self.folder, Depth.PLAN, text)

    def _shown(self, problem: Problem) -> dict[str, Any]:
        """`line` is a line of the draft, and `place` names any other file."""
        is_here = problem.file == self.folder.config_path
        place = problem.file.relative_to(self.folder.path.parent).as_posix()
        return {
            "severity": problem.severity,
            "message": problem.message,
            "line": problem.line if is_here else None,
            "column": problem.column,
            "place": "" if is_here else place + (f":{problem.line}" if problem.line else ""),
            "fixes": [
                {"title": fix.title, "certain": fix.certain, "moves": _edit_of(fix) is None}
                for fix in problem.fixes
                if fix._steps
            ],
        }


def _edit_of(remedy: Remedy) -> Edit | None:
    return next((step for step in remedy._steps if isinstance(step, Edit)), None)
