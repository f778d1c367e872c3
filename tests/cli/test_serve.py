"""`workbench serve`: its flags in this process, and its life as a process of its own."""

import argparse
import contextlib
import re
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from tritonclient.grpc import service_pb2, service_pb2_grpc

import workbench as wb
from tests.server.protocol.rig import call, eventually, store_doubler, tensor
from workbench._cli import main, serve_flags
from workbench._triton.network import Listen

FREE_PORTS = ["--http-port=0", "--grpc-port=0", "--metrics-port=0"]
ROW = {"inputs": [tensor("x", [[1, 2, 3]], "FP32")]}


def parse(line):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    serve_flags.add_arguments(parser)
    args = parser.parse_args(line.split())
    ignored = serve_flags.ignored_flags(args)
    options = serve_flags.runtime_options(args, ignored)
    return args, options, serve_flags.network_options(args), ignored


@pytest.mark.parametrize("between", ["=", " "])
def test_tritonservers_flags_in_both_spellings(between):
    flags = """--model-store|a --model-repository|b --model-repo|c --model-control-mode|EXPLICIT
        --load-model|m --load-model|n --strict-model-config|true --exit-on-error|false
        --log-verbose|true --backend-config|tensorflow,default-max-batch-size=8
        --backend-config|python,shm-default-byte-size=1 --cache-config|local,size=1024
        --http-address|0.0.0.0 --http-port|1 --allow-grpc|0 --allow-client-shm|True
        --exit-timeout-secs|5 --allow-sagemaker|false --grpc-use-ssl|false"""
    args, options, network, ignored = parse(flags.replace("|", between))
    assert args.model_repository == ["a", "b", "c"]
    assert (args.exit_on_error, args.log_verbose) == (False, 1)
    assert (options.control_mode, options.startup_models) == ("explicit", ("m", "n"))
    assert (options.strict_config, options.cache_bytes, options.drain_seconds) == (True, 1024, 5)
    assert [options.autofill(b).max_batch_size for b in ("tensorflow", "onnxruntime")] == [8, 4]
    assert (network.http, network.grpc) == (Listen(1, "0.0.0.0"), None)
    assert network.metrics == Listen(8002, "0.0.0.0")
    assert network.allow_client_shm
    assert ignored == ["--allow-sagemaker", "--backend-config python,shm-default-byte-size=1"]


def test_a_file_may_be_in_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))  # a shell leaves the ~ of --flag=~/file as it is
    (tmp_path / "token").write_text("secret")
    tls = "--http-use-ssl --http-server-cert=~/cert --http-server-key=~/key"
    args, _, network, _ = parse(f"--token-file=~/token --log-file=~/log {tls}")
    assert (network.token, args.log_file) == ("secret", tmp_path / "log")
    assert (network.http.tls.cert, network.http.tls.key) == (tmp_path / "cert", tmp_path / "key")


def test_by_default_it_is_closed_to_other_machines_and_to_uploads():
    _, options, network, _ = parse("--model-repository=m")
    assert (options.control_mode, options.poll_seconds) == ("none", None)
    listens = [network.http, network.grpc, network.metrics]
    assert listens == [Listen(port, "127.0.0.1") for port in (8000, 8001, 8002)]
    assert not (network.allow_client_shm or network.allow_model_upload)


class StartedError(Exception):
    """Ends `workbench serve` once it has started."""


@pytest.mark.parametrize(
    ("flags", "ports"),
    [
        ("--model-repository={}", [8000, 8001, 8002]),
        ("--model-repository={} --http-port=8000", [8000, 8001, 8002]),
        ("--model-repository={} --port=9000", [9000, 8001, 8002]),
        ("--model_base_path={}/double", [8500, 8001, 8002]),
        ("--model_base_path={}/double --rest_api_port=8501 --port=8500", [8501, 8500, 8002]),
    ],
)
def test_it_starts_with_every_default(repository, monkeypatch, flags, ports):
    asked, listen = [], socket.create_server

    def on_a_free_port(address, **options):
        asked.append(address)
        return listen((address[0], 0), **options)

    def report(server, _):
        raise StartedError(call(server.http_url, "GET", "/v2/health/ready").status)

    monkeypatch.setattr(socket, "create_server", on_a_free_port)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr("workbench._cli.serve._start_log", lambda *_: None)
    monkeypatch.setattr("workbench._cli.serve._report", report)
    with pytest.raises(StartedError, match="200"):
        main(["serve", *[flag.format(repository) for flag in flags.split()]])
    assert asked == [("127.0.0.1", port) for port in ports]


