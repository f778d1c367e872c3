"""ONNX models, served by ONNX Runtime."""

import functools
import itertools
import mmap
import os
from collections.abc import Collection, Hashable, Iterator, Sequence
from copy import deepcopy
from dataclasses import replace
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from workbench._base.errors import LoadError, ModelError
from workbench._base.frameworks import importing_frameworks
from workbench._models.backends.arrays import ArrayInstance, as_text
from workbench._models.backends.base import (
    Backend,
    Instance,
    ModelSource,
    Placement,
    StatefulSignature,
)
from workbench._models.backends.parameters import count_parameter, outputs_to_fetch
from workbench._triton.config import ModelConfig
from workbench._triton.config.proto import is_repeated
from workbench._triton.tensors import Signature, Tensors, TensorSpec, as_bytes_tensor

_CPU = "CPUExecutionProvider"
_CUDA = "CUDAExecutionProvider"
_FATAL = 4  # the log severity; a lesser error also arrives as an exception
_RANDOM_OPS = b"Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike"
_DATATYPES = {
    "tensor(bool)": "BOOL",
    "tensor(float16)": "FP16",
    "tensor(float)": "FP32",
    "tensor(double)": "FP64",
    "tensor(string)": "BYTES",
    **{f"tensor(int{bits})": f"INT{bits}" for bits in (8, 16, 32, 64)},
    **{f"tensor(uint{bits})": f"UINT{bits}" for bits in (8, 16, 32, 64)},
}


class OnnxBackend(Backend):
    name = "onnxruntime"
    platform = "onnxruntime_onnx"
    filename = "model.onnx"
    cpu_instances = 2
    batches_listed = False
    parameters = frozenset({"intra_op_thread_count", "inter_op_thread_count", "execution_mode"})

    def signature_key(self, source: ModelSource) -> Hashable:
        return bool(source.config.output)

    def keeps_state(self, source: ModelSource) -> bool:
        return isinstance(self._cached_signature(source), StatefulSignature)

    def describe(self, source: ModelSource) -> Signature:
        _options(source.config, threads=1)  # so that a bad parameter shows while it is edited
        options = _options(ModelConfig(), threads=1)
        options.graph_optimization_level = import_runtime().GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry("session.disable_prepacking", "1")
        session = _open(model_file(source.file), options, gpu=None)
        # A classifier may add a map of probabilities to its label, and the label can be served.
        outputs = [
            output
            for output in session.get_outputs()
            if output.type in _DATATYPES or not source.config.output
        ]
        inputs = session.get_inputs()
        # The runtime reports a scalar and an unknown rank alike, but the file tells them apart.
        has_empty_shape = not all(tensor.shape for tensor in (*inputs, *outputs))
        scalars = _scalars(model_file(source.file)) if has_empty_shape else set()
        kind = StatefulSignature if _draws_random_numbers(model_file(source.file)) else Signature
        return kind(
            tuple(_spec(tensor, scalars) for tensor in inputs),
            tuple(_spec(tensor, scalars) for tensor in outputs),
        )

    def adapt_signature(self, config: ModelConfig, signature: Signature) -> Signature:
        """Some exporters call a tensor of any shape a scalar, so written dims overrule that."""
        shaped = {
            tensor.name
            for tensor in (*config.input, *config.output)
            if tensor.dims and (config.max_batch_size or tensor.dims != [1])
        }

        def loosened(specs: Sequence[TensorSpec]) -> tuple[TensorSpec, ...]:
            return tuple(
                replace(spec, shape=None) if spec.shape == () and spec.name in shaped else spec
                for spec in specs
            )

        return Signature(loosened(signature.inputs), loosened(signature.outputs))

    def load(self, source: ModelSource, placement: Placement) -> Instance:
        options = _options(source.config, placement.threads)
        session = _open(model_file(source.file), options, placement.gpu)
        return OnnxInstance(source.config, session, placement.gpu)

    def gpus(self) -> Sequence[int]:
        return _usable_gpus()


