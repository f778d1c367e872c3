"""`serve` and its options. It starts a server, or finds the one that is already running."""

import difflib
import os
import threading
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Integral, Real
from pathlib import Path
from typing import Any, TypedDict, TypeVar, Unpack
from weakref import WeakKeyDictionary, ref

from workbench._api import switch_interval
from workbench._api.examples import working_copy
from workbench._api.server import Server
from workbench._base import forks
from workbench._base.errors import LoadError, RequestError
from workbench._base.files import FilePath, as_path
from workbench._server import RuntimeOptions
from workbench._triton.access import checked_token
from workbench._triton.network import Listen, NetworkOptions, Tls, exposure_warning

_USUAL_PORTS = (8000, 8001, 8002)
_RUNTIME = RuntimeOptions(cache_bytes=64 << 20, drain_seconds=5, reload_on_save=True)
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
    """The further keyword arguments of `serve`, whose docstring explains them."""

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


_lock = threading.Lock()
_started: list[ref[Server]] = []  # weak, so that a stopped one can be freed
_options_of: WeakKeyDictionary[Server, ServeOptions] = WeakKeyDictionary()
_served_here = _is_fork_of_server = False


def _forget_parents_servers() -> None:
    global _lock, _is_fork_of_server
    _lock, _is_fork_of_server = threading.Lock(), _served_here
    _started.clear()


forks.after_fork(_forget_parents_servers)


def serve(
    repository: str | os.PathLike[str] | None = None,
    *,
    http_port: int | None = None,
    grpc_port: int | None = None,
    metrics_port: int | None = None,
    wait: bool = True,
    process: bool | None = None,
    **options: Unpack[ServeOptions],
) -> Server:
    """Start a Triton-compatible server on a model repository, and return its `Server`.

    `repository` is the folder to serve. The default is ./workbench-models, a working copy of the
    examples. If that folder is already being served, on the ports asked for, that server is
    returned, so a cell is safe to run twice. A Python model is reloaded whenever one of its .py
    files is saved.

    `http_port`, `grpc_port` and `metrics_port` default to 8000, 8001 and 8002, or to free ports if
    those are busy. Port 0 asks for a free one. With `wait=False` this returns while the models
    still load. With `process=True` the server gets a process of its own, which no cell can slow
    down or crash. That is the default in a fork of a process that has served, where gRPC cannot
    start again.

    Access: `address` is where to listen, loopback by default. `token` is a bearer token that
    callers must send. Without one, other accounts on this host are refused, unless
    `allow_other_accounts=True`. `tls_cert` and `tls_key` are PEM files that switch TLS on. With
    `allow_model_upload=True` a load call may bring files, or a config that names new ones.

    Devices: with `strict_devices=True` a model that asks for a missing GPU fails to load. With
    `pin_cpus=False` no thread is pinned to a core.

    Limits in bytes: `http_max_input_size` for an HTTP body (64 MiB), `grpc_max_input_size` for a
    gRPC message (1 GiB), `max_header_size` for a request's headers (64 KiB), `max_tensor_size` for
    one input (1 GiB), and `max_queued_size` for the requests that wait for one version of a model
    (1 GiB).

    Other limits: `max_json_depth` for the nesting of a JSON body (100), `max_image_pixels` for the
    images decoded for one input (64,000,000), `execution_timeout_secs` for one batch (300), and
    `stall_timeout_secs` for an HTTP client that stalls (60). A timeout of 0 means none.
    """
    global _served_here
    root = _root(repository)
    ports = (http_port, grpc_port, metrics_port)
    listens = [
        Listen(usual, or_any_free=True) if port is None else Listen(port)
        for port, usual in zip(ports, _USUAL_PORTS, strict=True)
    ]
    runtime, network = _configured(listens, options)
    with _lock:
        server = next((each for each in running_servers() if each._matches(root, ports)), None)
        if server is None:
            if warning := exposure_warning(network):
                warnings.warn(warning, stacklevel=2)
            own_process = _is_fork_of_server if process is None else bool(process)
            server = Server([root], runtime, network, process=own_process)
            _options_of[server], _served_here = options, True
            if not own_process:
                switch_interval.shorten(server)
        elif process not in (None, bool(server._process)) or _changes(server, listens, options):
            raise RequestError(
                f"{root} is already being served with other options; stop that server first, "
                f"as with wb.serve({str(root)!r}).stop()"
            )
        others = [each for each in running_servers() if each is not server]
        _started[:] = map(ref, [*others, server])
    if wait:
        server._wait_until_started()
    return server


def running_servers() -> list[Server]:
    """The servers that `serve` returned and that still run, the latest last."""
    return [server for each in _started if (server := each()) is not None and server.running]


def _configured(
    listens: list[Listen], given: ServeOptions
) -> tuple[RuntimeOptions, NetworkOptions]:
    network, runtime = network_options(listens, given), with_limits(_RUNTIME, given)
    return with_switches(runtime, given), network


def _changes(server: Server, listens: list[Listen], given: ServeOptions) -> bool:
    """Whether any of the given options differs from what the server has."""
    before = _options_of[server]
    return _configured(listens, before | given) != _configured(listens, before)


def _root(repository: str | os.PathLike[str] | None) -> Path:
    if repository is not None:
        return as_path(repository).resolve()
    try:
        return working_copy(Path.cwd()).resolve()
    except OSError as error:
        raise LoadError(
            f"cannot make a working copy of the examples in {Path.cwd()}: {error.strerror}; "
            "move to a folder that you can write to, or name a repository"
        ) from None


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
    """The network options of `serve`, whose three ports share one address and certificate."""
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
