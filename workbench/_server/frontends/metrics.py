"""Prometheus metrics under Triton's names, and two histograms that Triton lacks."""

import re
from collections.abc import Iterator, Sequence
from itertools import accumulate

import psutil
from prometheus_client import Metric, generate_latest

from workbench._base import gpus
from workbench._server.runtime.model_version import ServedVersion
from workbench._server.runtime.runtime import Runtime
from workbench._server.telemetry import LATENCY_BOUNDS_NS, STEPS, Totals

_FAILURE_REASONS = ("REJECTED", "CANCELED", "BACKEND", "OTHER")
_BATCH_BOUNDS = [2**power for power in range(11)]
_METRICS = {
    "nv_inference_request_success": ("counter", "Requests answered"),
    "nv_inference_request_failure": ("counter", "Accepted requests that failed"),
    "nv_inference_count": ("counter", "Rows computed"),
    "nv_inference_exec_count": ("counter", "Batches run"),
    "nv_inference_request_duration_us": ("counter", "Time from arrival to answer, summed"),
    "nv_inference_queue_duration_us": ("counter", "Time spent queued, summed"),
    "nv_inference_compute_input_duration_us": ("counter", "Time gathering inputs, summed"),
    "nv_inference_compute_infer_duration_us": ("counter", "Time in the model, summed"),
    "nv_inference_compute_output_duration_us": ("counter", "Time splitting outputs, summed"),
    "nv_cache_num_hits_per_model": ("counter", "Requests answered from the cache"),
    "nv_cache_num_misses_per_model": ("counter", "Requests not found in the cache"),
    "nv_cache_hit_duration_per_model": ("counter", "Microseconds spent on cache hits"),
    "nv_cache_miss_duration_per_model": ("counter", "Microseconds spent on cache misses"),
    "nv_inference_pending_request_count": ("gauge", "Requests accepted and not yet running"),
    "nv_model_load_duration_secs": ("gauge", "How long the model took to load"),
    "nv_cpu_utilization": ("gauge", "Share of the CPU in use since the last scrape, 0 to 1"),
    "nv_cpu_memory_total_bytes": ("gauge", "The machine's memory"),
    "nv_cpu_memory_used_bytes": ("gauge", "The machine's memory in use"),
    "nv_gpu_utilization": ("gauge", "Share of the time in which the GPU was working, 0 to 1"),
    "nv_gpu_memory_total_bytes": ("gauge", "The GPU's memory"),
    "nv_gpu_memory_used_bytes": ("gauge", "The GPU's memory in use, by any process"),
    "nv_gpu_power_usage": ("gauge", "The GPU's power, in watts"),
    "nv_gpu_power_limit": ("gauge", "The GPU's power limit, in watts"),
    "nv_energy_consumption": ("counter", "Joules that the GPU has used since the first scrape"),
    "workbench_batch_size": ("histogram", "Rows in each batch"),
    "workbench_request_duration_seconds": ("histogram", "Time from arrival to answer"),
}
_COUNTER_HEAD = re.compile(rb"(?m)^# HELP (\S+)_total (.*)\n# TYPE \1_total counter$")
Labels = dict[str, str]
Samples = Iterator[tuple[str, str, Labels, float]]  # metric, suffix, labels and value


