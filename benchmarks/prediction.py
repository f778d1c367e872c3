"""How far predictions are from measurements: python benchmarks/prediction.py [SUITE] [--seed N]

The suites are single models, pipelines and streams. Settings are drawn at random, and none is one
that calibration uses. In each round, each model is calibrated afresh, and then each of its settings
is predicted and measured. It ends with the tables of docs/concepts/measurement.md. On an idle
machine all three suites take about eight minutes, and each model under 100 seconds.
"""

import argparse
import random
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import cycle, islice, pairwise, takewhile
from pathlib import Path
from statistics import mean, median

sys.path.insert(0, str(Path(__file__).parents[1]))

import workbench as wb
from tests.lab.simulation.models import (
    asking_for,
    dense_network,
    ensemble,
    joiner,
    sleeper,
    spinner,
    streamer,
)
from workbench._lab.simulation.measurement_cache import OtherPrograms
from workbench._lab.traffic import Traffic

REPLAY_SECONDS = 4
QUIET = 0.08  # the share of the CPU that other programs may use


def undisturbed(work, deadline):
    """Its result, and other programs' share of the CPU. Until `deadline` it insists on quiet."""
    while True:
        others = OtherPrograms()
        if time.monotonic() < deadline:
            time.sleep(0.25)
            if others.share() > 2 * QUIET:
                continue
        result, share = work(), others.share()
        if share < QUIET or time.monotonic() > deadline:
            return result, share


def calibrate(model, inputs, deadline):
    def afresh():
        began = time.monotonic()
        model.cost_curve(inputs=inputs)
        model.simulate(2, inputs=inputs)
        return time.monotonic() - began

    seconds, share = undisturbed(afresh, deadline)
    print(f"{model.name} is calibrated in {seconds:.1f} s; others used {share:.0%}", flush=True)


