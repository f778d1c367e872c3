import shutil
from pathlib import Path

MNIST = Path(__file__).parents[3] / "model_repository" / "mnist"
FREE_AXIS = "g (float[N, L] x) => (float[N, L] y) { y = Neg(x) }"
LENGTHS = {
    "trt_profile_min_shapes": "x:1x2",
    "trt_profile_opt_shapes": "x:2x4",
    "trt_profile_max_shapes": "x:4x8",
}


def accelerated(rest="max_batch_size: 4", graphs=False, **parameters):
    """A config that asks for TensorRT."""
    listed = " ".join(f'parameters {{ key: "{k}" value: "{v}" }}' for k, v in parameters.items())
    block = (
        f'execution_accelerators {{ gpu_execution_accelerator {{ name: "tensorrt" {listed} }} }}'
    )
    return f"{rest}\noptimization {{ {block} {'cuda { graphs: true }' if graphs else ''} }}\n"


def copy_mnist(repository):
    """The tutorial's model, whose config asks for two GPU instances and TensorRT at FP16."""
    return shutil.copytree(MNIST, repository / "mnist")
