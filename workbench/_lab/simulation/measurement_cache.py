"""Keeps what was measured of a model, for as long as only its batching settings change."""

import os
import threading
import time
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import psutil

from workbench._base.cpus import own_seconds
from workbench._base.errors import CancelledError
from workbench._base.jobs import Job, Result
from workbench._lab.simulation.calibration import calibrate, calibrate_pipeline
from workbench._lab.simulation.costs import CostCurve, StepCurves
from workbench._lab.simulation.engine import ModelCosts, Overheads
from workbench._lab.simulation.measured_model import (
    DISTURBING_REQUESTS,
    MeasuredModel,
    others_timed_since,
)
from workbench._lab.simulation.outcome import Costs
from workbench._lab.simulation.profiling import AnyProfile, Profile, profile
from workbench._lab.simulation.ranges import Uncertainty
from workbench._lab.simulation.simulator import Simulator
from workbench._lab.simulation.stream_profiling import StreamProfile, calibrate_stream

_PROFILE_SHARE = 0.3  # of the time to prepare
_DISTURBING_SHARE = 0.15
MEASURE_AGAIN = "call cost_curve() to measure again"
_OTHER_PROGRAMS = (
    "Other programs were using the CPU while this model was measured, so these figures may be "
    f"off. When they are done, {MEASURE_AGAIN}."
)
_OTHER_MEASUREMENT = (
    "Another measurement ran while this model was measured, so these figures may be too slow. "
    f"When it is done, {MEASURE_AGAIN}."
)
_OTHER_TRAFFIC = (
    "The server had other traffic while this model was measured, so these figures may be too "
    f"slow. Stop that traffic, and {MEASURE_AGAIN}."
)


@dataclass
class _Measurements:
    identity: Hashable
    profile: AnyProfile
    callees: Mapping[str, object]  # the state of the models that it called
    calibrated: tuple[Costs, Overheads, Uncertainty] | None = None
    warnings: set[str] = field(default_factory=set)


class MeasurementCache:
    """One model's cost curve and its server's overheads, each measured when first needed."""

    def __init__(self) -> None:
        self._lock = threading.Lock()  # two measurements at once would spoil each other
        self._measured: _Measurements | None = None

    def curve(
        self, model: MeasuredModel, stopping: threading.Event, fresh: bool
    ) -> CostCurve | StepCurves:
        with self._exclusive(stopping):
            return self._profiled(model, stopping, fresh).profile.curve_for(model)

    def is_ready_for(self, model: MeasuredModel) -> bool:
        """Whether `simulator` would have nothing to measure."""
        measured = self._valid_for(model)
        return bool(measured and measured.calibrated)

    def simulator(
        self,
        model: MeasuredModel,
        cost: CostCurve | None,
        stopping: threading.Event,
        on_progress: Callable[[float], None],
    ) -> Simulator:
        with self._exclusive(stopping):
            measured = self._profiled(model, stopping, fresh=False)
            if measured.calibrated is None:
                on_progress(_PROFILE_SHARE)
                with _noting_disturbance(model, measured.warnings):
                    measured.calibrated = _calibrate(
                        model.without_queue_limits(),
                        measured.profile,
                        stopping,
                        lambda share: on_progress(_PROFILE_SHARE + (1 - _PROFILE_SHARE) * share),
                    )
        curve, (costs, overheads, unsure) = measured.profile.curve_for(model), measured.calibrated
        from_given_cost = cost is not None and cost is not curve
        if cost is not None and from_given_cost:
            curve, costs = cost, ModelCosts.from_curve(cost)
            unsure = replace(unsure, compute=0)
        curves = curve if isinstance(curve, StepCurves) else {model.name: curve}
        warnings = (*measured.warnings, *model.notices)
        outputs = measured.profile.specs if isinstance(measured.profile, StreamProfile) else ()
        return Simulator(
            model.base_config,
            curves,
            costs,
            overheads,
            model,
            from_given_cost,
            warnings,
            outputs,
            unsure,
            measured.callees,
        )

    def _profiled(
        self, model: MeasuredModel, stopping: threading.Event, fresh: bool
    ) -> _Measurements:
        if not fresh and (measured := self._valid_for(model)):
            return measured
        warnings, others = set[str](), model.others()
        with _noting_disturbance(model, warnings):
            found = profile(model.without_queue_limits(), stopping)
        for curve in found.all_curves():
            curve._notes = [*curve._notes, *warnings]
        callees = {name: others[name] for name in found.callees & others.keys()}
        self._measured = _Measurements(model.identity, found, callees, None, warnings)
        return self._measured

    def _valid_for(self, model: MeasuredModel) -> _Measurements | None:
        found = self._measured
        if found and found.identity == model.identity and found.profile.covers(model):
            return None if model.have_changed(found.callees) else found
        return None

    @contextmanager
    def _exclusive(self, stopping: threading.Event) -> Iterator[None]:
        while not self._lock.acquire(timeout=0.1):
            if stopping.is_set():
                raise CancelledError("the measurement was stopped")
        try:
            yield
        finally:
            self._lock.release()


def _calibrate(
    model: MeasuredModel,
    found: AnyProfile,
    stopping: threading.Event,
    on_progress: Callable[[float], None],
) -> tuple[Costs, Overheads, Uncertainty]:
    if isinstance(found, Profile):
        return calibrate(model, found.costs, stopping, on_progress)
    if isinstance(found, StreamProfile):
        return calibrate_stream(model, found, stopping, on_progress)
    followed = model.given([model.requests[index] for index in found.followed])
    return calibrate_pipeline(followed, found.costs, stopping, on_progress)


@contextmanager
def _noting_disturbance(model: MeasuredModel, warnings: set[str]) -> Iterator[None]:
    before, began, others = model.core.requests_served(), time.monotonic(), OtherPrograms()
    yield
    if model.core.requests_served() - before > DISTURBING_REQUESTS:
        warnings.add(_OTHER_TRAFFIC)
    elif others_timed_since(began):
        warnings.add(_OTHER_MEASUREMENT)
    elif others.share() > _DISTURBING_SHARE:
        warnings.add(_OTHER_PROGRAMS)


class Preparation(Job[Result]):
    """Measures on a thread of its own, where an interrupt cannot orphan a private copy."""

    def __init__(
        self, prepare: Callable[[threading.Event, Callable[[float], None]], Result]
    ) -> None:
        self._prepare = prepare
        self.progress = 0.0
        super().__init__()

    def _work(self) -> Result:
        result = self._prepare(self._stopping, self._on_progress)
        self.progress = 1.0
        return result

    def _on_progress(self, share: float) -> None:
        self.progress = share


class OtherPrograms:
    """Measures how much of the CPU other programs use from now on."""

    def __init__(self) -> None:
        self._began, self._used = time.monotonic(), self._seconds()

    def share(self) -> float:
        """Their share of all cores so far, from 0 to 1."""
        # The use is that of the whole host, so its cores count, and not a container's quota.
        available = (time.monotonic() - self._began) * (os.cpu_count() or 1)
        return max(0, self._seconds() - self._used) / available

    @staticmethod
    def _seconds() -> float:
        machine = psutil.cpu_times()
        return float(machine.user + machine.system + getattr(machine, "nice", 0) - own_seconds())
