"""Paddle models, configured as for FastDeploy's server and run by Paddle Inference.

Paddle itself is imported only in a child process.
"""

import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from workbench._base.errors import LoadError, ModelError
from workbench._models.backends.arrays import ArrayInstance
from workbench._models.backends.base import ModelSource, Placement
from workbench._models.backends.out_of_process import OutOfProcessBackend
from workbench._models.backends.parameters import as_count, as_flag, outputs_to_fetch
from workbench._triton.config import ConfigError, Finding, ModelConfig
from workbench._triton.config.contract import Contract
from workbench._triton.config.findings import error, quoted, warning
from workbench._triton.tensors import (
    Signature,
    Tensors,
    TensorSpec,
    datatype_of,
    format_shape,
    shape_fits,
)

SHAPES = ("min_shape", "opt_shape", "max_shape")
_Reader = Callable[[str, str], Any]
_bytes = partial(as_count, maximum=2**31 - 1)
# A paddle_xpu block's keys, and what `Config.enable_xpu` calls them.
_XPU_ARGUMENTS = {
    "l3_workspace_size": "l3_size",
    "locked": "l3_locked",
    "autotune": "conv_autotune",
    "autotune_file": "conv_autotune_file",
    "precision": "transformer_encoder_precision",
    "adaptive_seqlen": "transformer_encoder_adaptive_seqlen",
    "enable_multi_stream": "enable_multi_stream",
}
_SIDES = {"feed": "input", "pd_op.feed": "input", "pd_op.data": "input"}
_SIDES |= {"fetch": "output", "pd_op.fetch": "output"}
_GPU_POOL_MEGABYTES = 100  # to start with


@dataclass(frozen=True)
class Capabilities:
    """What the installed Paddle can do on this machine."""

    xpus: int = 0
    tensorrt: bool = False


@dataclass(frozen=True)
class PaddleSignature(Signature):
    capabilities: Capabilities


class FastDeployBackend(OutOfProcessBackend):
    """Importing Paddle after TensorFlow crashes the process."""

    name = "fastdeploy"
    filename = "model.pdmodel"
    other_files: ClassVar = {"model.json": ""}
    extra = ("paddle",)
    batches_listed = False
    reads_accelerators = True
    _capabilities = Capabilities()

    def describe(self, source: ModelSource) -> Signature:
        for file, what in ((source.file, "program"), (weights(source.file), "weights")):
            if not file.is_file():
                raise LoadError(f"{file} is missing; put the Paddle model's {what} there")
        described = super().describe(source)
        assert isinstance(described, PaddleSignature)
        self._capabilities = described.capabilities
        return described

    def fit_accelerators(self, config: ModelConfig, strict: bool) -> Iterable[Finding]:
        return list(fit(config, self._capabilities, strict))

    @classmethod
    def describe_in_child(cls, source: ModelSource) -> Signature:
        return describe(source.file)

    @classmethod
    def load_in_child(cls, source: ModelSource, placement: Placement) -> ArrayInstance:
        return PaddleInstance(source, placement)

    @classmethod
    def gpus_in_child(cls) -> Sequence[int]:
        return range(runtime().device.cuda.device_count())


def _one_of(*choices: str) -> _Reader:
    def read(key: str, text: str) -> str:
        if text.strip().lower() in choices:
            return text.strip().lower()
        raise LoadError(f"parameter '{key}' must be one of {quoted(choices)}, not '{text}'")

    return read


def _shape(key: str, text: str) -> list[int]:
    sizes = text.replace(",", " ").split()
    if sizes and all(size.isdecimal() and len(size) < 10 for size in sizes):
        return list(map(int, sizes))
    raise LoadError(f"the shape of '{key}' must be sizes such as \"1 3 224 224\", not '{text}'")


