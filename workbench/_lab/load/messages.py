"""What the generator's process is told, and what it reports. Both travel as pickles."""

import math
from array import array
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TypeAlias

from workbench._lab.load.settling import LoadTiming
from workbench._lab.traffic import Traffic
from workbench._triton.access import Access

# An open loop needs a connection for each unanswered request, and a server that shares the kernel's
# process may have only 1,024 file descriptors. Further requests wait their turn in the generator.
MAX_UNANSWERED = 512
OTHER_FILES = 32  # that the generator opens beside its connections

# An HTTP status with its body, a gRPC code with its details, or None with the network's reason.
Failure: TypeAlias = tuple[int | str | None, bytes]
Parameters: TypeAlias = dict[str, int | str | bool]
# A made-up parameter in a JSON payload, long enough for a sequence's real ones to replace it.
PARAMETERS_GAP = "sequence" * 12


@dataclass(frozen=True)
class SequencePlan:
    scripts: list[list[int]]  # for each sequence in turn, the indices of its payloads
    text_ids: bool = False


@dataclass(frozen=True)
class LoadSpec:
    """Everything that the generator needs to send one load."""

    protocol: str
    host: str
    port: int
    tls: bool
    payloads: list[bytes]  # whole encoded requests, sent in turn
    traffic: Traffic
    timing: LoadTiming
    timeout: float
    most_unanswered: int  # in an open loop
    access: Access = field(default_factory=Access)
    streams: bool = False  # each request may have any number of responses
    sequences: SequencePlan | None = None
    longest_stream: float = math.inf  # the seconds within which a first stream must end


@dataclass
class Report:
    """The requests that finished between two times, in seconds on the generator's clock."""

    start: float
    end: float = 0.0
    epoch: float = 0.0  # `end` on the wall clock
    # Three numbers for each request: when it was due, when it finished, and 1 if it succeeded.
    requests: "array[float]" = field(default_factory=lambda: array("d"))
    # Three for each response to a stream that succeeded: when its request was due, the seconds
    # since then or since the response before, and 1 if it was the first.
    responses: "array[float]" = field(default_factory=lambda: array("d"))
    tail_seconds: float = 0.0  # the total for which streams stayed open after their last response
    first_failure: Failure | None = None
    late_seconds: float = 0.0  # the total by which the generator sent requests late
    held: int = 0  # requests that waited because too many were unanswered
    cpu_seconds: float = 0.0
    warming: bool = False
    progress: float = 0.0  # from 0 to 1


class Event(Enum):
    OPENED = auto()  # the measured window began; any earlier one was only warm-up
    CLEARED = auto()  # slow requests from before the window are now answered
    CLOSED = auto()  # the window ended
    COMPLETED = auto()  # every request that was due in it is answered


@dataclass(frozen=True)
class WindowEdge:
    """A moment at which the server's statistics are worth reading."""

    event: Event
    at: float  # on the generator's clock
    epoch: float


@dataclass(frozen=True)
class FinalReport:
    """The generator's last message."""

    failure: Failure | None = None  # what every request met, if the generator gave up
    timed_out: bool = False
    seconds: float = 0.0  # the time that the window's answers took
    marks: dict[str, str] = field(default_factory=dict)  # each mark, with a sentence on why
    unanswered: int = 0
    longest_wait: float = 0.0  # of a request that was due in the window and never answered
    endless: bool = False  # a stream outlasted `longest_stream`

    @property
    def left_nothing_open(self) -> bool:
        return not (self.failure or self.timed_out or self.endless or self.unanswered)


Message: TypeAlias = Report | WindowEdge | FinalReport
