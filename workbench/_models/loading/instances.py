"""Loads and warms a model's instances, and runs one batch on one of them."""

import contextlib
import logging
import traceback
from collections.abc import Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from time import perf_counter_ns
from typing import NamedTuple

from workbench._base import cuda_context, progress
from workbench._base.errors import LoadError, ModelError, UnavailableError, WorkbenchError
from workbench._models.backends.base import Instance, Launch, ModelSource, Placement
from workbench._models.backends.tensorrt import cuda
from workbench._models.loading.engine_check import check_engines
from workbench._models.loading.planning import Plan
from workbench._models.loading.warmup import blank_request, configured_warmups
from workbench._triton.config.completion import server_inputs
from workbench._triton.config.contract import Contract
from workbench._triton.messages import InferRequest, InferResponse

_log = logging.getLogger("workbench")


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
    """Load and warm one instance for each placement, in parallel. If one fails, none is kept."""
    assert plan.backend
    with ThreadPoolExecutor(4, "workbench-load") as pool:
        futures = [pool.submit(_build, plan, placement) for placement in placements]
        try:
            progress.wait_showing(plan.source.folder, lambda seconds: _settled(futures, seconds))
            built = [future.result() for future in futures]
            check_engines(plan, [each.instance for each in built])
            return built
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


def blank_call(source: ModelSource, instance: Instance) -> str:
    """Run one row of zeros, for the runtime's first-call work. Returns a notice if it fails.

    There is no notice if the sizes were a guess, or if an empty string stood for an input.
    """
    contract = Contract(source.config)
    try:
        requests = [blank_request(source, contract)]
        instance.split(instance.execute(instance.gather(requests)), requests)
    except Exception as error:  # zeros need not be a valid input, so this is no verdict
        config, batched = source.config, contract.max_batch_size > 0
        is_exact = not server_inputs(config) and all(
            each.datatype != "BYTES" and not each.optional and -1 not in each.shape[batched:]
            for each in contract.inputs.values()
        )
        if is_exact and isinstance(error, ModelError):
            return f"a trial request of zeros failed, so real ones may too: {error}"
    return ""


def execute(
    instance: Instance, requests: Sequence[InferRequest], launch: Launch | None = None
) -> tuple[Sequence[InferResponse | None], int, int]:
    """Run one batch. Returns the responses, and when the model itself began and ended.

    Whatever goes wrong becomes each request's response.
    """
    executing = splitting = perf_counter_ns()
    if instance.gpu is not None and (why := cuda_context.why_lost()):
        return [InferResponse(error=UnavailableError(why)) for _ in requests], executing, splitting
    try:
        if launch:
            gathered, _, executing = launch
        else:
            gathered = instance.gather(requests)
            executing = splitting = perf_counter_ns()
        result = instance.execute(gathered)
        splitting = perf_counter_ns()
        return instance.split(result, requests), executing, splitting
    except WorkbenchError as known:
        error = known
    except BaseException as raised:  # even a model's sys.exit must not end the instance's thread
        place = traceback.extract_tb(raised.__traceback__)[-1]
        error = ModelError(
            f"model '{requests[0].model}' raised {type(raised).__name__}: {raised} "
            f"(at {place.filename}:{place.lineno})"
        )
        error.__cause__ = raised
    _log.error("%s", error)
    if instance.gpu is not None and isinstance(error, ModelError):
        cuda.probe(instance.gpu)
    return [InferResponse(error=error) for _ in requests], executing, splitting
