"""Iterative sequences, which are continuous batching, on a virtual clock."""

from dataclasses import dataclass
from string import ascii_lowercase

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.server.scheduling.clock import MS, play
from tests.server.scheduling.test_sequences import Step, sequencer

STRATEGIES = ["direct {}", "oldest { max_candidate_sequences: 2 }"]


@dataclass(eq=False)
class Prompt(Step):
    length: int = 1
    leaves_ms: int | None = None


def prompts(text):
    """`ms:iterations[:ms at which the client leaves]`, named a, b, c..."""
    fields = [[int(number) for number in word.split(":")] for word in text.split()]
    return [
        Prompt(name, ms * MS, length=length, leaves_ms=leaves[0] if leaves else None)
        for name, (ms, length, *leaves) in zip(ascii_lowercase, fields, strict=False)
    ]


def generate(block, sent, size=2, instances=1, run_ms=100):
    """The outcome, and each iteration's request, instance, slot and start flag."""
    seen = []

    def iterate(batch):
        for each in batch.requests:
            each.rescheduled = each.iteration + 1 < each.length
            seen.append((each, batch.instance, each.slot, each.sequence_start))
        for each in sent:
            ends_ms = batch.started_ns / MS + run_ms
            each.cancelled = each.leaves_ms is not None and each.leaves_ms <= ends_ms
        return run_ms

    policy = sequencer(f"iterative_sequence: true {block}", size)
    return play(policy, sent, iterate, instances), seen


@pytest.mark.parametrize("block", STRATEGIES)
def test_a_request_joins_at_the_next_iteration_and_leaves_when_it_is_done(block):
    outcome, _ = generate(block, prompts("0:5 50:1 60:2"))
    assert outcome.timeline == "a@0 ba@100 ca@200 ca@300 a@400"


@pytest.mark.parametrize("block", STRATEGIES)
def test_a_client_that_leaves_frees_its_slot_for_the_next_iteration(block):
    outcome, _ = generate(block, prompts("0:9:250 10:3 20:9:50 30:1"))
    assert outcome.timeline == "a@0 ba@100 ba@200 bd@300"
    assert [(name, ms) for name, ms, _ in outcome.refusals] == [("a", 300), ("c", 300)]


def test_a_request_without_an_id_gets_one_and_a_client_may_give_its_own():
    sent = prompts("0:2 0:2 0:2 0:2")
    sent[1].sequence_id, sent[1].sequence_start = 70, True
    sent[3].sequence_id = 80
    outcome, _ = generate("", sent)
    assert [each.sequence_id for each in sent] == [1, 70, 2, 80]
    assert [name for name, _, text in outcome.refusals if "START flag" in text] == ["d"]


def test_a_rescheduled_request_waits_out_the_queue_delay_afresh():
    block = "oldest { max_candidate_sequences: 2 max_queue_delay_microseconds: 30000 }"
    assert generate(block, prompts("0:2"))[0].timeline == "a@30 a@160"


def test_thousands_of_clients_may_leave_the_backlog_together():
    left = [Prompt("x", MS, leaves_ms=2) for _ in range(5000)]
    outcome, _ = generate("", [*prompts("0:1"), *left, Prompt("z", MS)], size=1)
    assert outcome.timeline == "a@0 z@100"


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    st.lists(st.tuples(st.integers(0, 300), st.integers(1, 6)), max_size=12),
    st.sampled_from([*STRATEGIES, "oldest { max_candidate_sequences: 3 }"]),
    st.integers(1, 2),
)
def test_each_request_runs_its_iterations_in_one_slot(script, block, instances):
    sent = prompts(" ".join(f"{ms}:{length}" for ms, length in sorted(script)))
    _, seen = generate(block, sent, instances=instances)
    for request in sent:
        own = [rest for each, *rest in seen if each is request]
        assert [start for *_, start in own] == [True] + [False] * (request.length - 1)
        assert len({(instance, slot) for instance, slot, _ in own}) == 1
