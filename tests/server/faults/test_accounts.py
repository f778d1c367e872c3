"""Other accounts on the server's host."""

import contextlib
import json
import os
import select
import socket
import ssl
import struct
import subprocess
import sys
import threading

import grpc
import pytest
from tritonclient.grpc import service_pb2, service_pb2_grpc

import workbench as wb
from tests.cli.test_serve import parse
from tests.server.faults.test_access import PORTS, certify
from tests.server.protocol import rig
from tests.server.protocol.rig import INFER, call, eventually, pair_request
from workbench._api import Server
from workbench._base import accounts
from workbench._base.accounts import OwnerCheck
from workbench._base.errors import RequestError

NOBODY = 65534
LOAD, UNLOAD = "/v2/repository/models/pair/load", "/v2/repository/models/pair/unload"
ABORT = struct.pack("ii", 1, 0)  # for SO_LINGER: close with a reset, which frees the port at once
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells the account")


def is_root():
    """Root of a user namespace is not enough."""
    with contextlib.suppress(OSError, AttributeError), socket.socket() as probe:
        os.fchown(probe.fileno(), NOBODY, -1)
        return os.geteuid() == 0
    return False


needs_root = pytest.mark.skipif(not is_root(), reason="only root can act as another account")


def connect(url, user=None, port=0, mapped=False):
    """A socket that belongs to `user`, as if a process of that account had made it."""
    host, _, server_port = url.rpartition(":")
    host = f"::ffff:{host}" if mapped else host.strip("[]")
    end = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    if user is not None:
        os.fchown(end.fileno(), user, -1)
    end.bind((host, port))
    end.connect((host, int(server_port)))
    return end


@contextlib.contextmanager
def through(upstream):
    """An address whose one connection goes on over the socket `upstream`, for any client."""

    def relay():
        with contextlib.suppress(OSError), door.accept()[0] as client:
            while True:
                source = select.select([client, upstream], [], [])[0][0]
                if not (data := source.recv(65536)):
                    return
                (upstream if source is client else client).sendall(data)

    with upstream, socket.create_server(("127.0.0.1", 0)) as door:
        upstream.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, ABORT)
        thread = threading.Thread(target=relay, daemon=True)
        thread.start()
        yield f"127.0.0.1:{door.getsockname()[1]}"
        upstream.shutdown(socket.SHUT_RD)
        thread.join()


def over_http(url, method, path, body=None, headers=None, **end):
    with through(connect(url, **end)) as door:
        return call(door, method, path, body, headers)


def grpc_codes(url):
    """The outcomes of a probe, of inference, of a stream, of reading and of control calls."""
    tensors = [
        {"name": name, "datatype": "INT32", "shape": [1, 2], "contents": {"int_contents": [1, 2]}}
        for name in "ab"
    ]
    infer = service_pb2.ModelInferRequest(model_name="pair", inputs=tensors)
    level = {"log_verbose_level": {"uint32_param": 0}}
    with grpc.insecure_channel(url) as channel:
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        calls = {
            "probe": [stub.ServerReady.future(service_pb2.ServerReadyRequest())],
            "use": [
                stub.ModelInfer.future(infer),
                stub.ModelStreamInfer(iter([])),
                stub.LogSettings.future(service_pb2.LogSettingsRequest()),
            ],
            "control": [
                stub.RepositoryModelLoad.future(
                    service_pb2.RepositoryModelLoadRequest(model_name="pair")
                ),
                stub.RepositoryModelUnload.future(
                    service_pb2.RepositoryModelUnloadRequest(model_name="absent")
                ),
                stub.LogSettings.future(service_pb2.LogSettingsRequest(settings=level)),
                stub.TraceSetting.future(
                    service_pb2.TraceSettingRequest(settings={"trace_rate": {"value": ["5"]}})
                ),
            ],
        }
        return {kind: {each.code().name for each in sent} for kind, sent in calls.items()}


