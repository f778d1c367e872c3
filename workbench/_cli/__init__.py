"""The `workbench` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import atexit
import gc
import sys
from collections.abc import Sequence

from workbench._base.collector import collect_less_often
from workbench._base.errors import WorkbenchError
from workbench._base.frameworks import importing_frameworks
from workbench._cli import (
    convert,
    demo,
    doctor,
    env,
    export,
    inspect,
    lab,
    perf,
    ray,
    serve,
    simulate,
    verify,
)

_COMMANDS = {
    "lab": (lab, "open JupyterLab on the first notebook"),
    "demo": (demo, "train, export, serve and measure MNIST, with no browser"),
    "serve": (serve, "serve a model repository, taking tritonserver's flags"),
    "doctor": (doctor, "find why a model does not load, and mend it"),
    "env": (env, "show the GPUs, what each runtime sees, and what to install"),
    "inspect": (inspect, "show a model file's signature and write a config for it"),
    "convert": (convert, "turn a Keras file, a frozen graph or a checkpoint into a served model"),
    "perf": (perf, "measure a served model, taking perf_analyzer's flags"),
    "simulate": (simulate, "measure one model, then predict its throughput and latency"),
    "export": (export, "write a repository for Triton or KServe, with the files that run it"),
    "verify": (
        verify,
        "check that a server answers an export's samples as they were answered here",
    ),
    "ray": (ray, "serve a model repository from several replicas, on Ray Serve"),
}


def main(arguments: Sequence[str] | None = None) -> int:
    if arguments is None:  # the process is the command's own
        # Collections would take a second in all while TensorFlow is imported, and at the exit.
        collect_less_often()
        atexit.register(gc.freeze)
    parser = argparse.ArgumentParser(
        prog="workbench", description="A Triton-compatible inference server for notebooks."
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (module, summary) in _COMMANDS.items():
        # No abbreviations: each would have to keep working once another flag shares its start.
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        module.add_arguments(command)
    args, unknown = parser.parse_known_args(arguments)
    args.passed_on = unknown
    if args.passed_on and args.command != "lab":
        parser.error(f"unknown flag {args.passed_on[0]}; see workbench {args.command} --help")
    try:
        with importing_frameworks():
            return int(_COMMANDS[args.command][0].run(args))
    except WorkbenchError as error:
        print(f"workbench {args.command}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
