"""How a model reaches the server. The services are the methods of `services.Services`."""

import logging
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

from workbench._models.backends.python.messages import Failure, FailureError
from workbench._models.backends.python.metrics import CustomMetrics
from workbench._models.backends.python.pb_utils.errors import TritonModelException


class Link:
    """With no server, as in a unit test: logs are printed and metrics are kept here."""

    model_dir: str | None = None
    may_infer = True  # False while a served model loads or unloads

    def __init__(self) -> None:
        metrics = CustomMetrics()
        self._services: dict[str, Callable[..., Any]] = {
            "log": lambda level, text: print(f"{logging.getLevelName(level)}: {text}"),
            "declare_metric": lambda *parts: metrics.declare(self, *parts),
            "change_metric": metrics.change,
            "metric_value": metrics.value,
        }

    def notify(self, service: str, *arguments: Any) -> None:
        """Use a service that has no reply."""
        self._services[service](*arguments)

    def notify_later(self, service: str, *arguments: Any) -> None:
        """As `notify`, but safe while the garbage collector has interrupted another call."""
        self.notify(service, *arguments)

    def start(self, on_reply: Callable[[Any], None], service: str, *arguments: Any) -> None:
        """Use a service. `on_reply` gets each of its replies, or a Failure, on any thread."""
        if service not in self._services:
            raise TritonModelException(
                "only a model that a server is running can reach other models; "
                "in a unit test, replace this call with a mock"
            )
        try:
            on_reply(self._services[service](*arguments))
        except FailureError as error:
            on_reply(error.failure)

    def call(self, service: str, *arguments: Any) -> Any:
        """Use a service that has one reply, and wait for it."""
        replies: SimpleQueue[Any] = SimpleQueue()
        self.start(replies.put, service, *arguments)
        if isinstance(reply := replies.get(), Failure):
            raise TritonModelException(reply.message)
        return reply


# One for the process, because Triton's functions take no handle. Whoever runs a model replaces it.
current = Link()
