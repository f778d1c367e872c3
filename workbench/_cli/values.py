"""The kinds of value that flags take."""

import argparse
from typing import Any

_TRUE, FALSE = ("true", "on", "1"), ("false", "off", "0")


def boolean(text: str) -> bool:
    if text.lower() not in _TRUE + FALSE:
        raise argparse.ArgumentTypeError(f"use true or false, not '{text}'")
    return text.lower() in _TRUE


def verbosity(text: str) -> int:
    return min(int(text), 100) if text.isdecimal() else int(boolean(text))


def count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"use a whole number from 0, not '{text}'")
    return int(text)


def seconds(text: str) -> float:
    if not 0 <= float(text) <= 86_400:
        raise argparse.ArgumentTypeError(f"use 0 to 86400 seconds, not '{text}'")
    return float(text)


def shape(text: str) -> tuple[str, list[int]]:
    name, _, listed = text.rpartition(":")  # TensorFlow's names hold colons
    sizes = [size.strip() for size in listed.strip("[] ").split(",")]
    if not name or not all(size.isdecimal() for size in sizes):
        raise argparse.ArgumentTypeError(f"write it like INPUT:3,224,224, not {text!r}")
    return name, [int(size) for size in sizes]


def add_switch(group: Any, flag: str, default: bool, meaning: str) -> None:
    group.add_argument(
        flag,
        type=boolean,
        nargs="?",
        const=True,
        default=default,
        metavar="BOOL",
        help=f"{meaning} (default {str(default).lower()})",
    )
