"""Says in plain sentences what shaped a recording's latest traffic.

Each rule looks for one pattern and says only what the trace shows. It also gives a weight, roughly
the share of a request's time that is at stake, and the heaviest insight comes first.
"""

import math
import textwrap
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias, overload

import numpy as np

from workbench._base.display import note, tag, to_html
from workbench._lab.figures import counted, duration, listed, short
from workbench._lab.recording import Recording
from workbench._lab.trace_window import TraceWindow
from workbench._server.scheduling import Reason
from workbench._triton.tensors import format_shape

_FEWEST_REQUESTS = 3
_LISTED_SHAPES = 6
SATURATED = 0.9  # of the instances' time
_LINEAR_POWER = 0.75  # a time that grows as this power of the rows is close to linear
_WORTHWHILE_GAIN = 1.5
_SLOWDOWN = 1.3
_SLOW_HANDLING_NS = 300_000  # more than a small binary request takes, even on a cold core
_DELAY = "max_queue_delay_microseconds"


@dataclass(frozen=True)
class Insight:
    """One finding: a `title`, the evidence as `text`, and `advice` on what to try.

    `kind` is a short fixed name for programs to test. The wording of the rest may change. In a
    pipeline, `step` names the step that it is about.
    """

    kind: str
    title: str
    text: str
    advice: str = ""
    step: str = ""


class Explanation(Sequence[Insight]):
    """A sequence of Insights from a trace, with the most important first."""

    def __init__(self, scope: str, insights: Iterable[Insight]) -> None:
        self._scope = scope
        self._insights = tuple(insights)

    @overload
    def __getitem__(self, index: int) -> Insight: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Insight]: ...
    def __getitem__(self, index: int | slice) -> Insight | Sequence[Insight]:
        return self._insights[index]

    def __len__(self) -> int:
        return len(self._insights)

    def __repr__(self) -> str:
        paragraphs = [self._scope]
        for insight in self:
            texts = [insight.text, insight.advice and f"Try: {insight.advice}"]
            lines = [f"  {line}" for text in texts for line in textwrap.wrap(text, 86)]
            paragraphs.append("\n".join([insight.title, *lines]))
        return "\n\n".join(paragraphs)

    def _repr_html_(self) -> str:
        insights = [
            note(
                "info",
                tag("b", each.title),
                each.text,
                each.advice and tag("", f"Try: {each.advice}"),
            )
            for each in self
        ]
        return to_html(tag("b", self._scope), insights)


Weighed: TypeAlias = tuple[float, Insight] | None


def explain(recording: Recording) -> Explanation:
    if not len(recording):
        text = f"{recording.model} has answered no request yet. Send some, such as by start_load()."
        return Explanation(text, [])
    window = TraceWindow(recording)
    weighed, breakdown, count = weighed_insights(window), _breakdown(window), window.count
    if recording._streams:
        from workbench._lab import stream_explanation

        streams = stream_explanation.StreamWindow(window)
        if not (count := streams.count):
            text = f"No stream to {recording.model} has run to its end yet. Wait for one to finish."
            return Explanation(text, [])
        breakdown = stream_explanation.stream_breakdown(streams)
        if count >= _FEWEST_REQUESTS:
            weighed += stream_explanation.weighed_stream_insights(streams)
    insights = [insight for _, insight in sorted(weighed, key=lambda each: -each[0])]
    if recording._pipeline:
        from workbench._lab.step_explanation import with_steps

        insights = with_steps(window, insights)
    if recording._streams or not (recording._is_ensemble and insights):
        insights.append(breakdown)
    noun = "simulated request" if recording.simulated else "request"
    scope = (
        f"From the last {counted(count, noun)} to {recording.model}, over {duration(window.span)}."
    )
    return Explanation(scope, insights)


def weighed_insights(window: TraceWindow) -> list[tuple[float, Insight]]:
    """What the rules find in one model's batches, heaviest first."""
    if window.count < _FEWEST_REQUESTS or window.recording._is_ensemble:
        return []
    # The other rules take a batch's time for the whole of its requests' work.
    rules = (_waiting_in_vain, _unequal_shapes) if window.recording._streams else _RULES
    return sorted((found for rule in rules if (found := rule(window))), key=lambda each: -each[0])


def _breakdown(window: TraceWindow) -> Insight:
    if window.recording._is_ensemble:
        text = (
            f"A request spent {duration(window.latency)} in the server on average, "
            f"{duration(window.compute)} of it in steps that this recording lacks."
        )
        return Insight("breakdown", "Where the time goes", text)
    text = (
        f"A request spent {duration(window.latency)} in the server on average: "
        f"{duration(window.decode)} decoding, {duration(window.queue)} in the queue, "
        f"{duration(window.compute)} computing and {duration(window.reply)} replying. "
        f"Batches held {counted(window.sizes.mean(), 'request')} on average."
    )
    advice = ""
    if not window.cost_range and window.sizes.mean() >= 2:
        advice = (
            "These batches are too alike to show whether batching pays. Measure the model with "
            "one client too, then look again."
        )
    return Insight("breakdown", "Where the time goes", text, advice)


