"""`%workbench`, `%%pbtxt`, and live views of long work shown as a cell's value.

`%load_ext workbench` imports this, so everything heavy is imported where it is used.
"""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from IPython.core.error import UsageError
from IPython.core.magic import Magics, cell_magic, line_magic, magics_class
from IPython.display import display

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

    from workbench._api import Server
    from workbench._notebook.panels import App


def register(shell: "InteractiveShell") -> None:
    shell.register_magics(WorkbenchMagics)
    formatters: Any = shell.display_formatter
    for module, name, view in _LIVE_VIEWS:
        formatters.mimebundle_formatter.for_type_by_name(module, name, view)


@magics_class
class WorkbenchMagics(Magics):
    _app: "App | None" = None

    @line_magic
    def workbench(self, line: str) -> None:
        """Show the app: `%workbench [--process] [REPOSITORY]`.

        Without a folder it shows the server last started in this kernel, or else starts one on a
        working copy of the examples. `--process` is `serve(process=True)`.
        """
        # Before the server starts: its import of TensorFlow would slow this one down.
        from workbench._notebook.panels import App

        repository, process = _without_flag(line, "--process")
        server = _server(_unquoted(repository), process=process or None)
        # Running the cell again shows the same app, with its training and its unapplied edits.
        if not (self._app and self._app.comm and self._app._server is server):
            self._app = App(server)
        display(self._app)  # type: ignore[no-untyped-call]

    @cell_magic
    def pbtxt(self, line: str, cell: str) -> None:
        """Apply the cell as a model's config: `%%pbtxt [--force] NAME`.

        A bad config changes neither the file nor the served model. `--force` goes ahead with one
        that fails a trial request or breaks an ensemble.
        """
        from workbench._notebook.panels import line_ends
        from workbench._server import BreakingChangeError
        from workbench._triton.config import ConfigError

        line, force = _without_flag(line, "--force")
        if not (name := _unquoted(line)):
            raise UsageError("Name the model that this config is for, as in %%pbtxt mnist")
        model = _server("")[name]
        try:
            change = model.apply(line_ends.in_form_of(model.config_text, cell), force=force)
        except ConfigError as error:
            # The reader sees the cell, where the magic itself is line 1.
            findings = [replace(f, line=f.line and f.line + 1) for f in error.findings]
            in_cell = type(error)(findings)
            if isinstance(in_cell, BreakingChangeError):
                in_cell.way_ahead = f"start the cell with %%pbtxt --force {name}"
            raise in_cell from None
        undo = ["To undo this, call the model's restore(), or use History in its editor."]
        notes = [*change.notes, *undo * bool(change.diff)]
        display(replace(change, notes=notes))  # type: ignore[no-untyped-call]


def _without_flag(line: str, flag: str) -> tuple[str, bool]:
    rest, count = re.subn(rf"(^|\s){flag}(?=\s|$)", "", line)
    return rest, count > 0


def _unquoted(line: str) -> str:
    """The line is one argument, so a path with spaces works with quotes or without."""
    return line.strip().strip("\"'")


def _server(repository: str, process: bool | None = None) -> "Server":
    from workbench._api import running_servers, serve

    running = [each for each in running_servers() if each._process or not process]
    if running and not repository:
        return running[-1]
    return serve(repository or None, wait=False, process=process)


def _show_training(training: Any) -> Any:
    from workbench._api import running_servers
    from workbench._notebook.panels import TrainPanel

    server = next(reversed(running_servers()), None)
    return TrainPanel(server, training=training)._repr_mimebundle_()


def _show_progress(job: Any) -> Any:
    from workbench._notebook.panels import ProgressPanel

    # A finished job's own table is all there is to show, and it stays in the saved notebook.
    return None if job.done else ProgressPanel(job)._repr_mimebundle_()


def _show_tuning(tuning: Any) -> Any:
    from workbench._notebook.panels import TunerPanel

    return TunerPanel(tuning)._repr_mimebundle_()


def _show_cost(curve: Any) -> Any:
    from workbench._notebook.panels import CostPanel

    return CostPanel(curve)._repr_mimebundle_()


_LIVE_VIEWS: list[tuple[str, str, Callable[[Any], Any]]] = [
    ("workbench.mnist._training", "Training", _show_training),
    ("workbench._lab.load.jobs", "Load", _show_progress),
    ("workbench._lab.load.jobs", "Benchmark", _show_progress),
    ("workbench._lab.simulation.simulator", "Measurement", _show_progress),
    ("workbench._lab.tuning.tuner", "Tuner", _show_tuning),
    ("workbench._lab.tuning.result", "Tuning", _show_tuning),
    ("workbench._lab.simulation.costs", "CostCurve", _show_cost),
]
