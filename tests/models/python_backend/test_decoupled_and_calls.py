"""Models that send many responses, and models that call other models."""

import json
import threading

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
    write,
)
from workbench._base.errors import ModelError

STREAMER = """
import os, threading, time
FINAL = pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL
def y(value, dtype=np.int32):
    return pb.InferenceResponse([pb.Tensor("Y", np.array([value], dtype))])

class TritonPythonModel:
    def execute(self, requests):
        (request,) = requests
        x = request.inputs()[0].as_numpy().item()
        return getattr(self, request.request_id() or "count")(request.get_response_sender(), x)
    def count(self, sender, x):
        for n in range(x):
            sender.send(y(n))
        sender.send(flags=FINAL)
    def later(self, sender, x):
        def run():
            sender.send(y(-1))
            while not os.path.exists(pb.get_model_dir() + "/../go") and not sender.is_cancelled():
                time.sleep(0.01)
            sender.send(y(sender.is_cancelled()), FINAL)
        threading.Thread(target=run).start()
    def forget(self, sender, x):
        for n in range(x):
            sender.send(y(n))
    def fail(self, sender, x):
        sender.send(y(0))
        raise ValueError("halfway")
    def give(self, sender, x):
        return [y(0)]
    def finalize(self):
        print("finalized")
"""


@pytest.fixture(scope="module")
def stream(server):
    serve(server, "streamer", STREAMER, NUMBERS + DECOUPLED)
    return lambda how, x=0: Call(server, "streamer", x, id=how)


def told(call):
    return [r.error or (number(r) if r.outputs else None) for r in call.rest()]


@pytest.mark.parametrize("count", [0, 1, 300])
def test_responses_arrive_in_order_and_then_the_flag(stream, count):
    assert told(stream("count", count)) == [*range(count), None]


def test_a_thread_sends_after_execute_and_sees_the_client_leave(stream):
    call = stream("later")
    assert number(call.next()) == -1
    assert told(stream("count", 1)) == [0, None]  # the instance is free meanwhile
    call.request.cancelled = True
    assert told(call) == [1]


def test_a_forgotten_flag_does_not_leave_the_client_waiting(server, stream):
    assert told(stream("forget", 2)) == [0, 1, None]
    assert "without ending it" in log_of(server, "streamer")[-1]
    (error,) = told(stream("forget", 0))
    assert isinstance(error, ModelError)


@pytest.mark.parametrize(
    ("how", "before", "words"),
    [("fail", [0], "ValueError: halfway"), ("give", [], "return None")],
)
def test_a_mistake_ends_the_stream_once(stream, how, before, words):
    call = stream(how)
    *responses, error = told(call)
    assert responses == before
    assert words in str(error)
    assert told(stream("count", 0)) == [None]
    assert call._responses.empty()


def test_an_unload_waits_for_responses_from_threads(server):
    serve(server, "draining", STREAMER, NUMBERS + DECOUPLED)
    call = Call(server, "draining", 0, id="later")
    assert number(call.next()) == -1
    unloading = threading.Thread(target=server.unload, args=["draining"])
    unloading.start()
    unloading.join(0.3)
    assert unloading.is_alive()
    (server.repository / "draining" / "go").touch()
    unloading.join()
    assert told(call) == [0]
    assert log_of(server, "draining")[-1] == "finalized"


RENDEZVOUS = """
import asyncio
class TritonPythonModel:
    def initialize(self, args):
        self.second = asyncio.Event()
    async def execute(self, requests):
        x = requests[0].inputs()[0].as_numpy()
        if x == 2:
            self.second.set()
        await self.second.wait()
        response = pb.InferenceResponse([pb.Tensor("Y", np.array([6 // x.item()], np.int32))])
        requests[0].get_response_sender().send(response, pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""


def test_async_decoupled_batches_overlap(server):
    serve(server, "rendezvous", RENDEZVOUS, NUMBERS + DECOUPLED)
    first, failing, second = [Call(server, "rendezvous", x) for x in (1, 0, 2)]
    assert (told(first), told(second)) == ([6], [3])
    assert "ZeroDivisionError" in str(failing.next().error)
    assert any("ZeroDivisionError" in line for line in log_of(server, "rendezvous"))


DOUBLER = """
class TritonPythonModel:
    def execute(self, requests):
        x = pb.Tensor.from_dlpack("X", requests[0].inputs()[0].to_dlpack())
        return [pb.InferenceResponse([pb.Tensor.from_dlpack("Y", np.from_dlpack(x) * 2)])]
