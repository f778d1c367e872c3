"""Finds the first node of an ONNX graph that overflows, or departs from another graph.

The nodes run in ONNX's reference evaluator, which keeps each tensor in its declared type. ONNX
Runtime on a CPU computes most FP16 nodes in FP32, and so hides what a GPU would show.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench._base.errors import ModelError
from workbench._debug.adapters import Runner
from workbench._debug.tensor_display import non_finite
from workbench._models.backends.onnx import in_running_order
from workbench._models.loading.agreement import is_float
from workbench._triton.tensors import Array, Tensors, datatype_of

# As a fraction of the tensor's largest value, by the narrowest type in either graph.
_TOLERANCES = {"bfloat16": 1e-1, "float16": 2e-2}
_FULL_PRECISION_TOLERANCE = 1e-3
_PASS_THROUGH_OPS = ("Cast", "Constant", "Identity")


@dataclass(frozen=True)
class NodeFinding:
    """The first ONNX node that goes wrong.

    `kind` is "overflow" or "divergence", and `side` names the model. `name`, `op_type`, `output`
    and `position` in the running order identify the node. `row` is the index of an input that shows
    the fault, and `cause` describes it.
    """

    kind: str
    side: str
    name: str
    op_type: str
    output: str
    position: int
    row: int
    cause: str

    def __str__(self) -> str:
        named = f"'{self.name}'" if self.name else f"that gives '{self.output}'"
        verb = "overflow" if self.kind == "overflow" else "diverge"
        return (
            f"The first node of {self.side} to {verb} is the {self.op_type} {named}: "
            f"on input {self.row}, {self.cause}."
        )


class Graph:
    def __init__(self, runner: Runner) -> None:
        import onnx
        from onnx.reference import ReferenceEvaluator

        self.runner = runner
        model = onnx.load(str(runner.model.graph))
        self.nodes = in_running_order(model.graph.node)
        del model.graph.node[:]
        model.graph.node.extend(self.nodes)
        self.weights = {tensor.name for tensor in model.graph.initializer}
        self._shapes = {
            tensor.name: [size.dim_value or -1 for size in tensor.type.tensor_type.shape.dim]
            for tensor in model.graph.input
        }
        try:
            self._evaluator = ReferenceEvaluator(model)
        except Exception as error:  # an operator that it lacks, for one
            raise self._cannot_run(error) from error

    def values(self, row: int) -> Tensors:
        """Every tensor in the graph, for one input."""
        request = {n: self._as_declared(n, a) for n, a in self.runner.request(row).items()}
        try:
            with np.errstate(all="ignore"):
                results: Any = self._evaluator.run(None, request, intermediate=True)
        except Exception as error:
            raise self._cannot_run(error) from error
        return {n: np.asarray(v) for n, v in results.items() if hasattr(v, "dtype")}

    def _as_declared(self, name: str, array: Array) -> Array:
        """A served model's config may `reshape` an input on its way to the graph."""
        shape = self._shapes.get(name, [])
        differs = shape and len(shape) != array.ndim and shape.count(-1) <= 1
        return array.reshape(shape) if differs else array

    def _cannot_run(self, error: Exception) -> ModelError:
        cause = str(error).strip().partition("\n")[0][:200]
        return ModelError(
            f"ONNX's reference evaluator cannot run {self.runner.model.name} ({cause})"
        )


def pair_nodes(first: Graph, second: Graph) -> dict[int, Any]:
    """The first graph's node for each position in the second: by output name, or else by order."""
    ours = [node for node in first.nodes if node.op_type not in _PASS_THROUGH_OPS]
    theirs = {
        at: node for at, node in enumerate(second.nodes) if node.op_type not in _PASS_THROUGH_OPS
    }
    by_output = {(node.op_type, node.output[0]): node for node in ours}
    keys = {at: (node.op_type, node.output[0]) for at, node in theirs.items()}
    named = {at: by_output[key] for at, key in keys.items() if key in by_output}
    if [node.op_type for node in ours] == [node.op_type for node in theirs.values()]:
        return dict(zip(theirs, ours, strict=True)) | named
    return named


