"""Fits a config's instance groups and accelerators to this machine, and says what that changed."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from workbench._models.backends.base import Accelerator, Backend, Device
from workbench._models.backends.openvino import OpenVinoAccelerator
from workbench._models.backends.tensorrt.backend import TensorRTAccelerator
from workbench._triton.config import ConfigError, Finding, ModelConfig, schema, with_defaults
from workbench._triton.config.findings import Fix, error, raise_errors, warning

ACCELERATORS: tuple[Accelerator, ...] = (
    TensorRTAccelerator(),
    OpenVinoAccelerator(),
)
_GROUP = schema.ModelInstanceGroup
_DEVICES: tuple[Device, ...] = ("gpu", "cpu")
_BLOCKS = "optimization.execution_accelerators"


@dataclass(frozen=True)
class FittedConfig:
    config: ModelConfig  # with its defaults, and with only what really runs
    accelerators: dict[Device, Accelerator]
    notices: list[Finding]


@dataclass(frozen=True)
class _AcceleratorBlock:
    """One accelerator block of a config."""

    device: Device
    path: str
    message: Any  # the block as protobuf
    accelerator: Accelerator | None
    obstacle: str  # why it cannot be used here, if it cannot


def fit_to_devices(
    completed: ModelConfig, backend: Backend, strict: bool, keeps_state: bool = False
) -> FittedConfig:
    """With `strict`, a missing device or accelerator is an error, as it is on Triton.

    A model that `keeps_state` has one instance, and so one state, unless its config asks for more.
    """
    requested = [] if backend.reads_accelerators else list(_accelerator_blocks(completed, backend))
    on_gpu = next((b.accelerator for b in requested if b.device == "gpu" and not b.obstacle), None)
    gpus = list((on_gpu or backend).gpus())
    count, usual_gpus = (1, gpus[:1]) if keeps_state else (backend.cpu_instances, gpus)
    config = with_defaults(completed, cpu_instances=count, gpus=usual_gpus)
    notices = use_present_devices(config, gpus, strict)
    used = {"gpu" if group.gpus else "cpu" for group in config.instance_group if not group.passive}
    chosen: dict[Device, Accelerator] = {}
    if backend.reads_accelerators:
        notices += backend.fit_accelerators(config, strict)
    else:
        config.optimization.ClearField("execution_accelerators")
    for block in requested:
        if block.accelerator and not block.obstacle and block.device in used - set(chosen):
            chosen[block.device] = block.accelerator
            _blocks(config, block.device).append(block.message)
            notices += _unread_parameters(block, block.accelerator)
        else:
            notices.append(_dropped(block, backend, used, strict))
    runner = chosen.get("gpu", backend)
    if config.optimization.cuda.graphs and not ("gpu" in used and runner.cuda_graphs):
        config.optimization.ClearField("cuda")
        message = "CUDA graphs are not used: they need a TensorRT or PyTorch instance on a GPU"
        notices.append(warning(message, "optimization.cuda.graphs"))
    for index, group in enumerate(config.instance_group):
        if group.profile and backend.name != "tensorrt":
            message = "profile has no effect: only a TensorRT plan has profiles"
            notices.append(warning(message, f"instance_group[{index}].profile"))
    raise_errors(notices)
    return FittedConfig(config, chosen, notices)


def use_present_devices(
    config: ModelConfig, gpus: list[int], strict: bool = False
) -> list[Finding]:
    """Move groups that ask for a GPU to the CPU if there is none, and say so."""
    notices = []
    for index, group in enumerate(config.instance_group):
        if group.kind != _GROUP.KIND_GPU:
            continue
        path = f"instance_group[{index}]"
        if not gpus:
            group.kind = _GROUP.KIND_CPU
            group.ClearField("gpus")
            lack = f"KIND_GPU was asked for, but the {config.backend} backend sees no GPU"
            anywhere = [(f"{path}.kind", "KIND_AUTO"), (f"{path}.gpus", None)]
            fix = Fix("write KIND_AUTO, which takes a GPU if there is one", (), anywhere, False)
            if strict:
                message = f"{lack}, and strict devices forbid the CPU; `workbench env` says why"
                raise ConfigError([error(message, f"{path}.kind", fix)])
            message = f"{lack}, so the model runs on the CPU. Triton would refuse to load it."
            notices.append(warning(message, f"{path}.kind", fix))
        elif absent := sorted(set(group.gpus) - set(gpus)):
            message = f"there is no GPU {absent[0]}; the GPUs are {gpus}"
            raise ConfigError([error(message, f"{path}.gpus")])
        elif not group.gpus:
            group.gpus.extend(gpus)
    return notices


def _blocks(config: ModelConfig, device: Device) -> Any:
    return getattr(config.optimization.execution_accelerators, f"{device}_execution_accelerator")


def _accelerator_blocks(config: ModelConfig, backend: Backend) -> Iterator[_AcceleratorBlock]:
    known = {(a.device, a.name): a for a in ACCELERATORS if backend.name in a.backends}
    for device in _DEVICES:
        for index, block in enumerate(_blocks(config, device)):
            path = f"{_BLOCKS}.{device}_execution_accelerator[{index}]"
            if accelerator := known.get((device, block.name)):
                obstacle = accelerator.why_unavailable(config)
            else:
                obstacle = "the workbench has no such accelerator for that backend"
            yield _AcceleratorBlock(device, path, block, accelerator, obstacle)


def _dropped(block: _AcceleratorBlock, backend: Backend, used: set[str], strict: bool) -> Finding:
    name, is_needed = block.message.name, block.device in used
    if strict and is_needed and block.accelerator and block.obstacle:
        return error(f"the {name} accelerator cannot be used: {block.obstacle}", block.path)
    idle = "it is listed twice" if is_needed else f"no instance is on the {block.device.upper()}"
    if name == backend.name:
        message = f"the {name} accelerator has no effect: the model is already stored in its format"
    elif block.obstacle:
        places = " and the ".join(device.upper() for device in sorted(used))
        # The obstacle comes last, as it may end in a command to copy.
        message = (
            f"the {name} accelerator has no effect, so {backend.name} runs the model on the "
            f"{places}: {block.obstacle}"
        )
    else:
        message = f"the {name} accelerator has no effect: {idle}"
    return warning(message, block.path)


def _unread_parameters(block: _AcceleratorBlock, accelerator: Accelerator) -> Iterator[Finding]:
    known = ", ".join(sorted(accelerator.parameters)) or "none"
    for key in sorted(set(block.message.parameters) - accelerator.parameters):
        message = f"the parameter '{key}' has no effect; the {accelerator.name} accelerator reads "
        yield warning(message + known, block.path)
