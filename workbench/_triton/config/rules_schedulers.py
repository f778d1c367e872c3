"""Rules for the dynamic batcher, the sequence batcher, the response cache and ensembles."""

import graphlib
from collections.abc import Iterator
from typing import Any

from workbench._triton.config.findings import (
    Finding,
    Fix,
    error,
    is_typo,
    nearest,
    quoted,
    setting,
    warning,
)
from workbench._triton.config.paths import keyed
from workbench._triton.config.proto import FLAG_TYPES, ModelConfig, schema
from workbench._triton.tensors import format_shape, shape_fits

_ID_TYPES = ("TYPE_UINT64", "TYPE_INT64", "TYPE_UINT32", "TYPE_INT32", "TYPE_STRING")
_STEPS = "ensemble_scheduling.step"


def scheduler_findings(config: ModelConfig) -> Iterator[Finding]:
    if config.max_batch_size < 0:
        yield error("max_batch_size cannot be negative; 0 turns batching off", "max_batch_size")
    yield from _preferred_findings(config, config.dynamic_batching, "dynamic_batching")
    yield from _priority_findings(config.dynamic_batching)
    yield from _ordering_findings(config.dynamic_batching)
    sequences = config.sequence_batching
    yield from _preferred_findings(config, sequences.oldest, "sequence_batching.oldest")
    yield from _control_findings(sequences)
    yield from _state_findings(sequences)
    if not 0 <= sequences.direct.minimum_slot_utilization <= 1:
        path = "sequence_batching.direct.minimum_slot_utilization"
        yield error("minimum_slot_utilization is a share, from 0 to 1", path)
    if config.response_cache.enable and config.HasField("sequence_batching"):
        yield error("a sequence model's responses cannot be cached; remove this", "response_cache")
    if config.response_cache.enable and config.model_transaction_policy.decoupled:
        yield error("a decoupled model's responses cannot be cached; remove this", "response_cache")


def _preferred_findings(config: ModelConfig, batcher: Any, path: str) -> Iterator[Finding]:
    for index, size in enumerate(batcher.preferred_batch_size):
        where = f"{path}.preferred_batch_size[{index}]"
        # No batch ever has such a size. But a maximum of 0 may simply have been forgotten.
        drop = setting(
            f"remove the size {size}", where, None, certain=size < 1 or config.max_batch_size > 0
        )
        if size < 1:
            yield error(f"a preferred batch size must be 1 or more, not {size}", where, drop)
        elif size > config.max_batch_size >= 0:
            yield error(
                f"preferred batch size {size} is above max_batch_size {config.max_batch_size}; "
                "remove that size or raise max_batch_size",
                where,
                drop,
                setting(f"raise max_batch_size to {size}", "max_batch_size", size, certain=False),
            )


def _priority_findings(batcher: Any) -> Iterator[Finding]:
    levels = batcher.priority_levels
    if levels == 0:
        for name in ("default_priority_level", "priority_queue_policy"):
            if getattr(batcher, name):
                yield warning(
                    f"{name} does nothing without priority_levels", f"dynamic_batching.{name}"
                )
        return
    if not 1 <= batcher.default_priority_level <= levels:
        name = "default_priority_level" if batcher.default_priority_level else "priority_levels"
        yield error(
            f"with priority_levels {levels}, default_priority_level must be from 1 to {levels}",
            f"dynamic_batching.{name}",
        )
    for level in sorted(batcher.priority_queue_policy):
        if not 1 <= level <= levels:
            yield error(
                f"there is a queue policy for priority {level}, but the levels are 1 to {levels}",
                keyed("dynamic_batching.priority_queue_policy", level),
            )


def _ordering_findings(batcher: Any) -> Iterator[Finding]:
    if not batcher.preserve_ordering:
        return
    path = "dynamic_batching.preserve_ordering"
    if batcher.priority_levels > 1:
        yield error("preserve_ordering allows only one priority level; remove one of the two", path)
    if any(
        policy.timeout_action == policy.DELAY and policy.default_timeout_microseconds
        for policy in (batcher.default_queue_policy, *batcher.priority_queue_policy.values())
    ):
        yield error("preserve_ordering cannot go with the timeout action DELAY; use REJECT", path)


