"""Small models, and a way to hold requests in the server without a socket."""

import threading
import time
from concurrent.futures import Future

import numpy as np
import onnx.parser

from workbench._triton.messages import InferRequest

ROW = np.zeros((1, 2), np.float32)


def write_onnx(repository, name, graph, config="", version=1):
    """`graph` is in ONNX's text syntax."""
    folder = repository / name / str(version)
    folder.mkdir(parents=True, exist_ok=True)
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> {graph}')
    onnx.save(model, folder / "model.onnx")
    if config is not None:
        (folder.parent / "config.pbtxt").write_text(config)


def scaling(factor):
    return f"g (float[N, 2] x) => (float[N, 2] y) <float k = {{{factor}}}> {{ y = Mul(x, k) }}"


def submit(server, model, inputs, **fields):
    """Queue a request now; the future gives its outputs or raises its error."""
    future = Future()
    request = InferRequest(model, None, dict(inputs), received_ns=time.perf_counter_ns(), **fields)
    request.respond = lambda response: (
        future.set_exception(response.error)
        if response.error
        else future.set_result(response.outputs)
    )
    server._core._runtime.submit(request)
    future.request = request
    return future


class Gate:
    """A function model that stays in its batch until it is opened."""

    def __init__(self, server, name="gate"):
        self.batches = []
        self.opened = threading.Event()
        self.entered = threading.Semaphore(0)
        self.model = None
        self.model = server.add(name, self._call, example=ROW)
        # With a delay, the batches would depend on how fast the test sends.
        self.model.configure(max_batch_size=32, max_queue_delay_microseconds=0)

    def _call(self, x):
        if self.model:
            self.batches.append(x[:, 0].tolist())
            self.entered.release()
            assert self.opened.wait(20)
        return x

    def wait_until_entered(self):
        assert self.entered.acquire(timeout=20)


def row(value):
    return {"x": np.full((1, 2), value, np.float32)}


def with_batching(model, block):
    """Apply the model's config with another dynamic_batching block."""
    from workbench._triton.config import set_field

    text = set_field(model.config_text, "dynamic_batching", None)
    return model.apply(f"{text}\n{block}\n")