def _is_lone(window: TraceWindow) -> bool:
    return bool((window.others_present == 0).mean() >= 0.9 and (window.sizes == 1).mean() >= 0.9)


def _lone_client(window: TraceWindow) -> Weighed:
    if not _is_lone(window) or window.share(Reason.SEQUENCE):
        return None
    text = (
        f"{(window.others_present == 0).mean():.0%} of the requests found no other in the server."
    )
    if window.share(Reason.DELAY) < 0.5:
        advice = "Send from several clients at once; batches form only when requests overlap."
        return 0.3, Insight("lone_client", "A lone client has nothing to batch with", text, advice)
    return 0.5 + window.delay_share, Insight(
        "lone_client",
        "A lone client only pays the delay",
        f"{text} With nothing to batch with, they waited out the "
        f"{duration(window.settings.delay_ns)} delay and ran alone. That wait was "
        f"{window.delay_share:.0%} of their time in the server.",
        f"Send from several clients at once, or set {_DELAY} to 0 for traffic like this.",
    )


def _waiting_in_vain(window: TraceWindow) -> Weighed:
    if _is_lone(window) or window.delay_share < 0.25 or window.busy >= SATURATED:
        return None
    if (share := window.share(Reason.DELAY)) < window.filled_while_idle.mean():
        return window.delay_share, _waiting_to_fill(window)
    target = min(window.settings.preferred or [window.settings.max_batch_size])
    text = (
        f"{share:.0%} of the batches left when the {duration(window.settings.delay_ns)} delay "
        f"ran out, with {counted(window.batches.rows.mean(), 'row')} on average, where {target} "
        f"would have left at once. That wait was {window.delay_share:.0%} of a request's time, "
        f"while the instances stood idle {1 - window.busy:.0%} of theirs."
    )
    most = int(window.others_present.max() + 1)
    if most * window.requests.rows.max() < target:
        text += f" Never were more than {most} requests in the server."
    usual = int(np.median(window.batches.rows))
    advice = f"Shorten {_DELAY}"
    advice += f", or add {usual} to preferred_batch_size." if 1 < usual < target else "."
    return window.delay_share, Insight(
        "delay", "Batches wait for requests that do not come", text, advice
    )


def _waiting_to_fill(window: TraceWindow) -> Insight:
    filled = window.filled_while_idle
    return Insight(
        "delay",
        "The delay holds batches back until they fill",
        f"{filled.mean():.0%} of the batches waited to reach "
        f"{counted(window.batches.rows[filled].mean(), 'row')} although an instance was idle, as "
        f"the {duration(window.settings.delay_ns)} delay allows. Waiting for a batch to fill was "
        f"{window.delay_share:.0%} of a request's time, while the instances stood idle "
        f"{1 - window.busy:.0%} of theirs.",
        f"Shorten {_DELAY}. At 0, an idle instance takes whatever is waiting.",
    )


def _unequal_shapes(window: TraceWindow) -> Weighed:
    share = window.share(Reason.SHAPES)
    numbers, counts = np.unique(window.requests.shape, return_counts=True)
    if share < 0.1 or len(numbers) < 2:
        return None
    used = [dict(window.recording._shapes[number]) for number in numbers]
    inputs: dict[str, list[str]] = {}  # by how they differ, since ids and their mask do so alike
    for name in sorted({name for shape in used for name in shape}):
        seen = Counter[tuple[int, ...]]()
        for shape, count in zip(used, counts.tolist(), strict=True):
            if name in shape:
                seen[shape[name] or ()] += count
        if len(seen) > 1:
            inputs.setdefault(_describe_shapes(seen), []).append(f"'{name}'")
        elif seen.total() < window.count:
            inputs.setdefault("with only some requests", []).append(f"'{name}'")
    differences = "; ".join(
        f"input{'s' * (len(names) > 1)} {listed(names)} came {how}" for how, names in inputs.items()
    )
    text = (
        f"{share:.0%} of the batches left early because the next request had another shape: "
        f"{differences}."
    )
    ran, needed = len(window.sizes), window.batches_of_one_shape
    if needed < ran:
        rows = window.batches.rows.sum()
        text += (
            f" The model ran {ran:,} times on {counted(rows / ran, 'row')} on average. With one "
            f"shape, the requests that waited together would have needed {counted(needed, 'run')} "
            f"of {short(rows / needed)}, which is {ran - needed:,} fewer."
        )
    advice = advice_on_shapes(window.recording)
    return 0.7 + share, Insight("shapes", "Unequal shapes split the batches", text, advice)


