"""Arrival patterns whose batches were recorded on Triton 2.51."""

import pytest

from tests.server.scheduling.clock import MS, arrivals, batcher, play
from workbench._server.scheduling import Reason


def delay(ms):
    return f"max_queue_delay_microseconds: {int(ms * 1000)} "


def preferred(*sizes):
    return f"preferred_batch_size: {list(sizes)} "


def every(step, count, start=0):
    return " ".join(str(start + step * index) for index in range(count))


def queue(policy):
    return f"default_queue_policy {{ {policy} }} "


SCENARIOS = {
    "1 no batching": (None, 200, "0 50 100", "a@0 b@200 c@400"),
    "2 no delay": ("", 400, "0 100 200 300 500", "a@0 bcd@400 e@800"),
    "3 delay": (delay(300), 0, "0 100 200 400", "abc@300 d@700"),
    "4 full": (delay(1000), 0, every(50, 9), "abcdefgh@350 i@1400"),
    "5 first preferred size": (preferred(4, 8) + delay(600), 0, every(50, 6), "abcd@150 ef@800"),
    "6 open batch grows": (
        preferred(4, 8) + delay(100),
        800,
        "0 " + every(50, 6, 200),
        "a@100 bcdefg@900",
    ),
    "7 sealed without delay": (
        preferred(4, 8),
        800,
        "0 " + every(50, 6, 200),
        "a@0 bcde@800 fg@1600",
    ),
    "8 merge": (preferred(2) + delay(100), 800, every(50, 9), "ab@50 cdefg@850 hi@1650"),
    "9 no prefetch": (
        preferred(2) + delay(100) + queue("max_queue_size: 100"),
        800,
        every(50, 9),
        "ab@50 cdefghi@850",
    ),
    "10 rows": (delay(500), 0, "0:3 100:3 200:3 300", "ab@200 cd@700"),
    "11 past preferred": (preferred(4) + delay(500), 0, "0:3 100:3 800:6", "a@100 b@600 c@800"),
}


@pytest.mark.parametrize("dims", [1, -1])
@pytest.mark.parametrize("name", SCENARIOS)
def test_recorded_scenario(name, dims):
    block, run_ms, sent, expected = SCENARIOS[name]
    assert play(batcher(block, dims=dims), arrivals(sent), run_ms).timeline == expected


def test_12_unequal_shapes_split_batches():
    outcome = play(batcher(delay(500)), arrivals("0:1:2 100:1:2 200:1:3 300:1:2"), 0)
    assert outcome.timeline == "ab@200 c@300 d@800"
    assert [b.reason for b in outcome.batches] == [Reason.SHAPES, Reason.SHAPES, Reason.DELAY]


def test_13_two_instances():
    outcome = play(batcher(""), arrivals("0 100 200 300"), 400, instances=2)
    assert outcome.timeline == "a@0 b@100 cd@400"
    assert [batch.instance for batch in outcome.batches] == [0, 1, 0]


def test_14_full_queue_refuses_on_arrival():
    outcome = play(batcher(queue("max_queue_size: 2")), arrivals(every(50, 5)), 400)
    assert outcome.timeline == "a@0 bc@400"
    assert [(name, ms) for name, ms, _ in outcome.refusals] == [("d", 150), ("e", 200)]


def test_15_priorities():
    policy = batcher("priority_levels: 2 default_priority_level: 2", max_batch_size=2)
    assert play(policy, arrivals("0 100 150 200:1:1:1 250:1:1:9"), 400).groups == "a db ce"


def test_16_expired_requests_go_to_the_back():
    block = queue("default_timeout_microseconds: 200000 timeout_action: DELAY")
    outcome = play(batcher(block, max_batch_size=2), arrivals("0 50 300 350"), 400)
    assert outcome.timeline == "a@0 cd@400 b@800"


