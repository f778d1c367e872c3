"""The flags of `workbench serve`, and the server options that they stand for.

The server is imported only once a command needs it, so that `workbench --help` is quick.
"""

import argparse
import re
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from workbench._base.errors import WorkbenchError
from workbench._base.files import as_path
from workbench._cli.values import FALSE, add_switch, count, seconds, verbosity

if TYPE_CHECKING:
    from workbench._models.repository.base_paths import BasePath
    from workbench._server import RuntimeOptions
    from workbench._triton.network import NetworkOptions, Tls

_SERVICES = {"http": 8000, "grpc": 8001, "metrics": 8002}
# Accepted, so that a command line written for Triton runs; each is reported when it is given.
_WITHOUT_EFFECT = """
    allow-sagemaker allow-vertex-ai backend-directory
    buffer-manager-thread-count cache-directory cuda-memory-pool-byte-size
    cuda-virtual-address-size enable-peer-access grpc-http2-max-ping-strikes
    grpc-http2-max-pings-without-data grpc-http2-min-recv-ping-interval-without-data
    grpc-infer-allocation-pool-size grpc-infer-response-compression-level grpc-infer-thread-count
    grpc-keepalive-permit-without-calls grpc-keepalive-time grpc-keepalive-timeout
    grpc-max-connection-age grpc-max-connection-age-grace host-policy http-thread-count id
    metrics-config metrics-interval-ms min-supported-compute-capability model-load-gpu-limit
    model-load-retry-count model-load-thread-count pinned-memory-pool-byte-size rate-limit
    rate-limit-resource repoagent-directory reuse-grpc-port reuse-http-port trace-config
    trace-count trace-file trace-level trace-log-frequency trace-rate"""
# Ignoring one of these would leave a server open, or serve something other than what was meant.
_UNSUPPORTED = {
    "http-restricted-api grpc-restricted-protocol": "close the whole server with --token-file",
    "model-config-name": "copy that config to config.pbtxt",
    "model-namespacing": "give each model a name of its own",
}
_LIMITS = {
    "http-max-input-size": ("BYTES", "an HTTP body, also once decompressed (default 64 MiB)"),
    "grpc-max-input-size": ("BYTES", "a gRPC message, also once decompressed (default 1 GiB)"),
    "max-header-size": ("BYTES", "a request's headers (default 64 KiB)"),
    "max-json-depth": ("N", "the nesting of a JSON body (default 100)"),
    "max-tensor-size": ("BYTES", "one input tensor (default 1 GiB)"),
    "max-image-pixels": ("N", "an image that the server decodes (default 64 million)"),
    "max-queued-size": ("BYTES", "the requests that wait for one model version (default 1 GiB)"),
    "execution-timeout-secs": ("S", "one batch; 0 is no limit (default 300)"),
    "stall-timeout-secs": ("S", "an HTTP client that stops sending or reading (default 60)"),
}
_TF_SERVING_PORT = 8500
_TF_SERVING_BATCH_SIZE = 64
_TF_SERVING_WITHOUT_EFFECT = """
    batching_parameters_file model_config_file_poll_wait_seconds monitoring_config_file
    rest_api_num_threads rest_api_timeout_in_ms session_config"""
_TF_SERVING_IMPLIED = (
    "model_platform",
    "reload_models",
)  # the files decide; reloading is always on


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _add_model_flags(parser.add_argument_group("models"))
    _add_network_flags(parser.add_argument_group("network"))
    _add_security_flags(parser.add_argument_group("token and TLS"))
    limits = parser.add_argument_group("limits")
    for flag, (unit, meaning) in _LIMITS.items():
        kind = seconds if unit == "S" else count
        limits.add_argument(f"--{flag}", type=kind, metavar=unit, help=meaning)
    log = parser.add_argument_group("log")
    log.add_argument(
        "--log-verbose", type=verbosity, default=0, metavar="N", help="1 logs each request"
    )
    for level in ("info", "warning", "error"):
        add_switch(log, f"--log-{level}", True, f"log {level} lines")
    log.add_argument("--log-format", choices=["default", "ISO8601"], default="default")
    log.add_argument("--log-file", type=as_path, metavar="FILE", help="instead of standard error")
    for flag in " ".join([_WITHOUT_EFFECT, *_UNSUPPORTED]).split():
        parser.add_argument(f"--{flag}", dest=flag, help=argparse.SUPPRESS)
    _add_tf_serving_flags(parser)