def _describe_shapes(seen: Counter[tuple[int, ...]]) -> str:
    shapes = [format_shape(dims) for dims in sorted(seen, key=math.prod)]
    if len(shapes) <= _LISTED_SHAPES:
        return f"in {len(shapes)} shapes, {listed(shapes)}"
    [(commonest, count)] = seen.most_common(1)
    return (
        f"in {len(shapes)} shapes from {shapes[0]} to {shapes[-1]}, and the commonest, "
        f"{format_shape(commonest)}, in only {count / seen.total():.0%} of the requests"
    )


def advice_on_shapes(recording: Recording) -> str:
    """How this model's requests could share batches. Only Python code takes unequal shapes."""
    names = {name for shape in recording._shapes for name, _ in shape}
    if len({each for shape in recording._shapes for each in shape}) == len(names):
        return "Send the same optional inputs with every request."
    if recording._backend == "python":
        return (
            "Set allow_ragged_batch: true on each input that varies, and have execute() pad the "
            "batch to its longest request. Or pad to one length in the client."
        )
    model = f"server[{recording.model!r}]"
    return (
        f"Pad the requests: in a cell, {model}.pad() serves a step that pads each batch to its "
        "longest, or to one length. It checks that the answers stay the same. Use it in this "
        "model's place. Padding to a few lengths barely helps, because a batch closes at the "
        "first change of shape."
    )


def _batching_off(window: TraceWindow) -> Weighed:
    crowded = float((window.left_behind > 0).mean())
    if (window.batched and window.share(Reason.UNBATCHED) < 0.5) or crowded < 0.3:
        return None
    title = "Dynamic batching is off"
    text = (
        f"Each request ran alone, although {crowded:.0%} of them left others waiting "
        f"({short(window.left_behind.mean())} on average)."
    )
    advice = (
        "Add dynamic_batching { } to the config. It needs a max_batch_size above 1, which is safe "
        "only if each row's answer is independent of the other rows."
    )
    if not window.batched:
        title = "The model is not batched"
        text += " Its max_batch_size is 0; the model's notices may say why."
        advice = (
            "Only if each row's answer is independent of the other rows, raise max_batch_size and "
            "add dynamic_batching { }. Otherwise batches would mix clients' data, so add instances."
        )
    return 0.5 + window.queue / window.latency, Insight("batching_off", title, text, advice)


def _costs(window: TraceWindow) -> str:
    assert window.cost_range
    small, large = window.cost_range
    return (
        f"The model took {duration(small.ns)} for {counted(small.rows, 'row')} and "
        f"{duration(large.ns)} for {large.rows}"
    )


def _is_linear(window: TraceWindow) -> bool:
    if not window.cost_range:
        return False
    small, large = window.cost_range
    steep = large.ns / small.ns >= math.pow(large.rows / small.rows, _LINEAR_POWER)
    return steep and small.per_row / large.per_row < _WORTHWHILE_GAIN


def _linear_cost(window: TraceWindow) -> Weighed:
    if not window.cost_range or not _is_linear(window) or _is_cheap(window):
        return None
    small, large = window.cost_range
    text = (
        f"{_costs(window)}: {duration(small.per_row)} a row against {duration(large.per_row)}. "
        "A larger batch saves little, and each request waits for all the others."
    )
    advice = "Keep the delay at 0, and add instances if there are free cores."
    if window.recording._backend == "python":
        text += " A Python model does this when execute() runs its requests one by one."
        advice = (
            "If it loops over them, stack their inputs with np.concatenate, run the model once "
            "and split the output."
        )
    elif window.recording._backend == "function":
        advice = "If the function loops over rows, make it work on the whole array at once."
    weight = 0.2 + (window.compute + window.queue * window.busy) / window.latency
    return weight, Insight("linear_cost", "The cost grows in step with the batch", text, advice)


def _batching_pays(window: TraceWindow) -> Weighed:
    if not window.cost_range or _is_cheap(window) or _is_lone(window):
        return None
    if (gain := window.cost_range[0].per_row / window.cost_range[1].per_row) < _WORTHWHILE_GAIN:
        return None
    text = f"{_costs(window)}, which makes a row {gain:.1f} times cheaper."
    advice = "Measure with and without batching to see what that buys and what the wait costs."
    return 0.1, Insight("batching_pays", "Batching pays on this model", text, advice)


