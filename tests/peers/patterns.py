"""Seeded arrival patterns whose batches do not hang on a few milliseconds."""

import random
from dataclasses import dataclass
from itertools import accumulate
from string import ascii_lowercase

from tests.peers.repository import tensors
from tests.server.scheduling.clock import MS, Arrival, batcher, play

JITTER_MS = 40
REQUESTS = 12


@dataclass(frozen=True)
class Setup:
    preferred: tuple[int, ...]
    delay_ms: float
    run_ms: int
    dims: int
    instances: int

    @property
    def name(self):
        sizes = "-".join(map(str, self.preferred)) or "none"
        shape = "fixed" if self.dims > 0 else "free"
        return f"preferred_{sizes}_delay_{self.delay_ms}_{shape}_x{self.instances}"

    def block(self, late_ms=0):
        delay_us = int((self.delay_ms + late_ms if self.delay_ms else 0) * 1000)
        return (
            f"preferred_batch_size: {list(self.preferred)} max_queue_delay_microseconds: {delay_us}"
        )

    @property
    def config(self):
        return (
            f"max_batch_size: 8 dynamic_batching {{ {self.block()} }}\n"
            f"instance_group {{ count: {self.instances} kind: KIND_CPU }}\n"
            f'parameters {{ key: "ms" value {{ string_value: "{self.run_ms}" }} }}\n'
            + tensors("input", "x", "INT32", [self.dims])
            + tensors("output", "span", "FP64", [2])
        )


@dataclass(frozen=True)
class Pattern:
    setup: Setup
    arrivals: tuple[tuple[int, int, int], ...]  # ms, rows and width

    def batches(self, late=lambda: 0):
        """By the pure policy, with each arrival, batch and timer `late()` milliseconds late."""
        setup = self.setup
        arrivals = [
            Arrival(name, (ms + late()) * MS, rows, width)
            for name, (ms, rows, width) in zip(ascii_lowercase, self.arrivals, strict=False)
        ]
        policy = batcher(setup.block(late() if setup.delay_ms > 1 else 0), dims=setup.dims)
        outcome = play(policy, arrivals, lambda _: setup.run_ms + late(), setup.instances)
        return " ".join(sorted(outcome.groups.split()))


def steady_pattern(setup, seed):
    rng = random.Random(f"{setup.name} {seed}")
    widths = [1] if setup.dims > 0 else [1, 1, 1, 1, 2]
    while True:
        times = accumulate(rng.choices([100, 100, 100, 200, 300], k=REQUESTS - 1), initial=0)
        arrivals = [(ms, rng.choice([1, 1, 1, 2, 3]), rng.choice(widths)) for ms in times]
        pattern = Pattern(setup, tuple(arrivals))
        expected = pattern.batches()
        shaken = (pattern.batches(lambda: rng.choice([0, JITTER_MS])) for _ in range(100))
        if len(expected.split()) < REQUESTS - 1 and all(each == expected for each in shaken):
            return pattern
