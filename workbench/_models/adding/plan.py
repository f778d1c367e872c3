"""Write a Keras model as a TensorRT plan for the first GPU."""

from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

from workbench._base import progress
from workbench._models.backends.base import ModelSource
from workbench._models.backends.tensorrt import cuda
from workbench._models.backends.tensorrt.backend import TensorRTAccelerator
from workbench._models.backends.tensorrt.builder import build_plan

GPU = 0


def write_plan(onnx_model: Any, source: ModelSource) -> str:
    """`source` has a completed config, whose tensorrt block applies. Gives a note on the plan."""
    recipe = TensorRTAccelerator().build_settings(source.config)
    title = f"Building the {recipe.precision} TensorRT plan"

    def build(step: progress.Step) -> bytes:
        with cuda.on_gpu(GPU):
            return build_plan(onnx_model, recipe, step)

    # On another thread, so that this one can show the progress and be interrupted.
    with progress.reported(source.folder, title) as step, ThreadPoolExecutor(1) as pool:
        built = pool.submit(build, step)
        try:
            progress.wait_showing(source.folder, lambda seconds: wait([built], seconds).done)
        finally:
            step.stopping = not built.done()
    source.file.write_bytes(built.result())
    return (
        f"The plan computes in {recipe.precision}. It runs only on this kind of GPU "
        f"({cuda.gpu_name(GPU)}) and this version of TensorRT."
    )
