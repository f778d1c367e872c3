"""The mean and percentiles of any number of times, in bounded memory."""

import math

import numpy as np

from workbench._lab.run import LATENCY_KEYS, PERCENTILES
from workbench._triton.tensors import Array

# Past the limit, percentiles come from a histogram: 1 µs to over a week, in steps of 0.5%.
_EDGES_MS = np.geomspace(1e-3, 1e9, 5541)


class Spread:
    """Its percentiles are exact for up to `limit` times."""

    def __init__(self, limit: int) -> None:
        self.count = 0
        self.total_ms = 0.0
        self._limit = limit
        self._kept: list[Array] = []
        self._histogram = np.zeros(len(_EDGES_MS), np.int64)

    def add(self, times_ms: Array) -> None:
        self.count += len(times_ms)
        self.total_ms += float(times_ms.sum())
        if len(times_ms):
            self._kept.append(times_ms)
        # Not before it is needed, since this may hold up the server that is being measured.
        while self.count > self._limit and self._kept:
            np.add.at(self._histogram, np.searchsorted(_EDGES_MS[:-1], self._kept.pop()), 1)

    def figures(self) -> dict[str, float]:
        if not self.count:
            return dict.fromkeys(LATENCY_KEYS, math.nan)
        if self._kept:
            percentiles = np.percentile(np.concatenate(self._kept), PERCENTILES)
        else:
            ranks = np.array(PERCENTILES) / 100 * self.count
            percentiles = _EDGES_MS[np.searchsorted(self._histogram.cumsum(), ranks)]
        values = [self.total_ms / self.count, *percentiles.tolist()]
        return dict(zip(LATENCY_KEYS, values, strict=True))
