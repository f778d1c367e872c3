"""Explanations of streams, from recordings on a virtual clock with iterations of 10 ms."""

import numpy as np
import pytest

import workbench as wb
from workbench._lab import recording as r
from workbench._server.scheduling import BatchSettings

MS = 1_000_000
STEP = 10 * MS


def recorded(lengths, places, *, continuous, apart=0):
    """Requests come `apart` iterations apart, and each gets a response from each iteration."""
    waiting, running, rows, turns, batches, times = list(range(len(lengths))), {}, [], [], [], []
    spans = [[n * apart * STEP] * 2 + [None, 0] for n in waiting]
    left, now = list(lengths), 0
    while waiting or running:
        free = [slot for slot in range(places) if slot not in running]
        while waiting and free and spans[waiting[0]][0] <= now:
            spans[waiting[0]][2] = now
            running[free.pop(0)] = waiting.pop(0)
        steps = 1 if continuous or not running else max(left[n] for n in running.values())
        end, size = now + steps * STEP, len(running)
        for slot, n in list(running.items()):
            rows.append((spans[n][0], spans[n][1], end, 1, 0, 0, len(batches)))
            turns.append((n, slot))
            times += [(n, now + (step + 1) * STEP) for step in range(min(steps, left[n]))]
            left[n] -= steps
            if left[n] <= 0:
                spans[n][3] = times[-1][1]
                del running[slot]
        if size:
            batches.append((0, 0, size, 0, now, now, now, now, end, end, end))
        now = end
    tables = zip((r.Turns, r.Spans, r.Responses), (turns, spans, times), strict=True)
    return r.Recording(
        "m",
        r.Requests.of(rows),
        r.Batches.of(batches),
        [r.Period(BatchSettings(True, places, (), 0, False), 1, slots=places * continuous)],
        ["m_0"],
        streams=r.Streams(*(kind(*np.array(table).T) for kind, table in tables)),
    )


def insights(recording):
    return {each.kind: each for each in recording.explain()}


def test_a_stream_counts_up_to_its_last_response():
    found = insights(recorded([20] * 5, 4, continuous=True, apart=30))
    assert list(found) == ["breakdown"]
    text = found["breakdown"].text
    assert "spent 200 ms" in text
    assert "10 ms running until its first response and 190 ms streaming" in text
    assert "20 responses, 10 ms apart" in text
    assert "ran 1 request, on an instance of 4 places" in text


def test_static_batches_hold_up_short_answers_and_continuous_ones_do_not():
    lengths = [30, 2, 2, 2] * 5
    static = insights(recorded(lengths, 4, continuous=False, apart=4))
    assert list(static) == ["short_behind_long", "idle_places", "breakdown"]
    assert "of 2 responses, ran for 20 ms" in static["short_behind_long"].text
    assert "iterative_sequence" in static["short_behind_long"].advice
    assert not static["idle_places"].advice
    assert list(insights(recorded(lengths, 4, continuous=True, apart=4))) == ["breakdown"]


def test_idle_places_are_counted():
    found = insights(recorded([10, 2, 2, 2], 4, continuous=False))
    assert "idle for 60%" in found["idle_places"].text
    assert "iterative_sequence" in found["idle_places"].advice


def test_equal_answers_that_queue_need_more_places():
    found = insights(recorded([5] * 12, 2, continuous=True))
    assert list(found) == ["stream_queue", "breakdown"]
    assert "waited 125 ms" in found["stream_queue"].text
    assert "max_batch_size" in found["stream_queue"].advice


@pytest.mark.parametrize("saved", [False, True])
def test_a_recording_has_each_request_once_with_its_responses_and_places(saved, tmp_path):
    recording = recorded([3, 1, 1], 2, continuous=True)
    if saved:
        recording.save(tmp_path / "a.wbrun")
        recording = wb.read(tmp_path / "a.wbrun")
    assert len(recording) == 3
    assert recording.requests["replied_ms"].tolist() == [30, 10, 20]
    assert recording.requests["batch"].tolist() == [0, 0, 1]
    responses, places = recording.responses, recording.places
    assert responses["at_ms"][responses["request"] == 0].tolist() == [10, 20, 30]
    cells = zip(places["batch"], places["slot"], places["request"], strict=True)
    assert list(cells) == [(0, 0, 0), (0, 1, 1), (1, 0, 0), (1, 1, 2), (2, 0, 0)]
    assert recording._excerpt(1, 1).places["request"].tolist() == [0, 1]
