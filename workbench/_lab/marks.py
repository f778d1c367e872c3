"""The reasons why a run's figures cannot be taken as they stand. A marked run meets no budget."""

from collections.abc import Iterable

UNSETTLED = "unsettled"  # the figures are not those of a steady state
OVERLOADED = "overloaded"  # requests came faster than they were answered
SHARED = "shared"  # the model had other traffic too
NOT_CHECKED = "not checked"  # saved before runs had marks


def with_marks(subject: object, marks: Iterable[str]) -> str:
    """Such as "concurrency 4 (unsettled, shared)"."""
    listed = ", ".join(marks)
    return f"{subject} ({listed})" if listed else str(subject)
