"""Configs and versions change under load, and each request gets one answer: its own."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import numpy as np
import pytest

from tests.server.protocol.rig import eventually
from tests.server.runtime.models import scaling, write_onnx
from workbench._triton.messages import InferRequest


@pytest.mark.parametrize("swaps", [12, pytest.param(100, marks=pytest.mark.slow)])
def test_swaps_under_load(server, swaps):
    write_onnx(server.repository, "scale", scaling(1), "max_batch_size: 8\n")
    model = server.load("scale")
    finished, numbers, answered = threading.Event(), count(1), Counter()
    sent, replies = [], []  # by the client that uses no socket, and so would see a second answer

    def client(protocol):
        while not finished.is_set():
            number = next(numbers)
            result = model.infer([[number, 1]], protocol=protocol)
            # Version n multiplies by n, so a reply also shows which version made it.
            assert result["y"].tolist() == [[number * result.version, result.version]]
            answered[protocol] += 1

    def bursts():
        while not finished.is_set():
            for _ in range(20):
                x = np.array([[next(numbers), 1]], np.float32)
                sent.append(request := InferRequest("scale", None, {"x": x}))
                request.respond = lambda reply, request=request: replies.append((request, reply))
                server._core._runtime.submit(request)
            eventually(lambda: len(replies) >= len(sent))

    def change(turn):
        if turn % 3 == 0:
            write_onnx(server.repository, "scale", scaling(turn + 2), None, version=turn + 2)
            server.load("scale")
        elif turn % 3 == 1:
            model.configure(max_queue_delay_microseconds=turn * 10, instance_count=turn % 4 + 1)
        else:  # more than batching, so the instances are replaced
            model.apply(model.config_text + f'metric_tags {{ key: "turn{turn}" value: "x" }}\n')

    with ThreadPoolExecutor(5) as pool:
        clients = [pool.submit(bursts), *(pool.submit(client, p) for p in ("http", "grpc") * 2)]
        try:
            for turn in range(swaps):
                before = len(replies)
                change(turn)
                eventually(lambda before=before: len(replies) > before or clients[0].done())
            eventually(lambda: len(answered) == 2 or any(each.done() for each in clients))
        finally:
            finished.set()
    for each in clients:
        each.result()
    server.stop()
    assert Counter(request for request, _ in replies) == Counter(sent)
    for request, reply in replies:
        assert np.array_equal(reply.outputs["y"], request.inputs["x"] * request.version)
    assert len({request.version for request in sent}) > 1
