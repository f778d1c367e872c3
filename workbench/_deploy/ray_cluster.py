"""A Ray cluster of one node that talks to nothing but this machine.

Ray 2.61 has no setting for the four things that are patched here, which is why pyproject.toml pins
its minor version. If Ray renames one of them, the patch raises an error.
"""

import logging
import os
import sys
from contextlib import ExitStack
from types import ModuleType
from unittest import mock

from workbench._base.errors import UnavailableError
from workbench._base.files import TemporaryFolder
from workbench._triton.network import is_loopback

_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Despite its name, this holds on Linux too. Otherwise each process listens on every
    # interface, and finds its own address by aiming a socket at a public one.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # With this, Serve listens on every interface whatever address it is given.
    "RAY_SERVE_ENABLE_HA_PROXY": "0",
}


def start_private_cluster(cpus: int, cleanup: ExitStack) -> None:
    """Start the cluster and connect to it. It ends when `cleanup` closes or this process ends."""
    # Ray opens its own folder, with the logs and sockets in it, to every account. The path must be
    # short enough for a socket, which that of macOS's temporary folder is not.
    parent = os.environ.get("RAY_TMPDIR") or ("/tmp" if sys.platform == "darwin" else None)
    private = TemporaryFolder("ray-", parent)
    cleanup.callback(lambda: private.remove())  # it goes as soon as nothing holds `private`
    with mock.patch.dict(os.environ, _ENVIRONMENT):
        import ray
        from ray._private import ray_constants, utils
        from ray._private.node import Node

        with (
            # Ray reads the variable for this only when it is imported, which may have been earlier.
            mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
            # Even with the dashboard and usage statistics off, the API server asks three clouds'
            # metadata services where it runs. Serve does not need that server.
            mock.patch.object(Node, "start_api_server"),
            # The dashboard's agent then leaves out its HTTP and gRPC servers, which take jobs.
            mock.patch.object(utils, "get_dashboard_dependency_error", return_value=ImportError()),
        ):
            _init(ray, cpus, str(private.path / "r"))
    cleanup.callback(ray.shutdown)


def keep_replica_on_loopback() -> None:
    """Serve opens a replica's gRPC port on every interface, once its constructor has returned."""
    import ray
    from ray.serve._private import replica

    if is_loopback(address := ray.util.get_node_ip_address()):
        bind, host = replica.add_port_to_grpc_server, f"[{address}]" if ":" in address else address
        replica.add_port_to_grpc_server = lambda server, _: bind(server, f"{host}:0")


def _init(ray: ModuleType, cpus: int, folder: str) -> None:
    try:
        ray.init(
            address="local",
            num_cpus=cpus,
            resources={"TPU": 0},  # describing a TPU asks Google's metadata service
            include_dashboard=False,
            log_to_driver=False,
            logging_level=logging.ERROR,
            _temp_dir=folder,
        )
    except Exception as error:  # Ray raises plain ones
        ray.shutdown()
        raise UnavailableError(f"Ray could not start on this machine: {error}") from error
    except BaseException:  # an interrupted cell must not leave half a cluster
        ray.shutdown()
        raise
