"""Rewrites an FP32 ONNX graph so that it computes in FP16 only where that is safe.

Nearly all of a network's time goes to convolutions and matrix products, so those go to FP16. The
cheap nodes after them stay in FP16, which saves casts. Every other node keeps FP32: normalisations,
reductions, exponentials, products of two tensors, loops, and any operator that is not listed here.

Two things keep even a matrix product in FP32: its result becomes an index or an angle, or its input
may lie outside FP16's range.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from workbench._models.backends.onnx import in_running_order, tensors_read

_FP16 = np.finfo(np.float16)
_HEAVY = {"Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul"}
_CHEAP = {
    *("Add", "Clip", "LeakyRelu", "MaxPool", "Relu", "Concat", "DepthToSpace", "Flatten"),
    *("Identity", "Pad", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze"),
}
# These bring large values back into range, or read none.
_BOUNDING = {
    *("Clip", "Div", "Log", "Reciprocal", "Shape", "Sigmoid", "Softmax", "Sqrt", "Tanh"),
    *(f"{kind}Normalization" for kind in ("Batch", "Group", "Instance", "Layer", "Lp", "RMS")),
}
# The first input of each operator from which on rounding would change the result altogether.
# FP16 holds whole numbers only up to 2,048.
_EXACT_FROM = {
    **dict.fromkeys(("Ceil", "Cos", "Equal", "Floor", "Mod", "OneHot", "Range", "Round", "Sin"), 0),
    **dict.fromkeys(("Gather", "GatherElements", "GatherND", "GridSample", "Resize"), 1),
}


def to_mixed_precision(model: Any) -> Any:
    """A copy of the model. Its inputs and outputs keep their types, so clients do not change."""
    from onnx import TensorProto, shape_inference

    model = shape_inference.infer_shapes(model)
    graph = model.graph
    nodes, constants = in_running_order(graph.node), _constants(graph)
    # Old exporters list the weights among the inputs.
    for listed in [tensor for tensor in graph.input if tensor.name in constants]:
        graph.input.remove(listed)
    model.ir_version = max(model.ir_version, 4)
    types = {
        each.name: each.type.tensor_type.elem_type
        for each in (*graph.input, *graph.value_info, *graph.output)
    } | {name: tensor.data_type for name, tensor in constants.items()}
    floats = {name for name, kind in types.items() if kind == TensorProto.FLOAT}
    weights = {name: tensor for name, tensor in constants.items() if name in floats}
    chosen = _half_nodes(nodes, types, floats, weights)
    nodes = list(_rewritten(graph, nodes, chosen, floats, weights))
    _keep_needed(graph, nodes)
    return model


def _constants(graph: Any) -> dict[str, Any]:
    return {tensor.name: tensor for tensor in graph.initializer} | {
        node.output[0]: node.attribute[0].t
        for node in graph.node
        if node.op_type == "Constant" and node.attribute[0].name == "value"
    }


def _half_nodes(
    nodes: Sequence[Any], types: Mapping[str, int], floats: set[str], weights: Mapping[str, Any]
) -> set[int]:
    """The positions of the nodes that may compute in FP16."""
    from onnx.numpy_helper import to_array

    sizes = {name: np.abs(to_array(tensor)).max(initial=0) for name, tensor in weights.items()}
    large = {name for name, size in sizes.items() if size > _FP16.max}
    tiny = {name for name, size in sizes.items() if 0 < size < _FP16.smallest_normal}
    unrounded = tiny | _guarded_softmaxes(nodes)
    exact, half, chosen = _exact_tensors(nodes, types, floats), set(weights), set()
    for position, node in enumerate(nodes):
        inputs = set(filter(None, node.input))
        is_large = node.op_type == "Exp" or not large.isdisjoint(tensors_read(node))
        if is_large and node.op_type not in _BOUNDING:
            large.update(node.output)
        is_known = not node.domain and node.output[0] in floats and all(map(types.get, inputs))
        if not is_known or is_large or inputs & unrounded or exact.intersection(node.output):
            continue
        follows = inputs & floats <= half and bool(inputs & floats - weights.keys())
        if node.op_type in _HEAVY or (node.op_type in _CHEAP and follows):
            chosen.add(position)
            half.update(node.output)
    return chosen


def _guarded_softmaxes(nodes: Sequence[Any]) -> set[str]:
    """PyTorch's attention replaces NaN after its softmax. TensorRT cannot fuse that in FP16."""
    softmaxes = {node.output[0] for node in nodes if node.op_type == "Softmax"}
    return {n.output[0] for n in nodes if n.op_type == "Where" and softmaxes.intersection(n.input)}


def _exact_tensors(nodes: Sequence[Any], types: Mapping[str, int], floats: set[str]) -> set[str]:
    """Those from whose values an index, a whole number or an angle is computed."""
    from onnx import TensorProto

    exact: set[str] = set()
    for node in reversed(nodes):
        if node.op_type in ("Shape", "Size"):
            continue
        if exact.intersection(node.output):
            exact.update(tensors_read(node))
        elif node.op_type in _EXACT_FROM:
            exact.update(node.input[_EXACT_FROM[node.op_type] :])
        elif node.op_type in ("Cast", "CastLike") and node.input[0] in floats:
            is_whole = "INT" in TensorProto.DataType.Name(types.get(node.output[0], 0))
            exact.update(node.input[:1] if is_whole else ())
        exact.discard("")  # an optional input that is left out
    return exact


def _rewritten(
    graph: Any, nodes: Sequence[Any], chosen: set[int], floats: set[str], weights: Mapping[str, Any]
) -> Iterator[Any]:
    """Each FP32 tensor keeps its name, and the chosen nodes use an FP16 twin of it."""
    from onnx import TensorProto, helper, numpy_helper

    twins: dict[str, str] = {}
    for position, node in enumerate(nodes):
        if position not in chosen:
            yield node
            continue
        for name in dict.fromkeys(n for n in node.input if n in floats and n not in twins):
            twins[name] = f"{name}/as_fp16"
            if name in weights:
                rounded = numpy_helper.to_array(weights[name]).astype(np.float16)
                graph.initializer.append(numpy_helper.from_array(rounded, twins[name]))
            else:
                yield helper.make_node("Cast", [name], [twins[name]], to=TensorProto.FLOAT16)
        results = [name for name in node.output if name in floats]
        twins |= {name: f"{name}/as_fp16" for name in results}
        for names in (node.input, node.output):
            names[:] = [twins.get(name, name) for name in names]
        yield node
        for name in results:
            yield helper.make_node("Cast", [twins[name]], [name], to=TensorProto.FLOAT)


def _keep_needed(graph: Any, nodes: Sequence[Any]) -> None:
    """Make these the graph's nodes, without the casts and weights that nothing reads."""
    needed, kept = {output.name for output in graph.output}, []
    for node in reversed(nodes):
        if needed.intersection(node.output):
            needed.update(filter(None, tensors_read(node)))
            kept.append(node)
    del graph.node[:], graph.value_info[:]
    graph.node.extend(reversed(kept))
    for position in reversed(range(len(graph.initializer))):
        if graph.initializer[position].name not in needed:
            del graph.initializer[position]
