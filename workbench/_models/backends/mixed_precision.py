"""Rewrites an FP32 ONNX graph so that it computes in FP16 only where that is safe.

Nearly all of a network's time goes to convolutions and matrix products, so those go to FP16. The
cheap nodes after them stay in FP16, which saves casts. Every other node keeps FP32: normalisations,
reductions, exponentials, products of two tensors, loops, and any operator that is not listed here.

Two things keep even a matrix product in FP32: its result becomes an index or an angle, or its input
may lie outside FP16's range.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from workbench._models.backends.onnx import in_running_order, tensors_read

_LARGEST, _SMALLEST = 65504, 2**-14  # of FP16's normal numbers
_HEAVY = {"Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul"}
_CHEAP = {
    *("Add", "Clip", "LeakyRelu", "MaxPool", "Relu", "Concat", "DepthToSpace", "Flatten"),
    *("Identity", "Pad", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze"),
}
# These bring large values back into range, or read none.
_BOUNDING = {
    *("Cos", "Erf", "Log", "Reciprocal", "Shape", "Sigmoid", "Sin", "Softmax", "Sqrt", "Tanh"),
    *(f"{kind}Normalization" for kind in ("Batch", "Group", "Instance", "Layer", "Lp", "RMS")),
}
_KEEPING_TINY = {"Cast", "CastLike", "Gather", "Identity", "Mul", "Reshape", "Transpose"}
# The first input of each operator from which on rounding would change the result altogether.
# FP16 holds whole numbers only up to 2,048.
_EXACT_FROM = {
    **dict.fromkeys(("Ceil", "Equal", "Floor", "Mod", "OneHot", "Range", "Round"), 0),
    **dict.fromkeys(("Cos", "Sin", "Tan"), 0),
    **dict.fromkeys(("Gather", "GatherElements", "GatherND", "GridSample", "Resize"), 1),
}


def to_mixed_precision(model: Any) -> Any:
    """A copy of the model. Its inputs and outputs keep their types, so clients do not change."""
    from onnx import ModelProto, inliner

    if model.functions:
        model = inliner.inline_local_functions(model)
    result = ModelProto(
        ir_version=max(model.ir_version, 4),
        opset_import=model.opset_import,
        functions=model.functions,
    )
    graph, stored = result.graph, {tensor.name: tensor for tensor in model.graph.initializer}
    graph.name = model.graph.name
    # Old exporters list the weights among the inputs.
    graph.input.extend(each for each in model.graph.input if each.name not in stored)
    graph.output.extend(model.graph.output)
    graph.sparse_initializer.extend(model.graph.sparse_initializer)
    nodes = in_running_order(model.graph.node)
    types = _types(result, nodes, model.graph)
    floats = {name for name, kind in types.items() if kind == "FLOAT"}
    weights = {name: each for name, each in _constants(model.graph).items() if name in floats}
    unrounded = _out_of_range(nodes, _sizes(model.graph), floats) | _fused_in_fp32(nodes)
    chosen = _half_nodes(nodes, types, floats, set(weights), unrounded)
    needed = _add_needed(graph, list(_rewritten(graph, nodes, chosen, floats, weights)))
    graph.initializer.extend(tensor for name, tensor in stored.items() if name in needed)
    return result


def _bodies(node: Any) -> list[Any]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def _with_bodies(graph: Any) -> list[Any]:
    """The graphs inside its Ifs and Loops, and then the graph itself."""
    return [*(body for node in _innermost_first(graph.node) for body in _bodies(node)), graph]


def _innermost_first(nodes: Sequence[Any]) -> Iterator[Any]:
    for node in nodes:
        for body in _bodies(node):
            yield from _innermost_first(body.node)
        yield node


def _types(empty: Any, nodes: Sequence[Any], original: Any) -> dict[str, str]:
    """Inferred without the weights' values, which inference would copy several times."""
    from onnx import ModelProto, TensorProto, helper, shape_inference

    model = ModelProto()
    model.CopyFrom(empty)
    model.graph.node.extend(nodes)
    model.graph.value_info.extend(original.value_info)
    for tensor in original.initializer:
        if math.prod(tensor.dims) < 100:  # it may be a shape
            model.graph.initializer.append(tensor)
        else:
            info = helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
            model.graph.input.append(info)
    types: dict[str, int] = {}
    for graph in _with_bodies(shape_inference.infer_shapes(model).graph):
        described = (*graph.input, *graph.value_info, *graph.output)
        types |= {each.name: each.type.tensor_type.elem_type for each in described}
        types |= {tensor.name: tensor.data_type for tensor in graph.initializer}
    return {name: TensorProto.DataType.Name(kind) for name, kind in types.items() if kind}


