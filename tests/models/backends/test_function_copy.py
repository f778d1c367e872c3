"""Copies of a function take the user's own modules along, and leave the originals alone."""

import io
import os
import random
import sys
import threading
import time

import numpy as np
import pytest

from workbench._base.errors import LoadError, ModelError
from workbench._models.backends.function_copy import FunctionPickler, load_all, throwaway_copy

NET = """
import dataclasses, enum, functools, os, threading
unused_lock, calls, weight = threading.Lock(), 0, 1

class Mode(enum.Enum):
    ON = 1

@dataclasses.dataclass
class Base:
    offset: int = 0
    def run(self, x):
        global calls
        calls += 1
        return x * scale() + self.offset

class Net(Base):
    def run(self, x):
        return super().run(x) * Mode.ON.value

@functools.cache
def scale():
    return weight

def unused():
    os.remove("nothing")
"""


@pytest.fixture
def net(tmp_path, monkeypatch):
    (tmp_path / "users_net.py").write_text(NET)
    monkeypatch.syspath_prepend(tmp_path)
    yield __import__("users_net")
    del sys.modules["users_net"]


def sent(function):
    FunctionPickler(file := io.BytesIO()).dump_all(function)
    file.seek(0)
    return load_all(file)


@pytest.mark.parametrize("copy", [sent, throwaway_copy, lambda function: sent(sent(function))])
def test_a_copy_has_the_modules_present_state_and_keeps_its_changes_to_itself(net, copy):
    net.weight, method = 7, net.Base.run
    copied = copy(lambda x: (net.Net(1).run(x), net.calls))
    net.weight = 100
    assert [copied(1), copied(2)] == [(8, 1), (15, 2)]
    assert (net.calls, net.Base.run, net.Net().run(1), net.calls) == (0, method, 100, 1)


def test_a_function_may_call_itself_and_find_attributes_by_name(net):
    def down(n, name="calls"):
        return down(n - 1) + 1 if n else getattr(net, name)

    del net.unused_lock
    assert sent(down)(3) == 3


def test_a_harmless_function_can_be_tested(monkeypatch, capsys):
    monkeypatch.setenv("GAIN", "3")
    lock = threading.Lock()

    def harmless(x):
        with lock, threading.Lock():
            print(time.perf_counter(), os.sep)
            time.sleep(600)
            os.environ["GAIN"] += "0"
            return x * int(os.environ["GAIN"]) + np.random.default_rng(0).integers(1)

    assert throwaway_copy(harmless)(1) == 30
    assert (os.environ["GAIN"], capsys.readouterr().out) == ("3", "")


def imports_it_late(x):
    import users_net

    return users_net.Net().run(x)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: np.save("last.npy", x), "save"),
        (lambda x, write=np.savetxt: write("last.txt", x), "savetxt"),
        (lambda x: [row.to_csv("last.csv") for row in x], "to_csv"),
        (lambda x: os.remove("last.npy"), "posix|nt"),  # noqa: PTH107
        (lambda x: threading.Thread(), "threading"),
        (imports_it_late, "users_net"),
    ],
)
def test_a_function_with_effects_is_not_copied(net, function, cause):
    with pytest.raises(LoadError, match=f"uses ({cause}),"):
        throwaway_copy(function)


@pytest.mark.parametrize("generator", [random, np.random])
def test_a_seeded_generator_is_put_back(generator):
    generator.seed(1)
    expected = generator.random()
    generator.seed(1)
    with pytest.raises(ModelError, match="draws random numbers"):
        throwaway_copy(lambda: generator.random())()
    assert generator.random() == expected
