"""A live view of what a model printed, what it was sent and what went wrong."""

import logging
from collections.abc import Sequence
from typing import Any

from workbench._base.display import Table, note, table, tag, to_html
from workbench._base.errors import NotFoundError, RequestError
from workbench._debug.capture import Capture, clock
from workbench._models.backends.python.backend import LogLine
from workbench._server import KEPT_BATCHES, KeptBatch, ServerCore
from workbench._triton.client import Endpoint

_SHOWN_LINES = 20
_SHOWN_FAILURES = 3
_SHOWN_REQUESTS = 5


class Log:
    """Made by `model.logs()`. Each property reads the present state."""

    def __init__(self, core: ServerCore, endpoint: Endpoint, name: str) -> None:
        self._core, self._endpoint, self._name = core, endpoint, name

    @property
    def lines(self) -> list[LogLine]:
        """A Python model's prints and logs, oldest first: `time`, `level`, `instance`, `text`."""
        return self._core.log_lines(self._name)

    @property
    def requests(self) -> list[Capture]:
        """Those of the last batches, newest first."""
        return [
            each for batch in self._core.recent_batches(self._name) for each in self._real(batch)
        ]

    @property
    def failures(self) -> list[Capture]:
        """Requests that failed or were refused, newest first. Of equal failures, the last."""
        batches = self._core.failed_batches(self._name)
        return [each for batch in batches for each in self._real(batch) if each.error]

    @property
    def load_error(self) -> str:
        """Why the last load failed, with a Python model's traceback; empty if it did not."""
        return "\n".join(filter(None, self._load_failure()))

    def _load_failure(self) -> tuple[str, str]:
        status = self._core.status(self._name)
        return status.error, status.traceback

    def _all(self, batch: KeptBatch) -> list[Capture]:
        return [
            Capture(self._core, self._endpoint, self._name, batch, index)
            for index in range(len(batch.requests))
        ]

    def _real(self, batch: KeptBatch) -> list[Capture]:
        return [each for each in reversed(self._all(batch)) if each._is_real]

    def _problems(self) -> list[tuple[str, str]]:
        """The words and the traceback of each."""
        message, traceback = self._load_failure()
        problems = [(f"The last load failed: {message}", traceback)] if message else []
        for batch in self._core.failed_batches(self._name)[:_SHOWN_FAILURES]:
            times = f", {batch.repeats} times" * (batch.repeats > 1)
            heading = f"{'Refused' if batch.refused else 'Failed'} at {clock(batch.time)}{times}"
            problems.append((f"{heading}: {next(filter(None, batch.errors))}", batch.traceback))
        return problems

    def _output(self) -> str:
        # An error's later lines are its traceback, which is shown with the failure.
        texts = [
            (line.time, line.text if line.level < logging.ERROR else line.text.partition("\n")[0])
            for line in self.lines[-_SHOWN_LINES:]
        ]
        return "\n".join(f"{clock(time)}  {text}" for time, text in texts)

    def _table(self) -> Table:
        rows: Sequence[Sequence[str]] = [
            (str(each.batch), clock(each.time), each._layout(), "failed" if each.error else "")
            for each in self.requests[:_SHOWN_REQUESTS]
        ]
        header = ("Batch", "Time", "Inputs", "") if rows else ()
        return Table(header, rows, "" if rows else "No request has reached the model yet.")

    def __repr__(self) -> str:
        problems = ["\n".join(filter(None, problem)).rstrip() for problem in self._problems()]
        parts = [f"Log of {self._name}", *problems, self._output(), self._table().text()]
        return "\n\n".join(filter(None, parts))

    def _repr_html_(self) -> str:
        requests, output = self._table(), self._output()
        return to_html(
            tag("b", f"Log of {self._name}"),
            (note("error", words, code and tag("pre", code)) for words, code in self._problems()),
            output and tag("pre", output),
            requests.title or table(requests.header, [list(map(str, r)) for r in requests.rows]),
        )

    def _batch(self, wanted: Capture | int | None) -> KeptBatch:
        """The batch that `debug` is to replay."""
        if isinstance(wanted, Capture):
            if wanted._model != self._name:
                raise RequestError(f"that request was sent to '{wanted._model}'; debug that model")
            return wanted._kept
        failures, recent = (
            self._core.failed_batches(self._name),
            self._core.recent_batches(self._name),
        )
        if wanted is None:
            batches = [each for each in failures if not each.refused] or recent or failures
            if not batches:
                raise NotFoundError(f"'{self._name}' has had no request yet; send one with infer()")
            return batches[0]
        if type(wanted) is not int:
            raise RequestError(
                f"debug() takes a request from logs() or a batch's number, not a "
                f"{type(wanted).__name__}; send new inputs with infer() first"
            )
        for batch in (*failures, *recent):
            if batch.number == wanted:
                return batch
        raise NotFoundError(
            f"batch {wanted} of '{self._name}' is not among the last {KEPT_BATCHES} batches or "
            "failures; logs() shows those"
        )

    def _forms(self) -> dict[str, Any]:
        return {"text/plain": repr(self), "text/html": self._repr_html_()}
