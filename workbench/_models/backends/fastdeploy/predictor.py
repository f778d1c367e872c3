"""All that touches Paddle. It runs only in a child process."""

import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from workbench._base.errors import LoadError, ModelError
from workbench._models.backends.arrays import ArrayInstance
from workbench._models.backends.base import ModelSource, Placement
from workbench._models.backends.fastdeploy.blocks import SHAPES, Abilities, settings
from workbench._models.backends.options import outputs_to_fetch
from workbench._triton.tensors import Signature, Tensors, TensorSpec, datatype_of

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
class Described(Signature):
    abilities: Abilities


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


def describe(file: Path) -> Described:
    paddle = runtime()
    paddle.enable_static()
    tensors: dict[str, list[TensorSpec]] = {"input": [], "output": []}
    try:
        for side, name, value in (_new_ends if file.suffix == ".json" else _old_ends)(file):
            kind = paddle.base.data_feeder.convert_dtype(value.dtype)
            datatype = "bfloat16" if kind == "uint16" else datatype_of(np.dtype(kind))
            tensors[side].append(TensorSpec(name, datatype, tuple(value.shape)))
    except Exception as error:
        raise LoadError(f"{_not_a_program(file)} ({_cause(error)})") from error
    if not tensors["output"]:
        raise LoadError(_not_a_program(file))
    xpus = paddle.base.core.get_xpu_device_count() if paddle.is_compiled_with_xpu() else 0
    abilities = Abilities(xpus, any(paddle.inference.get_trt_compile_version()))
    return Described(tuple(tensors["input"]), tuple(tensors["output"]), abilities)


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


def _new_ends(file: Path) -> Iterator[tuple[str, str, Any]]:
    paddle = runtime()
    program = paddle.static.Program()
    paddle.base.core.deserialize_pir_program(str(file), program)
    for op in program.global_block().ops:
        if op.name() in _SIDES:
            yield _SIDES[op.name()], op.attrs()["name"], op.result(0)


def _old_ends(file: Path) -> Iterator[tuple[str, str, Any]]:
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
