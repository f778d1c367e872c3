"""How measured figures are written, and the marks that say when they cannot be trusted."""

import math
from collections.abc import Iterable, Sequence

# The marks. A run that has one meets no latency budget.
UNSETTLED = "unsettled"  # the figures are not those of a steady state
OVERLOADED = "overloaded"  # requests came faster than they were answered, or were refused
SHARED = "shared"  # the model, or a member of its ensemble, had other traffic too
CACHED = "cached"  # made-up inputs were answered from the response cache
NOT_CHECKED = "not checked"  # saved before runs had marks


def figure(value: float | None) -> str:
    """Write a number with about three significant digits, and never an exponent."""
    if value is None or math.isnan(value):
        return "-"
    return f"{value:,.{0 if value >= 99.95 else 1 if value >= 9.995 else 2}f}"


def span(ends: tuple[float, float]) -> str:
    """As in "3.10 to 4.25". It is empty if the ends would read the same."""
    low, high = map(figure, ends)
    return "" if low == high else f"{low} to {high}"


def with_range(text: str, ends: tuple[float, float]) -> str:
    return f"{text} ({likely})" if (likely := span(ends)) else text


def short(value: float) -> str:
    """A `figure` for a sentence, without trailing zeros."""
    text = figure(value)
    return text.rstrip("0").rstrip(".") if "." in text else text


def duration(nanoseconds: float) -> str:
    for unit, size in (("s", 1e9), ("ms", 1e6)):
        if nanoseconds >= size * 0.9995:
            return f"{short(nanoseconds / size)} {unit}"
    return f"{nanoseconds / 1e3:.0f} µs"


def counted(count: float, noun: str) -> str:
    number = short(count)
    return f"{number} {noun}{'s' * (number != '1')}"


def listed(words: Sequence[str]) -> str:
    """As in "a, b and c"."""
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def with_marks(label: object, marks: Iterable[str]) -> str:
    """Add the marks to a label, as in "concurrency 4 (unsettled, shared)"."""
    listed = ", ".join(marks)
    return f"{label} ({listed})" if listed else str(label)
