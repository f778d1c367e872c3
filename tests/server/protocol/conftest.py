from functools import partial

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http

from tests.server.protocol import rig
from workbench._triton.tensors import DTYPES


@pytest.fixture(scope="package")
def common(tmp_path_factory):
    """One server for the tests that change nothing: `pair`, `double` and an echo of each type."""
    repository = tmp_path_factory.mktemp("models")
    config = 'max_batch_size: 4 output { name: "y" label_filename: "labels.txt" }'
    (rig.store_doubler(repository, config=config) / "labels.txt").write_text("cat\ndog\n")
    with rig.start(repository, max_input_bytes=1 << 20) as server:
        for datatype in DTYPES:
            server.add(datatype, lambda x: x, example=rig.sample(datatype))
        yield server


@pytest.fixture
def fresh(tmp_path):
    """A server of the test's own, which allows everything."""
    with rig.start(tmp_path, allow_client_shm=True, allow_model_upload=True) as server:
        yield server


@pytest.fixture
def gate(fresh):
    """The model `gate` on `fresh`, which runs one request at a time."""
    gate = rig.Gate()
    fresh.add("gate", gate, example=np.zeros((1, 1), np.int32)).configure(max_batch_size=1)
    yield gate
    gate.open.set()


@pytest.fixture
def http(common):
    return partial(rig.call, common.http_url)


class Triton:
    """NVIDIA's client for one protocol."""

    def __init__(self, protocol):
        self.protocol = protocol
        self.module = getattr(tritonclient, protocol)
        # The gRPC client gives messages unless it is asked for what the HTTP one gives.
        self.as_json = {"as_json": True} if protocol == "grpc" else {}
        self.clients = []

    def __call__(self, server):
        url = getattr(server, f"{self.protocol}_url")
        self.clients.append(self.module.InferenceServerClient(url))
        return self.clients[-1]

    def inputs(self, datatype="INT32", **arrays):
        return [
            self.module.InferInput(name, list(array.shape), datatype).set_data_from_numpy(array)
            for name, array in arrays.items()
        ]


@pytest.fixture(params=["http", "grpc"])
def triton(request):
    triton = Triton(request.param)
    yield triton
    for client in triton.clients:
        client.close()
