import pytest

from tests.triton.client.plain_server import PlainServer


@pytest.fixture
def plain():
    with PlainServer() as server:
        yield server
