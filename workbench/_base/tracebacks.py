"""Tracebacks that show a model's own code and leave out ours."""

import traceback
from pathlib import Path

OUR_FILES = str(Path(__file__).parents[1] / "_")


def traceback_of(error: BaseException) -> str:
    """As Python would print the model's own part of it; empty if the model raised nothing."""
    if error.__cause__ is None:
        return str(getattr(error, "traceback", ""))
    report = traceback.TracebackException.from_exception(error.__cause__)
    report.stack[:] = [each for each in report.stack if not each.filename.startswith(OUR_FILES)]
    return "".join(report.format()) if report.stack else ""
