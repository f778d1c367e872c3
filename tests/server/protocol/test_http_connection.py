"""HTTP/1.1 itself: framing, limits, routing and the guard against web pages."""

import json
import shutil
import subprocess
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.server.protocol import rig
from tests.server.protocol.rig import INFER, Wire, call, pair_request, post, tensor
from workbench._server.frontends.http_connection import Connection
from workbench._triton.network import NetworkOptions

SUM = [11, 22, 33, 44]
BODY = json.dumps(pair_request()).encode()
LIVE = b"GET /v2/health/live HTTP/1.1\r\n\r\n"


@pytest.fixture
def wire(common):
    with Wire(common.http_url) as wire:
        yield wire


def test_pipelined_requests_are_answered_in_order(wire):
    wire.send(b"".join(post(INFER, pair_request(id=str(n))) + LIVE for n in range(40)))
    for n in range(40):
        assert wire.reply().json["id"] == str(n)
        assert wire.reply().body == b""
    wire.send(LIVE)
    assert wire.reply().status == 200


def test_a_request_may_arrive_a_byte_at_a_time(wire):
    for byte in post(INFER, pair_request()):
        wire.send(bytes([byte]))
    assert wire.reply().outputs["sum"] == SUM


def test_the_connection_outlives_a_mistake(wire):
    wire.send(post(INFER, {}) + b"HEAD /v2 HTTP/1.1\r\n\r\n" + LIVE)
    assert wire.reply().status == 400
    assert wire.file.readline().startswith(b"HTTP/1.1 405")
    while wire.file.readline().strip():  # a reply to HEAD has no body
        pass
    assert wire.reply().status == 200


def test_a_chunked_body(wire):
    chunks = b"".join(b"%x\r\n%s\r\n" % (len(part), part) for part in (BODY[:9], BODY[9:], b""))
    wire.send(f"POST {INFER} HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n".encode() + chunks)
    assert wire.reply().outputs["sum"] == SUM


@pytest.mark.parametrize("offer", [(), ("Connection: Upgrade", "Upgrade: h2c")])
def test_expect_is_answered_once_before_the_body(wire, offer):
    wire.send(post(INFER, pair_request(), "Expect: 100-continue", *offer).removesuffix(BODY))
    assert wire.reply().status == 100
    wire.send(BODY)
    assert wire.reply().outputs["sum"] == SUM


def test_an_upgrade_offer_is_declined_and_the_request_served(wire):
    offer = ("Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAEAAEAA")
    wire.send(post(INFER, pair_request(), *offer) * 2)
    assert [wire.reply().outputs["sum"] for _ in range(2)] == [SUM, SUM]


def test_http_1_0_closes_unless_asked_not_to(wire):
    wire.send(post(INFER, pair_request(), "Connection: Keep-Alive", version="1.0"))
    assert wire.reply().headers["Connection"] == "keep-alive"
    wire.send(post(INFER, pair_request(), version="1.0"))
    assert wire.reply().outputs["sum"] == SUM
    assert wire.file.read() == b""


def test_http_1_0_gets_a_stream_without_chunks(wire):
    wire.send(post("/v2/models/pair/generate_stream", {"a": [1, 2], "b": [1, 2]}, version="1.0"))
    assert wire.reply().status == 200
    assert json.loads(wire.file.read().removeprefix(b"data: "))["sum"] == [2, 4]


