"""A KServe v2 server with no extensions: JSON only, no configs, no statistics.

It serves every model name, and gives back its inputs as its outputs.
"""

import json
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from workbench._triton.client import Endpoint


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)


class PlainServer(ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.endpoint = Endpoint(f"127.0.0.1:{self.server_port}")
        self.connections = []
        self.received = []  # the path and the JSON of each inference request
        self.keep_alive = True
        self.answer = lambda request: (200, {"outputs": request["inputs"]})

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
        self.hang_up()

    def hang_up(self):
        for connection in list(self.connections):
            if connection.fileno() != -1:
                try:
                    connection.shutdown(socket.SHUT_RDWR)
                except OSError:
                    continue

    def process_request(self, request, client_address):
        self.connections.append(request)
        super().process_request(request, client_address)

    def handle_error(self, request, client_address):
        """Clients in these tests leave without warning."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        if self.path.endswith("/v2"):
            self._reply(200, {"name": "plain", "extensions": []})
        elif self.path.endswith(("/config", "/stats")):
            self._reply(404, {"detail": "Not Found"})
        else:
            tensor = {"name": "x", "datatype": "FP32", "shape": [-1, 2]}
            self._reply(200, {"name": "echo", "inputs": [tensor], "outputs": [tensor]})

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        request = json.loads(
            body[: int(self.headers["Inference-Header-Content-Length"] or len(body))]
        )
        self.server.received.append((self.path, request))
        self._reply(*self.server.answer(request))

    def _reply(self, status, document):
        body = document if isinstance(document, bytes) else json.dumps(document).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        if not self.server.keep_alive:
            self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
