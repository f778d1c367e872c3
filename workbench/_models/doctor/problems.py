"""The doctor's problems and remedies, and the file operations that a remedy is made of.

Each operation has `check`, which raises if the files changed since they were examined, and `run`.
"""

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
class EditConfig:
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
class SaveAsUtf8:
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
    """Moves a file or folder. With no source it makes a folder; with no target it removes one."""

    source: Path | None
    target: Path | None

    @property
    def file(self) -> Path:
        return self.target or self.source or Path()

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
    """One way to fix a problem. Pass it to `report.fix` to apply it.

    `title` says what it does. `report.fix()` with no argument applies only those that are
    `certain`.
    """

    title: str
    certain: bool
    # Empty while a syntax error has to be fixed first.
    _operations: Sequence[EditConfig | SaveAsUtf8 | Move] = field(default=(), repr=False)

    def _apply(self) -> None:
        if not self._operations:
            raise ConflictError("fix the syntax errors before this one")
        for operation in self._operations:
            operation.check()
        for operation in self._operations:
            operation.run()


@dataclass(frozen=True)
class Problem:
    """Something that the doctor found.

    `severity` is "error", which stops the load, or "warning". `message` says what is wrong. `file`,
    `line`, `column` and the config `field` say where; lines and columns count from 1, and are None
    for a whole file. `fixes` are alternative remedies, the likeliest first.
    """

    severity: Literal["error", "warning"]
    message: str
    file: Path
    line: int | None = None
    column: int | None = None
    field: str = ""
    fixes: Sequence[Remedy] = ()

    @classmethod
    def _of(cls, finding: Finding, file: Path, text: str) -> "Problem":
        fixes = [
            Remedy(
                fix.title,
                fix.certain,
                [EditConfig(file, text, fix)] if fix.splices or fix.settings else [],
            )
            for fix in finding._fixes
        ]
        place = (finding.line, finding.column, finding.field)
        return cls(finding.severity, finding.message, file, *place, fixes)