def _control_findings(sequences: Any) -> Iterator[Finding]:
    names, kinds = set(), set()
    for index, tensor in enumerate(sequences.control_input):
        path = f"sequence_batching.control_input[{index}]"
        if not tensor.name:
            yield error("a control_input must have a name", path)
        elif tensor.name in names:
            yield error(f"the control_input '{tensor.name}' is listed twice", f"{path}.name")
        names.add(tensor.name)
        for number, control in enumerate(tensor.control):
            kind = control.Kind.Name(control.kind)
            fault = "is given to more than one input" if kind in kinds else _control_fault(control)
            if fault:
                yield error(f"{kind} {fault}", f"{path}.control[{number}]")
            kinds.add(kind)


def _control_fault(control: Any) -> str | None:
    lengths = [len(getattr(control, name)) for name in FLAG_TYPES if getattr(control, name)]
    if control.kind != control.CONTROL_SEQUENCE_CORRID:
        if lengths != [2]:
            return f"needs exactly one of {', '.join(FLAG_TYPES)}, with two values such as [ 0, 1 ]"
    elif lengths:
        return "carries the sequence's id, so it takes a data_type and no false and true values"
    elif schema.DataType.Name(control.data_type) not in _ID_TYPES:
        return f"needs a data_type, one of {', '.join(_ID_TYPES)}"
    return None


def _state_findings(sequences: Any) -> Iterator[Finding]:
    for index, state in enumerate(sequences.state):
        path = f"sequence_batching.state[{index}]"
        # Triton loads such a model and fails only when the state is first used.
        for name in ("input_name", "output_name", "data_type", "dims"):
            if not getattr(state, name):
                yield warning(f"a state needs '{name}' to be carried between requests", path)
        if len(state.initial_state) > 1:
            yield error("a state takes at most one initial_state", f"{path}.initial_state[1]")
        elif state.initial_state and (fault := _initial_fault(state, state.initial_state[0])):
            yield error(
                f"the initial_state of '{state.input_name}' {fault}", f"{path}.initial_state"
            )


def _initial_fault(state: Any, initial: Any) -> str | None:
    if not initial.name:
        return "must have a name"
    if initial.data_type != state.data_type:
        return f"must have the state's data_type, {schema.DataType.Name(state.data_type)}"
    if -1 in initial.dims or not shape_fits(initial.dims, state.dims):
        return f"needs dims without -1 that fit the state's {format_shape(state.dims)}"
    if initial.WhichOneof("state_data") is None:
        return "needs zero_data or data_file"
    return None


def ensemble_findings(config: ModelConfig) -> Iterator[Finding]:
    if not config.HasField("ensemble_scheduling"):
        if config.platform == "ensemble":
            yield error("an ensemble needs an ensemble_scheduling block with its steps", "platform")
        return
    if config.platform != "ensemble":
        path = "platform" if config.platform else "ensemble_scheduling"
        fix = setting('write platform: "ensemble"', "platform", "ensemble")
        yield error('ensemble_scheduling needs platform: "ensemble"', path, fix)
    for field, _ in config.ListFields():
        if field.name in ("instance_group", "optimization", "model_warmup"):
            message = f"an ensemble cannot have {field.name}; set it on the models of its steps"
            yield error(message, field.name, setting("remove it", field.name, None, certain=False))
    if not config.ensemble_scheduling.step:
        yield error("an ensemble needs at least one step", "ensemble_scheduling")
    elif unfinished := list(_step_findings(config)):
        yield from unfinished
    else:
        yield from _supply_findings(config)
        yield from _demand_findings(config)
        yield from _cycle_findings(config)
    for index, step in enumerate(config.ensemble_scheduling.step):
        if step.model_version == 0:
            message = f"{_step_name(config, index)} asks for version 0; -1 means the latest"
            path = f"{_STEPS}[{index}].model_version"
            yield warning(
                message, path, setting("write model_version: -1", path, -1, certain=False)
            )


def _step_findings(config: ModelConfig) -> Iterator[Finding]:
    for index, step in enumerate(config.ensemble_scheduling.step):
        for name in ("model_name", "input_map", "output_map"):
            if not getattr(step, name):
                yield error(f"step {index + 1} must specify '{name}'", f"{_STEPS}[{index}]")
        if config.name and step.model_name == config.name:
            yield error(
                "an ensemble cannot be one of its own steps", f"{_STEPS}[{index}].model_name"
            )


