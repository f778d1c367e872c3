"""`workbench demo`: the whole journey with no browser."""

import argparse
import sys
import tempfile
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from workbench._base.display import Table

if TYPE_CHECKING:
    from workbench import Model
    from workbench.mnist import Digits

_CLIENTS = 32
_SETTINGS: dict[str, dict[str, Any]] = {
    "on": {},
    # Removing dynamic_batching is not enough: completion would switch it on again.
    "off": {"max_batch_size": 1},
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--epochs", type=int, default=10, help="default 10")
    parser.add_argument("--network", default="tutorial", help="tutorial (default), cnn or wide")
    parser.add_argument("--data-dir", metavar="DIR", help="a folder with the four MNIST files")
    parser.add_argument(
        "--seconds", type=float, help="for each measurement; default: until it settles"
    )


def run(args: argparse.Namespace) -> int:
    import workbench as wb
    from workbench._api.examples import examples_root

    print(f"1. Train the {args.network} network for {args.epochs} epochs")
    network = _train(args)
    with tempfile.TemporaryDirectory(prefix="workbench-demo-") as repository:
        config = Path(repository, "mnist", "config.pbtxt")
        config.parent.mkdir()
        config.write_bytes((examples_root() / "model_repository/mnist/config.pbtxt").read_bytes())
        with wb.serve(repository, http_port=0, grpc_port=0, metrics_port=0) as server:
            print(f"\n2. Export and serve it: HTTP {server.http_url}, gRPC {server.grpc_url}")
            model = server.add("mnist", network)
            _print_indented(*model.notices)
            digits = wb.mnist.load(args.data_dir)
            print(f"\n3. Classify {len(digits.test_labels):,} test digits")
            for label, protocol in (("HTTP", "http"), ("gRPC", "grpc")):
                _print_indented(f"{label} accuracy: {_accuracy(model, digits, protocol):.2%}")
            print(f"\n4. Batching on against off, with {_CLIENTS} clients over HTTP")
            _print_indented(*_compare_batching(model, args.seconds).text().splitlines())
    return 0


def _train(args: argparse.Namespace) -> Any:
    from workbench import mnist

    training = mnist.train(network=args.network, epochs=args.epochs, data_dir=args.data_dir)
    while sys.stdout.isatty() and not training.done:
        print(f"\r   {training.progress:4.0%} {training.stage}\033[K", end="", flush=True)
        time.sleep(0.2)
    network = training.result()
    print("\r\033[K" if sys.stdout.isatty() else "", end="")
    _print_indented(*training.notices, f"Keras accuracy: {training.accuracy:.2%}")
    return network


def _accuracy(model: "Model", digits: "Digits", protocol: str) -> float:
    size, correct = model.config["max_batch_size"], 0
    for start in range(0, len(digits.test_labels), size):
        scores = model.infer(digits.test_images[start : start + size], protocol=protocol)["dense_1"]
        correct += int((scores.argmax(axis=1) == digits.test_labels[start : start + size]).sum())
    return correct / len(digits.test_labels)


def _compare_batching(model: "Model", seconds: float | None) -> Table:
    from workbench._lab.figures import with_marks

    runs = {}
    for label, settings in _SETTINGS.items():
        model.configure(**settings)
        [runs[label]] = model.benchmark(_CLIENTS, seconds=seconds).result()
    gain = runs["on"].throughput / runs["off"].throughput
    return Table(
        ["batching", "requests/s", "p50 ms", "p99 ms", "mean batch"],
        [
            (
                with_marks(label, run.marks),
                f"{run.throughput:,.0f}",
                f"{run.latency_ms['p50']:.2f}",
                f"{run.latency_ms['p99']:.2f}",
                f"{run.mean_batch_size:.1f}",
            )
            for label, run in runs.items()
        ],
        notes=[
            f"Throughput with batching is {gain:.2f} times that without.",
            *(
                f"With batching {label}: {notice}"
                for label in runs
                for notice in runs[label].notices
            ),
        ],
    )


def _print_indented(*lines: str) -> None:
    for line in lines:
        print(f"   {line}", flush=True)
