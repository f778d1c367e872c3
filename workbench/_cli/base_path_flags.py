"""The flags of tensorflow_model_server and simple_tensorflow_serving."""

import argparse
from dataclasses import replace
from typing import TYPE_CHECKING

from workbench._base.errors import WorkbenchError
from workbench._base.files import as_path
from workbench._cli.values import add_switch, count, seconds

if TYPE_CHECKING:
    from workbench._models.repository.base_paths import BasePath
    from workbench._triton.network import NetworkOptions

_PORT = 8500
_BATCH_SIZE = 64
_WITHOUT_EFFECT = """
    batching_parameters_file model_config_file_poll_wait_seconds monitoring_config_file
    rest_api_num_threads rest_api_timeout_in_ms session_config"""
_IMPLIED = ("model_platform", "reload_models")  # the files decide, and reloading is always on


class _Unasked(int):
    """A default, told apart from the same number given as a flag."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("as for TensorFlow Serving")
    add, add_model = group.add_argument, group.add_mutually_exclusive_group().add_argument
    add_model("--model_base_path", metavar="DIR", help="one model's versions; new ones are loaded")
    add_model("--model_config_file", type=as_path, metavar="FILE", help="lists several such models")
    add("--model_name", metavar="NAME", help='default "default"')
    add("--port", type=count, metavar="P", help=f"for HTTP; default {_PORT} with those")
    add("--rest_api_port", type=count, metavar="P", help="for HTTP, and then --port is for gRPC")
    add("--host", dest="http_address", metavar="ADDRESS", help="the same as --http-address")
    add("--file_system_poll_wait_seconds", type=seconds, default=1, metavar="S", help="default 1")
    meaning = f"up to {_BATCH_SIZE} rows, for models with no config"
    add_switch(group, "--enable_batching", False, meaning)
    parser.set_defaults(enable_batching=None)  # with a repository alone, Triton's default holds
    for flag in (*_WITHOUT_EFFECT.split(), *_IMPLIED):
        parser.add_argument(f"--{flag}", help=argparse.SUPPRESS)
    ports = ("http_port", "grpc_port", "metrics_port")
    parser.set_defaults(**{port: _Unasked(parser.get_default(port)) for port in ports})


def models(args: argparse.Namespace, ignored: list[str]) -> list["BasePath"]:
    """`ignored` gains each setting that has no effect."""
    from workbench._models.repository.base_paths import base_path, read_model_list

    ignored += [f"--{flag}" for flag in _WITHOUT_EFFECT.split() if vars(args)[flag] is not None]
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


def translate(args: argparse.Namespace, has_base_paths: bool) -> None:
    """Set the flags of tritonserver that mean the same."""
    if args.rest_api_port is not None:
        args.http_port = args.rest_api_port
        args.grpc_port = args.grpc_port if args.port is None else args.port
    elif args.port is not None:
        args.http_port = args.port
    elif has_base_paths and isinstance(args.http_port, _Unasked):
        args.http_port = _PORT
    if has_base_paths and args.model_control_mode == "none":
        args.model_control_mode = "poll"
        args.repository_poll_secs = args.file_system_poll_wait_seconds
    if has_base_paths or args.enable_batching is not None:
        size = _BATCH_SIZE if args.enable_batching else 0
        args.backend_config = [f"default-max-batch-size={size}", *args.backend_config]


def with_spare_ports(network: "NetworkOptions") -> "NetworkOptions":
    """Whoever starts a second server with another --port does not think of the other two."""
    grpc, metrics = (
        listen and replace(listen, port=int(listen.port), or_any_free=type(listen.port) is _Unasked)
        for listen in (network.grpc, network.metrics)
    )
    return replace(network, grpc=grpc, metrics=metrics)
