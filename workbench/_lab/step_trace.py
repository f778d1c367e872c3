"""Reads a pipeline's recording: when each step ran, and which calls its requests waited for."""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from workbench._lab.recording import Pipeline, Recording
from workbench._lab.steps import StepFigures, Steps


def step_figures(recording: Recording) -> Steps:
    return StepTrace(recording).figures() if recording._pipeline and len(recording) else Steps()


class StepTrace:
    """The calls behind the `chosen` batches of a pipeline's recording, by default all of them.

    Each attribute that is an array has an item for each call. Times are nanoseconds.
    """

    def __init__(self, recording: Recording, chosen: NDArray[np.bool_] | None = None) -> None:
        assert recording._pipeline
        self.pipeline: Pipeline = recording._pipeline
        self.steps, calls = self.pipeline.steps, self.pipeline.calls
        if chosen is None:
            chosen = np.ones(len(recording._batches.rows), bool)
        requests = recording._requests
        self.requests = int(chosen[requests.batch].sum())
        self.start = int(requests.received[chosen[requests.batch]].min())
        self.end = int(recording._batches.ended[chosen].max())

        # For each batch of each caller, how many of the pipeline's requests waited for it.
        waiting = {"": recording._sizes() * chosen}
        columns = np.zeros((5, len(calls.step)), np.int64)
        for number, step in enumerate(self.steps):
            own, member = calls.step == number, self.pipeline.members[step.model]
            sent, batches = calls.request[own], member._batches
            ran = member._requests.batch[sent]
            weight = waiting[step.caller][calls.batch[own]]
            waiting[step.name] = np.bincount(ran, weight, len(batches.rows))
            times = (member._requests.queued[sent], batches.started[ran], batches.ended[ran])
            columns[:, own] = (*times, ran, weight)
        kept = columns[4] > 0
        self.step, self.caller_batch, self.request = (column[kept] for column in calls)
        self.queued, self.started, self.ended, self.batch, self.waiting = columns[:, kept]

    def figures(self) -> Steps:
        found = []
        for number, step in enumerate(self.steps):
            if (own := self.step == number).any():
                rows, busy = self._load_of(self.pipeline.members[step.model])
                queue_ms = float((self.started - self.queued)[own].mean() / 1e6)
                compute_ms = float((self.ended - self.started)[own].mean() / 1e6)
                figures = (queue_ms, compute_ms, rows, busy, int(own.sum()) / self.requests)
                found.append(StepFigures(step.name, step.model, *figures, step.after, step.caller))
        return Steps(found)

    def _load_of(self, member: Recording) -> tuple[float, float]:
        """A model's mean batch size and busy share."""
        batches = member._batches
        held = np.minimum(batches.ended, self.end) - np.maximum(batches.started, self.start)
        meanwhile = held >= 0
        if not meanwhile.any():
            return float(batches.rows.mean()), 0.0
        instances = np.array([period.instances for period in member._periods])[member._formed_in]
        busy = (held / instances)[meanwhile].sum() / max(self.end - self.start, 1)
        return float(batches.rows[meanwhile].mean()), min(float(busy), 1.0)

    @cached_property
    def critical(self) -> NDArray[np.bool_]:
        """Whether a call is on its caller's critical path, the chain that decided when that ended.

        The chain is followed back from the call that ended last. Before an ensemble's step comes
        the last of those that it waits for. Before a Python model's call, or a step's
        later iteration, comes the last call to end.
        """
        numbers = {step.name: number for number, step in enumerate(self.steps)}
        earlier: list[set[int]] = []  # at any distance, since a cached step leaves no call
        for step in self.steps:
            direct = [numbers[name] for name in step.after]
            earlier.append(set(direct).union(*(earlier[number] for number in direct)))
        caller = np.array([numbers.get(step.caller, -1) for step in self.steps])[self.step]
        order = np.lexsort((-self.ended, self.caller_batch, caller))
        owners = self.caller_batch * (len(self.steps) + 1) + caller + 1
        columns = (order, owners[order], self.step[order], self.queued[order], self.ended[order])
        critical = np.zeros(len(order), bool)
        current = following = began = -1
        for call, owner, number, queued, ended in np.transpose(columns).tolist():
            needs = earlier[following]
            in_turn = ended <= began and (number == following or not needs)
            if owner != current or number in needs or in_turn:
                critical[call] = True
                current, following, began = owner, number, queued
        return critical

    def waited(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """For each step, a mean request's wait on the critical path for its queue and its compute.

        The calls that a step makes count as theirs, and not as its compute.
        """
        queue, compute = np.zeros((2, len(self.steps)))
        numbers = {step.name: number for number, step in enumerate(self.steps)}
        waiting: dict[str, NDArray[np.int64]] = {}
        for number, step in enumerate(self.steps):
            own = (self.step == number) & self.critical
            weight = (
                waiting[step.caller][self.caller_batch[own]] if step.caller else self.waiting[own]
            )
            batches = len(self.pipeline.members[step.model]._batches.rows)
            waiting[step.name] = np.bincount(self.batch[own], weight, batches)
            queue[number] = weight @ (self.started - self.queued)[own] / self.requests
            compute[number] = weight @ (self.ended - self.started)[own] / self.requests
            if step.caller:
                compute[numbers[step.caller]] -= queue[number] + compute[number]
        return queue, np.maximum(compute, 0)
