from tests.models.python_backend.conftest import server  # noqa: F401 - one for each module
