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
from workbench._triton.client.stream import Stream, open_stream

__all__ = [
    "Client",
    "Description",
    "Endpoint",
    "InferResult",
    "Stream",
    "Version",
    "as_curl",
    "as_python",
    "curl_start",
    "describe",
    "open_stream",
    "version_number",
    "version_text",
]