def test_cpu_pinning_has_an_off_switch(tmp_path):
    assert [parse(flag)[1].pin_cpus for flag in ("", "--pin-cpus=false")] == [True, False]
    with wb.serve(tmp_path, pin_cpus=False, http_port=0, grpc_port=0, metrics_port=0) as server:
        assert not server._core._runtime.options.pin_cpus


@pytest.mark.parametrize(
    ("flags", "code", "phrase"),
    [
        ("--load-model=m", 1, "needs --model-control-mode=explicit"),
        ("--model-control-mode=explicit --load-model=* --load-model=m", 1, "name no other"),
        ("--backend-config=tensorflow", 1, "write it like"),
        ("--cache-config=redis,port=1", 1, "local,size=BYTES"),
        ("--allow-http=false --allow-grpc=false", 1, "no client could reach"),
        ("--grpc-use-ssl=true", 1, "TLS needs --grpc-server-cert and --grpc-server-key"),
        ("--http-server-cert=a.pem", 1, "needs --http-use-ssl=true"),
        ("--grpc-use-ssl-mutual=1 --grpc-server-cert=a --grpc-server-key=b", 1, "--grpc-root-cert"),
        ("--token-file=absent", 1, "cannot read absent: No such file"),
        ("--max-json-depth=0", 1, "must be a whole number from 4 to 1000"),
        ("--http-restricted-api=health:k=v", 1, "is not supported"),
        ("--exit-on-error=maybe", 2, "use true or false"),
        ("--model-control-mode=auto", 2, "explicit"),
        ("--http-prot=1", 2, "unknown flag --http-prot"),
    ],
)
def test_a_wrong_flag_is_named(tmp_path, capsys, flags, code, phrase):
    with pytest.raises(SystemExit) as ended:
        sys.exit(main(["serve", f"--model-repository={tmp_path}", *FREE_PORTS, *flags.split()]))
    assert ended.value.code == code
    assert phrase in capsys.readouterr().err


class Serve:
    def __init__(self, repository, flags):
        command = [sys.executable, "-m", "workbench", "serve", "--model-repository", repository]
        self._file = repository.parent / "output.txt"
        with self._file.open("w") as file:
            self.process = subprocess.Popen(
                [*command, *FREE_PORTS, *flags], stdout=file, stderr=file
            )

    @property
    def output(self):
        return self._file.read_text()

    def url(self, service):
        def printed():
            assert self.process.poll() is None, self.output
            return re.search(rf"Started {service} at (\S+)\n", self.output)

        return eventually(printed)[1]

    def call(self, *request):
        return call(self.url("HTTPService"), *request)

    def serves(self, model):
        return self.call("GET", f"/v2/models/{model}/ready").status == 200


@pytest.fixture
def repository(tmp_path):
    return store_doubler(tmp_path / "models").parent


@pytest.fixture
def serve(repository):
    with contextlib.ExitStack() as stack:

        def start(*flags):
            started = Serve(repository, flags)
            stack.enter_context(started.process)
            stack.callback(started.process.kill)
            return started

        yield start


