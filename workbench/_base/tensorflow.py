"""The one place that imports TensorFlow."""

import importlib
import logging
import os
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any

from workbench._base.cpus import TENSORFLOW_THREADS, thread_limits
from workbench._base.frameworks import importing_frameworks

_lock = threading.Lock()
# tf2onnx logs as errors the faults that an export then raises.
_LOG_LEVELS = {"tensorflow": logging.ERROR, "tf2onnx": logging.CRITICAL}
_STDERR = 2
_CPP_LOG_LINE = re.compile(rb"[IWE]\d{4} \d\d:\d\d:[\d.]+ |WARNING: All log messages before absl")


def import_tensorflow() -> Any:
    """TensorFlow, quiet unless the user chose a log level."""
    with _lock, importing_frameworks():
        # A user who asks for the C++ logs wants the Python ones too.
        quiet = os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3") == "3"
        # Otherwise the first session's thread count holds for the process, training included.
        os.environ.setdefault("TF_OVERRIDE_GLOBAL_THREADPOOL", "1")
        os.environ.update(thread_limits(*TENSORFLOW_THREADS))
        if quiet:
            _import_quietly()
            _quieten_absl()
        return importlib.import_module("tensorflow")


@cache
def _import_quietly() -> None:
    """Only once, so that a level which the user sets later stays."""
    levels = {name: logging.getLogger(name).level or ours for name, ours in _LOG_LEVELS.items()}
    # In a notebook, TensorFlow sets its own logger to INFO, which `import keras` is enough for.
    if "tensorflow" in sys.modules and levels["tensorflow"] == logging.INFO and hasattr(sys, "ps1"):
        levels["tensorflow"] = _LOG_LEVELS["tensorflow"]
    with nullcontext() if "tensorflow" in sys.modules else _without_cpp_logs():
        importlib.import_module("tensorflow").get_logger()  # or it would set that level later
    for name, level in levels.items():
        logging.getLogger(name).setLevel(level)


def _quieten_absl() -> None:
    # TensorFlow saves and restores absl's verbosity, which would undo a level set on the logger.
    absl = importlib.import_module("absl.logging")
    if not absl.get_absl_logger().level and absl.get_verbosity() == absl.WARNING:
        absl.set_verbosity(absl.ERROR)


@contextmanager
def _without_cpp_logs() -> Iterator[None]:
    """Drop what TensorFlow's libraries log as they load, which is before they read the log level.

    All else that the process writes to stderr meanwhile passes through.
    """
    original = os.dup(_STDERR)
    reader, writer = os.pipe()
    relay = threading.Thread(
        target=_relay, args=(reader, os.dup(original)), name="workbench-stderr", daemon=True
    )
    relay.start()
    os.dup2(writer, _STDERR)
    os.close(writer)
    try:
        yield
    finally:
        os.dup2(original, _STDERR)
        os.close(original)
        relay.join(0.2)  # it lives on only for a child process that has inherited the pipe


def _relay(reader: int, writer: int) -> None:
    with open(reader, "rb") as lines, open(writer, "wb", buffering=0) as stderr:
        for line in lines:
            if not _CPP_LOG_LINE.match(line):
                stderr.write(line)
