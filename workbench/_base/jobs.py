"""Long work that runs beside the notebook, so that clicks and cells do not wait for it."""

import os
import threading
from abc import ABC, abstractmethod
from concurrent.futures import Future, wait
from typing import Generic, TypeVar

from workbench._base.errors import UnavailableError

Result = TypeVar("Result")


class Job(ABC, Generic[Result]):
    """A handle on background work. Subclasses set their own state, then call `__init__`."""

    def __init__(self) -> None:
        self._process_id = os.getpid()
        self._stopping = threading.Event()
        self._outcome: Future[Result] = Future()
        name = f"workbench-{type(self).__name__.lower()}"
        threading.Thread(target=self._run, name=name, daemon=True).start()

    @abstractmethod
    def _work(self) -> Result:
        """Do the work; once `_stopping` is set, return what there is so far."""

    def _run(self) -> None:
        try:
            self._outcome.set_result(self._work())
        except Exception as error:
            self._outcome.set_exception(error)

    @property
    def done(self) -> bool:
        """Whether the work has ended: finished, failed or stopped."""
        return self._outcome.done()

    @property
    def error(self) -> BaseException | None:
        """The exception that ended the work, or None if it has not failed."""
        return self._outcome.exception() if self.done else None

    def stop(self) -> None:
        """Ask the work to end early. `result()` then gives what was done so far."""
        self._stopping.set()

    def result(self) -> Result:
        """Wait for the work to end and return its result, or raise its error.

        Interrupting the kernel during the wait stops the work.
        """
        if self._process_id != os.getpid() and not self.done:
            raise UnavailableError("this job runs in the parent process; wait for it there")
        try:
            # Short waits, because an endless one cannot be interrupted on Windows.
            while not self.done:
                wait([self._outcome], timeout=0.2)
        except KeyboardInterrupt:
            self.stop()
            raise
        return self._outcome.result()
