"""A client for any KServe v2 server. It knows nothing of ours."""

from workbench._triton.client.client import Client
from workbench._triton.client.endpoint import Endpoint
from workbench._triton.client.result import InferResult
from workbench._triton.client.snippets import as_curl, as_python, curl_start

__all__ = ["Client", "Endpoint", "InferResult", "as_curl", "as_python", "curl_start"]
