"""OpenVINO on the CPU: a backend for IR files, and an accelerator for ONNX models."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from workbench._base import frameworks
from workbench._base.errors import LoadError, ModelError
from workbench._models.backends.arrays import ArrayInstance
from workbench._models.backends.base import (
    Accelerator,
    Backend,
    Instance,
    ModelSource,
    Placement,
    StatefulSignature,
)
from workbench._models.backends.bindings import Binding, as_bindings, declared
from workbench._models.backends.onnx import model_file
from workbench._models.backends.parameters import count_parameter, flag_parameter, outputs_to_fetch
from workbench._triton.config import ModelConfig
from workbench._triton.config.contract import Contract
from workbench._triton.tensors import Signature, Tensors, TensorSpec

_DATATYPES = {
    "boolean": "BOOL",
    **{f"f{bits}": f"FP{bits}" for bits in (16, 32, 64)},
    **{f"i{bits}": f"INT{bits}" for bits in (8, 16, 32, 64)},
    **{f"u{bits}": f"UINT{bits}" for bits in (8, 16, 32, 64)},
}


class OpenVinoBackend(Backend):
    name = "openvino"
    filename = "model.xml"
    extra = ("openvino",)
    batches_listed = False
    parameters = frozenset({"INFERENCE_NUM_THREADS", "HINT_BF16", "RESHAPE_IO_LAYERS"})

    def describe(self, source: ModelSource) -> Signature:
        _properties(source.config, threads=1)  # so that a bad parameter shows while it is edited
        model = _read(source.file)
        kind = StatefulSignature if model.get_variables() else Signature
        return kind(_bindings("input", model.inputs), _bindings("output", model.outputs))

    def keeps_state(self, source: ModelSource) -> bool:
        return isinstance(self._cached_signature(source), StatefulSignature)

    def adapt_signature(self, config: ModelConfig, signature: Signature) -> Signature:
        reshapes = flag_parameter(config, "RESHAPE_IO_LAYERS")

        def named(side: str, specs: Sequence[TensorSpec]) -> tuple[Binding, ...]:
            names = declared(config, side)
            return tuple(
                replace(
                    binding,
                    name=next(filter(binding.answers_to, names), binding.name),
                    shape=None if reshapes else binding.shape,
                )
                for binding in as_bindings(specs)
            )

        return Signature(named("input", signature.inputs), named("output", signature.outputs))

    def load(self, source: ModelSource, placement: Placement) -> Instance:
        config, model = source.config, _read(source.file)
        if flag_parameter(config, "RESHAPE_IO_LAYERS"):
            inputs = Contract(config).inputs.values()
            try:
                model.reshape({tensor.name: list(tensor.model_shape) for tensor in inputs})
            except RuntimeError as error:
                message = f"OpenVINO cannot reshape the model to the config's dims: {_cause(error)}"
                raise LoadError(message) from error
        return OpenVinoInstance(config, model, placement.threads)


class OpenVinoAccelerator(Accelerator):
    device = "cpu"
    name = "openvino"
    backends = ("onnxruntime",)

    def why_unavailable(self, config: ModelConfig) -> str:
        try:
            frameworks.require("openvino")
        except frameworks.MissingExtraError as error:
            return str(error)
        datatypes = {*declared(config, "input").values(), *declared(config, "output").values()}
        others = sorted(datatypes - set(_DATATYPES.values()))
        return f"it takes no {others[0]} tensors" if others else ""

    def load(self, source: ModelSource, placement: Placement) -> Instance:
        threads = count_parameter(source.config, "intra_op_thread_count") or placement.threads
        return OpenVinoInstance(source.config, _read(model_file(source.file)), threads)


class OpenVinoInstance(ArrayInstance):
    def __init__(self, config: ModelConfig, model: Any, threads: int) -> None:
        super().__init__(config)
        for side, ports in (("input", model.inputs), ("output", model.outputs)):
            for port, binding in zip(ports, _bindings(side, ports), strict=True):
                port.get_tensor().add_names({binding.name})  # a converted model's may have none
        try:
            compiled = _core().compile_model(model, "CPU", _properties(config, threads))
        except RuntimeError as error:
            raise LoadError(f"OpenVINO cannot compile the model: {_cause(error)}") from error
        self._request = compiled.create_infer_request()
        self._fetches = {name: compiled.output(name) for name in outputs_to_fetch(config)}

    def execute(self, inputs: Tensors) -> Tensors:
        try:
            results = self._request.infer(inputs)
        except RuntimeError as error:
            raise ModelError(f"OpenVINO failed: {_cause(error)}") from error
        return {name: results[port] for name, port in self._fetches.items()}

    def close(self) -> None:
        self._request, self._fetches = None, {}


def runtime() -> Any:
    # Importing openvino reports to Google Analytics, unless this package cannot be imported.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    import openvino

    return openvino


def _core() -> Any:
    core = runtime().Core()
    core.set_property({"ENABLE_MMAP": False})  # or saving over the weights would crash the server
    return core


def _properties(config: ModelConfig, threads: int) -> dict[str, Any]:
    return {
        "INFERENCE_NUM_THREADS": count_parameter(config, "INFERENCE_NUM_THREADS") or threads,
        # Left to itself, it lowers the precision on some CPUs and pins every instance to core 0.
        "INFERENCE_PRECISION_HINT": "bf16" if flag_parameter(config, "HINT_BF16") else "f32",
        "ENABLE_CPU_PINNING": False,
    }


def _read(file: Path) -> Any:
    if not file.is_file():
        raise LoadError(f"{file} is missing; put the OpenVINO model there, with its .bin file")
    try:
        return _core().read_model(file)
    except Exception as error:  # each of its readers has its own errors
        weights = file.with_suffix(".bin")
        if file.suffix == ".xml" and not weights.is_file():
            raise LoadError(f"{weights} is missing; put the model's weights there") from error
        raise LoadError(f"OpenVINO cannot read {file}: {_cause(error)}") from error


def _bindings(side: str, ports: Sequence[Any]) -> tuple[Binding, ...]:
    bindings = []
    for index, port in enumerate(ports):
        names, shape = sorted(port.get_names()), port.get_partial_shape()
        kind = port.get_element_type().get_type_name()
        sizes = None
        if shape.rank.is_static:
            sizes = tuple(size.get_length() if size.is_static else -1 for size in shape)
        name = names[0] if names else f"{side}_{index}"
        bindings.append(Binding(name, _DATATYPES.get(kind, kind), sizes, aliases=tuple(names)))
    return tuple(bindings)


def _cause(error: Exception) -> str:
    """Without the lines that name places in OpenVINO's own source."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return " ".join([line for line in lines if " src/" not in line] or lines)
