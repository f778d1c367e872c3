"""`workbench ray`: a repository on Ray Serve, until it is interrupted."""

import argparse
import contextlib
import signal
import time

from workbench._base.errors import UnavailableError
from workbench._cli.export import add_model_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add = parser.add_argument
    add("--replicas", type=int, default=2, metavar="N", help="the fewest; default: 2")
    add("--max-replicas", type=int, metavar="N", help="scale up to this many with the load")
    add("--cpus", type=float, default=1, metavar="N", help="reserved for each replica; default: 1")
    add("--gpus", type=float, default=0, metavar="N", help="the same; may be a fraction")
    add("--http-port", type=int, default=8000, metavar="PORT", help="default: 8000")
    add("--http-address", default="127.0.0.1", metavar="ADDRESS", help="default: 127.0.0.1")
    add("--cluster", metavar="HOST:PORT", help="a running Ray cluster; default: a private one")


def run(args: argparse.Namespace) -> int:
    from workbench._api import serve_on_ray
    from workbench._base import frameworks

    if args.cluster:
        frameworks.require("ray")
        import ray

        try:
            ray.init(address=args.cluster)
        except (ConnectionError, ValueError) as error:
            raise UnavailableError(f"cannot join the cluster at {args.cluster}: {error}") from None
    with serve_on_ray(
        args.model_repository,
        models=args.model,
        replicas=args.replicas,
        max_replicas=args.max_replicas,
        cpus=args.cpus,
        gpus=args.gpus,
        http_port=args.http_port,
        http_address=args.http_address,
        allow_other_accounts=True,  # as `workbench serve` does; no call can change a deployment
    ) as deployment:
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # in place of Ray's own
        with contextlib.suppress(KeyboardInterrupt):
            print(deployment, f"Started HTTPService at {deployment.http_url}", sep="\n", flush=True)
            while True:
                time.sleep(60)
    return 0