def allowed(server, **end):
    """Which kinds of call get through. Every call of a kind must agree, on all three ports."""
    http = server.http_url
    calls = {
        "probe": [(http, "GET", "/v2/health/ready"), (http, "GET", "/v2/health/live")],
        "use": [
            (http, "POST", INFER, pair_request()),
            (http, "GET", "/v1/models/pair"),
            (http, "GET", "/v2/logging"),
            (server.metrics_url, "GET", "/metrics"),
        ],
        "control": [
            (http, "POST", LOAD),
            (http, "POST", UNLOAD.replace("pair", "absent")),
            (http, "POST", "/v2/logging", {"log_verbose_level": 0}),
            (http, "POST", "/v2/models/pair/trace/setting", {"trace_rate": 5}),
        ],
    }
    with through(connect(server.grpc_url, **end)) as door:
        codes = grpc_codes(door)
    for kind, sent in calls.items():
        statuses = {over_http(*each, **end).status for each in sent}
        assert (statuses, codes[kind]) in [({200}, {"OK"}), ({403}, {"PERMISSION_DENIED"})], kind
    return [kind for kind in calls if codes[kind] == {"OK"}]


def with_pair(server):
    server._wait_until_started()
    server.add("pair", lambda a, b: {"sum": a + b}, example={"a": rig.A, "b": rig.B})
    return server


def has_ipv6():
    with contextlib.suppress(OSError), socket.create_server(("::1", 0), family=socket.AF_INET6):
        return True
    return False


@pytest.fixture(scope="module")
def private(tmp_path_factory):
    with with_pair(wb.serve(tmp_path_factory.mktemp("models"), **PORTS)) as server:
        yield server


def test_the_owner_may_do_everything(private):
    assert allowed(private) == ["probe", "use", "control"]


def test_whoever_is_not_the_owner_gets_only_probes(private, monkeypatch):
    for check in private._core._listeners._owner_checks.values():
        monkeypatch.setattr(check, "_accounts", (os.geteuid() + 1,))
    assert allowed(private) == ["probe"]
    assert "allow_other_accounts=True" in call(private.http_url, "GET", "/v2").json["error"]


@needs_root
@pytest.mark.parametrize(
    ("options", "mapped"),
    [
        ({}, False),
        ({}, True),
        ({"address": "::1"}, False),
        pytest.param({"process": True}, False, marks=pytest.mark.slow),
    ],
)
def test_another_account_gets_only_probes(tmp_path, options, mapped):
    if (mapped or "address" in options) and not has_ipv6():
        pytest.skip("this machine has no IPv6")
    with with_pair(wb.serve(tmp_path, **PORTS, **options)) as server:
        assert allowed(server, user=NOBODY, mapped=mapped) == ["probe"]
        assert allowed(server, mapped=mapped) == ["probe", "use", "control"]


@needs_root
def test_a_process_of_another_account_is_refused(private):
    program = (
        "import http.client, encodings.idna, os, sys; os.setuid(65534);"
        "c = http.client.HTTPConnection(sys.argv[1]); c.request('POST', sys.argv[2]);"
        "print(c.getresponse().status)"
    )
    command = [sys.executable, "-c", program, private.http_url, UNLOAD]
    assert subprocess.check_output(command, text=True) == "403\n"
    assert private["pair"].state == "READY"


