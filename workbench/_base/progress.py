"""Progress of the slow steps of a model load, such as building a TensorRT engine.

The loading thread reports each step here, and a cell that waits for the load draws its bar.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from workbench._base.display import tag, to_html
from workbench._base.errors import LoadError


class StoppedError(LoadError):
    """A step ended because it was told to stop."""


@dataclass(eq=False)
class Step:
    folder: Path  # the model's
    title: str
    fraction: float = 0
    stopping: bool = False

    def __str__(self) -> str:
        return f"{self.title}: {self.fraction:.0%}."


_steps: list[Step] = []


@contextmanager
def reported(folder: Path, title: str) -> Iterator[Step]:
    _steps.append(step := Step(folder, title))
    try:
        yield step
    finally:
        _steps.remove(step)


def under_way(folder: Path) -> list[Step]:
    """The steps in progress under `folder`, which is a model's or a repository's."""
    return [step for step in list(_steps) if step.folder.is_relative_to(folder)]


def stop(folder: Path) -> None:
    for step in under_way(folder):
        step.stopping = True


def wait_showing(folder: Path, wait: Callable[[float], object]) -> None:
    """Call `wait(seconds)` until it is true. A cell that waits shows a bar for each step."""
    shown: Any = None
    try:
        while not wait(0.2):  # short waits can be interrupted everywhere
            steps = under_way(folder)
            if shown:
                shown.update(_bars(steps), raw=True)
            elif steps and _is_in_cell():
                display = sys.modules["IPython.display"].display
                shown = display(_bars(steps), raw=True, display_id=True)
    finally:
        if shown:
            shown.update(_bars([]), raw=True)


def _is_in_cell() -> bool:
    shell = "IPython.display" in sys.modules and sys.modules["IPython"].get_ipython()
    return hasattr(shell, "kernel") and threading.current_thread() is threading.main_thread()


def _bars(steps: list[Step]) -> dict[str, str]:
    lines = {f"{step.folder.name}: {step}": step.fraction for step in steps}
    bars = [
        tag(".beside", tag("progress", value=f"{fraction:.3f}"), line)
        for line, fraction in lines.items()
    ]
    return {"text/plain": "\n".join(lines), "text/html": to_html(bars, fit=True) if bars else ""}
