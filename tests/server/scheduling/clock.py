"""Plays arrivals through a policy on a virtual clock."""

import heapq
from dataclasses import dataclass, field
from string import ascii_lowercase

from workbench._server.scheduling import NEVER, Batch, Batcher, BatchSettings
from workbench._triton.config import parse

MS = 1_000_000


@dataclass(eq=False)
class Arrival:
    name: str
    queued_ns: int
    rows: int = 1
    shape_key: int = 1
    priority: int = 0
    timeout_ns: int = 0


@dataclass
class Outcome:
    batches: list = field(default_factory=list)
    refusals: list = field(default_factory=list)  # (name, ms, message)

    @property
    def groups(self):
        return " ".join("".join(r.name for r in batch.requests) for batch in self.batches)

    @property
    def timeline(self):
        starts = [batch.started_ns // MS for batch in self.batches]
        return " ".join(f"{g}@{ms}" for g, ms in zip(self.groups.split(), starts, strict=True))


def arrivals(text):
    """`ms[:rows[:width[:priority]]]`, separated by spaces, named a, b, c..."""
    fields = [[int(number) for number in word.split(":")] for word in text.split()]
    return [
        Arrival(name, ms * MS, *rest)
        for name, (ms, *rest) in zip(ascii_lowercase, fields, strict=False)
    ]


def batcher(block, max_batch_size=8, dims=-1):
    text = f"max_batch_size: {max_batch_size} input {{ name: 'x' dims: [{dims}] }}"
    if block is not None:
        text += f" dynamic_batching {{ {block} }}"
    return Batcher(BatchSettings.of(parse(text)))


def play(policy, requests, run_ms, instances=1):
    """`run_ms` is how long each batch takes, or a function of the batch that says so."""
    outcome, running, pending = Outcome(), [], list(reversed(requests))
    for instance in range(instances):
        policy.release(instance, 0)
    while pending or running or policy.waiting:
        next_end = running[0][0] if running else NEVER
        next_arrival = pending[-1].queued_ns if pending else NEVER
        now = min(next_end, next_arrival, policy.wake_ns, policy.expiry_ns)
        assert now < NEVER, "requests are waiting and nothing will wake them"
        if now == next_end:
            actions = policy.release(heapq.heappop(running)[1], now)
        elif now == next_arrival:
            actions = policy.arrive(pending.pop(), now)
        else:
            actions = policy.advance(now)
        for action in actions:
            if isinstance(action, Batch):
                assert action.instance not in [instance for _, instance in running]
                outcome.batches.append(action)
                took_ms = run_ms(action) if callable(run_ms) else run_ms
                heapq.heappush(running, (now + int(took_ms * MS), action.instance))
            else:
                outcome.refusals.append((action.request.name, now // MS, str(action.error)))
    return outcome