def test_mode_none_prints_its_table_logs_requests_and_refuses_loads(serve, repository, tmp_path):
    store_doubler(repository, "broken", "max_batch: 1")
    more = store_doubler(tmp_path / "more", "second").parent
    server = serve("--model-store", more, "--exit-on-error=false", "--log-verbose", "1", "--id=x")
    assert server.call("POST", "/v2/models/second/infer", ROW).outputs == {"y": [2, 4, 6]}
    assert server.call("GET", "/v2/health/ready").status == 400
    refused = server.call("POST", "/v2/repository/models/double/load")
    assert refused.status == 503
    assert "--model-control-mode=explicit" in refused.json["error"]
    assert re.search(r"^double +1 +READY$", server.output, re.M)
    assert re.search(r"^broken +UNAVAILABLE: .*config.pbtxt:1: ", server.output, re.M)
    assert re.search(r"HTTP POST /v2/models/second/infer \(.* ms\): 200", server.output)
    assert "--id has no effect" in server.output
    server.process.send_signal(signal.SIGINT)
    assert server.process.wait(60) == 0


def test_mode_poll_follows_the_repository(serve, repository):
    server = serve("--model-control-mode=poll", "--repository-poll-secs=0.05")
    assert server.serves("double/versions/1")
    shutil.copytree(repository / "double/1", repository / "double/2")
    eventually(lambda: server.serves("double/versions/2"))
    shutil.rmtree(repository / "double")
    eventually(lambda: not server.serves("double"))
    assert server.call("POST", "/v2/repository/models/double/load").status == 503
    assert "HTTP GET" not in server.output


def test_mode_explicit_loads_only_what_is_named(serve, repository):
    store_doubler(repository, "later")
    server = serve("--model-control-mode", "explicit", "--load-model", "double")
    assert (server.serves("double"), server.serves("later")) == (True, False)
    assert server.call("POST", "/v2/repository/models/later/load").status == 200
    assert server.serves("later")


def test_a_model_that_fails_to_load_ends_the_server(serve, repository):
    store_doubler(repository, "broken", "max_batch: 1")
    server = serve()
    assert server.process.wait(60) == 1
    assert "failed to load broken; pass --exit-on-error=false" in server.output


@pytest.mark.parametrize("service", ["http", "grpc"])
def test_a_taken_port_ends_the_server(serve, service):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        server = serve(f"--{service}-port={port}")
        assert server.process.wait(60) == 1
    (line,) = server.output.splitlines()
    assert f"port {port} is taken" in line


HELD_MODEL = """
import time
from pathlib import Path
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        Path({entered!r}).touch()
        while not Path({release!r}).exists():
            time.sleep(0.01)
        x = requests[0].inputs()[0].as_numpy()
        return [pb_utils.InferenceResponse([pb_utils.Tensor("y", x)])]
"""
HELD_CONFIG = """
input { name: "x" data_type: TYPE_FP32 dims: [1, 3] }
output { name: "y" data_type: TYPE_FP32 dims: [1, 3] }
"""


@pytest.mark.skipif(sys.platform == "win32", reason="it has no SIGTERM to catch")
def test_sigterm_answers_the_running_and_the_queued_request(serve, repository, tmp_path):
    entered, release = tmp_path / "entered", tmp_path / "release"
    (repository / "held/1").mkdir(parents=True)
    (repository / "held/1/model.py").write_text(
        HELD_MODEL.format(entered=str(entered), release=str(release))
    )
    (repository / "held/config.pbtxt").write_text(HELD_CONFIG)
    server = serve()
    metrics = server.url("Metrics Service")
    x = {"name": "x", "datatype": "FP32", "shape": [1, 3]}
    message = service_pb2.ModelInferRequest(
        model_name="held", inputs=[x], raw_input_contents=[bytes(12)]
    )
    with (
        grpc.insecure_channel(server.url("GRPCInferenceService")) as channel,
        ThreadPoolExecutor() as pool,
    ):
        over_grpc = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer.future(message)
        eventually(entered.exists)
        over_http = pool.submit(server.call, "POST", "/v2/models/held/infer", ROW)
        queued = b'pending_request_count{model="held",version="1"} 1'
        eventually(lambda: queued in call(metrics, "GET", "/metrics").body)
        server.process.terminate()
        eventually(lambda: not server.serves("held"))
        assert server.call("GET", "/v2/health/ready").status == 400
        release.touch()
        assert over_http.result().outputs == {"y": [1, 2, 3]}
        assert over_grpc.result().raw_output_contents == [bytes(12)]
    assert server.process.wait(60) == 0
