"""The models that a request to a pipeline passes through, with nested ensembles opened up."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from workbench._models.loading.ensemble_steps import Step
from workbench._triton.config import ModelConfig

ConfigOf = Callable[[str, int | None], ModelConfig | None]


@dataclass(frozen=True)
class PipelineStep:
    """One use of a model that has a queue and instances of its own, and so is no ensemble."""

    name: str  # as from `step_names`, after "inner/" if it is inside the step `inner`
    model: str
    version: int | None = None
    after: tuple[str, ...] = ()  # the steps that must end before it starts
    caller: str = ""  # the step whose Python code calls it, if one does


def step_names(models: Sequence[str]) -> list[str]:
    """Each step's model, numbered if the ensemble uses that model more than once."""
    uses, seen = Counter(models), Counter[str]()
    names = []
    for model in models:
        seen[model] += 1
        names.append(f"{model} ({seen[model]})" if uses[model] > 1 else model)
    return names


def pipeline_steps(
    config: ModelConfig,
    config_of: ConfigOf,
    prefix: str = "",
    after: tuple[str, ...] = (),
    within: tuple[str, ...] = (),
) -> list[PipelineStep]:
    """An ensemble's steps, each listed after those that it waits for. Another model has none.

    A nested ensemble starts when all its inputs exist, and answers when all its steps have ended.
    """
    steps = [Step.of(step) for step in config.ensemble_scheduling.step]
    left = dict(zip(step_names([step.model for step in steps]), steps, strict=True))
    found: list[PipelineStep] = []
    makers: dict[str, list[str]] = {}  # of each tensor
    while left:
        to_come = {tensor for step in left.values() for tensor in step.outputs.values()}
        # Another server's configs might form a circle, in which no step is ready.
        name = min(left, key=lambda each: not to_come.isdisjoint(left[each].inputs.values()))
        step = left.pop(name)
        needs = {each for tensor in step.inputs.values() for each in makers.get(tensor, ())}
        waits_for = tuple(each.name for each in found if each.name in needs) or after
        member = None if step.model in within else config_of(step.model, step.version)
        own = member and pipeline_steps(
            member, config_of, f"{prefix}{name}/", waits_for, (*within, step.model)
        )
        own = own or [PipelineStep(prefix + name, step.model, step.version, waits_for)]
        found += own
        passed = {earlier for each in own for earlier in each.after}
        last = [each.name for each in own if each.name not in passed]
        makers |= dict.fromkeys(step.outputs.values(), last)
    return found
