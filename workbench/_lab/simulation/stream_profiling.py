"""Times the iterations of a model that streams, and counts the responses that its inputs get.

Both come from when responses leave a private server, so they need nothing of the model's own code.
"""

import random
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from time import monotonic

import numpy as np

from workbench._base.cpus import core_count, own_seconds
from workbench._base.errors import CancelledError, ModelError
from workbench._lab.load.settling import LoadTiming
from workbench._lab.simulation.costs import CostCurve, interpolate
from workbench._lab.simulation.engine import BatchTiming, Overheads
from workbench._lab.simulation.measured_model import MeasuredModel, PrivateServer
from workbench._lab.simulation.ranges import Uncertainty, uncertainty_of
from workbench._lab.simulation.scenarios import ConfigVariant, RequestSpec
from workbench._lab.simulation.stream_engine import StreamCosts
from workbench._lab.traffic import Traffic

_MOST_INPUTS, _COUNTING_SECONDS = 256, 6
_TIMED_RESPONSES = 24
_GATHERING_US = 200_000  # so that requests sent together run together
_ENOUGH_GAPS = 8


@dataclass(frozen=True)
class StreamProfile:
    curve: CostCurve
    costs: StreamCosts
    specs: list[RequestSpec]  # of the inputs that were counted, with their outputs' lengths
    typical: int  # the position of the input that was timed
    allowed: int
    callees: frozenset[str]

    def covers(self, model: MeasuredModel) -> bool:
        return bool(model.config.max_batch_size <= self.allowed)

    def curve_for(self, model: MeasuredModel) -> CostCurve:
        return self.curve

    def all_curves(self) -> set[CostCurve]:
        return {self.curve}


