"""HTTP, gRPC and metrics: thin translations onto one set of operations."""

from workbench._server.frontends.listeners import Listeners

__all__ = [
    "Listeners",
]
