"""Rules for the graph of an ensemble, as far as they need none of its steps' models."""

import graphlib
from collections.abc import Iterator

from workbench._triton.config.findings import (
    Finding,
    Fix,
    error,
    is_slip,
    nearest,
    quoted,
    setting,
    warning,
)
from workbench._triton.config.paths import keyed
from workbench._triton.config.proto import ModelConfig

_STEPS = "ensemble_scheduling.step"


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
        certain = guess in unused and is_slip(name, guess, unused)
        return [setting(f"read '{guess}' instead", path, guess, certain=certain)]

    def producing(name: str) -> list[Fix]:
        """Clients know an output by its name, so it is the step's map that changes."""
        paths = {each: at for each, _, at in _mapped(config, "output_map") if each in unused}
        if not (guess := next(iter(paths)) if len(paths) == 1 else nearest(name, paths)):
            return []
        title = f"rename '{guess}' to '{name}' in output_map"
        return [setting(title, paths[guess], name, certain=is_slip(name, guess, paths))]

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
