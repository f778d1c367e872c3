"""How fast the simulator is: python benchmarks/simulator.py

It times whole predictions, figures included, from a typed cost curve with a server's overheads
around it. The settings take turns for 15 rounds, in CPU time. A shared host can halve a core's
speed for seconds on end, so each has its median round and its best.
"""

import time
from dataclasses import replace
from statistics import median

from workbench._lab.simulation.costs import CostCurve
from workbench._lab.simulation.engine import Overheads
from workbench._lab.simulation.simulator import Simulator

CASES = [
    {"concurrency": 1},
    {"concurrency": 8},
    {"concurrency": 64},
    {"concurrency": 64, "max_queue_delay_microseconds": 2000, "instance_count": 2},
    {"rate": 300},
    {"rate": 3000},
    {"rate": 3000, "max_queue_delay_microseconds": 5000},
    {"rate": 3000, "arrivals": "bursty", "preferred_batch_size": [8, 16]},
]
REQUESTS, ROUNDS = 20_000, 15


def seconds(simulator, case, drawn=False):
    began = time.process_time()
    prediction = simulator.simulate(**case)
    if drawn:
        len(prediction.recording)
    return time.process_time() - began


def main():
    overheads = Overheads(client=20_000, wire=30_000, decode=40_000, reply=20_000, wake=30_000)
    simulator = replace(Simulator.ideal(CostCurve({1: 1.0, 32: 4.0})), overheads=overheads)
    rounds = [
        [REQUESTS / seconds(simulator, case | {"requests": REQUESTS}) for case in CASES]
        for _ in range(ROUNDS)
    ]
    speeds = [(median(each), max(each)) for each in zip(*rounds, strict=True)]
    print("Requests/s     At best  Mean batch  Slider ms  Setting")
    for case, (usual, best) in zip(CASES, speeds, strict=True):
        slider = median(seconds(simulator, case, drawn=True) for _ in range(5))
        size = simulator.simulate(**case).mean_batch_size
        print(f"{usual:10,.0f}  {best:10,.0f}  {size:10.1f}  {slider * 1000:9.0f}  {case}")
    usual, best = map(median, zip(*speeds, strict=True))
    print(f"The median setting: {usual:,.0f} simulated requests a second, and {best:,.0f} at best")


if __name__ == "__main__":
    main()
