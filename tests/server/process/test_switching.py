"""The switch interval is the whole process's, so it is borrowed and given back."""

import sys
import time

import pytest

import workbench as wb
from tests.server.protocol.rig import eventually
from workbench._api import switch_interval

FREE = {"http_port": 0, "grpc_port": 0, "metrics_port": 0}


def microseconds():
    return round(sys.getswitchinterval() * 1e6)


@pytest.fixture(autouse=True)
def no_other_server(monkeypatch):
    if switch_interval._switch:  # a server that another test left running
        monkeypatch.setattr(switch_interval._switch, "_ours", None)
    before = sys.getswitchinterval()
    for name, value in {"_servers": set(), "_switch": None}.items():
        monkeypatch.setattr(switch_interval, name, value)
    sys.setswitchinterval(0.004)
    yield
    sys.setswitchinterval(before)


def test_it_is_short_until_the_last_server_stops(server, tmp_path):
    with wb.serve(tmp_path, **FREE):
        server.stop()
        assert microseconds() <= 1000
    assert microseconds() == 4000


def test_it_is_shortest_only_while_the_main_thread_computes(server):
    deadline = time.monotonic() + 60
    while microseconds() != 50:
        assert time.monotonic() < deadline
    eventually(lambda: microseconds() == 1000)


def test_a_value_that_the_user_sets_meanwhile_stays(server):
    sys.setswitchinterval(0.002)
    server.stop()
    assert microseconds() == 2000
