"""What has been measured of one model, kept for as long as only its batching changes."""

import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from workbench._base.errors import CancelledError
from workbench._base.jobs import Job
from workbench._lab.simulation.calibration import calibrate
from workbench._lab.simulation.costs import CostCurve
from workbench._lab.simulation.cpu import OtherPrograms
from workbench._lab.simulation.machine import Costs, Overheads
from workbench._lab.simulation.measured_model import DISTURBING_REQUESTS, Subject
from workbench._lab.simulation.profiling import Profile, Profiler
from workbench._lab.simulation.simulator import Prepare, Simulator

_PROFILE_SHARE = 0.3  # of the time to prepare
_DISTURBING_SHARE = 0.15
_CROWDED = (
    "Other programs were using the CPU while this model was measured, so these figures may be "
    "off. Call cost_curve() to measure again."
)
_DISTURBED = (
    "The server had other traffic while this model was measured, so these figures may be too "
    "slow. Stop that traffic, and call cost_curve() to measure again."
)


@dataclass
class _Findings:
    identity: Hashable
    profile: Profile
    calibrated: tuple[Costs, Overheads] | None = None
    doubts: set[str] = field(default_factory=set)


class Study:
    def __init__(self) -> None:
        self._lock = threading.Lock()  # two measurements at once would spoil each other
        self._findings: _Findings | None = None

    def curve(self, subject: Subject, stopping: threading.Event, fresh: bool) -> CostCurve:
        with self._turn(stopping):
            return self._profiled(subject, stopping, fresh).profile.curves[subject.threads]

    def is_ready_for(self, subject: Subject) -> bool:
        """Whether `simulator` would have nothing to measure."""
        findings = self._findings_for(subject)
        return bool(findings and findings.calibrated)

    def simulator(
        self,
        subject: Subject,
        cost: CostCurve | None,
        stopping: threading.Event,
        advanced: Callable[[float], None],
    ) -> Simulator:
        with self._turn(stopping):
            findings = self._profiled(subject, stopping, fresh=False)
            if findings.calibrated is None:
                advanced(_PROFILE_SHARE)
                with _watched(subject, findings.doubts):
                    findings.calibrated = calibrate(
                        subject,
                        findings.profile.costs,
                        stopping,
                        lambda share: advanced(_PROFILE_SHARE + (1 - _PROFILE_SHARE) * share),
                    )
        curve, (costs, overheads) = findings.profile.curves[subject.threads], findings.calibrated
        typed = cost is not None and cost is not curve
        if cost is not None and typed:
            curve, costs = cost, Costs.typed(cost)
        doubts = tuple(findings.doubts)
        return Simulator(subject.setups, curve, costs, overheads, subject, typed, doubts)

    def _profiled(self, subject: Subject, stopping: threading.Event, fresh: bool) -> _Findings:
        if not fresh and (findings := self._findings_for(subject)):
            return findings
        doubts: set[str] = set()
        with _watched(subject, doubts):
            profile = Profiler(subject, stopping).run()
        for curve in set(profile.curves.values()):
            curve._notes = [*curve._notes, *doubts]
        self._findings = _Findings(subject.identity, profile, doubts=doubts)
        return self._findings

    def _findings_for(self, subject: Subject) -> _Findings | None:
        found = self._findings
        if found and found.identity == subject.identity and found.profile.covers(subject):
            return found
        return None

    @contextmanager
    def _turn(self, stopping: threading.Event) -> Iterator[None]:
        while not self._lock.acquire(timeout=0.1):
            if stopping.is_set():
                raise CancelledError("the measurement was stopped")
        try:
            yield
        finally:
            self._lock.release()


@contextmanager
def _watched(subject: Subject, doubts: set[str]) -> Iterator[None]:
    before, others = subject.core.requests_served(), OtherPrograms()
    yield
    if subject.core.requests_served() - before > DISTURBING_REQUESTS:
        doubts.add(_DISTURBED)
    elif others.share() > _DISTURBING_SHARE:
        doubts.add(_CROWDED)


class Preparation(Job[Simulator]):
    """Measures a model and the server, unless that has been done."""

    def __init__(self, prepare: Prepare) -> None:
        self._prepare = prepare
        self.progress = 0.0
        super().__init__()

    def _work(self) -> Simulator:
        simulator = self._prepare(self._stopping, self._advanced)
        self.progress = 1.0
        return simulator

    def _advanced(self, share: float) -> None:
        self.progress = share
