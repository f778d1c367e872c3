"""NVIDIA's perf_analyzer, aimed at the workbench."""

import json
import re
import subprocess

import numpy as np
import pytest

from workbench._base.collector import no_full_collections


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_it_sweeps_concurrency_and_shows_the_servers_breakdown(peers, server, tmp_path, protocol):
    seen = set()

    def double(x):
        seen.update(map(tuple, x.tolist()))
        return x * 2

    model = server.add("double", double, example=np.float32([[1, 2, 3]]))
    model.apply(re.sub(r"dims: \[ ?3 ?\]", "dims: [-1]", model.config_text))
    assert model.metadata()["inputs"][0]["shape"] == [-1, -1]
    seen.clear()  # of the example, and the change's trial
    (tmp_path / "data.json").write_text(
        json.dumps({"data": [{"x": [4.0, 5.0]}, {"x": [6.0, 7.0]}]})
    )
    command = [peers / "bin/perf_analyzer", "-m", "double", "-i", protocol]
    command += ["-u", getattr(server, f"{protocol}_url"), "--concurrency-range", "1:10:3"]
    command += ["--shape", "x:2", "--input-data", tmp_path / "data.json"]
    command += ["--measurement-interval", "300", "--stability-percentage", "999"]
    with no_full_collections():  # one of pytest's whole heap can outlast a window
        done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.findall(r"Concurrency: (\d+), throughput", done.stdout) == ["1", "4", "7", "10"]
    breakdown = r"Execution count: [1-9].*\n.*\n.*queue \d+ usec .* compute infer \d+ usec"
    assert len(re.findall(breakdown, done.stdout)) == 4, done.stdout
    assert seen == {(4, 5), (6, 7)}