"""
CALLER = """
import asyncio, inspect, json, multiprocessing
from concurrent.futures import ThreadPoolExecutor
def to(model, x, dtype=np.int32, **more):
    more["inputs"] = [pb.Tensor("X", np.array([x], dtype))]
    return pb.InferenceRequest(model_name=model, requested_output_names=["Y"], **more)
def read(response):
    if response.has_error():
        return f"{response.error().code().name}: {response.error().message()}"
    y = pb.get_output_tensor_by_name(response, "Y")
    return y and y.as_numpy().item()
async def gathered():
    return map(read, await asyncio.gather(*[to("doubler", x).async_exec() for x in (1, 2, 3)]))
async def streamed():
    return map(read, await to("streamer", 2).async_exec(decoupled=True))
def forked(x):
    return read(to("doubler", x).exec())
def pooled():
    with multiprocessing.get_context("fork").Pool(2) as pool:
        return pool.map(forked, range(6))
async def answer_later(sender):
    await asyncio.sleep(0.05)
    sender.send(pb.InferenceResponse([pb.Tensor("Y", np.int32([0]))], parameters={"": "7"}), 1)
def twice(responses):
    return [list(map(read, responses)) for _ in range(2)]
def threaded():
    return ThreadPoolExecutor(8).map(lambda x: read(to("doubler", x).exec()), range(50))

class TritonPythonModel:
    async def execute(self, requests):
        if requests[0].request_id() == "later":
            self.task = asyncio.create_task(answer_later(requests[0].get_response_sender()))
            return None
        result = eval(requests[0].request_id())
        result = await result if inspect.iscoroutine(result) else result
        text = json.dumps(result, default=list)
        return [pb.InferenceResponse([pb.Tensor("Y", np.int32([0]))], parameters={"": text})]
"""


@pytest.fixture(scope="module")
def run(server, stream):
    serve(server, "doubler", DOUBLER)
    serve(server, "caller", CALLER)

    def run(code):
        response = ask(server, "caller", 0, id=code)
        return str(response.error) if response.error else json.loads(response.parameters[""])

    return run


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("read(to('doubler', 4, model_version=1).exec())", 8),
        ("gathered()", [2, 4, 6]),
        ("threaded()", list(range(0, 100, 2))),
        ("map(read, to('streamer', 3).exec(decoupled=True))", [0, 1, 2, None]),
        ("map(read, to('doubler', 3).exec(decoupled=True))", [6]),
        ("streamed()", [0, 1, None]),
        ("twice(to('streamer', 1).exec(decoupled=True))", [[0, None], [0, None]]),
        ("read(to(b'doubler', 4).exec())", 8),
        ("pooled()", [0, 2, 4, 6, 8, 10]),
        ("later", 7),
    ],
)
def test_calls_to_other_models(run, code, expected):
    assert run(code) == expected


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        ("'absent', 1", "NOT_FOUND", "Model 'absent' is not ready"),
        ("'doubler', 1, model_version=2", "NOT_FOUND", "version"),
        ("'doubler', 1, np.int64", "INVALID_ARG", "inference input 'X' data-type"),
        ("'streamer', 1", "INVALID_ARG", "use exec(decoupled=True)"),
    ],
)
def test_a_failed_call_is_a_response_with_an_error(run, arguments, code, words):
    said = run(f"read(to({arguments}).exec())")
    assert said.startswith(code)
    assert words in said


def test_a_model_loads_and_unloads_another(server, run):
    write(server.repository, "spare", DOUBLER)
    assert run("pb.is_model_ready('spare')") is False
    assert run("[pb.load_model('spare'), pb.is_model_ready('spare', '1')]") == [None, True]
    assert run("[pb.unload_model('spare'), pb.is_model_ready('spare')]") == [None, False]
    assert "TritonModelException: there is no model 'absent'" in run("pb.load_model('absent')")
    eventually(lambda: server["spare"].state == "UNAVAILABLE")
