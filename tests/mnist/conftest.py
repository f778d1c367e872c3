import socket

import pytest

from workbench.mnist import _files


@pytest.fixture(autouse=True)
def no_internet(monkeypatch, tmp_path):
    """An empty cache, and a download address on loopback where nothing listens."""
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    monkeypatch.delenv("WORKBENCH_MNIST_DIR", raising=False)
    for name in ("http_proxy", "https_proxy", "all_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setattr(_files, "URL", f"http://127.0.0.1:{closed.getsockname()[1]}/")
        yield


@pytest.fixture
def silent_network(monkeypatch):
    """Takes connections and never answers."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        monkeypatch.setattr(_files, "URL", f"http://127.0.0.1:{listener.getsockname()[1]}/")
        yield
