"""The stepper panel: a picture of the batcher, which moves one event at a time."""

from collections.abc import Callable
from typing import Any

from workbench._base.display import Table
from workbench._lab.simulation.stepping import Stepper
from workbench._notebook.panels.panel import Panel, State

_ANSWERS_SHOWN = 12
_STORIES_SHOWN = 30
_MOVES = {"send": Stepper.send, "step": Stepper.step, "wait": Stepper.wait}


class UndoableStepper:
    """A stepper with undo. A stepper is deterministic, so undo replays all but the last move."""

    def __init__(self, make: Callable[[], Stepper]) -> None:
        self._make = make
        self._moves: list[tuple[str, State]] = []
        self.stepper = make()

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
        parts = ("settings", "now_ms", "next_ms", "story", "queue", "line", "instances")
        latencies = list(stepper.latencies_ms.items())
        return {name: getattr(stepper, name) for name in parts} | {
            "answers": latencies[-_ANSWERS_SHOWN:],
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
        self._make = make
        self._begin(settings)
        super().__init__()

    @property
    def stepper(self) -> Stepper:
        """The `Stepper` in the state that the clicks have left it."""
        return self._undoable.stepper

    def _wants_refresh(self) -> bool:
        return False

    def _begin(self, edits: State) -> None:
        self._undoable = UndoableStepper(lambda: self._make(**edits))
        self._edits = edits

    def _describe(self) -> State:
        return self._undoable.describe()

    def _on_configure(self, **change: Any) -> None:
        with self._lock:
            self._begin(edited(self._edits, change, self.stepper.settings))
            self._refresh()

    def _on_move(self, name: str, arguments: State) -> None:
        with self._lock:
            self._undoable.move(name, arguments)

    def _table(self) -> Table:
        return self.stepper._table()


def edited(edits: State, change: State, settings: State) -> State:
    """The edits after a slider moves. A lower maximum drops the preferred sizes above it."""
    now = settings | change
    preferred = now["preferred_batch_size"] or []
    fitting = [size for size in preferred if size <= now["max_batch_size"]]
    return edits | change | ({"preferred_batch_size": fitting} if fitting != preferred else {})