_COMMON: dict[str, _Reader] = {"cpu_threads": as_count, "use_paddle_log": as_flag}
# For each device and block, how to read each parameter.
_READERS: dict[tuple[str, str], dict[str, _Reader]] = {
    ("cpu", "paddle"): _COMMON | {"use_mkldnn": as_flag},
    ("cpu", "paddle_xpu"): _COMMON
    | dict.fromkeys(("locked", "autotune", "adaptive_seqlen", "enable_multi_stream"), as_flag)
    | {
        "kunlunxin_id": as_count,
        "l3_workspace_size": _bytes,
        "gm_default_size": _bytes,
        "autotune_file": lambda key, text: text,
        "precision": _one_of("int8", "int16", "int31"),
    },
    ("gpu", "paddle"): {"use_paddle_log": as_flag},
    ("gpu", "tensorrt"): {"use_paddle_log": as_flag, "precision": _one_of("trt_fp32", "trt_fp16")},
}


def settings(config: ModelConfig, device: str) -> dict[str, dict[str, Any]]:
    """The values in each of a device's blocks, by the block's name."""
    found = {}
    for path, block in _blocks(config, device):
        readers = _readers(device, block)
        try:
            values = {k: readers[k](k, v) for k, v in block.parameters.items() if k in readers}
        except LoadError as failure:
            raise ConfigError([error(str(failure), path)]) from None
        found[block.name] = values
    return found


def fit(config: ModelConfig, capabilities: Capabilities, strict: bool) -> Iterator[Finding]:
    """Check the blocks of a config that has its devices, and leave only those that run."""
    yield from _shape_findings(config)
    used = {"gpu" if group.gpus else "cpu" for group in config.instance_group if not group.passive}
    kept = ModelConfig()
    for device in ("cpu", "gpu"):
        values = settings(config, device)
        for path, block in _blocks(config, device):
            idle = "" if device in used else f"no instance is on the {device.upper()}"
            reason = idle or _why_unavailable(config, device, block.name, values, capabilities)
            if not reason:
                _listed(kept, device).append(block)
                yield from _unread(device, block, path)
            elif strict and not idle:
                yield error(f"the {block.name} accelerator cannot be used: {reason}", path)
            elif block.name not in SHAPES or "tensorrt" not in values:  # one notice is enough
                outcome = "" if idle else f". Paddle runs the model on the {device.upper()}"
                message = f"the {block.name} accelerator has no effect: {reason}{outcome}"
                yield warning(message, path)
                common = {key: text for key, text in block.parameters.items() if key in _COMMON}
                if common and not idle and "paddle" not in values:
                    _listed(kept, device).add(name="paddle", parameters=common)
    config.optimization.ClearField("execution_accelerators")
    config.MergeFrom(kept)


def _why_unavailable(
    config: ModelConfig,
    device: str,
    name: str,
    values: dict[str, dict[str, Any]],
    capabilities: Capabilities,
) -> str:
    if (device, name) == ("cpu", "paddle_xpu"):
        wanted = values[name].get("kunlunxin_id", 0)
        if not capabilities.xpus:
            return "Paddle sees no XPU, which needs a Kunlunxin card and paddlepaddle-xpu"
        return (
            ""
            if wanted < capabilities.xpus
            else f"there is no XPU {wanted}; there are {capabilities.xpus}"
        )
    if device == "gpu" and name in ("tensorrt", *SHAPES):
        if "tensorrt" not in values:
            return "there is no tensorrt block"
        if config.default_model_filename.endswith(".json"):
            return "Paddle builds engines while it loads only from a .pdmodel"
        return "" if capabilities.tensorrt else "this Paddle was built without TensorRT"
    return "" if (device, name) in _READERS else "the fastdeploy backend has no such one here"


