"""What a config asks of an engine: its precision, its workspace and the shapes that it takes."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from workbench._base.errors import LoadError
from workbench._models.backends.parameters import outputs_to_fetch
from workbench._models.backends.tensorrt.cuda import Shape
from workbench._triton.config import ConfigError, ModelConfig
from workbench._triton.config.contract import Contract, TensorConfig
from workbench._triton.config.findings import brief, error
from workbench._triton.tensors import format_shape

# These three are named as in Triton's ONNX Runtime backend.
_SHAPE_KEYS = ("trt_profile_min_shapes", "trt_profile_opt_shapes", "trt_profile_max_shapes")
PARAMETERS = frozenset({"precision_mode", "max_workspace_size_bytes", *_SHAPE_KEYS})
_FIELD = "optimization.execution_accelerators.gpu_execution_accelerator"
_NAMED_SHAPE = re.compile(r"\s*(.+):\s*([0-9]{1,9}(?:x[0-9]{1,9})*)\s*")


class Range(NamedTuple):
    """The shapes that one input may have, and the one that its kernels are chosen for."""

    least: Shape
    usual: Shape
    most: Shape

    def holds(self, shape: Shape) -> bool:
        axes = zip(self.least, shape, self.most, strict=False)
        return len(shape) == len(self.most) and all(low <= n <= high for low, n, high in axes)

    def __str__(self) -> str:
        return " to ".join(dict.fromkeys(map(format_shape, (self.least, self.most))))


@dataclass(frozen=True)
class BuildSettings:
    precision: str
    workspace_bytes: int  # 0 leaves it to TensorRT
    batch_sizes: tuple[int, int, int] | None  # as in a Range
    shapes: dict[str, Shape]  # the config's inputs; -1 is a free axis
    ranges: dict[str, Range]  # where the parameters give them
    outputs: tuple[str, ...]

    @classmethod
    def of(cls, config: ModelConfig, settings: Mapping[str, str]) -> "BuildSettings":
        """From a completed config and the parameters of its tensorrt block."""
        precision = settings.get("precision_mode", "FP32")
        if precision not in ("FP32", "FP16"):
            raise _wrong(f'precision_mode must be "FP32" or "FP16", not "{brief(precision)}"')
        workspace = settings.get("max_workspace_size_bytes", "0").strip()
        if not re.fullmatch("[0-9]{1,18}", workspace):
            raise _wrong(
                f'max_workspace_size_bytes must be a number of bytes, such as "1073741824", '
                f'not "{brief(workspace)}"'
            )
        tensors, most = Contract(config).inputs, config.max_batch_size
        shapes = {name: tensor.model_shape for name, tensor in tensors.items()}
        ranges = {
            name: _fitted(bounds, tensors[name], most) if name in tensors else bounds
            for name, bounds in _ranges(settings).items()
        }
        usual = max(config.dynamic_batching.preferred_batch_size, default=most)
        batch_sizes = (1, usual, most) if most else None
        outputs = tuple(outputs_to_fetch(config))
        return cls(precision, int(workspace), batch_sizes, shapes, ranges, outputs)

    def range_of(self, name: str, in_graph: Shape) -> Range:
        """The optimisation profile for an input that the graph gives this shape."""
        if name in self.ranges:
            return self.ranges[name]
        written = self.shapes.get(name, ())
        written = written if len(written) == len(in_graph) else in_graph
        shape = tuple(own if own >= 0 else n for own, n in zip(in_graph, written, strict=True))
        if self.batch_sizes and shape[:1] == (-1,):
            bounds = Range(*((rows, *shape[1:]) for rows in self.batch_sizes))
        else:
            bounds = Range(shape, shape, shape)
        if -1 in bounds.most:
            example = f"{name}:{'x'.join(str(n) if n >= 0 else 'N' for n in bounds.most)}"
            raise LoadError(
                f"input '{name}' has an axis of any size, and an engine needs its limits; fix its "
                f'dims, or give the accelerator {", ".join(_SHAPE_KEYS)}, each like "{example}"'
            )
        return bounds


def _ranges(settings: Mapping[str, str]) -> dict[str, Range]:
    least, usual, most = (_shapes(key, settings.get(key, "")) for key in _SHAPE_KEYS)
    if not least.keys() == usual.keys() == most.keys():
        raise _wrong(f"{', '.join(_SHAPE_KEYS)} must all name the same inputs")
    ranges = {name: Range(least[name], usual[name], most[name]) for name in most}
    for name, bounds in ranges.items():
        if len(bounds.least) != len(bounds.most) or not bounds.holds(bounds.usual):
            raise _wrong(f"the trt_profile shapes of '{name}' must have min <= opt <= max")
    return ranges


def _fitted(bounds: Range, tensor: TensorConfig, max_batch_size: int) -> Range:
    """The batcher may form any size up to max_batch_size, so the engine has to take them all."""
    if tensor.ragged:  # it is flattened, and has no batch axis
        return bounds
    least, usual, most = bounds
    if len(most) != len(tensor.model_shape):
        raise _wrong(
            f"the trt_profile shapes of '{tensor.name}' must have the axes of "
            f"{format_shape(tensor.model_shape)}, where -1 is any size, not {format_shape(most)}"
        )
    if not max_batch_size:
        return bounds
    return Range((1, *least[1:]), usual, (max(most[0], max_batch_size), *most[1:]))


def _shapes(key: str, text: str) -> dict[str, Shape]:
    shapes = {}
    for part in filter(str.strip, text.split(",")):
        if not (match := _NAMED_SHAPE.fullmatch(part)):
            raise _wrong(f'{key} must read like "ids:1x128,mask:1x128", not "{brief(text)}"')
        shapes[match[1]] = tuple(map(int, match[2].split("x")))
    return shapes


def _wrong(message: str) -> ConfigError:
    return ConfigError([error(message, _FIELD)])
