"""An inference request and its response, as every layer sees them."""

import time
from array import array
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from workbench._base.errors import RequestError, WorkbenchError
from workbench._triton.tensors import Tensors

Parameters: TypeAlias = dict[str, str | int | float | bool]
# The server reads these itself, and Triton does not show them to the model either.
RESERVED_PARAMETERS = frozenset(
    {"sequence_id", "sequence_start", "sequence_end", "priority", "timeout", "binary_data_output"}
    | {"triton_enable_empty_final_response"}
)


@dataclass(slots=True)
class InferResponse:
    outputs: Tensors = field(default_factory=dict)
    error: WorkbenchError | None = None
    # Only a decoupled model sends responses that are not the request's last.
    final: bool = True
    parameters: Parameters | None = None


@dataclass(slots=True, eq=False)
class StreamTrace:
    """What is kept of a request that may outlast its batch or have several responses."""

    received_ns: int
    queued_ns: int
    started_ns: int  # its first batch
    ended_ns: int = 0  # once it has ended well
    responses_ns: "array[int]" = field(default_factory=lambda: array("q"))
    failed: bool = False
    over: bool = False


@dataclass(slots=True)
class RequestTrace:
    """What is kept of a request after it has run."""

    received_ns: int
    queued_ns: int
    rows: int
    shape_key: Hashable
    priority: int
    replied_ns: int = 0  # the front end writes this in when the reply is on its way
    stream: StreamTrace | None = None
    slot: int = 0


@dataclass(slots=True, eq=False)
class InferRequest:
    model: str
    version: int | None  # None asks for the newest; routing then writes in the one it chose
    inputs: Tensors
    id: str = ""
    # Each requested output with its parameters. Empty means every output.
    outputs: dict[str, Parameters] = field(default_factory=dict)
    parameters: Parameters = field(default_factory=dict)
    # Called from any thread: once, or until a final response if the model is decoupled.
    respond: Callable[[InferResponse], None] = field(init=False)
    streaming: bool = False  # whether the sender can take several responses
    cancelled: bool = False
    # One of the model file's own signatures, in place of the config's. Its sender has checked the
    # inputs, and has set `rows` and `shape_key`.
    signature: str = ""
    received_ns: int = 0  # on `time.perf_counter_ns`, like every time in the server
    layout: Hashable = None  # if set, it is equal only where the inputs' types and shapes are
    # For a request that another model made: that model's name for it, and how it hears of the run.
    step: str = ""
    on_run: Callable[[Any], None] | None = None  # takes the telemetry's `Call`

    # Filled in when a model accepts the request.
    queued_ns: int = 0
    rows: int = 1
    shape_key: Hashable = None  # requests share a batch only if their keys are equal
    priority: int = 0
    timeout_ns: int = 0
    sequence_id: int | str = 0
    sequence_start: bool = False
    sequence_end: bool = False
    slot: int = 0  # the place on its instance that its sequence holds
    iteration: int = 0  # how often an iterative sequence has run it before
    rescheduled: bool = False  # the model has just run it, and asks to get it again
    trace: RequestTrace | None = None  # set once it has run
    calls: list[Any] | None = None  # to other models, from the batch that this request heads
    stream: StreamTrace | None = None
    # Whether so many of its responses are unread that the model should wait with the next.
    is_backed_up: Callable[[], bool] = bool

    def reply_through(self, send: Callable[[InferResponse], None]) -> None:
        """Set `respond` to a `send` that refers back to the request, until the final response."""

        def respond(response: InferResponse) -> None:
            if response.final:
                self.forget_sender()
            send(response)

        self.respond = respond

    def forget_sender(self) -> None:
        """In a reference cycle, its tensors would wait for the GC, which a server seldom runs."""
        self.respond, self.is_backed_up = _ignore, bool

    def wait_for_reader(self, until: Callable[[], object] = bool) -> None:
        """Hold back a model that streams, or its responses would fill the memory."""
        # Once its client has left, a backlog is never emptied, and takes ever longer to add up.
        while not self.cancelled and self.is_backed_up() and not until():
            time.sleep(0.002)


def _ignore(response: InferResponse) -> None:
    """Between two iterations, the scheduler may end a request that its model has just ended."""


def read_scheduling_parameters(request: InferRequest) -> None:
    """Check the parameters that the schedulers read, and set the request's fields from them."""
    for name, value in request.parameters.items():
        match name:
            case "priority":
                request.priority = _whole_number(name, value)
            case "timeout":
                request.timeout_ns = _whole_number(name, value) * 1000
            case "sequence_id":
                is_text = isinstance(value, str)
                request.sequence_id = str(value) if is_text else _whole_number(name, value)
            case "sequence_start":
                request.sequence_start = _flag(name, value)
            case "sequence_end":
                request.sequence_end = _flag(name, value)
            case "triton_enable_empty_final_response":
                _flag(name, value)
            case _ if name.startswith("triton_"):
                raise RequestError(
                    "parameter keys starting with 'triton_' are reserved for Triton usage; "
                    f"rename '{name}'"
                )


def _whole_number(name: str, value: object) -> int:
    if type(value) is not int or not 0 <= value < 2**64:
        raise RequestError(f"parameter '{name}' must be a whole number from 0, got {value!r}")
    return value


def _flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise RequestError(f"parameter '{name}' must be true or false, got {value!r}")
    return value
