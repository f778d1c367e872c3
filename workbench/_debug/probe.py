"""What `model.probe` returns: a request, its answer and, for an ensemble, a graph of its steps."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import fmean
from xml.etree.ElementTree import Element

from workbench._base.display import Child, Table, count_of, note, stat, tag, to_html
from workbench._base.errors import RequestError, WorkbenchError
from workbench._debug.images import tensor_picture
from workbench._debug.stream_display import joined, stream_stats, stream_view
from workbench._debug.tensor_display import (
    ClassScore,
    first_row,
    non_finite,
    summary,
    tensor_card,
    top_classes,
    type_and_shape,
)
from workbench._models.loading.ensemble_steps import Step
from workbench._server import Visit
from workbench._triton.client import Endpoint, InferResult, Stream, as_curl, as_python
from workbench._triton.client.snippets import as_stream_curl
from workbench._triton.config.contract import Contract
from workbench._triton.tensors import Array, Tensors, to_raw

_WIDTH, _HEIGHT, _LANE = 264, 42, 12
_COLUMN_GAP, _ROW_GAP = 16, 16
_THUMBNAIL = 32
_MOST_RESPONSES, _MOST_STREAM_BYTES = 10_000, 256 << 20  # a stream may never end
_TRACK = 160  # the whole request's time, on which each step's share is drawn


@dataclass(frozen=True, eq=False, repr=False)
class StepReport:
    """What one step of an ensemble did with a request.

    `model` and `version` ran the step, and `state` is "done", "failed" or "not run". `start_ms`
    counts from when the ensemble took the request, and `duration_ms` includes the wait in the
    queue. `inputs` and `outputs` go by the ensemble's names for the tensors. A failed step has an
    `error`.
    """

    model: str
    _input_names: Sequence[str]
    _output_names: Sequence[str]
    state: str = "not run"
    version: int | None = None
    start_ms: float | None = None
    duration_ms: float | None = None
    inputs: Tensors = field(default_factory=dict)
    outputs: Tensors = field(default_factory=dict)
    error: WorkbenchError | None = None

    @classmethod
    def _of(cls, step: Step, visit: Visit | None = None, origin_ns: int = 0) -> "StepReport":
        takes, gives = sorted(step.inputs.values()), sorted(step.outputs.values())
        if visit is None:
            return cls(step.model, takes, gives)
        return cls(
            step.model,
            takes,
            gives,
            "failed" if visit.error else "done",
            visit.version,
            (visit.began_ns - origin_ns) / 1e6,
            (visit.ended_ns - visit.began_ns) / 1e6,
            {step.inputs[name]: array for name, array in visit.inputs.items()},
            {step.outputs[n]: array for n, array in visit.outputs.items() if n in step.outputs},
            visit.error,
        )

    def __repr__(self) -> str:
        took = "" if self.duration_ms is None else f" after {self.duration_ms:.2f} ms"
        wiring = f"{', '.join(self._input_names)} -> {', '.join(self._output_names)}"
        return f"step {self.model} ({wiring}): {self.state}{took}"


@dataclass(eq=False, repr=False)
class Probe:
    """One request and its answer, from `model.probe`. `probe[name]` is an output array.

    `inputs` and `outputs` are arrays by name, and `notes` say how the inputs were made. `model`,
    `version` and `latency_ms` say who answered and how fast. A request that failed has an `error`
    and no outputs. For an ensemble, `steps` has a `StepReport` for each step.

    For a decoupled model, `responses` has each response, and `outputs` joins them along their
    first axis. Those that came before an error are kept.
    """

    model: str
    version: int | None  # None on a server that has no versions
    inputs: Tensors
    notes: list[str]
    _endpoint: Endpoint
    _labels: Mapping[str, Sequence[str]]
    _output_names: Sequence[str]
    outputs: Tensors = field(default_factory=dict)
    error: WorkbenchError | None = None
    latency_ms: float | None = None
    steps: list[StepReport] = field(default_factory=list)  # an ensemble's, in the config's order
    responses: list[InferResult] = field(default_factory=list)
    _streaming: Contract | None = None  # the model's, if it is decoupled
    _stream: Stream | None = None  # until it has been read

    def __getitem__(self, name: str) -> Array:
        if self.error:
            raise self.error
        if name not in self.outputs:
            raise KeyError(f"no output {name!r}; the outputs are {list(self.outputs)}")
        return self.outputs[name]

    def top(self, output: str | None = None, count: int = 5) -> list[ClassScore]:
        """Return the `count` highest scores in the first row, each as (number, label, score).

        `output` names the output to read. The default is the model's first.
        """
        name = output or next(iter(self._output_names), "")
        if (row := first_row(self[name])) is None:
            raise RequestError(
                f"output '{name}' is {type_and_shape(self[name])}, not a row of scores"
            )
        return top_classes(row, self._labels.get(name, ()), count)

    @property
    def curl(self) -> str:
        """A shell command that sends the same request."""
        if self._streaming:
            return as_stream_curl(self._endpoint, self._streaming, self.inputs, self.version)
        return as_curl(self._endpoint, self.model, self.inputs, self.version)

    @property
    def python(self) -> str:
        """A tritonclient program that sends the same request."""
        streams = bool(self._streaming)
        return as_python(self._endpoint, self.model, self.inputs, self.version, streams=streams)

    def _read_stream(self) -> None:
        """Wait for the responses, if any are to come. Another thread may watch, or close it."""
        if self._stream is None:
            return
        size = 0
        try:
            for response in self._stream:
                self.responses.append(response)
                size += sum(len(to_raw(array)) for array in response.values())
                if len(self.responses) == _MOST_RESPONSES or size > _MOST_STREAM_BYTES:
                    self.notes.append(
                        f"The stream was cut off after {len(self.responses):,} responses."
                    )
                    break
        except WorkbenchError as error:
            self.error = error
        self.outputs = joined(self.responses)
        self.latency_ms = self.responses[-1].latency_ms if self.responses else None
        self._stream = None

    def __repr__(self) -> str:
        took = "" if self.latency_ms is None else f" in {self.latency_ms:.1f} ms"
        answered = (
            f"sent {count_of(len(self.responses), 'response')}" if self._streaming else "answered"
        )
        outcome = "failed" if self.error else answered + took
        rows = [
            (kind, name, type_and_shape(array), summary(array))
            for kind, tensors in (("input", self.inputs), ("output", self.outputs))
            for name, array in tensors.items()
        ]
        version = "" if self.version is None else f", version {self.version}"
        title = f"{self.model}{version}, {outcome}"
        notes = [*map(repr, self.steps), str(self.error or ""), *self.notes]
        return Table(("", "Tensor", "Type", "Values"), rows, title, notes).text()

    def _repr_html_(self) -> str:
        return to_html(self._parts(named=True))

    def _parts(self, *, named: bool) -> Child:
        timed = (
            "In the server" if self.steps else "Last response" if self._streaming else "Round trip"
        )
        responses = self.responses[:]
        facts = tag(
            ".stats",
            stat("Model", self.model) if named else None,
            stat("Version", str(self.version)) if self.version is not None else None,
            stream_stats(responses) if self._streaming else None,
            stat(timed, f"{self.latency_ms:.1f}", "ms") if self.latency_ms is not None else None,
        )
        outputs = [
            tensor_card(name, array, scores=self._labels.get(name, ()))
            for name, array in self.outputs.items()
            if not self._streaming
        ]
        sent = [tensor_card(name, array) for name, array in self.inputs.items()]
        return [
            facts,
            note("error", str(self.error)) if self.error else None,
            tag(".cards", outputs) if outputs else stream_view(responses),
            draw_graph(self.steps, self._output_names, self.inputs)
            if self.steps
            else [tag(".muted", "Sent"), tag(".cards", sent)],
            (tag(".muted", text) for text in self.notes),
        ]


@dataclass(eq=False)
class _Node:
    """A step, a tensor or, with neither, a place where an edge passes through a row."""

    row: int
    sources: list["_Node"]
    step: StepReport | None = None
    tensor: str | None = None
    x: float = 0  # of its centre

    @property
    def width(self) -> int:
        return _LANE if self.step is None and self.tensor is None else _WIDTH

    @property
    def y(self) -> int:
        return 1 + self.row * (_HEIGHT + _ROW_GAP)


def draw_graph(steps: Sequence[StepReport], outputs: Sequence[str], sent: Tensors) -> Element:
    """Draw an ensemble from top to bottom as SVG, with each step's tensors and time."""
    nodes = _connect(steps)
    width = _place(nodes)
    height = max(node.y for node in nodes) + _HEIGHT + 1
    tensors = sent | {name: array for step in steps for name, array in step.outputs.items()}
    total_ms = max((step.start_ms or 0) + (step.duration_ms or 0) for step in steps)
    shapes = [_edge(source, node) for node in nodes for source in node.sources]
    for node in nodes:
        if node.step:
            shapes.append(_step(node, node.step, total_ms))
        elif name := node.tensor:
            role = "output" if name in outputs else "" if node.sources else "input"
            shapes.append(_tensor(node, name, role, tensors.get(name)))
    label = "The ensemble: " + "; ".join(map(repr, steps))
    box = {"width": width, "height": height, "viewBox": f"0 0 {width} {height}"}
    # It shrinks to fit only as far as its text stays legible, and then it scrolls.
    style = f"min-width:{0.75 * width:.0f}px"
    return tag(
        ".scroll", tag("svg.graph", shapes, role="img", aria_label=label, style=style, **box)
    )


