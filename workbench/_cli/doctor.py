"""`workbench doctor`: why a model does not load, and how to fix it."""

import argparse
import json
import sys
from pathlib import Path

from workbench._base.errors import WorkbenchError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("path", type=Path, metavar="PATH", help="a repository, a model's folder or a config file")
    add("--json", action="store_true", help="print the report as one JSON object")
    add("--fix", action="store_true", help="apply the fixes that are certain")
    add("--load", action="store_true", help="also load each Python model, and try a request")
    parser.epilog = "Checking a Python model's folder imports its model.py, and so runs its code."


def run(args: argparse.Namespace) -> int:
    from workbench._models.doctor import Depth, Problem, Report, standalone_examiner
    from workbench._models.doctor.layout import deeper_repositories, targets_in

    depth = Depth.LOAD if args.load else Depth.IMPORT
    examine = standalone_examiner().examine
    try:
        targets = targets_in(args.path)
        report = Report(examine, targets, lambda: depth)
        report = report.fix() if args.fix else report._run()
        report.findings[:0] = deeper_repositories(args.path, targets)
    except WorkbenchError as error:
        if not args.json:
            raise
        report = Report(examine, [], lambda: depth)
        report.findings.append(Problem("error", str(error), args.path))
    if args.json:
        print(json.dumps(report._as_json(), indent=2))
    else:
        encoding = sys.stdout.encoding or "utf-8"  # a config may quote text in any script
        print(report._text("--fix").encode(encoding, "backslashreplace").decode(encoding))
    return 0 if report.ok else 1
