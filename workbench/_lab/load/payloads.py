"""Encodes a load's requests once, so that the generator has only to write them."""

from collections.abc import Sequence

from workbench._base.errors import RequestError
from workbench._lab.load.messages import PARAMETERS_GAP
from workbench._triton.client import Client, Endpoint, http
from workbench._triton.client.endpoint import Address
from workbench._triton.config.contract import Contract
from workbench._triton.messages import Parameters
from workbench._triton.tensors import Tensors


def choose_wire(
    client: Client,
    model: Contract,
    requests: Sequence[Tensors],
    protocol: str | None,
    binary: bool | None,
) -> tuple[Address, bool]:
    """Where to send the requests, and whether their tensors travel as bytes."""
    endpoint: Endpoint = client.endpoint
    if binary not in (None, True, False):
        raise RequestError(f"binary must be True or False, not {binary!r}")
    may_use_grpc = protocol is None and endpoint.grpc_url and binary is not False
    if model.decoupled and may_use_grpc:
        needs_bytes = binary or any(http.why_not_flat(model, each) for each in requests)
        protocol = "grpc" if needs_bytes else None
    address = endpoint.address(protocol)
    if address.protocol == "grpc":
        if binary is False:
            raise RequestError("gRPC has no JSON tensors; use HTTP, or send binary tensors")
        return address, True
    if model.decoupled:
        if binary:
            raise http.needs_grpc("binary tensors were asked for")
        return address, False
    return address, client.takes_binary() if binary is None else binary


def encode(
    address: Address, model: Contract, version: str, request: Tensors, binary: bool, gap: bool
) -> bytes:
    """With `gap`, an HTTP request leaves room for the parameters of a sequence."""
    if address.protocol == "grpc":
        from workbench._triton.client import grpc

        return bytes(grpc.encode_request(model.model, version, request).SerializeToString())
    parameters: Parameters = {PARAMETERS_GAP: 0} if gap else {}
    if model.decoupled:
        route, (headers, body) = "generate_stream", http.encode_generate(model, request, parameters)
    else:
        route = "infer"
        headers, body = http.encode_request(request, binary=binary, parameters=parameters)
    headers |= {"Host": address.authority, "Content-Length": str(len(body))}
    headers |= address.access.headers
    lines = [
        f"POST {address.prefix}{http.model_path(model.model, version)}/{route} HTTP/1.1",
        *(f"{name}: {value}" for name, value in headers.items()),
    ]
    return "\r\n".join(lines).encode() + b"\r\n\r\n" + body
