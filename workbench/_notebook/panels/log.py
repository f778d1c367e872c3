"""The Debug tab: the doctor's findings, and a model's failures, output and last requests."""

import logging
import os
from typing import TYPE_CHECKING

from IPython.core.getipython import get_ipython

from workbench._base.display import Table
from workbench._base.errors import NotFoundError
from workbench._debug.log import Capture, clock
from workbench._models.doctor import Report
from workbench._notebook.panels.panel import ModelPanel, State, panel_notices

if TYPE_CHECKING:
    from workbench._api import Model

_LINES = 200
_FAILURES = 6
_REQUESTS_OF_A_FAILURE = 4
_REQUESTS = 20
_ANSWERS = 5


class LogPanel(ModelPanel):
    """Shows `model.logs()` and `model.doctor()`."""

    def __init__(self, model: "Model") -> None:
        self._logs = model.logs()
        self._paused = False
        # Under load a request is gone from the log before a click on it arrives.
        self._shown: dict[str, Capture] = {}
        self._shown_before: dict[str, Capture] = {}
        self._report: Report | None = None
        self._reports = 0
        self._examined: tuple[object, ...] = ()
        super().__init__(model)

    def _describe(self) -> State:
        if self._paused:
            return {**self._state, "paused": True, "doctor": self._doctor()}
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
            "doctor": self._doctor(),
            "in_python": self._in_python(),
            "failing_steps": self._failing_steps(),
            "python": any(config.backend == "python" for config in served),
            "load": message and {"message": message, "traceback": self._short(traceback)},
            "failures": [self._failure(each) for each in list(batches.values())[:_FAILURES]],
            "requests": [self._request(each) for each in log.requests[:_REQUESTS]],
            "lines": [
                [clock(line.time), _tone(line.level), line.instance, self._short(line.text)]
                for line in log.lines[-_LINES:]
            ],
        }

    def _condition(self) -> tuple[object, ...]:
        """When this changes, the doctor's findings may no longer hold."""
        model = self._model
        return model.state, model.reason, model.versions, model.config_text

    def _doctor(self) -> State | None:
        if (report := self._report) is None or self._examined != self._condition():
            return None
        root = self._model._server.repository
        findings = [
            {
                "severity": each.severity,
                "place": os.path.relpath(each.file, root) + f":{each.line}" * bool(each.line),
                "message": panel_notices([each.message])[0],
                "fixes": [[fix.title, fix.certain] for fix in each.fixes],
            }
            for each in report.findings
        ]
        fixed = [change.title for change in report.changes]
        return {"number": self._reports, "findings": findings, "fixed": fixed}

    def _keep(self, report: Report) -> None:
        self._report, self._examined = report, self._condition()
        self._reports += 1

    def _on_check(self) -> None:
        self._keep(self._model.doctor())

    def _on_fix(self, number: int, finding: int, fix: int) -> None:
        if self._report is None or number != self._reports:
            raise NotFoundError("The findings have changed since. Choose the fix again.")
        self._keep(self._report.fix(self._report.findings[finding].fixes[fix]))

    def _in_python(self) -> str:
        """Code that gives the model. After `%workbench` alone, no variable holds the server."""
        server, shell = self._model._server, get_ipython()
        variables = list(shell.user_ns.items()) if shell else []
        names = (name for name, value in variables if value is server and name[0] != "_")
        found_again = f"import workbench as wb; wb.serve({str(server.repository)!r})"
        return f"{next(names, found_again)}[{self._model.name!r}]"

    def _failing_steps(self) -> list[str]:
        """The members of an ensemble that have failures of their own, with the tracebacks."""
        config, core = self._model._status().newest, self._model._core
        members = {step.model_name for step in config.ensemble_scheduling.step} if config else ()
        return sorted(name for name in members if core.failed_batches(name))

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
