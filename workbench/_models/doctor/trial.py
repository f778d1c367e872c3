"""Load and run a private copy of a model, to find the faults that its files do not show."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Any, NoReturn

from workbench._base.errors import LoadError
from workbench._base.frameworks import MissingExtraError
from workbench._models.backends.base import Backend, Instance, ModelSource, NoHost
from workbench._models.backends.python.backend import PythonBackend
from workbench._models.doctor.advice import has_plain_batcher
from workbench._models.loading.fallbacks import build_or_fall_back
from workbench._models.loading.instances import blank_call, build_instances, close_instances
from workbench._models.loading.planning import Plan
from workbench._models.loading.row_check import Rows, check_rows
from workbench._triton.config import ConfigError, Finding, ModelConfig
from workbench._triton.config.batching import unbatching
from workbench._triton.config.findings import Fix, warning

_SECONDS, _CALL_SECONDS = 60, 10


class Depth(IntEnum):
    PLAN = 0  # as fast as typing; of a Python model, only `auto_complete_config` is run
    SERVED = 1  # the files are known to load, so a copy only answers trial requests
    IMPORT = 2  # a graph is loaded, warmed up and tried, and a model.py is imported
    LOAD = 3  # a model.py is initialized, warmed up and tried too


class InconclusiveError(LoadError):
    """The trial failed, but the model may not be to blame."""


class TrialHost(NoHost):
    """Refuses a model's calls to other models, as there is no server, and counts them."""

    calls = 0

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        self.calls += 1
        super()._refuse()

    submit = route = load = unload = _refuse


def try_loading(
    source: ModelSource, backend: Backend | None, plan: Plan | None, depth: Depth
) -> list[Finding]:
    """With no plan, because the config has errors, a model.py can still be imported.

    Every trial runs on a copy of its own, so that a served model's state and statistics stay.
    """
    if depth is Depth.PLAN or backend is None:
        return []
    if isinstance(backend, PythonBackend) and (plan is None or depth is Depth.IMPORT):
        if depth is not Depth.SERVED:
            backend.auto_complete(source)
        return []
    if plan is None:
        return []
    failure = ""
    # Those that the served instances have met, and those that the trials below meet.
    mismatches = backend.mismatches(plan.source) if isinstance(backend, PythonBackend) else None
    # A GPU that holds the served model may have no room for a copy.
    if depth is not Depth.SERVED or (backend.graph and plan.placements[0].gpu is None):
        plan, built = build_or_fall_back(plan, lambda p: build_instances(p, p.placements[:1]))
        try:
            failure = blank_call(plan.source, built[0].instance) if backend.graph else ""
            if mismatches:
                _call_briefly(plan.source, built[0].instance)
        finally:
            close_instances(built)
    found = [warning(failure)] if failure else _row_findings(source.config, plan, backend)
    findings = [*map(warning, plan.engine_failures), *found]
    return findings + [
        warning(each, "output") for each in (mismatches.notices if mismatches else ())
    ]


def _call_briefly(source: ModelSource, instance: Instance) -> None:
    """A model.py may refuse zeros, or never answer them, and neither is a fault."""
    limit = threading.Timer(_CALL_SECONDS, instance.abort)
    limit.start()
    try:
        blank_call(source, instance)
    finally:
        limit.cancel()


def _row_findings(written: ModelConfig, plan: Plan, backend: Backend) -> Iterator[Finding]:
    """For a max_batch_size that was written. One that is inferred has been tested already."""
    served = plan.source.config
    if written.max_batch_size < 2 or served.model_transaction_policy.decoupled:
        return
    verdict = check_rows(plan.source, backend)
    if verdict.rows not in (Rows.DEPENDENT, Rows.FAIL_TOGETHER):
        return
    if served.WhichOneof("scheduling_choice") is None:
        outcome = "A request of several rows is affected, and any request would be once merged"
    elif isinstance(backend, PythonBackend):
        outcome = "If model.py joins the requests of a batch, clients affect each other"
    elif verdict.rows is Rows.DEPENDENT:
        outcome = "Requests that are merged get wrong answers"
    else:
        outcome = "Requests that are merged fail"
    settings = [("max_batch_size", 1), ("dynamic_batching.preferred_batch_size", None)]
    fixes = [Fix("write max_batch_size: 1, for requests of one row", (), settings, False)]
    if verdict.rows is Rows.DEPENDENT and not served.HasField("sequence_batching"):
        title = "turn batching off, for requests of any length"
        idle = [("dynamic_batching", None)] if has_plain_batcher(written) else []
        fixes.insert(0, Fix(title, (), [*unbatching(written), *idle], False))
    message = f"max_batch_size is {written.max_batch_size}, but {verdict.reason}. {outcome}"
    yield warning(message, "max_batch_size", *fixes)


@contextmanager
def guarded_trial(source: ModelSource, backend: Backend | None) -> Iterator[None]:
    """Limit the time, and raise `InconclusiveError` for a failure that is not the model's fault."""
    late = threading.Event()

    def stop() -> None:
        late.set()
        if backend:
            backend.stop_loading()

    timer = threading.Timer(_SECONDS, stop)
    timer.daemon = True
    host = backend.host if isinstance(backend, PythonBackend) else None
    if isinstance(host, TrialHost):  # on a server, stopping would end other models' loads too
        host.calls = 0
        timer.start()
    try:
        yield
    except ConfigError:
        raise
    except LoadError as failure:
        if late.is_set():
            cause = f"the model was still loading after {_SECONDS} s, so it was not checked further"
        elif isinstance(host, TrialHost) and host.calls:
            cause = (
                "the doctor runs no server, so a model cannot call other models; this one does so "
                f"while it loads, and was not checked further. It ended with: {failure}"
            )
        elif isinstance(failure, MissingExtraError) and source.file.exists():
            cause = f"the model file was not checked: {failure}"
        else:
            raise
        raise InconclusiveError(cause) from None
    finally:
        timer.cancel()
