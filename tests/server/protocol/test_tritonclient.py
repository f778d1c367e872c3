"""Inference through NVIDIA's own clients."""

import asyncio
import queue

import numpy as np
import pytest
import tritonclient.grpc as grpcclient
import tritonclient.grpc.aio
import tritonclient.http as httpclient
import tritonclient.http.aio
from numpy.testing import assert_array_equal
from tritonclient.utils import InferenceServerException

from tests.server.protocol.rig import A, B, eventually, sample
from workbench._triton.tensors import DTYPES


def pair_inputs(module, a=A):
    return [
        module.InferInput(name, [2, 2], "INT32").set_data_from_numpy(array)
        for name, array in {"a": a, "b": B}.items()
    ]


@pytest.mark.parametrize("datatype", DTYPES)
def test_every_type_comes_back_unchanged(common, triton, datatype):
    result = triton(common).infer(datatype, triton.inputs(datatype, x=sample(datatype)))
    assert result.as_numpy("output").dtype == DTYPES[datatype]
    assert result.as_numpy("output").tolist() == sample(datatype).tolist()


def test_only_the_named_outputs_come_back(common, triton):
    asked = [triton.module.InferRequestedOutput("difference")]
    result = triton(common).infer("pair", triton.inputs(a=A, b=B), "1", asked, request_id="é 7")
    assert_array_equal(result.as_numpy("difference"), A - B)
    assert result.as_numpy("sum") is None
    response = result.get_response(**triton.as_json)
    assert (response["id"], response["model_version"]) == ("é 7", "1")


def test_classification_ranks_each_row_with_its_labels(common, triton):
    scores = np.array([[0.1, 0.35, 0.2], [3, 2, 1]], np.float32)
    asked = [triton.module.InferRequestedOutput("y", class_count=2)]
    result = triton(common).infer("double", triton.inputs("FP32", x=scores), outputs=asked)
    assert result.as_numpy("y").tolist() == [
        [b"0.700000:1:dog", b"0.400000:2"],
        [b"6.000000:0:cat", b"4.000000:1:dog"],
    ]


def test_parameters_and_extra_headers_are_accepted(common, triton):
    result = triton(common).infer(
        "pair",
        triton.inputs(a=A, b=B),
        priority=1,
        timeout=10**6,
        parameters={"tone": "dry", "count": 3, "loud": False, "share": 0.5},
        headers={"test": "1"},
    )
    assert_array_equal(result.as_numpy("sum"), A + B)


def test_an_unknown_model_gets_the_phrase_that_nvidias_examples_match(common, triton):
    client = triton(common)
    for ask in (
        lambda: client.infer("absent", triton.inputs(a=A)),
        lambda: client.get_model_metadata("absent"),
        lambda: client.get_model_config("pair", "2"),
    ):
        with pytest.raises(InferenceServerException) as raised:
            ask()
        assert raised.value.message().startswith("Request for unknown model")
        assert raised.value.status() in ("404", "StatusCode.NOT_FOUND")


@pytest.mark.parametrize("algorithm", [None, "gzip", "deflate"])
def test_json_and_binary_mix_in_one_http_request(common, algorithm):
    inputs = pair_inputs(httpclient)
    inputs[0].set_data_from_numpy(A, binary_data=False)
    outputs = [
        httpclient.InferRequestedOutput("sum", binary_data=True),
        httpclient.InferRequestedOutput("difference", binary_data=False),
    ]
    with httpclient.InferenceServerClient(common.http_url) as client:
        result = client.infer(
            "pair",
            inputs,
            outputs=outputs,
            query_params={"test_1": 1},
            request_compression_algorithm=algorithm,
            response_compression_algorithm=algorithm,
        )
    assert_array_equal(result.as_numpy("sum"), A + B)
    assert result.get_output("difference")["data"] == (A - B).ravel().tolist()


