"""`workbench inspect`: a model file's signature, and a config for it."""

import argparse
from pathlib import Path

from workbench._base.errors import ConflictError
from workbench._base.files import as_output_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", type=Path, metavar="FILE", help="a model's file or folder")
    add("-o", "--output", metavar="PATH", help="write the config to this new file")


def run(args: argparse.Namespace) -> int:
    from workbench._base.files import explained, write_file
    from workbench._models.doctor.inspection import inspect

    inspection = inspect(args.file)
    table, config = inspection.table().text(), inspection.config()
    if args.output is None:
        # As comments, so that all of the output can be saved as a config.
        print(*(f"# {line}" for line in table.splitlines()), "", config, sep="\n", end="")
        return 0
    target = as_output_path(args.output)
    target = target / "config.pbtxt" if target.is_dir() else target
    with explained(f"write {target}"):
        if target.is_file():
            raise ConflictError(
                f"{target} is there already; name another file, or check it with workbench doctor"
            )
    write_file(target, config.encode())
    print(f"{table}\nWrote {target}")
    return 0
