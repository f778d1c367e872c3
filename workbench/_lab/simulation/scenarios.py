"""What a prediction is about: a config and a workload, read from the arguments of `simulate`."""

import itertools
import math
import random
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from workbench._base.errors import RequestError
from workbench._base.ranges import whole_number
from workbench._lab.recording import Recording
from workbench._lab.run import describe_batching
from workbench._lab.traffic import Traffic
from workbench._server.scheduling import BatchSettings
from workbench._triton.config import (
    ModelConfig,
    batching_of,
    edit_batching,
    parse,
    to_text,
    with_defaults,
)
from workbench._triton.config.proto import copy_of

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
USUAL_REQUESTS, _CLOSED_REQUESTS = 5000, 2000
MOST_REQUESTS = 1_000_000
RequestSpec: TypeAlias = tuple[int, Hashable, int, int]  # rows, shape, priority and length
LONGEST = "longest"
STATIC, CONTINUOUS = "static", "continuous"
MAX_OUTPUT_LENGTH = 100_000
_WAITING = SETTINGS[:2]
_ADDED = ("pad_to", "batching")  # settings that only a simulation has
_USUAL_RESPONSES, _LEAST_STREAMS = 30_000, 200
_MAX_LENGTH = 2**24
MOST_PREDICTIONS = 256


@dataclass(frozen=True)
class ConfigVariant:
    """The base config with some batching settings changed."""

    text: str  # as config.pbtxt would read
    config: ModelConfig  # as it would be served
    instances: int
    pad_to: int | None = None  # pad each batch to its longest, and at least to this length
    steps: Mapping[str, "ConfigVariant"] = field(default_factory=dict)  # an ensemble's, by model
    streams: bool = False  # each request takes several iterations
    supposed: bool = False  # the model's own code does not batch in this way

    @property
    def is_continuous(self) -> bool:
        return bool(self.config.sequence_batching.iterative_sequence)

    @property
    def batching(self) -> BatchSettings:
        settings = BatchSettings.of(self.config)
        return settings if self.pad_to is None else replace(settings, variable_shapes=False)

    @property
    def settings(self) -> dict[str, Any]:
        """The settings as `configure` takes them. The delay is None without dynamic batching.

        An ensemble has such a dict for each of its models.
        """
        if self.steps:
            return {name: step.settings for name, step in self.steps.items()}
        settings = batching_of(self.config)
        if not self.config.HasField("dynamic_batching"):
            settings["max_queue_delay_microseconds"] = settings["preferred_batch_size"] = None
        if self.pad_to is not None:
            settings["pad_to"] = self.pad_to or LONGEST
        if self.streams:
            settings["batching"] = CONTINUOUS if self.is_continuous else STATIC
        return settings

    @property
    def models(self) -> Mapping[str, "ConfigVariant"]:
        """The variant of each model that forms batches, by its name."""
        return self.steps or {self.config.name: self}

    def with_step(self, name: str, step: "ConfigVariant") -> "ConfigVariant":
        return replace(self, steps={**self.steps, name: step})

    def as_queued(self, spec: RequestSpec) -> RequestSpec:
        """To the batcher of a model that pads, all requests have one shape."""
        return spec if self.pad_to is None else (spec[0], (), *spec[2:])


def is_by_step(settings: Mapping[str, Any]) -> bool:
    return all(isinstance(each, Mapping) for each in settings.values())


def describe_settings(settings: dict[str, Any]) -> str:
    if is_by_step(settings):
        return "; ".join(f"{name}: {describe_settings(each)}" for name, each in settings.items())
    padded = f", padded to {settings['pad_to']}" if "pad_to" in settings else ""
    if settings.get("batching") == CONTINUOUS:
        places, count = max(1, settings["max_batch_size"]), settings["instance_count"]
        return f"continuous batching, max batch {places}, instances {count}"
    return "static batching, " * ("batching" in settings) + describe_batching(settings) + padded


def length_of(config: ModelConfig, shapes: Mapping[str, Sequence[int] | None]) -> int:
    """The most positions that the variable axes of any input hold. It is 0 if none varies."""
    return max(
        (
            math.prod(size for size, dim in zip(shape, tensor.dims, strict=False) if dim == -1)
            for tensor in config.input
            if -1 in tensor.dims and (shape := shapes.get(tensor.name))
        ),
        default=0,
    )


