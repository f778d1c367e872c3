"""A real Ray cluster on loopback, with two replicas."""

import ipaddress
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import tritonclient.http as triton

import workbench as wb
from tests.deploy.models import BATCHING, ECHO, store
from tests.server.faults.test_accounts import NOBODY, connect, needs_root, over_http
from tests.server.protocol.rig import call, tensor
from tests.triton.client.plain_server import wait_until

pytestmark = [pytest.mark.extra("ray"), pytest.mark.slow, pytest.mark.timeout(600)]
ROW = np.array([[1, 2, 3]], np.float32)
COUNT = """backend: "python"
input [ { name: "n" data_type: TYPE_INT32 dims: [ 1 ] } ]
output [ { name: "number" data_type: TYPE_INT32 dims: [ 1 ] } ]
model_transaction_policy { decoupled: true }
"""


def descendants():
    return set(psutil.Process().children(recursive=True))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("ray")
    store(root, "echo", ECHO + BATCHING)
    code = (Path(__file__).parents[1] / "peers/models/count.py").read_text()
    store(root, "count", COUNT, {"1/model.py": code})
    store(root, "broken", ECHO, {"1/model.py": "raise ValueError('no weights')"})
    return root


@pytest.fixture(scope="module")
def deployment(root):
    before = descendants()
    with wb.serve_on_ray(root, models=["echo", "count"], replicas=2, http_port=0) as deployment:
        deployment.before = before
        yield deployment
        started = descendants() - before
    assert psutil.wait_procs(started, 60)[1] == []


def test_the_command_serves_until_it_is_ended(root):
    flags = [f"--model-repository={root}", "--model=echo", "--replicas=1", "--http-port=0"]
    command = [sys.executable, "-m", "workbench", "ray", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = next(line for line in process.stdout if "HTTPService" in line).split()[-1]
            body = {"inputs": [tensor("x", ROW.tolist(), "FP32")]}
            answer = call(url, "POST", "/v2/models/echo/infer", body).json
            started = psutil.Process(process.pid).children(recursive=True)
        finally:
            process.terminate()
    assert answer["outputs"][0]["data"] == [1, 2, 3]
    assert process.returncode == 0
    assert psutil.wait_procs(started, 60)[1] == []


def test_it_listens_and_talks_only_on_loopback(deployment):
    addresses, commands = set(), ""
    for process in descendants() - deployment.before:
        try:
            commands += " ".join(process.cmdline())
            addresses |= {
                end.ip for c in process.net_connections() for end in (c.laddr, c.raddr) if end
            }
        except psutil.NoSuchProcess:
            continue
    assert addresses
    assert all(ipaddress.ip_address(each.removeprefix("::ffff:")).is_loopback for each in addresses)
    assert "raylet" in commands
    assert "dashboard.py" not in commands  # the process that asks clouds' metadata services


@needs_root
def test_another_account_gets_only_probes(deployment):
    url = deployment.http_url
    assert over_http(url, "GET", "/v2/health/ready", user=NOBODY).status == 200
    with connect(url) as owners:
        for headers in ({}, {"X-Forwarded-For": "{}:{}".format(*owners.getsockname())}):
            assert (
                over_http(url, "GET", "/v2/models/echo", None, headers, user=NOBODY).status == 403
            )


def test_the_cluster_needs_its_token_and_keeps_its_files_private(deployment):
    import ray

    node = ray._private.worker._global_node
    assert Path(node.get_temp_dir_path()).parent.stat().st_mode & 0o077 == 0
    program = f"import ray; ray._raylet.GcsClient('{node.gcs_address}').internal_kv_keys(b'')"
    settings = {"RAY_AUTH_TOKEN": "wrong", "RAY_py_gcs_connect_timeout_s": "2"}
    command = [sys.executable, "-c", program]
    assert subprocess.run(command, capture_output=True).returncode == 0
    assert subprocess.run(command, capture_output=True, env=os.environ | settings).returncode


def test_the_routes_answer_as_on_one_server(deployment):
    url = deployment.http_url
    with triton.InferenceServerClient(url) as client:
        assert client.is_server_ready()
        given = [triton.InferInput("x", [1, 3], "FP32").set_data_from_numpy(ROW)]
        squeezed = {
            "request_compression_algorithm": "gzip",
            "response_compression_algorithm": "gzip",
        }
        assert client.infer("echo", given, **squeezed).as_numpy("x_out").tolist() == ROW.tolist()
        with pytest.raises(triton.InferenceServerException, match="one replica only"):
            client.unload_model("echo")
    with pytest.raises(wb.WorkbenchError, match="unexpected shape for input 'x'"):
        deployment["echo"].infer(ROW[:, :2])
    assert call(url, "GET", "/v2/models/absent").status == 404
    assert call(url, "GET", "/v2", None, {"Origin": "http://page.example"}).status == 403
    events = call(url, "POST", "/v2/models/count/generate_stream", {"n": 3}).body.split(b"data: ")
    assert [json.loads(event)["number"] for event in events[1:]] == [0, 1, 2]


def test_replicas_batch_and_their_statistics_add_up(deployment):
    echo = deployment["echo"]
    load = echo.start_load(48)

    def sizes():
        return [each["batch_size"] for each in echo.statistics()["model_stats"][0]["batch_stats"]]

    wait_until(lambda: max(sizes(), default=0) >= 8, 120)  # above Serve's usual limit
    load.stop()
    assert load.result().errors == 0
    counts = [replica["requests"] for replica in deployment.replicas()]
    assert len(counts) == 2
    assert min(counts) > 1
    models = call(deployment.http_url, "GET", "/v2/models/stats").json["model_stats"]
    assert sum(each["inference_stats"]["success"]["count"] for each in models) == sum(counts)


def test_a_replica_killed_under_load_is_replaced(deployment):
    clients = 8
    load = deployment["echo"].start_load(clients)
    wait_until(lambda: any(window["throughput"] for window in load.windows), 120)
    victim, survivor = deployment.replicas()
    process = psutil.Process(victim["pid"])
    assert process in descendants()
    its_models = process.children()
    process.kill()

    def recovered():
        counts = {each["name"]: each["requests"] for each in deployment.replicas()}
        return len(counts.keys() - {victim["name"]}) == 2 and all(counts.values()) and counts

    wait_until(recovered, 240)
    assert recovered()[survivor["name"]] > survivor["requests"]
    load.stop()
    assert load.result().errors <= 2 * clients  # those that it held, or was being sent
    assert psutil.wait_procs(its_models, 60)[1] == []


def test_a_model_that_does_not_load_gives_its_own_reason(deployment, root):
    with pytest.raises(
        wb.WorkbenchError, match=r"(?s)^a replica failed to load 'broken'.*no weights"
    ):
        wb.serve_on_ray(root, models=["broken"], replicas=1, http_port=0)
    assert not deployment.running
