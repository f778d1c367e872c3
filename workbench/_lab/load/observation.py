"""One load as its generator reports it and as the server's statistics show it."""

import time
from collections.abc import Callable
from typing import Any

from workbench._lab.figures import figure
from workbench._lab.load.messages import Edge, Ending, Event, Order, Report
from workbench._lab.load.settling import REFUSED_SHARE
from workbench._lab.load.statistics import others_share, server_side
from workbench._lab.load.tally import Tally
from workbench._lab.marks import OVERLOADED, SHARED, UNSETTLED
from workbench._lab.run import ServerSide

Statistics = dict[str, Any]
_OTHERS_SHARE = 0.01  # less traffic than this moves no figure
_REFUSALS = (429, 503, "RESOURCE_EXHAUSTED", "UNAVAILABLE")


class Observation:
    """Make it before the generator starts, give it the messages in order, then call `finish`."""

    def __init__(self, order: Order, most_rows: int, read: Callable[[], Statistics]) -> None:
        self._traffic, self._most_rows, self._read = order.traffic, most_rows, read
        self.tally = Tally()
        self.opened_epoch = time.time()
        self._first = self._last = read()
        self._edges: dict[Event, tuple[float, Statistics]] = {}
        self._answers = 0
        self._reported = 0.0
        self._ending = Ending()

    @property
    def seconds(self) -> float:
        opened = Event.OPENED in self._edges
        return self._ending.seconds or (self._reported - self.tally.start if opened else 0.0)

    def add(self, report: Report) -> None:
        self._answers += len(report.requests) // 3
        self._reported = report.end
        if Event.OPENED in self._edges:
            self.tally.add(report)

    def note(self, edge: Edge) -> None:
        if edge.event is Event.OPENED:
            self.tally, self.opened_epoch, self._edges = Tally(edge.at), edge.epoch, {}
        elif Event.OPENED not in self._edges:
            return
        elif edge.event is Event.CLOSED:
            self.tally.close(edge.at)
        self._edges[edge.event] = edge.at, self._read() if edge.at else self._first

    def finish(self, ending: Ending) -> None:
        self._ending, self._last = ending, self._read()
        self.tally.finish(Event.COMPLETED in self._edges)

    def server_side(self) -> ServerSide | None:
        """The server counts a request as it ends, so this follows the window's own requests."""
        edges, tally = self._edges, self.tally
        first, last = edges.get(Event.OPENED), edges.get(Event.CLOSED)
        if completed := edges.get(Event.COMPLETED):
            cleared = edges.get(Event.CLEARED, first)
            if cleared and completed[0] - cleared[0] >= (tally.end - tally.start) / 2:
                first, last = cleared, completed
        return server_side(first[1], last[1]) if first and first[1] and last else None

    def doubts(self) -> dict[str, str]:
        """The marks that the run earns, each with a sentence."""
        doubts, tally = dict(self._ending.doubts), self.tally
        if self._traffic.rate and self._refuses():
            share = tally.errors / (tally.errors + tally.requests)
            refused = f"The server turned away {share:.0%} of the requests. Lower the rate."
            doubts = {OVERLOADED: doubts.get(OVERLOADED, refused)}
        if not doubts and (unsteady := self._unsteadiness()):
            doubts[UNSETTLED] = unsteady
        if (share := self._others_share()) > _OTHERS_SHARE:
            doubts[SHARED] = (
                f"The model had other traffic too, at least {share:.0%} as much as this run's. "
                "It slowed this run, and the server's figures include it. Stop that traffic."
            )
        return doubts

    def _refuses(self) -> bool:
        tally = self.tally
        refused = tally.first_failure is not None and tally.first_failure[0] in _REFUSALS
        return refused and tally.errors > REFUSED_SHARE * tally.requests

    def _unsteadiness(self) -> str:
        waited = self._ending.longest_wait
        if waited > 0.25 + 2 * self.tally.longest_ms / 1000:
            return (
                f"A request was still unanswered after {figure(waited)} s when the run ended, "
                "and the latencies leave it out. Give it more seconds."
            )
        clients = self._traffic.concurrency
        return self.tally.against_littles_law(clients, self.seconds) if clients else ""

    def _others_share(self) -> float:
        """A lower bound: whatever this run may have sent counts as its own."""
        if not (opened := self._edges.get(Event.OPENED)):
            return 0.0
        unanswered, rows = self._ending.unanswered, self._most_rows
        # Only the first reading was taken with nothing in flight, but it also covers the warm-up.
        if not others_share(self._first, self._last, self._answers + unanswered, rows):
            return 0.0
        return others_share(opened[1], self._last, self.tally.answers + unanswered, rows)
