"""The workbench's speed, as a ratio to a peer in the same run.

    scripts/install-peers FOLDER
    WORKBENCH_PEERS=FOLDER python benchmarks/speed [PART ...]

Needs wrk, Chromium, the test extra and an idle machine. The peer is Triton 2.51 with its Python
backend around the same ONNX file, since the Triton that pip installs has no other backend.
"""

import argparse
import os
import shutil
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))

import backends
import growth
import interfaces
import models
import panels
import versus
from bench import Bench

PARTS = {
    part.__name__: part
    for part in (
        *(versus.http, versus.grpc, versus.python, versus.features),
        *(interfaces.api, interfaces.streams, interfaces.v1, interfaces.commands),
        *(backends.backends, versus.savedmodel, versus.wide),
        *(panels.panels, growth.memory, growth.scaling),
    )
}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=int, default=3, help="of each side in a round")
    args = parser.parse_args()
    peers = Path(os.environ.get("WORKBENCH_PEERS", "")).resolve()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}; choose from {', '.join(PARTS)}")
    if min(args.rounds, args.seconds) < 1:
        parser.error("--rounds and --seconds must be 1 or more")
    if not (peers / "bin/tritonserver").exists():
        parser.error("set WORKBENCH_PEERS to a folder that scripts/install-peers has filled")
    if not shutil.which("wrk"):
        parser.error("wrk is not on the PATH; on Debian or Ubuntu: apt-get install wrk")
    print("Median requests a second of the workbench and of its peer, then their ratio.")
    with tempfile.TemporaryDirectory() as root:
        models.store(Path(root))
        for name in args.parts or PARTS:
            PARTS[name](Bench(Path(root), peers, args.rounds, args.seconds))


if __name__ == "__main__":
    main()
