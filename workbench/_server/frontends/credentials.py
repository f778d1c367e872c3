"""The bearer token and the TLS certificates that a server may require."""

import hmac
import ssl

import grpc

from workbench._base.errors import WorkbenchError
from workbench._triton.access import read_credential
from workbench._triton.network import Tls

NO_TOKEN = "this server needs its token, in the header 'Authorization: Bearer TOKEN'"


def has_token(token: bytes, authorization: bytes) -> bool:
    scheme, _, given = authorization.partition(b" ")
    return scheme.lower() == b"bearer" and hmac.compare_digest(given.strip(), token)


def http_context(tls: Tls) -> ssl.SSLContext:
    """Raises for unusable files. gRPC's are checked here too, as it would only fail to bind."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    for file in (tls.cert, tls.key):
        read_credential(file)  # OpenSSL's error would not say which
    try:
        context.load_cert_chain(tls.cert, tls.key, password="")  # or it asks at the terminal
        if tls.client_ca:
            context.load_verify_locations(
                cadata=read_credential(tls.client_ca).decode("ascii", "ignore")
            )
    except (ssl.SSLError, ValueError) as error:
        files = ", ".join(str(file) for file in (tls.cert, tls.key, tls.client_ca) if file)
        raise WorkbenchError(
            f"cannot use {files} for TLS ({error}); give a certificate and its own key, both as "
            "PEM, and the key without a passphrase"
        ) from None
    return context


def grpc_credentials(tls: Tls) -> grpc.ServerCredentials:
    client_ca = read_credential(tls.client_ca) if tls.client_ca else None
    pair = read_credential(tls.key), read_credential(tls.cert)
    return grpc.ssl_server_credentials([pair], client_ca, require_client_auth=bool(client_ca))
