"""Where a server listens, and what it lets in."""

import errno
import ipaddress
import os
import re
import socket
from dataclasses import dataclass, field
from numbers import Integral
from pathlib import Path

from workbench._base.errors import UnavailableError
from workbench._triton.access import read_credential
from workbench._triton.protocol.limits import Limits

OPEN_PATHS = frozenset({b"/v2/health/live", b"/v2/health/ready", b"/health"})  # they need no token
_BACKLOG = 4096


@dataclass(frozen=True)
class Tls:
    """PEM files."""

    cert: Path
    key: Path
    client_ca: Path | None = None  # if given, clients must show a certificate that it signed


@dataclass(frozen=True)
class Listen:
    port: int
    address: str = "127.0.0.1"
    or_any_free: bool = False  # if the port is taken
    tls: Tls | None = None


@dataclass(frozen=True)
class NetworkOptions(Limits):
    http: Listen | None
    grpc: Listen | None
    metrics: Listen | None
    cpu_metrics: bool = True
    gpu_metrics: bool = True
    allow_client_shm: bool = False
    allow_model_upload: bool = False
    # On loopback with no token, other accounts get only health probes, unless one of these is set.
    allow_other_accounts: bool = False
    open_inference: bool = False  # everything but loads, unloads and settings
    allowed_origins: tuple[str, ...] = ()
    allowed_hosts: tuple[str, ...] = ()
    # Headers whose names match become request parameters.
    http_header_pattern: re.Pattern[str] | None = None
    grpc_header_pattern: re.Pattern[str] | None = None
    token: str | None = field(default=None, repr=False)
    stall_seconds: float = 60  # for a client that stops sending or reading; 0 waits for ever


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def exposure_warning(options: NetworkOptions) -> str:
    """A warning if the server listens beyond loopback without a token or without TLS."""
    listens = [each for each in vars(options).values() if isinstance(each, Listen)]
    exposed = [each for each in listens if not is_loopback(each.address)]
    risks = []
    if exposed and not (options.token or all(e.tls and e.tls.client_ca for e in exposed)):
        risks.append("anyone who can reach this machine can call it, since it has no token")
    if not all(each.tls for each in exposed):
        risks.append("its traffic can be read on the way, since it has no TLS")
    if not risks:
        return ""
    return f"The server listens on {exposed[0].address}: {', and '.join(risks)}."


def certified_names(tls: Tls | None) -> list[str]:
    """The host names and addresses that the certificate is for, with a wildcard filled in."""
    if tls is None:
        return []
    from cryptography import x509

    certificate = x509.load_pem_x509_certificate(read_credential(tls.cert))
    return [
        str(name.value).replace("*", "any")
        for extension in certificate.extensions
        if isinstance(extension.value, x509.SubjectAlternativeName)
        for name in extension.value
        if isinstance(name, x509.DNSName | x509.IPAddress)
    ] or [
        str(name.value)
        for name in certificate.subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME)
    ]


def open_listener(service: str, listen: Listen, notices: list[str]) -> socket.socket:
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
    listener = _listen(listen.address, 0)
    notices.append(f"Port {listen.port} is busy, so {service} is on {listener.getsockname()[1]}.")
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _listen(address: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    return socket.create_server((address.strip("[]"), port), family=family, backlog=_BACKLOG)