@dataclass(frozen=True)
class BaseConfig:
    """The config that predictions start from. `complete` finishes a text as a load would."""

    text: str
    complete: Callable[[str], ConfigVariant]
    steps: Mapping[str, "BaseConfig"] = field(default_factory=dict)  # an ensemble's, by model
    streams: bool = False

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
        """The variant that `configure(**settings)` would serve, with what `simulate` adds."""
        given = {name: value for name, value in settings.items() if value is not None}
        if self.steps:
            return self._with_steps_changed(given)
        if "steps" in given:
            raise RequestError("steps is for an ensemble; give this model's settings directly")
        pad_to = given.pop("pad_to", None)
        batching = given.pop("batching", None)
        if unknown := settings.keys() - {*SETTINGS, *_ADDED, "steps"}:
            raise RequestError(
                f"there is no setting {min(unknown)!r}; the settings are {', '.join(SETTINGS)}"
            )
        if self.streams or batching is not None:
            variant = self._streaming(batching, given)
        else:
            variant = self.complete(edit_batching(self.text, **given))
        delay = variant.config.dynamic_batching.max_queue_delay_microseconds
        whole_number("max_queue_delay_microseconds", delay, 0, _MAX_DELAY_US)
        return variant if pad_to is None else _padded(variant, pad_to)

    def _streaming(self, batching: object, given: dict[str, Any]) -> ConfigVariant:
        """The delay and the preferred sizes are those of a static batch."""
        if batching not in (None, STATIC, CONTINUOUS):
            raise RequestError(f"batching is {STATIC!r} or {CONTINUOUS!r}, not {batching!r}")
        served = CONTINUOUS if parse(self.text).sequence_batching.iterative_sequence else STATIC
        batching = batching or served
        static = batching == served == STATIC
        waiting = {name: given.pop(name) for name in _WAITING if name in given and not static}
        variant = replace(self.complete(edit_batching(self.text, **given)), streams=True)
        if batching == served:
            return replace(variant, supposed=not self.streams)
        config = copy_of(variant.config)
        if batching == CONTINUOUS:
            config.sequence_batching.iterative_sequence = True
        else:
            config.dynamic_batching.SetInParent()
        text = edit_batching(to_text(config), **(waiting if batching == STATIC else {}))
        return replace(variant, text=text, config=with_defaults(parse(text)), supposed=True)

    def _with_steps_changed(self, given: dict[str, Any]) -> ConfigVariant:
        steps, names = given.pop("steps", {}), ", ".join(self.steps)
        if given:
            name, value = next(iter(given.items()))
            raise RequestError(
                f"an ensemble has no {name} of its own. Give it for one of its models ({names}), "
                f"as in steps={ ({next(iter(self.steps)): {name: value}}) }"
            )
        if unknown := steps.keys() - self.steps.keys():
            raise RequestError(f"no step uses a model {min(unknown)!r}; the models are {names}")
        if any(each.get("batching") for each in steps.values()):
            raise RequestError("batching is for a model that streams, not for an ensemble's step")
        changed = {name: each.changed(steps.get(name, {})) for name, each in self.steps.items()}
        return replace(self.complete(self.text), steps=changed)


def _padded(variant: ConfigVariant, pad_to: object) -> ConfigVariant:
    config = variant.config
    if variant.streams:
        raise RequestError("pad_to is not simulated for a model that streams; leave it out")
    if not (config.max_batch_size and any(-1 in tensor.dims for tensor in config.input)):
        raise RequestError(
            f"'{config.name}' has nothing to pad: that needs a batch axis and an input of "
            "variable length. Leave out pad_to"
        )
    if isinstance(pad_to, str) and pad_to == LONGEST:
        return replace(variant, pad_to=0)
    length = whole_number(f"pad_to, unless it is {LONGEST!r},", pad_to, 1, _MAX_LENGTH)
    return replace(variant, pad_to=length)


