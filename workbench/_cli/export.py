"""`workbench export`: a repository as current Triton loads it, with the files that run it."""

import argparse
from pathlib import Path

from workbench._base.files import as_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("directory", type=Path, metavar="DIR", help="the folder to write")
    add_model_arguments(parser)
    add("--target", choices=("triton", "kserve"), default="triton", help="default: triton")
    add("--gpu", choices=("true", "false"), help="default: true if a config asks for one")
    add("--image", metavar="NAME", help="the name of the image to build; default: the folder's")
    add("--replicas", type=int, metavar="N", help="for kserve, the fewest; default: 1")
    add("--max-replicas", type=int, metavar="N", help="the most; default: 4 times the fewest")
    add("--scale-on", choices=("cpu", "concurrency"), help="concurrency needs Knative")
    add("--cpus", type=int, metavar="N", help="for kserve, the cores of a replica; default: 2")
    add(
        "--input-data",
        action="append",
        nargs=2,
        metavar=("MODEL", "FILE"),
        help="more sample requests for a model, as perf_analyzer reads them; may be repeated",
    )
    add("--overwrite", action="store_true", help="replace an earlier export in DIR")


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model-repository", type=Path, required=True, metavar="REPOSITORY")
    add("--model", action="append", metavar="NAME", help="only this model; may be repeated")


def run(args: argparse.Namespace) -> int:
    from workbench._deploy.export import export

    exported = export(
        [as_path(args.model_repository)],
        args.directory,
        args.target,
        models=args.model,
        gpu=None if args.gpu is None else args.gpu == "true",
        image=args.image,
        replicas=args.replicas,
        max_replicas=args.max_replicas,
        scale_on=args.scale_on,
        cpus=args.cpus,
        inputs=dict(args.input_data or ()),
        overwrite=args.overwrite,
    )
    print(exported)
    return 0
