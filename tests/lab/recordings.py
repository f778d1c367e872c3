"""Recordings made by playing traffic through the real policy on a virtual clock."""

import heapq
from dataclasses import dataclass
from itertools import count

from workbench._lab.recording import REASON_CODES, Batches, Period, Recording, Requests
from workbench._server.scheduling import Batcher, BatchSettings

US = 1000


@dataclass(eq=False)
class Request:
    queued_ns: int
    shape_key: int = 0
    rows: int = 1
    priority: int = 0
    timeout_ns: int = 0


def flat(rows):
    """A model on which batching pays: microseconds for `rows`."""
    return 2000 + 50 * rows


def recorded(
    *,
    clients=None,
    arrivals_us=None,
    requests=200,
    cost=flat,
    widths=(3,),
    handling_us=40,
    instances=1,
    delay_us=0,
    max_batch_size=8,
    preferred=(),
    enabled=True,
    **labels,
):
    """`clients` each send again once answered; or else requests come at `arrivals_us`."""
    settings = BatchSettings(enabled, max_batch_size, preferred, delay_us * US, len(widths) > 1)
    policy, half = Batcher(settings), handling_us * US // 2
    times = [7 * n for n in range(clients)] if clients else arrivals_us
    order, numbers = count(), count()
    events = [(time * US + half, next(order), None) for time in times]
    heapq.heapify(events)
    for instance in range(instances):
        policy.release(instance, 0)
    sent, request_rows, batch_rows = len(times), [], []
    while events or policy.waiting:
        if not events or policy.wake_ns < events[0][0]:
            started = policy.advance(policy.wake_ns)
        else:
            now, _, freed = heapq.heappop(events)
            if freed is None:
                started = policy.arrive(Request(now, next(numbers) % len(widths)), now)
            else:
                started = policy.release(freed, now)
        for batch in started:
            start = batch.started_ns
            end = start + cost(batch.rows) * US
            heapq.heappush(events, (end, next(order), batch.instance))
            for place, request in enumerate(batch.requests, 1):
                queued, replied = request.queued_ns, end + place * half
                row = (queued - half, queued, replied, 1, request.shape_key, 0, len(batch_rows))
                request_rows.append(row)
                if clients and sent < requests:
                    sent += 1
                    heapq.heappush(events, (replied + 20 * US + half, next(order), None))
            facts = (batch.instance, REASON_CODES[batch.reason], batch.rows, batch.merged)
            batch_rows.append((*facts, batch.formed_ns, start, start, start, end, end, end))
    return Recording(
        labels.pop("model", "demo"),
        Requests.of(request_rows),
        Batches.of(batch_rows),
        [Period(settings, instances)],
        [f"demo_0_{number}" for number in range(instances)],
        shapes=[(("mask", (1,)), ("tokens", (width,))) for width in widths],
        **labels,
    )


def bursts(*sizes, times=6, apart_us=100_000):
    """Arrival times: groups of these sizes, each arriving at once, several times over."""
    return [n * apart_us for n, size in enumerate(sizes * times) for _ in range(size)]
