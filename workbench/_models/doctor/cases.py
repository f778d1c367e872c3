"""What is known of one config, as the stages of a load add to it."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from workbench._base.errors import WorkbenchError
from workbench._models.backends.base import Backend
from workbench._models.doctor.problems import Problem
from workbench._models.doctor.syntax import as_found_in
from workbench._models.doctor.trial import InconclusiveError
from workbench._triton.config import (
    ConfigError,
    Finding,
    ModelConfig,
    locate,
)
from workbench._triton.config.findings import UnservedError, warning
from workbench._triton.config.rules_tensors import unfinished_tensors

_FRAME = re.compile(r'File "(.+)", line (\d+)')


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
