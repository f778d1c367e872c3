"""A TensorFlow graph's variables and tables: whether a run changes them, and which are unset."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from workbench._base.errors import LoadError
from workbench._base.tensorflow import import_tensorflow

# ScatterNd and TensorScatterAdd are not among these: they make a new tensor.
_WRITES = re.compile(
    r"Assign.*|(Resource)?(Scatter(?!Nd$|NdNonAliasing).*|(Sparse)?Apply.*|StridedSliceAssign)"
    r"|(Resource)?CountUpTo|LookupTable(Insert|Remove|Import).*"
    r"|Rng(ReadAnd)?Skip|Stateful(Uniform|StandardNormal|TruncatedNormal|RandomBinomial).*"
    r"|Queue(En|De)queue.*"
)


def changes_state(graph: Any, outputs: Iterable[str]) -> bool:
    """Whether computing these tensors of a GraphDef may write to a variable, table or queue."""
    functions = {each.signature.name: each for each in graph.library.function}
    nodes = _needed(graph, outputs)
    for node in nodes:  # grows by each function that is called
        if _WRITES.fullmatch(node.op):
            return True
        for name in _called_by(node):
            if name in functions:
                nodes += functions.pop(name).node_def
    return False


def refuse_unset(
    session: Any, graph: Any, outputs: Iterable[str], served: Iterable[str], file: Path
) -> None:
    """Raise if `outputs` need a variable or table that loading left without a value.

    `served` holds the outputs of every signature. No part of the model is run.
    """
    needed = _needed(graph, outputs)
    unset = _unset_variables(session, needed)
    # Keras 3 wraps each weight in a second variable, and only that one is restored into a graph.
    wrapped = {node.input[0] for node in graph.node if "/Initializer/ReadVariableOp" in node.name}
    if lost := [name for name in unset if name in wrapped]:
        raise LoadError(
            f"{file} does not restore its variable '{lost[0]}', so it can answer no request, here "
            "or on Triton. tf.saved_model.save writes a Keras 3 model so; export it with "
            "model.export(path) or server.add(name, model) instead"
        )
    if changes_state(graph, served):
        return  # it may give them their first values itself
    if unset:
        raise LoadError(
            f"{file} has no value for its variable '{unset[0]}', so it can answer no request; "
            "export it again, with that variable among those that are saved"
        )
    for node in needed:
        if node.op == "HashTableV2" and not _is_filled(session, node):
            raise LoadError(
                f"nothing in {file} fills its lookup table '{node.name}', so it can answer no "
                "request; export it again with main_op=tf.compat.v1.tables_initializer(), which "
                "simple_save calls legacy_init_op"
            )


def _needed(graph: Any, outputs: Iterable[str]) -> list[Any]:
    waiting, needed = list(outputs), []
    nodes = {node.name: node for node in graph.node}
    for tensor in waiting:
        if (node := nodes.pop(tensor.lstrip("^").partition(":")[0], None)) is not None:
            needed.append(node)
            waiting += node.input
    return needed


def _called_by(node: Any) -> Iterator[str]:
    yield node.op
    for value in node.attr.values():
        yield value.func.name
        yield from (each.name for each in value.list.func)


def _unset_variables(session: Any, nodes: Iterable[Any]) -> list[str]:
    ops = import_tensorflow().raw_ops
    tests = {}
    for node in nodes:
        if node.op == "VarHandleOp":
            tests[node.name] = ops.VarIsInitializedOp(resource=_handle(session, node))
        elif node.op == "VariableV2":
            tests[node.name] = ops.IsVariableInitialized(ref=_handle(session, node))
    return [name for name, is_set in session.run(tests).items() if not is_set]


def _is_filled(session: Any, table: Any) -> bool:
    tf = import_tensorflow()
    keys, default = (table.attr[name].type for name in ("key_dtype", "value_dtype"))
    found = tf.raw_ops.LookupTableFindV2(
        table_handle=_handle(session, table),
        keys=tf.zeros([1], keys),
        default_value=tf.zeros([], default),
    )
    try:
        session.run(found)
    except tf.errors.FailedPreconditionError:
        return False
    return True


def _handle(session: Any, node: Any) -> Any:
    return session.graph.get_operation_by_name(node.name).outputs[0]
