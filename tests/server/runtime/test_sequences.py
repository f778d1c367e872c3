import numpy as np
import pytest

from tests.server.runtime.models import submit, write_onnx
from workbench._base.errors import RequestError

RUNNING_SUM = """g (int32[N, 1] x, int32[N, 1] before, int32[N, 1] start, int64[N, 1] id)
    => (int32[N, 1] total, int32[N, 1] after, int32[N, 1] began, int64[N, 1] who)
    { total = Add(x, before)  after = Identity(total)  began = Identity(start)
      who = Identity(id) }"""
CONFIG = """max_batch_size: 2
    input {{ name: "x" data_type: TYPE_INT32 dims: [1] }}
    output {{ name: "total" data_type: TYPE_INT32 dims: [1] }}
    output {{ name: "began" data_type: TYPE_INT32 dims: [1] }}
    output {{ name: "who" data_type: TYPE_INT64 dims: [1] }}
    sequence_batching {{
      {strategy}
      max_sequence_idle_microseconds: 600000000
      control_input {{ name: "start" control {{ kind: CONTROL_SEQUENCE_START int32_false_true: [5, 7] }} }}
      control_input {{ name: "id" control {{ kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_INT64 }} }}
      state {{ input_name: "before" output_name: "after" data_type: TYPE_INT32 dims: [1]
               initial_state {{ name: "hundred" data_type: TYPE_INT32 dims: [1] data_file: "s" }} }}
    }}"""  # noqa: E501


@pytest.fixture(params=["direct {}", "oldest { max_candidate_sequences: 2 }"])
def send(server, request):
    write_onnx(server.repository, "sum", RUNNING_SUM, CONFIG.format(strategy=request.param))
    (server.repository / "sum/initial_state").mkdir()
    (server.repository / "sum/initial_state/s").write_bytes(np.int32([100]).tobytes())
    server.load("sum")

    def send(sequence, value, start=False, end=False):
        parameters = {"sequence_id": sequence, "sequence_start": start, "sequence_end": end}
        return submit(server, "sum", {"x": np.int32([[value]])}, parameters=parameters)

    return send


def test_interleaved_sequences_keep_their_own_state(send):
    futures = {
        sequence: [send(sequence, sequence * n, n == 1, n == 3) for n in (1, 2, 3)]
        for sequence in range(1, 9)
    }
    for sequence, steps in futures.items():
        answers = [step.result(20) for step in steps]
        assert [a["total"].item() for a in answers] == [100 + sequence * n for n in (1, 3, 6)]
        assert [a["began"].item() for a in answers] == [7, 5, 5]
        assert {a["who"].item() for a in answers} == {sequence}
        assert set(answers[0]) == {"total", "began", "who"}


def test_a_new_start_resets_the_state(send):
    steps = [send(1, 1, start=True), send(1, 1), send(1, 1, start=True)]
    assert [step.result(20)["total"].item() for step in steps] == [101, 102, 101]


def test_mistakes_are_named(send):
    with pytest.raises(RequestError, match="START flag"):
        send(1, 1).result(20)
    with pytest.raises(RequestError, match="does not fit the control input 'id'"):
        send("text", 1, start=True)


def test_unloading_answers_sequences_that_wait_for_a_slot(server, send):
    futures = [send(sequence, 1, start=True) for sequence in range(1, 9)]
    server.unload("sum")
    assert [future.result(0)["total"].item() for future in futures] == [101] * 8
