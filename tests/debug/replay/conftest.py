import pytest

import workbench as wb


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """One server for a module's tests, since each model costs a process."""
    repository = tmp_path_factory.mktemp("models")
    with wb.serve(repository, http_port=0, grpc_port=0, metrics_port=0) as running:
        yield running
