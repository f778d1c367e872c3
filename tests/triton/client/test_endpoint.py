import pytest

from workbench._base.errors import RequestError
from workbench._triton.client import Endpoint


@pytest.mark.parametrize(
    ("typed", "protocol", "http_url", "grpc_url"),
    [
        ("localhost:8000", None, "localhost:8000", None),
        (" LocalHost\n", None, "localhost:8000", None),
        ("localhost", "gRPC", None, "localhost:8001"),
        ("HTTP://host:9000/", None, "host:9000", None),
        ("http://host", None, "host:80", None),
        ("https://host", None, "https://host:443", None),
        ("https://host/triton/v2/health/ready", None, "https://host:443/triton", None),
        ("grpc://host:8001/", None, None, "host:8001"),
        ("grpcs://host", "grpc", None, "grpcs://host:443"),
        ("[::1]:8000", None, "[::1]:8000", None),
    ],
)
def test_addresses_as_people_type_them(typed, protocol, http_url, grpc_url):
    endpoint = Endpoint.parse(typed, protocol)
    assert endpoint == Endpoint(http_url, grpc_url)
    assert str(endpoint.address()) == (http_url or grpc_url)


@pytest.mark.parametrize(
    "typed", ["", ":8000", "host:port", "host:0", "host:70000", "ftp://host", "a b", "[::1", 8000]
)
def test_what_is_no_address_is_refused_with_an_example(typed):
    with pytest.raises(RequestError, match="like localhost:8000"):
        Endpoint.parse(typed)


def test_a_password_is_refused_without_being_repeated():
    with pytest.raises(RequestError, match="password") as refusal:
        Endpoint.parse("http://me:secret@host")
    assert "secret" not in str(refusal.value)


def test_the_protocol_must_match_the_address():
    with pytest.raises(RequestError, match="address for HTTP"):
        Endpoint.parse("http://host", "grpc")
    with pytest.raises(RequestError, match=r"gRPC address .* is not known"):
        Endpoint("host:8000").address("grpc")
    with pytest.raises(RequestError, match="'http' or 'grpc'"):
        Endpoint("host:8000").address("rest")
