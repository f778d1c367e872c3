"""A Recording as the page takes it. `shared/timeline_data.js` is the other half."""

from typing import Any

import numpy as np
import orjson

from workbench._lab.recording import REASON_LABELS, REASONS, Recording


def pack(recording: Recording, *, origin_ns: int | None = None, **extra: Any) -> bytes:
    """The header's length, a JSON header, then the columns that it lists, eight bytes aligned.

    Times become microseconds since `origin_ns`, by default the first arrival. Requests are sorted
    by when they were queued, and batches by when they left. `extra` goes into the header.
    """
    origin = recording._origin if origin_ns is None else origin_ns
    requests, batches = recording._requests, recording._batches
    by_leaving = np.argsort(batches.assigned, kind="stable")
    by_queueing = np.argsort(requests.queued, kind="stable")
    requests = requests._replace(batch=np.argsort(by_leaving)[requests.batch])
    columns = []
    for table, source, order, times, counts in (
        ("requests", requests, by_queueing, "received queued replied", "batch rows shape"),
        ("batches", batches, by_leaving, "assigned started ended", "instance reason rows merged"),
    ):
        for name in times.split():
            columns.append((table, name, (getattr(source, name)[order] - origin) / 1000))
        for name in counts.split():
            columns.append((table, name, getattr(source, name)[order].astype("<i4")))
    columns.sort(key=lambda column: -column[2].itemsize)
    header = orjson.dumps(
        {
            "model": recording.model,
            "simulated": recording.simulated,
            "instances": recording._instances,
            "shapes": recording._shapes,
            "reasons": [[str(reason), REASON_LABELS[reason]] for reason in REASONS],
            "periods": [
                {
                    "since": (period.since - origin) / 1000,
                    "summary": period.summary,
                    "delay": period.settings.delay_ns / 1000,
                    "max": period.settings.max_batch_size,
                    "preferred": period.settings.preferred,
                }
                for period in recording._periods
            ],
            "columns": [(table, name, each.itemsize, len(each)) for table, name, each in columns],
            **extra,
        },
        option=orjson.OPT_SERIALIZE_NUMPY,
    )
    header += b" " * (-len(header) % 8)
    parts = [values.tobytes() for _, _, values in columns]
    return b"".join([len(header).to_bytes(8, "little"), header, *parts])