class OnnxInstance(ArrayInstance):
    may_be_pinned = True

    def __init__(self, config: ModelConfig, session: Any, gpu: int | None = None) -> None:
        super().__init__(config)
        self._session, self.gpu = session, gpu
        self._fetches = outputs_to_fetch(config)
        self._text_inputs = _text_tensors(session.get_inputs())
        self._text_outputs = _text_tensors(session.get_outputs()) & set(self._fetches)

    def execute(self, inputs: Tensors) -> Tensors:
        if self._text_inputs:  # given `bytes`, the runtime would feed the model their repr
            texts = self._text_inputs & inputs.keys()
            inputs = inputs | {name: as_text(name, inputs[name]) for name in texts}
        try:
            results = self._session.run(self._fetches, inputs)
        except Exception as error:  # the runtime's errors share no other base class
            raise ModelError(f"ONNX Runtime failed: {_cause(error)}") from error
        outputs = dict(zip(self._fetches, results, strict=True))
        for name in self._text_outputs:
            outputs[name] = as_bytes_tensor(outputs[name])
        return outputs

    def close(self) -> None:
        self._session = None


def import_runtime() -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # read once, at import
    with importing_frameworks():
        import onnxruntime

    if os.environ["ORT_DISABLE_TELEMETRY"] == "1":
        onnxruntime.disable_telemetry_events()  # for builds that predate the variable
    return onnxruntime


def _options(config: ModelConfig, threads: int) -> Any:
    runtime = import_runtime()
    options = runtime.SessionOptions()
    options.log_severity_level = _FATAL
    options.intra_op_num_threads = count_parameter(config, "intra_op_thread_count") or threads
    options.inter_op_num_threads = count_parameter(config, "inter_op_thread_count") or threads
    if count_parameter(config, "execution_mode", maximum=1):
        options.execution_mode = runtime.ExecutionMode.ORT_PARALLEL
    # Workers that spin between requests would take the cores from the server and the kernel.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry("session.inter_op.allow_spinning", "0")
    return options


def model_file(path: Path) -> Path:
    """A model with external data may be a folder that holds model.onnx and that data."""
    file = path / "model.onnx" if path.is_dir() else path
    if file.is_file():
        return file
    if other := next((found for found in path.parent.rglob("*.onnx") if found.is_file()), None):
        raise LoadError(
            f"{file} is missing; rename {other}, or set default_model_filename: "
            f'"{other.relative_to(path.parent).as_posix()}"'
        )
    raise LoadError(f"{file} is missing; put the ONNX model there")


def external_data(file: Path) -> set[Path]:
    """The files in which a large model keeps its weights, as paths from its own folder."""
    import onnx

    try:
        model = onnx.load(file, "protobuf", load_external_data=False)
    except DecodeError:
        raise LoadError(f"{file} is cut short or is not an ONNX model") from None
    entries = (entry for tensor in _tensors_in(model) for entry in tensor.external_data)
    return {Path(entry.value) for entry in entries if entry.key == "location"}


def _tensors_in(message: Any) -> Iterator[Any]:
    """Every TensorProto in a part of a model, also those in nodes, subgraphs and functions."""
    if message.DESCRIPTOR.name == "TensorProto":
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type:
            for part in value if is_repeated(field) else [value]:
                yield from _tensors_in(part)


def in_running_order(written: Any) -> list[Any]:
    """Copies of the nodes, each after those that feed it. FP16 converters append their casts."""
    nodes = [deepcopy(node) for node in written]
    makers = {name: at for at, node in enumerate(nodes) for name in node.output if name}
    needs = {
        at: [makers[name] for name in tensors_read(node) if name in makers]
        for at, node in enumerate(nodes)
    }
    if all(source < at for at, sources in needs.items() for source in sources):
        return nodes
    return [nodes[at] for at in TopologicalSorter(needs).static_order()]


