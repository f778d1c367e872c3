"""Deals a load's requests out to the sequences that a sequence model needs."""

import itertools
import secrets
from collections import deque
from dataclasses import dataclass

from workbench._lab.load.messages import Parameters, SequencePlan


@dataclass
class _Sequence:
    id: int | str
    steps: list[int]  # indices of payloads
    position: int = 0


class Sequences:
    """Each sequence has one request in flight at most, so its steps arrive in order.

    A request continues the sequence that has waited longest, or starts one if none waits. A closed
    loop thus has a sequence for each client.
    """

    def __init__(self, plan: SequencePlan) -> None:
        self._scripts = itertools.cycle(plan.scripts)
        # Random, so that two loads do not meet. All fit an INT32 correlation id.
        numbers = itertools.count(1 + secrets.randbelow(2**30))
        self._ids = map(str if plan.text_ids else int, numbers)
        self._sent: dict[int, _Sequence] = {}
        self._waiting: deque[_Sequence] = deque()

    @property
    def waiting(self) -> int:
        """How many are open, with no request in flight."""
        return len(self._waiting)

    def next_step(self, ticket: int, *, last: bool = False) -> tuple[int, Parameters]:
        """The payload to send, and its parameters. `last` ends the sequence early."""
        if self._waiting:
            sequence = self._waiting.popleft()
        else:
            sequence = _Sequence(next(self._ids), next(self._scripts))  # type: ignore[arg-type]
        self._sent[ticket], position = sequence, sequence.position
        sequence.position = len(sequence.steps) if last else position + 1
        return sequence.steps[position], {
            "sequence_id": sequence.id,
            "sequence_start": position == 0,
            "sequence_end": sequence.position == len(sequence.steps),
        }

    def answered(self, ticket: int, succeeded: bool, *, closing: bool) -> None:
        """After a failure the server may or may not hold the sequence, and a start suits both."""
        sequence = self._sent.pop(ticket)
        if not succeeded and not closing:
            sequence.position = 0
        if sequence.position < len(sequence.steps):
            self._waiting.append(sequence)
