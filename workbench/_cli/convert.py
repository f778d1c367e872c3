"""`workbench convert`: a Keras file, a frozen graph or a checkpoint as a model's next version."""

import argparse
import re
from pathlib import Path

from workbench._base.display import Table
from workbench._base.errors import WorkbenchError
from workbench._base.files import as_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", type=Path, metavar="SOURCE", help="a .h5, .keras or frozen .pb, or a checkpoint")
    add("folder", type=Path, metavar="MODEL", help="the model's folder, which gets a new version")
    add("--format", choices=["savedmodel", "onnx"], help="default: the folder's, or savedmodel")
    add(
        "--layout",
        choices=["triton", "tensorflow-serving"],
        help="default: the folder's, or triton",
    )
    for flag, form, meaning in (
        ("input", "NAME[=TENSOR]", "the name that clients use for one of the source's inputs"),
        ("output", "NAME[=TENSOR]", "the same for an output"),
        ("shape", "TENSOR=SIZES", "a placeholder's shape, such as -1,28,28"),
        ("set", "TENSOR=VALUE", "make a placeholder a constant, such as keep_prob=1.0"),
    ):
        add(f"--{flag}", action="append", default=[], metavar=form, help=meaning)


def run(args: argparse.Namespace) -> int:
    from workbench._models.adding.convert import ConvertOptions, convert
    from workbench._models.repository import Repository
    from workbench._triton.tensors import format_shape

    options = ConvertOptions(
        args.format,
        _pairs("input", args.input),
        _pairs("output", args.output),
        {name: _sizes(text) for name, text in _pairs("shape", args.shape).items()},
        _pairs("set", args.set),
        args.layout and args.layout == "tensorflow-serving",
    )
    path = as_path(args.folder).resolve()
    if path.name.isdecimal():
        raise WorkbenchError(f"name the model's folder, {path.parent}; the version is added to it")
    folder = Repository(path.parent).model(path.name)
    published, signature = convert(as_path(args.source), folder, options)
    rows = [
        (side, spec.name, spec.datatype, "any" if spec.shape is None else format_shape(spec.shape))
        for side, specs in (("input", signature.inputs), ("output", signature.outputs))
        for spec in specs
    ]
    checked = f"Its outputs differ from the source's by at most {published.max_difference:.2g}."
    title, notes = f"Wrote {published.path}", [checked, *published.notes]
    print(Table(["tensor", "name", "type", "shape"], rows, title=title, notes=notes).text())
    return 0


def _pairs(flag: str, given: list[str]) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for text in given:
        name, _, value = (part.strip() for part in text.partition("="))
        if not (name and name.isprintable()) or name in pairs:
            raise WorkbenchError(f"--{flag} {text!r} needs a name that no other --{flag} has")
        pairs[name] = value
    return pairs


def _sizes(text: str) -> list[int]:
    parts = [part.strip() for part in text.strip("[]()").split(",") if part.strip()]
    if not all(re.fullmatch(r"-1|None|\?|[1-9][0-9]{0,8}", part) for part in parts):
        raise WorkbenchError(f"cannot read the shape '{text}'; write it like -1,28,28")
    return [int(part) if part.isdecimal() else -1 for part in parts]
