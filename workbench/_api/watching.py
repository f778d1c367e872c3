"""What views know of a model on another server. They ask often, so answers are kept a moment."""

import math
import threading
import time
from collections import Counter, deque
from dataclasses import dataclass
from numbers import Real
from typing import Any

from workbench._base.errors import RequestError, UnavailableError, WorkbenchError
from workbench._lab.load.statistics import gains
from workbench._lab.run_history import Shelf
from workbench._server import Activity
from workbench._triton.client import Client
from workbench._triton.client.description import Description, describe
from workbench._triton.config import ModelConfig, schema
from workbench._triton.config.contract import Contract

Json = dict[str, Any]
_DESCRIPTION_SECONDS = 2
_READING_SECONDS = 0.4
_KEPT_SECONDS, _KEPT_READINGS = 600, 1500
_WINDOW_SECONDS = 0.25  # as for a model served here
_STEPS = ("compute_input", "compute_infer", "compute_output")
_UNKNOWN = ("p50_ms", "p95_ms", "p99_ms", "mean_ms", "queue_ms", "compute_ms", "mean_batch_size")
_WENT_BACK = (
    "the statistics went back: the model was reloaded, a replica ended, or each of several "
    "replicas answers with its own"
)


@dataclass(frozen=True)
class _Stretch:
    """Between two readings of the statistics."""

    start: float
    end: float
    gained: Counter[str | int] | None  # None if a counter fell

    def figures(self) -> Json:
        gained = self.gained or Counter()
        if not (requests := gained["requests"]):
            return {}
        return {
            "throughput": requests / (self.end - self.start),
            "mean_ms": gained["success"] / requests / 1e6,
            "queue_ms": gained["queue"] / requests / 1e6,
            "compute_ms": sum(gained[step] for step in _STEPS) / requests / 1e6,
            "mean_batch_size": gained["rows"] / gained["batches"] if gained["batches"] else None,
        }


class Watch:
    """Shared by every handle on the model. `client` should give up soon."""

    def __init__(self, client: Client, name: str) -> None:
        self.shelf = Shelf()
        self._client, self._name = client, name
        self._lock = threading.Lock()
        self._described: tuple[float, Description] = (-math.inf, Description())
        self._reading: tuple[float, Json] | None = None
        self._stretches: deque[_Stretch] = deque(maxlen=_KEPT_READINGS)

    def description(self) -> Description:
        with self._lock:
            if time.monotonic() - self._described[0] > _DESCRIPTION_SECONDS:
                try:
                    description = describe(self._client, self._name, None)
                except WorkbenchError as error:
                    description = Description(problem=str(error))
                self._described = time.monotonic(), description
            return self._described[1]

    def activity(self, seconds: float) -> Activity:
        with self._lock:
            end = self._read()
            start = end - min(seconds, _KEPT_SECONDS)
            stretches = [each for each in self._stretches if each.end > start]
        idle = {"throughput": 0, **dict.fromkeys(_UNKNOWN)}
        first, last = (int(at / _WINDOW_SECONDS) + 1 for at in (start, end))
        windows = {n: {"time": n * _WINDOW_SECONDS, **idle} for n in range(first, last)}
        sizes: Counter[int] = Counter()
        for stretch in stretches:
            figures = stretch.figures()
            for n in range(max(first, int(stretch.start / _WINDOW_SECONDS) + 1), last):
                if n * _WINDOW_SECONDS > stretch.end:
                    break
                windows[n] |= figures
            sizes.update({k: n for k, n in (stretch.gained or {}).items() if isinstance(k, int)})
        changes = [{"time": s.end, "summary": _WENT_BACK} for s in stretches if s.gained is None]
        return Activity(list(windows.values()), dict(sorted(sizes.items())), changes)

    def _read(self) -> float:
        """Gives the time of the latest reading."""
        began = time.time()
        if self._reading and began - self._reading[0] < _READING_SECONDS:
            return self._reading[0]
        try:
            statistics = self._client.statistics(self._name)
        except UnavailableError:
            if self._reading:  # a busy server; the next reading covers the gap
                return self._reading[0]
            raise
        except WorkbenchError as error:
            raise UnavailableError(
                f"the server gives no statistics for '{self._name}' ({error}); "
                "benchmark() measures it from this side"
            ) from None
        now = (began + time.time()) / 2
        if self._reading:
            then, before = self._reading
            self._stretches.append(_Stretch(then, now, gains(before, statistics)))
        self._reading = now, statistics
        return now


def contract_of(name: str, description: Description) -> Contract:
    """From the metadata, which every server has, and what the config adds if there is one."""
    metadata, served = description.metadata, description.config
    shapes = [tensor["shape"] for tensor in metadata.get("inputs") or []]
    looks_batched = all(len(shape) > 1 and shape[0] == -1 for shape in shapes)
    config = ModelConfig(name=name, max_batch_size=int(served.get("max_batch_size", looks_batched)))
    config.backend = served.get("backend", "")
    optional = {spec.name for spec in description.inputs if spec.optional}
    for tensors, key in ((config.input, "inputs"), (config.output, "outputs")):
        for tensor in metadata.get(key) or []:
            data_type = schema.DataType.Value(
                "TYPE_" + tensor["datatype"].replace("BYTES", "STRING")
            )
            dims = tensor["shape"][config.max_batch_size > 0 :]
            tensors.add(name=tensor["name"], data_type=data_type, dims=dims)
    for tensor in config.input:
        tensor.optional = tensor.name in optional
    return Contract(config)


def checked_seconds(seconds: object) -> float:
    if not (isinstance(seconds, Real) and float(seconds) > 0):
        raise RequestError(f"seconds must be more than 0, got {seconds!r}")
    return float(seconds)
