"""Keeps a cell's curl, requests and tritonclient from sending local traffic to a proxy."""

import os

_PROXY_VARIABLES = {"http_proxy", "https_proxy", "all_proxy", "grpc_proxy"}
_LOOPBACK = ("localhost", "127.0.0.1", "::1")


def exempt_loopback() -> None:
    """If a proxy is set, add this machine to `no_proxy`: a proxy elsewhere cannot reach it."""
    if not any(value and name.lower() in _PROXY_VARIABLES for name, value in os.environ.items()):
        return
    # Programs read the upper-case name only if the lower-case one is not set.
    given = os.environ.get("no_proxy") or os.environ.get("NO_PROXY", "")
    hosts = [host.strip() for host in given.split(",") if host.strip()]
    if hosts != ["*"]:  # which curl understands only on its own
        os.environ["no_proxy"] = ",".join(dict.fromkeys([*hosts, *_LOOPBACK]))
