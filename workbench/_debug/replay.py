"""`model.debug`: run a captured batch, or a load that failed, again under pdb.

In a kernel, IPython's debugger takes the place of pdb.
"""

import bdb
import functools
import inspect
import linecache
import pdb
import sys
import sysconfig
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from types import CodeType, FrameType, TracebackType
from typing import Any, Protocol

from workbench._base.display import count_of
from workbench._base.errors import OUR_FILES, RequestError, WorkbenchError, traceback_of
from workbench._debug.log import Capture, Log
from workbench._models.backends.base import ModelSource, NoHost, Placement
from workbench._models.backends.function import FunctionBackend
from workbench._models.backends.python.in_process import LocalModel
from workbench._models.backends.python.messages import FailureError
from workbench._server import ServerCore
from workbench._triton.client import InferResult
from workbench._triton.messages import InferRequest, InferResponse

_SHOWN_ANSWERS = 3
_LIBRARIES = (OUR_FILES, "<frozen", *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))
_HELP = "Type an expression to see its value; l lists, n steps, c continues and q leaves."


class ModelCode(Protocol):
    """A model's code, run on the calling thread."""

    @property
    def entry_point(self) -> Callable[..., Any]: ...

    def isolated(self) -> AbstractContextManager[None]: ...

    def start(self, placement: Placement | None) -> None: ...

    def run(self, requests: Sequence[InferRequest]) -> None: ...


class _LocalFunction:
    def __init__(self, core: ServerCore, source: ModelSource) -> None:
        function, signature = core.function(source)
        local = FunctionBackend()
        local.register(source.config.name, source.version, function, signature)
        self._instance = local.load(source, Placement(source.config.name))
        self.entry_point = function.call

    def isolated(self) -> AbstractContextManager[None]:
        return nullcontext()

    def start(self, placement: Placement | None) -> None:
        pass

    def run(self, requests: Sequence[InferRequest]) -> None:
        instance = self._instance
        responses = instance.split(instance.execute(instance.gather(requests)), requests)
        for request, response in zip(requests, responses, strict=True):
            if response:
                request.respond(response)


@dataclass
class _Route:
    decoupled: bool

    def why_unavailable(self) -> str:
        return ""  # or looking it up would have raised

    def says_ready(self) -> bool:
        return True


class _CoreHost(NoHost):
    """Lets the copy under the debugger call the server's other models."""

    def __init__(self, core: ServerCore) -> None:
        self._core = core

    def route(self, name: str, version: int | None) -> _Route:  # type: ignore[override]
        return _Route(self._core.served(name, version).decoupled)

    def submit(self, request: InferRequest) -> None:  # type: ignore[override]
        for response, _ in self._core.infer(replace(request)).responses:
            request.respond(response)


def debug(core: ServerCore, log: Log, capture: Capture | int | None, step: bool) -> None:
    """As `Model.debug` describes."""
    if threading.current_thread() is not threading.main_thread():
        raise WorkbenchError("only the main thread has the keyboard; call debug() in a cell")
    name = log._name
    status = core.status(name)
    if capture is None and status.traceback:
        source, placement = core.stored_source(name)
        model = _model_code(source, core)
        print(f"Loading version {source.version} of '{name}' again.")
        return _replay(model, placement, [], step=False)
    served = core.served(name)
    model = _model_code(served.source, core)
    batch = log._batch(capture)
    # A function is fixed by adding a new version, so there the newest is replayed.
    if served.config.backend == "python" and batch.version in status.configs:
        served = core.served(name, batch.version)
        model = _model_code(served.source, core)
    kept = log._captures(batch)
    try:
        requests = [each._for_model(served.contract, served.version) for each in kept]
    except RequestError as error:
        raise RequestError(f"this request is refused before the model runs: {error}") from None
    count = sum(each._is_from_client for each in kept)
    print(f"Replaying batch {batch.number} of '{name}': {count_of(count, 'request')}.")
    _replay(model, served.placements[0], requests, step)


def _model_code(source: ModelSource, core: ServerCore) -> ModelCode:
    name, backend = source.config.name, source.config.backend
    if backend == FunctionBackend.name:
        return _LocalFunction(core, source)
    if source.config.HasField("ensemble_scheduling"):
        steps = dict.fromkeys(step.model_name for step in source.config.ensemble_scheduling.step)
        raise WorkbenchError(
            f"'{name}' is an ensemble and has no code of its own. Its probe() marks the step that "
            f"fails; call debug() on that step's model, one of {', '.join(steps)}"
        )
    if backend != "python":
        raise WorkbenchError(
            f"'{name}' runs on the {backend} backend, so there is no Python code to stop in; "
            "doctor(), probe() and wb.compare_answers() can look into it"
        )
    return LocalModel(source, _CoreHost(core))


