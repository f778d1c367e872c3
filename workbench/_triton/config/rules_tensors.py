"""Rules for inputs, outputs, batch inputs and outputs, and warm-up samples."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal

from workbench._triton.config.findings import Finding, error, quoted, warning
from workbench._triton.config.paths import keyed
from workbench._triton.config.proto import ModelConfig, schema
from workbench._triton.tensors import format_shape, shape_fits

_MAX_ELEMENTS = 2**127  # a product of many sizes would take ever longer to work out


def listed_tensors(config: ModelConfig) -> Iterator[tuple[str, str, Any]]:
    """Each input and output with its path and the words that name it."""
    for side in ("input", "output"):
        for index, tensor in enumerate(getattr(config, side)):
            label = f"{side} '{tensor.name}'" if tensor.name else f"{side} {index + 1}"
            yield f"{side}[{index}]", label, tensor


def tensor_findings(config: ModelConfig) -> Iterator[Finding]:
    seen = set()
    for path, label, tensor in listed_tensors(config):
        if not tensor.name:
            yield error(f"{label} has no name", f"{path}.name")
        elif label in seen:
            yield warning(f"{label} is listed twice; rename or remove one", f"{path}.name")
        seen.add(label)
        yield from _shape_findings(config, path, label, tensor)
    for index, tensor in enumerate(config.input):
        if tensor.format and tensor.dims and len(tensor.dims) != 3:
            yield error(
                f"{schema.ModelInput.Format.Name(tensor.format)} needs exactly 3 dims, but input "
                f"'{tensor.name}' has {format_shape(tensor.dims)}; correct them or remove format",
                f"input[{index}].format",
            )
    yield from unfinished_tensors(config, "warning")
    yield from _batch_io_findings(config)


def unfinished_tensors(
    config: ModelConfig, severity: Literal["error", "warning"]
) -> Iterator[Finding]:
    """Missing types and dims: a warning while a model file may yet supply them, then an error."""
    is_ensemble = config.HasField("ensemble_scheduling")
    if is_ensemble and severity == "error":
        return  # it has no model file, so these were errors from the start
    for path, label, tensor in listed_tensors(config):
        for name, example in (("data_type", "TYPE_FP32"), ("dims", "[ 1 ]")):
            if getattr(tensor, name):
                continue
            message = f"{label} must specify '{name}', as in {name}: {example}"
            if is_ensemble or severity == "error":
                if name == "dims" and config.max_batch_size > 0 and not is_ensemble:
                    message += ". For a tensor with only the batch axis, add reshape { shape: [ ] }"
                yield error(message, f"{path}.{name}")
            else:
                yield warning(f"{message}, unless the model supplies it", f"{path}.{name}")


def _shape_findings(config: ModelConfig, path: str, label: str, tensor: Any) -> Iterator[Finding]:
    shapes = {"dims": tensor.dims, "reshape.shape": tensor.reshape.shape}
    wrong = [name for name, shape in shapes.items() if any(n < 1 and n != -1 for n in shape)]
    for name in wrong:
        yield error(
            f"{label} has {name} {format_shape(shapes[name])}; each size must be 1 or more, "
            "or -1 for any size",
            f"{path}.{name}",
        )
    if wrong or not tensor.dims or not tensor.HasField("reshape"):
        return
    if _runs(tensor.dims) != _runs(tensor.reshape.shape):
        yield error(
            f"{label} has different sizes for dims {format_shape(tensor.dims)} and reshape "
            f"{format_shape(tensor.reshape.shape)}; both must hold the same number of elements, "
            "before and after each -1",
            f"{path}.reshape",
        )
    elif not tensor.reshape.shape and config.max_batch_size == 0:
        yield warning(
            f"{label} is reshaped to a scalar, which Triton allows only in a model that batches",
            f"{path}.reshape",
        )


def _runs(shape: Sequence[int]) -> list[int]:
    """The number of elements in each stretch of a shape between its variable axes."""
    runs = [1]
    for size in shape:
        if size == -1:
            runs.append(1)
        else:
            runs[-1] = min(runs[-1] * size, _MAX_ELEMENTS)
    return runs


def _batch_io_findings(config: ModelConfig) -> Iterator[Finding]:
    inputs = dict.fromkeys(tensor.name for tensor in config.input)
    outputs = dict.fromkeys(tensor.name for tensor in config.output)
    for side in ("batch_input", "batch_output"):
        for index, item in enumerate(getattr(config, side)):
            path = f"{side}[{index}]"
            if len(item.source_input) != 1:
                yield error(f"a {side} takes exactly one source_input", f"{path}.source_input")
            elif inputs and item.source_input[0] not in inputs:
                yield error(
                    f"unknown source_input '{item.source_input[0]}'; "
                    f"the inputs are {quoted(inputs)}",
                    f"{path}.source_input",
                )
    for index, item in enumerate(config.batch_input):
        if item.data_type not in (schema.TYPE_INT32, schema.TYPE_FP32):
            message = "a batch_input's data_type must be TYPE_INT32 or TYPE_FP32"
            yield error(message, f"batch_input[{index}].data_type")
    for index, item in enumerate(config.batch_output):
        seen = set()
        for number, name in enumerate(item.target_name):
            path = f"batch_output[{index}].target_name[{number}]"
            if outputs and name not in outputs:
                yield error(
                    f"unknown target_name '{name}'; the outputs are {quoted(outputs)}", path
                )
            elif name in seen:
                yield error(f"the target_name '{name}' is listed twice", path)
            seen.add(name)


def warmup_findings(config: ModelConfig) -> Iterator[Finding]:
    inputs = {tensor.name: tensor for tensor in config.input}
    needed = [name for name, tensor in inputs.items() if not tensor.optional]
    for index, sample in enumerate(config.model_warmup):
        path = f"model_warmup[{index}]"
        if sample.batch_size == 0:
            message = (
                f"warm-up sample '{sample.name}' is skipped; give it a batch_size of 1 or more"
            )
            yield warning(message, f"{path}.batch_size")
            continue
        if 0 < config.max_batch_size < sample.batch_size:
            yield error(
                f"the warm-up batch_size {sample.batch_size} is above max_batch_size "
                f"{config.max_batch_size}",
                f"{path}.batch_size",
            )
        elif config.max_batch_size == 0 and sample.batch_size > 1:
            message = "a model that does not batch needs a warm-up batch_size of 1"
            yield warning(message, f"{path}.batch_size")
        if missing := [name for name in needed if name not in sample.inputs]:
            yield error(f"warm-up sample '{sample.name}' has no data for {quoted(missing)}", path)
        for name in sorted(sample.inputs):
            if fault := _sample_fault(sample.inputs[name], inputs.get(name)):
                yield error(f"warm-up input '{name}' {fault}", keyed(f"{path}.inputs", name))


def _sample_fault(data: Any, tensor: Any) -> str | None:
    if data.WhichOneof("input_data_type") is None:
        return "needs zero_data, random_data or input_data_file"
    if any(size < 0 for size in data.dims):
        return f"has dims {format_shape(data.dims)}; a sample needs real sizes, not -1"
    if tensor is None:  # a control input, say
        return None
    if tensor.data_type and data.data_type != tensor.data_type:
        return f"must have the input's data_type, {schema.DataType.Name(tensor.data_type)}"
    if tensor.dims and not shape_fits(data.dims, tensor.dims):
        return (
            f"has dims {format_shape(data.dims)}, which do not fit the input's "
            f"{format_shape(tensor.dims)}"
        )
    return None
