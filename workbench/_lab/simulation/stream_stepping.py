"""The stepper for a model that streams. Each event is one iteration, static or continuous."""

from dataclasses import replace
from typing import Any

from workbench._lab.recording import Recording
from workbench._lab.simulation.costs import CostCurve
from workbench._lab.simulation.engine import Execution, SimulatedRequest
from workbench._lab.simulation.outcome import recording_of
from workbench._lab.simulation.scenarios import ConfigVariant
from workbench._lab.simulation.stepping import Stepper, latency_range
from workbench._lab.simulation.stream_engine import (
    BatchLog,
    StreamRequest,
    end_iteration,
    stream_policy,
)
from workbench._server.scheduling import Batch


class StreamStepper(Stepper):
    """A Stepper whose requests also have `responses` so far, out of their `output_length`."""

    _new_request = StreamRequest
    _new_policy = staticmethod(stream_policy)

    def __init__(self, name: str, variant: ConfigVariant, curve: CostCurve) -> None:
        self._batches = BatchLog(variant.is_continuous)
        super().__init__(name, variant, curve)

    @property
    def recording(self) -> Recording:
        """A Recording of the batches that have finished."""
        return recording_of(self._name, self._variant, *self._batches.for_recording())

    def _queued(self) -> list[Any]:
        if not self._variant.is_continuous:
            return super()._queued()
        running = {r for _, _, each in self._device.running for r in each.batch.requests}
        return [
            each for each in self._numbers if each not in running and each not in self._answered
        ]

    def _end(self, execution: Execution) -> list[str]:
        batch: Batch[Any] = execution.batch
        beginning = [request for request in batch.requests if not request.responses]
        ended = end_iteration(execution, self._now)
        self._batches.add(execution)
        self._answered |= dict.fromkeys(ended, self._now)
        self._first_responses |= dict.fromkeys(beginning, self._now)
        sentences = [f"Instance {batch.instance} ended an iteration."]
        if beginning:
            after = latency_range(beginning, self._now)
            sentences.append(
                f"{self._named(beginning).capitalize()} got a first response after {after}."
            )
        if ended:
            latency = latency_range(ended, self._now)
            sentences.append(
                f"{self._named(ended).capitalize()} finished, with a latency of {latency}."
            )
        return sentences

    def _started(self, batch: Batch[Any]) -> list[str]:
        going_on = [each for each in batch.requests if each.responses and not each.is_done]
        joining = [each for each in batch.requests if not each.responses]
        if not self._variant.is_continuous and joining:
            return super()._started(batch)
        sentences = (
            [f"Instance {batch.instance} goes on with {self._named(going_on)}."] if going_on else []
        )
        if joining:
            places = "free places" if joining[1:] else "a free place"
            sentences.append(
                f"{self._named(joining).capitalize()} took {places} on instance {batch.instance}."
            )
        if idle := [each for each in batch.requests if each.is_done]:
            sentences.append(
                f"Nobody can take the place of {self._named(idle)} until the whole batch ends."
            )
        return sentences

    def _why_waiting(self) -> list[str]:
        if not self._variant.is_continuous:
            return super()._why_waiting()
        if not (queued := self._queued()):
            return []
        return [
            f"The queue holds {self._named(queued)} until an iteration starts with a free place."
        ]

    def _batch(self, batch: Batch[Any]) -> dict[str, Any]:
        by_place = sorted(batch.requests, key=lambda request: request.slot)
        return super()._batch(replace(batch, requests=by_place))

    def _request(self, request: SimulatedRequest) -> dict[str, Any]:
        assert isinstance(request, StreamRequest)
        progress = {"responses": len(request.responses), "output_length": request.length}
        return super()._request(request) | progress


def stepper_for(name: str, variant: ConfigVariant, curve: CostCurve) -> Stepper:
    return (StreamStepper if variant.streams else Stepper)(name, variant, curve)
