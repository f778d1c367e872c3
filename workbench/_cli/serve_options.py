"""The server options that tritonserver's flags stand for."""

import argparse
from typing import Any

from workbench._api.serving import with_limits
from workbench._base.errors import WorkbenchError
from workbench._cli.serve_flags import SERVICES
from workbench._server import RuntimeOptions
from workbench._triton.access import read_token
from workbench._triton.network import Listen, NetworkOptions, Tls


def runtime_options(args: argparse.Namespace, ignored: list[str]) -> RuntimeOptions:
    """`ignored` gains each setting that has no effect."""

    if args.load_model and args.model_control_mode != "explicit":
        raise WorkbenchError("--load-model needs --model-control-mode=explicit")
    if "*" in args.load_model and len(args.load_model) > 1:
        raise WorkbenchError("--load-model=* loads every model; name no other beside it")
    sizes = {}
    for setting in args.backend_config:
        scoped_key, equals, value = setting.partition("=")
        backend, _, key = scoped_key.rpartition(",")
        if not (key and equals) or (key == "default-max-batch-size" and not value.isdecimal()):
            raise WorkbenchError(
                f"cannot read --backend-config {setting}; write it like "
                "tensorflow,default-max-batch-size=8"
            )
        if key == "default-max-batch-size":
            sizes[backend] = int(value)
        else:
            ignored.append(f"--backend-config {setting}")
    polls = args.model_control_mode == "poll" and args.repository_poll_secs > 0
    options = RuntimeOptions(
        control_mode=args.model_control_mode,
        startup_models=tuple(args.load_model),
        poll_seconds=args.repository_poll_secs if polls else None,
        strict_config=args.strict_model_config or args.disable_auto_complete_config,
        strict_readiness=args.strict_readiness,
        strict_devices=args.strict_devices,
        pin_cpus=args.pin_cpus,
        cache_bytes=_cache_bytes(args.cache_config) or args.response_cache_byte_size,
        default_max_batch_sizes=sizes,
        drain_seconds=args.exit_timeout_secs,
    )
    return with_limits(options, vars(args))


def network_options(args: argparse.Namespace) -> NetworkOptions:

    if not (args.allow_http or args.allow_grpc):
        raise WorkbenchError("no client could reach the server; allow HTTP or gRPC")
    given = vars(args)
    # As in Triton, metrics follow the HTTP address.
    given["metrics_address"] = args.metrics_address or args.http_address
    tls = {service: _tls(given, service) for service in ("http", "grpc")}
    tls["metrics"] = tls["http"]
    http, grpc, metrics = [
        Listen(
            given[f"{service}_port"],
            given[f"{service}_address"] or Listen.address,
            tls=tls[service],
        )
        if given[f"allow_{service}"]
        else None
        for service in SERVICES
    ]
    options = NetworkOptions(
        http,
        grpc,
        metrics,
        token=args.token_file and read_token(args.token_file),
        cpu_metrics=args.allow_cpu_metrics,
        gpu_metrics=args.allow_gpu_metrics,
        allow_client_shm=args.allow_client_shm,
        allow_model_upload=args.allow_model_upload,
        allow_other_accounts=args.allow_other_accounts,
        open_inference=True,  # as in Triton
        allowed_origins=tuple(args.allow_origin),
        allowed_hosts=tuple(args.allow_host),
    )
    return with_limits(options, given)


def _tls(given: dict[str, Any], service: str) -> Tls | None:

    cert, key = given[f"{service}_server_cert"], given[f"{service}_server_key"]
    mutual = given.get(f"{service}_use_ssl_mutual")
    if not (mutual or given[f"{service}_use_ssl"]):
        if cert or key:  # whoever names a certificate expects it to be used
            raise WorkbenchError(f"a certificate needs --{service}-use-ssl=true")
        return None
    if not (cert and key):
        raise WorkbenchError(f"TLS needs --{service}-server-cert and --{service}-server-key")
    if mutual and not given["grpc_root_cert"]:
        raise WorkbenchError("--grpc-use-ssl-mutual needs --grpc-root-cert")
    return Tls(cert, key, given["grpc_root_cert"] if mutual else None)


def _cache_bytes(setting: str | None) -> int:
    if setting is None:
        return 0
    size = setting.removeprefix("local,size=")
    if size == setting or not size.isdecimal():
        raise WorkbenchError(
            f"cannot use --cache-config {setting}; the only cache is local,size=BYTES"
        )
    return int(size)