@pytest.mark.parametrize("dims", [1, -1])
@pytest.mark.parametrize(("delay_ms", "sizes"), [(0.1, [1, 10, 10]), (0, [1, 4, 8, 8])])
def test_17_the_mnist_settings(delay_ms, sizes, dims):
    policy = batcher(preferred(4, 8) + delay(delay_ms), max_batch_size=32, dims=dims)
    sent = arrivals("0 " + every(50, 20, 100))
    outcome = play(policy, sent, lambda batch: 1300 if batch.requests[0].name == "a" else 0)
    assert [batch.rows for batch in outcome.batches] == sizes


@pytest.mark.parametrize(
    ("block", "run_ms", "sent", "expected"),
    [
        (
            preferred(2) + delay(650),
            825,
            "0:3 100 200 400 500:3:2 600 800 1000:2 1100 1200:2 1300 1400",
            "a bcd e fg hijkl",
        ),
        (
            preferred(3) + delay(650),
            825,
            "0:2 100 200 300 400 700:3:2 800:1:2 1000 1200:2 1300:3 1400 1500",
            "ab cde fg hij kl",
        ),
        (
            preferred(4, 8) + delay(0.1),
            825,
            "0:3 100:2 200:2 500 600 900:2 1000:3 1100:2 1200 1300:2:2 1400:1:2 1500:2",
            "a bcde fghi j k l",
        ),
    ],
)
def test_corners_of_sealing_and_merging(block, run_ms, sent, expected):
    assert play(batcher(block), arrivals(sent), run_ms).groups == expected


@pytest.mark.parametrize(
    ("first_run_ms", "expected"), [(425, "a b cdefgh ij kl"), (500, "a b cdefgh ijkl")]
)
def test_triton_gives_either_outcome_by_whether_it_notices_a_free_instance(first_run_ms, expected):
    # With a queue limit, Triton often sleeps through the end of `a` at 625 ms and is woken by the
    # arrival at 700. We always notice; told of it as late as Triton is, we form the same batches.
    policy = batcher(preferred(2) + delay(650) + queue("max_queue_size: 50"))
    sent = arrivals("100 200:3 300 400:2 500 600 700:2 800 900 1100 1200:3 1400")
    outcome = play(policy, sent, lambda b: first_run_ms if b.requests[0].name == "a" else 425)
    assert outcome.groups == expected


def test_a_timeout_refuses_on_time_behind_a_busy_instance():
    block = queue("default_timeout_microseconds: 100000 allow_timeout_override: true")
    sent = arrivals("0 10 20 30")
    sent[2].timeout_ns = 5 * MS
    sent[3].timeout_ns = 900 * MS  # cannot lengthen the default
    outcome = play(batcher(block), sent, 400)
    assert [(name, ms) for name, ms, _ in outcome.refusals] == [("c", 25), ("b", 110), ("d", 130)]
    assert "Request timeout expired" in outcome.refusals[0][2]


def test_a_requests_timeout_is_ignored_without_a_default():
    sent = arrivals("0 10")
    sent[1].timeout_ns = MS
    assert play(batcher(queue("allow_timeout_override: true")), sent, 400).groups == "a b"


def test_a_model_that_cannot_batch_does_not_wait():
    assert play(batcher(delay(500), max_batch_size=0), arrivals("0 1"), 0).timeline == "a@0 b@1"


@pytest.mark.parametrize(
    ("block", "run_ms", "sent", "reasons"),
    [
        (None, 0, "0", [Reason.UNBATCHED]),
        ("", 400, "0 100 200", [Reason.NO_DELAY, Reason.INSTANCE_FREE]),
        (delay(1000), 0, every(50, 9), [Reason.FULL, Reason.DELAY]),
        (preferred(4, 8) + delay(600), 0, every(50, 4), [Reason.PREFERRED]),
    ],
)
def test_each_batch_says_why_it_left(block, run_ms, sent, reasons):
    outcome = play(batcher(block), arrivals(sent), run_ms)
    assert [batch.reason for batch in outcome.batches] == reasons
