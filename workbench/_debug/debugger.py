"""Runs a model's code under pdb, or under IPython's form of it in a kernel."""

import bdb
import functools
import inspect
import linecache
import pdb
import sys
import sysconfig
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, FrameType, TracebackType
from typing import Any

from workbench._base.errors import OUR_FILES

_LIBRARIES = (OUR_FILES, "<frozen", *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))
_HELP = "Type an expression to see its value; l lists, n steps, c continues and q leaves."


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
        own = [i for i, (frame, _) in enumerate(frames) if _is_own(frame)]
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


def is_quit(error: BaseException | None) -> bool:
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
            while caller and not (_is_own(caller) or _is_ours(caller)):
                caller = caller.f_back
            suspends = frame.f_code.co_flags & (inspect.CO_COROUTINE | inspect.CO_GENERATOR)
            if caller and _is_ours(caller) and not (suspends or self.quitting):
                self.set_continue()  # a step off the model's end would land in the server

    return ModelPdb(skip=["workbench.*", "asyncio.*"], nosigint=True)


def _is_own(frame: FrameType) -> bool:
    return not frame.f_code.co_filename.startswith(_LIBRARIES)


def _is_ours(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(OUR_FILES)


def _code_of(function: Any) -> CodeType | None:
    while isinstance(function, functools.partial):
        function = function.func
    function = inspect.unwrap(function)
    return getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
