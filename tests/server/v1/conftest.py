from functools import partial

import numpy as np
import pytest

from tests.server.protocol import rig
from workbench._triton.tensors import DTYPES


@pytest.fixture(scope="package")
def common(tmp_path_factory):
    """`pair`, `double`, `default`, which negates, and an echo of each type. No TensorFlow."""
    repository = tmp_path_factory.mktemp("models")
    config = 'max_batch_size: 4 output { name: "y" label_filename: "labels.txt" }'
    (rig.store_doubler(repository, config=config) / "labels.txt").write_text("cat\ndog\n")
    limits = {"max_input_bytes": 1 << 20, "max_image_pixels": 10_000, "max_tensor_bytes": 100_000}
    with rig.start(repository, **limits) as server:
        server.add("default", lambda x: -x, example=np.zeros(1, np.float32))
        for datatype in DTYPES:
            server.add(datatype, lambda x: x, example=rig.sample(datatype))
        yield server


@pytest.fixture
def http(common):
    return partial(rig.call, common.http_url)
