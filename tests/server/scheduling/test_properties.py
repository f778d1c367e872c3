from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.server.scheduling.clock import MS, Arrival, play
from workbench._server.scheduling import Batch, Batcher, BatchSettings, QueuePolicy

seeded = settings(derandomize=True, max_examples=300, deadline=None)


@st.composite
def batch_settings(draw, limits=True):
    size = draw(st.integers(1, 12))
    levels = draw(st.sampled_from([0, 0, 3])) if limits else 0
    policies = st.builds(
        QueuePolicy,
        max_size=st.sampled_from([0, 0, 3]),
        timeout_ns=st.sampled_from([0, 0, 40 * MS]),
        allow_timeout_override=st.booleans(),
        keeps_expired=st.booleans(),
    )
    return BatchSettings(
        enabled=draw(st.sampled_from([True, True, True, False])),
        max_batch_size=size,
        preferred=tuple(draw(st.sets(st.integers(1, size), max_size=3))),
        delay_ns=draw(st.sampled_from([0, 1, 5, 60])) * MS,
        variable_shapes=draw(st.booleans()),
        priority_levels=levels,
        default_priority=min(levels, 2),
        queue_policy=draw(policies) if limits else QueuePolicy(),
    )


@st.composite
def traffic(draw, batching):
    requests, now = [], 0
    for number in range(draw(st.integers(1, 40))):
        now += draw(st.sampled_from([0, 0, 1, 3, 20, 700])) * MS
        rows = draw(st.integers(1, batching.max_batch_size) | st.just(1))
        width = draw(st.sampled_from([1, 1, 2])) if batching.variable_shapes else 1
        priority, timeout_ms = draw(st.integers(0, 4)), draw(st.sampled_from([0, 2]))
        requests.append(Arrival(str(number), now, rows, width, priority, timeout_ms * MS))
    return requests


def played(data, limits=True):
    batching = data.draw(batch_settings(limits))
    requests = data.draw(traffic(batching))
    run_ms, instances = data.draw(st.sampled_from([0, 2, 50])), data.draw(st.integers(1, 3))
    return batching, requests, play(Batcher(batching), requests, run_ms, instances)


@seeded
@given(st.data())
def test_each_request_is_answered_once_in_a_batch_that_fits(data):
    batching, requests, outcome = played(data)
    answered = [request.name for batch in outcome.batches for request in batch.requests]
    answered += [name for name, _, _ in outcome.refusals]
    assert sorted(answered) == sorted(request.name for request in requests)
    for batch in outcome.batches:
        assert batch.rows == sum(r.rows for r in batch.requests) <= batching.max_batch_size
        assert len({request.shape_key for request in batch.requests}) == 1
        assert batch.started_ns >= max(request.queued_ns for request in batch.requests)


@seeded
@given(st.data())
def test_requests_start_in_the_order_that_they_came(data):
    _, requests, outcome = played(data, limits=False)
    assert [request for batch in outcome.batches for request in batch.requests] == requests


@seeded
@given(st.data())
def test_with_an_idle_instance_nobody_waits_longer_than_the_delay(data):
    batching = data.draw(batch_settings(limits=False))
    outcome = play(Batcher(batching), data.draw(traffic(batching)), run_ms=0, instances=40)
    for batch in outcome.batches:
        assert batch.started_ns - batch.requests[0].queued_ns <= batching.delay_ns


@seeded
@given(st.data())
def test_retuning_a_live_queue_loses_nothing(data):
    before, after = data.draw(batch_settings(limits=False)), data.draw(batch_settings())
    requests = data.draw(traffic(before))
    policy = Batcher(before)
    actions = [*policy.release(0, 0)]
    for request in requests:
        actions += policy.arrive(request, request.queued_ns)
    now = requests[-1].queued_ns
    actions += policy.reconfigure(after, now)
    finished = 0
    while policy.waiting:
        now += 1000 * MS
        if len(actions) > finished:
            finished += 1
            actions += policy.release(0, now)
        else:
            actions += policy.advance(now)
    assert all(isinstance(action, Batch) for action in actions)
    started = [request.name for batch in actions for request in batch.requests]
    assert sorted(started) == sorted(request.name for request in requests)


@seeded
@given(st.data())
def test_skipping_the_queue_changes_no_batch(data):
    batching = replace(data.draw(batch_settings(limits=False)), delay_ns=0)
    requests, instances = data.draw(traffic(batching)), data.draw(st.integers(1, 3))
    short_way, long_way = Batcher(batching), Batcher(batching)
    long_way._never_waits = False
    short, long = (play(policy, requests, 10, instances) for policy in (short_way, long_way))
    assert repr(short.batches) == repr(long.batches)
