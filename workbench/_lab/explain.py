"""Says in plain sentences what shaped a recording's latest traffic.

Each rule looks for one pattern and says only what the trace shows. It also gives a weight, roughly
the share of a request's time that is at stake, and the heaviest insight comes first.
"""

import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from workbench._lab.explanation import Explanation, Insight
from workbench._lab.figures import counted, duration, short
from workbench._lab.recording import ENSEMBLE, Recording
from workbench._lab.trace_window import Stretch
from workbench._server.scheduling import Reason
from workbench._triton.tensors import format_shape

Weighed: TypeAlias = tuple[float, Insight] | None

_FEWEST_REQUESTS = 3
_SATURATED = 0.9  # of the instances' time
_LINEAR_POWER = 0.75  # a time that grows as this power of the rows is close to linear
_WORTHWHILE_GAIN = 1.5
_SLOWDOWN = 1.3
_SLOW_HANDLING_NS = 300_000  # more than a small binary request takes, even on a cold core
_DELAY = "max_queue_delay_microseconds"


def explain(recording: Recording) -> Explanation:
    if not len(recording):
        text = f"{recording.model} has answered no request yet. Send some, such as by start_load()."
        return Explanation(text, [])
    stretch = Stretch(recording)
    weighed = []
    if stretch.count >= _FEWEST_REQUESTS and not stretch.share(ENSEMBLE):
        weighed = [found for rule in _RULES if (found := rule(stretch))]
    insights = [insight for _, insight in sorted(weighed, key=lambda found: -found[0])]
    noun = "simulated request" if recording.simulated else "request"
    scope = (
        f"From the last {counted(stretch.count, noun)} to {recording.model}, "
        f"over {duration(stretch.span)}."
    )
    return Explanation(scope, [*insights, _breakdown(stretch)])


def _breakdown(s: Stretch) -> Insight:
    text = (
        f"A request spent {duration(s.latency)} in the server on average: "
        f"{duration(s.decode)} decoding, {duration(s.queue)} in the queue, "
        f"{duration(s.compute)} computing and {duration(s.reply)} replying."
    )
    if s.share(ENSEMBLE):
        advice = "An ensemble forms no batches itself. Look at the models of its steps."
        return Insight("breakdown", "Where the time goes", text, advice)
    text += f" Batches held {counted(s.sizes.mean(), 'request')} on average."
    advice = ""
    if not s.cost_range and s.sizes.mean() >= 2:
        advice = (
            "These batches are too alike to show whether batching pays. Run the model's "
            "benchmark(), which also sends lone requests, then its explain()."
        )
    return Insight("breakdown", "Where the time goes", text, advice)


def _is_lone(s: Stretch) -> bool:
    return bool((s.company == 0).mean() >= 0.9 and (s.sizes == 1).mean() >= 0.9)


def _lone_client(s: Stretch) -> Weighed:
    if not _is_lone(s) or s.share(Reason.SEQUENCE):
        return None
    text = f"{(s.company == 0).mean():.0%} of the requests found no other in the server."
    if s.share(Reason.DELAY) < 0.5:
        advice = "Send from several clients at once; batches form only when requests overlap."
        return 0.3, Insight("lone_client", "A lone client has nothing to batch with", text, advice)
    return 0.5 + s.delay_share, Insight(
        "lone_client",
        "A lone client only pays the delay",
        f"{text} With nothing to batch with, they waited out the {duration(s.settings.delay_ns)} "
        f"delay and ran alone. That wait was {s.delay_share:.0%} of their time in the server.",
        f"Send from several clients at once, or set {_DELAY} to 0 for traffic like this.",
    )


def _waiting_in_vain(s: Stretch) -> Weighed:
    share = s.share(Reason.DELAY)
    if _is_lone(s) or share < 0.5 or s.delay_share < 0.25 or s.busy >= _SATURATED:
        return None
    target = min(s.settings.preferred or [s.settings.max_batch_size])
    text = (
        f"{share:.0%} of the batches left when the {duration(s.settings.delay_ns)} delay ran out, "
        f"with {counted(s.batches.rows.mean(), 'row')} on average, where {target} would have "
        f"left at once. That wait was {s.delay_share:.0%} of a request's time, while the "
        f"instances stood idle {1 - s.busy:.0%} of theirs."
    )
    most = int(s.company.max() + 1)
    if most * s.requests.rows.max() < target:
        text += f" Never were more than {most} requests in the server."
    usual = int(np.median(s.batches.rows))
    advice = f"Shorten {_DELAY}"
    advice += f", or add {usual} to preferred_batch_size." if 1 < usual < target else "."
    return s.delay_share, Insight(
        "delay", "Batches wait for requests that do not come", text, advice
    )


