from itertools import islice

import pytest

from workbench._lab.load.settling import LoadTiming
from workbench._lab.simulation import calibration, profiling


@pytest.fixture
def brief(monkeypatch):
    """Shortens the measuring, for a test that does not look at how accurate it is."""
    probes = calibration._probes
    monkeypatch.setattr(calibration, "_probes", lambda *given: islice(probes(*given), 1))
    monkeypatch.setattr(calibration, "_FIT_ROUNDS", 0)
    monkeypatch.setattr(calibration, "_PIPELINE_TIMING", LoadTiming(warmup=0.1, seconds=0.3))
    for name in ("_SWEEP_SECONDS", "_FIRST_PASS_SECONDS", "_PAIR_SECONDS"):
        monkeypatch.setattr(profiling, name, getattr(profiling, name) / 10)
