"""A backend whose "framework" crashes on any file, and fails or hangs on some inputs."""

import os
import signal
import time

import numpy as np

from workbench._base.errors import RequestError
from workbench._models.backends.arrays import ArrayInstance
from workbench._models.backends.out_of_process import OutOfProcessBackend


class Fragile(OutOfProcessBackend):
    name = "fragile"

    @classmethod
    def describe_in_child(cls, source):
        os.kill(os.getpid(), signal.SIGSEGV)

    @classmethod
    def load_in_child(cls, source, placement):
        return FragileInstance(source.config)


class FragileInstance(ArrayInstance):
    def execute(self, inputs):
        match inputs["x"].item():
            case 1:
                raise RequestError("not one")
            case 2:
                time.sleep(600)
        return {"y": np.array([12 // inputs["x"].item()])}
