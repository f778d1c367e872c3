import asyncio
import json
import multiprocessing
import threading
import time

import c_python_backend_utils as c
import numpy as np
import triton_python_backend_utils as pb

AT_IMPORT = dir(pb)


def call(model="pair", **options):
    ones = np.ones((1, 2), np.int32)
    given = {"inputs": [pb.Tensor("a", ones), pb.Tensor("b", ones)], "requested_output_names": []}
    return pb.InferenceRequest(model_name=model, **given | options)


def count(n):
    return call("count", inputs=[pb.Tensor("n", np.int32([n]))])


def shown(value):
    """In a form that does not depend on NumPy's version or on an object's address."""
    if isinstance(value, pb.InferenceResponse):
        return "error" if value.has_error() else shown(value.output_tensors())
    if isinstance(value, pb.Tensor):
        return [value.name(), shown(value.as_numpy())]
    if isinstance(value, np.ndarray):
        return [str(value.dtype), value.tolist()]
    if isinstance(value, set):
        return sorted(value)
    return list(map(shown, value)) if isinstance(value, list | tuple) else value


def attempt(function):
    try:
        return repr(shown(function()))
    except Exception as error:
        return type(error).__name__


def in_child(function):
    forking = multiprocessing.get_context("fork")
    results = forking.SimpleQueue()
    child = forking.Process(target=lambda: results.put(attempt(function)))
    child.start()
    child.join(10)
    child.kill()
    return "no answer" if results.empty() else results.get()


class TritonPythonModel:
    """Evaluates the parameter `code`. It answers with a response as it is, and else with text."""

    def initialize(self, args):
        self.early = attempt(lambda: call().exec())
        self.early_async = attempt(lambda: call().async_exec())
        self.args = args
        self.family = pb.MetricFamily("probes", "", pb.MetricFamily.GAUGE)
        self.gauge = self.family.Metric({"k": "v"})

    def execute(self, requests):
        [request] = requests
        names = globals() | {"self": self, "request": request, "x": np.int32([1, 2])}
        names |= {"t": pb.Tensor("t", names["x"]), "modules": (asyncio, threading, time, c)}
        parameters = json.loads(request.parameters())
        if "answer" in parameters:
            return eval(parameters["answer"], names)
        text = attempt(lambda: eval(parameters["code"], names))
        return [pb.InferenceResponse([pb.Tensor("text", np.array([text], object))])]
