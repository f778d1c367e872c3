"""Triton's auto-complete: fills a config from the model file, and checks it against that file.

A config's `dims` leave out the batch axis when `max_batch_size` is above 0, and include every
axis when it is 0. A `Signature` always includes every axis.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from workbench._triton.config.findings import (
    Finding,
    Fix,
    dims_text,
    error,
    is_typo,
    nearest,
    quoted,
    raise_errors,
    setting,
)
from workbench._triton.config.proto import (
    FLAG_TYPES,
    ModelConfig,
    config_type,
    copy_of,
    protocol_type,
    schema,
)
from workbench._triton.config.rules_tensors import unfinished_tensors
from workbench._triton.config.validation import validate
from workbench._triton.tensors import DTYPES, Signature, TensorSpec, format_shape, shape_fits

_SEQUENCE_IDLE_MICROSECONDS = 1_000_000


def signature_of(config: ModelConfig) -> Signature:
    """The tensors as clients see them, with any batch axis as a leading -1."""
    batch = (-1,) if config.max_batch_size > 0 else ()

    def specs(tensors: Sequence[Any]) -> tuple[TensorSpec, ...]:
        by_name: dict[str, TensorSpec] = {}  # of two with one name, Triton uses the first
        for tensor in tensors:
            datatype, shape = protocol_type(tensor.data_type), (*batch, *tensor.dims)
            optional = getattr(tensor, "optional", False)
            by_name.setdefault(tensor.name, TensorSpec(tensor.name, datatype, shape, optional))
        return tuple(by_name.values())

    return Signature(specs(config.input), specs(config.output))


def can_batch(signature: Signature) -> bool:
    specs = (*signature.inputs, *signature.outputs)
    return bool(specs) and all(spec.shape and spec.shape[0] == -1 for spec in specs)


def complete(
    config: ModelConfig,
    signature: Signature,
    *,
    default_max_batch_size: int = 4,
    adds_batching: bool = True,
) -> ModelConfig:
    """The config with what it leaves out taken from the model, or a ConfigError where they differ.

    Without `adds_batching`, `max_batch_size` and the scheduler stay as they are written.
    """
    written, config = config, copy_of(config)
    if adds_batching:
        if config.max_batch_size == 0 and _means_to_batch(config, signature):
            config.max_batch_size = default_max_batch_size
        if config.max_batch_size > 1 and config.WhichOneof("scheduling_choice") is None:
            config.dynamic_batching.SetInParent()
    findings = [
        *_complete_side(config, "input", signature.inputs),
        *_complete_side(config, "output", signature.outputs),
    ]
    # A model exported with a fixed first axis has it on every tensor. Once is enough to say.
    fixed_axis = [finding for finding in findings if finding.field == "max_batch_size"][:1]
    raise_errors(
        [replace(finding, _fixes=[_unbatching(written, signature)]) for finding in fixed_axis]
        + [finding for finding in findings if finding.field != "max_batch_size"]
    )
    return config


def _unbatching(config: ModelConfig, signature: Signature) -> Fix:
    settings: list[tuple[str, object]] = [
        ("max_batch_size", 0),
        ("dynamic_batching.preferred_batch_size", None),
    ]
    certain = not (config.model_warmup or config.HasField("sequence_batching"))
    for side, specs in (("input", signature.inputs), ("output", signature.outputs)):
        shapes = {spec.name: spec.shape for spec in specs}
        for index, tensor in enumerate(getattr(config, side)):
            certain = certain and not tensor.HasField("reshape")
            if tensor.dims and (shape := shapes.get(tensor.name)):
                settings.append((f"{side}[{index}].dims", _narrowed(shape, tensor.dims)))
    return Fix("set max_batch_size: 0 and write every axis in dims", (), settings, certain)


def _narrowed(shape: Sequence[int], written: Sequence[int]) -> list[int]:
    """The model's shape, keeping the sizes that the config gives to its variable last axes."""
    kept = [-1] * len(shape) + list(written)
    return [
        own if size == -1 else size for size, own in zip(shape, kept[-len(shape) :], strict=False)
    ]


