"""Keeps web pages in the user's browser from driving the server, and checks who calls."""

from urllib.parse import urlsplit

from workbench._base.accounts import NOT_OWNER
from workbench._server.frontends.credentials import NO_TOKEN
from workbench._server.frontends.http_connection import Exchange
from workbench._triton.network import (
    OPEN_PATHS,
    Listen,
    NetworkOptions,
    certified_names,
    is_loopback,
)


class Guard:
    def __init__(self, listen: Listen, options: NetworkOptions) -> None:
        self._origins = {origin.rstrip("/").lower().encode() for origin in options.allowed_origins}
        self._hosts = {h.lower() for h in (*options.allowed_hosts, *certified_names(listen.tls))}
        # A page can point its own name at 127.0.0.1, and then only Host gives it away.
        self._checks_host = is_loopback(listen.address) and "*" not in self._hosts
        self._last_good_host: bytes | None = None

    def admits(self, exchange: Exchange) -> bool:
        """If not, the exchange has been answered."""
        host = exchange.headers.get(b"host")
        if self._checks_host and host is not None and host != self._last_good_host:
            if not self._knows(name := host.decode("latin-1")):
                exchange.send_error(
                    403, f"Host '{name}' is not this machine; call localhost, or see --allow-host"
                )
                return False
            self._last_good_host = host
        origin = exchange.headers.get(b"origin")
        if origin is not None and not self._admits_page(exchange, origin):
            return False
        if exchange.authorized or exchange.url.partition(b"?")[0] in OPEN_PATHS:
            return True
        if exchange.caller.admitted:
            exchange.extra_headers += b"WWW-Authenticate: Bearer\r\n"
            exchange.send_error(401, NO_TOKEN)
        else:
            exchange.send_error(403, NOT_OWNER)
        return False

    def _admits_page(self, exchange: Exchange, origin: bytes) -> bool:
        if not self._origins & {origin, b"*"}:
            page = origin.decode("latin-1")
            exchange.send_error(403, f"pages from '{page}' may not call; see --allow-origin")
            return False
        exchange.extra_headers += (
            b"Access-Control-Allow-Origin: %s\r\nAccess-Control-Expose-Headers: *\r\n" % origin
        )
        if exchange.method == b"OPTIONS":
            # To a browser, * means every header but this one.
            exchange.send(200, headers=b"Access-Control-Allow-Headers: *, Authorization\r\n")
            return False
        return True

    def _knows(self, authority: str) -> bool:
        try:
            name = urlsplit(f"//{authority}").hostname or ""
        except ValueError:
            return False
        # Clients are often told to call 0.0.0.0, which no page can own.
        return is_loopback(name) or name in ("", "0.0.0.0") or bool({name, authority} & self._hosts)
