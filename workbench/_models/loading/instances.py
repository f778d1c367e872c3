"""Loads instances and warms them, before any of them serves."""

import contextlib
from collections.abc import Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from time import perf_counter_ns
from typing import NamedTuple

from workbench._base import progress
from workbench._base.errors import LoadError
from workbench._models.backends.base import Instance, Placement
from workbench._models.loading.execution import blank_call, execute
from workbench._models.loading.planning import Plan
from workbench._models.loading.warmup import configured_warmups
from workbench._triton.config.contract import Contract
from workbench._triton.messages import InferRequest


class Warmup(NamedTuple):
    """One warm-up batch: its requests, and when each of its three steps began and it ended."""

    requests: int
    times_ns: tuple[int, int, int, int]


@dataclass(frozen=True)
class Built:
    placement: Placement
    instance: Instance
    warmups: list[Warmup] = field(default_factory=list)


def build_instances(plan: Plan, placements: Sequence[Placement]) -> list[Built]:
    """Side by side: all of them, or none."""
    assert plan.backend
    with ThreadPoolExecutor(4, "workbench-load") as pool:
        futures = [pool.submit(_build, plan, placement) for placement in placements]
        try:
            progress.wait_showing(plan.source.folder, lambda seconds: _settled(futures, seconds))
            return [future.result() for future in futures]
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt):
                plan.backend.stop_loading(plan.source.config.name)
                progress.stop(plan.source.folder)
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
            built.warmups.append(_warm(built, name, requests))
        on_failure.pop_all()
    return built


def _warm(built: Built, sample: str, requests: list[InferRequest]) -> Warmup:
    began = perf_counter_ns()
    responses, executing, splitting = execute(built.instance, requests)
    if error := next((each.error for each in responses if each and each.error), None):
        raise LoadError(f"warm-up sample '{sample}' failed: {error}")
    return Warmup(len(requests), (began, executing, splitting, perf_counter_ns()))
