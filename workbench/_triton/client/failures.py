"""What a server or the network says went wrong, as the matching error."""

import json

from workbench._base.errors import (
    CancelledError,
    ConflictError,
    ModelError,
    NotFoundError,
    RequestError,
    UnavailableError,
    UnsupportedError,
    WorkbenchError,
)
from workbench._triton.client.endpoint import PROTOCOL_NAMES, Address

_KINDS: dict[int | str, type[WorkbenchError]] = {
    **dict.fromkeys((400, 413, 422, "INVALID_ARGUMENT", "OUT_OF_RANGE"), RequestError),
    **dict.fromkeys((404, "NOT_FOUND"), NotFoundError),
    **dict.fromkeys((409, "ABORTED"), ConflictError),
    **dict.fromkeys((499, "CANCELLED"), CancelledError),
    **dict.fromkeys((500, "INTERNAL", "UNKNOWN"), ModelError),
    **dict.fromkeys((501, "UNIMPLEMENTED"), UnsupportedError),
    **dict.fromkeys((429, 502, 503, 504, "UNAVAILABLE", "DEADLINE_EXCEEDED"), UnavailableError),
}


def http_error(address: Address, status: int, body: bytes) -> WorkbenchError:
    try:
        message = str(json.loads(body.removeprefix(b"data:"))["error"])
    except (ValueError, LookupError, TypeError):
        excerpt = " ".join(body[:200].decode(errors="replace").split())
        message = f"{address} answered with HTTP status {status}" + (excerpt and f": {excerpt}")
    return _refused(address, status, message)


def grpc_error(address: Address, code: str, details: str) -> WorkbenchError:
    return _refused(address, code, details or f"{address} answered {code}")


def stream_error(message: str) -> WorkbenchError:
    """An error within a stream comes with no status."""
    return ModelError(message)


def _refused(address: Address, status: int | str, message: str) -> WorkbenchError:
    if status in (401, "UNAUTHENTICATED"):
        fix = "the token given is not it" if address.access.token else "pass token= or --token-file"
        return RequestError(f"{message}; {fix}")
    return _KINDS.get(status, WorkbenchError)(message)


def unreachable(address: Address, cause: object) -> UnavailableError:
    protocol = PROTOCOL_NAMES[address.protocol]
    if address.tls:
        advice = "and that it has a certificate for this host that is trusted (see ca_file)"
    else:
        advice = f"and that it does not need TLS ({address.protocol}s://)"
    if address.protocol == "grpc":
        advice += (
            ". A server at its limit on open files also closes new gRPC connections; "
            "see server.notices"
        )
    return UnavailableError(
        f"no {protocol} server answers at {address} ({cause}). Check that the server is running, "
        f"that this is its {protocol} port, {advice}"
    )


def timed_out(address: Address, seconds: float) -> UnavailableError:
    return UnavailableError(
        f"{address} did not answer within {seconds:g} s; the model may be stuck or overloaded"
    )


def closed(address: Address) -> UnavailableError:
    return UnavailableError(f"the client of {address} has been closed")


def not_kserve(address: Address, cause: object) -> WorkbenchError:
    return WorkbenchError(
        f"the answer from {address} does not follow the KServe v2 protocol ({cause}). "
        "Check the address and the port"
    )
