"""The process that sends the load, so that it does not share the server's GIL.

For each LoadSpec that it receives, it sends Reports and WindowEdges, and then a FinalReport. None
stops the load.
"""

import asyncio
import gc
import itertools
import math
import queue
import signal
import sys
import time
from collections.abc import Callable

from workbench._base.channel import Channel
from workbench._base.child_process import start_thread
from workbench._base.open_files import raise_limit
from workbench._lab.figures import OVERLOADED
from workbench._lab.load.messages import (
    Event,
    Failure,
    FinalReport,
    LoadSpec,
    Message,
    Report,
    WindowEdge,
)
from workbench._lab.load.senders import GrpcSender, HttpSender
from workbench._lab.load.sequences import Sequences
from workbench._lab.load.settling import PAUSE_AFTER_FAILURE, SteadyStateDetector

_REPORT_SECONDS = 0.25
_HOPELESS_SECONDS, _HOPELESS_FAILURES = 1.0, 3
_WAIT_SECONDS, _SHORT_WAIT_SECONDS = 10.0, 1.0  # for requests in flight, after the window


class Generator:
    def __init__(self, spec: LoadSpec, publish: Callable[[Message], None]) -> None:
        self._spec = spec
        self._publish = publish
        self._loop = asyncio.get_running_loop()
        kind = GrpcSender if spec.protocol == "grpc" else HttpSender
        self._sender = kind(spec, self._answered, self._responded)
        self._payloads = itertools.cycle(spec.payloads)
        self._sequences = Sequences(spec.sequences) if spec.sequences else None
        self._response_times: dict[int, list[float]] = {}
        self._closed_loop = spec.traffic.concurrency is not None
        self._schedule = iter(()) if self._closed_loop else spec.traffic._schedule()
        self._next_due = next(self._schedule, math.inf)
        self._held_until = -1.0  # the last time that `most_unanswered` kept a request waiting
        self._holding = False
        self._tickets = 0
        self._unanswered: dict[int, tuple[float, float]] = {}  # due and sent, oldest first
        self._window = SteadyStateDetector(spec.traffic, spec.timing)
        self._clearing = False  # requests from before the window were out at the last report
        self._last_due = math.inf  # requests that are due later are not sent
        self._failures = 0  # since the last success
        self._failing_since = 0.0
        self._failure: Failure | None = None
        self._report = Report(0.0)
        self._sending = False
        self._stopped = False
        self._wake = asyncio.Event()
        self._origin = time.perf_counter()
        self._cpu = 0.0

    def stop(self) -> None:
        self._stopped = True
        self._wake.set()

    async def run(self) -> FinalReport:
        clients = self._spec.traffic.concurrency
        # A busy server is slow to accept, so an open loop starts with enough for a 0.1 s backlog.
        spare = min(16 + int((self._spec.traffic.rate or 0) * 0.1), self._spec.most_unanswered)
        connecting = asyncio.create_task(self._sender.connect(clients or spare))
        connecting.add_done_callback(lambda _: self._wake.set())
        await self._wake.wait()
        gc.freeze()  # a full collection would be a pause of some milliseconds
        if sys.platform != "win32":
            self._loop.add_signal_handler(signal.SIGALRM, self._send_what_is_due)
        self._origin, self._cpu = time.perf_counter(), time.process_time()
        self._sending = not self._stopped
        for _ in range(clients or 0):
            self._send_again()
        self._send_what_is_due()
        final = await self._measure() or await self._finish()
        self._sending = False
        self._sender.close()
        return final

    async def _measure(self) -> FinalReport | None:
        """Until the window closes. It gives a FinalReport if the load has failed."""
        window, report_due = self._window, _REPORT_SECONDS
        opened = None
        while window.end is None:
            now = self._now()
            if failure := self._reason_to_fail(now):
                return failure
            if self._stopped or (self._oldest_due() == math.inf and not self._closed_loop):
                window.close(now)
            elif now >= window.due:
                window.advance(now, self._oldest_due())
            if window.start is not None and window.start != opened:
                opened = window.start
                if opened:
                    self._flush(now)
                    report_due = now + _REPORT_SECONDS
                self._clearing = False
                self._announce(Event.OPENED, opened)
            elif now >= report_due or window.end is not None:
                self._flush(now)
                report_due = now + _REPORT_SECONDS
            if window.end is None:
                await self._sleep(min(report_due, window.due) - now)
        return None

    async def _finish(self) -> FinalReport:
        """Wait for the window's last requests, or the slow ones would be the ones left out."""
        window = self._window
        end = window.end or 0.0
        self._announce(Event.CLOSED, end)
        marks = window.marks()
        if OVERLOADED in marks:  # otherwise the load goes on, so that they meet the same traffic
            self._last_due = end
        longest_wait = 0.0
        if await self._wait_for(lambda: self._oldest_due() >= end, _WAIT_SECONDS):
            self._flush(self._now())
            self._announce(Event.COMPLETED, self._now())
        else:
            longest_wait = self._now() - self._oldest_due()
        self._sending = False
        self._end_sequences()
        # Leave the server's queue empty for whatever is measured next.
        seconds = _SHORT_WAIT_SECONDS if longest_wait else _WAIT_SECONDS
        if self._sequences and self._stopped:  # or they would hold their slots until they time out
            self._stopped, seconds = False, _SHORT_WAIT_SECONDS
        await self._wait_for(lambda: not self._unanswered, seconds)
        self._flush(self._now())
        return FinalReport(None, False, window.seconds, marks, len(self._unanswered), longest_wait)

    async def _wait_for(self, condition: Callable[[], bool], seconds: float) -> bool:
        began = self._now()
        if self._spec.timing.seconds is None:
            seconds = min(seconds, max(self._window.limit - began, _SHORT_WAIT_SECONDS))
        while not (condition() or self._stopped) and (now := self._now()) < began + seconds:
            if now >= self._report.start + _REPORT_SECONDS:
                self._flush(now)
            await asyncio.sleep(0.005)
        return condition()

    async def _sleep(self, seconds: float) -> None:
        self._wake.clear()
        alarm = self._loop.call_later(max(seconds, 0.001), self._wake.set)
        await self._wake.wait()
        alarm.cancel()

    def _oldest_due(self) -> float:
        """Of the requests that are unanswered or have yet to be sent."""
        due, _ = next(iter(self._unanswered.values()), (self._next_due, 0.0))
        return due

    def _reason_to_fail(self, now: float) -> FinalReport | None:
        _, oldest_sent = next(iter(self._unanswered.values()), (now, now))
        none_ended = self._response_times and self._tickets == len(self._unanswered)
        if none_ended and now - oldest_sent > self._spec.longest_stream:
            return FinalReport(endless=True)
        if now - oldest_sent > self._spec.timeout:
            return FinalReport(timed_out=True)
        # Refusals from a full queue are no reason, while a request that got in may yet succeed.
        if (
            self._failures >= _HOPELESS_FAILURES
            and now - self._failing_since > _HOPELESS_SECONDS
            and oldest_sent > self._failing_since
        ):
            return FinalReport(self._failure)
        return None

    def _now(self) -> float:
        return time.perf_counter() - self._origin

    def _announce(self, event: Event, at: float) -> None:
        self._publish(WindowEdge(event, at, time.time() - (self._now() - at)))

    def _flush(self, now: float) -> None:
        report, cpu = self._report, time.process_time()
        report.end, report.epoch, report.cpu_seconds = now, time.time(), cpu - self._cpu
        report.warming, report.progress = self._window.warming, self._window.progress(now)
        self._report, self._cpu = Report(now), cpu
        self._publish(report)
        was_clearing, self._clearing = (
            self._clearing,
            self._oldest_due() < (self._window.start or 0),
        )
        if was_clearing and not self._clearing:
            self._announce(Event.CLEARED, now)

    def _send(self, due: float, now: float) -> None:
        self._tickets += 1
        self._unanswered[self._tickets] = due, now
        if self._sequences:
            step, parameters = self._sequences.next_step(self._tickets, last=not self._sending)
            payload = self._sender.with_parameters(self._spec.payloads[step], parameters)
        else:
            payload = next(self._payloads)
        self._sender.send(self._tickets, payload)

    def _end_sequences(self) -> None:
        while self._sequences and self._sequences.waiting and not self._sending:
            self._send(self._now(), self._now())

    def _send_again(self) -> None:
        if self._sending:
            now = self._now()
            self._send(now, now)

    def _send_what_is_due(self) -> None:
        """The backlog is just the unread part of the schedule, so it takes no memory."""
        while self._sending and self._next_due < self._last_due:
            due, now = self._next_due, self._now()
            if due > now:
                self._holding = False
                self._wake_in(due - now)
                return
            if self._holding:
                self._held_until = now
            self._holding = len(self._unanswered) >= self._spec.most_unanswered
            if self._holding:
                return
            if due <= self._held_until:
                self._report.held += 1
            else:
                self._report.late_seconds += now - due
            self._send(due, now)
            self._next_due = next(self._schedule, math.inf)

    def _wake_in(self, seconds: float) -> None:
        # The loop's timers count whole milliseconds, which would turn even arrivals into bursts,
        # and spinning would take a core from the server. The system's alarm does neither.
        if sys.platform == "win32":
            self._loop.call_later(seconds, self._send_what_is_due)
        else:
            signal.setitimer(signal.ITIMER_REAL, max(seconds, 1e-6))

    def _responded(self, ticket: int) -> None:
        self._response_times.setdefault(ticket, []).append(self._now())

    def _answered(self, ticket: int, failure: Failure | None) -> None:
        finished = now = self._now()
        due, _ = self._unanswered.pop(ticket)
        if (times := self._response_times.pop(ticket, None)) and failure is None:
            for index, (before, at) in enumerate(itertools.pairwise([due, *times])):
                self._report.responses.extend((due, at - before, index == 0))
            finished = times[-1]
            self._report.tail_seconds += now - finished
        self._report.requests.extend((due, finished, failure is None))
        self._window.answered(due, now, failure is None)
        if self._sequences:
            self._sequences.answered(ticket, failure is None, closing=not self._sending)
            self._end_sequences()
        if failure is None:
            self._failures = 0
        else:
            if not self._failures:
                self._failing_since = now
            self._failures += 1
            self._failure = failure
            self._report.first_failure = self._report.first_failure or failure
        if self._closed_loop:
            if failure is None:
                self._send_again()
            else:
                self._loop.call_later(PAUSE_AFTER_FAILURE, self._send_again)
        elif self._holding:
            self._send_what_is_due()
        elif self._next_due == math.inf and not self._unanswered:
            self._wake.set()


def _send_messages(outbox: "queue.Queue[Message]", channel: Channel) -> None:
    """On a thread of its own, so that a parent which is slow to read does not delay requests."""
    while True:
        channel.send(outbox.get())


async def _generate(channel: Channel) -> None:
    loop = asyncio.get_running_loop()
    inbox: asyncio.Queue[LoadSpec | None] = asyncio.Queue()
    outbox: queue.Queue[Message] = queue.Queue(maxsize=2400)

    def receive() -> None:
        while True:
            loop.call_soon_threadsafe(inbox.put_nowait, channel.receive())

    async def await_stop(generator: Generator) -> None:
        await inbox.get()
        generator.stop()

    start_thread(receive)
    start_thread(_send_messages, outbox, channel)
    while True:
        if not (spec := await inbox.get()):  # it came too late to stop a load
            continue
        stop = asyncio.create_task(await_stop(generator := Generator(spec, outbox.put)))
        final = await generator.run()
        stop.cancel()
        outbox.put(final)


def main(channel: Channel) -> None:
    if sys.platform == "win32":
        asyncio.run(_generate(channel))
    else:
        import uvloop

        raise_limit()
        uvloop.run(_generate(channel))
