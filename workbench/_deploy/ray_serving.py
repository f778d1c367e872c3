"""A repository as a Ray Serve application. Ray routes, scales and restarts the replicas."""

import logging
import math
import re
import sys
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from workbench._base import frameworks
from workbench._base.cpus import core_count
from workbench._base.errors import LoadError, UnavailableError
from workbench._deploy.deployment import (
    APPLICATION,
    Replicas,
    refuse_sequences_on_ray,
    requests_to_fill,
    select_models,
)
from workbench._deploy.ray_cluster import start_private_cluster
from workbench._triton.network import Listen, is_loopback, open_listener, url_of

# Serve's own limit of 5 would keep every batch below that size.
_REQUESTS_PER_REPLICA = 4096
_LOGGING = {"log_level": "ERROR", "enable_access_log": False}


class RayApplication:
    """Runs on the cluster that this process has joined, or else on a private one."""

    def __init__(self, repository: Path, models: Iterable[str] | None) -> None:
        self._repository, self._models = repository, select_models([repository], models)
        refuse_sequences_on_ray(self._models.values())
        frameworks.require("ray", "ray", "starlette")
        self.names = [folder.name for folder in self._models]
        self.notices: list[str] = []

    def start(
        self, replicas: Replicas, listen: Listen, cpus: float, gpus: float, other_accounts: bool
    ) -> None:
        is_open, private_at = not is_loopback(listen.address), None
        with ExitStack() as on_failure:
            if "ray" in sys.modules and sys.modules["ray"].is_initialized():
                if not listen.port:
                    raise UnavailableError("on a cluster of your own, give the HTTP port's number")
                host = f"[{listen.address}]" if ":" in listen.address else listen.address
                self.url = f"{host}:{listen.port}"
            else:
                with open_listener("HTTP", listen, self.notices) as claimed:  # free again for Serve
                    self.url = url_of(claimed)
                    if not (is_open or other_accounts):
                        private_at = claimed.getsockname()[:2]
                    cores = max(core_count(), math.ceil(cpus * replicas.most))
                    start_private_cluster(cores, on_failure)
                _check_gpus(gpus * replicas.fewest)
            from ray import serve

            from workbench._deploy.ray_replica import Replica

            logging.getLogger("ray.serve").setLevel(logging.ERROR)
            port = int(self.url.rpartition(":")[2])
            serve.start(
                http_options={"host": listen.address, "port": port}, logging_config=_LOGGING
            )
            on_failure.callback(serve.delete, APPLICATION)
            deployment = serve.deployment(
                **_scaling(replicas, requests_to_fill(self._models.values())),
                max_ongoing_requests=_REQUESTS_PER_REPLICA,
                max_constructor_retry_count=1,
                ray_actor_options={"num_cpus": cpus, "num_gpus": gpus},
                logging_config=_LOGGING,
            )(Replica)
            bound = deployment.bind(str(self._repository), self.names, is_open, private_at)
            try:
                self._handle = serve.run(bound, name=APPLICATION)
            except RuntimeError as error:
                raise LoadError(_cause(error, serve.status())) from error
            if is_open:
                self.notices.append("Anyone who can reach this machine can call the server.")
            self._cleanup = on_failure.pop_all()

    def replicas(self) -> list[dict[str, Any]]:
        from ray.exceptions import RayError
        from ray.serve.exceptions import RayServeException

        def ask() -> Any:
            return self._handle.broadcast("describe").results(timeout_s=10, return_exceptions=True)

        # Serve refuses to wait on a thread that runs an event loop, as a kernel's does.
        with suppress(RayError, RayServeException, TimeoutError), ThreadPoolExecutor(1) as thread:
            found = thread.submit(ask).result()
            return sorted((each for each in found if isinstance(each, dict)), key=str)
        return []

    def stop(self) -> None:
        self._cleanup.close()


def _scaling(replicas: Replicas, target: int) -> dict[str, Any]:
    if replicas.fewest == replicas.most:
        return {"num_replicas": replicas.fewest}
    return {
        "autoscaling_config": {
            "min_replicas": replicas.fewest,
            "max_replicas": replicas.most,
            "target_ongoing_requests": target,
        }
    }


def _check_gpus(wanted: float) -> None:
    """Ray would wait for ever for more to join."""
    if wanted > (present := sys.modules["ray"].cluster_resources().get("GPU", 0)):
        raise UnavailableError(
            f"the replicas need {wanted:g} GPUs in all, but Ray finds {present:g} here; "
            "ask for fewer, or for a fraction of one for each replica"
        )


def _cause(error: Exception, status: Any) -> str:
    """The replica's own message, from within the traceback in Serve's status."""
    application = status.applications.get(APPLICATION)
    messages = [each.message for each in application.deployments.values()] if application else []
    whole, *own = re.split(r"workbench\._\S+Error: ", " ".join(messages) or str(error), maxsplit=1)
    return own[0].strip() if own else f"Ray Serve could not start a replica: {whole}"
