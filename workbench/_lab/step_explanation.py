"""Says which step of a pipeline limits it, and what to change there.

A step is judged by how long requests wait for it on their critical path, so a slow branch that
runs beside a slower one is not blamed. Steps that use one model are judged together, because they
share its queue.
"""

from dataclasses import dataclass, replace

from workbench._lab.explanation import SATURATED, Insight, capping_setting, weighed_insights
from workbench._lab.figures import counted, duration, listed
from workbench._lab.step_trace import StepTrace
from workbench._lab.steps import StepFigures
from workbench._lab.trace_window import TraceWindow

# A step's requests are neither decoded nor encoded, so the insights on that cost do not apply.
_CAUSES = ("shapes", "batching_off", "delay", "lone_client", "contention", "linear_cost")
_WORTH_A_WORD = 0.15  # of a request's time
_LISTED_STEPS = 8


@dataclass(frozen=True)
class _Load:
    """One model's part in the pipeline. Times are a mean request's, on its critical path."""

    steps: list[StepFigures]
    window: TraceWindow
    queue: float
    compute: float

    @property
    def name(self) -> str:
        return self.steps[0].name if len(self.steps) == 1 else self.steps[0].model

    @property
    def time(self) -> float:
        return self.queue + self.compute

    @property
    def saturated(self) -> bool:
        return self.steps[0].busy >= SATURATED and self.queue >= 0.25 * self.time > 0

    def causes(self) -> list[Insight]:
        return [
            replace(each, title=f"{self.name}: {each.title}", step=self.name)
            for _, each in weighed_insights(self.window)
            if each.kind in _CAUSES
            and (each.kind != "lone_client" or self.window.delay_share >= _WORTH_A_WORD)
        ]


def with_steps(window: TraceWindow, own: list[Insight]) -> list[Insight]:
    """The insights on a pipeline. `own` are those on the batches of a model that calls others."""
    trace = StepTrace(window.recording, window.chosen)
    if not (figures := trace.figures()):
        return own
    times = dict(
        zip((step.name for step in trace.steps), zip(*trace.waited(), strict=True), strict=True)
    )
    loads = []
    for model, member in trace.pipeline.members.items():
        if steps := [step for step in figures.values() if step.model == model]:
            queue, compute = map(sum, zip(*(times[step.name] for step in steps), strict=True))
            loads.append(_Load(steps, TraceWindow(member), queue, compute))
    loads.sort(key=lambda load: -load.time)
    notable = [load for load in loads if load.time >= _WORTH_A_WORD * window.latency]
    limit = next((load for load in notable if load.saturated), loads[0])
    limit = _innermost(limit, loads)
    others = [load for load in notable if load is not limit]
    causes = [cause for load in (limit, *others) for cause in load.causes()]
    first = _limit(limit, loads, window)
    found = [first, *(replace(c, advice="") if c.advice in first.advice else c for c in causes)]
    in_steps = sum(load.time for load in loads)
    path = _path(window, times, in_steps)
    if window.recording._is_ensemble:
        return [*found, path]
    if in_steps < window.compute / 2:  # its own code takes longer than its calls
        return [*own, *causes, path]
    # What its own batches cost is mostly what its calls did, so its own instances are no remedy.
    return [*found, *(each for each in own if each.kind not in ("linear_cost", "saturated")), path]


def _innermost(load: _Load, loads: list[_Load]) -> _Load:
    """A step that mostly waits for the models that it calls is only as fast as they are."""
    names = {step.name for step in load.steps}
    others = [each for each in loads if each is not load]
    called = [each for each in others if any(step.caller in names for step in each.steps)]
    if sum(each.time for each in called) > load.compute:
        return _innermost(called[0], others)
    return load


def _limit(load: _Load, loads: list[_Load], window: TraceWindow) -> Insight:
    step, count = load.steps[0], load.window.instances
    # A step that streams runs on for a moment after its last response.
    whole = f" of its {duration(window.latency)}" if load.time <= window.latency else ""
    text = (
        f"A request spent {duration(load.time)}{whole} there: "
        f"{duration(load.queue)} in the queue and {duration(load.compute)} computing. Its "
        f"{'instance was' if count == 1 else f'{count} instances were'} busy {step.busy:.0%} of "
        f"the time, with batches of {counted(step.mean_batch_size, 'row')} on average."
    )
    if len(load.steps) > 1:
        text += f" The steps {listed([each.name for each in load.steps])} share its queue."
    if rest := [each for each in loads if each is not load]:
        busiest = max(rest, key=lambda each: each.steps[0].busy)
        text += f" The busiest other step was {busiest.name}, at {busiest.steps[0].busy:.0%}."
    advice = f"In {step.model}: {_remedy(load)}"
    if step.caller or not window.recording._is_ensemble:
        name = step.caller or window.recording.model
        caller = {s.name: each.window for each in loads for s in each.steps}.get(name, window)
        if caller.busy >= SATURATED and caller.queue >= 0.25 * caller.latency:
            text += (
                f" Requests also queued {duration(caller.queue)} for {name}, whose instances do "
                "nothing else while they wait for this call."
            )
            # A caller that batches would only make smaller batches with more instances.
            if not load.saturated and caller.sizes.mean() < 2:
                advice += f" In {name}: Add instances, so that more calls are under way at once."
            elif step.busy > 0.5 and not (load.saturated or load.causes()):
                advice = (
                    f"Make {step.model} itself faster. If a core is free, add an instance to both "
                    f"it and {name}; either alone would only wait for the other."
                )
    return Insight("limiting_step", f"{load.name} limits the pipeline", text, advice, load.name)


def _remedy(load: _Load) -> str:
    if causes := load.causes():
        return causes[0].advice
    window = load.window
    if not load.saturated:
        return "Make the model itself faster. Batching and instances can only shorten its queue."
    if setting := capping_setting(window):
        return f"Raise {setting}, or add an instance if a core is free."
    return "Add an instance, if a core is free, or make the model itself faster."


def _path(window: TraceWindow, times: dict[str, tuple[float, float]], in_steps: float) -> Insight:
    longest = sorted(times, key=lambda name: -sum(times[name]))[:_LISTED_STEPS]
    parts = [
        f"{name} {duration(queue + compute)} ({duration(queue)} of it in the queue)"
        for name, (queue, compute) in times.items()
        if name in longest and queue + compute
    ]
    text = f"A mean request waited for {listed(parts)}."
    if window.recording._is_ensemble:
        text += (
            f" The other {duration(max(window.latency - in_steps, 0))} went to decoding, handing "
            "over between steps and replying."
        )
    return Insight("critical_path", "Along the critical path", text)
