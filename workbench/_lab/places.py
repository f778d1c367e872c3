"""Where and when each streaming request ran, as the timeline and the Perfetto export draw it."""

from typing import NamedTuple

import numpy as np

from workbench._lab.recording import Column, Period, Recording


class Stays(NamedTuple):
    """One int64 column for each field, with a row for each unbroken stay of a request in a place.

    A stay lasts through iterations that follow one another. In a static batch it ends with the
    request's last response, though the batch may run on.
    """

    request: Column  # an index into the spans
    instance: Column
    place: Column
    rows: Column  # how many places it takes, from that one on
    started: Column
    ended: Column


def places_of(period: Period) -> int:
    """How many places each instance has."""
    return period.slots or (
        max(1, period.settings.max_batch_size) if period.settings.enabled else 1
    )


def stream_ends(recording: Recording) -> Column:
    """For each request, its last response, or the end of its last batch if it had none."""
    assert recording._streams
    last = recording._streams.first_and_last()[1]
    ran_until = np.zeros_like(last)
    ended = recording._batches.ended[recording._requests.batch]
    np.maximum.at(ran_until, recording._streams.turns.request, ended)
    return np.where(last > 0, last, ran_until)


def stays_of(recording: Recording) -> Stays:
    assert recording._streams
    (request, slot), batch = recording._streams.turns, recording._requests.batch
    batches = recording._batches
    modes = np.array([(period.slots, places_of(period)) for period in recording._periods])
    slots, places = modes[recording._formed_in[batch]].T
    rows = np.minimum(recording._requests.rows, places)
    place = np.where(slots, slot, _rows_ahead(batch, rows))
    started, ended = batches.started[batch], batches.ended[batch]
    ended = np.where(slots, ended, np.clip(stream_ends(recording)[request], started, ended))

    turn = np.argsort(np.lexsort((batches.started, batches.instance)))[batch]
    order = np.lexsort((turn, request))
    breaks = (np.diff(request[order]) != 0) | (np.diff(turn[order]) != 1)
    first, last = order[np.append(True, breaks)], order[np.append(breaks, True)]
    columns = (request, batches.instance[batch], place, rows, started)
    return Stays._make([*(column[first] for column in columns), ended[last]])


def _rows_ahead(batch: Column, rows: Column) -> Column:
    """For each request, the rows of those that come before it in its batch."""
    order = np.argsort(batch, kind="stable")
    total = np.cumsum(rows[order]) - rows[order]
    ahead = np.empty_like(rows)
    ahead[order] = total - total[np.searchsorted(batch[order], batch[order])]
    return ahead
