"""A finding with its file, and the remedies that can be carried out on disk."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from workbench._base.errors import ConflictError
from workbench._base.files import decode_text, explained, write_file
from workbench._triton.config import Finding, read_text
from workbench._triton.config.editing import apply_fix
from workbench._triton.config.findings import Fix
from workbench._triton.config.syntax import LINE_END


@dataclass(frozen=True)
class Edit:
    file: Path
    before: str  # the text in which the mistake was found
    fix: Fix

    def after(self) -> str:
        return apply_fix(self.before, self.fix)

    def check(self) -> None:
        if (read_text(self.file) if self.file.exists() else "") != self.before:
            raise _changed(self.file)

    def run(self) -> None:
        write_file(self.file, self.after().encode())


@dataclass(frozen=True)
class Recode:
    """Saves a file's text as UTF-8, with no byte-order mark."""

    file: Path
    before: bytes
    unix_lines: bool = False

    def check(self) -> None:
        with explained(f"read {self.file}"):
            if self.file.read_bytes() != self.before:
                raise _changed(self.file)

    def run(self) -> None:
        text = decode_text(self.before)
        write_file(self.file, (LINE_END.sub("\n", text) if self.unix_lines else text).encode())


def _changed(file: Path) -> ConflictError:
    return ConflictError(f"{file} has changed since it was checked; check it again")


@dataclass(frozen=True)
class Move:
    """With no source it makes the folder `target`; with no target it removes an empty folder."""

    source: Path | None
    target: Path | None

    def check(self) -> None:
        if self.source and not os.path.lexists(self.source):
            raise ConflictError(f"{self.source} is gone since it was checked; check it again")
        if self.target and os.path.lexists(self.target):
            raise ConflictError(f"{self.target} is there already, and nothing is overwritten")

    def run(self) -> None:
        with explained(f"move {self.source}" if self.source else f"make {self.target}"):
            if self.source and self.target:
                self.target.parent.mkdir(parents=True, exist_ok=True)
                self.source.rename(self.target)
            elif self.target:
                self.target.mkdir()
            elif self.source:
                self.source.rmdir()


@dataclass(frozen=True)
class Remedy:
    """One way to mend a problem. Only one that is `certain` is applied without being chosen."""

    title: str
    certain: bool
    # With none, it waits for another remedy.
    _steps: Sequence[Edit | Recode | Move] = field(default=(), repr=False)

    def _apply(self) -> None:
        if not self._steps:
            raise ConflictError("mend the syntax errors before this one")
        for step in self._steps:
            step.check()
        for step in self._steps:
            step.run()


@dataclass(frozen=True)
class Problem:
    """An error stops the load. Lines and columns count from 1, and are None for a whole file."""

    severity: Literal["error", "warning"]
    message: str
    file: Path
    line: int | None = None
    column: int | None = None
    field: str = ""
    fixes: Sequence[Remedy] = ()  # alternatives, the likeliest first

    @classmethod
    def _of(cls, finding: Finding, file: Path, text: str) -> "Problem":
        fixes = [
            Remedy(
                fix.title,
                fix.certain,
                [Edit(file, text, fix)] if fix.splices or fix.settings else [],
            )
            for fix in finding._fixes
        ]
        place = (finding.line, finding.column, finding.field)
        return cls(finding.severity, finding.message, file, *place, fixes)
