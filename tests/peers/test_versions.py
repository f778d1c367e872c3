"""Triton serves the versions that the workbench chose, and ignores its notes about them."""

import workbench as wb
from tests.peers.repository import store, tensors
from tests.peers.servers import free_ports, running
from workbench._models.repository import training_record


def test_triton_follows_a_roll_back_and_ignores_the_training_record(peers, server, tmp_path):
    config = tensors("input", "x", "FP32", [1]) + tensors("output", "x_out", "FP32", [1])
    store(server.repository, "echo", "echo", config, versions=(1, 2))
    training_record.write(training_record.TrainingRecord("cnn", 0.5), server.repository / "echo/1")
    server["echo"].serve_versions(1)
    assert server["echo"].stored_versions[0].network == "cnn"
    command = [peers / "bin/tritonserver", f"--model-repository={server.repository}"]
    with running(command, free_ports(3), tmp_path / "log") as triton:
        triton.wait_until_ready()
        with wb.connect(triton.http) as connection:
            assert connection["echo"].infer([3.0]).version == 1
    assert "training.json" not in triton.log.read_text()