def _shape_findings(config: ModelConfig) -> Iterator[Finding]:
    """Also with no GPU, so that a config can be written on a laptop."""
    values, tensors = settings(config, "gpu"), Contract(config).inputs
    paths = {block.name: path for path, block in _blocks(config, "gpu") if block.name in SHAPES}
    for name in sorted({name for block in paths for name in values[block]}):
        given = {block: values[block][name] for block in paths if name in values[block]}
        path = paths[next(iter(given))]
        if name not in tensors:
            yield error(f"the model has no input '{name}'; its inputs are {quoted(tensors)}", path)
        elif absent := [block for block in SHAPES if block not in given]:
            yield error(f"input '{name}' also needs a shape in {' and '.join(absent)}", path)
        elif odd := [b for b in SHAPES if not shape_fits(given[b], tensors[name].model_shape)]:
            message = (
                f"the {odd[0]} of '{name}' is {format_shape(given[odd[0]])}, but the input's "
                f"shape is {format_shape(tensors[name].model_shape)}"
            )
            yield error(message, paths[odd[0]])
        elif any(list(axis) != sorted(axis) for axis in zip(*map(given.get, SHAPES), strict=True)):
            yield error(f"each size of '{name}' needs min_shape <= opt_shape <= max_shape", path)
        elif config.max_batch_size and given["max_shape"][0] < config.max_batch_size:
            message = (
                f"the max_shape of '{name}' allows {given['max_shape'][0]} rows, but "
                f"max_batch_size is {config.max_batch_size}; TensorRT would refuse larger batches"
            )
            yield warning(message, paths["max_shape"])


def _unread(device: str, block: Any, path: str) -> Iterator[Finding]:
    known = _readers(device, block)
    for key in sorted(set(block.parameters) - set(known)):
        message = f"the parameter '{key}' has no effect; the {block.name} accelerator reads "
        yield warning(message + ", ".join(sorted(known)), path)


def _readers(device: str, block: Any) -> dict[str, _Reader]:
    if device == "gpu" and block.name in SHAPES:
        return dict.fromkeys(block.parameters, _shape)
    return _READERS.get((device, block.name), _COMMON)


def _listed(config: ModelConfig, device: str) -> Any:
    return getattr(config.optimization.execution_accelerators, f"{device}_execution_accelerator")


def _blocks(config: ModelConfig, device: str) -> Iterator[tuple[str, Any]]:
    for index, block in enumerate(_listed(config, device)):
        yield f"optimization.execution_accelerators.{device}_execution_accelerator[{index}]", block


class PaddleInstance(ArrayInstance):
    def __init__(self, source: ModelSource, placement: Placement) -> None:
        super().__init__(source.config)
        inference = runtime().inference
        try:
            options = inference.Config(str(source.file), str(weights(source.file)))
            configure(options, source, placement)
            self._predictor = inference.create_predictor(options)
        except Exception as error:  # Paddle's errors share no other base class
            raise LoadError(f"Paddle cannot load {source.file}: {_cause(error)}") from error
        self._fetches = outputs_to_fetch(source.config)

    def execute(self, inputs: Tensors) -> Tensors:
        predictor = self._predictor
        try:
            for name, array in inputs.items():
                predictor.get_input_handle(name).copy_from_cpu(np.asarray(array, order="C"))
            predictor.run()
            return {name: predictor.get_output_handle(name).copy_to_cpu() for name in self._fetches}
        except Exception as error:
            raise ModelError(f"Paddle failed: {_cause(error)}") from error


def runtime() -> Any:
    with warnings.catch_warnings(action="ignore"):  # about tools for building extensions
        import paddle.inference

    return paddle


def weights(program: Path) -> Path:
    return program.with_suffix(".pdiparams")


