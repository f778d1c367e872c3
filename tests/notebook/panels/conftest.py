import queue
import time

import pytest
from onnx import TensorProto, helper, save

import workbench as wb

CONFIG = """backend: "onnxruntime"
max_batch_size: 8  # <i>kept</i>
dynamic_batching { max_queue_delay_microseconds: 100 }
"""


@pytest.fixture
def server(tmp_path):
    """Serves `echo`, an ONNX model that gives back its three numbers."""
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [None, 3]) for name in "xy")
    graph = helper.make_graph([helper.make_node("Identity", ["x"], ["y"])], "echo", [x], [y])
    model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)])
    folder = tmp_path / "my models" / "echo"
    (folder / "1").mkdir(parents=True)
    save(model, folder / "1" / "model.onnx")
    (folder / "config.pbtxt").write_text(CONFIG)
    server = wb.serve(folder.parent, http_port=0, grpc_port=0, metrics_port=0)
    yield server
    server.stop()


@pytest.fixture
def call():
    """Runs a panel's action as its page does, and gives the reply."""

    def call(panel, action, *buffers, **arguments):
        replies = queue.Queue()
        panel.send = replies.put
        panel._handle_custom_msg({"id": 1, "action": action, "arguments": arguments}, buffers)
        return replies.get(timeout=60)

    return call


@pytest.fixture
def eventually():
    def eventually(condition):
        deadline = time.monotonic() + 30
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.02)

    return eventually
