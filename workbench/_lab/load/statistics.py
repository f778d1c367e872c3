"""The server's side of a run, from its config and from its statistics before and after."""

from collections import Counter
from typing import Any

from workbench._lab.run import ServerSide

_STEPS = ("queue", "compute_input", "compute_infer", "compute_output")


def batching_of(config: dict[str, Any]) -> dict[str, Any]:
    if not config:
        return {}
    dynamic = config.get("dynamic_batching")
    return {
        "max_batch_size": int(config.get("max_batch_size", 0)),
        "preferred_batch_size": list((dynamic or {}).get("preferred_batch_size", [])),
        "max_queue_delay_microseconds": (
            None if dynamic is None else int(dynamic.get("max_queue_delay_microseconds", 0))
        ),
        "instance_count": sum(
            group.get("count", 1) * max(len(group.get("gpus", [])), 1)
            for group in config.get("instance_group", [{}])
        ),
    }


def gains(before: dict[str, Any], after: dict[str, Any]) -> Counter[str | int] | None:
    """What the counters gained, or None if a reload set them back in between."""
    earlier = {entry.get("version"): _counters(entry) for entry in before.get("model_stats", [])}
    gained: Counter[str | int] = Counter()
    for entry in after.get("model_stats", []):
        counters = _counters(entry)
        counters.subtract(earlier.get(entry.get("version"), {}))
        if min(counters.values()) < 0:
            return None
        gained += counters
    return gained


def server_side(before: dict[str, Any], after: dict[str, Any]) -> ServerSide | None:
    """None if nothing ran, or if a reload set the statistics back in between."""
    gained = gains(before, after)
    if not (gained and gained["batches"] and gained["requests"]):
        return None
    sizes = {size: count for size, count in gained.items() if isinstance(size, int)}
    # The two totals are not read at one instant, so the histogram is the better source.
    rows = sum(size * count for size, count in sizes.items()) or gained["rows"]
    return ServerSide(
        rows / (sum(sizes.values()) or gained["batches"]),
        dict(sorted(sizes.items())),
        *(gained[step] / gained["requests"] / 1e6 for step in _STEPS),
    )


def others_share(before: dict[str, Any], after: dict[str, Any], sent: int, rows: int) -> float:
    """What the model served beyond `sent` requests of at most `rows` rows, as a share of those."""
    gained = gains(before, after) if before and sent else None
    if not gained:
        return 0.0
    return (
        max((gained["requests"] + gained["failures"]) / sent, gained["rows"] / rows / sent, 1) - 1
    )


def _counters(entry: dict[str, Any]) -> Counter[str | int]:
    """Totals by name, and the number of batches by their size."""
    times = entry.get("inference_stats", {})
    counters: Counter[str | int] = Counter()
    counters["rows"] = int(entry.get("inference_count", 0))
    counters["batches"] = int(entry.get("execution_count", 0))
    counters["requests"] = int(times.get("success", {}).get("count", 0))
    counters["failures"] = int(times.get("fail", {}).get("count", 0))
    for step in ("success", *_STEPS):
        counters[step] = int(times.get(step, {}).get("ns", 0))
    for batch in entry.get("batch_stats", []):
        counters[int(batch["batch_size"])] = int(batch["compute_infer"]["count"])
    return counters