def describe(file: Path) -> PaddleSignature:
    paddle = runtime()
    paddle.enable_static()
    tensors: dict[str, list[TensorSpec]] = {"input": [], "output": []}
    try:
        for side, name, value in (_pir_tensors if file.suffix == ".json" else _legacy_tensors)(
            file
        ):
            kind = paddle.base.data_feeder.convert_dtype(value.dtype)
            datatype = "bfloat16" if kind == "uint16" else datatype_of(np.dtype(kind))
            tensors[side].append(TensorSpec(name, datatype, tuple(value.shape)))
    except Exception as error:
        raise LoadError(f"{_not_a_program(file)} ({_cause(error)})") from error
    if not tensors["output"]:
        raise LoadError(_not_a_program(file))
    xpus = paddle.base.core.get_xpu_device_count() if paddle.is_compiled_with_xpu() else 0
    capabilities = Capabilities(xpus, any(paddle.inference.get_trt_compile_version()))
    return PaddleSignature(tuple(tensors["input"]), tuple(tensors["output"]), capabilities)


def configure(options: Any, source: ModelSource, placement: Placement) -> None:
    """From the served config, which holds only the blocks that can run here."""
    blocks = settings(source.config, "cpu" if placement.gpu is None else "gpu")
    values = {k: v for name in blocks if name not in SHAPES for k, v in blocks[name].items()}
    if not values.get("use_paddle_log"):
        options.disable_glog_info()
    options.set_cpu_math_library_num_threads(values.get("cpu_threads") or placement.threads)
    if placement.gpu is not None:
        options.enable_use_gpu(_GPU_POOL_MEGABYTES, placement.gpu)
        if "tensorrt" in blocks:
            _use_tensorrt(options, blocks, source.config.max_batch_size)
    elif "paddle_xpu" in blocks:
        _use_xpu(options, blocks["paddle_xpu"])
    elif not values.get("use_mkldnn", True):
        options.disable_onednn()


def _use_xpu(options: Any, values: dict[str, Any]) -> None:
    arguments = {name: values[key] for key, name in _XPU_ARGUMENTS.items() if key in values}
    options.enable_xpu(**arguments)
    options.set_xpu_device_id(values.get("kunlunxin_id", 0))
    if size := values.get("gm_default_size"):
        xpu = options.xpu_config()
        xpu.context_gm_size = size
        options.set_xpu_config(xpu)


def _use_tensorrt(options: Any, blocks: dict[str, dict[str, Any]], max_batch_size: int) -> None:
    is_half = blocks["tensorrt"].get("precision") == "trt_fp16"
    options.enable_tensorrt_engine(
        max_batch_size=max(1, max_batch_size),
        precision_mode=options.Precision.Half if is_half else options.Precision.Float32,
        use_calib_mode=False,
    )
    if blocks.get("min_shape"):
        options.set_trt_dynamic_shape_info(
            min_input_shape=blocks["min_shape"],
            max_input_shape=blocks["max_shape"],
            optim_input_shape=blocks["opt_shape"],
        )


def _pir_tensors(file: Path) -> Iterator[tuple[str, str, Any]]:
    paddle = runtime()
    program = paddle.static.Program()
    paddle.base.core.deserialize_pir_program(str(file), program)
    for op in program.global_block().ops:
        if op.name() in _SIDES:
            yield _SIDES[op.name()], op.attrs()["name"], op.result(0)


def _legacy_tensors(file: Path) -> Iterator[tuple[str, str, Any]]:
    block = runtime().static.io.deserialize_program(file.read_bytes()).global_block()
    for op in sorted((op for op in block.ops if op.type in _SIDES), key=lambda op: op.attr("col")):
        [name] = op.output("Out") if op.type == "feed" else op.input("X")
        yield _SIDES[op.type], name, block.var(name)


def _not_a_program(file: Path) -> str:
    return f"{file} is cut short or is not a Paddle inference program; save it with paddle.jit.save"


def _cause(error: Exception) -> str:
    """Without the traceback of the code that built the model, or the place in Paddle's source."""
    text = " ".join(str(error).split())
    starts = [match.start() for match in re.finditer(r"\(\w+\) [A-Z]|\w+Error: ", text)]
    return re.sub(r" ?\(at [^)]*\)", "", text[starts[-1] if starts else 0 :])
