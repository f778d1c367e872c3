"""Shows a tensor as what it seems to be: scores, a picture, text or plain numbers."""

import json
import re
from collections.abc import Sequence
from typing import NamedTuple
from xml.etree.ElementTree import Element

import numpy as np

from workbench._base.display import Child, count_of, short_number, tag
from workbench._debug.images import tensor_picture
from workbench._models.loading.agreement import is_float
from workbench._triton.tensors import Array, datatype_of, format_shape

_LISTED_VALUES = 16
_SHOWN_TEXTS = 8
_SHOWN_CHARACTERS = 2000
_SHOWN_CLASSES = 5
_EMBEDDING = re.compile("embed|hidden|pooler|vector", re.I)  # in an output's name


class ClassScore(NamedTuple):
    number: int
    label: str
    score: float


def are_probabilities(scores: Array) -> bool:
    """Whether each row along the last axis is one."""
    values = scores.astype(np.float64)
    return bool((values >= 0).all() and np.allclose(values.sum(axis=-1), 1, atol=0.01))


def is_embedding(name: str, vectors: Array) -> bool:
    """By its name, or because its vectors have the length 1 and are no probabilities."""
    lengths = np.linalg.norm(vectors.astype(np.float64), axis=-1)
    seems_so = bool(_EMBEDDING.search(name) or np.allclose(lengths, 1, atol=1e-2))
    return seems_so and not are_probabilities(vectors)


def top_classes(scores: Array, labels: Sequence[str], count: int) -> list[ClassScore]:
    values = scores.astype(np.float64)
    return [
        ClassScore(
            number, labels[number] if number < len(labels) else str(number), values.item(number)
        )
        for number in np.argsort(-values, kind="stable")[:count].tolist()
    ]


def first_row(array: Array) -> Array | None:
    """The first vector of a tensor that is one vector or a batch of them."""
    if not array.size or array.dtype == object:
        return None
    row = np.squeeze(array[0] if array.ndim > 1 else array)
    return row if row.ndim == 1 else None


def type_and_shape(array: Array) -> str:
    return f"{datatype_of(array.dtype)} {format_shape(array.shape)}"


def non_finite(array: Array) -> str:
    """Such as "2 NaN, 1 infinite"; empty if every value is a number."""
    if not is_float(array):
        return ""
    counts = {"NaN": np.isnan(array).sum(), "infinite": np.isinf(array).sum()}
    return ", ".join(f"{count:,} {kind}" for kind, count in counts.items() if count)


def summary(array: Array, listed: int = _LISTED_VALUES) -> str:
    """One line: the values if they are few, and otherwise their range."""
    if not array.size:
        return "empty"
    if array.dtype == object:
        return _text(array.flat[0], 60) + f" and {array.size - 1:,} more" * (array.size > 1)
    if array.size <= listed:
        return _listed(array)
    values = array.astype(np.float64)
    finite = values[np.isfinite(values)]
    if not finite.size:
        return non_finite(array)
    spread = f"{short_number(finite.min())} to {short_number(finite.max())}"
    mean = f"mean {short_number(finite.mean(), digits=3)}"
    return ", ".join(filter(None, (spread, mean, non_finite(array))))


def whole_text(array: Array) -> str:
    """Every value with all its digits, in nested lists. A lone string is given as it is."""
    if array.dtype != object:
        numbers = array.astype(np.float32) if datatype_of(array.dtype) == "BF16" else array
        return _nested(numbers.astype(str))
    texts = [item.decode(errors="backslashreplace") for item in array.flat]
    if len(texts) == 1:
        return str(texts[0])
    quoted = [json.dumps(text, ensure_ascii=False) for text in texts]
    return _nested(np.array(quoted, object).reshape(array.shape))


def _nested(words: Array, depth: int = 1) -> str:
    if words.ndim < 2:
        return f"[{', '.join(words.ravel().tolist())}]"
    return "[" + (",\n" + " " * depth).join(_nested(row, depth + 1) for row in words) + "]"


def picture(array: Array, name: str) -> Element | None:
    url = tensor_picture(array)
    return tag("img.picture", src=url, alt=f"{name} as a picture") if url else None


def tensor_card(name: str, array: Array, *, scores: Sequence[str] | None = None) -> Element:
    """`scores` holds the labels, if any, of a tensor that may be scores: an output."""
    bad_values = non_finite(array)
    heading = tag(
        ".heading",
        tag("b", name),
        tag("code.muted", type_and_shape(array)),
        tag("span.badge.error", bad_values) if bad_values else None,
    )
    return tag(".card", heading, _body(name, array, scores), data_tensor=name)


def _body(name: str, array: Array, labels: Sequence[str] | None) -> Child:
    line = tag("code.values", summary(array))
    if (shown := picture(array, name)) is not None:
        return tag(".beside", shown, line)
    if array.dtype == object:
        texts = [tag("pre", _text(item, _SHOWN_CHARACTERS)) for item in array.flat[:_SHOWN_TEXTS]]
        rest = array.size - len(texts)
        return [texts, tag(".muted", f"and {rest:,} more") if rest else None]
    if array.size == 1:
        return tag(".stat", tag("b.values", summary(array)))
    row, parts = first_row(array), [line]
    if labels is not None and row is not None and is_float(row) and not non_finite(row):
        rows = array.size // row.size
        where = f" in the first of {rows:,} rows" * (rows > 1)
        if labels or not is_embedding(name, row):
            return [tag(".muted", f"Highest values{where}"), _bars(row, labels), line]
        norm = short_number(float(np.linalg.norm(row.astype(np.float64))), digits=3)
        caption = f"An embedding of {row.size:,} values, of norm {norm}{where}"
        parts.insert(0, tag(".muted", caption))
    if array.size > _LISTED_VALUES:
        parts.append(tag("code.values.muted", _listed(array) + ", …"))
    return parts


def _bars(row: Array, labels: Sequence[str]) -> Element:
    shares, top = are_probabilities(row), top_classes(row, labels, _SHOWN_CLASSES)
    low, high = (0.0, 1.0) if shares else (min(0.0, top[-1].score), top[0].score)
    return tag(
        ".bars",
        (
            [
                tag("span.class", label, title=f"index {number}"),
                tag(".bar", tag("i", style=f"width:{(score - low) / (high - low or 1):.1%}")),
                tag("span.score", f"{score:.1%}" if shares else short_number(score)),
            ]
            for number, label, score in top
        ),
    )


def _listed(array: Array) -> str:
    values = array.flat[:_LISTED_VALUES]
    if is_float(array):
        return ", ".join(short_number(float(value)) for value in values)
    return ", ".join(map(str, values.tolist()))


def _text(content: bytes, limit: int) -> str:
    try:
        text = content.decode()
    except UnicodeDecodeError:
        return f"{count_of(len(content), 'byte')} of binary data"
    return text[:limit] + "…" * (len(text) > limit) or "(empty)"
