"""A token and TLS, for NVIDIA's clients and for each of ours."""

import datetime
import ipaddress
import os
import shutil
import ssl
import subprocess
import sys

import grpc
import numpy as np
import pytest
import tritonclient.grpc
import urllib3
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from tritonclient.grpc import service_pb2, service_pb2_grpc

import workbench as wb
from tests.cli.test_serve import parse
from tests.server.protocol import rig
from tests.server.protocol.rig import INFER, call, pair_request
from workbench._api import Server
from workbench._base.errors import RequestError, UnavailableError, WorkbenchError
from workbench._cli import main
from workbench._triton.access import read_token
from workbench._triton.client import Endpoint, as_curl, as_python
from workbench._triton.network import Listen, NetworkOptions, Tls, exposure_warning

PORTS = {"http_port": 0, "grpc_port": 0, "metrics_port": 0}
TOKEN = "s3cret-$'\"token"
BEARER = {"authorization": f"Bearer {TOKEN}"}
X = np.array([[1, 2, 3]], np.float32)


def certify(folder, stem, names=(), signer=None):
    """Writes STEM.pem and STEM.key. With no signer it signs itself, and may sign others."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, stem)])
    issuer, signing_key = signer or (subject, key)
    day = datetime.timedelta(1)
    builder = x509.CertificateBuilder(issuer, subject, key.public_key(), 1, now - day, now + day)
    builder = builder.add_extension(x509.BasicConstraints(not signer, None), critical=True)
    if names:
        builder = builder.add_extension(x509.SubjectAlternativeName(names), critical=False)
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    (folder / f"{stem}.pem").write_bytes(
        builder.sign(signing_key, hashes.SHA256()).public_bytes(pem)
    )
    (folder / f"{stem}.key").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain)
    )
    return subject, key


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    folder = tmp_path_factory.mktemp("it's keys")
    authority = certify(folder, "ca")
    certify(folder, "local", [x509.IPAddress(ipaddress.ip_address("127.0.0.1"))], authority)
    certify(folder, "named", [x509.DNSName("*.models.example")], authority)
    certify(folder, "stranger")
    (folder / "token").write_text(f"{TOKEN}\n")
    return folder


def serve(repository, keys, stem, **options):
    rig.store_doubler(repository, config="max_batch_size: 4")
    tls = {"tls_cert": keys / f"{stem}.pem", "tls_key": keys / f"{stem}.key"}
    return wb.serve(repository, token=TOKEN, **tls, **PORTS, **options)


@pytest.fixture(scope="module")
def closed(tmp_path_factory, keys):
    with serve(tmp_path_factory.mktemp("models"), keys, "local") as server:
        yield server


@pytest.fixture(scope="module")
def named(tmp_path_factory, keys):
    """Its certificate is for another name than the address that it listens on."""
    with serve(tmp_path_factory.mktemp("models"), keys, "named") as server:
        yield server


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    options = {"token": TOKEN, "allowed_origins": ("https://page.example",)}
    with rig.start(tmp_path_factory.mktemp("models"), **options) as server:
        yield server


@pytest.mark.parametrize(
    ("given", "admitted"),
    [
        (f"Bearer {TOKEN}", True),
        (f"bearer  {TOKEN}", True),
        (None, False),
        ("Bearer", False),
        (TOKEN, False),
        (f"Basic {TOKEN}", False),
        (f"Bearer {TOKEN[:-1]}", False),
        (f"Bearer {TOKEN}x", False),
    ],
)
def test_only_the_token_opens_http_metrics_and_grpc(plain, given, admitted):
    headers = {"authorization": given} if given else {}
    for reply in (
        call(plain.http_url, "POST", INFER, pair_request(), headers),
        call(plain.http_url, "POST", "/v2/repository/index", None, headers),
        call(plain.http_url, "GET", "/v1/models/pair", None, headers),
        call(plain.metrics_url, "GET", "/metrics", None, headers),
    ):
        assert (reply.status != 401) == admitted
        assert admitted or reply.headers["WWW-Authenticate"] == "Bearer"
    with grpc.insecure_channel(plain.grpc_url) as channel:
        stub, metadata = service_pb2_grpc.GRPCInferenceServiceStub(channel), [*headers.items()]
        unary = stub.RepositoryIndex.future(service_pb2.RepositoryIndexRequest(), metadata=metadata)
        stream = stub.ModelStreamInfer(iter([]), metadata=metadata)
        assert {unary.code().name, stream.code().name} == {"OK" if admitted else "UNAUTHENTICATED"}


def test_probes_and_preflights_need_no_token(plain):
    assert call(plain.http_url, "GET", "/v2/health/ready").status == 200
    assert call(plain.http_url, "GET", "/v2/health/ready/../../models/pair").status == 401
    with tritonclient.grpc.InferenceServerClient(plain.grpc_url) as client:
        assert client.is_server_ready()
    page = {"Origin": "https://page.example"}
    preflight = call(plain.http_url, "OPTIONS", INFER, None, page)
    assert "Authorization" in preflight.headers["Access-Control-Allow-Headers"]
    assert call(plain.http_url, "POST", INFER, pair_request(), page).status == 401


def test_a_token_does_not_carry_over_to_the_next_request_of_a_connection(plain):
    with rig.Wire(plain.http_url) as wire:
        wire.send(rig.post(INFER, pair_request(), f"Authorization: Bearer {TOKEN}"))
        wire.send(rig.post(INFER, pair_request()))
        assert [wire.reply().status for _ in range(2)] == [200, 401]


def test_other_clients_get_in_over_tls(closed, keys):
    context = ssl.create_default_context(cafile=keys / "ca.pem")
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    with urllib3.PoolManager(ssl_context=context, headers=BEARER) as pool:
        assert (
            b"nv_inference_count"
            in pool.request("GET", f"https://{closed.metrics_url}/metrics").data
        )
        long = pool.request("GET", f"https://{closed.http_url}/v2", headers={"a": "a" * 70_000})
        assert long.status == 431
    trust = {"ssl": True, "root_certificates": str(keys / "ca.pem")}
    with tritonclient.grpc.InferenceServerClient(closed.grpc_url, **trust) as client:
        assert client.is_model_ready("double", headers=BEARER)


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_connect(closed, keys, protocol):
    address = getattr(closed, f"{protocol}_url")
    url, ca_file = f"{protocol}s://{address}", keys / "ca.pem"
    with wb.connect(url, token=TOKEN, ca_file=ca_file) as remote:
        assert remote["double"].infer(X)["y"].tolist() == [[2, 4, 6]]
    for where, options, kind, phrase in [
        (url, {"ca_file": ca_file}, RequestError, "needs its token.*pass token="),
        (url, {"ca_file": ca_file, "token": "x"}, RequestError, "the token given is not it"),
        (url, {"token": TOKEN}, UnavailableError, "ca_file"),
        (url, {"ca_file": keys / "stranger.pem"}, UnavailableError, "ca_file"),
        (url, {"ca_file": keys / "token"}, RequestError, "holds no certificate"),
        (f"{protocol}://{address}", {}, UnavailableError, f"need TLS .{protocol}s://"),
        (f"{protocol}://{address}", {"ca_file": ca_file}, RequestError, f"write {url}"),
    ]:
        with pytest.raises(kind, match=phrase), wb.connect(where, **options) as remote:
            remote["double"]


@pytest.mark.slow
@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_the_servers_own_client_and_load_get_in(named, protocol):
    model = named["double"]
    assert model.infer(X, protocol=protocol)["y"].tolist() == [[2, 4, 6]]
    load = model.start_load(1, warmup=0, protocol=protocol)
    rig.eventually(lambda: load.done or any(window["throughput"] for window in load.windows))
    load.stop()
    assert (load.result().requests > 0, load.result().errors) == (True, 0)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["curl", "http", "grpc"])
@pytest.mark.parametrize("which", ["closed", "named"])
def test_snippets_run_and_do_not_hold_the_token(request, which, kind):
    endpoint = request.getfixturevalue(which)._endpoint
    if kind == "grpc":
        endpoint = Endpoint(None, endpoint.grpc_url, endpoint.access)
    if kind == "curl" and not shutil.which("curl"):
        pytest.skip("curl is not installed")
    program, write = ("bash", as_curl) if kind == "curl" else (sys.executable, as_python)
    text = write(endpoint, "double", {"x": X})
    assert "s3cret" not in text + repr(endpoint)
    environment = os.environ | {"WORKBENCH_TOKEN": TOKEN}
    done = subprocess.run([program], input=text, capture_output=True, text=True, env=environment)
    assert "[2.0,4.0,6.0]" in done.stdout or "[[2. 4. 6.]]" in done.stdout, done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_perf(closed, keys, capsys, protocol):
    where = {
        "http": ["-u", f"https://{closed.http_url}", "--ssl-https-ca-certificates-file"],
        "grpc": [
            "-u",
            closed.grpc_url,
            "--ssl-grpc-use-ssl",
            "--ssl-grpc-root-certifications-file",
        ],
    }[protocol]
    flags = [*where, str(keys / "ca.pem"), "--token-file", str(keys / "token")]
    assert main(["perf", "-m", "double", "-p", "500", *flags]) == 0
    assert "concurrency 1" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("process", [False, True])
def test_the_request_panels_probe_and_a_saved_request_get_in(tmp_path, keys, process):
    with serve(tmp_path / "models", keys, "named", process=process) as server:
        model = server["double"]
        assert model.infer(X, protocol="grpc")["y"].tolist() == [[2, 4, 6]]
        assert "[2.0,4.0,6.0]" in bash(model.probe(X).curl)
        assert "[2.0,4.0,6.0]" in bash(model.logs().requests[0].save(tmp_path / "a.json").curl)


def bash(command):
    environment = os.environ | {"WORKBENCH_TOKEN": TOKEN}
    return subprocess.check_output(["bash", "-c", command], text=True, env=environment)


def test_tritons_flags_for_mutual_tls(tmp_path, keys, monkeypatch):
    monkeypatch.chdir(keys)
    _, options, network, _ = parse(
        """--model-repository=m --http-port=0 --grpc-port=0 --metrics-port=0 --token-file=token
        --grpc-use-ssl-mutual=true --grpc-root-cert=ca.pem --grpc-server-cert=local.pem
        --grpc-server-key=local.key --http-use-ssl --http-server-cert=named.pem
        --http-server-key=named.key"""
    )
    assert network.token == TOKEN
    assert network.metrics.tls == network.http.tls != network.grpc.tls
    with Server([tmp_path], options, network) as server:
        for stem, code in [("named", "OK"), ("stranger", "UNAVAILABLE"), (None, "UNAVAILABLE")]:
            own = [(keys / f"{stem}.{end}").read_bytes() for end in ("key", "pem") if stem]
            credentials = grpc.ssl_channel_credentials((keys / "ca.pem").read_bytes(), *own)
            with grpc.secure_channel(server.grpc_url, credentials) as channel:
                live = service_pb2_grpc.GRPCInferenceServiceStub(channel).ServerLive
                assert live.future(service_pb2.ServerLiveRequest()).code().name == code


@pytest.mark.parametrize(
    ("cert", "key", "phrase"),
    [
        ("absent.pem", "local.key", "cannot read .*absent.pem"),
        ("local.pem", "named.key", "its own key"),
        ("local.key", "local.pem", "as PEM"),
    ],
)
def test_a_wrong_certificate_is_named(tmp_path, keys, cert, key, phrase):
    with pytest.raises(WorkbenchError, match=phrase):
        wb.serve(tmp_path, tls_cert=keys / cert, tls_key=keys / key, **PORTS)


def test_files_saved_on_windows(tmp_path, keys):
    for name in ("local.pem", "local.key", "token"):
        (tmp_path / name).write_text((keys / name).read_text(), "utf-8-sig", newline="\r\n")
    assert read_token(tmp_path / "token") == TOKEN
    (tmp_path / "token").write_text(f"{TOKEN}\n", "utf-16", newline="\r\n")
    assert read_token(tmp_path / "token") == TOKEN
    with serve(tmp_path / "models", tmp_path, "local") as server:
        for protocol in ("http", "grpc"):
            assert server["double"].infer(X, protocol=protocol)["y"].tolist() == [[2, 4, 6]]


def test_running_the_cell_again_never_gives_a_server_that_is_more_open(server):
    with pytest.raises(RequestError, match="with other options; stop that server"):
        wb.serve(server.repository, token=TOKEN)


def test_the_same_options_or_none_find_the_running_server(closed):
    assert wb.serve(closed.repository) is wb.serve(closed.repository, token=TOKEN) is closed


@pytest.mark.parametrize(
    ("address", "token", "tls", "missing"),
    [
        ("::1", None, None, []),
        ("[::1]", None, None, []),
        ("LOCALHOST", None, None, []),
        ("[::]", None, None, ["no token", "no TLS"]),
        ("0.0.0.0", None, None, ["no token", "no TLS"]),
        ("0.0.0.0", "t", None, ["no TLS"]),
        ("0.0.0.0", None, Tls("c", "k"), ["no token"]),
        ("0.0.0.0", None, Tls("c", "k", "clients"), []),
        ("0.0.0.0", "t", Tls("c", "k"), []),
    ],
)
def test_listening_beyond_loopback_names_what_is_missing(address, token, tls, missing):
    warning = exposure_warning(
        NetworkOptions(Listen(0), Listen(0, address, tls=tls), None, token=token)
    )
    assert [each for each in ("no token", "no TLS") if each in warning] == missing
    assert bool(warning) == bool(missing)


def test_that_warning_reaches_the_user(tmp_path, monkeypatch):
    # The test itself must stay on loopback.
    monkeypatch.setattr("workbench._triton.network.is_loopback", lambda _: False)
    with pytest.warns(UserWarning, match="no token"), wb.serve(tmp_path, **PORTS) as server:
        assert "no token" in server.notices[0]
