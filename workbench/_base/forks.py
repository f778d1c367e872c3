"""Keeps a forked child, such as a `multiprocessing` worker, apart from its parent's server.

A fork copies every descriptor and lock, but only one thread. Two processes on one connection read
each other's replies, and a child that holds a listening socket or a pipe keeps it open after the
parent has closed it. So what is registered here is cut off in the child as it starts.
"""

import os
import socket
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

from workbench._base.errors import UnavailableError

_EVERY_ADDRESS = ("0.0.0.0", "::")


class File(Protocol):
    def fileno(self) -> int: ...


_files: weakref.WeakSet[File] = weakref.WeakSet()
_addresses: weakref.WeakKeyDictionary[object, set[tuple[str, int]]] = weakref.WeakKeyDictionary()
_grpc_process: int | None = None


def after_fork(function: Callable[[], object]) -> None:
    """Call this in each forked child as it starts."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=function)


def withhold(*files: File) -> None:
    """In a forked child, these pipes or sockets act as if their other end had closed."""
    _files.update(files)


def withhold_address(owner: object, host: str, port: int) -> None:
    """The same for each socket with this address at either end, for as long as `owner` exists.

    This reaches the sockets that gRPC and uvloop keep to themselves.
    """
    with suppress(OSError, UnicodeError):  # connecting will say what is wrong with the name
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        _addresses.setdefault(owner, set()).update((str(each[4][0]), port) for each in found)


def release_addresses(owner: object) -> None:
    """For a stopped server, whose ports may go to another program."""
    _addresses.pop(owner, None)


def claim_grpc() -> None:
    """Call this before using gRPC, which hangs in a fork of a process that has used it."""
    global _grpc_process
    if _grpc_process not in (None, os.getpid()):
        raise UnavailableError(
            "gRPC cannot run in a forked process whose parent has used it. Send requests over "
            "HTTP, serve with process=True, or start workers with "
            "multiprocessing.get_context('spawn')"
        )
    _grpc_process = os.getpid()


def _cut_off() -> None:
    descriptors = _sockets_at({each for addresses in _addresses.values() for each in addresses})
    for file in _files:
        with suppress(ValueError):  # it is closed
            descriptors.append(file.fileno())
    _files.clear()
    _addresses.clear()
    if descriptors := [each for each in descriptors if each >= 0]:
        # Closing them would free numbers that their objects go on using.
        hung_up, other_end = socket.socketpair()
        other_end.close()
        with hung_up:
            for descriptor in descriptors:
                os.dup2(hung_up.fileno(), descriptor, inheritable=False)


def _sockets_at(addresses: set[tuple[str, int]]) -> list[int]:
    found, timeout = [], socket.getdefaulttimeout()
    socket.setdefaulttimeout(None)  # or wrapping a socket would make the parent's non-blocking
    for descriptor in map(int, os.listdir("/dev/fd") if addresses else []):  # noqa: PTH208
        with suppress(OSError):  # not a socket, or not connected
            each = socket.socket(fileno=descriptor)
            try:
                if each.family in (socket.AF_INET, socket.AF_INET6) and _is_at(each, addresses):
                    found.append(descriptor)
            finally:
                each.detach()
    socket.setdefaulttimeout(timeout)
    return found


def _is_at(connection: socket.socket, addresses: set[tuple[str, int]]) -> bool:
    host, port = connection.getsockname()[:2]
    if any((each, port) in addresses for each in (host.removeprefix("::ffff:"), *_EVERY_ADDRESS)):
        return True
    host, port = connection.getpeername()[:2]
    return (host.removeprefix("::ffff:"), port) in addresses


after_fork(_cut_off)