@needs_root
def test_root_and_the_owner_get_in_where_they_differ(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(os, "geteuid", lambda: 1234)
        server = wb.serve(tmp_path, **PORTS)
    with server:
        statuses = [over_http(server.http_url, "GET", "/v2", user=u).status for u in (1234, 0, 1)]
    assert statuses == [200, 200, 403]


@needs_root
def test_one_option_or_a_token_lets_other_accounts_in(tmp_path):
    with with_pair(wb.serve(tmp_path, allow_other_accounts=True, **PORTS)) as server:
        assert allowed(server, user=NOBODY) == ["probe", "use", "control"]
    with wb.serve(tmp_path, token="secret", **PORTS) as server:
        bearer = {"Authorization": "Bearer secret"}
        assert over_http(server.http_url, "GET", "/v2", None, bearer, user=NOBODY).status == 200
        assert call(server.http_url, "GET", "/v2").status == 401


def test_text_does_not_open_a_server(tmp_path):
    with pytest.raises(RequestError, match="allow_other_accounts must be True or False"):
        wb.serve(tmp_path, allow_other_accounts="false", **PORTS)


@needs_root
@pytest.mark.parametrize(
    ("flag", "kinds"),
    [("", ["probe", "use"]), ("--allow-other-accounts", ["probe", "use", "control"])],
)
def test_workbench_serve_keeps_inference_open(tmp_path, flag, kinds):
    ports = "--http-port=0 --grpc-port=0 --metrics-port=0"
    _, options, network, _ = parse(f"--model-control-mode=explicit {ports} {flag}")
    with with_pair(Server([tmp_path], options, network)) as server:
        assert allowed(server, user=NOBODY) == kinds


@needs_root
def test_tls_does_not_hide_the_account(tmp_path):
    certify(tmp_path, "localhost")
    cert = tmp_path / "localhost.pem"
    context = ssl.create_default_context(cafile=cert)
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    credentials = grpc.ssl_channel_credentials(cert.read_bytes())
    with wb.serve(tmp_path, tls_cert=cert, tls_key=tmp_path / "localhost.key", **PORTS) as server:
        for user, status, code in [(0, b"200", "OK"), (NOBODY, b"403", "PERMISSION_DENIED")]:
            end = connect(server.http_url, user)
            with context.wrap_socket(end, server_hostname="localhost") as secure:
                secure.sendall(b"GET /v2 HTTP/1.1\r\n\r\n")
                assert secure.recv(100).split()[1] == status
            with (
                through(connect(server.grpc_url, user)) as door,
                grpc.secure_channel(
                    door, credentials, [("grpc.ssl_target_name_override", "localhost")]
                ) as channel,
            ):
                ask = service_pb2_grpc.GRPCInferenceServiceStub(channel).ServerMetadata
                assert ask.future(service_pb2.ServerMetadataRequest()).code().name == code


@needs_root
def test_taking_over_the_owners_port_gains_nothing(private):
    owners = connect(private.grpc_url)
    port = owners.getsockname()[1]
    with through(owners) as door:
        assert grpc_codes(door)["use"] == {"OK"}
    with through(connect(private.grpc_url, NOBODY, port)) as door:
        assert grpc_codes(door)["use"] == {"PERMISSION_DENIED"}


@pytest.mark.parametrize("leaving", ["close", "reset", "reset and listen"])
def test_a_peer_that_has_left_is_nobody(leaving):
    """Linux shows a closed socket as root's, and a listener in the place of one that is gone."""
    with socket.create_server(("127.0.0.1", 0)) as listener, contextlib.ExitStack() as stack:
        check = OwnerCheck(listener.getsockname(), private=True)
        stack.callback(check.close)
        client = connect("{}:{}".format(*listener.getsockname()))
        accepted, peer = listener.accept()
        stack.enter_context(accepted)
        assert check.identify(peer) is accounts.TRUSTED
        if "reset" in leaving:
            client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, ABORT)
        client.close()
        if "listen" in leaving:
            stack.enter_context(socket.create_server(peer))
        assert check.identify(peer) is accounts.STRANGER


@needs_root
def test_sending_and_leaving_before_the_check_does_nothing(private):
    held = threading.Event()
    private._core._listeners._loop.call_soon_threadsafe(held.wait)
    with connect(private.http_url, NOBODY) as end:
        end.sendall(rig.post("/v2/logging", {"log_format": "ISO8601"}))
    held.set()
    assert call(private.http_url, "GET", "/v2").status == 200  # accepted after the other
    eventually(lambda: not private._core._listeners._connections)
    assert call(private.http_url, "GET", "/v2/logging").json["log_format"] == "default"


def test_elsewhere_only_the_owners_processes_have_control(tmp_path, monkeypatch):
    monkeypatch.setattr(accounts._SocketTable, "open", lambda _: None)
    with with_pair(wb.serve(tmp_path, **PORTS)) as server:
        assert "does not tell which account" in server.notices[0]
        assert allowed(server) == ["probe", "use", "control"]
        program = (
            "import http.client, encodings.idna, json, os, sys; os.setuid(int(sys.argv[2]))\n"
            "c = http.client.HTTPConnection(sys.argv[1]); found = []\n"
            "for method in 'GET', 'POST':\n"
            "    c.request(method, '/v2/logging'); r = c.getresponse(); r.read()\n"
            "    found.append(r.status)\n"
            "print(found)"
        )
        expected = {os.geteuid(): [200, 200]} | ({NOBODY: [200, 403]} if is_root() else {})
        for user, statuses in expected.items():
            command = [sys.executable, "-c", program, server.http_url, str(user)]
            assert json.loads(subprocess.check_output(command)) == statuses