def _mapped(config: ModelConfig, side: str) -> Iterator[tuple[str, int, str]]:
    """Each ensemble tensor in the steps' input or output maps, with its step and its path."""
    for index, step in enumerate(config.ensemble_scheduling.step):
        for key, tensor in sorted(getattr(step, side).items()):
            yield tensor, index, keyed(f"{_STEPS}[{index}].{side}", key)


def _step_name(config: ModelConfig, index: int) -> str:
    return f"step {index + 1} ('{config.ensemble_scheduling.step[index].model_name}')"


def _supply_findings(config: ModelConfig) -> Iterator[Finding]:
    """Every tensor that is needed has exactly one source."""
    made: dict[str, int] = {}
    for tensor, index, path in _mapped(config, "output_map"):
        if tensor in made:
            yield error(
                f"the tensor '{tensor}' is already produced by {_step_name(config, made[tensor])}; "
                "give it another name here",
                path,
            )
        made.setdefault(tensor, index)
    available = dict.fromkeys([*(tensor.name for tensor in config.input), *made])

    def hint(name: str) -> str:
        guess = nearest(name, available)
        return f"did you mean '{guess}'?" if guess else f"the tensors are {quoted(available)}"

    wanted = {tensor for tensor, _, _ in _mapped(config, "input_map")}
    wanted |= {output.name for output in config.output}
    unused = dict.fromkeys(name for name in available if name not in wanted)

    def reading(name: str, path: str) -> list[Fix]:
        guess = next(iter(unused)) if len(unused) == 1 else nearest(name, unused or available)
        if not guess:
            return []
        certain = guess in unused and is_typo(name, guess, unused)
        return [setting(f"read '{guess}' instead", path, guess, certain=certain)]

    def producing(name: str) -> list[Fix]:
        """Clients know an output by its name, so it is the step's map that changes."""
        paths = {each: at for each, _, at in _mapped(config, "output_map") if each in unused}
        if not (guess := next(iter(paths)) if len(paths) == 1 else nearest(name, paths)):
            return []
        title = f"rename '{guess}' to '{name}' in output_map"
        return [setting(title, paths[guess], name, certain=is_typo(name, guess, paths))]

    for tensor, index, path in _mapped(config, "input_map"):
        if tensor not in available:
            message = f"{_step_name(config, index)} reads '{tensor}', which nothing produces"
            yield error(f"{message}; {hint(tensor)}", path, *reading(tensor, path))
    for index, output in enumerate(config.output):
        if output.name not in available:
            message = f"no step produces the output '{output.name}'; {hint(output.name)}"
            yield error(message, f"output[{index}].name", *producing(output.name))


def _demand_findings(config: ModelConfig) -> Iterator[Finding]:
    read = {tensor for tensor, _, _ in _mapped(config, "input_map")}
    for index, tensor in enumerate(config.input):
        if tensor.name not in read:
            message = f"no step uses the input '{tensor.name}'; map it to a step or remove it"
            fix = setting("remove the input", f"input[{index}]", None, certain=False)
            yield error(message, f"input[{index}].name", fix)
    wanted = read | {output.name for output in config.output}
    for tensor, index, path in _mapped(config, "output_map"):
        if tensor not in wanted:
            yield error(
                f"{_step_name(config, index)} produces '{tensor}', which nothing uses; "
                "pass it to a step, list it as an output, or remove it",
                path,
                setting("remove it from output_map", path, None, certain=False),
            )


def _cycle_findings(config: ModelConfig) -> Iterator[Finding]:
    made = {tensor: index for tensor, index, _ in _mapped(config, "output_map")}
    for tensor in config.input:
        made.pop(tensor.name, None)  # it is there from the start
    order: graphlib.TopologicalSorter[int] = graphlib.TopologicalSorter()
    for name, index, _ in _mapped(config, "input_map"):
        if name in made:
            order.add(index, made[name])
    try:
        order.prepare()
    except graphlib.CycleError as failure:
        cycle = failure.args[1]
        names = " -> ".join(_step_name(config, index) for index in cycle)
        yield error(f"the steps wait for each other in a cycle: {names}", f"{_STEPS}[{cycle[0]}]")
