"""FastDeploy's accelerator blocks: what they mean, and which of them can run here."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from workbench._base.errors import LoadError
from workbench._models.backends.options import as_count, as_flag
from workbench._triton.config import ConfigError, Finding, ModelConfig
from workbench._triton.config.contract import Contract
from workbench._triton.config.findings import error, quoted, warning
from workbench._triton.tensors import format_shape, shape_fits

SHAPES = ("min_shape", "opt_shape", "max_shape")
_Reader = Callable[[str, str], Any]
_bytes = partial(as_count, maximum=2**31 - 1)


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


@dataclass(frozen=True)
class Abilities:
    """What the installed Paddle can do on this machine."""

    xpus: int = 0
    tensorrt: bool = False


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


def fit(config: ModelConfig, able: Abilities, strict: bool) -> Iterator[Finding]:
    """Check the blocks of a config that has its devices, and leave only those that run."""
    yield from _shape_findings(config)
    used = {"gpu" if group.gpus else "cpu" for group in config.instance_group if not group.passive}
    kept = ModelConfig()
    for device in ("cpu", "gpu"):
        values = settings(config, device)
        for path, block in _blocks(config, device):
            idle = "" if device in used else f"no instance is on the {device.upper()}"
            obstacle = idle or _obstacle(config, device, block.name, values, able)
            if not obstacle:
                _listed(kept, device).append(block)
                yield from _unread(device, block, path)
            elif strict and not idle:
                yield error(f"the {block.name} accelerator cannot be used: {obstacle}", path)
            elif block.name not in SHAPES or "tensorrt" not in values:  # one notice is enough
                outcome = "" if idle else f". Paddle runs the model on the {device.upper()}"
                message = f"the {block.name} accelerator has no effect: {obstacle}{outcome}"
                yield warning(message, path)
                common = {key: text for key, text in block.parameters.items() if key in _COMMON}
                if common and not idle and "paddle" not in values:
                    _listed(kept, device).add(name="paddle", parameters=common)
    config.optimization.ClearField("execution_accelerators")
    config.MergeFrom(kept)


def _obstacle(
    config: ModelConfig, device: str, name: str, values: dict[str, dict[str, Any]], able: Abilities
) -> str:
    if (device, name) == ("cpu", "paddle_xpu"):
        wanted = values[name].get("kunlunxin_id", 0)
        if not able.xpus:
            return "Paddle sees no XPU, which needs a Kunlunxin card and paddlepaddle-xpu"
        return "" if wanted < able.xpus else f"there is no XPU {wanted}; there are {able.xpus}"
    if device == "gpu" and name in ("tensorrt", *SHAPES):
        if "tensorrt" not in values:
            return "there is no tensorrt block"
        if config.default_model_filename.endswith(".json"):
            return "Paddle builds engines while it loads only from a .pdmodel"
        return "" if able.tensorrt else "this Paddle was built without TensorRT"
    return "" if (device, name) in _READERS else "the fastdeploy backend has no such one here"


def _shape_findings(config: ModelConfig) -> Iterator[Finding]:
    """Also with no GPU, so that a config can be written on a laptop."""
    values, ports = settings(config, "gpu"), Contract(config).inputs
    paths = {block.name: path for path, block in _blocks(config, "gpu") if block.name in SHAPES}
    for name in sorted({name for block in paths for name in values[block]}):
        given = {block: values[block][name] for block in paths if name in values[block]}
        path = paths[next(iter(given))]
        if name not in ports:
            yield error(f"the model has no input '{name}'; its inputs are {quoted(ports)}", path)
        elif absent := [block for block in SHAPES if block not in given]:
            yield error(f"input '{name}' also needs a shape in {' and '.join(absent)}", path)
        elif odd := [b for b in SHAPES if not shape_fits(given[b], ports[name].model_shape)]:
            message = (
                f"the {odd[0]} of '{name}' is {format_shape(given[odd[0]])}, but the input's "
                f"shape is {format_shape(ports[name].model_shape)}"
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
