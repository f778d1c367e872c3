"""`serve`: starts a server, or finds the one that an earlier run of the cell started."""

import os
import threading
import warnings
from pathlib import Path
from typing import Unpack
from weakref import WeakKeyDictionary, ref

from workbench._api import switch_interval
from workbench._api.examples import working_copy
from workbench._api.options import ServeOptions, network_options, with_limits, with_switches
from workbench._api.server import Server
from workbench._base import forks
from workbench._base.errors import LoadError, RequestError
from workbench._base.files import as_path
from workbench._server import RuntimeOptions
from workbench._triton.network import Listen, NetworkOptions, exposure

_USUAL_PORTS = (8000, 8001, 8002)
_RUNTIME = RuntimeOptions(cache_bytes=64 << 20, drain_seconds=5, reload_on_save=True)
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
    """Serve a model repository from this process, on loopback unless `address` says otherwise.

    With no `repository` it serves `./workbench-models`, a working copy of the examples. Ports left
    out are 8000, 8001 and 8002, or free ones if those are busy; 0 asks for a free one. If this
    repository is already being served, on the ports asked for, that server is returned. With
    `wait=False` the models go on loading in the background. A Python model is reloaded whenever
    one of its `.py` files is saved.

    With `process=True` the server gets a process of its own, which no cell can slow down or crash.
    That is the default in a fork of a process that has served, where gRPC cannot start again.

    `token` is a bearer token that callers must send. With none, other accounts on this host are
    refused, unless `allow_other_accounts=True`. `tls_cert` and `tls_key` are PEM files that switch
    TLS on. With `allow_model_upload=True` a load call may bring files, or a config that names new
    ones. With `strict_devices=True` a model that asks for a missing GPU fails to load, and with
    `pin_cpus=False` no thread is kept on one core. The other options are limits, named after the
    flags of `workbench serve`.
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
            if warning := exposure(network):
                warnings.warn(warning, stacklevel=2)
            apart = _is_fork_of_server if process is None else bool(process)
            server = Server([root], runtime, network, process=apart)
            _options_of[server], _served_here = options, True
            if not apart:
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
    """Those that `serve` gave out and that still run, the latest last."""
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
