"""Stored models as ONNX graphs."""

import gc
import os
import tempfile
import threading
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from workbench._base.errors import LoadError
from workbench._base.frameworks import importing_frameworks
from workbench._base.tensorflow import import_tensorflow
from workbench._models.backends.base import ModelSource
from workbench._models.backends.onnx import model_file
from workbench._models.backends.parameters import text_parameter
from workbench._models.backends.tensorflow.savedmodel import (
    import_frozen,
    is_frozen,
    read_signature,
)
from workbench._models.backends.tensorflow.savedmodel_files import choose_signature

_OPSET = 17
_LARGE_BYTES = 4 << 20
# Saving and converting use state that TensorFlow and tf2onnx keep for the whole process.
one_at_a_time = threading.RLock()


class ConversionError(LoadError):
    """The model uses operations that ONNX lacks."""


def source_to_onnx(source: ModelSource) -> Any:
    """The ONNX or TensorFlow version that the config selects, with the config's tensor names."""
    if source.config.backend == "onnxruntime":
        import onnx

        return onnx.load(model_file(source.file))
    if is_frozen(source):
        with import_tensorflow().Graph().as_default() as graph:
            inputs, outputs = (
                {tensor.name: name for name, tensor in ends.items()}
                for ends in import_frozen(source, graph)
            )
        return _frozen_to_onnx(graph.as_graph_def(), [*inputs], [*outputs], {}, inputs | outputs)
    tags, signature = read_signature(source)
    key = text_parameter(source.config, "TF_SIGNATURE_DEF")
    tensors = {info.name: name for name, info in signature.inputs.items()}
    return savedmodel_to_onnx(source.file, tags=tags, signature=key, names=tensors)


def savedmodel_to_onnx(
    folder: Path,
    *,
    tags: Sequence[str] = ("serve",),
    signature: str = "",
    names: Mapping[str, str] | None = None,
) -> Any:
    """An `onnx.ModelProto`. `names` renames tensors, by their keys or their names in the graph."""
    tf_loader = _import_tf2onnx().tf_loader
    from tensorflow.python.saved_model.loader_impl import parse_saved_model

    saved = parse_saved_model(str(folder))
    graphs = [graph for graph in saved.meta_graphs if set(graph.meta_info_def.tags) == set(tags)]
    signature = choose_signature([key for g in graphs for key in g.signature_def], signature)
    names = names or {}
    with one_at_a_time, ExitStack() as cleanup:
        if not graphs[0].HasField("object_graph_def"):  # TensorFlow 1 wrote it
            keyed = graphs[0].signature_def[signature].inputs
            names = {**{tensor.name: key for key, tensor in keyed.items()}, **names}
            scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
            folder = _with_numbered_inputs(saved, folder, scratch)
        frozen, inputs, outputs, tables, named = tf_loader.from_saved_model(
            str(folder),
            None,
            None,
            tag=list(tags),
            signatures=[signature],
            return_initialized_tables=True,
            return_tensors_to_rename=True,
        )
        # TensorFlow 1 names a signature's input as the graph does, and 2 prefixes the signature.
        renames = {
            tensor: names.get(key) or names.get(f"{signature}_{key}:0") or key
            for tensor, key in named.items()
        } | {tensor: names[tensor] for tensor in inputs if tensor in names}
        return _frozen_to_onnx(frozen, inputs, outputs, tables, renames)


def _with_numbered_inputs(saved: Any, folder: Path, copy: Path) -> Path:
    """Make `copy` a SavedModel like the one in `folder`, with numbers for its input names.

    Loading a TensorFlow 1 model makes a Python parameter of each input of each signature, which
    fails for a name such as "in".
    """
    for graph in saved.meta_graphs:
        for signature in graph.signature_def.values():
            tensors = [deepcopy(tensor) for _, tensor in sorted(signature.inputs.items())]
            signature.ClearField("inputs")
            for index, tensor in enumerate(tensors):
                signature.inputs[f"input_{index:04}"].CopyFrom(tensor)
    (copy / "saved_model.pb").write_bytes(saved.SerializeToString())
    for name in ("variables", "assets"):
        if (folder / name).exists():
            (copy / name).symlink_to((folder / name).resolve())
    return copy


def _import_tf2onnx() -> Any:
    import_tensorflow()
    log_level = os.environ["TF_CPP_MIN_LOG_LEVEL"]
    with importing_frameworks():
        import tf2onnx.optimizer
        import tf2onnx.tf_loader
        import tf2onnx.tfonnx

    os.environ["TF_CPP_MIN_LOG_LEVEL"] = log_level  # importing tf2onnx overwrites it
    return tf2onnx


def _frozen_to_onnx(
    frozen: Any, inputs: list[str], outputs: list[str], tables: Any, renames: Mapping[str, str]
) -> Any:
    """Freezing and converting each leave many copies of the weights in reference cycles."""
    is_large = frozen.ByteSize() > _LARGE_BYTES  # or a collection would only cost time
    if is_large:
        gc.collect()
    model = _convert(frozen, inputs, outputs, tables, renames)
    if is_large:
        gc.collect()
    _check_converted(model.graph)
    return model


def _convert(
    frozen: Any, inputs: list[str], outputs: list[str], tables: Any, renames: Mapping[str, str]
) -> Any:
    tf, tf2onnx = import_tensorflow(), _import_tf2onnx()
    with one_at_a_time, tf.Graph().as_default() as graph, tf.device("/CPU:0"):
        tf.import_graph_def(frozen, name="")
        convert = partial(
            _converted_graph,
            graph,
            opset=_OPSET,
            continue_on_error=True,
            custom_op_handlers={"Erfc": (_convert_erfc, [])},
            input_names=inputs,
            output_names=outputs,
            initialized_tables=tables,
            tensors_to_rename=renames,
        )
        try:
            # To undo a pass that fails, it would copy all the weights before each pass.
            optimized = tf2onnx.optimizer.optimize_graph(convert(), catch_errors=False)
        except Exception:
            optimized = tf2onnx.optimizer.optimize_graph(convert())
        return optimized.make_model("converted from TensorFlow")


def _converted_graph(graph: Any, **options: Any) -> Any:
    converted = _import_tf2onnx().tfonnx.process_tf_graph(graph, **options)
    # Each pass of the optimizer would copy the weights into their node's message again, and
    # protobuf frees none of those copies. The model's weights are not read from there.
    for node in converted.get_nodes():
        if node.is_const():
            node.update_proto = lambda *_: None
    return converted


def _convert_erfc(graph: Any, node: Any, *_: object) -> None:
    """Keras computes GELU with erfc, which ONNX has only as 1 - erf."""
    from onnx.helper import tensor_dtype_to_np_dtype

    dtype = tensor_dtype_to_np_dtype(graph.get_dtype(node.input[0]))
    one = graph.make_const(f"{node.name}/one", np.ones((), dtype))
    erf = graph.make_node("Erf", [node.input[0]])
    node.type = "Sub"
    graph.replace_inputs(node, [one.output[0], erf.output[0]])


def _check_converted(graph: Any) -> None:
    """tf2onnx leaves the TensorFlow operations that it does not know in the graph."""
    from onnx import defs

    unknown = {node.op_type for node in graph.node if not defs.has(node.op_type, node.domain)}
    if unknown:
        raise ConversionError(
            f"the model uses {', '.join(sorted(unknown))}, which cannot be converted to ONNX"
        )
