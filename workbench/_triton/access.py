"""What a client needs to get into a server. The load generator imports it, so it stays light."""

import re
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from workbench._base.errors import RequestError
from workbench._base.files import FilePath, as_path, decode_text

# Generated code gets saved and shared, so it reads the token from here and never holds it.
TOKEN_VARIABLE = "WORKBENCH_TOKEN"
_CHANNEL_OPTIONS = (
    ("grpc.enable_http_proxy", 0),
    ("grpc.max_receive_message_length", -1),
    ("grpc.max_send_message_length", -1),
    # Otherwise channels share connections, and with them the wait after a failed attempt.
    ("grpc.use_local_subchannel_pool", 1),
)


def checked_token(token: object) -> str:
    if not (isinstance(token, str) and re.fullmatch(r"[!-~]+", token.strip())):
        raise RequestError(
            "a token must be text of ASCII letters, digits and punctuation, with no space; "
            "make one with Python's secrets.token_urlsafe()"
        )
    return token.strip()


def read_token(file: FilePath) -> str:
    text = decode_text(read_credential(file), "replace")
    try:
        return checked_token(text)
    except RequestError as error:
        raise RequestError(f"cannot use {file}: {error}") from None


def read_credential(file: FilePath) -> bytes:
    try:
        return Path(file).read_bytes().removeprefix(b"\xef\xbb\xbf")
    except OSError as error:
        raise RequestError(f"cannot read {file}: {error.strerror}") from None


@dataclass(frozen=True)
class Access:
    """A client's token and TLS settings."""

    token: str | None = field(default=None, repr=False)
    ca_file: Path | None = None  # certificates to trust in place of the machine's
    server_name: str | None = None  # the name in the server's certificate, if not the host's

    @classmethod
    def of(cls, token: object, ca_file: FilePath | None) -> "Access":
        """Make one from a user's arguments, which are checked."""
        access = cls(
            None if token is None else checked_token(token),
            None if ca_file is None else as_path(ca_file).absolute(),
        )
        if access.ca_file:
            access.ssl_context()
        return access

    @property
    def headers(self) -> dict[str, str]:
        """The header that carries the token. Its name is in lower case, as gRPC requires."""
        return {"authorization": f"Bearer {self.token}"} if self.token else {}

    def ssl_context(self) -> ssl.SSLContext:
        if not self.ca_file:
            return ssl.create_default_context()
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # the server's own will do
        try:
            pem = read_credential(self.ca_file).decode("ascii", "ignore")
            context.load_verify_locations(cadata=pem)
        except (ssl.SSLError, ValueError):
            raise RequestError(f"{self.ca_file} holds no certificate in PEM form") from None
        return context

    def grpc_channel(self, api: Any, host: str, port: int, tls: bool) -> Any:
        """Open a channel. `api` is the module `grpc` or `grpc.aio`."""
        import grpc

        target = f"dns:///[{host}]:{port}" if ":" in host else f"dns:///{host}:{port}"
        options: list[tuple[str, object]] = list(_CHANNEL_OPTIONS)
        if not tls:
            return api.insecure_channel(target, options)
        if self.server_name:
            options.append(("grpc.ssl_target_name_override", self.server_name))
        trusted = read_credential(self.ca_file) if self.ca_file else None
        credentials = grpc.ssl_channel_credentials(trusted)
        return api.secure_channel(target, credentials, options)
