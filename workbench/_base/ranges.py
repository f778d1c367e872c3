"""Range checks on the numbers that callers give."""

from contextlib import suppress
from numbers import Real

from workbench._base.errors import RequestError

MAX_REPLICAS = 1024  # that a deployment may ask for, and so that the tuner may advise


def number(name: str, value: object, lowest: float, highest: float) -> float:
    if (checked := _within(value, lowest, highest)) is not None:
        return checked
    raise RequestError(f"{name} must be a number from {lowest:,} to {highest:,}, not {value!r}")


def whole_number(name: str, value: object, lowest: int, highest: int) -> int:
    if (checked := _within(value, lowest, highest)) is not None and checked.is_integer():
        return int(checked)
    raise RequestError(
        f"{name} must be a whole number from {lowest:,} to {highest:,}, not {value!r}"
    )


def _within(value: object, lowest: float, highest: float) -> float | None:
    if isinstance(value, Real) and not isinstance(value, bool):
        with suppress(OverflowError):
            if lowest <= float(value) <= highest:
                return float(value)
    return None
