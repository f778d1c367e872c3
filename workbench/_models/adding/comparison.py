"""Check that exported files compute what the live model does."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from workbench._base.errors import WorkbenchError
from workbench._base.tensorflow import import_tensorflow
from workbench._models.adding.interface import plain
from workbench._models.backends.base import Instance
from workbench._models.loading.agreement import (
    HALF_PRECISION_TOLERANCE,
    TOLERANCE,
    allowed_difference,
    difference_between,
    only_nan,
)
from workbench._triton.samples import sample_shape, sample_tensor
from workbench._triton.tensors import Array, Signature, Tensors, TensorSpec, format_shape

_BATCH_SIZES = (1, 5)


class Original(Protocol):
    """The model that the files were written from, as a function of TensorFlow's tensors."""

    @property
    def layers(self) -> Sequence[Any]: ...

    def __call__(self, *inputs: Any) -> list[Any]: ...


@dataclass
class Comparison:
    half_precision: bool
    inputs: Tensors = field(default_factory=dict)  # the largest batch that was tried
    max_difference: float = 0.0
    unchecked: set[str] = field(default_factory=set)  # outputs that are random, or only NaN


def compare(
    interface: Original, signature: Signature, instance: Instance, engine_rows: int | None = None
) -> Comparison:
    """Run both on the same seeded inputs, and raise if an output differs.

    `engine_rows` is the largest batch of a TensorRT engine. Even in FP32 it multiplies in TF32.
    """
    half = engine_rows is not None or any("float16" in e.compute_dtype for e in interface.layers)
    tolerance = HALF_PRECISION_TOLERANCE if half else TOLERANCE
    names = [tensor.name for tensor in signature.outputs]
    comparison = Comparison(half)
    for rows in dict.fromkeys(min(size, engine_rows or size) for size in _BATCH_SIZES):
        inputs, results = _sample_run(interface, signature.inputs, rows)
        comparison.inputs = inputs
        live = dict(zip(names, results, strict=True))
        again = dict(zip(names, _run(interface, inputs), strict=True))
        for name, exported in instance.execute(inputs).items():
            expected = live[name]
            if exported.shape != expected.shape:
                shapes = f"{format_shape(exported.shape)}, not {format_shape(expected.shape)}"
                raise _mismatch(name, rows, f"has the shape {shapes}")
            allowed = allowed_difference(expected, tolerance)
            if difference_between(expected, again[name]) > allowed or only_nan(expected):
                comparison.unchecked.add(name)
                continue
            difference = difference_between(expected, exported)
            if difference > allowed:
                raise _mismatch(name, rows, f"differs by {difference:.3g}")
            comparison.max_difference = max(comparison.max_difference, difference)
    return comparison


def _mismatch(name: str, rows: int, how: str) -> WorkbenchError:
    return WorkbenchError(
        f"the exported files disagree with the live model: for a batch of {rows}, output "
        f"'{name}' {how}. Let any training finish, or try the other format"
    )


def _run(interface: Original, inputs: Tensors) -> list[Array]:
    tf = import_tensorflow()
    with tf.device("/CPU:0"):  # a GPU multiplies float32 with fewer bits
        tensors = [tf.constant(array, tf.as_dtype(array.dtype)) for array in inputs.values()]
        return [np.asarray(y.numpy(), y.dtype.as_numpy_dtype) for y in interface(*tensors)]


def _sample_run(
    interface: Original, tensors: Sequence[TensorSpec], rows: int
) -> tuple[Tensors, list[Array]]:
    """Inputs that the live model accepts, and its outputs for them."""
    words = _vocabulary(interface.layers)
    ids = _smallest_embedding(interface.layers)
    span = None if ids and not _has_integers(tensors) else (0, 1)  # Embedding takes floats as ids
    # A model does not say what range or image size it needs, so the safer ones follow.
    for limit, free_size in ((ids or 100, 32), (2, 32), (2, 224)):
        random = np.random.default_rng(rows)
        inputs = {}
        for spec in tensors:
            shape = sample_shape(spec, rows, free_size)
            inputs[spec.name] = sample_tensor(
                random, spec.datatype, shape, words=words, limit=limit, span=span
            )
        try:
            return inputs, _run(interface, inputs)
        except Exception as error:  # the model's own code runs here
            failure = error
    raise WorkbenchError(
        f"the export cannot be checked, as the live model fails on a random batch of {rows}; "
        f"it must take any batch size and any value of its input types.\n{plain(failure)}"
    ) from failure


def _has_integers(tensors: Sequence[TensorSpec]) -> bool:
    return any("INT" in tensor.datatype or tensor.datatype == "BYTES" for tensor in tensors)


def _smallest_embedding(layers: Sequence[Any]) -> int | None:
    import keras

    sizes = [layer.input_dim for layer in layers if isinstance(layer, keras.layers.Embedding)]
    return min(sizes, default=None)


def _vocabulary(layers: Sequence[Any]) -> list[bytes]:
    """Words that the model knows, so that a lost table shows, and one that it may not."""
    words = ["1"]
    for layer in layers:
        if hasattr(layer, "get_vocabulary"):
            words += map(str, layer.get_vocabulary(include_special_tokens=False)[:100])
    return [word.encode() for word in words]
