"""tritonserver's flags."""

import argparse
from typing import Any

from workbench._base.errors import WorkbenchError
from workbench._base.files import as_path
from workbench._cli.values import FALSE, add_switch, count, seconds, verbosity

SERVICES = {"http": 8000, "grpc": 8001, "metrics": 8002}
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
    "http-header-forward-pattern grpc-header-forward-pattern": "send request parameters instead",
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
    for service, port in SERVICES.items():
        add_switch(group, f"--allow-{service}", True, f"listen for {service}")
        add(f"--{service}-port", type=count, default=port, metavar="P", help=f"default {port}")
        add(f"--{service}-address", metavar="ADDRESS", help="default 127.0.0.1")
    for device in ("cpu", "gpu"):
        add_switch(group, f"--allow-{device}-metrics", True, f"report the {device.upper()}'s use")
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
