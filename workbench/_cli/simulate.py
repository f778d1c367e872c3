"""Measure one model or ensemble, then predict what clients would get from it."""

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

_STEP_FIGURES = ("queue_ms", "compute_ms", "mean_batch_size", "busy")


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
    add("--pad-to", type=_length, metavar="N", help="pad each batch to N, or to its 'longest'")
    add(
        "--step",
        type=_step_setting,
        action="append",
        default=[],
        metavar="MODEL:SETTING=VALUE",
        help="one of those settings for a model of an ensemble, as in encoder:instance_count=2",
    )
    add("--batching", choices=("static", "continuous"), help="for a model that streams")
    add("--output-lengths", type=_sizes, metavar="N,N", help="responses that its requests get")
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
    print(_report(prediction, curve, args.json))
    return 0


def _report(prediction: "Prediction", curve: object, as_json: bool) -> str:
    from workbench._lab.simulation.measurement_cache import MEASURE_AGAIN

    if as_json:
        text = json.dumps(_as_json(prediction), allow_nan=False)
    else:
        costs = [line for line in repr(curve).splitlines() if line not in prediction.notices]
        text = "\n".join([*costs, "", repr(prediction)])
    return text.replace(MEASURE_AGAIN, "run this command again")


def _predict(args: argparse.Namespace) -> tuple["Prediction", object]:
    from workbench._api import Server
    from workbench._lab.simulation.costs import StepCurves
    from workbench._lab.simulation.scenarios import SETTINGS, traffic_of
    from workbench._lab.simulation.simulator import Prediction
    from workbench._server import RuntimeOptions
    from workbench._triton.network import Listen, NetworkOptions

    traffic_of(args.concurrency, args.rate, args.arrivals, seed=0)
    folder = _model_folder(args.model_folder)
    options = RuntimeOptions(startup_models=(), drain_seconds=5)
    steps: dict[str, dict[str, Any]] = {}
    for model, setting, value in args.step:
        steps.setdefault(model, {})[setting] = value
    with Server([folder.parent], options, NetworkOptions(Listen(0), None, None)) as server:
        served = server.load(folder.name)
        settings = {name: getattr(args, name) for name in (*SETTINGS, "pad_to")}
        given = [name for name, value in settings.items() if value is not None]
        if given and served._served(None).steps:
            raise RequestError(
                f"an ensemble has no {given[0]} of its own; write --step MODEL:{given[0]}=VALUE"
            )
        prediction = served.simulate(
            args.concurrency,
            rate=args.rate,
            arrivals=args.arrivals,
            inputs=args.input_data,
            shapes=dict(args.shape),
            requests=None if served._served(None).decoupled or args.output_lengths else 20_000,
            steps=steps or None,
            batching=args.batching,
            output_lengths=args.output_lengths,
            **settings,
        )
    assert isinstance(prediction, Prediction)
    simulator = prediction._simulator
    return prediction, StepCurves(simulator.curves) if prediction.steps else simulator.curve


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

    def spread(times: dict[str, float] | None) -> dict[str, float | None] | None:
        return {key: rounded(ms) for key, ms in times.items()} if times else None

    rate = prediction.responses_per_second
    return {
        "throughput": rounded(prediction.throughput),
        "latency_ms": spread(prediction.latency_ms),
        "responses_per_second": rate and rounded(rate),
        "first_response_ms": spread(prediction.first_response_ms),
        "between_responses_ms": spread(prediction.between_responses_ms),
        "ranges": {key: list(map(rounded, ends)) for key, ends in prediction.ranges.items()},
        "mean_batch_size": rounded(prediction.mean_batch_size),
        "padding": rounded(prediction.padding),
        "steps": {
            name: {key: rounded(getattr(step, key)) for key in _STEP_FIGURES}
            for name, step in prediction.steps.items()
        },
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


def _length(text: str) -> int | str:
    return int(text) if text.isdecimal() else text


def _step_setting(text: str) -> tuple[str, str, object]:
    place, equals, value = text.partition("=")
    model, _, setting = place.strip().rpartition(":")
    if not (model and equals):
        raise argparse.ArgumentTypeError(f"write it like encoder:instance_count=2, not {text!r}")
    setting = setting.replace("-", "_")
    return model, setting, (_sizes if setting == "preferred_batch_size" else _length)(value.strip())