def first_bad_node(
    graphs: Sequence[Graph], pairs: dict[int, Any], rows: Sequence[int]
) -> NodeFinding | None:
    findings: list[NodeFinding | None] = []
    for row in rows:
        values = [graph.values(row) for graph in graphs]
        findings += [next(_overflows(g, v, row), None) for g, v in zip(graphs, values, strict=True)]
        if pairs:
            findings.append(next(_divergences(graphs[1], pairs, values[0], values[1], row), None))
    found = filter(None, findings)
    return min(found, key=lambda each: (each.position, each.kind != "overflow"), default=None)


def _overflows(graph: Graph, values: Tensors, row: int) -> Iterator[NodeFinding]:
    for position, node in enumerate(graph.nodes):
        for output in filter(values.__contains__, node.output):
            if not (bad_values := non_finite(values[output])):
                continue
            inputs = [values[name] for name in node.input if name in values]
            # A mask may hold infinities on purpose; only a node that makes new ones is to blame.
            if inputs and not any(map(non_finite, inputs)):
                array = values[output]
                most = max(map(largest, inputs))
                noun = "value" if np.count_nonzero(~np.isfinite(array)) == 1 else "values"
                cause = (
                    f"its {datatype_of(array.dtype)} output has {bad_values} {noun} from finite "
                    f"inputs of up to {most:.5g}"
                    + " (FP16 ends at 65504)"
                    * (array.dtype == np.float16)
                )
                yield _finding("overflow", graph, position, output, row, cause)


def _divergences(
    graph: Graph, pairs: dict[int, Any], expected: Tensors, actual: Tensors, row: int
) -> Iterator[NodeFinding]:
    types = {array.dtype.name for array in (*expected.values(), *actual.values())}
    tolerance = max(_TOLERANCES.get(name, _FULL_PRECISION_TOLERANCE) for name in types)
    for position, partner in sorted(pairs.items()):
        node = graph.nodes[position]
        for ours, theirs in zip(partner.output, node.output, strict=False):
            if gap := _max_difference(expected.get(ours), actual.get(theirs), tolerance):
                cause = f"its output differs by {gap:.3g}, in values of up to "
                cause += f"{largest(expected[ours]):.3g}"
                for old, new in zip(partner.input, node.input, strict=False):
                    change = _max_difference(expected.get(old), actual.get(new), tolerance / 10)
                    if change and new in graph.weights:
                        cause += f"; its weight '{new}' differs by {change:.3g}"
                yield _finding("divergence", graph, position, theirs, row, cause)


def _max_difference(expected: Array | None, actual: Array | None, tolerance: float) -> float:
    """The largest difference, or 0 if it is within the tolerance or there is none to take."""
    if expected is None or actual is None or expected.shape != actual.shape:
        return 0.0
    if expected.dtype.kind in "OSU" or actual.dtype.kind in "OSU":
        return 0.0
    gap = float(abs_differences(expected, actual).max(initial=0))
    return gap if gap > tolerance * largest(expected) * is_float(expected) + 1e-6 else 0.0


def abs_differences(first: Array, second: Array) -> Array:
    """Absolute differences, where two NaNs differ by 0, and a NaN and a number by infinity."""
    if object in (first.dtype, second.dtype):
        return np.asarray(first != second, np.float64)
    a, b = first.astype(np.float64), second.astype(np.float64)
    with np.errstate(all="ignore"):
        differences = np.nan_to_num(np.abs(a - b), nan=np.inf, posinf=np.inf)
    return np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0.0, differences)


def largest(array: Array) -> float:
    """The size of the largest finite value."""
    if array.dtype.kind in "OSU":
        return 0.0
    sizes = np.abs(array.astype(np.float64))
    return float(np.max(sizes, initial=0, where=np.isfinite(sizes)))


def _finding(kind: str, graph: Graph, at: int, output: str, row: int, cause: str) -> NodeFinding:
    node = graph.nodes[at]
    return NodeFinding(
        kind, graph.runner.model.name, node.name, node.op_type, output, at, row, cause
    )