def ignored_flags(args: argparse.Namespace) -> list[str]:
    """The given flags that have no effect. Raises for one that it would be wrong to ignore."""
    given = vars(args)
    for flags, instead in _UNSUPPORTED.items():
        for flag in flags.split():
            if given[flag] is not None and given[flag].lower() not in FALSE:
                raise WorkbenchError(f"--{flag} is not supported; {instead}")
    return [f"--{flag}" for flag in _WITHOUT_EFFECT.split() if given[flag] is not None]


def _add_model_flags(group: Any) -> None:
    add = group.add_argument
    add(
        "--model-repository",
        "--model-store",
        "--model-repo",  # tritonserver takes any unambiguous start of a flag; this one is common
        action="append",
        metavar="DIR",
        help="may be given several times",
    )
    add(
        "--model-control-mode",
        type=str.lower,
        choices=["none", "poll", "explicit"],
        default="none",
        help="none loads all at start, poll follows the folder, explicit takes load calls",
    )
    add(
        "--load-model",
        action="append",
        default=[],
        metavar="NAME",
        help="in explicit mode; * is all",
    )
    add("--repository-poll-secs", type=seconds, default=15, metavar="S", help="default 15")
    add_switch(group, "--strict-model-config", False, "do not complete configs from model files")
    add("--disable-auto-complete-config", action="store_true", help="the same")
    add_switch(group, "--strict-devices", False, "fail a model whose GPU or accelerator is missing")
    add_switch(group, "--pin-cpus", True, "keep the threads of cheap models on one core")
    add_switch(group, "--strict-readiness", True, "not ready while a model has failed to load")
    add_switch(group, "--exit-on-error", True, "exit if a model fails to load at start")
    add("--exit-timeout-secs", type=seconds, default=30, metavar="S", help="default 30")
    add(
        "--backend-config",
        action="append",
        default=[],
        metavar="[BACKEND,]KEY=VALUE",
        help="default-max-batch-size is honoured",
    )
    add("--cache-config", metavar="local,size=BYTES", help="switches the response cache on")
    add("--response-cache-byte-size", type=count, default=0, help=argparse.SUPPRESS)


def _add_network_flags(group: Any) -> None:
    add = group.add_argument
    for service, port in _SERVICES.items():
        add_switch(group, f"--allow-{service}", True, f"listen for {service}")
        add(f"--{service}-port", type=count, default=port, metavar="P", help=f"default {port}")
        add(f"--{service}-address", metavar="ADDRESS", help="default 127.0.0.1")
    for device in ("cpu", "gpu"):
        add_switch(group, f"--allow-{device}-metrics", True, f"report the {device.upper()}'s use")
    for service in ("http", "grpc"):
        add(
            f"--{service}-header-forward-pattern",
            type=_header_pattern,
            metavar="REGEX",
            help="headers whose names match become request parameters",
        )
    add_switch(group, "--allow-client-shm", False, "let clients register system shared memory")
    add_switch(
        group, "--allow-model-upload", False, "let load calls bring or name files, and so code"
    )
    add_switch(
        group, "--allow-other-accounts", False, "let anyone on this host load, unload and set"
    )
    add(
        "--allow-origin",
        action="append",
        default=[],
        metavar="URL",
        help="a web page that may call",
    )
    add("--allow-host", action="append", default=[], metavar="NAME", help="a proxy's Host header")


def _add_security_flags(group: Any) -> None:
    add = group.add_argument
    add(
        "--token-file",
        type=as_path,
        metavar="FILE",
        help="holds the bearer token that callers need",
    )
    for service, what in {"http": "HTTP and metrics", "grpc": "gRPC"}.items():
        add_switch(group, f"--{service}-use-ssl", False, f"TLS for {what}")
        add(
            f"--{service}-server-cert", type=as_path, metavar="FILE", help="its certificate, as PEM"
        )
        add(f"--{service}-server-key", type=as_path, metavar="FILE", help="its private key, as PEM")
    add_switch(group, "--grpc-use-ssl-mutual", False, "gRPC clients need a certificate too")
    add("--grpc-root-cert", type=as_path, metavar="FILE", help="what signed those")


class _DefaultPort(int):
    """A default, told apart from the same number given as a flag."""


