"""What is wrong with a config, where, and how to mend it."""

import dataclasses
import difflib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, Literal, NamedTuple

from workbench._base.errors import LoadError

_MAX_QUOTED = 100  # names in one message


class Splice(NamedTuple):
    start: int
    end: int
    text: str = ""  # empty erases, and tidies the space that is left


@dataclass(frozen=True)
class Fix:
    """An edit of the text in which a finding was made. `editing.apply_fix` carries it out."""

    title: str
    splices: Sequence[Splice] = ()
    # Paths and values, as `set_field` takes them. A map's entry plus "#key" stands for its key,
    # and a top-level field plus "#field" for that field's name.
    settings: Sequence[tuple[str, object]] = ()
    certain: bool = True  # no other reading is plausible, so it may be applied unseen


def setting(title: str, path: str, value: object, *, certain: bool = True) -> Fix:
    return Fix(title, (), [(path, value)], certain)


def respelling(start: int, end: int, new: str, *, certain: bool = True) -> Fix:
    return Fix(f"write {brief(new)}", [Splice(start, end, new)], (), certain)


@dataclass(frozen=True)
class Finding:
    """An error stops the load; a warning does not. Lines and columns count from 1."""

    severity: Literal["error", "warning"]
    message: str
    field: str = ""  # a path such as input[0].dims or parameters["KEY"]
    line: int | None = None
    column: int | None = None
    _fixes: Sequence[Fix] = dataclasses.field(default=(), compare=False, repr=False)  # best first


class ConfigError(LoadError):
    """A config cannot be used. `findings` holds each cause."""

    def __init__(self, findings: Iterable[Finding], file: object = "") -> None:
        self.findings = list(findings)
        self.file = str(file)
        super().__init__(
            "\n".join(
                self._place(finding) + finding.message
                for finding in self.findings
                if finding.severity == "error"
            )
        )

    def _place(self, finding: Finding) -> str:
        if finding.line is None:
            return f"{self.file}: " if self.file else ""
        return f"{self.file}:{finding.line}: " if self.file else f"line {finding.line}: "

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.findings, self.file)


class UnservedError(ConfigError):
    """Triton could load this model, and the workbench cannot."""


def error(message: str, field: str = "", *fixes: Fix) -> Finding:
    return Finding("error", message, field, _fixes=fixes)


def warning(message: str, field: str = "", *fixes: Fix) -> Finding:
    return Finding("warning", message, field, _fixes=fixes)


def raise_errors(findings: Iterable[Finding]) -> None:
    if errors := [finding for finding in findings if finding.severity == "error"]:
        raise ConfigError(errors)


def nearest(word: str, choices: Iterable[str]) -> str | None:
    """The choice that `word` most likely stands for, whatever its case."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(word[:100].lower(), by_lower_case, n=1, cutoff=0.65)
    return by_lower_case[matches[0]] if matches else None


def is_typo(word: str, guess: str, choices: Iterable[str]) -> bool:
    """Whether `word` is so close to `guess`, and to no other choice, that it is a typo."""

    def likeness(choice: str) -> float:
        return difflib.SequenceMatcher(None, word[:100].lower(), choice.lower()).ratio()

    rival = max((likeness(choice) for choice in choices if choice != guess), default=0)
    return likeness(guess) >= max(0.75, rival + 0.1)


def quoted(names: Iterable[str]) -> str:
    first = [f"'{name}'" for name in islice(names, _MAX_QUOTED + 1)]
    return ", ".join(first[:_MAX_QUOTED]) + " and more" * (len(first) > _MAX_QUOTED) or "none"


def dims_text(name: str, dims: Sequence[int]) -> str:
    """A shape as a config writes it. A scalar has to be written as a reshape."""
    if not dims:
        return "dims: [ 1 ] and reshape { shape: [ ] }"
    return f"{name}: [ {', '.join(map(str, dims))} ]"


def brief(text: str) -> str:
    return text if len(text) <= 60 else text[:57] + "..."
