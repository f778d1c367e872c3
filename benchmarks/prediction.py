"""How far predictions are from measurements: python benchmarks/prediction.py [--seed N]

Settings are drawn at random, and none is one that calibration uses. In each round, each model is
calibrated afresh, and then each of its settings is predicted and measured. Run it on an idle
machine; a round takes under three minutes.
"""

import argparse
import random
import sys
import tempfile
import time
from dataclasses import dataclass, field
from itertools import cycle, islice, pairwise
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).parents[1]))

import workbench as wb
from tests.lab.simulation.models import dense_network, sleeper
from workbench._lab.simulation.measurement_cache import OtherPrograms

MODELS = {
    "tutorial": lambda folder: dense_network(folder, [784, 128, 10]),
    "wide": lambda folder: dense_network(folder, [784, 2048, 2048, 10]),
    "sleeper": lambda folder: sleeper(folder, batch_ms=4, request_ms=0.25),
}
LOADS = ("few clients", "many clients", "light rate", "many clients", "heavy rate")
TARGETS = {"throughput": 0.09, "mean": 0.09, "p99": 0.20}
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


def calibrate(model, deadline):
    _, share = undisturbed(lambda: (model.cost_curve(), model.simulate(2)), deadline)
    print(f"{model.name} is calibrated; others used {share:.0%}", flush=True)


def draw(model, load, chance):
    limit = chance.choice([4, 8, 16, 32])
    settings = {
        "max_batch_size": limit,
        "max_queue_delay_microseconds": chance.choice([0, 100, 500, 2000, 5000]),
        "preferred_batch_size": chance.choice([[], [], [limit // 2], [limit // 4, limit // 2]]),
        "instance_count": chance.choice([1, 1, 2]),
    }
    if load == "few clients":
        return settings | {"concurrency": chance.choice([2, 3, 4, 6])}
    if load == "many clients":
        return settings | {"concurrency": chance.choice([16, 24, 32, 64])}
    share = chance.uniform(0.1, 0.35) if load == "light rate" else chance.uniform(0.35, 0.7)
    capacity = model.simulate(128, **settings).throughput
    arrivals = chance.choice(["poisson", "poisson", "even", "bursty"])
    return settings | {"rate": round(capacity * share), "arrivals": arrivals}


@dataclass
class Setting:
    model: str
    load: str
    arguments: dict
    rounds: list = field(default_factory=list)  # of figures: (predicted, measured)

    def judge(self, model, deadline):
        predicted = model.simulate(**self.arguments)
        comparison, share = undisturbed(lambda: predicted.measure(2).result(), deadline)
        measured, error = figures(comparison.measured), comparison.error
        self.rounds.append((figures(predicted), measured))
        cells = "".join(f"{measured[key]:10,.2f} {error[key]:+5.0%}" for key in TARGETS)
        config = " ".join(map(str, predicted.settings.values()))
        print(f"{model.name:9}{predicted.traffic!s:17}{config:20}{cells}{share:6.0%}", flush=True)

    def errors(self):
        return [error_of(*pair) for pair in self.rounds]

    def error_of_medians(self):
        """With much of the machine's noise taken out of both sides."""
        sides = zip(*self.rounds, strict=True)
        return error_of(*({key: median(f[key] for f in side) for key in TARGETS} for side in sides))

    def drifts(self):
        """The error of taking one round's measurement as the prediction for the next."""
        return [error_of(*pair) for pair in pairwise(measured for _, measured in self.rounds)]


def figures(run):
    return {"throughput": run.throughput, **run.latency_ms}


def error_of(predicted, measured):
    return {key: predicted[key] / measured[key] - 1 for key in TARGETS}


def summarize(name, errors):
    cells = []
    for key in TARGETS:
        sizes = [abs(error[key]) for error in errors]
        cells.append(f"{key} {median(sizes):.1%} (worst {max(sizes):.0%})")
    print(f"{name:24}{len(errors):4} errors: {', '.join(cells)}")


def report(settings):
    print("\nMedian error")
    for group in dict.fromkeys([each.model for each in settings] + [s.load for s in settings]):
        members = [each for each in settings if group in (each.model, each.load)]
        summarize(group, [error for each in members for error in each.errors()])
    errors = [error for each in settings for error in each.errors()]
    summarize("all", errors)
    if drifts := [drift for each in settings for drift in each.drifts()]:
        summarize("the rounds' medians", [each.error_of_medians() for each in settings])
        summarize("measurement to the next", drifts)
    for key, target in TARGETS.items():
        met = median(abs(error[key]) for error in errors) < target
        print(f"Target for {key}, under {target:.0%}: {'met' if met else 'MISSED'}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--settings", type=int, default=15, help="for each model")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument(
        "--patience",
        type=float,
        default=0,
        help="for this many seconds, repeat whatever other programs disturbed",
    )
    parser.add_argument("--rounds", type=int, default=1, help="several also show the noise")
    args = parser.parse_args()
    deadline = time.monotonic() + args.patience
    chance, drawn = random.Random(args.seed), {}
    print("Measured requests/s, mean ms and p99 ms, each with the prediction's error.")
    print("A config is the delay in µs, preferred sizes, max batch and instances.")
    print("The last column is the share of the CPU that other programs used.")
    with tempfile.TemporaryDirectory() as root:
        for name in args.models:
            MODELS[name](Path(root, name))
        with wb.serve(root, http_port=0, grpc_port=0, metrics_port=0) as server:
            for name in args.models * args.rounds:
                calibrate(server[name], deadline)
                if name not in drawn:
                    loads = islice(cycle(LOADS), args.settings)
                    drawn[name] = [Setting(name, x, draw(server[name], x, chance)) for x in loads]
                for setting in drawn[name]:
                    setting.judge(server[name], deadline)
    report([setting for settings in drawn.values() for setting in settings])


if __name__ == "__main__":
    main()
