"""The values of the metrics that models define. Equal names and labels share one value."""

import threading
from bisect import bisect_left
from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple, TypeAlias

from workbench._models.backends.python.messages import Failure, FailureError

Sample: TypeAlias = tuple[str, dict[str, str], float]


class Series(NamedTuple):
    name: str
    labels: tuple[tuple[str, str], ...]


class Family(NamedTuple):
    name: str
    description: str
    kind: str  # counter, gauge or histogram


@dataclass
class _Value:
    family: Family
    bounds: tuple[float, ...]
    counts: list[int]  # one for each bound, and one for all above
    total: float = 0.0
    owners: set[Hashable] = field(default_factory=set)


class CustomMetrics:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._values: dict[Series, _Value] = {}

    def declare(
        self, owner: Hashable, family: Family, series: Series, bounds: tuple[float, ...]
    ) -> None:
        with self._lock:
            for other in self._values.values():
                if other.family.name == family.name and other.family.kind != family.kind:
                    message = f"metric '{family.name}' is already a {other.family.kind}"
                    raise FailureError(Failure(f"{message}; give this {family.kind} another name"))
            blank = _Value(family, bounds, [0] * (len(bounds) + 1))
            self._values.setdefault(series, blank).owners.add(owner)

    def change(self, series: Series, how: str, amount: float) -> None:
        with self._lock:
            if value := self._values.get(series):
                value.total = amount if how == "set" else value.total + amount
                if how == "observe":
                    value.counts[bisect_left(value.bounds, amount)] += 1

    def value(self, series: Series) -> float:
        return self._values[series].total

    def release(self, owner: Hashable) -> None:
        """A series goes when the last instance that declared it has."""
        with self._lock:
            for value in self._values.values():
                value.owners.discard(owner)
            self._values = {key: value for key, value in self._values.items() if value.owners}

    def samples(self) -> dict[Family, list[Sample]]:
        first: dict[str, Family] = {}
        samples: dict[Family, list[Sample]] = {}
        with self._lock:
            for series, value in self._values.items():
                family = first.setdefault(series.name, value.family)
                samples.setdefault(family, []).extend(_samples(series, value))
        return samples


def _samples(series: Series, value: _Value) -> list[Sample]:
    name, labels = series.name, dict(series.labels)
    if value.family.kind != "histogram":
        return [(name, labels, value.total)]
    edges = [*(repr(bound).removesuffix(".0") for bound in value.bounds), "+Inf"]
    counts = zip(edges, accumulate(value.counts), strict=True)
    return [
        *((f"{name}_bucket", labels | {"le": edge}, count) for edge, count in counts),
        (f"{name}_count", labels, sum(value.counts)),
        (f"{name}_sum", labels, value.total),
    ]
