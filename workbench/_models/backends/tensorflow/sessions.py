"""TensorFlow graph sessions: running one, and inspecting its variables and tables."""

import logging
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from workbench._base.errors import LoadError, ModelError, RequestError
from workbench._base.tensorflow import import_tensorflow
from workbench._models.backends.arrays import ArrayInstance
from workbench._models.backends.base import Instance
from workbench._triton.config import ModelConfig
from workbench._triton.messages import InferRequest, InferResponse
from workbench._triton.tensors import (
    DTYPES,
    Array,
    NamedSignature,
    Tensors,
    TensorSpec,
    datatype_of,
    format_shape,
)

_log = logging.getLogger("workbench")
# ScatterNd and TensorScatterAdd are not among these: they make a new tensor.
_WRITES = re.compile(
    r"Assign.*|(Resource)?(Scatter(?!Nd$|NdNonAliasing).*|(Sparse)?Apply.*|StridedSliceAssign)"
    r"|(Resource)?CountUpTo|LookupTable(Insert|Remove|Import).*"
    r"|Rng(ReadAnd)?Skip|Stateful(Uniform|StandardNormal|TruncatedNormal|RandomBinomial).*"
    r"|Queue(En|De)queue.*"
)
# With a seed, each session would repeat the same draws. The Stateless ops are not among these.
_DRAWS = re.compile(
    r"Random(?!Dataset).*|(Parameterized)?TruncatedNormal|Multinomial|.*CandidateSampler"
    r"|SampleDistortedBoundingBox.*"
)


class Call:
    """A prepared run of a session. `feeds` and `fetches` map our names to the graph's tensors."""

    def __init__(self, session: Any, feeds: Mapping[str, str], fetches: Mapping[str, str]) -> None:
        self._feed_keys = tuple(feeds)
        self._fetch_keys = tuple(fetches)
        self._op_error = import_tensorflow().errors.OpError
        self._run = _callable(session, list(feeds.values()), list(fetches.values()))

    def run(self, inputs: Tensors) -> Tensors:
        try:
            results = self._run(*[inputs[key] for key in self._feed_keys])
        except KeyError as missing:
            raise RequestError(
                f"input {missing} is missing; TensorFlow needs it even if it is marked optional"
            ) from None
        except self._op_error as error:
            raise ModelError(f"TensorFlow failed: {cause_of(error)}") from error
        return dict(zip(self._fetch_keys, map(_as_array, results), strict=True))


class SessionInstance(ArrayInstance):
    may_be_pinned = True

    def __init__(
        self,
        config: ModelConfig,
        session: Any,
        call: Call,
        signatures: Mapping[str, NamedSignature],
    ) -> None:
        super().__init__(config)
        self._session, self._run, self._signatures = session, call.run, signatures
        self._calls: dict[str, Call] = {}

    def execute(self, inputs: Tensors) -> Tensors:
        return self._run(inputs)

    def signatures(self) -> Mapping[str, NamedSignature]:
        return self._signatures

    def for_signature(self, name: str) -> Instance:
        return _SignatureInstance(self, name)

    def call(self, name: str) -> Call:
        """Made on first use, since TensorFlow optimises the graph anew for each."""
        if name not in self._calls:
            named = self._signatures[name]
            self._calls[name] = Call(self._session, named.graph_inputs, named.graph_outputs)
        return self._calls[name]

    def close(self) -> None:
        # Closing frees the variables, but the graph and threads go only with the last reference.
        session, self._session, self._run, self._calls = self._session, None, _closed, {}
        if session is not None:
            session.close()


class _SignatureInstance(Instance):
    """A signature that the config does not describe, so that only the rows are checked."""

    def __init__(self, owner: SessionInstance, name: str) -> None:
        self._owner, self._name, self.gpu = owner, name, owner.gpu

    def gather(self, requests: Sequence[InferRequest]) -> Tensors:
        first = requests[0].inputs
        if len(requests) == 1:
            return first
        return {name: np.concatenate([each.inputs[name] for each in requests]) for name in first}

    def execute(self, gathered: Tensors) -> Tensors:
        return self._owner.call(self._name).run(gathered)

    def split(self, result: Tensors, requests: Sequence[InferRequest]) -> list[InferResponse]:
        if len(requests) == 1:
            return [InferResponse(result)]
        ends = np.cumsum([request.rows for request in requests])
        for name, array in result.items():
            if array.shape[:1] != (ends[-1],):
                raise ModelError(
                    f"signature '{self._name}' gave '{name}' the shape {format_shape(array.shape)} "
                    f"for a batch of {ends[-1]} rows; serve the model without batching"
                )
        return [
            InferResponse({name: array[end - each.rows : end] for name, array in result.items()})
            for each, end in zip(requests, ends, strict=True)
        ]


