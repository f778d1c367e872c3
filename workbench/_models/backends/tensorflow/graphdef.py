"""Frozen TensorFlow graphs. They have no signature, so tensors go by their nodes' names."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from google.protobuf import message, text_format

from workbench._base.errors import LoadError
from workbench._base.files import decode_text
from workbench._base.tensorflow import import_tensorflow
from workbench._models.backends.tensorflow.savedmodel_files import PROTO_FILES
from workbench._models.backends.tensorflow.sessions import cause_of, tensor_spec
from workbench._triton.config.findings import nearest, quoted
from workbench._triton.tensors import TensorSpec

_VARIABLES = {"Variable", "VariableV2", "VarHandleOp"}
_TABLE_INITIALIZERS = ("InitializeTable", "LookupTableImport")
_LISTED = 10


def read_graph(file: Path) -> Any:
    """The GraphDef in a binary or text file."""
    if file.is_dir() or file.name in PROTO_FILES:
        raise LoadError(f"{file} is a SavedModel or a folder, but a frozen graph is one file")
    try:
        content = file.read_bytes()
    except OSError as error:
        raise LoadError(f"cannot read {file}: {error.strerror}") from None
    new = import_tensorflow().compat.v1.GraphDef
    try:
        graph = new.FromString(content)
    except message.DecodeError:
        try:
            graph = text_format.Parse(decode_text(content), new())
        except (text_format.ParseError, UnicodeDecodeError):
            graph = new()
    if not graph.node:
        raise LoadError(f"{file} is cut short or is not a GraphDef; copy or freeze it again")
    if variable := next((node for node in graph.node if node.op in _VARIABLES), None):
        raise LoadError(
            f"{file} is not frozen: '{variable.name}' is a variable, whose value is not in the "
            "file. Run workbench convert on the graph's checkpoint"
        )
    return graph


def import_graph(definition: Any, file: Path) -> None:
    """Into the default graph, on whichever device is current."""
    for node in definition.node:
        node.device = ""
    try:
        import_tensorflow().import_graph_def(definition, name="")
    except Exception as error:  # from ValueError to NotFoundError, for an op that is not known
        raise LoadError(f"TensorFlow cannot load {file}: {cause_of(error)}") from error


def table_initializers(graph: Any) -> list[Any]:
    """What must run once before the graph's lookup tables work."""
    return [op for op in graph.get_operations() if op.type.startswith(_TABLE_INITIALIZERS)]


def find_tensor(graph: Any, name: str) -> Any:
    """`name` is a node's, with or without the number of its output."""
    try:
        return graph.get_tensor_by_name(name if ":" in name else f"{name}:0")
    except (KeyError, ValueError):
        guess = nearest(name, [op.name for op in graph.get_operations() if op.outputs])
        ends = final_tensors(graph)
        raise LoadError(
            f"the graph has no tensor '{name}'; "
            + (f"did you mean '{guess}'? " if guess else "")
            + f"its inputs are {listed(needed_inputs(ends, ()))} and it ends in {listed(ends)}"
        ) from None


def short_name(tensor: Any) -> str:
    name: str = tensor.name
    return name.removesuffix(":0")


def listed(tensors: Sequence[Any]) -> str:
    more = f" and {len(tensors) - _LISTED} more" if len(tensors) > _LISTED else ""
    return quoted(map(short_name, tensors[:_LISTED])) + more


def final_tensors(graph: Any) -> list[Any]:
    """Those that are computed from an input and that nothing uses: most likely the outputs."""
    operations = graph.get_operations()
    reached = [op for op in operations if op.type == "Placeholder"]
    seen = set(reached)
    for op in reached:
        users = {user for tensor in op.outputs for user in tensor.consumers()} - seen
        seen |= users
        reached += users
    return [
        op.outputs[0]
        for op in operations
        if op in seen and op.type != "Placeholder" and op.outputs
        if not any(tensor.consumers() for tensor in op.outputs)
    ]


def needed_inputs(outputs: Iterable[Any], fed: Iterable[Any]) -> list[Any]:
    """The placeholders that computing `outputs` reads, once the tensors `fed` are given."""
    given = {tensor.name for tensor in fed}
    reached = [*dict.fromkeys(tensor.op for tensor in outputs if tensor.name not in given)]
    seen = set(reached)
    for op in reached:
        sources = {*op.control_inputs, *(t.op for t in op.inputs if t.name not in given)} - seen
        seen |= sources
        reached += sources
    placeholders = [op.outputs[0] for op in reached if op.type == "Placeholder"]
    return sorted((each for each in placeholders if each.name not in given), key=short_name)


def find_ends(
    graph: Any, inputs: Iterable[str], outputs: Iterable[str]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The named tensors, with the likely outputs if none is named and the inputs they need."""
    feeds = {name: find_tensor(graph, name) for name in inputs}
    fetches = {name: find_tensor(graph, name) for name in outputs}
    fetches = fetches or {short_name(tensor): tensor for tensor in final_tensors(graph)}
    needed = needed_inputs(fetches.values(), feeds.values())
    return feeds | {short_name(tensor): tensor for tensor in needed}, fetches


def specs_of(tensors: dict[str, Any]) -> tuple[TensorSpec, ...]:
    return tuple(tensor_spec(name, t.dtype, t.shape.as_proto()) for name, t in tensors.items())
