"""A client for any KServe v2 server. It knows nothing of ours."""

from workbench._triton.client.client import (
    Client,
    Description,
    InferResult,
    Version,
    describe,
    version_number,
    version_text,
)
from workbench._triton.client.endpoint import Endpoint
from workbench._triton.client.snippets import as_curl, as_python, curl_start

__all__ = [
    "Client",
    "Description",
    "Endpoint",
    "InferResult",
    "Version",
    "as_curl",
    "as_python",
    "curl_start",
    "describe",
    "version_number",
    "version_text",
]
