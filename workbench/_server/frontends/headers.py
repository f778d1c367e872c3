"""Passes a request's headers on to its model, as parameters."""

import re
from collections.abc import Iterable

from workbench._triton.messages import RESERVED_PARAMETERS, InferRequest


def forward_headers(
    request: InferRequest,
    headers: Iterable[tuple[str | bytes, str | bytes]],
    pattern: re.Pattern[str],
    token: str | None,
) -> None:
    """A header replaces a parameter of its name, so a client cannot forge what a proxy adds."""
    for raw_name, value in headers:
        name = _text(raw_name)
        is_for_server = (
            name in RESERVED_PARAMETERS
            or name.startswith("triton_")
            or (token and name == "authorization")
        )
        if pattern.search(name) and not is_for_server:
            request.parameters[name] = _text(value)


def _text(raw: str | bytes) -> str:
    return raw if isinstance(raw, str) else raw.decode(errors="replace")
