"""The latest window of a recording's traffic, and the measures that explanations use."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from workbench._lab.recording import REASON_CODES, Batches, Column, Recording, Requests
from workbench._server.scheduling import Reason
from workbench._triton.tensors import Array

_PAUSE_NS = 1_000_000_000  # a window starts after a silence this long
_ENOUGH_REQUESTS = 20  # a silence counts only if this many requests came after it
_ENOUGH_BATCHES = 4  # of one size, to trust their median time


@dataclass(frozen=True)
class BatchTime:
    """The median time of the model itself on batches of one size."""

    rows: int
    ns: float

    @property
    def per_row(self) -> float:
        return self.ns / self.rows


class TraceWindow:
    """The traffic under the last config, since the last pause. Times are nanoseconds."""

    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        requests, batches, periods = recording._requests, recording._batches, recording._periods
        periods = periods[: recording._formed_in.max() + 1]
        latest = recording._formed_in == len(periods) - 1
        self.settings, self.instances = periods[-1].settings, periods[-1].instances
        self.batched = periods[-1].batched
        before = batches.assigned.min()
        self._loaded = max([before, *(period.since for period in periods[1:] if period.reloaded)])
        members = recording._pipeline.members.values() if recording._pipeline else ()
        for changed in (period.since for member in members for period in member._periods[1:]):
            latest &= batches.assigned >= min(changed, batches.assigned[latest].max())
        arrivals = np.sort(requests.received[latest[requests.batch]])
        after_pause = np.flatnonzero(np.diff(arrivals) > _PAUSE_NS) + 1
        after_pause = after_pause[len(arrivals) - after_pause >= _ENOUGH_REQUESTS]
        chosen = latest & (batches.assigned >= arrivals[after_pause].max(initial=before))
        self.chosen = chosen  # for each of the recording's batches, whether it is in the window
        self.batches = Batches(*(column[chosen] for column in batches))
        self.sizes = recording._sizes()[chosen]
        own = Requests(*(column[chosen[requests.batch]] for column in requests))
        self.requests = own._replace(batch=(np.cumsum(chosen) - 1)[own.batch])
        self.count = len(own.batch)

        started, ended = batches.started[own.batch], batches.ended[own.batch]
        self.decode = float((own.queued - own.received).mean())
        self.queue = float((started - own.queued).mean())
        self.compute = float((ended - started).mean())
        self.reply = float((own.replied - ended).mean())
        self.latency = max(self.decode + self.queue + self.compute + self.reply, 1.0)
        self.span = max(int(own.replied.max() - own.received.min()), 1)
        self.throughput = self.count / self.span * 1e9

    def share(self, *reasons: str) -> float:
        """The share of the batches that left for one of these reasons."""
        return float(self.left_for(*reasons).mean())

    def left_for(self, *reasons: str) -> NDArray[np.bool_]:
        return np.isin(self.batches.reason, [REASON_CODES[each] for each in reasons])

    @cached_property
    def busy(self) -> float:
        """The share of the instances' time in which they held a batch."""
        held = (self.batches.released - self.batches.assigned).sum()
        lanes = max(self.instances, len(np.unique(self.batches.instance)))
        return min(1.0, float(held / self.span / lanes))

    @cached_property
    def others_present(self) -> Column:
        """For each request, how many others were in the server when it came."""
        received = np.sort(self.requests.received)
        gone = np.searchsorted(np.sort(self.requests.replied), received, "right")
        others_present: Column = np.maximum(np.arange(self.count) - gone, 0)
        return others_present

    @cached_property
    def left_behind(self) -> Column:
        """For each batch, how many requests were still waiting once it had left."""
        assigned = self.batches.assigned
        came = np.searchsorted(np.sort(self.requests.queued), assigned, "right")
        left = np.searchsorted(np.sort(assigned[self.requests.batch]), assigned, "right")
        return came - left

    @cached_property
    def _last_replies(self) -> Column:
        last = self.batches.ended.copy()
        np.maximum.at(last, self.requests.batch, self.requests.replied)
        return last

    def handling_at(self, percentile: float) -> float:
        """A percentile of the time to decode one request and encode its reply.

        Requests that come together are decoded in turn and then queued, so each one's decoding ends
        when the next begins. Likewise a batch's replies share the time until its last.
        """
        order = np.argsort(self.requests.received)
        received, queued = self.requests.received[order], self.requests.queued[order]
        decoding = np.minimum(queued, np.append(received[1:], queued[-1])) - received
        encoding = (self._last_replies - self.batches.ended) / self.sizes
        return float(np.percentile(decoding, percentile) + np.percentile(encoding, percentile))

    @cached_property
    def handling(self) -> float:
        """The usual time to decode one request and encode its reply.

        Under load, replies also wait for those of other batches, so it is capped by the time in
        which any request was being decoded or answered.
        """
        starts = np.concatenate([self.requests.received, self.batches.ended])
        ends = np.concatenate([self.requests.queued, self._last_replies])
        return min(self.handling_at(50), _covered(starts, ends) / self.count)

    @cached_property
    def delay_share(self) -> float:
        """The share of a request's time that it spent in a batch that the delay held back."""
        requests = self.requests
        waited = self.batches.assigned[requests.batch] - requests.queued
        delayed = (self.left_for(Reason.DELAY) | self.filled_while_idle)[requests.batch]
        return float((np.minimum(waited, self.settings.delay_ns) * delayed).mean() / self.latency)

    @cached_property
    def filled_while_idle(self) -> NDArray[np.bool_]:
        """For each batch, whether an instance stood idle until it reached its size."""
        waited_for_instance = np.isin(self.batches.assigned, self.recording._batches.released)
        return self.left_for(Reason.FULL, Reason.PREFERRED) & ~waited_for_instance

    @cached_property
    def batches_of_one_shape(self) -> int:
        """How many batches there would be if each had taken the next ones that were waiting."""
        batches, limit = self.batches, self.settings.max_batch_size
        complete = np.zeros(len(batches.rows), np.int64)
        np.maximum.at(complete, self.requests.batch, self.requests.queued)
        columns = np.array([batches.assigned, complete, batches.rows])
        count = held = left = 0
        for assigned, queued, rows in columns.T[np.argsort(batches.assigned)].tolist():
            if not count or queued > left or held + rows > limit:
                count, held, left = count + 1, 0, assigned
            held += rows
        return count

    @cached_property
    def model_time(self) -> float:
        """The median of a batch's time divided by its number of requests."""
        return float(np.median((self.batches.ended - self.batches.started) / self.sizes))

    @cached_property
    def timings(self) -> tuple[list[BatchTime], list[BatchTime]]:
        """By size, the batches that ran alone and those that ran beside another.

        Any batch since the model was loaded counts, if it has this window's commonest shape.
        """
        requests, batches = self.recording._requests, self.recording._batches
        shapes = np.zeros(len(batches.rows), np.int64)
        shapes[requests.batch] = requests.shape
        usual = np.bincount(self.requests.shape).argmax()
        alike = (batches.assigned >= self._loaded) & (shapes == usual)
        overlap = _overlap(batches.executing, batches.splitting)
        took = batches.splitting - batches.executing
        alone, beside = alike & (overlap < 0.1), alike & (overlap > 0.6)
        rows = batches.rows
        return _medians(rows[alone], took[alone]), _medians(rows[beside], took[beside])

    @cached_property
    def cost_range(self) -> tuple[BatchTime, BatchTime] | None:
        """The smallest and largest batch sizes timed alike, if one is at least twice the other."""
        ranges = [(each[0], each[-1]) for each in self.timings if each]
        ranges = [(small, large) for small, large in ranges if large.rows >= 2 * small.rows]
        # More rows never take much less time. If they seem to, the two ran in different conditions.
        ranges = [(small, large) for small, large in ranges if large.ns >= 0.8 * small.ns]
        return max(ranges, key=lambda pair: pair[1].rows / pair[0].rows, default=None)

    @cached_property
    def contention(self) -> tuple[BatchTime, BatchTime] | None:
        """The times of one batch size alone and beside another batch, for the median slowdown."""
        alone, beside = ({each.rows: each for each in timings} for timings in self.timings)
        pairs = [(alone[rows], beside[rows]) for rows in alone if rows in beside]
        if not pairs or len(np.unique(self.batches.instance)) < 2:
            return None
        return sorted(pairs, key=lambda pair: pair[1].ns / pair[0].ns)[(len(pairs) - 1) // 2]


def _medians(rows: Column, took: Column) -> list[BatchTime]:
    sizes, counts = np.unique(rows, return_counts=True)
    return [
        BatchTime(int(size), max(float(np.median(took[rows == size])), 1.0))
        for size in sizes[(counts >= _ENOUGH_BATCHES) & (sizes > 0)]
    ]


def _covered(starts: Column, ends: Column) -> int:
    """The time that is inside at least one interval."""
    order = np.argsort(starts)
    starts, reached = starts[order], np.maximum.accumulate(ends[order])
    return int(reached[-1] - starts[0] - np.maximum(starts[1:] - reached[:-1], 0).sum())


def _overlap(starts: Column, ends: Column) -> Array:
    """For each interval, how many others ran during it, on average."""
    times = np.concatenate([starts, ends])
    order = np.argsort(times, kind="stable")
    running = np.cumsum(np.where(order < len(starts), 1, -1))
    area = np.empty(len(times))
    area[order] = np.concatenate([[0], np.cumsum(running[:-1] * np.diff(times[order]))])
    overlap: Array = (area[len(starts) :] - area[: len(starts)]) / np.maximum(ends - starts, 1) - 1
    return overlap
