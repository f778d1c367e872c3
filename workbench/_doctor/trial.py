"""Finds the faults that show only when a model is run."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

from workbench._backends.base import Backend, ModelSource, NoHost
from workbench._backends.extras import MissingExtraError
from workbench._backends.python.backend import PythonBackend
from workbench._config import ConfigError
from workbench._errors import LoadError
from workbench._runtime.building import build_instances, close_instances
from workbench._runtime.planning import Plan

_SECONDS = 60


class Depth(IntEnum):
    PLAN = 0  # as fast as typing; of a Python model, only `auto_complete_config` is run
    IMPORT = 1  # a graph is loaded and warmed up, and a model.py is imported
    LOAD = 2  # a model.py is initialized and warmed up too


class InconclusiveError(LoadError):
    """The trial failed, but the model may not be to blame."""


def try_loading(
    source: ModelSource, backend: Backend | None, plan: Plan | None, depth: Depth
) -> None:
    """With no plan, because the config has errors, a model.py can still be imported."""
    if depth is Depth.PLAN:
        return
    if isinstance(backend, PythonBackend) and (plan is None or depth is Depth.IMPORT):
        backend.auto_complete(source)
    elif backend and plan:
        close_instances(build_instances(plan, plan.placements[:1]))


@contextmanager
def judged(source: ModelSource, backend: Backend | None) -> Iterator[None]:
    """Limits the time, and tells the model's failures from those of the trial."""
    late = threading.Event()

    def stop() -> None:
        late.set()
        if backend:
            backend.stop_loading()

    timer = threading.Timer(_SECONDS, stop)
    timer.daemon = True
    # On a server, stopping would end the loads of other models too.
    if isinstance(backend, PythonBackend) and isinstance(backend.host, NoHost):
        timer.start()
    try:
        yield
    except ConfigError:
        raise
    except LoadError as failure:
        if late.is_set():
            cause = f"the model was still loading after {_SECONDS} s, so it was not checked further"
        elif NoHost.refusal in str(failure):
            cause = (
                "the doctor runs no server, so a model cannot call other models; this one does so "
                "while it loads, and was not checked further"
            )
        elif isinstance(failure, MissingExtraError) and source.file.exists():
            cause = f"the model file was not checked: {failure}"
        else:
            raise
        raise InconclusiveError(cause) from None
    finally:
        timer.cancel()
