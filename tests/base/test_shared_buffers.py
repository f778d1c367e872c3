import os
import random

import numpy as np
import pytest

from workbench._base.shared_buffers import new_shared_file, shared_halves

pytestmark = pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="needs Linux")


@pytest.fixture
def buffers():
    file = new_shared_file()
    half, _ = shared_halves(file)
    os.close(file)
    return half


def put(buffers, value, *sizes):
    return buffers.put([np.full(size, value, np.uint8).data for size in sizes])


@pytest.mark.parametrize(
    "derive",
    [
        lambda array: array[10:20],
        lambda array: np.ndarray((5,), np.int8, array),
        lambda array: memoryview(array).toreadonly(),
        lambda array: np.from_dlpack(array[::2]),
    ],
)
def test_a_place_is_reused_only_when_all_that_was_made_from_it_has_gone(buffers, derive):
    [start] = put(buffers, 1, 1000)
    kept = derive(buffers.take(start, 1000))
    assert put(buffers, 2, 1000) != [start]
    assert set(kept.tolist()) == {1}
    del kept
    assert put(buffers, 3, 1000) == [start]


def test_arrays_that_are_kept_and_dropped_at_random_stay_whole(buffers):
    dice, kept = random.Random(0), []
    for turn in range(400):
        sizes = dice.choices([0, 1, 63, 64, 65, 5000, 300_000, 3 << 20], k=dice.randrange(1, 5))
        starts = put(buffers, value := turn % 256, *sizes)
        kept += [(value, buffers.take(at, n)) for at, n in zip(starts, sizes, strict=True) if at]
        while len(kept) > 30:
            value, array = kept.pop(dice.randrange(len(kept)))
            assert (array == value).all()
    assert all((array == value).all() and array.ctypes.data % 16 == 0 for value, array in kept)


def test_a_receiver_that_keeps_everything_leaves_room(buffers):
    kept = []
    for value in range(20):
        [start] = put(buffers, value, 3 << 20)
        assert start
        kept.append(buffers.take(start, 3 << 20))
    assert [(each.min(), each.max()) for each in kept] == [(value, value) for value in range(20)]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_place_that_a_forked_process_may_use_is_never_reused(buffers):
    [start] = put(buffers, 1, 1000)
    array = buffers.take(start, 1000)
    if not (child := os.fork()):
        os._exit(0)
    os.waitpid(child, 0)
    del array
    assert put(buffers, 2, 1000) != [start]
