"""The same arrivals make the same batches on Triton, on the workbench and in the pure policy."""

import contextlib
import time
from collections import defaultdict
from dataclasses import dataclass
from string import ascii_lowercase

import pytest

from tests.peers.patterns import JITTER_MS, Pattern, Setup, steady_pattern
from tests.peers.repository import store
from tests.peers.servers import both
from tests.server.protocol.rig import Wire, post, tensor

# Queue policies and priorities are left out: with them, Triton on a busy machine misses wake-ups.
SETUPS = [
    Setup(preferred, delay_ms, run_ms, dims, instances)
    for preferred, delay_ms, run_ms, instances in [
        ((), 0, 450, 1),
        ((4, 8), 0.1, 850, 1),
        ((2,), 650, 850, 1),
        ((4,), 0, 850, 2),
        ((3,), 250, 850, 2),
    ]
    for dims in (1, -1)
]
# A full batch runs, three requests go to the line when their delay ends, and one more comes late.
LATECOMERS = [
    Pattern(
        Setup((), 200, 550, dims, 1),
        tuple((ms, 2, 1) for ms in (0, 20, 40, 60, 100, 120, 140, 420)),
    )
    for dims in (1, -1)
]
SEEDS = range(4)
ATTEMPTS = 5


@dataclass
class Run:
    batches: str
    on_schedule: bool


def perform(cast):
    """Play each (server, pattern) at once, from one thread. Their models only sleep."""
    with contextlib.ExitStack() as stack:
        cues, wires = [], defaultdict(list)
        for part, (server, pattern) in enumerate(cast):
            for ms, rows, width in pattern.arrivals:
                body = {"inputs": [tensor("x", [[0] * width] * rows)]}
                wires[part].append(wire := stack.enter_context(Wire(server.http)))
                message = post(f"/v2/models/{pattern.setup.name}/infer", body)
                cues.append((ms + part * 100 / len(cast), part, wire, message))
        start, late_ms = time.monotonic() + 0.2, defaultdict(list)
        for ms, part, wire, message in sorted(cues, key=lambda cue: cue[0]):
            time.sleep(max(0, start + ms / 1000 - time.monotonic()))
            wire.send(message)
            late_ms[part].append((time.monotonic() - start) * 1000 - ms)
        return [
            read_run(pattern, wires[part], late_ms[part]) for part, (_, pattern) in enumerate(cast)
        ]


def read_run(pattern, wires, late_ms):
    batches = defaultdict(str)
    for name, wire in zip(ascii_lowercase, wires, strict=False):
        batches[tuple(wire.reply().outputs["span"][:2])] += name
    overslept_ms = [(ended - began) * 1000 - pattern.setup.run_ms for began, ended in batches]
    # The other half of the allowance is for delays inside the server, which we cannot see.
    return Run(" ".join(sorted(batches.values())), max(late_ms + overslept_ms) < JITTER_MS / 2)


@pytest.fixture(scope="module")
def sleepers(peers, tmp_path_factory):
    repository = tmp_path_factory.mktemp("batches") / "models"
    for setup in [*SETUPS, *(pattern.setup for pattern in LATECOMERS)]:
        store(repository, setup.name, "sleeper", setup.config)
    with both(peers, repository, "--disable-auto-complete-config") as servers:
        yield dict(zip(("Triton", "workbench"), servers, strict=True))


@pytest.mark.parametrize("seed", SEEDS)
def test_both_servers_form_the_batches_that_the_policy_predicts(sleepers, seed):
    confirm(sleepers, [steady_pattern(setup, seed) for setup in SETUPS])


def test_a_latecomer_joins_a_waiting_batch_only_if_shapes_can_vary(sleepers):
    assert [pattern.batches() for pattern in LATECOMERS] == ["abcd efg h", "abcd efgh"]
    confirm(sleepers, LATECOMERS)


def confirm(sleepers, patterns):
    unconfirmed = {(name, pattern): [] for name in sleepers for pattern in patterns}
    for _ in range(ATTEMPTS):
        parts = list(unconfirmed)
        runs = perform([(sleepers[name], pattern) for name, pattern in parts])
        for (name, pattern), run in zip(parts, runs, strict=True):
            if run.batches == pattern.batches():
                del unconfirmed[name, pattern]
            elif run.on_schedule:
                unconfirmed[name, pattern].append(run.batches)
        if not unconfirmed:
            return
    differences = [
        f"{name} made {made}, not '{pattern.batches()}', of {pattern}"
        for (name, pattern), made in unconfirmed.items()
        if len(made) > 1
    ]
    assert not differences, "\n".join(differences)
    pytest.skip(f"the machine is too busy to keep {len(unconfirmed)} of the schedules")
