"""Exact counters for one version of a model, behind Triton's statistics and metrics."""

import copy
import threading
import time
from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from workbench._server.telemetry.records import BatchRecord

STEPS = ("compute_input", "compute_infer", "compute_output")
LATENCY_BOUNDS_NS = [step * 10**power for power in range(5, 10) for step in (1, 2, 5)] + [10**10]


@dataclass(slots=True)
class Totals:
    rows: int = 0
    successes: int = 0
    success_ns: int = 0
    queue_ns: int = 0
    # Each request counts the whole time of its batch, as in Triton.
    steps_ns: list[int] = field(default_factory=lambda: [0, 0, 0])
    # For each batch size: how many ran, then their time in each step.
    batches: dict[int, list[int]] = field(default_factory=dict)
    failures: Counter[str] = field(default_factory=Counter)
    failure_ns: int = 0
    cache_hits: int = 0
    cache_hit_ns: int = 0
    cache_misses: int = 0
    cache_miss_ns: int = 0
    latencies: list[int] = field(default_factory=lambda: [0] * (len(LATENCY_BOUNDS_NS) + 1))

    @property
    def executions(self) -> int:
        return sum(count for count, *_ in self.batches.values())


class Statistics:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._totals = Totals()
        self._before_restart = Totals()
        self._last_inference = 0.0

    def record(self, batch: BatchRecord) -> None:
        started, ended, count = batch.started_ns, batch.ended_ns, len(batch.requests)
        steps = (
            batch.executing_ns - started,
            batch.splitting_ns - batch.executing_ns,
            ended - batch.splitting_ns,
        )
        with self._lock:
            totals = self._totals
            self._last_inference = time.time()
            totals.successes += count
            latencies = totals.latencies
            rows = success_ns = queue_ns = 0
            for request in batch.requests:
                rows += request.rows
                queue_ns += started - request.queued_ns
                latency = ended - request.received_ns
                success_ns += latency
                latencies[bisect_left(LATENCY_BOUNDS_NS, latency)] += 1
            totals.rows += rows
            totals.success_ns += success_ns
            totals.queue_ns += queue_ns
            sized = totals.batches.setdefault(batch.rows, [0, 0, 0, 0])
            sized[0] += 1
            for index, step_ns in enumerate(steps):
                sized[index + 1] += step_ns
                totals.steps_ns[index] += step_ns * count

    def record_failure(self, reason: str, duration_ns: int) -> None:
        with self._lock:
            self._totals.failures[reason] += 1
            self._totals.failure_ns += duration_ns

    def record_cache_hit(self, lookup_ns: int, latency_ns: int) -> None:
        with self._lock:
            totals = self._totals
            self._last_inference = time.time()
            totals.cache_hits += 1
            totals.cache_hit_ns += lookup_ns
            totals.successes += 1
            totals.success_ns += latency_ns
            totals.latencies[bisect_left(LATENCY_BOUNDS_NS, latency_ns)] += 1

    def record_cache_miss(self, lookup_ns: int) -> None:
        with self._lock:
            self._totals.cache_misses += 1
            self._totals.cache_miss_ns += lookup_ns

    def restart(self) -> None:
        """After a reload the statistics start from zero, while the metrics carry on."""
        self._before_restart = self.totals()
        self._last_inference = 0.0

    def totals(self) -> Totals:
        with self._lock:
            return copy.deepcopy(self._totals)

    def report(self) -> dict[str, Any]:
        """One entry of the protocol's `model_stats`, less the name and version."""
        now, before = self.totals(), self._before_restart
        earlier = _durations(before)
        sizes = {
            size: [a - b for a, b in zip(row, before.batches.get(size, [0] * 4), strict=True)]
            for size, row in sorted(now.batches.items())
        }
        return {
            "last_inference": int(self._last_inference * 1000),
            "inference_count": now.rows - before.rows,
            "execution_count": now.executions - before.executions,
            "inference_stats": {
                name: {"count": count - earlier[name][0], "ns": ns - earlier[name][1]}
                for name, (count, ns) in _durations(now).items()
            },
            "response_stats": {},
            "batch_stats": [
                {"batch_size": size}
                | {step: {"count": count, "ns": ns} for step, ns in zip(STEPS, times, strict=True)}
                for size, (count, *times) in sizes.items()
                if count
            ],
            "memory_usage": [],
        }


def _durations(totals: Totals) -> dict[str, tuple[int, int]]:
    computed = totals.successes - totals.cache_hits
    return {
        "success": (totals.successes, totals.success_ns),
        "fail": (totals.failures.total(), totals.failure_ns),
        "queue": (totals.successes, totals.queue_ns),
        **{step: (computed, ns) for step, ns in zip(STEPS, totals.steps_ns, strict=True)},
        "cache_hit": (totals.cache_hits, totals.cache_hit_ns),
        "cache_miss": (totals.cache_misses, totals.cache_miss_ns),
    }