def _unequal_shapes(s: Stretch) -> Weighed:
    share = s.share(Reason.SHAPES)
    used = [dict(s.recording._shapes[number]) for number in np.unique(s.requests.shape)]
    if share < 0.1 or len(used) < 2:
        return None
    differences = []
    for name in sorted({name for shape in used for name in shape}):
        seen = list(dict.fromkeys(shape[name] for shape in used if name in shape))
        if len(seen) > 1:
            first, second = (format_shape(dims or ()) for dims in seen[:2])
            such = "such as " if len(seen) > 2 else ""
            differences.append(f"'{name}' came in {len(seen)} shapes, {such}{first} and {second}")
        elif any(name not in shape for shape in used):
            differences.append(f"'{name}' came with only some requests")
    return 0.7 + share, Insight(
        "shapes",
        "Unequal shapes split the batches",
        f"{share:.0%} of the batches left early because the next request had another shape: "
        f"input {'; input '.join(differences)}.",
        "Pad to one shape in the client, or set allow_ragged_batch on that input if the model "
        "can take it.",
    )


def _batching_off(s: Stretch) -> Weighed:
    crowded = float((s.left_behind > 0).mean())
    if s.share(Reason.UNBATCHED) < 0.5 or crowded < 0.3:
        return None
    return 0.5 + s.queue / s.latency, Insight(
        "batching_off",
        "Dynamic batching is off",
        f"Each request ran alone, although {crowded:.0%} of them left others waiting "
        f"({short(s.left_behind.mean())} on average).",
        "Add dynamic_batching { } to the config. It needs a max_batch_size above 1.",
    )


def _costs(s: Stretch) -> str:
    assert s.cost_range
    small, large = s.cost_range
    return (
        f"The model took {duration(small.ns)} for {counted(small.rows, 'row')} and "
        f"{duration(large.ns)} for {large.rows}"
    )


def _is_linear(s: Stretch) -> bool:
    if not s.cost_range:
        return False
    small, large = s.cost_range
    steep = large.ns / small.ns >= math.pow(large.rows / small.rows, _LINEAR_POWER)
    return steep and small.per_row / large.per_row < _WORTHWHILE_GAIN


def _linear_cost(s: Stretch) -> Weighed:
    if not s.cost_range or not _is_linear(s) or _is_cheap(s):
        return None
    small, large = s.cost_range
    text = (
        f"{_costs(s)}: {duration(small.per_row)} a row against {duration(large.per_row)}. "
        "A larger batch saves little, and each request waits for all the others."
    )
    advice = "Keep the delay at 0, and add instances if there are free cores."
    if s.recording._backend == "python":
        text += " A Python model does this when execute() runs its requests one by one."
        advice = (
            "If it loops over them, stack their inputs with np.concatenate, run the model once "
            "and split the output."
        )
    elif s.recording._backend == "function":
        advice = "If the function loops over rows, make it work on the whole array at once."
    weight = 0.2 + (s.compute + s.queue * s.busy) / s.latency
    return weight, Insight("linear_cost", "The cost grows in step with the batch", text, advice)


def _batching_pays(s: Stretch) -> Weighed:
    if not s.cost_range or _is_cheap(s) or _is_lone(s):
        return None
    if (gain := s.cost_range[0].per_row / s.cost_range[1].per_row) < _WORTHWHILE_GAIN:
        return None
    text = f"{_costs(s)}, which makes a row {gain:.1f} times cheaper."
    advice = "Compare settings with benchmark() to see what that buys and what the wait costs."
    return 0.1, Insight("batching_pays", "Batching pays on this model", text, advice)


