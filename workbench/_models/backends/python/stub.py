"""What runs in a model's process, which Triton calls the stub.

`Runner` imports a model.py, calls it and describes its mistakes. Calls to the model arrive on one
channel and run on the main thread. What the model asks of the server goes over a second channel,
so that a plain batch passes through no other thread.
"""

import contextlib
import importlib.util
import inspect
import json
import logging
import os
import pkgutil
import sys
import threading
import traceback
from collections.abc import Callable, Coroutine
from functools import cached_property, partial
from importlib import machinery
from pathlib import Path
from queue import SimpleQueue
from types import CoroutineType, ModuleType
from typing import TYPE_CHECKING, Any, NoReturn
from weakref import WeakValueDictionary

from workbench._base.channel import Channel
from workbench._base.child_process import report_crashes, start_thread
from workbench._models.backends.python import pb_utils
from workbench._models.backends.python.messages import (
    Answer,
    Failure,
    FailureError,
    RequestMessage,
    ResponseMessage,
)
from workbench._models.backends.python.pb_utils import (
    InferenceRequest,
    InferenceResponse,
    binding,
    link,
)
from workbench._models.backends.python.pb_utils.config import ConfigConflictError, ModelConfig
from workbench._models.backends.python.pb_utils.inference import (
    ResponseSender,
    from_message,
    to_message,
)
from workbench._models.backends.python.server_link import ServerLink

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop
    from concurrent.futures import Future

_OUR_FILES = (str(Path(__file__).parent), "<frozen importlib")
_AGAIN = ResponseMessage([], reschedule=True)
_NATIVE_NAMES = """
    InferenceRequest InferenceResponse Logger MetricFamily PreferredMemory Tensor TritonError
    TritonModelException TRITONSERVER_MEMORY_CPU TRITONSERVER_MEMORY_GPU get_model_dir
    is_model_ready load_model unload_model""".split()  # noqa: SIM905
_TOO_EARLY = (
    "as in Triton, its classes and its calls to the server exist only after the import. Write "
    "pb_utils.NAME inside a method, and put an annotation in quotes"
)