class Metrics:
    def __init__(self, runtime: Runtime, cpu: bool, gpus: bool) -> None:
        self._runtime, self._cpu, self._gpus = runtime, cpu, gpus
        self._first_joules: dict[str, float] = {}

    def render(self) -> bytes:
        # The library gives every counter the suffix _total, which Triton's names do not have.
        return _COUNTER_HEAD.sub(rb"# HELP \1 \2\n# TYPE \1 counter", generate_latest(self))

    def collect(self) -> Iterator[Metric]:
        metrics: dict[str, Metric] = {}
        for name, suffix, labels, value in self._samples():
            if name not in metrics:
                kind, meaning = _METRICS[name]
                metrics[name] = Metric(name, meaning, kind)
            metrics[name].add_sample(name + suffix, labels, value)
        yield from metrics.values()
        for backend in self._runtime.backends:
            yield from backend.metrics()

    def _samples(self) -> Samples:
        for entry in self._runtime.serving():
            for served in entry.served.values():
                yield from _model_samples(served)
        if self._cpu:
            memory = psutil.virtual_memory()
            yield "nv_cpu_utilization", "", {}, psutil.cpu_percent() / 100
            yield "nv_cpu_memory_total_bytes", "", {}, memory.total
            yield "nv_cpu_memory_used_bytes", "", {}, memory.total - memory.available
        for gpu in gpus.readings() if self._gpus else ():
            yield from self._gpu_samples(gpu)

    def _gpu_samples(self, gpu: gpus.Reading) -> Samples:
        joules = gpu.joules and gpu.joules - self._first_joules.setdefault(gpu.uuid, gpu.joules)
        values = {
            "nv_gpu_utilization": gpu.utilization,
            "nv_gpu_memory_total_bytes": gpu.memory_total,
            "nv_gpu_memory_used_bytes": gpu.memory_used,
            "nv_gpu_power_usage": gpu.watts,
            "nv_gpu_power_limit": gpu.watts_limit,
            "nv_energy_consumption": joules,
        }
        for name, value in values.items():
            if value is not None:
                yield name, "", {"gpu_uuid": gpu.uuid}, value


def _model_samples(served: ServedVersion) -> Samples:
    config, totals = served.config, served.statistics.totals()
    labels = {"model": config.name, "version": str(served.version)}
    for tag, value in config.metric_tags.items():
        # Prometheus refuses a whole page over a name that starts with __, or that comes twice.
        labels["_" + re.sub(r"\W", "_", tag, flags=re.ASCII).lstrip("_")] = value
    for name, value in _plain_values(served, totals).items():
        yield name, "", labels, value
    for reason in _FAILURE_REASONS:
        yield (
            "nv_inference_request_failure",
            "",
            labels | {"reason": reason},
            totals.failures[reason],
        )
    sizes = {size: row[0] for size, row in totals.batches.items()}
    yield from _histogram(
        "workbench_batch_size",
        labels,
        _BATCH_BOUNDS,
        [sum(n for size, n in sizes.items() if size <= bound) for bound in _BATCH_BOUNDS],
        totals.executions,
        sum(size * count for size, count in sizes.items()),
    )
    yield from _histogram(
        "workbench_request_duration_seconds",
        labels,
        [bound / 1e9 for bound in LATENCY_BOUNDS_NS],
        list(accumulate(totals.latencies[:-1])),
        totals.successes,
        totals.success_ns / 1e9,
    )


def _plain_values(served: ServedVersion, totals: Totals) -> dict[str, float]:
    values: dict[str, float] = {
        "nv_inference_request_success": totals.successes,
        "nv_inference_count": totals.rows,
        "nv_inference_exec_count": totals.executions,
        "nv_inference_request_duration_us": totals.success_ns // 1000,
        "nv_inference_queue_duration_us": totals.queue_ns // 1000,
        "nv_inference_pending_request_count": served.waiting,
        "nv_model_load_duration_secs": served.load_seconds,
    }
    for step, step_ns in zip(STEPS, totals.steps_ns, strict=True):
        values[f"nv_inference_{step}_duration_us"] = step_ns // 1000
    if served.caches:
        values |= {
            "nv_cache_num_hits_per_model": totals.cache_hits,
            "nv_cache_num_misses_per_model": totals.cache_misses,
            "nv_cache_hit_duration_per_model": totals.cache_hit_ns // 1000,
            "nv_cache_miss_duration_per_model": totals.cache_miss_ns // 1000,
        }
    return values


def _histogram(
    name: str, labels: Labels, bounds: Sequence[float], within: list[int], count: int, total: float
) -> Samples:
    for bound, number in zip([*map(str, bounds), "+Inf"], [*within, count], strict=True):
        yield name, "_bucket", labels | {"le": bound}, number
    yield name, "_count", labels, count
    yield name, "_sum", labels, total
