"""`c_python_backend_utils`: the part of Triton's module that is compiled, under its own name."""

from workbench._models.backends.python.pb_utils import *  # noqa: F403
from workbench._models.backends.python.pb_utils.inference import (  # noqa: F401
    InferenceTrace,
    MemoryType,
    ResponseIterator,
    ResponseSender,
)
from workbench._models.backends.python.pb_utils.services import Metric, MetricKind  # noqa: F401

InferenceResponseSender = ResponseSender
COUNTER, GAUGE, HISTOGRAM = MetricKind