def _replay(
    model: ModelCode, placement: Placement | None, requests: Sequence[InferRequest], step: bool
) -> None:
    """With no requests, only load the model. All that happens is printed."""
    debugger = Debugger()
    answers: list[InferResponse] = []
    for request in requests:
        request.respond = answers.append if request.queued_ns else lambda response: None
    with model.isolated(), debugger.attached():
        try:
            model.start(placement)
            if requests:
                debugger.call(lambda: model.run(requests), model.entry_point, step)
        except (Exception, SystemExit, KeyboardInterrupt) as error:
            raised = error.__cause__ if isinstance(error, FailureError) else error
            if not _is_quit(raised):
                print(_explain(error))
                debugger.post_mortem(raised)
            return
        if failure := next((each.error for each in answers if each.error), None):
            print(f"The model raised nothing, but its answer is an error: {failure}")
            debugger.post_mortem(None)
        elif not requests:
            print("It loaded without an error this time.")
        else:
            _show_answers(requests[0], answers)
            if not debugger.stopped:
                print("Nothing failed. To go through it line by line, call debug(step=True).")


def _explain(error: BaseException) -> str:
    if isinstance(error, FailureError):
        return error.failure.traceback.rstrip() or error.failure.message
    wrapper = Exception()
    wrapper.__cause__ = error
    return traceback_of(wrapper).rstrip() or str(error)


def _show_answers(request: InferRequest, answers: list[InferResponse]) -> None:
    given = [each.outputs for each in answers if each.outputs]
    for outputs in given[:_SHOWN_ANSWERS]:
        table = InferResult(outputs, request.model, request.version, 0)._table()
        for name, datatype, shape, values in table.rows:
            print(f"{name} {datatype} {shape} = {values}")
    if len(given) > _SHOWN_ANSWERS:
        print(f"… and {len(given) - _SHOWN_ANSWERS} more answers")


class Debugger:
    def __init__(self) -> None:
        self._pdb = _new_pdb()
        self._entry: FrameType | None = None  # of the model's call, with its last variables
        self.stopped = False  # whether the user has had a prompt

    @contextmanager
    def attached(self) -> Iterator[None]:
        """Inside, `breakpoint()` stops in this debugger."""
        hook, trace, thread = sys.breakpointhook, sys.gettrace(), threading.current_thread()

        def stop(*_: object, **__: object) -> None:
            if threading.current_thread() is thread:  # no other can read the keyboard
                self._trace(sys._getframe(1))

        linecache.checkcache()
        sys.breakpointhook = stop
        try:
            yield
        finally:
            sys.settrace(trace)
            sys.breakpointhook = hook

    def call(self, work: Callable[[], None], entry_point: Callable[..., Any], step: bool) -> None:
        """Do `work`, which calls `entry_point`. With `step`, stop at that function's first line."""
        code, profile = _code_of(entry_point), sys.getprofile()

        def notice(frame: FrameType, event: str, _: object) -> None:
            if event == "call" and frame.f_code is code:
                sys.setprofile(profile)
                self._entry = frame
                if step:
                    self._trace(frame)

        sys.setprofile(notice)
        try:
            work()
        finally:
            sys.settrace(None)
            sys.setprofile(profile)

    def post_mortem(self, error: BaseException | None) -> None:
        """Stop in the model's last line that `error` passed; with none, where it returned."""
        sys.settrace(None)
        frames = list(traceback.walk_tb(error.__traceback__)) if error else []
        own = [i for i, (frame, _) in enumerate(frames) if _is_users(frame)]
        if own:
            frames = frames[own[0] : own[-1] + 1]
        elif self._entry:
            frames = [(self._entry, self._entry.f_lineno)]
        else:
            return
        chain = None
        for frame, line in reversed(frames):
            chain = TracebackType(chain, frame, frame.f_lasti, line)
        self._greet()
        self._pdb.reset()
        self._pdb.interaction(None, chain)

    def _trace(self, frame: FrameType) -> None:
        self._greet()
        self._pdb.set_trace(frame)

    def _greet(self) -> None:
        if not self.stopped:
            print(_HELP)
        self.stopped = True


def _is_quit(error: BaseException | None) -> bool:
    return isinstance(error, bdb.BdbQuit | KeyboardInterrupt)


def _new_pdb() -> pdb.Pdb:
    # Defined late, because a kernel puts IPython's debugger in the place of `pdb.Pdb`.
    class ModelPdb(pdb.Pdb):
        def cmdloop(self, intro: Any = None) -> None:
            try:
                super().cmdloop(intro)
            except NotImplementedError:  # what `input` raises when a notebook runs unattended
                print("There is no keyboard to read commands from, so the run goes on.")
                self.set_continue()

        def user_return(self, frame: FrameType, return_value: Any) -> None:
            super().user_return(frame, return_value)
            caller = frame.f_back
            while caller and not (_is_users(caller) or _is_workbench(caller)):
                caller = caller.f_back
            suspends = frame.f_code.co_flags & (inspect.CO_COROUTINE | inspect.CO_GENERATOR)
            if caller and _is_workbench(caller) and not (suspends or self.quitting):
                self.set_continue()  # a step off the model's end would land in the server

    return ModelPdb(skip=["workbench.*", "asyncio.*"], nosigint=True)


def _is_users(frame: FrameType) -> bool:
    return not frame.f_code.co_filename.startswith(_LIBRARIES)


def _is_workbench(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(OUR_FILES)


def _code_of(function: Any) -> CodeType | None:
    while isinstance(function, functools.partial):
        function = function.func
    function = inspect.unwrap(function)
    return getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
