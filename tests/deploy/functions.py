"""Functions as people write them in a notebook."""

import functools
import os.path
import re
from dataclasses import dataclass
from math import sqrt

import numpy as np
import PIL.ImageColor

import workbench as wb
from tests.deploy import models

SCALE = 255
WEIGHTS = np.arange(9, dtype=np.float32).reshape(3, 3)
VOCABULARY = {"one": 1, "two": 2, "red": 3}
WORD = re.compile(r"\w+")
ROWS = np.ones((1, 3), np.float32)


@dataclass
class Settings:
    gain: float = 2.0


class Base:
    def shift(self):
        return SCALE


class Scaler(Base):
    def __init__(self, settings):
        self.__settings, self.steps = settings, [lambda x: x + 1, lambda x: x * 3]

    def shift(self):
        return super().shift() + 1

    def __call__(self, x):
        for step in self.steps:
            x = step(x)
        return x * self.__settings.gain + self.shift()


def doubled(function):
    @functools.wraps(function)
    def wrapper(*arguments):
        return 2 * function(*arguments)

    return wrapper


@doubled
def project(x, weights=WEIGHTS):
    return x @ weights


@functools.cache
def factorial(n):
    return n * factorial(n - 1) if n else 1


def adder(SCALE):  # noqa: N803 - it hides the global
    calls = 0

    def add(x):
        nonlocal calls
        calls += 1
        return x + SCALE

    return add


SCALER, ADD_ONE, ADD_TEN = Scaler(Settings(0.5)), adder(1), functools.partial(adder(10))


def everything(x):
    parts = factorial(3), sqrt(4), len(models.BATCHING), PIL.ImageColor.getrgb("red")[0]
    digit = wb.mnist.normalize(np.eye(28, dtype=np.float32))
    extra = sum(parts) + len(os.path.sep) + float(np.sum(digit))
    return {"y": ADD_TEN(ADD_ONE(project(SCALER(x)))) / SCALE + extra}


def tokenize(text):
    words = [WORD.findall(each.decode())[0] for each in text.ravel()]
    return {"ids": np.array([[VOCABULARY.get(word, 0)] for word in words])}


def describe(ids):
    return {"label": [[f"id {each}"] for each in ids[:, 0]]}


def count_up(count):
    for number in range(count.item()):
        yield {"number": number, "word": f"é{number}"}


def add_all(server):
    server.add("everything", everything, example=ROWS)
    total = server.add("total", lambda x: x.sum(1), example=ROWS)
    total.configure(max_queue_delay_microseconds=20_000)
    server.add("count_up", count_up, example=np.int32([2]))
    server.add_pipeline("words", [tokenize, describe], example=np.array([["one"]], object))
