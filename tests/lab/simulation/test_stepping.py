import pytest

from tests.server.scheduling.clock import arrivals, batcher
from workbench._base.errors import WorkbenchError
from workbench._lab.simulation.costs import CostCurve
from workbench._lab.simulation.scenarios import BaseConfig
from workbench._lab.simulation.stepping import Stepper, why_waiting

CURVE = CostCurve({1: 2, 8: 9})


def numbers(requests):
    return [request["number"] for request in requests]


def test_requests_wait_out_the_delay_then_run_together():
    stepper = CURVE.stepper(max_queue_delay_microseconds=1000).send().wait(0.25).send()
    assert [(r["number"], r["waited_ms"]) for r in stepper.queue] == [(1, 0.25), (2, 0)]
    assert "until 1 ms on the clock, or until there are 8 rows" in stepper.story
    assert (stepper.next_ms, stepper.instances) == (1, [None])

    stepper.step()
    assert (numbers(stepper.instances[0]["requests"]), stepper.queue) == ([1, 2], [])
    assert "took requests 1 and 2, because the oldest had waited out the delay" in stepper.story

    stepper.step()
    assert stepper.latencies_ms == {1: 4, 2: 3.75}
    assert "a latency of 3.75 ms to 4 ms, of which the batch ran for 3 ms" in stepper.story
    assert (stepper.next_ms, len(stepper.recording)) == (None, 2)
    assert "nothing will happen" in stepper.step().story


def test_batches_grow_in_the_line_while_the_instance_is_busy():
    stepper = CURVE.stepper(max_batch_size=4).send(11)
    assert numbers(stepper.instances[0]["requests"]) == [1]
    assert [numbers(batch["requests"]) for batch in stepper.line] == [[2, 3, 4, 5], [6]]
    assert numbers(stepper.queue) == [7, 8, 9, 10, 11]
    assert "until there is room in the line" in stepper.story
    assert "max_batch_size 4" in stepper.step().story
    assert len(stepper.wait(100).latencies_ms) == 11


def test_another_shape_closes_the_batch():
    stepper = CURVE.stepper(max_queue_delay_microseconds=5000).send(2).send(shape=2)
    assert "took requests 1 and 2, because the next request has another shape" in stepper.story
    assert [(r["number"], r["shape"]) for r in stepper.queue] == [(3, 2)]


@pytest.mark.parametrize(("variable_shapes", "joins"), [(False, False), (True, True)])
def test_a_batch_is_said_to_grow_only_if_a_latecomer_would_join(variable_shapes, joins):
    config = BaseConfig.plain(4, variable_shapes).changed({"max_queue_delay_microseconds": 2000})
    stepper = Stepper("toy", config, CostCurve({1: 5, 4: 5})).send(3).send().send(3).step()
    assert ("can still grow" in stepper.story, stepper.line[0]["can_grow"]) == (joins, joins)
    assert ("would not wake the batcher" in stepper.story) != joins
    assert ("sleeps until the queue holds 4 rows" in stepper.send().story) != joins
    assert numbers(stepper.step().instances[0]["requests"]) == [5, 6, 7, 8][: 3 + joins]
    assert ("because it had come free." in stepper.story) != joins


def test_bad_actions_change_nothing():
    stepper = CURVE.stepper()
    for action in (lambda: stepper.send(rows=9), lambda: stepper.send(0), lambda: stepper.wait(-1)):
        with pytest.raises(WorkbenchError, match=r"must be a (whole )?number from"):
            action()
    assert (stepper.log, stepper.now_ms) == ([], 0)


def test_the_story_explains_a_request_that_the_batcher_has_not_noticed():
    policy = batcher("max_queue_delay_microseconds: 1000", dims=1)
    policy.release(0, 0)
    for request in arrivals("0 2 4"):
        policy.arrive(request, request.queued_ns)
    sentences = why_waiting(policy, lambda requests: "".join(each.name for each in requests))
    assert "has not noticed c yet" in sentences[-1]