def tensors_read(node: Any) -> Iterator[str]:
    yield from node.input
    for attribute in node.attribute:  # the body of an If or a Loop reads outer tensors too
        yield from (output.name for output in attribute.g.output)
        for inner in attribute.g.node:
            yield from tensors_read(inner)


def _open(file: Path, options: Any, gpu: int | None) -> Any:
    providers = [_CPU] if gpu is None else [(_CUDA, {"device_id": gpu}), _CPU]
    if gpu is not None and _CUDA not in import_runtime().get_available_providers():
        raise LoadError("this ONNX Runtime has no CUDA; install onnxruntime-gpu or use KIND_CPU")
    try:
        # The runtime's own fallback prints, and would move a GPU model to the CPU unannounced.
        session = import_runtime().InferenceSession(
            str(file), options, providers, enable_fallback=False
        )
    except Exception as error:
        raise LoadError(_why_unloadable(file, error)) from error
    if gpu is not None and _CUDA not in session.get_providers():
        raise LoadError(
            f"ONNX Runtime cannot use GPU {gpu}; install the CUDA and cuDNN that it was built "
            "for, or use KIND_CPU"
        )
    return session


@functools.cache
def _usable_gpus() -> tuple[int, ...]:
    """A CUDA build lists its provider even with no driver, so only a session can tell."""
    runtime = import_runtime()
    if _CUDA not in runtime.get_available_providers():
        return ()
    from onnxruntime.datasets import get_example

    runtime.set_default_logger_severity(_FATAL)  # the last try is meant to fail
    if hasattr(runtime, "preload_dlls"):
        runtime.preload_dlls()  # finds CUDA where pip installed it

    def works(gpu: int) -> bool:
        try:
            _open(Path(get_example("sigmoid.onnx")), _options(ModelConfig(), threads=1), gpu)
        except LoadError:
            return False
        return True

    return tuple(itertools.takewhile(works, itertools.count()))


def _draws_random_numbers(file: Path) -> bool:
    """Each session starts from the same seed, so two instances would give every draw twice."""
    with file.open("rb") as opened, mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) as data:
        # A node's op_type as protobuf stores it. Parsing the file would take its size in memory.
        return any(data.find(b"\x22%c%b" % (len(op), op)) >= 0 for op in _RANDOM_OPS.split())


def _scalars(file: Path) -> set[str]:
    import onnx

    graph = onnx.load(file, "protobuf", load_external_data=False).graph
    types = {each.name: each.type.tensor_type for each in (*graph.input, *graph.output)}
    return {name for name, each in types.items() if each.HasField("shape") and not each.shape.dim}


def _spec(tensor: Any, scalars: Collection[str]) -> TensorSpec:
    if tensor.type not in _DATATYPES:
        raise LoadError(
            f"tensor '{tensor.name}' has the ONNX type {tensor.type}, which cannot be served; "
            "export it as a plain tensor or, if it is an output, list the others in config.pbtxt"
        )
    shape = tuple(size if isinstance(size, int) and size >= 0 else -1 for size in tensor.shape)
    is_known = shape or tensor.name in scalars
    return TensorSpec(tensor.name, _DATATYPES[tensor.type], shape if is_known else None)


def _text_tensors(tensors: Sequence[Any]) -> set[str]:
    return {tensor.name for tensor in tensors if tensor.type == "tensor(string)"}


def _why_unloadable(file: Path, error: Exception) -> str:
    cause = _cause(error)
    if "Protobuf parsing failed" in cause or "No graph was found" in cause:
        return f"{file} is cut short or is not an ONNX model; copy or export it again"
    return f"ONNX Runtime cannot load {file}: {cause}"


def _cause(error: Exception) -> str:
    """The runtime's message without its '[ONNXRuntimeError] : 1 : FAIL : ' prefix."""
    text = " ".join(str(error).split())
    return text.split(" : ", 3)[-1] if text.startswith("[ONNXRuntimeError]") else text