def _constants(graph: Any, operators: Sequence[str] = ("Constant",)) -> dict[str, Any]:
    from onnx import helper, numpy_helper

    constants = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        for attribute in node.attribute if node.op_type in operators else ():
            value = helper.get_attribute_value(attribute)
            if attribute.name == "value":
                constants[node.output[0]] = value
            elif attribute.name in ("value_float", "value_floats"):
                constants[node.output[0]] = numpy_helper.from_array(np.array(value, np.float32))
    return constants


def _half_nodes(
    nodes: Sequence[Any],
    types: Mapping[str, str],
    floats: set[str],
    weights: set[str],
    unrounded: set[str],
) -> set[int]:
    """The positions of the nodes that may compute in FP16."""
    exact: set[str] = set()
    _add_exact(exact, nodes, types)
    half, chosen = set(weights), set()
    for position, node in enumerate(nodes):
        inputs = set(filter(None, node.input))
        is_known = not node.domain and node.output[0] in floats and all(map(types.get, inputs))
        if not is_known or inputs & unrounded or exact.intersection(node.output):
            continue
        varying = (inputs & floats) - weights
        if node.op_type in _HEAVY or (node.op_type in _CHEAP and varying and varying <= half):
            chosen.add(position)
            half.update(node.output)
    return chosen


def _sizes(graph: Any) -> dict[str, float]:
    """The largest magnitude in each constant."""
    from onnx.numpy_helper import to_array

    return {
        name: float(np.abs(values).max(initial=0))
        for each in _with_bodies(graph)
        for name, tensor in _constants(each, ("Constant", "ConstantOfShape")).items()
        if (values := to_array(tensor)).dtype.kind in "fi"
    }


def _out_of_range(nodes: Sequence[Any], sizes: Mapping[str, float], floats: set[str]) -> set[str]:
    """The tensors that may be too large or too small for FP16."""
    huge = {name for name, size in sizes.items() if size > _LARGEST}
    large = huge & floats  # a slice may end at a huge integer
    tiny = {name for name, size in sizes.items() if 0 < size < _SMALLEST}

    def is_large(node: Any) -> bool:
        first, second = [*node.input, "", ""][:2]
        if node.op_type == "Exp" or (node.op_type == "Mul" and first == second):
            return True
        if node.op_type == "Pow" and second in sizes:
            return sizes[second] > 1
        if node.op_type in ("Cast", "CastLike") and first in huge:
            return node.output[0] in floats
        if node.op_type == "Clip":  # only an upper limit bounds it
            return first in large and len(node.input) < 3 and not node.attribute
        if node.op_type == "Div":  # a computed or a large divisor is there to normalise
            return second in tiny or (first in large and second in sizes and second not in huge)
        return node.op_type not in _BOUNDING and not large.isdisjoint(tensors_read(node))

    for node in _innermost_first(nodes):
        if is_large(node):
            large.update(filter(None, node.output))
        if node.op_type in _KEEPING_TINY and tiny.intersection(node.input):
            tiny.update(node.output)
    return large | tiny


def _fused_in_fp32(nodes: Sequence[Any]) -> set[str]:
    """Tensors that TensorRT fuses with their reader, which a cast would prevent.

    They are quantised values, and PyTorch's attention, which replaces NaN after its softmax.
    """
    softmaxes = {node.output[0] for node in nodes if node.op_type == "Softmax"}
    return {
        node.output[0]
        for node in nodes
        if node.op_type == "DequantizeLinear"
        or (node.op_type == "Where" and softmaxes.intersection(node.input))
    }


def _add_exact(exact: set[str], nodes: Sequence[Any], types: Mapping[str, str]) -> None:
    """Add the tensors from whose values an index, a whole number or an angle is computed."""

    def is_whole(name: str) -> bool:
        return "INT" in types.get(name, "") or types.get(name) == "BOOL"

    for node in reversed(nodes):
        if node.op_type in ("Shape", "Size"):
            continue
        if exact.intersection(node.output):
            exact.update(tensors_read(node))
        elif node.op_type in _EXACT_FROM:
            exact.update(node.input[_EXACT_FROM[node.op_type] :])
        elif node.op_type in ("Cast", "CastLike") and not is_whole(node.input[0]):
            exact.update(node.input[:1] if "INT" in types.get(node.output[0], "") else ())
        exact.discard("")  # an optional input that is left out
        for body in _bodies(node):
            _add_exact(exact, body.node, types)
            if any(each.name in exact and not is_whole(each.name) for each in body.input):
                exact.update(filter(None, node.input))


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


def _add_needed(graph: Any, nodes: Sequence[Any]) -> set[str]:
    """Add the nodes, without those that nothing reads. Returns the tensors that are read."""
    needed, kept = {output.name for output in graph.output}, []
    for node in reversed(nodes):
        if needed.intersection(node.output):
            needed.update(filter(None, tensors_read(node)))
            kept.append(node)
    graph.node.extend(reversed(kept))
    return needed