def _add_tf_serving_flags(parser: argparse.ArgumentParser) -> None:
    """The flags of tensorflow_model_server and simple_tensorflow_serving."""
    group = parser.add_argument_group("as for TensorFlow Serving")
    add, add_model = group.add_argument, group.add_mutually_exclusive_group().add_argument
    add_model("--model_base_path", metavar="DIR", help="one model's versions; new ones are loaded")
    add_model("--model_config_file", type=as_path, metavar="FILE", help="lists several such models")
    add("--model_name", metavar="NAME", help='default "default"')
    add("--port", type=count, metavar="P", help=f"for HTTP; default {_TF_SERVING_PORT} with those")
    add("--rest_api_port", type=count, metavar="P", help="for HTTP, and then --port is for gRPC")
    add("--host", dest="http_address", metavar="ADDRESS", help="the same as --http-address")
    add("--file_system_poll_wait_seconds", type=seconds, default=1, metavar="S", help="default 1")
    meaning = f"up to {_TF_SERVING_BATCH_SIZE} rows, for models with no config"
    add_switch(group, "--enable_batching", False, meaning)
    parser.set_defaults(enable_batching=None)  # with a repository alone, Triton's default holds
    for flag in (*_TF_SERVING_WITHOUT_EFFECT.split(), *_TF_SERVING_IMPLIED):
        parser.add_argument(f"--{flag}", help=argparse.SUPPRESS)
    ports = ("http_port", "grpc_port", "metrics_port")
    parser.set_defaults(**{port: _DefaultPort(parser.get_default(port)) for port in ports})


def base_paths(args: argparse.Namespace, ignored: list[str]) -> list["BasePath"]:
    """The models that TensorFlow Serving's flags name.

    `ignored` gains each setting that has no effect.
    """
    from workbench._models.repository.base_paths import base_path, read_model_list

    ignored += [
        f"--{flag}" for flag in _TF_SERVING_WITHOUT_EFFECT.split() if vars(args)[flag] is not None
    ]
    if args.model_base_path:
        found = [base_path(args.model_name or "default", args.model_base_path, {"all": {}})]
    elif args.model_name:
        raise WorkbenchError("--model_name names the model in --model_base_path; give that too")
    elif args.model_config_file:
        found, settings = read_model_list(args.model_config_file)
        ignored += settings
    elif args.model_repository:
        found = []
    else:
        raise WorkbenchError(
            "say what to serve: --model-repository, --model_base_path or --model_config_file"
        )
    for model in found:
        model.check()
    return found


def translate_tf_serving_flags(args: argparse.Namespace, has_base_paths: bool) -> None:
    """Set the flags of tritonserver that mean the same."""
    if args.rest_api_port is not None:
        args.http_port = args.rest_api_port
        args.grpc_port = args.grpc_port if args.port is None else args.port
    elif args.port is not None:
        args.http_port = args.port
    elif has_base_paths and isinstance(args.http_port, _DefaultPort):
        args.http_port = _TF_SERVING_PORT
    if has_base_paths and args.model_control_mode == "none":
        args.model_control_mode = "poll"
        args.repository_poll_secs = args.file_system_poll_wait_seconds
    if has_base_paths or args.enable_batching is not None:
        size = _TF_SERVING_BATCH_SIZE if args.enable_batching else 0
        args.backend_config = [f"default-max-batch-size={size}", *args.backend_config]


def with_spare_ports(network: "NetworkOptions") -> "NetworkOptions":
    """Let default gRPC and metrics ports move, so a second server needs only another --port."""
    grpc, metrics = (
        listen
        and replace(listen, port=int(listen.port), or_any_free=type(listen.port) is _DefaultPort)
        for listen in (network.grpc, network.metrics)
    )
    return replace(network, grpc=grpc, metrics=metrics)


def runtime_options(args: argparse.Namespace, ignored: list[str]) -> "RuntimeOptions":
    """`ignored` gains each setting that has no effect."""
    from workbench._api.serving import with_limits
    from workbench._server import RuntimeOptions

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


def network_options(args: argparse.Namespace) -> "NetworkOptions":
    from workbench._api.serving import with_limits
    from workbench._triton.access import read_token
    from workbench._triton.network import Listen, NetworkOptions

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
        for service in _SERVICES
    ]
    options = NetworkOptions(
        http,
        grpc,
        metrics,
        token=args.token_file and read_token(args.token_file),
        cpu_metrics=args.allow_cpu_metrics,
        gpu_metrics=args.allow_gpu_metrics,
        allow_client_shm=args.allow_client_shm,
        http_header_pattern=args.http_header_forward_pattern,
        grpc_header_pattern=args.grpc_header_forward_pattern,
        allow_model_upload=args.allow_model_upload,
        allow_other_accounts=args.allow_other_accounts,
        open_inference=True,  # as in Triton
        allowed_origins=tuple(args.allow_origin),
        allowed_hosts=tuple(args.allow_host),
    )
    return with_limits(options, given)


def _tls(given: dict[str, Any], service: str) -> "Tls | None":
    from workbench._triton.network import Tls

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


def _header_pattern(text: str) -> re.Pattern[str] | None:
    try:
        return re.compile(text, re.IGNORECASE) if text else None
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{text!r} is no regular expression: {error}") from None
