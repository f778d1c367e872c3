"""Writes small Python models, and sends them requests without a network in between."""

import queue
import textwrap
import time

import numpy as np
import psutil

from workbench._triton.messages import InferRequest

HEADER = "import numpy as np\nimport triton_python_backend_utils as pb\n"
# X and Y are one number each.
NUMBERS = """
backend: "python"
input { name: "X" data_type: TYPE_INT32 dims: 1 }
output { name: "Y" data_type: TYPE_INT32 dims: 1 }
"""
DECOUPLED = "model_transaction_policy { decoupled: true }\n"


def write(repository, name, code, config=NUMBERS, **helpers):
    version = repository / name / "1"
    version.mkdir(parents=True, exist_ok=True)
    if config is not None:
        (version.parent / "config.pbtxt").write_text(config)
    for module, text in {"model": HEADER + textwrap.dedent(code), **helpers}.items():
        (version / f"{module}.py").write_text(text)
    return version / "model.py"


def serve(server, name, code, config=NUMBERS, **helpers):
    write(server.repository, name, code, config, **helpers)
    return server.load(name)


def place(server, name, text):
    """FILE:LINE of the line in the model that holds this text."""
    file = server.repository / name / "1" / "model.py"
    (number,) = [n for n, line in enumerate(file.read_text().splitlines(), 1) if text in line]
    return f"{file}:{number}"


class Call:
    def __init__(self, server, model, x, **fields):
        inputs = x if isinstance(x, dict) else {"X": np.array(x, np.int32, ndmin=1)}
        self.request = InferRequest(model, None, inputs, streaming=True, **fields)
        self._responses = queue.SimpleQueue()
        self.request.respond = self._responses.put
        server._core._runtime.submit(self.request)

    def next(self):
        return self._responses.get(timeout=30)

    def rest(self):
        responses = [self.next()]
        while not responses[-1].final:
            responses.append(self.next())
        return responses


def ask(server, model, x, **fields):
    return Call(server, model, x, **fields).next()


def number(response):
    assert response.error is None
    return response.outputs["Y"].item()


def log_of(server, name):
    return [line.text for line in server._core._runtime.backends.python.log(name).lines()]


def eventually(condition):
    deadline = time.monotonic() + 30
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return value


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
