"""Distinguishes the account that started a server from the other accounts on its host.

Both ends of a loopback connection are on this machine. Linux says who owns the other end in a few
microseconds. Elsewhere that takes a search through the owner's processes, which is too slow for
inference, so there it guards only the control calls: loads, unloads and changes of settings.
"""

import ctypes
import os
import socket
import struct
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from ipaddress import IPv4Address, IPv6Address, ip_address

import psutil

from workbench._base import forks
from workbench._base.errors import WorkbenchError

Address = tuple[str, int]

NOT_OWNER = (
    "this server answers only the account that started it; call from that account, or start the "
    "server with a token or with allow_other_accounts=True"
)
_NO_CONTROL = (
    "this server takes loads, unloads and settings only from the account that started it; call "
    "from that account, or start the server with a token or with --allow-other-accounts "
    "(allow_other_accounts=True in Python)"
)
# From linux/netlink.h, linux/sock_diag.h and linux/inet_diag.h.
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, _TCP_LISTEN = 4, 20, 1, 10
_LOOPBACK_INTERFACE, _ALL_STATES, _NO_COOKIE = 1, 2**32 - 1, 2**64 - 1
_ANSWER = struct.Struct("=4xH10x xB62x II")  # the message's type; the state, user and inode


class ForbiddenError(WorkbenchError):
    """The caller's account may not do this."""

    _http_status = 403
    _grpc_status = "PERMISSION_DENIED"


@dataclass(frozen=True)
class Caller:
    admitted: bool  # whether it may make calls other than health probes
    may_control: Callable[[], bool]

    def check_control(self) -> None:
        if not self.may_control():
            raise ForbiddenError(_NO_CONTROL)


TRUSTED = Caller(True, lambda: True)
_GUEST = Caller(True, lambda: False)
STRANGER = Caller(False, lambda: False)


class OwnerCheck:
    """For one port on loopback. With `private`, other accounts get no inference either."""

    def __init__(self, server: Address, private: bool) -> None:
        self._server, self._table = server, _SocketTable.open(server)
        self.private = private and self._table is not None
        self.other = STRANGER if self.private else _GUEST
        self._accounts = (os.geteuid(), 0) if self._table else ()

    def identify(self, peer: Address) -> Caller:
        """Ask while the connection is open: once it closes, anyone can take the peer's port."""
        if self._table is None:
            return Caller(True, partial(_held_by_own_process, peer, self._server))
        return TRUSTED if self._table.owner(peer, self._server) in self._accounts else self.other

    def close(self) -> None:
        if self._table:
            self._table.close()


class _SocketTable:
    """Linux's sock_diag, which `ss` reads too."""

    def __init__(self, netlink: socket.socket) -> None:
        self._netlink, self._lock = netlink, threading.Lock()
        self._buffer = ctypes.create_string_buffer(_ANSWER.size)
        # Linux answers within `send`. Unlike Python's sockets, these calls keep the GIL, which a
        # thread of a busy server would wait far longer to get back.
        self._libc = ctypes.PyDLL(None)
        for call in (self._libc.send, self._libc.recv):
            call.argtypes = ctypes.c_int, ctypes.c_char_p, ctypes.c_size_t, ctypes.c_int
            call.restype = ctypes.c_ssize_t

    @classmethod
    def open(cls, listening: Address) -> "_SocketTable | None":
        """None on other systems, and in sandboxes that do not even show our own socket."""
        if sys.platform == "linux":
            with suppress(OSError):
                kind = socket.SOCK_DGRAM | socket.SOCK_NONBLOCK
                table = cls(socket.socket(socket.AF_NETLINK, kind, _NETLINK_SOCK_DIAG))
                if table._find(listening, (listening[0], 0)):
                    forks.withhold(table._netlink)
                    return table
                table.close()
        return None

    def owner(self, local: Address, remote: Address) -> int | None:
        state, user, inode = self._find(local, remote) or (0, 0, 0)
        # A closed socket has no inode, and may be shown as root's. With no match at all, Linux
        # gives whichever socket listens on that port.
        return user if inode and state != _TCP_LISTEN else None

    def _find(self, local: Address, remote: Address) -> tuple[int, ...] | None:
        query = _query(local, remote)
        with self._lock:
            descriptor, size = self._netlink.fileno(), -1
            if self._libc.send(descriptor, query, len(query), 0) > 0:
                size = self._libc.recv(descriptor, self._buffer, _ANSWER.size, 0)
            answer = _ANSWER.unpack_from(self._buffer)
        return answer[1:] if (size, answer[0]) == (_ANSWER.size, _SOCK_DIAG_BY_FAMILY) else None

    def close(self) -> None:
        with self._lock:
            self._netlink.close()


@lru_cache(4096)
def _query(local: Address, remote: Address) -> bytes:
    source, target = _plain(local[0]), _plain(remote[0])
    family = socket.AF_INET if source.version == 4 else socket.AF_INET6
    request = (
        struct.pack("=BBxxI", family, socket.IPPROTO_TCP, _ALL_STATES)
        + struct.pack("!HH16s16s", local[1], remote[1], source.packed, target.packed)
        + struct.pack("=IQ", _LOOPBACK_INTERFACE, _NO_COOKIE)
    )
    return struct.pack("=IHH8x", 16 + len(request), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST) + request


def _held_by_own_process(peer: Address, server: Address) -> bool:
    wanted, this = [(_plain(host), port) for host, port in (peer, server)], psutil.Process()
    for process in (this, *psutil.process_iter()):
        with suppress(psutil.Error, OSError):  # it has ended, or is not ours to look at
            if process.username() in (this.username(), "root") and any(
                [(_plain(end[0]), end[1]) for end in (each.laddr, each.raddr) if end] == wanted
                for each in process.net_connections("tcp")
            ):
                return True
    return False


def _plain(host: str) -> IPv4Address | IPv6Address:
    """An IPv6 socket shows an IPv4 address as ::ffff:127.0.0.1."""
    address = ip_address(host)
    return getattr(address, "ipv4_mapped", None) or address
