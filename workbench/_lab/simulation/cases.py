"""Turns the arguments of `simulate` into the configs and traffic to predict."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from workbench._base.errors import RequestError
from workbench._base.ranges import whole_number
from workbench._lab.recording import Recording
from workbench._lab.simulation.engine import Kind
from workbench._lab.simulation.outcome import MOST_REQUESTS, Workload
from workbench._lab.simulation.setups import SETTINGS, Setup, Setups
from workbench._lab.traffic import Traffic

Case: TypeAlias = tuple[Setup, Workload]
MOST_PREDICTIONS = 256


def cases_of(
    setups: Setups,
    kinds: Sequence[Kind],
    concurrency: int | Iterable[int] | None = None,
    *,
    rate: float | Iterable[float] | None = None,
    arrivals: str | Iterable[float] | Recording | None = None,
    seed: int = 0,
    requests: int | None = None,
    **settings: Any,
) -> Case | list[Case]:
    """A list if any argument holds several values, with each combination of them."""
    if unknown := settings.keys() - SETTINGS:
        raise RequestError(
            f"simulate has no option {min(unknown)!r}; it takes concurrency, rate, arrivals, "
            f"seed, requests, {', '.join(SETTINGS)}"
        )
    given = {"concurrency": concurrency, "rate": rate, **settings}
    given = {name: _listed(name, value) for name, value in given.items()}
    swept = {name: value for name, value in given.items() if _is_sweep(name, value)}
    if math.prod(map(len, swept.values())) > MOST_PREDICTIONS:
        raise RequestError(f"those lists make more than {MOST_PREDICTIONS} combinations")
    if requests is not None:
        requests = whole_number("requests", requests, 100, MOST_REQUESTS)
    if isinstance(arrivals, Recording):
        arrivals, kinds = _recorded(arrivals)
    elif not isinstance(arrivals, str) and isinstance(arrivals, Iterable):
        arrivals = Traffic._of(arrivals=arrivals).arrivals  # an iterator can be read only once
    cases = []
    for values in itertools.product(*swept.values()):
        case = given | dict(zip(swept, values, strict=True))
        traffic = traffic_of(case.pop("concurrency"), case.pop("rate"), arrivals, seed)
        cases.append((setups.changed(case), Workload(traffic, kinds, requests)))
    return cases if swept else cases[0]


def traffic_of(
    concurrency: int | None, rate: float | None, arrivals: str | Iterable[float] | None, seed: int
) -> Traffic:
    if concurrency is None and rate is None and arrivals is None:
        raise RequestError(
            "say what the traffic is: concurrency= for clients that wait for each answer, or "
            "rate= for requests a second"
        )
    return Traffic._of(concurrency=concurrency, rate=rate, arrivals=arrivals, seed=seed)


def _listed(name: str, value: Any) -> Any:
    if isinstance(value, str) or not isinstance(value, Iterable):
        return value
    values = list(itertools.islice(value, MOST_PREDICTIONS + 1))
    if not values and name != "preferred_batch_size":
        raise RequestError(f"{name} is an empty list; give a value or several")
    return values


def _is_sweep(name: str, value: Any) -> bool:
    """preferred_batch_size is a list already, so several values of it are a list of lists."""
    if name == "preferred_batch_size":
        return isinstance(value, list) and any(isinstance(each, Iterable) for each in value)
    return isinstance(value, list)


def _recorded(recording: Recording) -> tuple[list[float], list[Kind]]:
    if not len(recording):
        raise RequestError("this recording has no requests to replay")
    columns = recording._requests
    order = columns.received.argsort(kind="stable")
    shapes = [recording._shapes[index] for index in columns.shape[order].tolist()]
    kinds = zip(columns.rows[order].tolist(), shapes, columns.priority[order].tolist(), strict=True)
    return ((columns.received[order] - columns.received.min()) / 1e9).tolist(), list(kinds)