def _saturated(window: TraceWindow) -> Weighed:
    if window.busy < SATURATED or window.queue < 0.25 * window.latency:
        return None
    inside = counted(window.throughput * window.latency / 1e9, "request")
    who = "The instance was" if window.instances == 1 else f"The {window.instances} instances were"
    advice = "Send fewer requests at once for a lower latency."
    if setting := capping_setting(window):
        advice = (
            f"Raise {setting}: a batch left "
            f"{counted(window.left_behind.mean(), 'request')} waiting on average."
        )
    if _slowdown(window) < _SLOWDOWN:
        advice += " Or add an instance, if a core is free."
    return window.queue / window.latency, Insight(
        "saturated",
        "The server is saturated",
        f"{who} busy {window.busy:.0%} of the time, with requests still queueing. Latency is "
        f"concurrency over throughput: {inside} in the server ÷ {short(window.throughput)} a "
        f"second = {duration(window.latency)}.",
        advice,
    )


def capping_setting(window: TraceWindow) -> str:
    """The setting that kept waiting requests out of the batches, if larger ones would pay."""
    capped = window.share(Reason.FULL, Reason.PREFERRED) >= 0.5 and window.left_behind.mean() >= 1
    if not capped or not window.batched or _is_linear(window):
        return ""
    full = window.share(Reason.FULL) >= window.share(Reason.PREFERRED)
    return "max_batch_size" if full else "preferred_batch_size"


def _slowdown(window: TraceWindow) -> float:
    return window.contention[1].ns / window.contention[0].ns if window.contention else 1.0


def _contention(window: TraceWindow) -> Weighed:
    if not window.contention or (slowdown := _slowdown(window)) < _SLOWDOWN:
        return None
    alone, beside = window.contention
    advice = "Use fewer instances, or fewer threads in each, so that they fit the free cores."
    if window.recording._backend == "function":
        advice = "Use fewer instances. Those of a function also share one Python interpreter."
    return 1.3 - 1 / slowdown, Insight(
        "contention",
        "The instances slow each other down",
        f"A batch of {counted(alone.rows, 'row')} took {duration(alone.ns)} when it ran alone and "
        f"{duration(beside.ns)} beside another instance's, {slowdown:.1f} times as long.",
        advice,
    )


def _encoding_dominates(window: TraceWindow) -> bool:
    # On a busy machine most replies wait for a core. Real work shows in the quickest ones too.
    slow = min(window.handling, window.handling_at(10)) >= _SLOW_HANDLING_NS
    return window.handling > window.model_time and (slow or window.recording._encoding == "json")


def _encoding(window: TraceWindow) -> Weighed:
    if not _encoding_dominates(window):
        return None
    binary = "binary tensors, as tritonclient and a load do by default, or gRPC."
    title, advice = {
        "json": ("JSON encoding dominates", f"Send {binary}"),
        "binary": (
            "Decoding and replying dominate",
            "The tensors are binary already. Make them smaller, or use shared memory.",
        ),
    }.get(
        window.recording._encoding,
        ("Decoding and replying dominate", f"If the clients send JSON, change to {binary}"),
    )
    text = (
        f"Decoding a request and encoding its reply took {duration(window.handling)}, against "
        f"{duration(window.model_time)} of compute for each request. Batching shares only the "
        "compute."
    )
    weight = (window.decode + window.reply) / window.latency + 0.5 * (
        window.recording._encoding == "json"
    )
    return weight, Insight("encoding", title, text, advice)


def _is_cheap(window: TraceWindow) -> bool:
    return _smallest_batch_time(window) < window.handling


def _smallest_batch_time(window: TraceWindow) -> float:
    """An upper bound on the model's time for a single request."""
    took = window.batches.splitting - window.batches.executing
    return float(np.median(took[window.sizes <= np.percentile(window.sizes, 10)]))


def _cheap_model(window: TraceWindow) -> Weighed:
    if not _is_cheap(window) or _encoding_dominates(window):
        return None
    model = _smallest_batch_time(window)
    advice = "Use a heavier model to see batching pay."
    if window.settings.delay_ns:
        advice = f"Set {_DELAY} to 0. {advice}"
    return 0.45, Insight(
        "cheap_model",
        "The model is too cheap for batching to help much",
        f"One run of the model took {duration(model)}, while decoding and answering each request "
        f"took {duration(window.handling)}, which no batch can share. Even a model that took no "
        f"time would save only {model / (model + window.handling):.0%} of that work.",
        advice,
    )


_RULES: tuple[Callable[[TraceWindow], Weighed], ...] = (
    _lone_client,
    _waiting_in_vain,
    _unequal_shapes,
    _batching_off,
    _linear_cost,
    _batching_pays,
    _saturated,
    _contention,
    _encoding,
    _cheap_model,
)
