import sys
import uuid

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from tests.server.protocol.rig import A, B

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it needs /dev/shm")
shm = pytest.importorskip("tritonclient.utils.shared_memory")


@pytest.fixture
def region():
    """A key and a handle for 64 bytes that begin with A and B."""
    key = f"/workbench-test-{uuid.uuid4().hex}"
    handle = shm.create_shared_memory_region("data", key, 64)
    shm.set_shared_memory_region(handle, [A, B])
    yield key, handle
    shm.destroy_shared_memory_region(handle)


def infer(client, triton, b_offset=16, output_size=16):
    """`b` and `sum` pass through the region; `a` and `difference` through the socket."""
    b = triton.module.InferInput("b", [2, 2], "INT32").set_shared_memory("data", 16, b_offset)
    outputs = [triton.module.InferRequestedOutput(name) for name in ("sum", "difference")]
    outputs[0].set_shared_memory("data", output_size, 32)
    return client.infer("pair", [b, *triton.inputs(a=A)], outputs=outputs)


def test_tensors_pass_through_a_region(fresh, triton, region):
    client, (key, handle) = triton(fresh), region
    client.unregister_system_shared_memory()
    client.unregister_cuda_shared_memory()
    client.register_system_shared_memory("data", key, 64)
    assert key in str(client.get_system_shared_memory_status("data"))
    result = infer(client, triton)
    assert result.as_numpy("difference").tolist() == (A - B).tolist()
    assert shm.get_contents_as_numpy(handle, np.int32, [2, 2], 32).tolist() == (A + B).tolist()
    client.unregister_system_shared_memory("data")
    assert key not in str(client.get_system_shared_memory_status())
    with pytest.raises(InferenceServerException, match="Unable to find"):
        infer(client, triton)


def test_nothing_reaches_past_a_region(fresh, triton, region):
    client, (key, _) = triton(fresh), region
    register = client.register_system_shared_memory
    register("data", key, 64)
    for phrase, mistake in {
        "already in manager": lambda: register("data", key, 64),
        "do not fit its 64 bytes": lambda: register("more", key, 64, offset=1),
        "Unable to open": lambda: register("more", key + "-absent", 64),
        "looks like": lambda: register("more", "/folder" + key, 64),
        "Invalid offset": lambda: infer(client, triton, b_offset=56),
        "at least 16 bytes": lambda: infer(client, triton, output_size=8),
    }.items():
        with pytest.raises(InferenceServerException, match=phrase):
            mistake()


def test_it_is_off_unless_allowed(common, triton, region):
    with pytest.raises(InferenceServerException, match="--allow-client-shm=true"):
        triton(common).register_system_shared_memory("data", region[0], 64)


def test_a_repeated_request_does_not_run_once_its_outputs_region_has_gone(fresh, triton, region):
    client, (key, _) = triton(fresh), region
    client.register_system_shared_memory("data", key, 64)
    output = triton.module.InferRequestedOutput("sum")
    output.set_shared_memory("data", 16, 32)
    client.infer("pair", triton.inputs(a=A, b=B), outputs=[output])
    client.unregister_system_shared_memory("data")
    with pytest.raises(InferenceServerException, match="Unable to find"):
        client.infer("pair", triton.inputs(a=A, b=B), outputs=[output])
    (statistics,) = client.get_inference_statistics("pair", **triton.as_json)["model_stats"]
    assert int(statistics["execution_count"]) == 1
