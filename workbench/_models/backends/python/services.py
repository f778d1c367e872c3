"""What the server does for a model that asks: see `pb_utils.link` for the other end."""

import json
import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from time import perf_counter_ns
from typing import Any

from workbench._base.errors import RequestError, WorkbenchError
from workbench._models.backends.base import Host
from workbench._models.backends.python.environments import Environment
from workbench._models.backends.python.failures import as_failure
from workbench._models.backends.python.metrics import CustomMetrics, Family, Series
from workbench._models.backends.python.open_requests import OpenRequests
from workbench._models.backends.python.process import Reply
from workbench._models.backends.python.wire import (
    SEQUENCE_END,
    SEQUENCE_START,
    Answer,
    Failure,
    FailureError,
    Question,
    pack,
    unpack,
)
from workbench._triton.config import ModelConfig, from_json
from workbench._triton.messages import InferRequest, InferResponse


@dataclass(frozen=True)
class Surroundings:
    """What an instance shares with the rest of its server."""

    host: Host
    metrics: CustomMetrics
    log: Callable[[int, str], None]
    environment: Environment | None = None  # None is the server's own Python


class Services:
    """For one process. `owner` holds the metrics that it declares."""

    def __init__(self, config: ModelConfig, around: Surroundings, owner: Hashable) -> None:
        self._model: str = config.name
        self._host, self._metrics, self._owner = around.host, around.metrics, owner
        self._log = around.log
        self.requests = requests = OpenRequests(config, around.log)
        self.loading = True
        self.death: Failure | None = None
        self._calls: set[InferRequest] = set()  # to other models, under way
        self._quick: dict[str, Callable[..., Any]] = {
            "log": self.log,
            "respond": requests.respond,
            "abandon": requests.abandon,
            "is_cancelled": requests.is_cancelled,
            "is_model_ready": self._is_model_ready,
            "declare_metric": self._declare_metric,
            "change_metric": self._metrics.change,
            "metric_value": self._metrics.value,
        }
        self._slow: dict[str, Callable[..., Any]] = {
            "load_model": self._load_model,
            "unload_model": self._unload_model,
        }

    def log(self, level: int, text: str) -> None:
        self._log(level, text)

    def handle(self, service: str, arguments: tuple[Any, ...], reply: Reply) -> None:
        """Never waits for a model, since the process's other messages queue behind this one."""
        if service == "infer":
            if failure := _attempt(self._infer, reply, *arguments):
                reply(failure)
        elif slow := self._slow.get(service):
            threading.Thread(target=lambda: reply(_attempt(slow, *arguments)), daemon=True).start()
        else:
            reply(_attempt(self._quick[service], *arguments))

    def end(self, death: Failure) -> None:
        self.requests.end(death)
        for request in self._calls.copy():
            request.cancelled = True

    def _infer(
        self, reply: Reply, model: str, version: int, question: Question, decoupled: bool
    ) -> None:
        chosen = None if version == -1 else version
        if not decoupled and self._host.route(model, chosen).decoupled:
            raise RequestError(f"model '{model}' is decoupled; call it with exec(decoupled=True)")
        parameters = json.loads(question.parameters)
        if question.correlation_id:
            parameters["sequence_id"] = question.correlation_id
            parameters["sequence_start"] = bool(question.flags & SEQUENCE_START)
            parameters["sequence_end"] = bool(question.flags & SEQUENCE_END)
        if question.timeout_microseconds:
            parameters["timeout"] = question.timeout_microseconds
        request = InferRequest(
            model,
            chosen,
            unpack(question.inputs),
            question.id,
            {name: {} for name in question.outputs},
            parameters,
            streaming=decoupled,
            received_ns=perf_counter_ns(),
        )

        def respond(response: InferResponse) -> None:
            if response.final:
                self._calls.discard(request)
            failure = as_failure(response.error) if response.error else None
            answer = Answer(pack(response.outputs), failure, response.final, response.parameters)
            reply(answer, response.final)

        request.respond = respond
        self._calls.add(request)
        try:
            self._host.submit(request)
        except BaseException:
            self._calls.discard(request)
            raise

    def _is_model_ready(self, model: str, version: int) -> bool:
        try:
            return not self._host.route(model, None if version == -1 else version).why_unavailable()
        except WorkbenchError:
            return False

    def _load_model(self, model: str, config: str, files: dict[str, bytes]) -> None:
        self._refuse_own_load(model)
        if files and not config:
            raise RequestError("load_model needs config= as well when it is given files=")
        contents = {name.removeprefix("file:"): content for name, content in files.items()}
        self._host.load(model, from_json(config) if config else None, contents or None)

    def _unload_model(self, model: str, with_members: bool) -> None:
        self._refuse_own_load(model)
        self._host.unload(model, with_members)

    def _refuse_own_load(self, model: str) -> None:
        if self.loading and model == self._model:  # each would wait for the other
            raise RequestError(f"model '{model}' cannot load or unload itself while it loads")

    def _declare_metric(self, family: Family, series: Series, bounds: tuple[float, ...]) -> None:
        self._metrics.declare(self._owner, family, series, bounds)


def _attempt(service: Callable[..., Any], *arguments: Any) -> Any:
    """Its result, or the Failure that the model should hear of."""
    try:
        return service(*arguments)
    except FailureError as error:
        return error.failure
    except WorkbenchError as error:
        return as_failure(error)
    except Exception as error:  # the model waits for a reply, whatever went wrong
        return Failure(f"{type(error).__name__}: {error}")
