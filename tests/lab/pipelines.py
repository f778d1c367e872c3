"""Recordings of pipelines with times that are written down, so that every figure is known."""

from workbench._lab.recording import (
    ENSEMBLE,
    REASON_CODES,
    Batches,
    Calls,
    Period,
    Pipeline,
    Recording,
    Requests,
)
from workbench._models.loading.pipeline_steps import PipelineStep
from workbench._server.scheduling import BatchSettings, Reason

MS = 1_000_000


def _alone(model, visits, reason=Reason.UNBATCHED, **more):
    """Each visit is queued, started and ended at those milliseconds, in a batch of its own."""
    times = [[round(ms * MS) for ms in visit] for visit in visits]
    return Recording(
        model,
        Requests.of((q, q, e, 1, 0, 0, n) for n, (q, _, e) in enumerate(times)),
        Batches.of((0, REASON_CODES[reason], 1, 0, q, s, s, s, e, e, e) for q, s, e in times),
        [Period(BatchSettings(enabled=False), 1)],
        [f"{model}_0"],
        **more,
    )


def pipeline(steps, every_ms, requests=40):
    """`steps` maps each PipelineStep to a request's (queued, started, ended) there, in ms."""
    visits, calls = {step.model: [] for step in steps}, []
    rows = {"": range(requests)}
    for number, (step, times) in enumerate(steps.items()):
        own = visits[step.model]
        rows[step.name] = range(len(own), len(own) + requests)
        own += [[n * every_ms + ms for ms in times] for n in range(requests)]
        calls += zip([number] * requests, rows[step.caller], rows[step.name], strict=True)
    end = max(ended for *_, ended in steps.values())
    whole = [(n * every_ms, n * every_ms, n * every_ms + end) for n in range(requests)]
    members = {model: _alone(model, own) for model, own in visits.items()}
    return _alone("pipe", whole, ENSEMBLE, pipeline=Pipeline(list(steps), members, Calls.of(calls)))


def step(name, *after, model=None, caller=""):
    return PipelineStep(name, model or name, None, after, caller)


def diamond():
    """`slow` is saturated. `quick` runs beside it and ends just after `slow`'s predecessor."""
    return pipeline(
        {
            step("split"): (0, 0, 1),
            step("quick", "split"): (1, 1, 9),
            step("slow", "split"): (1, 31, 41),
            step("join", "quick", "slow"): (41, 41, 43),
        },
        every_ms=10,
    )