class Runner:
    """Call `load` first. Whatever the model gets wrong is raised as a FailureError."""

    def __init__(self, name: str, folder: str, file: str) -> None:
        self._name, self._folder, self._file = name, folder, file
        self._class: Any = None
        self._model: Any = None
        self._decoupled = False
        # Those of rescheduled requests, for as long as the model holds them.
        self._senders: WeakValueDictionary[int, ResponseSender] = WeakValueDictionary()

    def load(self) -> None:
        link.current.may_infer = False
        module = self._guarded("on import", self._import)
        self._class = getattr(module, "TritonPythonModel", None)
        if self._class is None:
            phrase = f"module '{module.__name__}' has no attribute 'TritonPythonModel'"
            raise FailureError(
                Failure(f"{phrase}: {self._file} must define a class TritonPythonModel")
            )
        if not callable(getattr(self._class, "execute", None)):
            message = f"TritonPythonModel in {self._file} needs a method execute(self, requests)"
            raise FailureError(Failure(message))

    def complete(self, config: str) -> str:
        """The config's JSON after the model's `auto_complete_config`."""
        function = getattr(self._class, "auto_complete_config", None)
        if function is None:
            return config
        if list(inspect.signature(function).parameters)[:1] == ["self"]:
            mistake = "is called on the class: drop `self` and add @staticmethod"
            raise FailureError(self._mistake("auto_complete_config", mistake))
        result = self._guarded("in auto_complete_config", function, ModelConfig(config))
        if not isinstance(result, ModelConfig):
            mistake = f"returned {_kind(result)}; return the config that it is given"
            raise FailureError(self._mistake("auto_complete_config", mistake))
        return str(self._guarded("in auto_complete_config", json.dumps, result.as_dict()))

    def initialize(self, args: dict[str, str]) -> None:
        config = json.loads(args["model_config"])
        self._decoupled = pb_utils.using_decoupled_model_transaction_policy(config)
        self._model = self._guarded("in __init__", self._class)
        if hasattr(self._model, "initialize"):
            self._guarded("in initialize", self._model.initialize, args)
        link.current.may_infer = True
        if callable(getattr(self._class, "is_ready", None)):
            self._offer_readiness()

    def execute(self, messages: list[RequestMessage]) -> list[Answer | None]:
        """None stands for a request that the model answers through its response sender."""
        requests = [from_message(message, self._decoupled) for message in messages]
        if self._senders:
            for request, (key, *_) in zip(requests, messages, strict=True):
                if sender := self._senders.pop(key, None):
                    request._sender = sender
                    sender._watch()
        if self._decoupled:
            for request in requests:  # so that one which the model drops is noticed
                request.get_response_sender()
        try:
            answers: list[Answer | None] = self._guarded("in execute", self._execute, requests)
        except FailureError:
            _disown_senders(requests)
            raise
        return answers

    def has_lost_cuda(self) -> bool:
        """After a fault in a kernel, each of PyTorch's calls to CUDA fails."""
        cuda = sys.modules.get("torch.cuda")
        try:
            if cuda and cuda.is_initialized():
                cuda.current_stream().synchronize()
        except RuntimeError:
            return True
        return False

    def finalize(self) -> None:
        link.current.may_infer = False
        if hasattr(self._model, "finalize"):
            self._guarded("in finalize", self._model.finalize)

    def _import(self) -> ModuleType:
        file, utils = Path(self._file), ModuleType("triton_python_backend_utils")
        sys.modules.update({utils.__name__: utils, "c_python_backend_utils": binding})
        sys.path_hooks.insert(0, path_hook(self._folder))
        sys.path += [str(file.parent), self._folder]
        # Triton adds the names that are written in C++ only after it has imported the model.
        names = {name: getattr(pb_utils, name) for name in pb_utils.__all__}
        vars(utils).update({k: v for k, v in names.items() if k not in _NATIVE_NAMES})
        # As in Triton, the version folder is a package, so `from .helper import x` works too.
        package, start = file.parent.name.replace(".", "_"), file.with_name("__init__.py")
        try:
            if start.is_file():
                _run_module(package, start)
            else:
                sys.modules[package] = ModuleType(package)
                sys.modules[package].__path__ = [str(file.parent)]
            module = _run_module(f"{package}.{file.stem}", file)
        except (AttributeError, ImportError) as error:
            is_early = getattr(error, "obj", None) is utils and error.name in names
            if is_early or error.name == utils.__name__:
                raise type(error)(f"{error}; {_TOO_EARLY}").with_traceback(
                    error.__traceback__
                ) from None
            raise
        vars(utils).update(names)
        return module

    def _execute(self, requests: list[InferenceRequest]) -> list[Answer | None]:
        result = self._model.execute(list(requests))
        if type(result) is CoroutineType:
            result = self._await(result, requests)
        if result is None or (self._decoupled and isinstance(result, list) and not any(result)):
            return list(map(self._answer, requests, [None] * len(requests)))
        if self._decoupled:
            phrase = (
                f"Python model '{self._name}' is using the decoupled mode and the execute function "
                "must return None"
            )
            mistake = "must return None in a decoupled model; use request.get_response_sender()"
        elif not isinstance(result, list):
            phrase = "Expected a list in the execute return"
            mistake = f"returned {_kind(result)}; return a list with a response for each request"
        elif len(result) != len(requests):
            phrase = (
                "Number of InferenceResponse objects do not match the number of InferenceRequest "
                "objects"
            )
            mistake = (
                f"returned {len(result)} responses for {len(requests)} requests; "
                "return one for each, in their order"
            )
        else:
            return list(map(self._answer, requests, result))
        raise FailureError(self._mistake("execute", mistake, phrase))

    def _answer(self, request: InferenceRequest, response: object) -> Answer | None:
        if request._reschedule:
            return self._reschedule(request, response)
        if isinstance(response, InferenceResponse):
            return to_message(response)
        if response is None and request._sender:
            return None
        mistake = (
            f"returned {_kind(response)} for a request; "
            "return a list with a pb_utils.InferenceResponse for each"
        )
        phrase = "Expected an 'InferenceResponse' object in the execute function return list"
        return ResponseMessage([], self._mistake("execute", mistake, phrase))

    def _reschedule(self, request: InferenceRequest, response: object) -> ResponseMessage:
        if response is not None:
            mistake = f"returned {_kind(response)} for a rescheduled request; return None for it"
            phrase = (  # with Triton's spelling
                "Expected a None object in the execute function return list for reschduled request"
            )
            return ResponseMessage([], self._mistake("execute", mistake, phrase))
        if request._sender and request._key is not None:
            request._sender._on_drop.detach()  # the next iteration can answer
            self._senders[request._key] = request._sender
        return _AGAIN

    def _await(self, coroutine: Coroutine[Any, Any, Any], requests: list[InferenceRequest]) -> Any:
        import asyncio

        future = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        if not (self._decoupled and requests):
            return future.result()
        # As in Triton, the next batch starts while this one awaits something.
        future.add_done_callback(partial(self._report_late, requests))
        return None

    @cached_property
    def _loop(self) -> "AbstractEventLoop":
        """It has a thread of its own, so a task may outlive the `execute` that made it."""
        import asyncio  # slow to import, and few models need it

        def run() -> None:
            while not loop.is_closed():
                with contextlib.suppress(SystemExit, KeyboardInterrupt):  # these fail only a task
                    loop.run_forever()

        loop = asyncio.new_event_loop()
        threading.Thread(target=run, daemon=True).start()
        return loop

    def _report_late(self, requests: list[InferenceRequest], future: "Future[Any]") -> None:
        if not future.cancelled() and (error := future.exception()):
            failure = self._describe("in execute", error)
            _log_failure(failure)  # its requests may all have ended
            for request in requests:
                link.current.notify("respond", request._key, ResponseMessage([], failure))

    def _offer_readiness(self) -> None:
        """The other end is `readiness.ReadinessHook`."""

        def answer() -> None:
            while True:
                asked.get()
                link.current.start(asked.put, "readiness", self._is_ready())

        asked: SimpleQueue[None] = SimpleQueue()
        link.current.start(asked.put, "readiness", True)
        start_thread(answer)

    def _is_ready(self) -> bool:
        try:
            ready = self._guarded("in is_ready", self._model.is_ready)
            if inspect.iscoroutine(ready):
                ready = self._guarded("in is_ready", self._await, ready, [])
            if isinstance(ready, bool):
                return ready
            _log_failure(
                self._mistake("is_ready", f"returned {_kind(ready)}; return True or False")
            )
        except FailureError as error:
            _log_failure(error.failure)
        return False

    def _guarded(self, when: str, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except FailureError:
            raise
        except BaseException as error:  # even sys.exit fails only the call
            raise FailureError(self._describe(when, error)) from error

    def _describe(self, when: str, error: BaseException) -> Failure:
        report = traceback.TracebackException.from_exception(error)
        report.stack[:] = [
            each for each in report.stack if not each.filename.startswith(_OUR_FILES)
        ]
        own = (self._folder, str(Path(self._file).parent))
        frames = [each for each in report.stack if each.filename.startswith(own)] or report.stack
        cause = str(error)
        place = f"{frames[-1].filename}:{frames[-1].lineno}" if frames else self._file
        if isinstance(error, SyntaxError) and error.filename and error.filename[0] != "<":
            cause, place = error.msg, f"{error.filename}:{error.lineno}"
        text = "".join(report.format())
        if isinstance(error, ConfigConflictError):
            return Failure(f"{cause} (at {place})", traceback=text, field=error.field)
        raised = f"{type(error).__name__}: {cause}".removesuffix(": ")
        return Failure(f"model '{self._name}' failed {when}: {raised} (at {place})", traceback=text)

    def _mistake(self, method: str, mistake: str, phrase: str = "") -> Failure:
        """`phrase` is Triton's for the same mistake, which clients look for."""
        code = getattr(inspect.unwrap(getattr(self._class, method)), "__code__", None)
        place = f"{code.co_filename}:{code.co_firstlineno}" if code else self._file
        return Failure(
            (phrase and f"{phrase}: ") + f"{method} of model '{self._name}' {mistake} (at {place})"
        )


def _run_module(name: str, file: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, file, loader=SourceLoader(name, str(file)))
    assert spec
    assert spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _log_failure(failure: Failure) -> None:
    link.current.notify("log", logging.ERROR, f"{failure.message}\n{failure.traceback}".rstrip())


def _disown_senders(requests: list[InferenceRequest]) -> None:
    """The batch's own failure is the better answer to these requests."""
    for request in requests:
        if request._sender:
            request._sender._on_drop.detach()


def _kind(value: object) -> str:
    return "None" if value is None else f"a value of type {type(value).__name__}"


class SourceLoader(machinery.SourceFileLoader):
    """Imports a model's own modules from their source, never from `__pycache__`.

    Python trusts a cached module while its source has the same size and the same time to the
    second, so it could run the code from before a quick edit or a `cp -p`.
    """

    def path_stats(self, path: str) -> NoReturn:
        raise OSError  # without these, Python neither reads nor writes cached code


def path_hook(folder: str) -> Callable[[str], machinery.FileFinder]:
    """For `sys.path_hooks`."""

    def finder(path: str) -> machinery.FileFinder:
        place = Path(path)
        is_library = place.is_relative_to(sys.prefix) and Path(sys.prefix).is_relative_to(folder)
        if is_library or not (place.is_relative_to(folder) and place.is_dir()):
            raise ImportError
        return machinery.FileFinder(
            path,
            (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
            (SourceLoader, machinery.SOURCE_SUFFIXES),
            (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
        )

    return finder


def _pass_breakpoints(name: str) -> None:
    """There is no keyboard here, so each `breakpoint()` says once where there is one."""
    passed = set()

    def hook(*_: object, **__: object) -> None:
        caller = sys._getframe(1)
        if (place := f"{caller.f_code.co_filename}:{caller.f_lineno}") not in passed:
            passed.add(place)
            advice = f"to stop there, call server[{name!r}].debug()"
            link.current.notify("log", logging.WARNING, f"passed breakpoint() at {place}; {advice}")

    sys.breakpointhook = hook


def main(calls: Channel, services: Channel, runner: str, name: str, folder: str, file: str) -> None:
    """Answer calls to the methods of the class that `runner` names, until `finalize`."""
    report_crashes(all_threads=True)
    sys.dont_write_bytecode = True  # __pycache__ does not belong in a model repository
    link.current = ServerLink(services, os.path.dirname(file))  # noqa: PTH120 - it stays text
    _pass_breakpoints(name)
    model, method = pkgutil.resolve_name(runner)(name, folder, file), ""
    while method != "finalize":
        method, arguments = calls.receive()
        try:
            result = getattr(model, method)(*arguments)
        except FailureError as error:
            result = error.failure
        calls.send((result, services.sent))
        del arguments, result  # or an idle model would hold their tensors
