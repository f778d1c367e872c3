"""Frozen graphs and TensorFlow 1 checkpoints, which are opened in a session to be converted."""

import json
import re
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from workbench._base.cpus import core_count
from workbench._base.errors import LoadError
from workbench._base.tensorflow import import_tensorflow
from workbench._models.adding.importers.tensorflow import Names, TensorFlowImporter
from workbench._models.backends.base import ModelSource
from workbench._models.backends.conversion import savedmodel_to_onnx
from workbench._models.backends.formats import CHECKPOINT_PART
from workbench._models.backends.parameters import text_parameter
from workbench._models.backends.tensorflow import graphdef
from workbench._models.backends.tensorflow.sessions import cause_of
from workbench._models.repository import ModelFolder
from workbench._triton.config import ModelConfig
from workbench._triton.config.findings import quoted
from workbench._triton.tensors import Signature, Tensors

_LAST_LAYERS = re.compile("(Softmax|Sigmoid|ArgMax|(Bias)?Add|(Batch)?MatMul)(V[0-9])?")


def checkpoint_prefix(path: Path) -> Path | None:
    """The common start of a checkpoint's file names, given that, one file, or their folder."""
    if path.is_dir():
        metas = sorted(path.glob("*.meta"))
        if len(metas) > 1:
            raise LoadError(f"{path} holds several checkpoints; name one, such as {metas[-1]}")
        return metas[0].with_suffix("") if metas else None
    prefix = path.with_name(CHECKPOINT_PART.sub("", path.name))
    if Path(f"{prefix}.meta").is_file():
        return prefix
    if Path(f"{prefix}.index").is_file():
        raise LoadError(
            f"{prefix}.meta is missing, so the checkpoint has weights but no graph; build the "
            "model in Python, restore it, and export it with server.add(name, model)"
        )
    return None


class Graph:
    """An open session, and the tensors that are fed to it and fetched from it."""

    def __init__(self, path: Path, shapes: Mapping[str, Sequence[int]], values: Names) -> None:
        """`shapes` and `values` are for placeholders, by their names in the graph."""
        self._tf = tf = import_tensorflow()
        self._prefix = checkpoint_prefix(path)
        config = tf.compat.v1.ConfigProto(
            device_count={"GPU": 0},
            intra_op_parallelism_threads=core_count(),
            inter_op_parallelism_threads=core_count(),
        )
        self._session = tf.compat.v1.Session(graph=tf.Graph(), config=config)
        self._feeds: dict[str, Any] = {}
        self._fetches: dict[str, Any] = {}
        with self._session.graph.as_default() as graph:
            if self._prefix:
                self._restore(self._prefix, shapes, values)
            else:
                definition = graphdef.read_graph(path)
                _override_placeholders(definition, shapes, values)
                graphdef.import_graph(definition, path)
            self._fillers = graphdef.table_initializers(graph)
            self._session.run(self._fillers)

    def _restore(self, prefix: Path, shapes: Mapping[str, Sequence[int]], values: Names) -> None:
        v1 = self._tf.compat.v1
        try:
            meta = v1.MetaGraphDef.FromString(Path(f"{prefix}.meta").read_bytes())
            _override_placeholders(meta.graph_def, shapes, values)
            if saver := v1.train.import_meta_graph(meta, clear_devices=True):
                saver.restore(self._session, str(prefix))
        except LoadError:
            raise
        except Exception as error:  # a damaged file raises anything from KeyError to DataLossError
            raise LoadError(
                f"TensorFlow cannot restore {prefix}; check that its .meta, .index and .data "
                f"files were copied whole. {cause_of(error)}"
            ) from error

    def name_tensors(self, inputs: Names, outputs: Names) -> Signature:
        graph = self._session.graph
        ends = graphdef.final_tensors(graph)
        if self._prefix and len(ends) != 1 and not outputs:
            ops = [op for op in graph.get_operations() if "gradients" not in op.name]
            last = [op.outputs[0] for op in reversed(ops) if _LAST_LAYERS.fullmatch(op.type)]
            raise LoadError(
                "a checkpoint does not say which tensor is the answer; name it as in --output "
                f"scores=NODE. The last layers are {graphdef.listed(last)}"
            )
        self._fetches = self._found(outputs, ends) or {graphdef.short_name(t): t for t in ends}
        if not self._fetches:
            raise LoadError("the graph computes nothing from a placeholder; name an --output")
        self._feeds = self._found(inputs, graphdef.needed_inputs(self._fetches.values(), ()))
        for tensor in graphdef.needed_inputs(self._fetches.values(), self._feeds.values()):
            self._feeds[graphdef.short_name(tensor)] = tensor
        for tensor in self._feeds.values():
            if tensor.shape.rank is None:
                node = graphdef.short_name(tensor)
                raise LoadError(
                    f"the graph does not give the shape of '{node}'; add one as in --shape "
                    f"{node}=-1,28,28, or fix its value as in --set {node}=1.0"
                )
        return Signature(graphdef.specs_of(self._feeds), graphdef.specs_of(self._fetches))

    def _found(self, names: Names, likely: Sequence[Any]) -> dict[str, Any]:
        """One name alone goes to the one likely tensor, unless the graph has that name itself."""
        graph = self._session.graph
        if len(names) == len(likely) == 1 and not any(names.values()):
            [name] = names
            if all(op.name != name.partition(":")[0] for op in graph.get_operations()):
                return {name: likely[0]}
        return {name: graphdef.find_tensor(graph, own or name) for name, own in names.items()}

    def run(self, inputs: Tensors) -> Tensors:
        results = self._session.run(self._fetches, {self._feeds[n]: x for n, x in inputs.items()})
        return {
            name: np.asarray(results[name], tensor.dtype.as_numpy_dtype)
            for name, tensor in self._fetches.items()
        }

    def write_savedmodel(self, path: Path, key: str = "") -> None:
        """`key` is a second name for the serving signature."""
        v1 = self._tf.compat.v1
        with self._session.graph.as_default():
            signature = v1.saved_model.predict_signature_def(self._feeds, self._fetches)
            builder = v1.saved_model.Builder(str(path))
            builder.add_meta_graph_and_variables(
                self._session,
                ["serve"],
                dict.fromkeys({"serving_default", key or "serving_default"}, signature),
                main_op=v1.group(self._fillers) if self._fillers else None,
                clear_devices=True,
            )
            builder.save()

    def close(self) -> None:
        self._session.close()


