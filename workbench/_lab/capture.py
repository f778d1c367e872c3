"""Turns the server's trace into a Recording."""

from typing import cast

import numpy as np

from workbench._lab.recording import REASON_CODES, Batches, Period, Recording, Requests, Shape
from workbench._server import ConfigRecord, TraceColumns
from workbench._server.scheduling import BatchSettings


def capture(model: str, trace: TraceColumns, encoding: str = "") -> Recording:
    batches = Batches(*trace.batches.T.copy())
    codes = np.array([REASON_CODES[reason] for reason in trace.reasons], np.int64)
    several = len({version for version, _ in trace.instances}) > 1
    return Recording(
        model,
        Requests(*trace.requests.T.copy()),
        batches._replace(reason=codes[batches.reason]),
        [_period(record) for record in trace.configs],
        [f"{name} v{version}" if several else name for version, name in trace.instances],
        shapes=cast(list[Shape], trace.shapes),
        backend=trace.configs[-1].config.backend if trace.configs else "",
        encoding=encoding,
    )


def _period(record: ConfigRecord) -> Period:
    instances = sum(group.count * max(1, len(group.gpus)) for group in record.config.instance_group)
    settings = BatchSettings.of(record.config)
    return Period(settings, max(1, instances), record.at_ns, record.summary, record.reloaded)
