"""`serve_on_ray`: a repository on several replicas behind one address."""

import os
from collections.abc import Iterable
from typing import Any

from workbench._api.remote import Connection
from workbench._base.display import Table
from workbench._base.files import as_path
from workbench._base.ranges import number, whole_number
from workbench._deploy.deployment import Replicas
from workbench._deploy.ray_serving import RayApplication
from workbench._triton.client import Endpoint
from workbench._triton.network import Listen

_USUAL_PORT = 8000
_latest: list["Deployment"] = []


def serve_on_ray(
    repository: str | os.PathLike[str],
    *,
    models: Iterable[str] | None = None,
    replicas: int = 2,
    max_replicas: int | None = None,
    cpus: float = 1,
    gpus: float = 0,
    http_port: int | None = None,
    http_address: str = "127.0.0.1",
    allow_other_accounts: bool = False,
) -> "Deployment":
    """Serve a model repository over HTTP from Ray Serve replicas. Return the `Deployment`.

    `repository` is the folder, and `models` names the models to serve; the default is all.
    `replicas` is how many copies run. With `max_replicas`, Ray adds more under load. `cpus` and
    `gpus` are reserved for each replica. It listens on `http_address` and `http_port`, by default
    on loopback at 8000, or at a free port if that is busy.

    It uses the cluster that `ray.init` has joined, or else starts a private one. A private cluster
    on loopback refuses the host's other accounts, unless `allow_other_accounts=True`. A second call
    replaces the first call's deployment.
    """
    counts = Replicas.of(replicas, max_replicas)
    cpus, gpus = number("cpus", cpus, 0, 1024), number("gpus", gpus, 0, 64)
    port = _USUAL_PORT if http_port is None else whole_number("http_port", http_port, 0, 65535)
    listen = Listen(port, http_address, or_any_free=http_port is None)
    application = RayApplication(as_path(repository).resolve(), models)
    while _latest:  # only now, so that a refused call leaves it serving
        _latest.pop().stop()
    application.start(counts, listen, cpus, gpus, allow_other_accounts is True)
    _latest.append(Deployment(application))
    return _latest[0]


class Deployment(Connection):
    """Replicas on Ray, made by `serve_on_ray`. `deployment[name]` is a `RemoteModel`."""

    def __init__(self, application: RayApplication) -> None:
        self._application = application
        super().__init__(Endpoint(application.url))

    @property
    def http_url(self) -> str:
        """The HTTP address that the replicas share, such as "127.0.0.1:8000"."""
        return self._application.url

    def replicas(self) -> list[dict[str, Any]]:
        """Return the live replicas, each with its `name`, `pid` and count of `requests`."""
        return self._application.replicas() if self.running else []

    def stop(self) -> None:
        """End the replicas, and the cluster if it is the private one."""
        super().close()
        self._application.stop()

    def close(self) -> None:
        """The same as `stop`."""
        self.stop()

    def _table(self) -> Table:
        if not self.running:
            return Table([], [], "Stopped deployment")
        rows = [(each["name"], each["pid"], each["requests"]) for each in self.replicas()]
        title = f"Serving {', '.join(self._application.names)} on Ray: HTTP {self.http_url}"
        return Table(["Replica", "Process", "Requests"], rows, title, self._application.notices)
