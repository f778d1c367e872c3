import itertools

import numpy as np
import pytest

from workbench._base.errors import RequestError
from workbench._lab.traffic import Traffic


def first(count, **settings):
    return np.array(list(itertools.islice(Traffic._of(**settings)._schedule(), count)))


@pytest.mark.parametrize(("arrivals", "spread"), [("even", 0), ("poisson", 1), ("bursty", 15**0.5)])
def test_each_pattern_keeps_the_rate_and_has_its_own_spread(arrivals, spread):
    gaps = np.diff(first(80_000, rate=500, arrivals=arrivals))
    assert gaps.min() >= 0
    assert 1 / gaps.mean() == pytest.approx(500, rel=0.03)
    assert gaps.std() / gaps.mean() == pytest.approx(spread, rel=0.03, abs=1e-6)


def test_the_seed_decides_the_schedule():
    assert np.array_equal(first(50, rate=10, seed=1), first(50, rate=10, seed=1))
    assert not np.array_equal(first(50, rate=10, seed=1), first(50, rate=10, seed=2))


def test_timestamps_are_replayed_in_order_from_zero():
    assert first(9, arrivals=1.7e9 + np.array([2, 0, 0.5])).tolist() == [0, 0.5, 2]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"concurrency": 0}, "from 1 to 1,024"),
        ({"concurrency": 10**400}, "from 1 to 1,024"),
        ({"concurrency": 2.5}, "whole number"),
        ({"concurrency": True}, "not True"),
        ({"concurrency": 2, "rate": 5}, "not both"),
        ({"rate": float("nan")}, "rate must be"),
        ({"rate": 1e9}, "100,000"),
        ({"rate": 5, "arrivals": "steady"}, "'even', 'poisson', 'bursty'"),
        ({"arrivals": "even"}, "need a rate"),
        ({"arrivals": []}, "from 1 to"),
        ({"arrivals": itertools.count()}, "1,000,000"),
        ({"arrivals": [0, "1"]}, "send time"),
        ({"arrivals": [0, 1e9]}, "in seconds"),
        ({"arrivals": [0], "rate": 5}, "leave out rate"),
    ],
)
def test_bad_traffic_is_refused(settings, message):
    with pytest.raises(RequestError, match=message):
        Traffic._of(**settings)
