"""One request and all that came of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from workbench._base.display import Child, Table, note, stat, tag, to_html
from workbench._base.errors import RequestError, WorkbenchError
from workbench._debug.graph import StepReport, draw_graph
from workbench._debug.showing import Class, declared, first_row, summary, tensor_card, top_classes
from workbench._triton.client import Endpoint, as_curl, as_python
from workbench._triton.tensors import Array, Tensors


@dataclass(eq=False, repr=False)
class Probe:
    """Made by `model.probe`. A request that failed has an `error` and no `outputs`."""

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

    def __getitem__(self, name: str) -> Array:
        if self.error:
            raise self.error
        if name not in self.outputs:
            raise KeyError(f"no output {name!r}; the outputs are {list(self.outputs)}")
        return self.outputs[name]

    def top(self, output: str | None = None, count: int = 5) -> list[Class]:
        """The highest scores in an output's first row, each as (number, label, score)."""
        name = output or next(iter(self._output_names), "")
        if (row := first_row(self[name])) is None:
            raise RequestError(f"output '{name}' is {declared(self[name])}, not a row of scores")
        return top_classes(row, self._labels.get(name, ()), count)

    @property
    def curl(self) -> str:
        """A shell command that sends the same request."""
        return as_curl(self._endpoint, self.model, self.inputs, self.version)

    @property
    def python(self) -> str:
        """A tritonclient program that sends the same request."""
        return as_python(self._endpoint, self.model, self.inputs, self.version)

    def __repr__(self) -> str:
        outcome = "failed" if self.error else f"answered in {self.latency_ms:.1f} ms"
        rows = [
            (kind, name, declared(array), summary(array))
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
        timed = "In the server" if self.steps else "Round trip"
        facts = tag(
            ".stats",
            stat("Model", self.model) if named else None,
            stat("Version", str(self.version)) if self.version is not None else None,
            stat(timed, f"{self.latency_ms:.1f}", "ms") if self.latency_ms is not None else None,
        )
        outputs = [
            tensor_card(name, array, scores=self._labels.get(name, ()))
            for name, array in self.outputs.items()
        ]
        sent = [tensor_card(name, array) for name, array in self.inputs.items()]
        return [
            facts,
            note("error", str(self.error)) if self.error else None,
            tag(".cards", outputs) if outputs else None,
            draw_graph(self.steps, self._output_names, self.inputs)
            if self.steps
            else [tag(".muted", "Sent"), tag(".cards", sent)],
            (tag(".muted", text) for text in self.notes),
        ]