def _means_to_batch(config: ModelConfig, signature: Signature) -> bool:
    """0 is also the value of an absent max_batch_size, so the rank of the dims has to tell."""
    if not can_batch(signature):
        return False
    if any(tensor.allow_ragged_batch for tensor in config.input):
        return True
    for tensors, specs in ((config.input, signature.inputs), (config.output, signature.outputs)):
        ranks = {spec.name: len(spec.shape or ()) for spec in specs}
        for tensor in tensors:
            if tensor.dims and ranks.get(tensor.name) == len(_model_dims(tensor)):
                return False
    return True


def _model_dims(tensor: Any) -> tuple[int, ...]:
    return tuple(tensor.reshape.shape if tensor.HasField("reshape") else tensor.dims)


def server_inputs(config: ModelConfig) -> list[str]:
    """The names of the model's inputs that the server feeds, and no client."""
    return [name for name, _, _ in server_tensors(config, "input")]


def server_tensors(config: ModelConfig, side: str) -> Iterator[tuple[str, str, str]]:
    """The model's tensors that the server feeds or keeps itself: name, datatype and path."""
    for index, state in enumerate(config.sequence_batching.state):
        path = f"sequence_batching.state[{index}].{side}_name"
        yield getattr(state, f"{side}_name"), protocol_type(state.data_type), path
    if side == "output":
        return
    for index, item in enumerate(config.batch_input):
        for name in item.target_name:
            yield name, protocol_type(item.data_type), f"batch_input[{index}].target_name"
    for index, tensor in enumerate(config.sequence_batching.control_input):
        for control in tensor.control:
            flags = [datatype for name, datatype in FLAG_TYPES.items() if getattr(control, name)]
            datatype = flags[0] if flags else protocol_type(control.data_type)
            yield tensor.name, datatype, f"sequence_batching.control_input[{index}]"


def _complete_side(
    config: ModelConfig, side: str, specs: Sequence[TensorSpec]
) -> Iterator[Finding]:
    tensors = getattr(config, side)
    by_name = {spec.name: spec for spec in specs}
    internal = list(server_tensors(config, side))
    hidden = {name for name, _, _ in internal}
    if not tensors:
        for spec in specs:
            if spec.name not in hidden:
                tensors.add(name=spec.name, **({"optional": True} if spec.optional else {}))
    listed = hidden | {tensor.name for tensor in tensors}
    unlisted = [spec for spec in specs if spec.name not in listed]
    unknown = len(listed - set(by_name))
    for name, datatype, path in internal:
        if name not in by_name:
            yield error(_unknown_name(side, name, specs, unlisted), path)
        elif datatype != by_name[name].datatype:
            yield error(_other_type(side, by_name[name], datatype), path)
    for index, tensor in enumerate(tensors):
        path = f"{side}[{index}]"
        if tensor.name in by_name:
            yield from _complete_tensor(config, side, path, tensor, by_name[tensor.name])
        else:
            message = _unknown_name(side, tensor.name, specs, unlisted)
            fixes = _renamings(f"{path}.name", tensor.name, unlisted, unknown)
            yield error(message, f"{path}.name", *fixes)
            if fixes and fixes[0].certain:  # so that its other faults show in the same run
                meant = by_name[str(fixes[0].settings[0][1])]
                yield from _complete_tensor(config, side, path, tensor, meant)
    missing = [spec for spec in unlisted if not spec.optional]
    if side == "input" and missing and not unknown:  # else a wrong name is the cause
        message = f"the model also needs the input {_describe(missing)}; add it"
        yield error(message, "input", _adding(config, missing))


def _renamings(path: str, name: str, unlisted: Sequence[TensorSpec], unknown: int) -> list[Fix]:
    """The likeliest names. `unknown` counts the names on this side that the model lacks."""
    free = [spec.name for spec in unlisted]
    guess = nearest(name, free)
    is_clear = len(free) == unknown == 1 or bool(guess and is_typo(name, guess, free))
    ranked = sorted(free, key=lambda each: each != guess)[: 1 if is_clear else 3]
    return [setting(f'write name: "{each}"', path, each, certain=is_clear) for each in ranked]


