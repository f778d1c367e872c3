import os
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from workbench._base.channel import Channel, new_shared_file, shared_halves


@pytest.fixture(params=["shared memory", "sockets only"])
def ends(request):
    (a_in, b_out), (a_out, b_in) = socket.socketpair(), socket.socketpair()
    file = new_shared_file() if request.param == "shared memory" else None
    near = Channel(a_in, a_out, shared_halves(file))
    far = Channel(b_in, b_out, shared_halves(file)[::-1])
    if file is not None:
        os.close(file)
    yield near, far
    near.close()
    far.close()


def noise(seed, *sizes):
    return [np.random.default_rng(seed).integers(0, 256, size, np.uint8) for size in sizes]


@pytest.mark.parametrize("sizes", [(), (0,), (5, 0, 70_001), (9 << 20, 9 << 20, 3), (17 << 20, 1)])
def test_buffers_arrive_whole_and_stay_so_whether_or_not_they_fit(ends, sizes):
    near, far = ends
    with ThreadPoolExecutor(1) as pool:
        received = []
        for seed, (sender, receiver) in enumerate([(near, far), (far, near), (near, far)]):
            pool.submit(sender.send, noise(seed, *sizes))
            received.append(receiver.receive())
    for seed, arrays in enumerate(received):
        assert [a.tobytes() for a in arrays] == [a.tobytes() for a in noise(seed, *sizes)]
        assert all(array.flags.writeable for array in arrays)


def test_a_message_does_not_overwrite_one_that_is_unread(ends):
    near, far = ends
    for seed in range(3):
        near.send(noise(seed, 1000))
    for seed in range(3):
        np.testing.assert_array_equal(far.receive(), noise(seed, 1000))


@pytest.mark.parametrize("kept", [0, 7, 20, -1005, -1])
def test_a_message_that_is_cut_short_means_that_the_sender_has_gone(kept):
    sender, wire = socket.socketpair()
    cut, receiver = socket.socketpair()
    with sender, wire, cut, receiver:
        Channel(sender, sender).send(noise(0, 1000))
        cut.sendall(wire.recv(1 << 16)[:kept])
        cut.close()
        with pytest.raises(EOFError):
            Channel(receiver, receiver).receive()
