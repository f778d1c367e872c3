"""Headers that change a request: forwarded ones, and `triton_grpc_error`."""

import queue
import re

import pytest
import tritonclient.grpc as grpc

from tests.server.protocol import rig
from workbench._server.frontends.headers import forward_headers
from workbench._triton.messages import InferRequest


@pytest.mark.parametrize(("token", "more"), [("secret", {}), (None, {"authorization": "Bearer x"})])
def test_the_servers_own_headers_are_not_forwarded(token, more):
    request = InferRequest("m", None, {}, parameters={"user": "forged"})
    headers = {b"user": b"ada", b"authorization": b"Bearer x", b"priority": b"u=1", "triton_x": "1"}
    forward_headers(request, headers.items(), re.compile(".*"), token)
    assert request.parameters == {"user": "ada"} | more


def test_triton_grpc_error_ends_the_stream_after_the_earlier_replies(common):
    results = queue.SimpleQueue()
    a, b = (grpc.InferInput(n, rig.A.shape, "INT32").set_data_from_numpy(rig.A) for n in "ab")
    with grpc.InferenceServerClient(common.grpc_url) as client:
        client.start_stream(
            lambda result, error: results.put(error or result),
            headers={"triton_grpc_error": "true"},
        )
        client.async_stream_infer("pair", [a, b])
        client.async_stream_infer("pair", [a])
        assert results.get(timeout=30).as_numpy("sum").tolist() == (2 * rig.A).tolist()
        error = results.get(timeout=30)
    assert error.status() == "StatusCode.INVALID_ARGUMENT"
    assert "missing required input(s) ['b']" in error.message()


def test_generate_refuses_an_input_that_is_given_twice(http):
    twice = http("POST", "/v2/models/BYTES/generate", b'{"x": "a", "x": "b"}')
    assert (twice.status, b"already exists" in twice.body) == (400, True)
    quoted = http("POST", "/v2/models/BYTES/generate", {"x": ['{"x": 1}', "x", ""], "note": "x"})
    assert quoted.status == 200
