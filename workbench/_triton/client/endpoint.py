"""Where a server listens."""

import re
from dataclasses import dataclass, field, replace
from urllib.parse import quote, urlsplit

from workbench._base.errors import RequestError
from workbench._triton.access import Access

# Each scheme's protocol, whether it is encrypted, and its usual port.
_SCHEMES = {
    "http": ("http", False, 80),
    "https": ("http", True, 443),
    "grpc": ("grpc", False, 8001),
    "grpcs": ("grpc", True, 443),
}
_TRITON_PORTS = {"http": 8000, "grpc": 8001}
PROTOCOL_NAMES = {"http": "HTTP", "grpc": "gRPC"}


@dataclass(frozen=True)
class Address:
    protocol: str
    host: str
    port: int
    tls: bool = False
    prefix: str = ""  # the path under which a gateway puts /v2
    access: Access = field(default_factory=Access)

    @property
    def authority(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def __str__(self) -> str:
        return (f"{self.protocol}s://" if self.tls else "") + self.authority + self.prefix


@dataclass(frozen=True)
class Endpoint:
    """A server's addresses, such as "127.0.0.1:8000". At least one is known."""

    http_url: str | None = None
    grpc_url: str | None = None
    access: Access = field(default_factory=Access)

    def __post_init__(self) -> None:
        if not (self.http_url or self.grpc_url):
            raise RequestError("give the server's HTTP or gRPC address, such as localhost:8000")

    @classmethod
    def parse(
        cls, url: str, protocol: str | None = None, access: Access | None = None
    ) -> "Endpoint":
        """Read an address as people type it. With no scheme and no `protocol`, it is HTTP."""
        address = _parse(url, None if protocol is None else _protocol(protocol))
        if access and access.ca_file and not address.tls:
            raise RequestError(
                f"a certificate is of no use without TLS; write {address.protocol}s://{address}"
            )
        http, grpc = (str(address), None) if address.protocol == "http" else (None, str(address))
        return cls(http, grpc, access or Access())

    def protocol(self, wanted: str | None) -> str:
        """None picks HTTP if its address is known."""
        if wanted is None:
            return "http" if self.http_url else "grpc"
        return _protocol(wanted)

    def address(self, protocol: str | None = None) -> Address:
        """Where to speak that protocol."""
        protocol = self.protocol(protocol)
        url = self.http_url if protocol == "http" else self.grpc_url
        if not url:
            raise RequestError(
                f"the {PROTOCOL_NAMES[protocol]} address of the server at "
                f"{self.http_url or self.grpc_url} is not known; connect to {protocol}://HOST:PORT"
            )
        return replace(_parse(url, protocol), access=self.access)


def _protocol(name: object) -> str:
    if not isinstance(name, str) or name.lower() not in PROTOCOL_NAMES:
        raise RequestError(f"protocol must be 'http' or 'grpc', not {name!r}")
    return name.lower()


def _parse(url: str, protocol: str | None) -> Address:
    def refusal(cause: object) -> RequestError:
        return RequestError(
            f"cannot read the server's address: {cause}. Write it like localhost:8000, "
            "https://host or grpc://host:8001"
        )

    if not isinstance(url, str):
        raise refusal(f"{url!r} is not text")
    try:
        parts = urlsplit(url.strip() if "://" in url else f"//{url.strip()}")
        port, host = parts.port, (parts.hostname or "").encode("idna").decode()
    except ValueError as error:
        raise refusal(error) from None
    if parts.username is not None:
        raise refusal("a user name or password in it is not supported")
    if not re.fullmatch(r"[\w.:%-]+", host) or port == 0 or parts.query:
        raise refusal(f"{url!r} is not a host and a port")
    if parts.scheme and parts.scheme not in _SCHEMES:
        raise refusal(f"the scheme {parts.scheme!r} is unknown")
    bare = protocol or "http"
    spoken, tls, usual_port = _SCHEMES.get(parts.scheme, (bare, False, _TRITON_PORTS[bare]))
    if protocol not in (None, spoken):
        raise RequestError(
            f"{url!r} is an address for {PROTOCOL_NAMES[spoken]}, but the protocol is {bare}; "
            f"leave out '{parts.scheme}://' or change the protocol"
        )
    # People paste whole routes, such as /v2/health/ready.
    prefix = quote(re.sub(r"/v2(/.*)?$", "", parts.path).rstrip("/"), safe="/%")
    if prefix and spoken == "grpc":
        raise refusal("a gRPC address has no path")
    return Address(spoken, host, port or usual_port, tls, prefix)
