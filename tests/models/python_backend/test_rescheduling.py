import os
import signal

import pytest

from tests.models.python_backend.models import (
    DECOUPLED,
    NUMBERS,
    Call,
    ask,
    eventually,
    log_of,
    number,
    serve,
)
from workbench._base.errors import CancelledError

ITERATIVE = "sequence_batching { iterative_sequence: true }\n"
# Counts down from X. From 100, it does so through the sender of the request's first iteration.
COUNTDOWN = """
    import os, time
    class TritonPythonModel:
        left, senders = {}, {}
        def execute(self, requests):
            for request in requests:
                key, x = request.correlation_id(), request.inputs()[0].as_numpy().item()
                sender = request.get_response_sender()
                if x >= 100:
                    sender = self.senders.setdefault(key, sender)
                left = self.left[key] = self.left.get(key, x) - 1
                y = os.getpid() if x < 0 else left
                time.sleep(0.01 * (x < 0))
                sender.send(pb.InferenceResponse([pb.Tensor("Y", np.int32([y]))]), int(left == 0))
                if left:
                    request.set_release_flags(pb.TRITONSERVER_REQUEST_RELEASE_RESCHEDULE)
"""
CALLER = """
    class TritonPythonModel:
        def execute(self, requests):
            call = pb.InferenceRequest(
                model_name="countdown", inputs=requests[0].inputs(), requested_output_names=["Y"]
            )
            responses = call.exec(decoupled=True)
            next(responses)
            responses.cancel()
            return [list(responses)[-1]]
"""


@pytest.fixture(scope="module", autouse=True)
def countdown(server):
    serve(server, "countdown", COUNTDOWN, NUMBERS + DECOUPLED + ITERATIVE)


@pytest.mark.parametrize("length", [3, 1500])
def test_a_request_runs_until_the_model_is_done_with_it(server, length):
    assert list(map(number, Call(server, "countdown", length).rest())) == [*range(length)][::-1]
    assert not log_of(server, "countdown")


def test_a_client_that_leaves_frees_the_only_slot(server):
    endless = Call(server, "countdown", -1)
    endless.next()
    waiting = Call(server, "countdown", 2)
    endless.request.cancelled = True
    assert list(map(number, waiting.rest())) == [1, 0]
    assert isinstance(endless.rest()[-1].error, CancelledError)


def test_a_client_that_leaves_an_ensemble_frees_the_slot_of_its_step(server):
    maps = 'input_map { key: "X" value: "X" } output_map { key: "Y" value: "Y" }'
    steps = f'ensemble_scheduling {{ step {{ model_name: "countdown" model_version: -1 {maps} }} }}'
    (server.repository / "chain/1").mkdir(parents=True)
    config = NUMBERS.replace('backend: "python"', 'platform: "ensemble"') + steps
    (server.repository / "chain/config.pbtxt").write_text(config)
    server.load("chain")
    endless = Call(server, "chain", -1)
    endless.next()
    endless.request.cancelled = True
    assert number(ask(server, "countdown", 1)) == 0
    assert isinstance(endless.rest()[-1].error, CancelledError)


def test_a_caller_can_cancel_its_decoupled_call(server):
    serve(server, "caller", CALLER)
    assert isinstance(ask(server, "caller", -1).error, CancelledError)


def test_a_crash_ends_the_request_and_frees_its_slot(server):
    endless = Call(server, "countdown", -1)
    os.kill(number(endless.next()), signal.SIGKILL)
    assert "signal 9" in str(endless.rest()[-1].error)
    assert eventually(lambda: ask(server, "countdown", 1).outputs)["Y"] == 0
    assert endless._responses.empty()


def test_a_model_that_is_not_decoupled_answers_once_and_needs_the_setting(server):
    code = """
        class TritonPythonModel:
            runs = 0
            def execute(self, requests):
                self.runs += 1
                if self.runs % 3:
                    requests[0].set_release_flags(pb.TRITONSERVER_REQUEST_RELEASE_RESCHEDULE)
                    return [None]
                return [pb.InferenceResponse([pb.Tensor("Y", np.int32([self.runs]))])]
    """
    model = serve(server, "thrice", code)
    assert "add sequence_batching { iterative_sequence: true }" in str(
        ask(server, "thrice", 0).error
    )
    model.apply(NUMBERS + ITERATIVE)
    assert model.infer([0])["Y"] == 3


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_a_request_that_is_ended_between_iterations_costs_no_instance(server, protocol):
    code = """
        import time
        class TritonPythonModel:
            parked = None
            def execute(self, requests):
                for request in requests:
                    sender, x = request.get_response_sender(), request.inputs()[0].as_numpy()
                    if x == 1:
                        self.parked = sender
                    elif self.parked:
                        self.parked = self.parked.send(flags=1)
                        time.sleep(0.05)  # for that to reach the client before the next iteration
                    sender.send(pb.InferenceResponse([pb.Tensor("Y", x)]), int(x[0] == 0))
                    if x:
                        request.set_release_flags(pb.TRITONSERVER_REQUEST_RELEASE_RESCHEDULE)
    """
    slots = "sequence_batching { iterative_sequence: true oldest { max_candidate_sequences: 2 } }"
    model = serve(server, f"parks_{protocol}", code, NUMBERS + DECOUPLED + slots)
    with model.stream([1], protocol=protocol) as parked:
        next(parked)
        assert [each["Y"] for each in model.stream([0], protocol=protocol)] == [0]
        list(parked)
    assert number(ask(server, model.name, 0)) == 0
