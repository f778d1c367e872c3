"""Measure one model, then predict what clients would get from it."""

import argparse
import json
import math
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any

from workbench._base.errors import NotFoundError, RequestError
from workbench._base.files import as_path
from workbench._cli.values import shape

if TYPE_CHECKING:
    from workbench._lab.simulation.simulator import Prediction


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model_folder", type=as_path, help="the folder with config.pbtxt and the version folders")
    traffic = parser.add_mutually_exclusive_group(required=True).add_argument
    traffic("--concurrency", type=int, metavar="N", help="clients that send again once answered")
    traffic("--rate", type=float, metavar="N", help="requests a second, answered or not")
    add("--arrivals", choices=("poisson", "even", "bursty"), help="with --rate (default: poisson)")
    add("--max-queue-delay-microseconds", type=int, metavar="N", help="instead of the config's")
    add("--preferred-batch-size", type=_sizes, metavar="N,N", help="instead of the config's")
    add("--max-batch-size", type=int, metavar="N", help="instead of the config's")
    add("--instance-count", type=int, metavar="N", help="instead of the config's")
    add(
        "--shape",
        type=shape,
        action="append",
        default=[],
        metavar="NAME:N,N",
        help="the shape of an input of variable size, without the batch axis",
    )
    add("--input-data", metavar="FILE", help="'random' (the default), 'zero' or a file as for perf")
    add("--json", action="store_true", help="print the figures as one JSON object")


def run(args: argparse.Namespace) -> int:
    with _output_aside():
        prediction, curve = _predict(args)
    if args.json:
        print(json.dumps(_as_json(prediction), allow_nan=False))
    else:
        print(curve, prediction, sep="\n\n")
    return 0


def _predict(args: argparse.Namespace) -> tuple["Prediction", object]:
    from workbench._api import Server
    from workbench._lab.simulation.scenarios import SETTINGS, traffic_of
    from workbench._lab.simulation.simulator import Prediction
    from workbench._server import RuntimeOptions
    from workbench._triton.network import Listen, NetworkOptions

    traffic_of(args.concurrency, args.rate, args.arrivals, seed=0)
    folder = _model_folder(args.model_folder)
    options = RuntimeOptions(startup_models=(), drain_seconds=5)
    with Server([folder.parent], options, NetworkOptions(Listen(0), None, None)) as server:
        prediction = server.load(folder.name).simulate(
            args.concurrency,
            rate=args.rate,
            arrivals=args.arrivals,
            inputs=args.input_data,
            shapes=dict(args.shape),
            requests=20_000,
            **{name: getattr(args, name) for name in SETTINGS},
        )
    assert isinstance(prediction, Prediction)
    return prediction, prediction._simulator.curve


def _model_folder(given: Path) -> Path:
    # Not resolved, since a link's own name is the model's name.
    folder = Path(os.path.abspath(given))  # noqa: PTH100
    if not folder.is_dir():
        raise NotFoundError(f"{given} is not a folder; name the one that holds config.pbtxt")
    children = [child for child in folder.iterdir() if child.is_dir()]
    if (folder / "config.pbtxt").exists() or any(child.name.isdigit() for child in children):
        return folder
    models = sorted(child.name for child in children if (child / "config.pbtxt").exists())
    hint = f"try {given / models[0]}" if models else "name the folder of one model"
    raise RequestError(f"{given} holds no config.pbtxt and no version folder; {hint}")


@contextmanager
def _output_aside() -> Iterator[None]:
    """Whatever a model or its runtime prints goes to standard error."""
    sys.stdout.flush()
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)


def _as_json(prediction: "Prediction") -> dict[str, Any]:
    def rounded(value: float) -> float | None:
        return None if math.isnan(value) else round(value, 4)

    return {
        "throughput": rounded(prediction.throughput),
        "latency_ms": {key: rounded(ms) for key, ms in prediction.latency_ms.items()},
        "mean_batch_size": rounded(prediction.mean_batch_size),
        "errors": prediction.errors,
        "settings": prediction.settings,
        "marks": list(prediction.marks),
        "notices": list(prediction.notices),
    }


def _sizes(text: str) -> list[int]:
    try:
        return [int(size) for size in text.split(",") if size.strip()]
    except ValueError:
        raise argparse.ArgumentTypeError(f"'{text}' is not whole numbers such as 4,8") from None