def _saturated(s: Stretch) -> Weighed:
    if s.busy < _SATURATED or s.queue < 0.25 * s.latency:
        return None
    inside = counted(s.throughput * s.latency / 1e9, "request")
    who = "The instance was" if s.instances == 1 else f"The {s.instances} instances were"
    advice = "Send fewer requests at once for a lower latency."
    capped = s.share(Reason.FULL, Reason.PREFERRED) >= 0.5 and s.left_behind.mean() >= 1
    if capped and not _is_linear(s):
        full = s.share(Reason.FULL) >= s.share(Reason.PREFERRED)
        advice = (
            f"Raise {'max_batch_size' if full else 'preferred_batch_size'}: a batch left "
            f"{counted(s.left_behind.mean(), 'request')} waiting on average."
        )
    if _slowdown(s) < _SLOWDOWN:
        advice += " Or add an instance, if a core is free."
    return s.queue / s.latency, Insight(
        "saturated",
        "The server is saturated",
        f"{who} busy {s.busy:.0%} of the time, with requests still queueing. Latency is "
        f"concurrency over throughput: {inside} in the server ÷ {short(s.throughput)} a second = "
        f"{duration(s.latency)}.",
        advice,
    )


def _slowdown(s: Stretch) -> float:
    return s.crowding[1].ns / s.crowding[0].ns if s.crowding else 1.0


def _contention(s: Stretch) -> Weighed:
    if not s.crowding or (slowdown := _slowdown(s)) < _SLOWDOWN:
        return None
    alone, beside = s.crowding
    advice = "Use fewer instances, or fewer threads in each, so that they fit the free cores."
    if s.recording._backend == "function":
        advice = "Use fewer instances. Those of a function also share one Python interpreter."
    return 1.3 - 1 / slowdown, Insight(
        "contention",
        "The instances slow each other down",
        f"A batch of {counted(alone.rows, 'row')} took {duration(alone.ns)} when it ran alone and "
        f"{duration(beside.ns)} beside another instance's, {slowdown:.1f} times as long.",
        advice,
    )


def _encoding_dominates(s: Stretch) -> bool:
    # On a busy machine most replies wait for a core. Real work shows in the quickest ones too.
    slow = min(s.handling, s.handling_at(10)) >= _SLOW_HANDLING_NS
    return s.handling > s.model_time and (slow or s.recording._encoding == "json")


def _encoding(s: Stretch) -> Weighed:
    if not _encoding_dominates(s):
        return None
    binary = "binary tensors (tritonclient's default, or binary=True in a load), or gRPC."
    title, advice = {
        "json": ("JSON encoding dominates", f"Send {binary}"),
        "binary": (
            "Decoding and replying dominate",
            "The tensors are binary already. Make them smaller, or use shared memory.",
        ),
    }.get(
        s.recording._encoding,
        ("Decoding and replying dominate", f"If the clients send JSON, change to {binary}"),
    )
    text = (
        f"Decoding a request and encoding its reply took {duration(s.handling)}, against "
        f"{duration(s.model_time)} of compute for each request. Batching shares only the compute."
    )
    weight = (s.decode + s.reply) / s.latency + 0.5 * (s.recording._encoding == "json")
    return weight, Insight("encoding", title, text, advice)


def _is_cheap(s: Stretch) -> bool:
    return _smallest_batch_time(s) < s.handling


def _smallest_batch_time(s: Stretch) -> float:
    """No less than the model would take for one request alone."""
    took = s.batches.splitting - s.batches.executing
    return float(np.median(took[s.sizes <= np.percentile(s.sizes, 10)]))


def _cheap_model(s: Stretch) -> Weighed:
    if not _is_cheap(s) or _encoding_dominates(s):
        return None
    model = _smallest_batch_time(s)
    advice = "Use a heavier model to see batching pay."
    if s.settings.delay_ns:
        advice = f"Set {_DELAY} to 0. {advice}"
    return 0.45, Insight(
        "cheap_model",
        "The model is too cheap for batching to help much",
        f"One run of the model took {duration(model)}, while decoding and answering each request "
        f"took {duration(s.handling)}, which no batch can share. Even a model that took no time "
        f"would save only {model / (model + s.handling):.0%} of that work.",
        advice,
    )


_RULES: tuple[Callable[[Stretch], Weighed], ...] = (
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
