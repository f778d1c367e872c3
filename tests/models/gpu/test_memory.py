"""A framework that runs out of memory fails one batch. With no GPU, it is the CPU's memory."""

import numpy as np
import pytest

import workbench as wb
from tests.server.runtime.models import write_onnx
from workbench._base.tensorflow import import_tensorflow

TOO_MANY = 1 << 50


def write_savedmodel(repository):
    tf = import_tensorflow()

    @tf.function(input_signature=[tf.TensorSpec([1], "int64", "n")])
    def count(n):
        return {"y": tf.reduce_sum(tf.fill(n, 1.0), keepdims=True)}

    tf.saved_model.save(tf.Module(), str(repository / "m" / "1" / "model.savedmodel"), count)


def write_graph(repository):
    graph = """g (int64[1] n) => (float[1] y) <float[1] one = {1}> {
        ones = Expand(one, n)
        y = ReduceSum(ones)
    }"""
    write_onnx(repository, "m", graph)


@pytest.mark.parametrize("write", [write_savedmodel, write_graph])
def test_the_next_batch_is_answered(server, write):
    write(server.repository)
    model = server.load("m")
    with pytest.raises(wb.WorkbenchError, match=r"OOM|alloc"):
        model.infer(np.int64([TOO_MANY]))
    assert model.infer(np.int64([3]))["y"].tolist() == [3]