def _connect(steps: Sequence[StepReport]) -> list[_Node]:
    made = {name for step in steps for name in step._output_names}
    given = [name for step in steps for name in step._input_names if name not in made]
    tensors = {name: _Node(0, [], tensor=name) for name in given}
    nodes, waiting = list(tensors.values()), list(steps)
    while ready := [step for step in waiting if tensors.keys() >= set(step._input_names)]:
        for step in ready:
            waiting.remove(step)
            row = 1 + max((tensors[name].row for name in step._input_names), default=0)
            node = _Node(row, [], step=step)
            for name in dict.fromkeys(step._input_names):
                source = tensors[name]
                while source.row < row - 1:
                    nodes.append(source := _Node(source.row + 1, [source]))
                node.sources.append(source)
            gives = {name: _Node(row + 1, [node], tensor=name) for name in step._output_names}
            tensors |= gives
            nodes += [node, *gives.values()]
    return nodes


def _place(nodes: Sequence[_Node]) -> int:
    """Put each node as nearly under its sources as its neighbours allow. Gives the width."""
    rows = defaultdict(list)
    for node in nodes:
        rows[node.row].append(node)
    for _, row in sorted(rows.items()):
        for node in row:
            node.x = fmean([source.x for source in node.sources] or [0])
        row.sort(key=lambda node: node.x)
        centre = fmean(node.x for node in row)
        for left, right in pairwise(row):
            right.x = max(right.x, left.x + (left.width + right.width) / 2 + _COLUMN_GAP)
        shift = centre - fmean(node.x for node in row)
        for node in row:
            node.x += shift
    margin = 1 - min(node.x - node.width / 2 for node in nodes)
    for node in nodes:
        node.x = round(node.x + margin)
    return int(max(node.x + node.width / 2 for node in nodes)) + 1


