"""Claims the ports that a server was asked for."""

import errno
import os
import socket
from numbers import Integral

from workbench._errors import UnavailableError
from workbench._frontends.options import Listen

_BACKLOG = 4096


def claim(service: str, listen: Listen, notices: list[str]) -> socket.socket:
    """A listening socket. `notices` gains a sentence if it is not on the usual port."""
    port = listen.port
    if isinstance(port, bool) or not (isinstance(port, Integral) and 0 <= port <= 65535):
        raise UnavailableError(f"the {service} port must be a number from 0 to 65535, got {port!r}")
    try:
        return _listen(listen.address, int(port))
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error
            raise UnavailableError(
                f"cannot listen for {service} on {listen.address}:{listen.port}: {cause}"
            ) from None
    if not listen.or_any_free:
        raise UnavailableError(
            f"the {service} port {listen.port} is taken on {listen.address}; stop the server that "
            "holds it, or choose another port (0 picks a free one)"
        )
    claimed = _listen(listen.address, 0)
    notices.append(f"Port {listen.port} is busy, so {service} is on {claimed.getsockname()[1]}.")
    return claimed


def url_of(claimed: socket.socket) -> str:
    host, port = claimed.getsockname()[:2]
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _listen(address: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    return socket.create_server((address.strip("[]"), port), family=family, backlog=_BACKLOG)
