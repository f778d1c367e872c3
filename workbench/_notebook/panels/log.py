"""The log panel: a model's failures, its output and the requests that it was sent."""

import logging
import os
from typing import TYPE_CHECKING

from workbench._base.display import Table
from workbench._base.errors import NotFoundError
from workbench._debug.log import Capture, clock
from workbench._notebook.panels.panel import ModelPanel, State

if TYPE_CHECKING:
    from workbench._api import Model

_LINES = 200
_FAILURES = 6
_REQUESTS_OF_A_FAILURE = 4
_REQUESTS = 20
_ANSWERS = 5


class LogPanel(ModelPanel):
    """Shows `model.logs()`."""

    def __init__(self, model: "Model") -> None:
        self._logs = model.logs()
        self._paused = False
        # Under load a request is gone from the log before a click on it arrives.
        self._shown: dict[str, Capture] = {}
        self._shown_before: dict[str, Capture] = {}
        super().__init__(model)

    def _describe(self) -> State:
        if self._paused:
            return {**self._state, "paused": True}
        self._shown_before, self._shown = self._shown, {}
        log = self._logs
        message, traceback = log._load_failure()
        batches: dict[int, list[Capture]] = {}
        for capture in log.failures:
            batches.setdefault(capture.batch, []).append(capture)
        served = self._model._status().configs.values()
        return {
            **self._status(),
            "paused": False,
            "python": any(config.backend == "python" for config in served),
            "load": message and {"message": message, "traceback": self._short(traceback)},
            "failures": [self._failure(each) for each in list(batches.values())[:_FAILURES]],
            "requests": [self._request(each) for each in log.requests[:_REQUESTS]],
            "lines": [
                [clock(line.time), _tone(line.level), line.instance, self._short(line.text)]
                for line in log.lines[-_LINES:]
            ],
        }

    def _failure(self, captures: list[Capture]) -> State:
        first = captures[-1]
        served = self._model._status().configs.values()
        has_code = any(config.backend in ("python", "function") for config in served)
        return {
            "batch": first.batch,
            "time": clock(first.time),
            "version": first.version,
            "message": self._short(first.error),
            "traceback": self._short(first.traceback),
            "refused": first._kept.refused,
            "repeats": first._kept.repeats,
            "debuggable": has_code and not first._kept.refused,
            "count": len(captures),
            "requests": [self._request(each) for each in captures[::-1][:_REQUESTS_OF_A_FAILURE]],
        }

    def _request(self, capture: Capture) -> State:
        key = f"{capture.batch}.{capture._index}"
        self._shown[key] = capture
        return {
            "key": key,
            "batch": capture.batch,
            "time": clock(capture.time),
            "id": capture.id[:80],
            "layout": capture._layout()[:300],
            "values": "; ".join(str(row[-1]) for row in capture._table().rows[:4]),
            "failed": bool(capture.error),
            "kept": not capture._kept.too_large,
        }

    def _short(self, text: str) -> str:
        """Start each path at the model's folder. Not for a load error: it may hold a command."""
        return text.replace(f"{self._model._server.repository}{os.sep}", "")

    def _capture(self, key: str) -> Capture:
        if capture := self._shown.get(key) or self._shown_before.get(key):
            return capture
        raise NotFoundError("Newer requests have replaced that one. Pause the log to hold them.")

    def _on_pause(self, paused: bool) -> None:
        self._paused = paused

    def _on_send(self, key: str) -> str:
        answer = self._capture(key).send()
        results = answer if isinstance(answer, list) else [answer]
        lines = [
            f"{name} {datatype} {shape} = {values}"
            for result in results[:_ANSWERS]
            for name, datatype, shape, values in result._table().rows
        ]
        title = results[-1]._table().title if results else "It ended without an answer."
        return "\n".join([title, *lines])

    def _on_save(self, key: str) -> State:
        saved = self._capture(key).save()
        return {"name": saved.path.name, "curl": saved.curl}

    def _table(self) -> Table:
        return self._logs._table()


def _tone(level: int) -> str:
    return "error" if level >= logging.ERROR else "warning" if level >= logging.WARNING else ""