START = f"POST {INFER} HTTP/1.1\r\n".encode()
CHUNKED = START + b"Transfer-Encoding: chunked\r\n\r\n"
REFUSED = {
    "announced body": (START + b"Content-Length: 2000000\r\n\r\n", 400, "--http-max-input-size"),
    "chunked body": (CHUNKED + b"200000\r\n" + bytes(2 << 20), 400, "--http-max-input-size"),
    "many headers": (START + b"X-Note: filler\r\n" * 8000 + b"\r\n", 431, "headers are over"),
    "endless header": (START + b"X-Note: " + b"x" * (1 << 20), 431, "headers are over"),
    "endless trailer": (CHUNKED + b"0\r\nX-Note: " + b"x" * (1 << 20), 431, "headers are over"),
    "a gRPC client": (b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", 400, "gRPC has its own port"),
    "two lengths": (START + b"Content-Length: 1\r\nContent-Length: 2\r\n\r\n", 400, "not valid"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_refused_request_is_told_why_before_the_connection_ends(wire, name):
    sent, status, phrase = REFUSED[name]
    wire.send(LIVE + sent)
    assert wire.reply().status == 200
    reply = wire.reply()
    assert reply.status == status
    assert phrase in reply.json["error"]
    assert wire.file.read() == b""


@pytest.mark.parametrize(
    ("method", "path", "status"),
    [
        ("GET", "/v2/health/ready?x=1", 200),
        ("GET", "/v2/models/p%61ir/versions/1/ready", 200),
        ("GET", "/v2/models/absent/ready", 400),
        ("GET", "/v2/models/absent/stats", 400),
        ("GET", "/v2/models/absent/config", 404),
        ("POST", "/v2/models/pair/versions/2/infer", 404),
        ("POST", "/v2/models/pair/versions/latest/infer", 404),
        ("GET", "/v2/models", 404),
        ("GET", "/v2/", 404),
        ("GET", "/metrics", 404),
        ("GET", INFER, 405),
        ("OPTIONS", INFER, 405),
        ("GET", "/v2/repository/index", 405),
        ("POST", "/v2/repository/index", 200),
        ("POST", "/v2/cudasharedmemory/region/r/register", 501),
    ],
)
def test_routing(http, method, path, status):
    assert http(method, path).status == status


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")
@pytest.mark.parametrize("flag", ["--compressed", "--http1.0", "--http2"])
def test_curl(common, flag):
    command = ["curl", "-sS", "--noproxy", "*", flag, "-d", BODY, common.http_url + INFER]
    printed = subprocess.run(command, capture_output=True, check=True).stdout
    assert json.loads(printed)["outputs"][0]["data"] == SUM


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "LOCALHOST:1"}, 200),
        ({"Host": "[::1]:1"}, 200),
        ({"Host": "0.0.0.0:1"}, 200),
        ({"Host": "page.example"}, 403),
        ({"Host": "localhost.page.example"}, 403),
        ({"Origin": "https://page.example"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_web_pages_are_kept_out(common, headers, status):
    assert call(common.http_url, "POST", INFER, BODY, headers).status == status
    assert call(common.metrics_url, "GET", "/metrics", None, headers).status == status


def test_named_pages_and_proxies_are_let_in(tmp_path):
    page = {"Origin": "https://page.example", "Host": "proxy.example:443"}
    allowed = {"allowed_origins": ("https://Page.example/",), "allowed_hosts": ("proxy.example",)}
    with rig.start(tmp_path, **allowed) as server:
        for method in ("OPTIONS", "POST"):
            reply = call(server.http_url, method, INFER, BODY, page)
            assert reply.status == 200
            assert reply.headers["Access-Control-Allow-Origin"] == page["Origin"]
        other = call(server.http_url, "POST", INFER, BODY, {"Origin": "https://other.example"})
        assert "'https://other.example' may not call; see --allow-origin" in other.json["error"]


def test_a_repeated_head_is_served_as_if_it_were_parsed(wire):
    def request(first, path=INFER):
        return post(path, {"inputs": [tensor("a", [[first, 0]]), tensor("b", [[1, 1]])]})

    for first in range(3):
        wire.send(request(first))
        assert wire.reply().outputs["sum"] == [first + 1, 1]
    wire.send(request(1, INFER.replace("pair", "pear")))  # as long, but another head
    assert wire.reply().status == 404
    for first, cut in ((3, 0), (4, 20), (5, -3), (6, 0), (7, 0)):
        wire.send(request(first)[:cut])
        wire.send(request(first)[cut:])
        assert wire.reply().outputs["sum"] == [first + 1, 1]


def test_a_body_that_looks_like_the_last_request_stays_a_body():
    seen = []

    def answer(exchange):
        seen.append((exchange.url, exchange.body))
        exchange.send(200)

    connection = Connection(answer, NetworkOptions(None, None, None), set())
    connection.connection_made(Mock(is_closing=lambda: False))
    inner = b"POST /inner HTTP/1.1\r\nContent-Length: 1\r\n\r\n"
    outer = b"POST /outer HTTP/1.1\r\nContent-Length: %d\r\n\r\n" % (len(inner) + 1)
    trailing = inner + b"d\r\n"
    for data in (inner + b"a", inner + b"b", outer, inner + b"c", trailing, trailing):
        connection.data_received(data)
    assert [url for url, _ in seen] == [b"/inner"] * 2 + [b"/outer"] + [b"/inner"] * 2
    assert [body for _, body in seen] == [b"a", b"b", inner + b"c", b"d", b"d"]


SENT = {
    b"POST /a HTTP/1.1\r\nContent-Length: 4\r\n\r\n%b": [b"1234", b"\r\n\r\n", b"POST"],
    b"POST /b HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n1\r\n%b\r\n0\r\n\r\n": [b"x"],
    b"GET /c HTTP/1.1\r\n\r\n%b": [b""],
    b"\r\n\r\nGET /d HTTP/1.1\r\n\r\n%b": [b""],
}


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.data())
def test_repeated_requests_may_be_cut_anywhere(data):
    seen, expected, unsent = [], [], b""

    def answer(exchange):
        seen.append((exchange.url, exchange.body))
        exchange.send(200)

    connection = Connection(answer, NetworkOptions(None, None, None), set())
    connection.connection_made(SimpleNamespace(is_closing=bool, write=len))
    for form in data.draw(st.lists(st.sampled_from(list(SENT)), min_size=2, max_size=4)):
        for body in SENT[form] * 2:
            expected.append((form.split()[1], body))
            request = form % body
            head = request.index(b"\r\n\r\n") + 4
            cut = data.draw(st.sampled_from([3, head, head + 1, len(request)]))
            connection.data_received(unsent + request[:cut])
            unsent = request[cut:]
            if unsent and data.draw(st.booleans()):
                connection.data_received(unsent)
                unsent = b""
    connection.data_received(unsent)
    assert seen == expected


def test_a_repeated_head_that_expects_an_answer_gets_one_each_time(wire):
    for _ in range(3):
        wire.send(post(INFER, pair_request(), "Expect: 100-continue").removesuffix(BODY))
        assert wire.reply().status == 100
        wire.send(BODY)
        assert wire.reply().outputs["sum"] == SUM
