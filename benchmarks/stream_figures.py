"""Measures one streaming model with perf_analyzer and with a benchmark, and prints both.

Run it with WORKBENCH_PEERS set to a folder that scripts/install-peers has filled.
"""

import csv
import json
import os
import subprocess
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import numpy as np

import workbench as wb


def tokens(count):
    time.sleep(0.02)
    for number in range(int(count[0])):
        time.sleep(0.005)
        yield number


def with_perf_analyzer(server, clients, folder):
    """Its CSV has no times for single responses, so those come from its profile."""
    table, profile, data = (folder / name for name in ("out.csv", "profile.json", "data.json"))
    command = [Path(os.environ["WORKBENCH_PEERS"]) / "bin/perf_analyzer", "-m", "tokens"]
    command += ["-i", "grpc", "-u", server.grpc_url, "--async", "--streaming", "-p", "2000"]
    command += ["--concurrency-range", str(clients), "--input-data", data, "--shape", "count:1"]
    command += ["-f", table, "--profile-export-file", profile, "--stability-percentage", "999"]
    profile.unlink(missing_ok=True)  # it refuses to replace one
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    [row] = csv.DictReader(table.read_text().splitlines())
    requests = json.loads(profile.read_text())["experiments"][0]["requests"]
    streams = [[each["timestamp"], *each["response_timestamps"]] for each in requests]
    return {
        "requests/s": float(row["Inferences/Second"]),
        "responses/s": float(row["Response Throughput"]),
        "p50 latency, ms": float(row["p50 latency"]) / 1e3,
        "p50 first response, ms": np.median([times[1] - times[0] for times in streams]) / 1e6,
        "p50 between responses, ms": np.median(
            [after - before for times in streams for before, after in pairwise(times[1:])]
        )
        / 1e6,
    }


def with_benchmark(model, clients, folder, protocol):
    (run,) = model.benchmark(clients, inputs=folder / "data.json", protocol=protocol).result()
    times = (run.latency_ms, run.first_response_ms, run.between_responses_ms)
    return run.throughput, run.responses_per_second, *(each["p50"] for each in times)


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "data.json").write_text(json.dumps({"data": [{"count": [8]}]}))
        (folder / "models").mkdir()
        with wb.serve(folder / "models", http_port=0, grpc_port=0, metrics_port=0) as server:
            model = server.add("tokens", tokens, example=np.array([1]))
            model.configure(instance_count=2)
            for clients in (1, 4):
                theirs = with_perf_analyzer(server, clients, folder)
                ours = [with_benchmark(model, clients, folder, way) for way in ("grpc", "http")]
                print(f"{f'concurrency {clients}':28}{'perf_analyzer':>14}{'gRPC':>10}{'HTTP':>10}")
                for (figure, value), grpc, http in zip(theirs.items(), *ours, strict=True):
                    print(f"{figure:28}{value:14.2f}{grpc:10.2f}{http:10.2f}")


if __name__ == "__main__":
    main()