def _adding(config: ModelConfig, specs: Sequence[TensorSpec]) -> Fix:
    settings: list[tuple[str, object]] = []
    for index, spec in enumerate(specs, len(config.input)):
        dims = list((spec.shape or ())[config.max_batch_size > 0 :])
        block = {"name": spec.name, "data_type": config_type(spec.datatype), "dims": dims or [1]}
        scalar: dict[str, Any] = {} if dims else {"reshape": {"shape": []}}
        settings.append((f"input[{index}]", block | scalar))
    known = all(spec.shape is not None for spec in specs)
    return Fix(f"add {quoted(spec.name for spec in specs)}", (), settings, known)


def _describe(specs: Sequence[TensorSpec]) -> str:
    return ", ".join(
        f"'{spec.name}' ({config_type(spec.datatype)} "
        f"{'of any shape' if spec.shape is None else format_shape(spec.shape)})"
        for spec in specs
    )


def _unknown_name(
    side: str, name: str, specs: Sequence[TensorSpec], unlisted: Sequence[TensorSpec]
) -> str:
    message = f"the model has no {side} '{name}'; its {side}s are {_describe(specs) or 'none'}"
    free = [spec.name for spec in unlisted]
    guess = free[0] if len(free) == 1 else nearest(name, free)
    return f"{message}; did you mean {quoted([guess])}?" if guess else message


def _other_type(side: str, spec: TensorSpec, datatype: str) -> str:
    return (
        f"{side} '{spec.name}' is {config_type(spec.datatype)} in the model but "
        f"{config_type(datatype)} in the config; write data_type: {config_type(spec.datatype)}"
    )


def _complete_tensor(
    config: ModelConfig, side: str, path: str, tensor: Any, spec: TensorSpec
) -> Iterator[Finding]:
    if spec.datatype not in DTYPES:
        message = f"{side} '{spec.name}' has the type {spec.datatype}, which Triton cannot carry"
        yield error(f"{message}; export the model with another type", path)
    elif not tensor.data_type:
        tensor.data_type = schema.DataType.Value(config_type(spec.datatype))
    elif protocol_type(tensor.data_type) != spec.datatype:
        wanted, where = config_type(spec.datatype), f"{path}.data_type"
        message = _other_type(side, spec, protocol_type(tensor.data_type))
        yield error(message, where, setting(f"write {wanted}", where, wanted))
    label = f"{side} '{spec.name}'"
    scattered = side == "output" and any(spec.name in o.target_name for o in config.batch_output)
    if spec.shape is None or scattered:
        if not tensor.dims:
            yield error(f"the model does not tell the shape of {label}; give its dims", path)
    elif config.max_batch_size > 0 and spec.shape[:1] != (-1,):
        lack = (
            f"has the shape {format_shape(spec.shape)} in the model, with a fixed first axis"
            if spec.shape
            else "is a scalar in the model, which has no batch axis"
        )
        yield error(
            f"max_batch_size is {config.max_batch_size}, but {label} {lack}; export "
            "it with a variable first axis, or set max_batch_size: 0 and write every axis in dims",
            "max_batch_size",
        )
    elif fault := _complete_shape(tensor, spec.shape, config.max_batch_size > 0):
        name = "reshape" if tensor.HasField("reshape") else "dims"
        fixes = _reshapings(config, path, tensor, spec.shape)
        yield error(f"{label} {fault}", f"{path}.{name}", *fixes)


def _reshapings(
    config: ModelConfig, path: str, tensor: Any, shape: tuple[int, ...]
) -> Iterator[Fix]:
    if getattr(tensor, "allow_ragged_batch", False):
        yield setting(
            "remove allow_ragged_batch", f"{path}.allow_ragged_batch", None, certain=False
        )
        return
    batches, is_plain = config.max_batch_size > 0, not tensor.HasField("reshape")
    lacks_axis = not batches and shape[:1] == (-1,) and shape_fits(tensor.dims, shape[1:])
    # A batcher beside a forgotten max_batch_size shows that batching was meant.
    certain = is_plain and not (lacks_axis and config.HasField("dynamic_batching"))
    dims = _narrowed(shape[batches:], tensor.dims)
    settings: list[tuple[str, object]] = [(f"{path}.dims", dims or [1]), (f"{path}.reshape", None)]
    if not dims:
        settings.append((f"{path}.reshape.shape", []))
    title = f"write {dims_text('dims', dims)}" + (
        "" if is_plain or not dims else " with no reshape"
    )
    yield Fix(title, (), settings, certain)
    if lacks_axis:
        yield setting("write max_batch_size: 8", "max_batch_size", 8, certain=False)


