"""Loads instances and warms them, before any of them serves."""

import contextlib
from collections.abc import Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from time import perf_counter_ns

from workbench import _progress
from workbench._backends.base import Instance, Placement
from workbench._config.contract import Contract
from workbench._errors import LoadError
from workbench._messages import InferRequest, RequestTrace
from workbench._runtime.execution import blank_call, execute
from workbench._runtime.planning import Plan
from workbench._runtime.warmup import configured_warmups
from workbench._telemetry import BatchRecord


@dataclass(frozen=True)
class Built:
    placement: Placement
    instance: Instance
    warmups: list[BatchRecord] = field(default_factory=list)


def build_instances(plan: Plan, placements: Sequence[Placement]) -> list[Built]:
    """Side by side: all of them, or none."""
    assert plan.backend
    with ThreadPoolExecutor(4, "workbench-load") as pool:
        futures = [pool.submit(_build, plan, placement) for placement in placements]
        try:
            _progress.wait_showing(plan.source.folder, lambda seconds: _settled(futures, seconds))
            return [future.result() for future in futures]
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt):
                plan.backend.stop_loading(plan.source.config.name)
                _progress.stop(plan.source.folder)
            for future in futures:
                if not future.cancel():
                    future.add_done_callback(_close_if_built)
            raise


def _settled(futures: list[Future[Built]], seconds: float) -> bool:
    done, pending = wait(futures, seconds, FIRST_EXCEPTION)
    return not pending or any(future.exception() for future in done)


def _close_if_built(future: Future[Built]) -> None:
    if not future.exception():
        future.result().instance.close()


def close_instances(built: list[Built]) -> None:
    for each in built:
        each.instance.close()


def _build(plan: Plan, placement: Placement) -> Built:
    assert plan.backend
    instance = plan.load(placement)
    built, contract = Built(placement, instance), Contract(plan.source.config)
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(instance.close)
        has_no_effects = plan.backend.graph and not plan.keeps_state
        if has_no_effects and (notice := blank_call(plan.source, instance)):
            instance.notes = [*instance.notes, notice]
        for name, requests in configured_warmups(plan.source, contract):
            built.warmups.append(_warm(built, plan.source.version, name, requests))
        on_failure.pop_all()
    return built


def _warm(built: Built, version: int, sample: str, requests: list[InferRequest]) -> BatchRecord:
    began = perf_counter_ns()
    responses, executing, splitting = execute(built.instance, requests)
    if error := next((each.error for each in responses if each and each.error), None):
        raise LoadError(f"warm-up sample '{sample}' failed: {error}")
    times = (began, began, began, executing, splitting, perf_counter_ns())
    traces = [RequestTrace(began, began, 1, None, 0) for _ in requests]
    return BatchRecord(version, built.placement.name, "warmup", len(requests), 0, *times, traces)
