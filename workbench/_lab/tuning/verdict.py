"""A search's conclusion in words."""

from typing import Any

from workbench._base.display import count_of
from workbench._lab.figures import OVERLOADED, figure, with_marks, with_range
from workbench._lab.run import Run
from workbench._lab.simulation.scenarios import describe_settings, is_by_step
from workbench._lab.tuning.goal import Figures, Goal


def verdict_of(
    goal: Goal, current: Figures, best: Figures, settings: str, wins: bool, lone_ms: float
) -> str:
    if wins:
        why = goal.objection(current)
        but = f", which misses the budget because {why}" if why else ""
        gains = f"{settings} gives {_summary(best)}."
        return f"{gains} The current config gives {_summary(current)}{but}."
    if goal.met(current):
        return f"nothing beats the current config by a clear margin. It gives {_summary(current)}."
    budget, closest = f"the budget of {goal.p99_ms:g} ms", f"The closest, {settings}, gives"
    closest += f" {_summary(best)}"
    if not (why := goal.objection(best)):
        advice = "Send less traffic, or allow more time."
        if lone_ms > goal.p99_ms:
            advice = f"Even a lone client has a p99 of about {figure(lone_ms)} ms, so less "
            advice += "traffic would not help. Allow more time, or make the model faster."
        return f"no config meets {budget}. {closest}. {advice}"
    meets = "meets" if best.errors or OVERLOADED in best.marks else "is shown to meet"
    return f"no config {meets} {budget}. {closest}, which does not count because {why}."


def describe_change(settings: dict[str, Any], served: dict[str, Any]) -> str:
    """For an ensemble, only the models that differ from what is served."""
    if is_by_step(settings):
        settings = {name: each for name, each in settings.items() if each != served[name]}
    return describe_settings(settings) or "the current config"


def _summary(figures: Figures) -> str:
    if not figures.throughput:
        return "only errors"
    errors = f" and {count_of(figures.errors, 'error')}" if figures.errors else ""
    p99 = f"{figure(figures.latency_ms['p99'])} ms"
    if not isinstance(figures, Run):
        p99 = with_range(p99, figures.ranges["p99"])
    found = f"{figure(figures.throughput)} requests/s with a p99 of {p99}{errors}"
    return with_marks(found, figures.marks)
