"""What a model can ask of the server besides inference: logs, metrics and model control."""

import logging
import re
from collections.abc import Iterable
from enum import Enum, IntEnum

from workbench._models.backends.python.metrics import Family, Series
from workbench._models.backends.python.pb_utils import arguments, link
from workbench._models.backends.python.pb_utils.errors import TritonModelException


class Logger:
    class LogLevel(IntEnum):
        VERBOSE = logging.DEBUG
        INFO = logging.INFO
        WARNING = logging.WARNING
        ERROR = logging.ERROR

    VERBOSE, INFO, WARNING, ERROR = LogLevel

    @staticmethod
    def log(message: str, level: LogLevel = LogLevel.INFO) -> None:
        arguments.instance("level", level, Logger.LogLevel, "one such as pb_utils.Logger.INFO")
        link.current.notify("log", int(level), arguments.text("a log message", message))

    @staticmethod
    def log_verbose(message: str) -> None:
        Logger.log(message, Logger.VERBOSE)

    @staticmethod
    def log_info(message: str) -> None:
        Logger.log(message, Logger.INFO)

    @staticmethod
    def log_warn(message: str) -> None:
        Logger.log(message, Logger.WARNING)

    @staticmethod
    def log_error(message: str) -> None:
        Logger.log(message, Logger.ERROR)


class MetricKind(Enum):
    COUNTER = "counter"
    GAUGE = "gauge"
    HISTOGRAM = "histogram"


_METHODS = {
    "counter": ("increment", "value"),
    "gauge": ("increment", "set", "value"),
    "histogram": ("observe",),
}


class Metric:
    """One series on the metrics page. Make it with `MetricFamily.Metric`."""

    def __init__(self, family: Family, series: Series) -> None:
        self._family, self._series = family, series

    def increment(self, value: float, /) -> None:
        if arguments.number("a metric's value", value) < 0 and self._family.kind == "counter":
            raise TritonModelException(f"counter '{self._family.name}' cannot go down; use a gauge")
        self._change("increment", value)

    def set(self, value: float, /) -> None:
        self._change("set", value)

    def observe(self, value: float, /) -> None:
        self._change("observe", value)

    def value(self) -> float:
        self._allow("value")
        return float(link.current.call("metric_value", self._series))

    def _change(self, method: str, value: float) -> None:
        value = arguments.number("a metric's value", value)
        self._allow(method)
        link.current.notify("change_metric", self._series, method, value)

    def _allow(self, method: str) -> None:
        name, _, kind = self._family
        if method not in _METHODS[kind]:
            methods = ", ".join(_METHODS[kind])
            raise TritonModelException(f"{kind} '{name}' has no {method}; it has {methods}")


class MetricFamily:
    COUNTER, GAUGE, HISTOGRAM = MetricKind

    def __init__(self, name: str, description: str, kind: MetricKind) -> None:
        arguments.instance("kind", kind, MetricKind, "one such as pb_utils.MetricFamily.COUNTER")
        name, description = arguments.text("name", name), arguments.text("description", description)
        self._family = Family(_checked(name, ":"), description, kind.value)

    def Metric(  # noqa: N802 - Triton's name
        self, labels: dict[str, str] | None = None, buckets: Iterable[float] | None = None
    ) -> Metric:
        family = self._family
        if (buckets is None) == (family.kind == "histogram"):
            need = "needs" if buckets is None else "takes no"
            raise TritonModelException(f"{family.kind} '{family.name}' {need} buckets")
        bounds = () if buckets is None else tuple(map(float, buckets))
        if list(bounds) != sorted(set(bounds)):
            raise TritonModelException(f"the buckets of '{family.name}' must rise, got {bounds}")
        given = {} if labels is None else arguments.instance("labels", labels, dict, "a dict")
        pairs = sorted(
            (_checked(arguments.text("a label", key)), arguments.text(f"label {key!r}", value))
            for key, value in given.items()
        )
        series = Series(family.name, tuple(pairs))
        finite = tuple(bound for bound in bounds if bound != float("inf"))
        link.current.call("declare_metric", family, series, finite)
        return Metric(family, series)


def _checked(name: str, extra: str = "") -> str:
    if not re.fullmatch(f"[a-zA-Z_{extra}][a-zA-Z0-9_{extra}]*", name):
        raise TritonModelException(
            f"Prometheus does not allow the name {name!r}; "
            "use letters, digits and _, and do not start with a digit"
        )
    return str(name)


def get_model_dir() -> str:
    """The version folder that holds the model."""
    if link.current.model_dir is None:
        raise TritonModelException(
            "only a model that a server is running has a model directory; "
            "os.path.dirname(__file__) works everywhere"
        )
    return link.current.model_dir


def load_model(model_name: str, config: str = "", files: dict[str, bytes] | None = None) -> None:
    """`config` is JSON that replaces the stored config; `files` has keys like "file:1/model.py"."""
    name, config = arguments.text("model_name", model_name), arguments.text("config", config)
    contents = {str(path): bytes(content) for path, content in (files or {}).items()}
    link.current.call("load_model", name, config, contents)


def unload_model(model_name: str, unload_dependents: bool = False) -> None:
    name = arguments.text("model_name", model_name)
    link.current.call("unload_model", name, arguments.flag("unload_dependents", unload_dependents))


def is_model_ready(model_name: str, model_version: str = "") -> bool:
    name = arguments.text("model_name", model_name)
    version = arguments.text("model_version", model_version)
    if version and not version.isdecimal():
        raise TritonModelException(f"failed to get model version from '{version}'; give its digits")
    return bool(link.current.call("is_model_ready", name, int(version or -1)))
