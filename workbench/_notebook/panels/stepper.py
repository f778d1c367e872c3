"""The stepper panel: a picture of the batcher, which moves one event at a time."""

from collections.abc import Callable
from functools import partial
from typing import Any

from workbench._base.display import Table
from workbench._lab.simulation.stepping import Stepper
from workbench._notebook.panels.panel import Panel, State
from workbench._triton.config import parse
from workbench._triton.config.batching import shown_batching

_ANSWERS_SHOWN = 12
_STORIES_SHOWN = 30
_MOVES = {"send": Stepper.send, "step": Stepper.step, "wait": Stepper.wait}


class UndoableStepper:
    """A stepper with undo. A stepper is deterministic, so undo replays all but the last move."""

    def __init__(self, make: Callable[[], Stepper]) -> None:
        self._make = make
        self._moves: list[tuple[str, State]] = []
        self.stepper = make()

    def changed(self, make: Callable[[], Stepper], change: State) -> "UndoableStepper":
        """Under other settings. The other kind of batching plays the same requests again."""
        other = UndoableStepper(make)
        for name, arguments in self._moves if change.keys() == {"batching"} else ():
            other.move(name, arguments)
        return other

    @property
    def settings(self) -> State:
        """As the controls show them."""
        variant = self.stepper._variant
        shown = shown_batching(parse(variant.text), variant.config)
        return variant.settings | {"preferred_batch_size": shown["preferred_batch_size"]}

    def move(self, name: str, arguments: State) -> None:
        """`name` is send, step, wait, back or restart."""
        if name in _MOVES:
            self._play(name, arguments)
            self._moves.append((name, arguments))
            return
        self._moves = self._moves[:-1] if name == "back" else []
        self.stepper = self._make()
        for move in self._moves:
            self._play(*move)

    def _play(self, name: str, arguments: State) -> None:
        move: Any = _MOVES[name]
        move(self.stepper, **arguments)

    def describe(self) -> State:
        """What `stepperView` in the page takes."""
        stepper = self.stepper
        parts = ("now_ms", "next_ms", "story", "queue", "line", "instances")
        latencies = list(stepper.latencies_ms.items())
        return {name: getattr(stepper, name) for name in parts} | {
            "settings": self.settings,
            "answers": latencies[-_ANSWERS_SHOWN:],
            "first_ms": stepper.first_response_ms if stepper._variant.streams else None,
            "answered": len(latencies),
            "mean_ms": sum(ms for _, ms in latencies) / len(latencies) if latencies else None,
            "log": stepper.log[-_STORIES_SHOWN:],
            "moves": len(self._moves),
            "shapes": stepper._variant.batching.variable_shapes,
        }


class StepperPanel(Panel):
    """Draws the batcher, with buttons that move it one event at a time."""

    def __init__(self, make: Callable[..., Stepper], settings: State) -> None:
        """`make(**settings)` returns a new stepper."""
        self._make, self._edits = make, settings
        self._undoable = UndoableStepper(partial(make, **settings))
        super().__init__()

    @property
    def stepper(self) -> Stepper:
        """The `Stepper` in the state that the clicks have left it."""
        return self._undoable.stepper

    def _wants_refresh(self) -> bool:
        return False

    def _describe(self) -> State:
        return self._undoable.describe()

    def _on_configure(self, **change: Any) -> None:
        with self._lock:
            edits = self._edits | change
            self._undoable = self._undoable.changed(partial(self._make, **fitting(edits)), change)
            self._edits = edits
            self._refresh()

    def _on_move(self, name: str, arguments: State) -> None:
        with self._lock:
            self._undoable.move(name, arguments)

    def _table(self) -> Table:
        return self.stepper._table()


def fitting(edits: State) -> State:
    """Without the preferred sizes above the maximum. They come back when it is raised again."""
    preferred, most = edits.get("preferred_batch_size"), edits.get("max_batch_size")
    if not preferred or most is None:
        return edits
    return edits | {"preferred_batch_size": [size for size in preferred if size <= most]}