class StreamProfiler:
    def __init__(self, model: MeasuredModel, stopping: threading.Event) -> None:
        self._model, self._stopping = model, stopping
        self._places = _places(model)

    def run(self) -> StreamProfile:
        model = self._model
        with model.open_private_server() as self._server:
            lengths = self._count_responses()
            order = sorted(lengths, key=lengths.__getitem__)
            typical = next((n for n in order[len(order) // 2 :] if lengths[n] > _ENOUGH_GAPS), None)
            typical = order[-1] if typical is None else typical
            sizes = sorted({min(2**n, self._places) for n in range(self._places.bit_length() + 1)})
            began, cpu = monotonic(), own_seconds()
            timed = {size: self._time([typical] * size) for size in sizes}
            cores = min((own_seconds() - cpu) / (monotonic() - began), core_count())
            ns = {size: iteration for size, (iteration, _) in timed.items()}
            idle_share = self._idle_share(ns, order[0], order[-1], lengths[order[0]])
            callees = self._server.callees()
        notes = ["These are the times of one iteration, which gives each request one response."]
        if len(lengths) < len(model.requests):
            notes.append(f"Output lengths come from {len(lengths)} of the inputs, drawn at random.")
        ms = {size: max(each / 1e6, 0.001) for size, each in ns.items()}
        first_ns = {size: first for size, (_, first) in timed.items()}
        return StreamProfile(
            CostCurve._of_model(model.name, ms, 1, [*notes, *model.notices]),
            StreamCosts({1: BatchTiming(ns, cores)}, first_ns=first_ns, idle_share=idle_share),
            [(*model.request_specs[n][:3], max(1, lengths[n])) for n in sorted(lengths)],
            typical,
            model.config.max_batch_size,
            callees,
        )

    def _count_responses(self) -> dict[int, int]:
        """By the input's position, for as many inputs as there is time for."""
        count, deadline = len(self._model.requests), monotonic() + _COUNTING_SECONDS
        left, lengths = (
            random.Random(0).sample(range(count), min(count, _MOST_INPUTS)),
            dict[int, int](),
        )
        while left and monotonic() < deadline:
            wave, left = left[: self._places], left[self._places :]
            lengths |= dict(zip(wave, map(len, self._send(wave)), strict=True))
        if not any(lengths.values()):
            raise ModelError(f"cannot time '{self._model.name}', because it sent no responses")
        return lengths

    def _time(self, wave: Sequence[int]) -> tuple[float, float]:
        """The nanoseconds of an iteration of that many requests, and what their first one adds."""
        rounds = [self._send(wave, _TIMED_RESPONSES) for _ in range(2)]
        gaps = np.concatenate([np.diff(times[-1]) for times in rounds])
        if not len(gaps):  # a lone response
            return float(min(times[-1][0] for times in rounds)), 0
        iteration = float(gaps[gaps <= 3 * np.median(gaps)].mean())
        added = []
        for times in rounds:
            # Under continuous batching the first request is an iteration or two ahead.
            all_begun = max(each[0] for each in times)
            ahead = max(sum(at <= all_begun for at in each) for each in times)
            added.append(all_begun - ahead * iteration)
        return iteration, max(0, min(added))

    def _idle_share(self, ns: dict[int, float], short: int, long: int, ends_after: int) -> float:
        """Whether a static batch gets cheaper as its requests end (0) or does not (1)."""
        places = self._places
        if self._model.base_config.changed({}).is_continuous or ns[places] <= ns[1]:
            return 1
        times = self._send([long] + [short] * (places - 1), ends_after + _TIMED_RESPONSES)[0]
        if len(times) < ends_after + 2:
            return 1
        alone = float(np.median(np.diff(times[ends_after:])))
        return min(max((alone - ns[1]) / (ns[places] - ns[1]), 0), 1)

    def _send(self, wave: Sequence[int], most: int | None = None) -> list[list[int]]:
        if self._stopping.is_set():
            raise CancelledError("the measurement was stopped")
        server: PrivateServer = self._server
        server.serve(_together(self._model, len(wave)))
        return server.response_times([self._model.requests[index] for index in wave], most)


def calibrate_stream(
    model: MeasuredModel,
    found: StreamProfile,
    stopping: threading.Event,
    on_progress: Callable[[float], None],
) -> tuple[StreamCosts, Overheads, Uncertainty]:
    """Correct the timings by two real loads, in which responses also travel to a client."""
    model, costs = model.given([model.requests[found.typical]]), found.costs
    timing, longest = costs.timing(1), max(spec[3] for spec in found.specs)
    ratios, wire = {}, 0.0
    with model.open_private_server() as server:
        for clients in dict.fromkeys((1, _places(model))):
            variant, traffic = _together(model, clients), Traffic._of(concurrency=clients)
            seconds = min(max(1, 2 * longest * timing.at(clients) / 1e9), 4)
            run = server.measure(variant, traffic, LoadTiming(warmup=0, seconds=seconds), stopping)
            if stopping.is_set():
                raise CancelledError("the calibration was stopped")
            on_progress(0.5)
            if not (run.requests and run.first_response_ms and run.between_responses_ms):
                continue
            gaps = run.between_responses_ms
            # One long pause would move the mean of so short a run, but not past its p90.
            if (between := min(gaps["mean"], gaps["p90"]) * 1e6) > 0:
                ratios[clients] = between / timing.at(clients)
            if clients == 1:
                computing = ratios.get(1, 1) * timing.at(1) + costs.first_ns[1]
                wire = max(0, run.first_response_ms["p50"] * 1e6 - computing)
    ratios = ratios or {1: 1}
    ns = {size: ns * interpolate(ratios, min(size, max(ratios))) for size, ns in timing.ns.items()}
    # A quarter each to send a request, to read it, to wake the instance and to get a response.
    part = int(wire / 4)
    overheads = Overheads(client=part, wire=part // 2, decode=part, wake=part * 3 // 4)
    # Nothing is left over to check the correction against, so its own size stands for the misfit.
    misfit = float(np.sqrt(np.mean(np.log(list(ratios.values())) ** 2)))
    costs = replace(costs, timings={1: replace(timing, ns=ns)})
    return costs, overheads, uncertainty_of(costs, misfit)


def _places(model: MeasuredModel) -> int:
    """How many requests can share an iteration."""
    config = model.config
    if not config.WhichOneof("scheduling_choice"):
        return 1
    size: int = max(1, config.max_batch_size)
    return min(size, config.sequence_batching.oldest.max_candidate_sequences or size)


def _together(model: MeasuredModel, requests: int) -> ConfigVariant:
    """One instance, which starts a static batch when it holds that many requests."""
    waiting = {"max_queue_delay_microseconds": _GATHERING_US, "preferred_batch_size": [requests]}
    return model.base_config.changed(
        {"instance_count": 1} | (waiting if _places(model) > 1 else {})
    )