def _complete_shape(tensor: Any, shape: tuple[int, ...], batches: bool) -> str | None:
    """Fill in absent dims, or say how the written ones differ from the model's shape."""
    wanted = shape[1:] if batches else shape
    if batches and getattr(tensor, "allow_ragged_batch", False):
        if shape != (-1,):
            return (
                "is ragged, so the model gets one flat tensor of shape [-1], "
                f"but it takes {format_shape(shape)}; remove allow_ragged_batch"
            )
        wanted = (-1,) if not tensor.dims else _model_dims(tensor)
    is_plain_scalar = not shape and list(tensor.dims) == [1] and not tensor.HasField("reshape")
    if not tensor.dims or is_plain_scalar:
        tensor.dims[:] = wanted or [1]
        if not wanted:  # dims cannot be empty, so a reshape drops the axis
            tensor.reshape.SetInParent()
    written = _model_dims(tensor)
    if shape_fits(written, wanted):
        return None
    name = "reshape" if tensor.HasField("reshape") else "dims"
    whole = f", or {format_shape((-1, *written))} with the batch axis" if batches else ""
    return (
        f"has {name} {format_shape(written)}{whole}, "
        f"but its shape in the model is {format_shape(shape)}; "
        + _shape_fix("shape" if name == "reshape" else name, written, shape, batches)
    )


def _shape_fix(name: str, written: tuple[int, ...], shape: tuple[int, ...], batches: bool) -> str:
    if not batches:
        if shape[:1] == (-1,) and shape_fits(written, shape[1:]):
            return (
                f"set max_batch_size above 0, or write the first axis too: {dims_text(name, shape)}"
            )
        return f"write {dims_text(name, shape)}"
    if len(written) == len(shape) > 1 and shape_fits(written[1:], shape[1:]):
        return (
            f"max_batch_size already adds the batch axis, so drop the leading {written[0]}: "
            f"write {dims_text(name, written[1:])}"
        )
    return f"the first axis is the batch, so write {dims_text(name, shape[1:])}"


def with_defaults(
    config: ModelConfig, *, cpu_instances: int = 1, gpus: Sequence[int] = ()
) -> ModelConfig:
    """The config as it is served. `gpus` are the devices that the model's runtime can use."""
    raise_errors([*validate(config, None), *unfinished_tensors(config, "error")])
    config = copy_of(config)
    if not config.HasField("version_policy"):
        config.version_policy.latest.num_versions = 1
    _fill_scheduler(config)
    if config.HasField("ensemble_scheduling"):
        config.model_transaction_policy.SetInParent()
    else:
        for side in ("input_pinned_memory", "output_pinned_memory"):
            if not config.optimization.HasField(side):
                getattr(config.optimization, side).enable = True
        _fill_groups(config, cpu_instances, gpus)
    return config


def _fill_scheduler(config: ModelConfig) -> None:
    batcher = config.dynamic_batching if config.HasField("dynamic_batching") else None
    if config.HasField("sequence_batching"):
        sequences = config.sequence_batching
        if not sequences.max_sequence_idle_microseconds:
            sequences.max_sequence_idle_microseconds = _SEQUENCE_IDLE_MICROSECONDS
        batcher = sequences.oldest if sequences.HasField("oldest") else None
    if batcher is not None and not batcher.preferred_batch_size and config.max_batch_size > 0:
        batcher.preferred_batch_size.append(config.max_batch_size)


def _fill_groups(config: ModelConfig, cpu_instances: int, gpus: Sequence[int]) -> None:
    kinds = schema.ModelInstanceGroup
    if not config.instance_group:
        config.instance_group.add(name=config.name)
    for index, group in enumerate(config.instance_group):
        group.name = group.name or f"{config.name}_{index}"
        if group.kind == kinds.KIND_AUTO:
            # A group that lists GPUs asks for them, and is treated like any such request.
            group.kind = kinds.KIND_GPU if gpus or group.gpus else kinds.KIND_CPU
        if group.count < 1:
            group.count = cpu_instances if group.kind == kinds.KIND_CPU else 1
        if group.kind == kinds.KIND_GPU and not group.gpus:
            group.gpus.extend(gpus)
