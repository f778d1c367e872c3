import gc
import weakref

from tests.server.protocol.rig import eventually
from tests.server.runtime.models import scaling, write_onnx


def test_an_unloaded_copy_leaves_memory(server):
    write_onnx(server.repository, "m", scaling(2))
    server.load("m")
    instance = weakref.ref(server._core._runtime.route("m", None)._dispatcher.workers[0].instance)
    server.unload("m")

    def is_gone():
        gc.collect()
        return instance() is None

    assert eventually(is_gone)
