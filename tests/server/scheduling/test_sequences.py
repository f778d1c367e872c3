from dataclasses import dataclass

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.server.scheduling.clock import MS, Arrival, play
from workbench._server.scheduling import SequenceBatcher
from workbench._triton.config import parse


@dataclass(eq=False)
class Step(Arrival):
    sequence_id: int = 0
    sequence_start: bool = False
    sequence_end: bool = False
    slot: int = -1
    cancelled: bool = False
    rescheduled: bool = False
    iteration: int = 0


def steps(text):
    """`[a1@0` is step 1 of sequence a, at 0 ms, with the start flag; `]` is the end flag."""
    made = []
    for word in text.split():
        name, ms = word.strip("[]").split("@")
        made.append(Step(name, int(ms) * MS, sequence_id=ord(name[0])))
        made[-1].sequence_start, made[-1].sequence_end = "[" in word, "]" in word
    return made


def sequencer(block="", size=2):
    return SequenceBatcher(parse(f"name: 'm' max_batch_size: {size} sequence_batching {{{block}}}"))


def test_a_batch_holds_one_step_of_each_sequence():
    outcome = play(sequencer(), steps("[a1@0 a2@10 a3@20] [b1@30 b2@40]"), 100)
    assert outcome.timeline == "a1@0 b1a2@100 b2a3@200"


def test_a_further_sequence_waits_for_a_slot():
    outcome = play(sequencer(), steps("[a1@0 [b1@10 [c1@20 b2@300]"), 0)
    assert outcome.timeline == "a1@0 b1@10 b2@300 c1@300"
    assert outcome.batches[-1].requests[0].slot == 1


def test_an_idle_sequence_loses_its_slot_and_needs_a_new_start():
    policy = sequencer("max_sequence_idle_microseconds: 200000", size=1)
    outcome = play(policy, steps("[a1@0 [b1@10] a2@500 [a3@600]"), 0)
    assert outcome.timeline == "a1@0 b1@200 a3@600"
    assert [name for name, _, _ in outcome.refusals] == ["a2"]
    assert "must specify the START flag" in outcome.refusals[0][2]


def test_sequences_spread_over_the_instances():
    outcome = play(sequencer(), steps("[a1@0 [b1@1 [c1@2"), 0, instances=2)
    assert [(b.instance, b.requests[0].slot) for b in outcome.batches] == [(0, 0), (1, 0), (0, 1)]


def test_oldest_seats_more_sequences_than_a_batch_holds():
    block = "oldest { max_candidate_sequences: 3 max_queue_delay_microseconds: 50000 }"
    outcome = play(sequencer(block), steps("[a1@0 [b1@10 [c1@20 [d1@30 c2@100]"), 0)
    assert outcome.timeline == "a1b1@10 c1@70 c2@150 d1@150"


def test_direct_waits_for_its_minimum_utilisation():
    block = "direct { minimum_slot_utilization: 0.5 max_queue_delay_microseconds: 100000 }"
    assert play(sequencer(block, 4), steps("[a1@0 [b1@40 a2@60"), 0).timeline == "a1b1@40 a2@160"


def test_a_step_without_an_id_or_with_several_rows_is_refused():
    sent = steps("[a1@0 [b1@0")
    sent[0].sequence_id, sent[1].rows = 0, 2
    first, second = (message for _, _, message in play(sequencer(), sent, 0).refusals)
    assert "non-zero or non-empty correlation ID" in first
    assert "batch-size 1" in second


@settings(derandomize=True, max_examples=150, deadline=None)
@given(
    st.lists(st.tuples(st.sampled_from("abcde"), st.integers(0, 30), st.booleans()), max_size=30),
    st.sampled_from(
        ["", "oldest { max_candidate_sequences: 3 max_queue_delay_microseconds: 9000 }"]
    ),
    st.integers(1, 2),
)
def test_steps_run_once_in_order_and_a_sequence_never_moves(script, block, instances):
    sent, now, runs, count = [], 0, {}, 0
    for letter, gap, ends in script:
        now += gap
        starts = letter not in runs
        count += starts
        run = runs.setdefault(letter, count)
        sent += steps(f"{'[' * starts}{letter}{run}@{now}{']' * ends}")
        if ends:
            del runs[letter]
    outcome = play(sequencer(block), sent, 7, instances)
    assert not outcome.refusals
    for name in {step.name for step in sent}:
        ran = [(b, step) for b in outcome.batches for step in b.requests if step.name == name]
        assert [step for _, step in ran] == [step for step in sent if step.name == name]
        assert len({(batch.instance, step.slot) for batch, step in ran}) == 1
        assert len({id(batch) for batch, _ in ran}) == len(ran)
