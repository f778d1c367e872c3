import os
import signal
from pathlib import Path

import pytest

# Whatever trains, here or in a child process, must not try to download MNIST.
os.environ["WORKBENCH_MNIST_DIR"] = "packaged"
# A shell starts its background jobs deaf to interrupts, which some tests send.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "shared" in item.fixturenames or item.path.parent.name == "peers":
            item.add_marker("reference")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """`@pytest.mark.extra(NAME, *MODULES)` takes what `frameworks.require` does."""
    from workbench._base.frameworks import MissingExtraError, require

    for marker in item.iter_markers("extra"):
        try:
            require(*marker.args)
        except MissingExtraError as error:
            if os.environ.get("WORKBENCH_REQUIRE_EXTRAS") == "1":
                raise
            pytest.skip(str(error))


@pytest.fixture(scope="session")
def shared():
    """The folder of reference data: MNIST, public configs and the tutorials."""
    folder = os.environ.get("WORKBENCH_SHARED")
    if not folder:
        pytest.skip("set WORKBENCH_SHARED to the reference data folder")
    return Path(folder)


@pytest.fixture
def server(tmp_path):
    """A server on free ports, with an empty repository."""
    import workbench as wb

    (tmp_path / "models").mkdir()
    with wb.serve(tmp_path / "models", http_port=0, grpc_port=0, metrics_port=0) as running:
        yield running