def _edge(source: _Node, target: _Node) -> Element:
    top, bottom = source.y + _HEIGHT, target.y
    middle = (top + bottom) / 2
    path = f"M{source.x} {top}C{source.x} {middle} {target.x} {middle} {target.x} {bottom}"
    if target.width == _LANE:
        path += f"v{_HEIGHT}"
    elif source.x == target.x:
        path += "m-4 -5l4 5l4 -5"
    return tag("path.edge", d=path)


def _frame(node: _Node, kind: str, hint: str, radius: int, *parts: Element | None) -> Element:
    box = tag("rect.box", width=_WIDTH, height=_HEIGHT, rx=radius)
    corner = f"translate({node.x - _WIDTH / 2} {node.y})"
    return tag(f"g.{kind}", tag("title", hint), box, parts, transform=corner)


def _step(node: _Node, step: StepReport, total_ms: float) -> Element:
    name = _cut(step.model, 20) + ("" if step.version is None else f" v{step.version}")
    right = {"x": _WIDTH - 12, "text_anchor": "end"}
    parts = [tag("text.name", name, x=12, y=18 if total_ms else 26)]
    if total_ms:
        parts.append(tag("rect.track", x=12, y=28, width=_TRACK, height=5))
        if step.state != "done":
            parts.append(tag("text.outcome", step.state, y=18, **right))
    if step.start_ms is not None and step.duration_ms is not None:
        left, length = (_TRACK * ms / (total_ms or 1) for ms in (step.start_ms, step.duration_ms))
        span = {"x": round(12 + left, 1), "width": round(max(2, length), 1)}
        parts.append(tag("rect.span", y=28, height=5, **span))
        parts.append(tag("text.outcome", f"{step.duration_ms:.2f} ms", y=34, **right))
    hint = f"{step!r}\n{step.error or ''}".strip()
    return _frame(node, f"step.{step.state.replace(' ', '-')}", hint, 8, *parts)


def _tensor(node: _Node, name: str, role: str, array: Array | None) -> Element:
    if array is None:
        title = tag("text.name", _cut(name, 26), x=12, y=26)
        side = tag("text.outcome", role, x=_WIDTH - 12, y=26, text_anchor="end")
        return _frame(node, "tensor.not-run", name, 4, title, side)
    url, bad_values, values = tensor_picture(array), non_finite(array), summary(array, listed=4)
    room = 31 if url else 37
    kind = tag("tspan.outcome", type_and_shape(array), dx=6)
    thumbnail = {"x": _WIDTH - _THUMBNAIL - 5, "y": 5, "width": _THUMBNAIL, "height": _THUMBNAIL}
    return _frame(
        node,
        "tensor.failed" if bad_values else "tensor",
        f"{role} {name} {type_and_shape(array)}\n{summary(array)}".strip(),
        4,
        tag(
            "text.name", _cut(name, max(8, room - 6 - len(type_and_shape(array)))), kind, x=12, y=18
        ),
        tag("text.outcome", _cut(bad_values or values, room), x=12, y=34),
        tag("image.thumbnail", href=url, **thumbnail) if url else None,
    )


def _cut(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"
