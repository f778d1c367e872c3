"""The workbench's streaming client and its loads, aimed at Triton."""

import numpy as np
import pytest

import workbench as wb


@pytest.fixture(params=["http", "grpc"])
def triton(request, servers):
    with wb.connect(f"{request.param}://{getattr(servers[0], request.param)}") as connection:
        yield connection


def test_a_stream_is_read(triton):
    responses = list(triton["count"].stream([3]))
    assert [each["number"].tolist() for each in responses] == [[0], [1], [2]]
    assert responses[0]["number"].dtype == np.int32


def test_a_load_counts_each_response(triton):
    run = triton["count"].start_load(2, inputs=[3], seconds=0.2).result()
    assert (run.errors, run.responses) == (0, 3 * run.requests)


@pytest.mark.parametrize("model", ["direct", "oldest"])
def test_a_load_sends_sequences_that_triton_accepts(triton, model):
    run = triton[model].start_load(2, seconds=0.3, sequence_length=3).result()
    assert (run.errors, run.requests > 0) == (0, True)
