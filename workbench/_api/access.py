"""How a server's own panels, loads and snippets get into it."""

from collections.abc import Mapping
from urllib.parse import urlsplit

from workbench._triton.access import Access
from workbench._triton.client import Endpoint
from workbench._triton.network import NetworkOptions, certified_names


def own_endpoint(urls: Mapping[str, str], network: NetworkOptions) -> Endpoint:
    """It trusts just the server's own certificate, whoever signed it and whatever it names."""
    http, grpc = urls.get("HTTP"), urls.get("gRPC")
    tls = None
    if network.grpc and (tls := network.grpc.tls):
        grpc = f"grpcs://{grpc}"
    if network.http and network.http.tls:
        http, tls = f"https://{http}", network.http.tls
    names = certified_names(tls)
    host = urlsplit(f"//{urls.get('HTTP') or urls.get('gRPC')}").hostname
    name = names[0] if names and host not in names else None
    return Endpoint(http, grpc, Access(network.token, tls.cert if tls else None, name))
