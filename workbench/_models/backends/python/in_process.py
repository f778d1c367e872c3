"""A private copy of a `model.py` on the calling thread, where a debugger can reach it."""

import asyncio
import importlib
import json
import logging
import os
import pkgutil
import sys
import time
from collections.abc import Callable, Coroutine, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any
from unittest.mock import patch

from workbench._models.backends.base import Host, ModelSource, Placement
from workbench._models.backends.python.environments import environment_path
from workbench._models.backends.python.instance import initialize_args
from workbench._models.backends.python.messages import FailureError
from workbench._models.backends.python.metrics import CustomMetrics
from workbench._models.backends.python.pb_utils import InferenceRequest, link
from workbench._models.backends.python.services import InstanceContext, Services
from workbench._models.backends.python.stub import Runner
from workbench._triton.config import to_json
from workbench._triton.messages import InferRequest, InferResponse

_SENDER_SECONDS = 10


class _Link(link.Link):
    """Calls to other models are real. Metrics are the copy's own, and logs are printed."""

    def __init__(self, services: Services, model_dir: str) -> None:
        self._server, self.model_dir = services, model_dir

    def notify(self, service: str, *arguments: Any) -> None:
        self.start(lambda reply: None, service, *arguments)

    def notify_later(self, service: str, *arguments: Any) -> None:
        """Only says that a sender was dropped, and the debugger's frames hold on to those."""

    def start(self, on_reply: Callable[[Any], None], service: str, *arguments: Any) -> None:
        def reply(value: Any, last: bool = True) -> None:
            on_reply(value)

        if service in ("load_model", "unload_model"):
            print(f"Skipped {service}({arguments[0]!r}): debugging leaves the server as it is.")
            reply(None)
        else:
            self._server.handle(service, arguments, reply)


class LocalModel(Runner):
    """Use it inside `with model.isolated():`. Its mistakes are raised as FailureError."""

    def __init__(self, source: ModelSource, host: Host) -> None:
        super().__init__(source.config.name, str(source.folder), str(source.file))
        self._source = source
        self._services = Services(
            source.config, InstanceContext(host, CustomMetrics(), _show), self
        )

    @property
    def entry_point(self) -> Callable[..., Any]:
        execute: Callable[..., Any] = self._class.execute
        return execute

    @contextmanager
    def isolated(self) -> Iterator[None]:
        """Make this process look like the model's own, and put it back afterwards."""
        source = self._source
        with ExitStack() as undo:
            undo.enter_context(_own_imports(source))
            undo.callback(_restore_environment, dict(os.environ))
            undo.enter_context(patch.object(sys, "argv", sys.argv[:1]))
            undo.enter_context(patch.object(sys, "dont_write_bytecode", True))
            server = _Link(self._services, str(source.file.parent))
            undo.enter_context(patch.object(link, "current", server))
            # A kernel runs its cells inside an event loop, and an async model needs its own.
            loop = asyncio._get_running_loop()
            if loop and (task := asyncio.current_task()):
                asyncio._leave_task(loop, task)
                undo.callback(asyncio._enter_task, loop, task)
            undo.callback(asyncio._set_running_loop, loop)
            asyncio._set_running_loop(None)
            undo.callback(self._close)
            yield

    def start(self, placement: Placement | None) -> None:
        """With no placement, the config was never completed, so that is as far as it gets."""
        if path := environment_path(self._source):
            print(f"This runs on the kernel's Python and its packages, not on those in {path}.")
        self.load()
        if placement is None:
            self.complete(json.dumps(to_json(self._source.config)))
        else:
            self.initialize(initialize_args(self._source, placement))

    def run(self, requests: Sequence[InferRequest]) -> None:
        """Answers go to each request's `respond`."""
        waiting = self._services.requests
        messages = [waiting.add(request) for request in requests]
        responses = waiting.finish_batch(messages, self.execute(messages))
        for request, response in zip(requests, responses, strict=True):
            if request.rescheduled:  # only this one batch is replayed
                request.respond(InferResponse())
                request.cancelled = True
            elif response:
                request.respond(response)
        deadline = time.monotonic() + _SENDER_SECONDS
        while waiting.awaited and time.monotonic() < deadline:  # a thread of the model's answers
            time.sleep(0.01)

    def _await(self, coroutine: Coroutine[Any, Any, Any], requests: list[InferenceRequest]) -> Any:
        return asyncio.run(coroutine)

    def _offer_readiness(self) -> None:
        """Nobody asks a private copy."""

    def _close(self) -> None:
        if self._model is not None:
            with suppress(FailureError):
                self.finalize()


def _restore_environment(before: dict[str, str]) -> None:
    """Without ever emptying it, since another thread may be starting a process."""
    for name in os.environ.keys() - before.keys():
        del os.environ[name]
    os.environ.update(before)


def _show(level: int, text: str) -> None:
    if level < logging.ERROR:
        print(text)
    else:
        print(f"{logging.getLevelName(level)}: {text}")


@contextmanager
def _own_imports(source: ModelSource) -> Iterator[None]:
    """The model's modules are imported afresh and then forgotten.

    Libraries that it imports stay, since native ones do not survive a second import.
    """
    own = [str(source.file.parent), str(source.folder)]
    script = getattr(sys.modules["__main__"], "__file__", "")
    local = {"", str(Path.cwd()), str(Path(script).parent)}  # the model's process lacks these
    installed = [each for each in sys.path if each not in local]
    helpers = {
        module.name
        for module in pkgutil.iter_modules(own)
        if module.name not in sys.stdlib_module_names
        and not getattr(PathFinder.find_spec(module.name, installed), "origin", None)
    }
    names = {*helpers, source.file.parent.name, "triton_python_backend_utils"}
    names.add("c_python_backend_utils")

    def is_own(name: str, module: object) -> bool:
        attributes = getattr(module, "__dict__", {})
        places = [attributes.get("__file__"), *list(attributes.get("__path__") or ())[:1]]
        return name.partition(".")[0] in names or any(
            isinstance(place, str) and Path(place).is_relative_to(source.folder) for place in places
        )

    before = sys.modules.copy()
    hidden = {name: sys.modules.pop(name) for name in before if name.partition(".")[0] in names}
    path, hooks = sys.path.copy(), sys.path_hooks.copy()
    sys.path[:] = [*installed, *own, *(each for each in path if each in local)]
    _forget_finders(source.folder)
    try:
        yield
    finally:
        for name, module in sys.modules.copy().items():
            if (name in hidden or name not in before) and is_own(name, module):
                del sys.modules[name]
        sys.modules.update(hidden)
        sys.path[:], sys.path_hooks[:] = path, hooks
        _forget_finders(source.folder)


def _forget_finders(folder: Path) -> None:
    for place in [each for each in sys.path_importer_cache if Path(each).is_relative_to(folder)]:
        del sys.path_importer_cache[place]
    importlib.invalidate_caches()
