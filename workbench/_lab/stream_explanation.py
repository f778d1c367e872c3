"""Explains traffic whose requests outlast one batch, or have several responses."""

import numpy as np

from workbench._lab.explanation import Insight, Weighed
from workbench._lab.figures import counted, duration, short
from workbench._lab.trace_window import TraceWindow

_LONG = 2  # times the length of the short answers
_CONTINUOUS = (
    "Continuous batching lets a request join at the next iteration: write a model.py that makes "
    "one step of each request in a call, and set iterative_sequence: true."
)


class StreamWindow:
    """The requests that began and ended in a window, each from its arrival to its last response."""

    def __init__(self, window: TraceWindow) -> None:
        recording = window.recording
        assert recording._streams
        self.window = window
        turns, spans, responses = recording._streams
        in_window = window.chosen[recording._requests.batch]
        self._turns = turns.request[in_window]
        everyone = len(spans.ended)
        iterations = np.bincount(self._turns, minlength=everyone)
        whole = (
            (iterations > 0) & (spans.ended > 0) & (spans.started >= window.batches.started.min())
        )
        self.iterates = bool(iterations.max() > 1)
        self.count = int(whole.sum())
        self._first, self._last = recording._streams.first_and_last()
        self.received, self.queued, self.started = (column[whole] for column in spans[:3])
        self.first, self.last = self._first[whole], self._last[whole]
        self.responses = np.bincount(responses.request, minlength=everyone)[whole]
        self.lengths = np.maximum(self.responses, iterations[whole])

    @property
    def latency(self) -> float:
        return max(float((self.last - self.received).mean()), 1.0)

    def idle_share(self) -> float:
        """The share of the batches' places that held a request which had had its last response."""
        batches, own = self.window.batches, self.window.requests.batch
        last, started, ended = self._last[self._turns], batches.started[own], batches.ended[own]
        idle = np.where(last > 0, np.clip(ended - last, 0, ended - started), 0)
        return float(idle.sum() / max((ended - started).sum(), 1))


def weighed_stream_insights(streams: StreamWindow) -> list[tuple[float, Insight]]:
    waiting = _short_behind_long(streams) or _waiting_for_a_place(streams)
    idle = _idle_places(streams, advice="" if waiting else _CONTINUOUS)  # it is given once
    return [found for found in (waiting, idle) if found]


def stream_breakdown(streams: StreamWindow) -> Insight:
    window, times = streams.window, (streams.received, streams.queued, streams.started)
    steps = np.diff([*times, streams.first, streams.last], axis=0).mean(axis=1)
    decode, queue, first, rest = map(duration, np.maximum(steps, 0))
    text = (
        f"A request spent {duration(streams.latency)} in the server on average, up to its last "
        f"response: {decode} decoding, {queue} in the queue, {first} running until its first "
        f"response and {rest} streaming the rest. It got "
        f"{counted(streams.responses.mean(), 'response')}"
    )
    if gaps := np.maximum(streams.responses - 1, 0).sum():
        text += f", {duration((streams.last - streams.first).sum() / gaps)} apart"
    text += "."
    if streams.iterates:
        places = window.recording._periods[window.recording._formed_in.max()].slots
        took = (window.batches.ended - window.batches.started).mean()
        text += (
            f" An iteration took {duration(took)} and ran "
            f"{counted(window.sizes.mean(), 'request')}, on an instance of "
            f"{counted(places, 'place')}."
        )
    return Insight("breakdown", "Where the time goes", text)


def _more_places(streams: StreamWindow) -> str:
    if streams.iterates:
        return (
            "Every place was taken. Raise max_batch_size, and max_candidate_sequences if it is "
            "set, or add an instance."
        )
    if streams.window.recording._backend == "function":
        return f"Each instance runs one stream at a time, so add instances. {_CONTINUOUS}"
    return _CONTINUOUS


def _short_behind_long(streams: StreamWindow) -> Weighed:
    lengths = streams.lengths
    is_short = lengths <= np.percentile(lengths, 25, method="lower")
    is_long = lengths >= _LONG * max(lengths[is_short].max(), 1)
    ran, waited = streams.last - streams.started, streams.started - streams.queued
    if not is_long.any() or waited[is_short].mean() < ran[is_short].mean():
        return None
    if (share := ran[is_long].sum() / max(ran.sum(), 1)) < 0.5:
        return None
    unit = "response" if streams.responses.max() > 1 else "iteration"
    text = (
        f"The shortest answers, of {counted(lengths[is_short].mean(), unit)}, ran for "
        f"{duration(ran[is_short].mean())} but first waited {duration(waited[is_short].mean())}. "
        f"Long ones, of {short(lengths[is_long].mean())} on average, were {is_long.mean():.0%} of "
        f"the requests and {share:.0%} of the running time."
    )
    title = "Short answers wait behind long ones"
    return 2, Insight("short_behind_long", title, text, _more_places(streams))


def _waiting_for_a_place(streams: StreamWindow) -> Weighed:
    waited = float((streams.started - streams.queued).mean())
    until_first = max(float((streams.first - streams.received).mean()), 1.0)
    # With no others ahead of it, a request waited only for the queue delay.
    if waited < 0.5 * until_first or waited < 2 * streams.window.settings.delay_ns:
        return None
    order = np.argsort(streams.queued)
    busy_until = np.maximum.accumulate(streams.last[order])
    if (busy_until[:-1] > streams.queued[order][1:]).mean() < 0.5 or waited < 0.1 * streams.latency:
        return None
    text = (
        f"A request waited {duration(waited)} for earlier streams to end, which was "
        f"{waited / until_first:.0%} of the time to its first response."
    )
    title = "Requests wait for other streams"
    return 0.5 + waited / streams.latency, Insight(
        "stream_queue", title, text, _more_places(streams)
    )


def _idle_places(streams: StreamWindow, advice: str) -> Weighed:
    if (
        streams.iterates
        or streams.window.sizes.mean() < 1.5
        or (idle := streams.idle_share()) < 0.25
    ):
        return None
    text = (
        "A batch ran until its longest answer was done, and no request could join it. The places "
        f"of those that had finished stood idle for {idle:.0%} of the batches' time."
    )
    return idle, Insight("idle_places", "Finished answers leave idle places", text, advice)
