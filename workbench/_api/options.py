"""The options of `serve` that bound a server and close it. Each limit is named after its flag."""

import difflib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Integral, Real
from pathlib import Path
from typing import Any, TypedDict, TypeVar

from workbench._base.errors import RequestError
from workbench._base.files import FilePath, as_path
from workbench._server import RuntimeOptions
from workbench._triton.access import checked_token
from workbench._triton.network import Listen, NetworkOptions, Tls

Options = TypeVar("Options", NetworkOptions, RuntimeOptions)
_INT32, _INT64, _DAY = 2**31 - 1, 2**63 - 1, 86_400
# Each limit's field and range.
_LIMITS = {
    "http_max_input_size": ("max_input_bytes", 0, _INT64 - 1),
    "grpc_max_input_size": ("max_grpc_bytes", 1, _INT32),
    "max_header_size": ("max_header_bytes", 1024, _INT32),
    "max_json_depth": ("max_json_depth", 4, 1000),
    "max_tensor_size": ("max_tensor_bytes", 1, _INT64),
    "max_image_pixels": ("max_image_pixels", 1, _INT64),
    "max_queued_size": ("max_queued_bytes", 1, _INT64),
    "execution_timeout_secs": ("execution_seconds", 0, _DAY),
    "stall_timeout_secs": ("stall_seconds", 0, _DAY),
}

_SWITCHES = ("allow_other_accounts", "allow_model_upload", "strict_devices", "pin_cpus")


class ServeOptions(TypedDict, total=False):
    """The further keyword arguments of `serve`. docs/limits-and-security.md explains them."""

    address: str
    token: str | None
    tls_cert: FilePath | None
    tls_key: FilePath | None
    allow_other_accounts: bool
    allow_model_upload: bool
    strict_devices: bool
    pin_cpus: bool
    http_max_input_size: int
    grpc_max_input_size: int
    max_header_size: int
    max_json_depth: int
    max_tensor_size: int
    max_image_pixels: int
    max_queued_size: int
    execution_timeout_secs: float
    stall_timeout_secs: float


def with_limits(options: Options, given: Mapping[str, Any]) -> Options:
    """`options`, changed by those of the given limits that belong to it."""
    changes: dict[str, Any] = {}
    for name, (field, least, most) in _LIMITS.items():
        if (value := given.get(name)) is None or not hasattr(options, field):
            continue
        timed = name.endswith("_secs")
        is_number = isinstance(value, Real if timed else Integral) and not isinstance(value, bool)
        if not (is_number and least <= value <= most):
            raise RequestError(
                f"{name} (--{name.replace('_', '-')}) must be a "
                f"{'number' if timed else 'whole number'} from {least} to {most}, not {value!r}"
            )
        changes[field] = int(value) if isinstance(value, Integral) else float(value)
    return replace(options, **changes)


def with_switches(options: Options, given: Mapping[str, Any]) -> Options:
    """`options`, changed by those of the given switches that belong to it."""
    changes = {name: given[name] for name in _SWITCHES if name in given and hasattr(options, name)}
    for name, value in changes.items():
        if value not in (True, False):  # "false" must not open a server
            raise RequestError(f"{name} must be True or False, not {value!r}")
    return replace(options, **changes)


def network_options(listens: Sequence[Listen], given: ServeOptions) -> NetworkOptions:
    """For `serve`, whose ports share one address and one certificate."""
    known = ServeOptions.__annotations__
    if unknown := given.keys() - known.keys():
        near = difflib.get_close_matches(min(unknown), known, 1)
        hint = f"; did you mean {near[0]!r}?" if near else ""
        raise TypeError(f"serve() got an unexpected keyword argument {min(unknown)!r}{hint}")
    address = given.get("address", Listen.address)
    if not (isinstance(address, str) and address):  # "" would mean every address
        raise RequestError(f"address must be text such as '0.0.0.0', not {address!r}")
    cert, key, token = given.get("tls_cert"), given.get("tls_key"), given.get("token")
    if (cert is None) != (key is None):
        raise RequestError("TLS needs both tls_cert and tls_key")
    tls = None if cert is None or key is None else Tls(_absolute(cert), _absolute(key))
    http, grpc, metrics = [replace(each, address=address, tls=tls) for each in listens]
    token = None if token is None else checked_token(token)
    network = NetworkOptions(http, grpc, metrics, token=token)
    return with_limits(with_switches(network, given), given)


def _absolute(file: FilePath) -> Path:
    return as_path(file).absolute()
