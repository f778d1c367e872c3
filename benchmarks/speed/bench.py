"""What every part of the benchmark needs: servers, rounds, and one form of report."""

import contextlib
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import models
from clients import http_request

from tests.peers.servers import free_ports, running


@dataclass
class Bench:
    root: Path
    peers: Path
    rounds: int
    seconds: int

    def workbench(self, *names, repository=None, flags=()):
        command = [sys.executable, "-m", "workbench", "serve", *flags]
        return self._serve(command, repository or self.root / "workbench", names)

    def triton(self, *names):
        return self._serve([self.peers / "bin/tritonserver"], self.root / "triton", names)

    @contextlib.contextmanager
    def _serve(self, command, repository, names):
        command = [*command, f"--model-repository={repository}", "--exit-timeout-secs=2"]
        if names:
            command += ["--model-control-mode=explicit", *(f"--load-model={n}" for n in names)]
        ports = free_ports(3)
        with running(command, ports, self.root / f"{ports[0]}.log") as server:
            server.wait_until_ready()
            yield server

    def compare(self, label, target, ours, peer):
        """Each side measures for the seconds that it is given. They take turns to go first."""
        ours(1), peer(1)
        pairs = []
        for index in range(self.rounds):
            sides = (ours, peer) if index % 2 else (peer, ours)
            rates = {side: side(self.seconds) for side in sides}
            pairs.append((rates[ours], rates[peer]))
        ratios = [mine / theirs for mine, theirs in pairs]
        rates = "".join(f"{median(side):9,.0f}" for side in zip(*pairs, strict=True))
        spread = f"{median(ratios):6.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
        report(label, f"{rates} /s {spread}", target and (f"{target}x", median(ratios) >= target))


def calls_per_second(call, seconds):
    calls, began = 0, time.perf_counter()
    while (took := time.perf_counter() - began) < seconds:
        call()
        calls += 1
    return calls / took


def request_for(model, encoding="binary"):
    return http_request(models.TENSORS[model][0], models.sample(model), encoding)


def report(label, figures, verdict=None):
    """`verdict` is the target in words, and whether it was met."""
    ending = f"  target {verdict[0]}: {'met' if verdict[1] else 'MISSED'}" if verdict else ""
    print(f"{label:54}{figures}{ending}", flush=True)
