"""What a prediction is about: a config and a workload, read from the arguments of `simulate`."""

import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from workbench._base.errors import RequestError
from workbench._base.ranges import whole_number
from workbench._lab.recording import Recording
from workbench._lab.traffic import Traffic
from workbench._server.scheduling import BatchSettings
from workbench._triton.config import ModelConfig, batching_of, edit_batching, parse, with_defaults

SETTINGS = (
    "max_queue_delay_microseconds",
    "preferred_batch_size",
    "max_batch_size",
    "instance_count",
)
_MAX_INSTANCES = 256
_MAX_DELAY_US = 3_600_000_000
_PLAIN_CONFIG = """
name: "typed" backend: "none" max_batch_size: %d
input { name: "x" data_type: TYPE_FP32 dims: %d }
output { name: "y" data_type: TYPE_FP32 dims: 1 }
dynamic_batching { }
"""
USUAL_REQUESTS = 5000
MOST_REQUESTS = 1_000_000
RequestSpec: TypeAlias = tuple[int, Hashable, int]  # a request's rows, shape and priority
MOST_PREDICTIONS = 256


@dataclass(frozen=True)
class ConfigVariant:
    """The base config with some batching settings changed."""

    text: str  # as config.pbtxt would read
    config: ModelConfig  # as it would be served
    instances: int

    @property
    def batching(self) -> BatchSettings:
        return BatchSettings.of(self.config)

    @property
    def settings(self) -> dict[str, Any]:
        """The settings as `configure` takes them. The delay is None without dynamic batching."""
        settings = batching_of(self.config)
        if not self.config.HasField("dynamic_batching"):
            settings["max_queue_delay_microseconds"] = settings["preferred_batch_size"] = None
        return settings


@dataclass(frozen=True)
class BaseConfig:
    """The config that predictions start from. `complete` finishes a text as a load would."""

    text: str
    complete: Callable[[str], ConfigVariant]

    @classmethod
    def plain(cls, max_batch_size: int, variable_shapes: bool = False) -> "BaseConfig":
        """One instance and dynamic batching with no delay, for when there is no model."""

        def complete(text: str) -> ConfigVariant:
            config = with_defaults(parse(text))
            count = config.instance_group[0].count
            return ConfigVariant(
                text, config, whole_number("instance_count", count, 1, _MAX_INSTANCES)
            )

        return cls(_PLAIN_CONFIG % (max_batch_size, -1 if variable_shapes else 1), complete)

    def changed(self, settings: Mapping[str, Any]) -> ConfigVariant:
        """The variant that `configure(**settings)` would serve."""
        if unknown := settings.keys() - SETTINGS:
            raise RequestError(
                f"there is no setting {min(unknown)!r}; the settings are {', '.join(SETTINGS)}"
            )
        variant = self.complete(edit_batching(self.text, **settings))
        delay = variant.config.dynamic_batching.max_queue_delay_microseconds
        whole_number("max_queue_delay_microseconds", delay, 0, _MAX_DELAY_US)
        return variant


@dataclass(frozen=True)
class Workload:
    traffic: Traffic
    request_specs: Sequence[RequestSpec]  # sent in turn
    requests: int | None = None  # how many to simulate

    def count(self) -> int:
        traffic = self.traffic
        if isinstance(traffic.arrivals, tuple):
            return len(traffic.arrivals)
        return max(self.requests or USUAL_REQUESTS, 6 * (traffic.concurrency or 0))


Case: TypeAlias = tuple[ConfigVariant, Workload]


def cases_of(
    base_config: BaseConfig,
    request_specs: Sequence[RequestSpec],
    concurrency: int | Iterable[int] | None = None,
    *,
    rate: float | Iterable[float] | None = None,
    arrivals: str | Iterable[float] | Recording | None = None,
    seed: int = 0,
    requests: int | None = None,
    **settings: Any,
) -> Case | list[Case]:
    """Check the arguments of `simulate`. If any holds several values, list each combination."""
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
        arrivals, request_specs = _recorded(arrivals)
    elif not isinstance(arrivals, str) and isinstance(arrivals, Iterable):
        arrivals = Traffic._of(arrivals=arrivals).arrivals  # an iterator can be read only once
    cases = []
    for values in itertools.product(*swept.values()):
        case = given | dict(zip(swept, values, strict=True))
        traffic = traffic_of(case.pop("concurrency"), case.pop("rate"), arrivals, seed)
        cases.append((base_config.changed(case), Workload(traffic, request_specs, requests)))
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


def _recorded(recording: Recording) -> tuple[list[float], list[RequestSpec]]:
    if not len(recording):
        raise RequestError("this recording has no requests to replay")
    columns = recording._requests
    order = columns.received.argsort(kind="stable")
    shapes = [recording._shapes[index] for index in columns.shape[order].tolist()]
    request_specs = zip(
        columns.rows[order].tolist(), shapes, columns.priority[order].tolist(), strict=True
    )
    return ((columns.received[order] - columns.received.min()) / 1e9).tolist(), list(request_specs)