@pytest.mark.parametrize("algorithm", ["gzip", "deflate"])
def test_grpc_compression(common, algorithm):
    with grpcclient.InferenceServerClient(common.grpc_url) as client:
        result = client.infer("pair", pair_inputs(grpcclient), compression_algorithm=algorithm)
    assert_array_equal(result.as_numpy("sum"), A + B)


def test_a_tensor_past_grpcs_usual_limit(fresh, triton):
    large = np.arange(2 << 20, dtype=np.int32)[None]
    fresh.add("large", lambda x: x, example=large)
    result = triton(fresh).infer("large", triton.inputs(x=large))
    assert_array_equal(result.as_numpy("output"), large)


def test_strings_that_are_too_large_to_decode_at_once(fresh, triton):
    texts = np.array([[b"a" * 600_000, b"", b"b" * 600_000]], object)
    fresh.add("texts", lambda x: x, example=np.array([[b"a", b"b", b"c"]], object))
    result = triton(fresh).infer("texts", triton.inputs("BYTES", x=texts))
    assert result.as_numpy("output").tolist() == texts.tolist()


def test_http_async_infer_gives_each_caller_its_own_answer(common):
    with httpclient.InferenceServerClient(common.http_url, concurrency=8) as client:
        pending = [client.async_infer("pair", pair_inputs(httpclient, A + n)) for n in range(16)]
        for n, request in enumerate(pending):
            assert_array_equal(request.get_result().as_numpy("sum"), A + n + B)


def test_grpc_async_infer_gives_each_caller_its_own_answer(common):
    results = queue.Queue()
    with grpcclient.InferenceServerClient(common.grpc_url) as client:
        for n in range(32):
            inputs = pair_inputs(grpcclient, A + n)
            client.async_infer("pair", inputs, lambda result, error, n=n: results.put((n, result)))
        for n, result in (results.get(timeout=60) for _ in range(32)):
            assert_array_equal(result.as_numpy("sum"), A + n + B)


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_asyncio_clients(common, protocol):
    module = getattr(tritonclient, protocol).aio

    async def ask():
        async with module.InferenceServerClient(getattr(common, f"{protocol}_url")) as client:
            assert await client.is_model_ready("pair")
            calls = [client.infer("pair", pair_inputs(module, A + n)) for n in range(16)]
            return await asyncio.gather(*calls)

    for n, result in enumerate(asyncio.run(ask())):
        assert_array_equal(result.as_numpy("sum"), A + n + B)


def test_an_asyncio_stream_ends_once_all_is_answered(common):
    async def requests():
        for n in range(5):
            yield {"model_name": "pair", "inputs": pair_inputs(grpcclient, A + n)}

    async def ask():
        async with tritonclient.grpc.aio.InferenceServerClient(common.grpc_url) as client:
            return [result.as_numpy("sum") async for result, _ in client.stream_infer(requests())]

    assert_array_equal(asyncio.run(ask()), [A + n + B for n in range(5)])


def one(number):
    array = np.array([[number]], np.int32)
    return [grpcclient.InferInput("x", [1, 1], "INT32").set_data_from_numpy(array)]


def test_a_stream_keeps_its_order_and_goes_on_after_errors(fresh, gate):
    replies = queue.Queue()
    with grpcclient.InferenceServerClient(fresh.grpc_url) as client:
        client.start_stream(lambda result, error: replies.put(error or result.get_response()))
        client.async_stream_infer("gate", one(1), request_id="slow")
        client.async_stream_infer("absent", one(1))
        client.async_stream_infer("pair", one(1))
        client.async_stream_infer("pair", pair_inputs(grpcclient), request_id="quick")
        eventually(lambda: client.get_inference_statistics("pair").model_stats[0].inference_count)
        gate.open.set()
        slow, absent, wrong, quick = (replies.get(timeout=60) for _ in range(4))
    assert (slow.id, quick.id) == ("slow", "quick")
    assert quick.parameters["triton_final_response"].bool_param
    assert absent.message().startswith("Request for unknown model")
    assert "its inputs are 'a', 'b'" in wrong.message()
