"""HTTP's gzip and deflate."""

import zlib
from functools import lru_cache

from workbench._base.errors import RequestError, UnsupportedError

_WINDOW_BITS = {"gzip": 31, "deflate": 15}


def decompress(body: bytes, encoding: str, limit: int) -> bytes:
    encoding = encoding.strip().lower()
    if encoding == "identity":
        return body
    if encoding not in _WINDOW_BITS:
        raise UnsupportedError(f"Unsupported compression type '{encoding}'; use gzip or deflate")
    stream = zlib.decompressobj(_WINDOW_BITS[encoding])
    try:
        plain = stream.decompress(body, limit + 1)
    except zlib.error as error:
        raise RequestError(f"the body is not valid {encoding}: {error}") from None
    if len(plain) > limit:
        raise RequestError(
            f"the decompressed body is over {limit} bytes; raise --http-max-input-size"
        )
    if not stream.eof:
        raise RequestError(f"the {encoding} body is cut off")
    return plain


@lru_cache(16)
def choose(accepted: bytes) -> str | None:
    """The best of an Accept-Encoding header; among equals, the first."""
    best, best_weight = None, 0.0
    for offer in accepted.decode("latin-1").lower().replace(" ", "").split(","):
        name, _, written = offer.partition(";q=")
        try:
            weight = float(written or 1)
        except ValueError:
            continue
        if weight > best_weight and (name in _WINDOW_BITS or name == "identity"):
            best, best_weight = name, weight
    return None if best == "identity" else best


def compress(body: bytes, encoding: str) -> bytes:
    return zlib.compress(body, level=1, wbits=_WINDOW_BITS[encoding])
