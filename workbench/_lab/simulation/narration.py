"""Sentences on what the batcher just did."""

from collections.abc import Callable, Sequence

from workbench._lab.simulation.engine import Visit
from workbench._server.scheduling import NEVER, Batch, Batcher, BatchSettings, Reason

_BECAUSE = {
    Reason.FULL: "no more fit under max_batch_size {limit}",
    Reason.PREFERRED: "the batch had reached a preferred size",
    Reason.DELAY: "the oldest had waited out the delay of {delay}",
    Reason.NO_DELAY: "it was idle and the config allows no waiting",
    Reason.SHAPES: "the next request has another shape",
    Reason.INSTANCE_FREE: "it came free, and the batch had been growing until then",
    Reason.UNBATCHED: "without dynamic batching each request runs alone",
}


def milliseconds(ns: int) -> str:
    return f"{ns / 1e6:,.3f}".rstrip("0").rstrip(".") + " ms"


def named(numbers: Sequence[int]) -> str:
    if len(numbers) == 1:
        return f"request {numbers[0]}"
    if len(numbers) > 2 and list(numbers) == list(range(numbers[0], numbers[-1] + 1)):
        return f"requests {numbers[0]} to {numbers[-1]}"
    return f"requests {', '.join(map(str, numbers[:-1]))} and {numbers[-1]}"


def batch_started(batch: Batch[Visit], taken: str, settings: BatchSettings) -> str:
    because = _BECAUSE[batch.reason].format(
        limit=settings.max_batch_size, delay=milliseconds(settings.delay_ns)
    )
    if batch.merged:
        because = f"it came free, and {batch.merged + 1} overdue batches in the line fit together"
    elif batch.reason is Reason.PREFERRED and batch.rows not in settings.preferred:
        because = "the next request would have passed the largest preferred size"
    return f"Instance {batch.instance} took {taken}, because {because}."


def why_waiting(policy: Batcher[Visit], name: Callable[[Sequence[Visit]], str]) -> list[str]:
    sentences = []
    if lined := [visit for batch in policy.line for visit in batch.requests]:
        last = policy.open_batch
        has_room = last is not None and last.rows < policy.settings.max_batch_size
        growing = " The last batch there can still grow." if has_room else ""
        sentences.append(f"The line holds {name(lined)} until an instance is free.{growing}")
    if not (queued := policy.queued):
        return sentences
    if policy.wake_ns < NEVER and policy.wake_ns > queued[-1].queued_ns + policy.settings.delay_ns:
        sentences.append(
            f"The batcher has not noticed {name(queued)} yet. As in Triton, it looks again when an "
            "instance comes free, when enough rows for a preferred size are queued, or within "
            "half a second."
        )
    elif policy.wake_ns < NEVER:
        rows = sum(visit.rows for visit in queued)
        larger = [size for size in sorted(policy.settings.preferred) if size > rows]
        enough = f", or until there are {larger[0]} rows" if larger and not lined else ""
        until = milliseconds(policy.wake_ns)
        sentences.append(f"The queue holds {name(queued)} until {until} on the clock{enough}.")
    else:
        blocker = "there is room in the line" if lined else "an instance is free"
        sentences.append(f"The queue holds {name(queued)} until {blocker}.")
    return sentences
