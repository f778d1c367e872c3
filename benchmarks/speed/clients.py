"""wrk and perf_analyzer. Each gives the requests per second, and fails if any request did."""

import csv
import json
import re
import subprocess
import tempfile
from pathlib import Path

_SCRIPT = """
wrk.method = "POST"
wrk.body = io.open("body", "rb"):read("*a")
"""

_LONGEST = 120  # seconds


def http_request(name, array, encoding):
    """The body and its headers."""
    tensor = {"name": name, "datatype": "FP32", "shape": array.shape}
    if encoding == "JSON":
        return json.dumps({"inputs": [tensor | {"data": array.ravel().tolist()}]}).encode(), {}
    tensor["parameters"] = {"binary_data_size": array.nbytes}
    head = json.dumps({"inputs": [tensor], "parameters": {"binary_data_output": True}}).encode()
    return head + array.tobytes(), {"Inference-Header-Content-Length": str(len(head))}


def wrk(address, model, request, clients, seconds, path=None):
    (body, headers), path = request, path or f"/v2/models/{model}/infer"
    command = ["wrk", "-t1", f"-c{clients}", f"-d{seconds}s", "--timeout=30s", "-spost.lua"]
    command += [f"-H{name}: {value}" for name, value in headers.items()]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "body").write_bytes(body)
        Path(folder, "post.lua").write_text(_SCRIPT)
        report = _run([*command, f"http://{address}{path}"], folder)
    if "Non-2xx" in report or "Socket errors" in report:
        raise RuntimeError(f"requests failed:\n{report}")
    return float(re.search(r"Requests/sec:\s+(\S+)", report)[1])


def perf_analyzer(program, protocol, address, model, clients, seconds, flags=()):
    """It always takes three windows, which share the `seconds`."""
    command = [program, "-m", model, "-i", protocol, "-u", address, "-f", "report.csv"]
    command += ["--concurrency-range", str(clients), "--stability-percentage", "999"]
    command += ["--measurement-interval", str(seconds * 1000 // 3), *flags]
    with tempfile.TemporaryDirectory() as folder:
        _run(command, folder)
        with Path(folder, "report.csv").open() as report:
            return float(next(csv.DictReader(report))["Inferences/Second"])


def _run(command, folder):
    # perf_analyzer waits for ever on a stream whose server has crashed.
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=_LONGEST)
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed:\n{done.stdout}{done.stderr}")
    return done.stdout
