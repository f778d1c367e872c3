"""Reads past the syntax errors whose fix is certain, so that one run shows what lies behind."""

import difflib
from dataclasses import replace

from workbench._triton.config import ConfigError, Finding, ModelConfig, parse
from workbench._triton.config.editing import fixed
from workbench._triton.config.findings import Fix
from workbench._triton.config.syntax import LINE_END

_MAX_PASSES = 8
_MAX_CHARACTERS = 50_000  # a longer text is read once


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
            mended = fixed(mended, Fix("", splices, [s for fix in fixes for s in fix.settings]))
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
