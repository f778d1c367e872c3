"""Which threads are kept on one core, on a virtual clock, and that nothing inherits it."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import tritonclient.grpc
import tritonclient.http

from tests.server.protocol import rig
from workbench._base.cpus import core_count
from workbench._models.loading import row_check
from workbench._server.runtime import cpu_affinity

pytestmark = pytest.mark.skipif(
    not hasattr(os, "sched_setaffinity") or core_count() < 2, reason="needs Linux on 2 cores"
)
MS = 1_000_000
LATER = 1 << 61  # past any lease that a real server holds


@pytest.fixture
def on_thread(monkeypatch):
    """Runs a call on one thread of its own, and gives the cores that it may use afterwards."""
    monkeypatch.setattr(cpu_affinity, "_until_ns", 0)
    monkeypatch.setattr(cpu_affinity, "_crowded", False)
    with ThreadPoolExecutor(1) as pool:
        yield lambda call, *given: pool.submit(
            lambda: (call(*given), os.sched_getaffinity(0))[1]
        ).result()


@pytest.fixture
def run_batch(monkeypatch, on_thread):
    used = [0]
    monkeypatch.setattr(cpu_affinity, "thread_time_ns", lambda: used[0])
    affinity = cpu_affinity.CpuAffinity()

    def run(at_ms, cpu_ms, requests=1):
        used[0] += cpu_ms * MS
        return len(on_thread(affinity.after_batch, requests, LATER + at_ms * MS))

    return run


def test_an_instance_is_pinned_only_while_its_batches_are_cheap(run_batch):
    every = core_count()
    costs = [2, 0.1, 0.1, 2, 0.1]
    assert [run_batch(100 * n, ms) for n, ms in enumerate(costs)] == [every, 1, 1, every, 1]


def test_it_gives_up_preempting_only_while_it_is_pinned_and_its_batches_are_large(
    run_batch, on_thread
):
    policies = []
    for number, (cpu_ms, requests) in enumerate([(0.1, 8), (0.1, 1), (0.1, 8), (2, 8)]):
        run_batch(100 * number, cpu_ms, requests)
        on_thread(lambda: policies.append(os.sched_getscheduler(0)))
    assert policies == [os.SCHED_BATCH, os.SCHED_OTHER, os.SCHED_BATCH, os.SCHED_OTHER]


def test_it_is_unpinned_between_leases(run_batch):
    every = core_count()
    assert [run_batch(at, 0.1) for at in (0, 999, 1001, 1005, 1020)] == [1, 1, every, every, 1]


def test_it_stays_unpinned_where_the_system_hides_its_core(monkeypatch, run_batch):
    monkeypatch.setattr(
        cpu_affinity.threading, "get_native_id", lambda: 2**22 + 1
    )  # past any real id
    assert run_batch(0, 0.1) == core_count()


def test_a_front_end_thread_keeps_to_the_lease(monkeypatch, on_thread):
    every = os.sched_getaffinity(0)
    monkeypatch.setattr(cpu_affinity, "_core", max(every))
    monkeypatch.setattr(cpu_affinity, "_until_ns", LATER)
    assert on_thread(cpu_affinity.pin_to_shared_core, LATER - 1) == {max(every)}
    assert on_thread(cpu_affinity.pin_to_shared_core, LATER) == every


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_a_load_gets_every_core_while_the_front_end_is_pinned(monkeypatch, tmp_path, protocol):
    every, seen = os.sched_getaffinity(0), []
    monkeypatch.setattr(cpu_affinity, "_core", max(every))
    monkeypatch.setattr(cpu_affinity, "_until_ns", LATER)
    module = getattr(tritonclient, protocol)
    inputs = [module.InferInput(name, [2, 2], "INT32").set_data_from_numpy(rig.A) for name in "ab"]
    with rig.start(tmp_path, {"control_mode": "explicit"}) as server:
        runtime, submit = server._core._runtime, server._core._runtime.submit

        def note(*_):
            seen.append(os.sched_getaffinity(0))

        monkeypatch.setattr(runtime, "submit", lambda request: (note(), submit(request)))
        monkeypatch.setattr(runtime, "load", note)
        with module.InferenceServerClient(getattr(server, f"{protocol}_url")) as client:
            client.infer("pair", inputs)
            client.load_model("pair")
    assert seen == [{max(every)}, every]


def test_threads_that_a_request_starts_get_every_core(monkeypatch, tmp_path):
    every, seen = os.sched_getaffinity(0), []
    monkeypatch.setattr(cpu_affinity, "_core", max(every))
    monkeypatch.setattr(cpu_affinity, "_until_ns", LATER)
    check = row_check._check
    policy = "default_queue_policy { default_timeout_microseconds: 60000000 }"
    batching = f"dynamic_batching {{ max_queue_delay_microseconds: 1000 {policy} }}"
    rig.store_doubler(tmp_path, config=f"max_batch_size: 2 {batching}")
    with rig.start(tmp_path) as server:
        monkeypatch.setattr(
            row_check,
            "_check",
            lambda *given: (seen.append(os.sched_getaffinity(0)), check(*given)),
        )
        server["double"].infer([[1, 2, 3]])
        timeouts = server._core._runtime.route("double", None)._dispatcher._timeouts.thread
        rig.eventually(lambda: os.sched_getaffinity(timeouts.native_id) == every, 10)
        body = {"instances": [[1, 2, 3]] * 3}
        assert rig.call(server.http_url, "POST", "/v1/models/double:predict", body).status == 200
    assert seen == [every]
