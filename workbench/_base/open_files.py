"""Shares out the process's limit on open files, so that clients cannot take the kernel's own.

A quarter of the limit is kept for the kernel. gRPC takes a fixed cap when it starts, so up to a
quarter is allotted to the gRPC servers in advance. Other clients may have the rest. A new
descriptor gets the lowest free number, so that number tells how full the process is.
"""

import sys
from contextlib import suppress
from weakref import WeakKeyDictionary

from workbench._base.forks import after_fork

_WANTED = 10_240 if sys.platform == "darwin" else 65_536  # macOS may refuse more
_FEWEST_ALLOTTED = 4
_allotted: WeakKeyDictionary[object, int] = WeakKeyDictionary()
after_fork(_allotted.clear)

if sys.platform == "win32":

    def limit() -> int:
        return 2**31 - 1  # sockets do not count as files there

    def raise_limit() -> None:
        pass

else:
    import resource

    def limit() -> int:
        return _finite(resource.getrlimit(resource.RLIMIT_NOFILE)[0])

    def raise_limit() -> None:
        """The usual soft limits, 256 and 1,024, are too low for a thousand clients."""
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        if limit() < (wanted := min(_WANTED, _finite(hard))):
            with suppress(OSError, ValueError):  # a sandbox may forbid it
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))

    def _finite(value: int) -> int:
        return 2**31 - 1 if value == resource.RLIM_INFINITY else value


def allot(owner: object) -> int:
    """How many connections a gRPC server may take. Half of what is left stays for later ones."""
    left = limit() // 4 - sum(_allotted.values())
    return _allotted.setdefault(owner, max(left // 2, _FEWEST_ALLOTTED))


def release(owner: object) -> None:
    _allotted.pop(owner, None)


def is_reserved(descriptor: int) -> bool:
    """Whether this new descriptor lies beyond those that a client may keep."""
    quarter = limit() // 4
    return descriptor >= 3 * quarter - min(quarter, sum(_allotted.values()))


def refusal(what: str) -> str:
    """The message for a client that is refused for lack of open files."""
    return (
        f"the server takes no more {what}, to keep within its limit of {limit()} open files; "
        "close some, or raise the hard limit (ulimit -Hn) and start it again"
    )