def _closed(inputs: Tensors) -> Tensors:
    raise ModelError("this instance has been unloaded")


def _as_array(result: Any) -> Array:
    """TensorFlow gives a tensor of rank 0 as a scalar."""
    return np.array(result, dtype=object) if isinstance(result, bytes) else np.asarray(result)


def _callable(session: Any, feeds: list[str], fetches: list[str]) -> Any:
    """A function from the feeds' values to the fetches'. It runs without the GIL."""
    try:
        from tensorflow.core.protobuf.config_pb2 import CallableOptions

        # Private, but it skips Session.run's Python, which costs more than a small model does.
        return session._make_callable_from_options(CallableOptions(feed=feeds, fetch=fetches))
    except Exception as error:
        _log.debug("using Session.make_callable, as the direct call is refused: %s", error)
        return session.make_callable(fetches, feed_list=feeds)


def tensor_spec(name: str, tf_dtype: Any, shape: Any) -> TensorSpec:
    """`shape` is a TensorShapeProto."""
    dtype = import_tensorflow().as_dtype(tf_dtype).base_dtype
    datatype = datatype_of(np.dtype(dtype.as_numpy_dtype)) if dtype.is_numpy_compatible else ""
    if datatype not in DTYPES:
        raise LoadError(
            f"tensor '{name}' has the type {dtype.name}, which the protocol cannot carry; "
            "export a signature that casts it"
        )
    return TensorSpec(
        name, datatype, None if shape.unknown_rank else tuple(dim.size for dim in shape.dim)
    )


def cause_of(error: Exception) -> str:
    """TensorFlow's message without the stack that created the failing node."""
    root: BaseException = error
    while root.__context__ is not None and hasattr(root.__context__, "error_code"):
        root = root.__context__
    return " ".join(str(getattr(root, "message", root)).split("\n\t [[")[0].split())


def changes_state(graph: Any, outputs: Iterable[str]) -> bool:
    """Whether computing these tensors may change a variable, table, queue or random generator."""
    return any(_WRITES.fullmatch(op) or _DRAWS.fullmatch(op) for op in _ops_run(graph, outputs))


def _ops_run(graph: Any, outputs: Iterable[str]) -> Iterator[str]:
    functions = {each.signature.name: each for each in graph.library.function}
    nodes = _needed(graph, outputs)
    for node in nodes:  # grows by each function that is called
        yield node.op
        for name in _called_by(node):
            if name in functions:
                nodes += _without_unused_seeds(functions.pop(name))


def _without_unused_seeds(function: Any) -> list[Any]:
    """A function's nodes, less the updates of a seed whose random numbers reach no output.

    Keras's LSTM and GRU draw a dropout mask even for inference, and then do not use it.
    """
    nodes = list(function.node_def)
    draws = {node.name for node in nodes if node.op.startswith("StatelessRandom")}
    if not draws or draws & (used := _data_sources(nodes, function.ret.values())):
        return nodes
    seeds = _data_sources(nodes, draws) - used
    return [node for node in nodes if node.op != "AssignVariableOp" or node.input[0] not in seeds]


def _data_sources(nodes: Iterable[Any], tensors: Iterable[str]) -> set[str]:
    """The nodes and arguments whose values flow into these tensors. Control edges carry none."""
    inputs = {node.name: node.input for node in nodes}
    waiting, found = list(tensors), set()
    for tensor in waiting:
        if not tensor.startswith("^") and (name := tensor.partition(":")[0]) not in found:
            found.add(name)
            waiting += inputs.get(name, ())
    return found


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
    if any(map(_WRITES.fullmatch, _ops_run(graph, served))):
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