def draw_batching(chance):
    limit = chance.choice([4, 8, 16, 32])
    return {
        "max_batch_size": limit,
        "max_queue_delay_microseconds": chance.choice([0, 100, 500, 2000, 5000]),
        "preferred_batch_size": chance.choice([[], [], [limit // 2], [limit // 4, limit // 2]]),
        "instance_count": chance.choice([1, 1, 2]),
    }


def draw_steps(model, chance):
    """The step that computes keeps one instance, so that a core stays free."""
    steps = {name: draw_batching(chance) for name in model.simulate(1).settings}
    for name, settings in steps.items():
        if chance.random() < 0.3:
            settings |= {"max_batch_size": 1, "preferred_batch_size": []}
        if name.endswith("spin"):
            settings["instance_count"] = 1
    return {"steps": steps}


def draw_places(model, chance):
    delay = {"max_queue_delay_microseconds": chance.choice([0, 2000, 10_000])}
    return {"max_batch_size": chance.choice([2, 4, 6, 8]), "inputs": STREAM_INPUTS, **delay}


def with_traffic(model, settings, load, chance):
    if load == "few clients":
        return settings | {"concurrency": chance.choice([2, 3, 4, 6])}
    if load == "some clients":
        return settings | {"concurrency": chance.choice([10, 12, 16])}
    if load == "many clients":
        return settings | {"concurrency": chance.choice([16, 24, 32, 64])}
    share = chance.uniform(0.1, 0.35) if load == "light rate" else chance.uniform(0.35, 0.7)
    capacity = model.simulate(128, **settings).throughput
    arrivals = chance.choice(["poisson", "poisson", "even", "bursty"])
    traffic = {"rate": round(capacity * share), "arrivals": arrivals}
    if "inputs" in settings:
        # A few seconds hold too few streams to stand for a rate, so both sides get the same ones.
        times = takewhile(lambda at: at < REPLAY_SECONDS, Traffic._of(**traffic)._schedule())
        traffic = {"arrivals": list(times)}
    return settings | traffic


def pipeline(**steps):
    """Each step has its kind, the steps that it reads, and its ms for a batch and for a request."""

    def store(folder):
        def named(names):
            return " ".join(n if n == "x" else f"{folder.name}_{n}" for n in names.split())

        for name, (kind, _, *ms) in steps.items():
            kind(folder.with_name(named(name)), *ms)
        ensemble(folder, **{named(name): named(step[1]) for name, step in steps.items()})

    return store


@dataclass
class Suite:
    models: dict  # what stores each in a folder
    draw: Callable  # a model's settings
    loads: tuple
    targets: dict
    settings: int  # for each model
    rounds: int = 1
    seconds: float = 2
    inputs: list | None = None


LABELS = {
    "tutorial": "The tutorial's network (784-128-10), as ONNX",
    "wide": "A wide network (784-2048-2048-10), as ONNX",
    "sleeper": "A Python model that sleeps for 4 ms, plus 0.25 ms for each request",
    "chain": "A chain with one step that computes",
    "fan-out": "A fan-out",
    "join": "A join",
    "static": "Static, 4 ms an iteration",
    "iterative": "Continuous, 4 ms",
    "quick": "Continuous, 2 ms",
    "throughput": "Throughput",
    "mean": "Mean latency",
    "p99": "p99 latency",
    "responses_per_second": "Responses a second",
    "first_response": "First response",
}
STREAM_INPUTS = asking_for(random.Random(0).choices([3, 5, 8, 12, 30], k=23))
SUITES = {
    "models": Suite(
        {
            "tutorial": lambda folder: dense_network(folder, [784, 128, 10]),
            "wide": lambda folder: dense_network(folder, [784, 2048, 2048, 10]),
            "sleeper": lambda folder: sleeper(folder, batch_ms=4, request_ms=0.25),
        },
        lambda model, chance: draw_batching(chance),
        ("few clients", "many clients", "light rate", "many clients", "heavy rate"),
        {"throughput": 0.10, "mean": 0.10, "p99": 0.15},
        settings=15,
        rounds=2,
    ),
    "pipelines": Suite(
        {
            "chain": pipeline(
                a=(sleeper, "x", 2, 0.2), spin=(spinner, "a", 3, 0.5), c=(sleeper, "spin", 6, 0.1)
            ),
            "fan-out": pipeline(
                a=(sleeper, "x", 3, 0.1),
                b=(sleeper, "a", 8, 0.5),
                c=(sleeper, "a", 4, 1),
                d=(joiner, "b c", 2, 0),
            ),
            "join": pipeline(
                a=(sleeper, "x", 10, 0.2), b=(sleeper, "x", 2, 1.5), c=(joiner, "a b", 5, 0.3)
            ),
        },
        draw_steps,
        ("few clients", "many clients", "light rate", "some clients", "heavy rate"),
        {"throughput": 0.10, "mean": 0.10},
        settings=8,
    ),
    "streams": Suite(
        {
            "static": lambda folder: streamer(folder, 4, 0.25, continuous=False),
            "iterative": lambda folder: streamer(folder, 4, 0.25, continuous=True),
            "quick": lambda folder: streamer(folder, 2, 0.1, continuous=True),
        },
        draw_places,
        ("few clients", "some clients", "light rate", "many clients", "heavy rate"),
        {"responses_per_second": 0.10, "first_response": 0.10},
        settings=5,
        seconds=3,
        inputs=STREAM_INPUTS,
    ),
}


@dataclass
class Setting:
    suite: Suite
    load: str
    arguments: dict
    rounds: list = field(default_factory=list)  # of figures: (predicted, measured)
    ranges: list = field(default_factory=list)  # each round's predicted ones

    def judge(self, model, deadline):
        predicted = model.simulate(**self.arguments)
        check = partial(
            predicted.measure, None if predicted.traffic._replayed else self.suite.seconds
        )
        comparison, share = undisturbed(lambda: check().result(), deadline)
        pairs = {key: comparison._pairs()[key] for key in self.suite.targets}
        self.rounds.append([{key: pair[side] for key, pair in pairs.items()} for side in (0, 1)])
        self.ranges.append(predicted.ranges)
        measured, error, held = self.rounds[-1][1], self.errors()[-1], self.held()[-1]
        cells = "".join(
            f"{measured[key]:10,.2f} {error[key]:+5.0%}{' ' if held[key] else '*'}" for key in error
        )
        configs = predicted.settings.values() if predicted.steps else [predicted.settings]
        config = "; ".join(" ".join(map(str, each.values())) for each in configs)
        print(f"{model.name:10}{predicted.traffic!s:23}{cells}{share:6.0%}  {config}", flush=True)

    def held(self):
        return [
            {key: ranges[key][0] <= value <= ranges[key][1] for key, value in measured.items()}
            for ranges, (_, measured) in zip(self.ranges, self.rounds, strict=True)
        ]

    def errors(self):
        return [error_of(*pair) for pair in self.rounds]

    def drifts(self):
        """The error of taking one round's measurement as the prediction for the next."""
        return [error_of(*pair) for pair in pairwise(measured for _, measured in self.rounds)]


def error_of(predicted, measured):
    return {key: predicted[key] / measured[key] - 1 for key in measured}


def summary(settings, key):
    """The median error, and a table's cells for it, the remeasuring, the coverage and the width."""
    error = median(abs(error[key]) for each in settings for error in each.errors())
    drifts = [abs(drift[key]) for each in settings for drift in each.drifts()]
    held = mean(held[key] for each in settings for held in each.held())
    width = median(ranges[key][1] / ranges[key][0] for each in settings for ranges in each.ranges)
    remeasured = [f"{median(drifts):.1%}"] if drifts else []
    return error, [f"{error:.1%}", *remeasured, f"{held:.0%}", f"{width:.1f}"]


def report(suite, drawn):
    def row(*cells):
        print("|", " | ".join(cells), "|")

    remeasured = ["Remeasured"] * any(each.drifts() for own in drawn.values() for each in own)
    header = ["Model", "Figure", "Error", *remeasured, "In range", "Width"]
    print()
    row(*header)
    print("|---" * len(header) + "|")
    notes = []
    for name, settings in drawn.items():
        for index, (key, target) in enumerate(suite.targets.items()):
            error, cells = summary(settings, key)
            row("" if index else LABELS[name], LABELS[key], *cells)
            if error >= target:
                notes.append(f"MISSED: {name}'s {key} should be under {target:.0%}")
            for kind in ("clients", "rate") * bool(remeasured):
                if own := [each for each in settings if each.load.endswith(kind)]:
                    notes.append(f"{name}'s {key}, with {kind}: {', '.join(summary(own, key)[1])}")
    print("", *sorted(notes), sep="\n")


def run(suite, names, args):
    """The settings of each model, with their results."""
    deadline, drawn = time.monotonic() + args.patience, {}
    print(f"\nMeasured {', '.join(suite.targets)}, each with the prediction's error.")
    with tempfile.TemporaryDirectory() as root:
        for name in names:
            suite.models[name](Path(root, name))
        with wb.serve(root, http_port=0, grpc_port=0, metrics_port=0) as server:
            for name in names * (args.rounds or suite.rounds):
                model, chance = server[name], random.Random(f"{args.seed} {name}")
                calibrate(model, suite.inputs, deadline)
                if name not in drawn:
                    drawn[name] = [
                        Setting(
                            suite,
                            load,
                            with_traffic(model, suite.draw(model, chance), load, chance),
                        )
                        for load in islice(cycle(suite.loads), args.settings or suite.settings)
                    ]
                for setting in drawn[name]:
                    setting.judge(model, deadline)
    return drawn


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", nargs="?", choices=SUITES, help="all three, if left out")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--settings", type=int, help="for each model")
    models = [name for suite in SUITES.values() for name in suite.models]
    parser.add_argument("--models", nargs="+", choices=models, default=models, help="only these")
    parser.add_argument(
        "--patience",
        type=float,
        default=0,
        help="for this many seconds of each suite, repeat whatever other programs disturbed",
    )
    parser.add_argument("--rounds", type=int, help="several also show the noise")
    args = parser.parse_args()
    print("A star means that the measurement fell outside the predicted range.")
    print("Then come the share of the CPU that other programs used, and the config.")
    print("A config is the delay in µs, preferred sizes, max batch and instances.")
    results = [
        (suite, run(suite, names, args))
        for suite in ([SUITES[args.suite]] if args.suite else SUITES.values())
        if (names := [name for name in suite.models if name in args.models])
    ]
    for suite, drawn in results:
        report(suite, drawn)


if __name__ == "__main__":
    main()
