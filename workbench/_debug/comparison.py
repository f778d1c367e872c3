"""Two models' answers to the same data, side by side."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np

from workbench._base.display import Table, count_of, note, stat, table, tag, to_html
from workbench._base.errors import ModelError, RequestError
from workbench._debug.adapters import Adapter, Rows, Runner, fit_rows, pair_names
from workbench._debug.onnx_nodes import (
    Graph,
    NodeFinding,
    abs_differences,
    first_bad_node,
    largest,
    pair_nodes,
)
from workbench._debug.tensor_display import are_probabilities, is_embedding, picture, summary
from workbench._models.loading.agreement import is_float
from workbench._triton.casting import wire_array
from workbench._triton.config.contract import Contract
from workbench._triton.data_sets import (
    columns_of,
    is_ragged,
    is_request_list,
    paths_in,
    requests_of,
    split_rows,
)
from workbench._triton.tensors import Array, Tensors, format_shape

_SHOWN_INPUTS = 8
_NO_PREDICTION = -1  # of a row of scores that holds NaN
_WIDE = 64  # a row of this many values may be an embedding, whatever its name
_HEADER = ("Output", "Largest error", "Mean error", "Largest value", "NaN (A, B)", "Inf (A, B)")


@dataclass(frozen=True, eq=False, repr=False)
class OutputPair:
    """One output of both models. In each pair, the first model's entry comes first.

    `names` and `values` are the output's names and arrays. `errors` has the largest absolute
    difference for each input, and `mean_error` is the mean where both values are finite. `nans` and
    `infinities` count those values.
    """

    names: tuple[str, str]
    values: tuple[Array, Array]
    errors: Array
    mean_error: float
    nans: tuple[int, int]
    infinities: tuple[int, int]

    @classmethod
    def _of(cls, names: tuple[str, str], first: Array, second: Array) -> "OutputPair":
        differences = abs_differences(first, second).reshape(len(first), -1)
        finite = differences[np.isfinite(differences)]

        def count(test: Any) -> tuple[int, int]:
            a, b = (int(test(each).sum()) if is_float(each) else 0 for each in (first, second))
            return a, b

        errors = differences.max(axis=1, initial=0)
        mean = float(finite.mean()) if finite.size else float("nan")
        return cls(names, (first, second), errors, mean, count(np.isnan), count(np.isinf))

    @property
    def max_error(self) -> float:
        """The largest absolute difference in this output, over all inputs."""
        return float(self.errors.max())

    @property
    def cosine(self) -> Array | None:
        """Each input's cosine similarity, or None unless the output holds vectors of floats.

        The vectors lie along the last axis. If an input has several, this is their lowest.
        """
        first = self.values[0]
        if not (is_float(first) and first.ndim > 1 and first.shape[-1] > 1 and first.size):
            return None
        a, b = (each.astype(np.float64) for each in self.values)
        norms = np.linalg.norm(a, axis=-1) * np.linalg.norm(b, axis=-1)
        with np.errstate(invalid="ignore"):  # infinite values give NaN
            cosines = np.where(norms == 0, (a == b).all(axis=-1), (a * b).sum(axis=-1) / norms)
        lowest: Array = cosines.reshape(len(a), -1).min(axis=1).clip(-1, 1)
        return lowest

    def _is_embedding(self) -> bool:
        return self.cosine is not None and is_embedding(" ".join(self.names), self.values[0])

    def _cells(self) -> list[str]:
        name, first = " / ".join(dict.fromkeys(self.names)), self.values[0]
        if first.dtype == object:
            return [name, f"{count_of(int(self.errors.sum()), 'text')} changed", *[""] * 4]
        figures = (self.max_error, self.mean_error, largest(first))
        counts = [f"{a:,}, {b:,}" for a, b in (self.nans, self.infinities)]
        return [name, *(f"{figure:.3g}" for figure in figures), *counts]

    def __repr__(self) -> str:
        return Table(_HEADER, [self._cells()]).text()


class Comparison:
    """How two models' answers differ, from `compare_answers`. In each pair, A comes before B.

    `names` are the two models. `outputs` has an `OutputPair` for each output, and `errors` the
    largest difference for each input. `predictions` are each model's classes, if an output holds
    them. `node` is the first ONNX node that overflows or diverges, if any does. `notes` say how the
    tensors were matched and converted.
    """

    def __init__(
        self, first: Adapter, second: Adapter, data: object, labels: object, node_inputs: int
    ) -> None:
        self._data = _as_rows(data, first.contract or second.contract)
        runners = Runner(first, self._data), Runner(second, self._data)
        self._count = self._data.count
        self._labels = None if labels is None else _as_labels(labels, self._count)
        self._class_names: Sequence[str] = ()
        self.names = first.name, second.name
        self.notes = [*runners[0].notes, *runners[1].notes]
        self.outputs = self._pair_outputs(runners[0].answers(), runners[1].answers())
        self._ragged = self._discount_padding(*runners)
        self.errors: Array = np.max([pair.errors for pair in self.outputs.values()], axis=0)
        self.predictions = self._predict(first, second)
        self.node = self._find_node(runners, node_inputs)

    @property
    def max_error(self) -> float:
        """The largest absolute difference in any output. Infinite if only one model gives NaN."""
        return float(self.errors.max())

    @cached_property
    def cosine(self) -> Array | None:
        """Each input's lowest cosine similarity in any embedding, or None if there is none."""
        found = [
            pair.cosine
            for pair in self.outputs.values()
            if pair._is_embedding() or _is_wide(pair.values[0])
        ]
        return np.min(np.array(found), axis=0) if found else None

    @property
    def changed(self) -> Array | None:
        """The indices of the inputs whose prediction changed, or None if there are no classes."""
        if self.predictions is None:
            return None
        return np.flatnonzero(self.predictions[0] != self.predictions[1])

    @property
    def accuracy(self) -> tuple[float, float] | None:
        """The share of the labels that each model got right, or None without labels."""
        if self.predictions is None or self._labels is None:
            return None
        a, b = (float(np.mean(each == self._labels)) for each in self.predictions)
        return a, b

    @property
    def worst(self) -> Array:
        """The indices of the inputs that differ: changed predictions first, then by error."""
        order = np.argsort(-self.errors, kind="stable")
        order = order[self.errors[order] > 0]
        changed = np.isin(order, [] if self.changed is None else self.changed)
        return np.concatenate([order[changed], order[~changed]])

    def _pair_outputs(self, first: Tensors, second: Tensors) -> dict[str, OutputPair]:
        shapes = [{name: rows.shape[1:] for name, rows in each.items()} for each in (first, second)]
        partners, pairs = pair_names(*shapes), {}
        for name in filter(partners.__contains__, first):
            other, why = partners[name]
            fitted = fit_rows(second[other], first[name].shape[1:])
            if fitted and (first[name].dtype == object) == (second[other].dtype == object):
                pairs[name] = OutputPair._of((name, other), first[name], fitted[0])
                if how := ", ".join(filter(None, (why and f"paired {why}", fitted[1]))):
                    self.notes.append(f"Output '{name}' is compared with '{other}', {how}.")
        for at, (side, outputs) in enumerate(zip(self.names, shapes, strict=True)):
            paired = {pair.names[at] for pair in pairs.values()}
            self.notes += [
                f"Output '{name}' of {side}, {format_shape(shape)} for each input, has no partner."
                for name, shape in outputs.items()
                if name not in paired
            ]
        if not pairs:
            raise RequestError(" ".join(["the two have no output to compare.", *self.notes]))
        return pairs

    def _discount_padding(self, *runners: Runner) -> set[str]:
        """Correct the figures of the outputs whose length varies, and return their names."""
        ragged = set()
        for name, pair in self.outputs.items():
            if any(n in runner.sizes for runner, n in zip(runners, pair.names, strict=True)):
                full = np.full(self._count, pair.values[0][0].size)
                a, b = (r.sizes.get(n, full) for r, n in zip(runners, pair.names, strict=True))
                errors, share = np.where(a == b, pair.errors, np.inf), a.sum() / full.sum()
                self.outputs[name] = replace(
                    pair, errors=errors, mean_error=pair.mean_error / share
                )
                self.notes.append(f"Output '{name}' varies in length; zeros fill its short rows.")
                ragged.add(name)
        return ragged

    def _predict(self, *models: Adapter) -> tuple[Array, Array] | None:
        for name, pair in self.outputs.items():
            if name in self._ragged or (self._labels is None and pair._is_embedding()):
                continue
            first, second = (np.squeeze(rows, _unit_axes(rows)) for rows in pair.values)
            if first.ndim == 2 and is_float(first) and first.size:
                meaning = f"the index of the highest value in '{name}'"
                predictions = _highest(first), _highest(second)
                known = (each.labels.get(n) for each, n in zip(models, pair.names, strict=True))
                self._class_names = next(filter(None, known), ())
                if are_probabilities(first) != are_probabilities(second) and not any(pair.nans):
                    self.notes.append(
                        f"Only {self.names[are_probabilities(second)]} gives probabilities. If the "
                        "other gives logits, a softmax is missing and the errors mean little."
                    )
            elif first.ndim == 1 and not is_float(first):
                meaning, predictions = f"the value of '{name}'", (first, second)
            elif first.ndim == 1 and self._labels is not None and set(self._labels) <= {0, 1}:
                threshold = 0.5 if first.min() >= 0 and first.max() <= 1 else 0
                meaning = f"whether '{name}' is above {threshold}"
                predictions = (first > threshold).astype(int), (second > threshold).astype(int)
            else:
                continue
            self.notes.append(f"A prediction is {meaning}.")
            return predictions
        if self._labels is not None:
            self.notes.append("No output holds scores or a class, so the labels were not used.")
        return None

    def _find_node(self, runners: Sequence[Runner], count: int) -> NodeFinding | None:
        if not (count and any(runner.model.graph for runner in runners)):
            return None
        # A hidden overflow leaves the answers alike, so the largest inputs are tried as well.
        rows = [*self.worst[: (count + 1) // 2].tolist(), *_largest_first(self._data)]
        rows = list(dict.fromkeys(rows))[:count]
        try:
            graphs = [Graph(runner) for runner in runners if runner.model.graph]
            pairs = pair_nodes(*graphs) if len(graphs) == 2 else {}
            node = first_bad_node(graphs, pairs, rows)
        except ModelError as error:
            self.notes.append(f"No node was checked: {error}.")
            return None
        sought = "overflow"
        if pairs:
            sought += f", and {count_of(len(pairs), 'pair')} of nodes for divergence,"
        self.notes.append(
            f"ONNX nodes were checked for {sought} on {len(rows)} of the inputs"
            + ("." if node else "; none was found.")
        )
        if node and node.kind == "overflow" and np.isfinite(self.errors[node.row]):
            self.notes.append(
                "The answers here can hide that overflow, as ONNX Runtime on a CPU computes most "
                "FP16 nodes in FP32. Hardware that computes in FP16 would not."
            )
        return node

    def _figures(self) -> list[tuple[str, str, str]]:
        figures = [("Largest error", f"{self.max_error:.3g}", "")]
        if self.cosine is not None:
            figures.append(("Lowest cosine similarity", f"{self.cosine.min():.6f}", ""))
        if (changed := self.changed) is not None:
            figures.append(("Changed predictions", f"{len(changed):,}", f"of {self._count:,}"))
        for letter, share in zip("AB", self.accuracy or (), strict=False):
            figures.append((f"Accuracy of {letter}", f"{share:.1%}", ""))
        return figures

    def _answers_to(self, row: int) -> list[str]:
        if self.predictions is None and self.cosine is not None:
            return [f"cosine similarity {self.cosine[row]:.6f}"]
        if self.predictions is None:
            values = max(self.outputs.values(), key=lambda pair: pair.errors[row]).values
            said = [summary(each[row, ...], listed=4) for each in values]
        else:
            said = [self._class_name(each[row]) for each in self.predictions]
        lines = [f"{letter}: {text}" for letter, text in zip("AB", said, strict=True)]
        if self._labels is not None:
            lines.append(f"label: {self._class_name(self._labels[row])}")
        return lines

    def _class_name(self, value: Any) -> str:
        if isinstance(value, bytes):
            return summary(np.array(value, object))
        if value == _NO_PREDICTION and any(any(pair.nans) for pair in self.outputs.values()):
            return "NaN"
        return self._class_names[int(value)] if 0 <= value < len(self._class_names) else str(value)

    def __repr__(self) -> str:
        title = f"A: {self.names[0]}, B: {self.names[1]}, on {count_of(self._count, 'input')}"
        lines = [f"{label}: {value} {unit}".strip() for label, value, unit in self._figures()]
        lines += [
            f"Input {row} differs by {self.errors[row]:.3g}; {', '.join(self._answers_to(row))}"
            for row in self.worst[:3]
        ]
        rows = [pair._cells() for pair in self.outputs.values()]
        return Table(_HEADER, rows, title, [*lines, str(self.node or ""), *self.notes]).text()

    def _repr_html_(self) -> str:
        sides = [
            [tag("span.badge.info", letter), tag("b", name)]
            for letter, name in zip("AB", self.names, strict=True)
        ]
        cards = [self._card(row) for row in self.worst[:_SHOWN_INPUTS]]
        return to_html(
            tag(".heading", sides, tag("span.muted", f"on {count_of(self._count, 'input')}")),
            tag(".stats", (stat(*figure) for figure in self._figures())),
            note("error", str(self.node)) if self.node else None,
            table(_HEADER, (pair._cells() for pair in self.outputs.values())),
            [tag("b", "The inputs that differ most"), tag(".gallery", cards)] if cards else None,
            tag("", (tag(".muted", text) for text in self.notes)),
        )

    def _card(self, row: int) -> Element:
        part, index, _ = self._data.locate(row)
        inputs = [rows[index, ...] for rows in part.values()]
        pictures = (picture(array, f"input {row}") for array in inputs)
        shown = next((each for each in pictures if each is not None), None)
        changed = self.changed is not None and row in self.changed
        return tag(
            ".card",
            tag("code.values", summary(inputs[0], listed=6)) if shown is None else shown,
            tag(
                "",
                tag(".muted", f"input {row}"),
                tag(".changed" if changed else "", (tag("", t) for t in self._answers_to(row))),
                tag(".muted", f"error {self.errors[row]:.3g}"),
            ),
        )


def _as_rows(data: Any, model: Contract | None) -> Rows:
    """Plain arrays are fitted to each model later. Other forms are read as `model` takes them."""
    named = data if isinstance(data, Mapping) else {"data": data}
    is_file, is_uneven = bool(paths_in(data)), any(map(is_ragged, named.values()))
    if model and (is_file or is_uneven or is_request_list(data) or hasattr(data, "columns")):
        requests = requests_of(model, data)
        return Rows(requests if model.batched else [_one_row(each) for each in requests])
    has_bare_rows = is_request_list(data) and any(map(np.isscalar, data[0].values()))
    if is_file or has_bare_rows or hasattr(data, "columns"):
        return _as_rows(columns_of(data), None)
    if is_request_list(data):
        return Rows([_as_part(request) for request in data])
    if is_uneven:
        return Rows([_one_row(row) for row in split_rows(named)])
    return Rows([_as_part(named)])


def _one_row(values: Mapping[str, Any]) -> Tensors:
    return {name: wire_array(name, value)[None] for name, value in values.items()}


def _as_part(named: Mapping[str, Any]) -> Tensors:
    arrays = {name: wire_array(name, value) for name, value in named.items()}
    counts = {name: len(array) if array.ndim else 0 for name, array in arrays.items()}
    if len(set(counts.values())) != 1 or 0 in counts.values():
        raise RequestError(
            "the data must be an array, or a dict of arrays of one length, with at least one "
            f"input along the first axis; the lengths are {counts}"
        )
    return arrays


def _as_labels(labels: object, count: int) -> Array:
    array = wire_array("labels", labels)
    if array.shape[:1] != (count,) or array.ndim > 2:
        raise RequestError(
            f"the data has {count_of(count, 'input')} and the labels have the shape "
            f"{format_shape(array.shape)}; give one class, or one one-hot row, for each input"
        )
    return array.reshape(count) if array.size == count else array.argmax(axis=1)


def _is_wide(rows: Array) -> bool:
    is_wide = is_float(rows) and rows.ndim > 1 and rows.size > 0 and rows.shape[-1] >= _WIDE
    return is_wide and not are_probabilities(rows)


def _unit_axes(rows: Array) -> tuple[int, ...]:
    return tuple(axis for axis in range(1, rows.ndim) if rows.shape[axis] == 1)


def _highest(scores: Array) -> Array:
    values = scores.astype(np.float64)
    return np.where(np.isnan(values).any(axis=1), _NO_PREDICTION, values.argmax(axis=1))


def _largest_first(data: Rows) -> list[int]:
    def sums(part: Tensors) -> Array:
        sizes = np.zeros(len(next(iter(part.values()))))
        for rows in filter(is_float, part.values()):
            sizes += np.abs(rows).reshape(len(rows), -1).sum(axis=1, dtype=np.float64)
        return sizes

    sizes = np.concatenate([sums(part) for part in data.parts])
    return list(np.argsort(-sizes, kind="stable").tolist())
