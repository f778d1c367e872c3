"""What a cell that spins in Python does to the latency of the server in its kernel.

    python benchmarks/busy_kernel.py [--rounds N] [--seconds S] [--switch-interval-us US ...]

A real kernel serves a network of the tutorial's shape as ONNX, with the tutorial's batching, first
in its own process and then with `process=True`. This process is the one client, over HTTP with
binary tensors. Idle and spinning turns alternate, and the ratio is the median of the rounds'.
Needs the test extra.
"""

import argparse
import json
import os
import socket
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from statistics import median

from jupyter_client import KernelManager

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.lab.simulation.models import dense_network
from workbench._base.display import Table

START = """
import sys, workbench as wb
server = wb.serve({folder!r}, process={process}, http_port=0, grpc_port=0, metrics_port=0)
server["net"].configure(
    max_batch_size=32, preferred_batch_size=[4, 8], max_queue_delay_microseconds=100,
    instance_count=2,
)
"""
SPIN = "print('spinning', flush=True)\nwhile True: pass"


class Client:
    """As little work of its own as can be, since that would flatter the ratio."""

    def __init__(self, url, name):
        host, port = url.split(":")
        self._socket = socket.create_connection((host, int(port)))
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._replies = self._socket.makefile("rb")
        tensor = {"name": name, "datatype": "FP32", "shape": [1, 784]}
        tensor["parameters"] = {"binary_data_size": 784 * 4}
        head = json.dumps({"inputs": [tensor], "parameters": {"binary_data_output": True}})
        self._request = (
            f"POST /v2/models/net/infer HTTP/1.1\r\nHost: {url}\r\n"
            f"Inference-Header-Content-Length: {len(head)}\r\n"
            f"Content-Length: {len(head) + 784 * 4}\r\n\r\n{head}"
        ).encode() + bytes(784 * 4)

    def p50_ms(self, seconds):
        times, deadline = [], time.perf_counter() + seconds
        while (began := time.perf_counter()) < deadline:
            self._socket.sendall(self._request)
            status, *headers = iter(self._replies.readline, b"\r\n")
            size = next(h[15:] for h in headers if h.lower().startswith(b"content-length:"))
            body = self._replies.read(int(size))
            times.append(1000 * (time.perf_counter() - began))
            if b" 200 " not in status:
                sys.exit(f"the server refused the request: {body}")
        return median(times)


class Kernel:
    def __init__(self, folder):
        os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        self._manager = KernelManager()
        self._manager.start_kernel(cwd=folder)
        self._client = self._manager.client()
        self._client.start_channels()
        self._client.wait_for_ready(60)

    def run(self, code):
        printed = []
        reply = self._client.execute_interactive(
            code, output_hook=lambda message: printed.append(message["content"].get("text", ""))
        )
        if reply["content"]["status"] != "ok":
            sys.exit(f"the kernel failed: {reply['content']}")
        return "".join(printed).strip()

    @contextmanager
    def spinning(self):
        self._client.execute(SPIN, stop_on_error=False)
        while self._client.get_iopub_msg()["msg_type"] != "stream":
            pass
        yield
        self._manager.interrupt_kernel()
        self._client.get_shell_msg()

    def close(self):
        self._client.stop_channels()
        self._manager.shutdown_kernel()


def measure(kernel, client, options):
    client.p50_ms(0.3)
    rounds = []
    for _ in range(options.rounds):
        idle = client.p50_ms(options.seconds)
        with kernel.spinning():
            rounds.append((idle, client.p50_ms(options.seconds)))
    idle, spinning = map(median, zip(*rounds, strict=True))
    return f"{idle:.2f}", f"{spinning:.2f}", f"{median(busy / calm for calm, busy in rounds):.1f}"


def rows(kernel, folder, options):
    for process in (False, True):
        kernel.run(START.format(folder=folder, process=process))
        facts = kernel.run("print(server.http_url, server['net'].metadata()['inputs'][0]['name'])")
        client = Client(*facts.split())
        yield "process=True" if process else "in the kernel", *measure(kernel, client, options)
        for interval in [] if process else options.switch_interval_us:
            kernel.run(f"sys.setswitchinterval({interval / 1e6})")
            yield f"in the kernel, switching at {interval} µs", *measure(kernel, client, options)
        kernel.run("server.stop()")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=1, help="for each turn")
    parser.add_argument("--switch-interval-us", type=int, nargs="+", default=[5000])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        dense_network(Path(folder) / "net", [784, 128, 10])
        kernel = Kernel(folder)
        try:
            header = ["Server", "Idle p50, ms", "Spinning p50, ms", "Ratio"]
            print(Table(header, list(rows(kernel, folder, options))).text())
        finally:
            kernel.close()


if __name__ == "__main__":
    main()
