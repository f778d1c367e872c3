import gc

import numpy as np
import pytest

import workbench as wb
from tests.lab.simulation.models import dense_network
from workbench._base.collector import no_full_collections
from workbench._triton.messages import RequestTrace


def test_full_collections_wait_for_the_last_holder_even_after_an_error():
    before = gc.get_threshold()
    with pytest.raises(KeyError), no_full_collections():
        with no_full_collections():
            pass
        young, middle, full = gc.get_threshold()
        raise KeyError
    assert (young, middle) == before[:2]
    assert full > 10**9
    assert gc.get_threshold() == before


def test_records_do_not_pile_up_as_young_objects_during_a_load(server):
    model = server.add("same", lambda x: x, example=np.zeros((1, 1), np.float32))
    with no_full_collections():
        model.start_load(arrivals=[0] * 2000).result()
        young = gc.get_objects(0) + gc.get_objects(1)
    assert sum(isinstance(each, RequestTrace) for each in young) < 300


@pytest.fixture
def thresholds(monkeypatch):
    """Each that is set in this process."""
    seen = []
    monkeypatch.setattr(gc, "set_threshold", lambda *values: seen.append(values))
    return seen


def test_only_a_process_that_holds_the_server_is_changed(server, thresholds):
    model = server.add("same", lambda x: x, example=np.zeros((1, 1), np.float32))
    with wb.connect(server.http_url) as connection:
        connection["same"].start_load(arrivals=[0], seconds=1).result()
    assert len(wb.CostCurve({1: 1}).simulate(2, requests=100).recording)
    assert not thresholds
    model.start_load(arrivals=[0], seconds=1).result()
    assert thresholds


@pytest.mark.slow
def test_a_server_in_its_own_process_leaves_this_ones_collector_alone(tmp_path, thresholds):
    dense_network(tmp_path / "dense", [4, 4])
    with wb.serve(tmp_path, http_port=0, grpc_port=0, metrics_port=0, process=True) as server:
        assert server["dense"].benchmark(2, seconds=0.2).result()[0].requests
        assert len(server["dense"].simulate(2).recording)
    assert not thresholds
