"""When requests are sent. It is seeded, so a real load and a simulated one can be the same."""

import itertools
import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from workbench._base.errors import RequestError
from workbench._base.ranges import number, whole_number

MAX_CONCURRENCY = 1024
MIN_RATE, MAX_RATE = 0.01, 100_000
MAX_REPLAYED = 1_000_000
MAX_SECONDS = 7 * 24 * 3600
BURST_SIZE = 8
_PATTERNS = ("even", "poisson", "bursty")


@dataclass(frozen=True, repr=False)
class Traffic:
    """When the requests of a load or a simulation are sent.

    In a closed loop, `concurrency` clients each send again as soon as they are answered. In an open
    loop, requests leave on a schedule at a mean `rate` a second, answered or not. `arrivals` is
    then "even", "poisson" (independent users), "bursty" (eight at once, at Poisson times), or the
    send times to replay, in seconds. `seed` fixes the random times.
    """

    concurrency: int | None = None
    rate: float | None = None
    arrivals: str | tuple[float, ...] | None = None
    seed: int = 0

    @classmethod
    def _of(
        cls,
        *,
        concurrency: int | None = None,
        rate: float | None = None,
        arrivals: str | Iterable[float] | None = None,
        seed: int = 0,
    ) -> "Traffic":
        """Make one from a user's arguments, which are checked."""
        seed = whole_number("seed", seed, 0, 2**32 - 1)
        if concurrency is not None:
            if rate is not None or arrivals is not None:
                raise RequestError(
                    "give either concurrency (clients that wait for each answer) or rate and "
                    "arrivals (requests sent on a schedule), not both"
                )
            return cls(whole_number("concurrency", concurrency, 1, MAX_CONCURRENCY), seed=seed)
        if isinstance(arrivals, Iterable) and not isinstance(arrivals, str):
            if rate is not None:
                raise RequestError("send times set their own rate; leave out rate")
            return cls(arrivals=_send_times(arrivals), seed=seed)
        pattern = "poisson" if arrivals is None else str(arrivals).lower()
        if pattern not in _PATTERNS:
            raise RequestError(
                "arrivals must be 'even', 'poisson', 'bursty' or a sequence of send times in "
                f"seconds, not {arrivals!r}"
            )
        if rate is None:
            raise RequestError(f"{pattern} arrivals need a rate, in requests a second")
        return cls(None, number("rate", rate, MIN_RATE, MAX_RATE), pattern, seed)

    @property
    def _replayed(self) -> bool:
        return isinstance(self.arrivals, tuple)

    def _schedule(self) -> Iterator[float]:
        """An open loop's send times, in seconds from 0. They are endless, except in a replay."""
        if isinstance(self.arrivals, tuple):
            return iter(self.arrivals)
        if self.rate is None:
            raise ValueError("a closed loop has no schedule")
        rate = self.rate
        if self.arrivals == "even":
            return (index / rate for index in itertools.count())
        chance = random.Random(self.seed)
        if self.arrivals == "poisson":
            return _poisson(rate, chance)
        return (at for at in _poisson(rate / BURST_SIZE, chance) for _ in range(BURST_SIZE))

    def __repr__(self) -> str:
        if isinstance(self.arrivals, tuple):
            return f"replay of {len(self.arrivals):,} requests"
        if self.rate is not None:
            return f"{self.rate:,g}/s {self.arrivals}"
        return f"concurrency {self.concurrency}"


def _poisson(rate: float, chance: random.Random) -> Iterator[float]:
    return itertools.accumulate(map(chance.expovariate, itertools.repeat(rate)), initial=0.0)


def _send_times(given: Iterable[float]) -> tuple[float, ...]:
    """Sort the times and count them from the first, so that a log's timestamps will do."""
    values = list(itertools.islice(given, MAX_REPLAYED + 1))
    if not 1 <= len(values) <= MAX_REPLAYED:
        raise RequestError(f"a replay takes from 1 to {MAX_REPLAYED:,} send times")
    times = sorted(number("a send time in seconds", value, -(10**10), 10**10) for value in values)
    if times[-1] - times[0] > MAX_SECONDS:
        raise RequestError("the send times span more than a week; give them in seconds")
    return tuple(time - times[0] for time in times)
