"""Shows the responses of a stream, which may still be arriving."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from workbench._base.display import Child, stat, table, tag
from workbench._debug.tensor_display import summary
from workbench._triton.client import InferResult
from workbench._triton.tensors import Array, Tensors

_LISTED = 8  # the latest responses
_SHOWN_CHARACTERS = 2000


def joined(responses: Sequence[InferResult]) -> Tensors:
    """Each output's arrays along their first axis, or the last of them if they do not fit."""
    outputs: Tensors = {}
    for name in _names(responses):
        arrays = [response[name] for response in responses if name in response]
        outputs[name] = arrays[-1]
        with suppress(ValueError):
            outputs[name] = np.concatenate(arrays)
    return outputs


def stream_stats(responses: Sequence[InferResult]) -> Child:
    times = [response.latency_ms for response in responses]
    gap = (times[-1] - times[0]) / (len(times) - 1) if times[1:] else None
    return [
        stat("Responses", f"{len(times):,}"),
        stat("First response", f"{times[0]:,.1f}", "ms") if times else None,
        stat("Between responses", f"{gap:,.1f}", "ms") if gap is not None else None,
    ]


def stream_view(responses: Sequence[InferResult]) -> Child:
    """The text so far of each output that holds text, and a table of the latest responses."""
    names, first = _names(responses), max(len(responses) - _LISTED, 0)
    texts = {name: _text([each[name] for each in responses if name in each]) for name in names}
    rows = [
        [
            f"{number:,}",
            f"{response.latency_ms:,.1f}",
            *(summary(response[name], listed=6) if name in response else "" for name in names),
        ]
        for number, response in enumerate(responses[first:], first + 1)
    ]
    return [
        (
            tag("", tag(".muted", f"{name}, joined"), tag(".streamed", text))
            for name, text in texts.items()
            if text
        ),
        table(["Response", "After, ms", *names], rows) if rows else None,
    ]


def _names(responses: Sequence[InferResult]) -> list[str]:
    return list(dict.fromkeys(name for response in responses for name in response))


def _text(arrays: Sequence[Array]) -> str:
    if any(array.dtype != object or array.size > 1 for array in arrays):
        return ""
    # A token may end within a character, so the bytes are joined before they are decoded.
    content = b"".join(item for array in arrays for item in array.flat)
    text = content[-4 * _SHOWN_CHARACTERS :].decode(errors="replace")
    if text.count("\N{REPLACEMENT CHARACTER}") > 2 + len(text) // 20:  # not text, such as a picture
        return ""
    return "…" * (len(text) > _SHOWN_CHARACTERS) + text[-_SHOWN_CHARACTERS:]
