"""Where a server listens, and what it lets in."""

from dataclasses import dataclass, field
from pathlib import Path

from workbench._protocol.limits import Limits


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
    token: str | None = field(default=None, repr=False)
    stall_seconds: float = 60  # for a client that stops sending or reading; 0 waits for ever