@dataclass(frozen=True)
class Workload:
    traffic: Traffic
    request_specs: Sequence[RequestSpec]  # sent in turn
    requests: int | None = None  # how many to simulate
    output_lengths: Sequence[int] = ()  # if they are given, and not those of the model's inputs
    usual: int = USUAL_REQUESTS

    def streaming(self, counted: Sequence[RequestSpec]) -> "Workload":
        """With each request's length that of its output: the given ones, or else the counted."""
        specs, lengths = self.request_specs, self.output_lengths
        if lengths:  # each comes equally often, in an order that sorts no long ones together
            drawn = list(lengths) * math.ceil(max(len(specs), 1000) / len(lengths))
            random.Random(self.traffic.seed).shuffle(drawn)
            counted = [(*spec[:3], n) for spec, n in zip(itertools.cycle(specs), drawn)]
        mean = sum(spec[3] for spec in counted) / len(counted)
        usual = min(max(int(_USUAL_RESPONSES / mean), _LEAST_STREAMS), USUAL_REQUESTS)
        return replace(self, request_specs=counted, usual=usual)

    def count(self) -> int:
        traffic = self.traffic
        if isinstance(traffic.arrivals, tuple):
            return len(traffic.arrivals)
        clients, usual = traffic.concurrency or 0, self.usual
        if clients:  # they have no random arrivals to even out
            usual = min(usual, max(_CLOSED_REQUESTS, 100 * clients))
        return max(self.requests or usual, 6 * clients)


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
    steps: Mapping[str, Mapping[str, Any]] | None = None,
    output_lengths: int | Iterable[int] | None = None,
    **settings: Any,
) -> Case | list[Case]:
    """Check the arguments of `simulate`. If any holds several values, list each combination."""
    if unknown := settings.keys() - {*SETTINGS, *_ADDED}:
        raise RequestError(
            f"simulate has no option {min(unknown)!r}; it takes concurrency, rate, arrivals, "
            f"seed, requests, output_lengths, {', '.join((*SETTINGS, *_ADDED))}"
        )
    lengths = () if output_lengths is None else _output_lengths(output_lengths)
    if not base_config.streams and settings.get("batching") is None and lengths:
        settings["batching"] = CONTINUOUS
    if not base_config.streams and settings.get("batching") is not None and not lengths:
        raise RequestError(
            "batching compares ways to stream, so it needs output_lengths, such as [4, 4, 60]"
        )
    if steps is not None and not (isinstance(steps, Mapping) and is_by_step(steps)):
        raise RequestError(
            "steps holds a dict of settings for each model to change, such as "
            "{'encoder': {'instance_count': 2}}"
        )
    own = {"concurrency": concurrency, "rate": rate, **settings}
    groups: dict[str | None, Mapping[str, Any]] = {None: own}
    groups.update((steps or {}).items())
    given = {
        (step, name): _listed(name, value)
        for step, group in groups.items()
        for name, value in group.items()
    }
    swept = {key: value for key, value in given.items() if _is_sweep(key[1], value)}
    if math.prod(map(len, swept.values())) > MOST_PREDICTIONS:
        raise RequestError(f"those lists make more than {MOST_PREDICTIONS} combinations")
    if requests is not None:
        requests = whole_number("requests", requests, 100, MOST_REQUESTS)
    if isinstance(arrivals, Recording):
        arrivals, request_specs = _recorded(arrivals, base_config, request_specs)
    elif not isinstance(arrivals, str) and isinstance(arrivals, Iterable):
        arrivals = Traffic._of(arrivals=arrivals).arrivals  # an iterator can be read only once
    cases = []
    for values in itertools.product(*swept.values()):
        chosen = given | dict(zip(swept, values, strict=True))
        case = {name: chosen[None, name] for name in groups[None]}
        if steps:
            case["steps"] = {step: {n: chosen[step, n] for n in steps[step]} for step in steps}
        traffic = traffic_of(case.pop("concurrency"), case.pop("rate"), arrivals, seed)
        cases.append(
            (base_config.changed(case), Workload(traffic, request_specs, requests, lengths))
        )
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


def _output_lengths(given: int | Iterable[int]) -> tuple[int, ...]:
    values = itertools.islice(given, MOST_REQUESTS) if isinstance(given, Iterable) else [given]
    lengths = tuple(whole_number("an output length", n, 1, MAX_OUTPUT_LENGTH) for n in values)
    if not lengths:
        raise RequestError("output_lengths is empty; give the number of responses of some requests")
    return lengths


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


def _recorded(
    recording: Recording, base_config: BaseConfig, measured: Sequence[RequestSpec]
) -> tuple[list[float], list[RequestSpec]]:
    if not len(recording):
        raise RequestError("this recording has no requests to replay")
    columns = recording._whole_requests
    order = columns.received.argsort(kind="stable")
    shapes = [recording._shapes[index] for index in columns.shape[order].tolist()]
    config = base_config.changed({}).config
    known = {shape: length_of(config, dict(shape)) for shape in set(shapes)}
    # A recording has no length for a ragged input or for text, so those of the inputs stand in.
    lengths = [known[shape] or spec[3] for shape, spec in zip(shapes, itertools.cycle(measured))]
    request_specs = zip(
        columns.rows[order].tolist(), shapes, columns.priority[order].tolist(), lengths, strict=True
    )
    return ((columns.received[order] - columns.received.min()) / 1e9).tolist(), list(request_specs)