class GraphImporter(TensorFlowImporter):
    def __init__(
        self,
        graph: Graph,
        folder: ModelFolder,
        wanted_format: str | None,
        inputs: Names,
        outputs: Names,
    ) -> None:
        super().__init__(folder, wanted_format)
        self._graph, self._names = graph, (inputs, outputs)

    def name_tensors(self) -> Signature:
        self.signature = self._check_unique(self._graph.name_tensors(*self._names))
        return self.signature

    def export(self, source: ModelSource) -> None:
        if self.format == "savedmodel":
            key = text_parameter(source.config, "TF_SIGNATURE_DEF")
            self._graph.write_savedmodel(source.file, key)
            return
        with tempfile.TemporaryDirectory() as scratch:
            self._graph.write_savedmodel(Path(scratch))
            source.file.write_bytes(savedmodel_to_onnx(Path(scratch)).SerializeToString())

    def run_live(self, config: ModelConfig, inputs: Tensors) -> Tensors:
        return self._graph.run(inputs)


def _override_placeholders(
    definition: Any, shapes: Mapping[str, Sequence[int]], values: Names
) -> None:
    tf = import_tensorflow()
    nodes = {node.name: node for node in definition.node if node.op.startswith("Placeholder")}
    for name in (*shapes, *values):
        if name.removesuffix(":0") not in nodes:
            raise LoadError(f"the graph has no placeholder '{name}'; it has {quoted(nodes)}")
    for name, sizes in shapes.items():
        shape = tf.TensorShape([None if size < 0 else size for size in sizes])
        nodes[name.removesuffix(":0")].attr["shape"].shape.CopyFrom(shape.as_proto())
    for name, text in values.items():
        node = nodes[name.removesuffix(":0")]
        dtype = tf.as_dtype(node.attr["dtype"].type)
        try:
            value = np.array(json.loads(text.lower()))
            constant = value.astype(dtype.as_numpy_dtype)
            if value.dtype.kind not in "bif" or not (
                dtype.is_floating or (constant == value).all()
            ):
                raise ValueError(text)
        except (ValueError, TypeError, OverflowError):
            raise LoadError(f"'{name}' is {dtype.name}, and cannot be set to '{text}'") from None
        node.op = "Const"
        del node.input[:]
        node.attr.pop("shape", None)
        node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(constant))
    for node in definition.node if shapes else ():
        node.attr.pop("_output_shapes", None)  # they are worked out again
