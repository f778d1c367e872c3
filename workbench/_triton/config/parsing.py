"""From a file to a ModelConfig, with errors in plain words."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from itertools import islice, pairwise
from operator import itemgetter
from pathlib import Path
from typing import Any, TypeAlias

from google.protobuf import text_format

from workbench._base.files import decode_text
from workbench._triton.config import splices
from workbench._triton.config.findings import (
    ConfigError,
    Finding,
    Fix,
    Splice,
    brief,
    error,
    is_typo,
    nearest,
    respelling,
)
from workbench._triton.config.proto import INTEGER_RANGES, ModelConfig, copy_of, is_map, is_repeated
from workbench._triton.config.syntax import (
    BOM,
    COMMENT,
    LINE_END,
    MAX_BYTES,
    MAX_SYNTAX_FINDINGS,
    STRING,
    Field,
    Token,
    Value,
    check_size,
    error_at,
    outline,
    position,
    tokenize,
)

_MAX_TRIED_CHARACTERS = 50_000  # a longer text is not read again for each possible fix
_MAX_TRIED_OPENERS = 12
_BELONGS = "; it belongs"
_ESCAPE = re.compile(r"\\(?:[abfnrtv\\?'\"0-7]|x[0-9a-fA-F]|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8})")
# Triton reads "- 1" as a number and Python's parser does not. Strings and comments are passed over.
_SPACED_SIGN = re.compile(rf"({STRING}|{COMMENT})|-[ \t]+")
# What NumPy and the protocol call the types whose names are not close to the config's.
_TYPE_ALIASES = {
    "FLOAT": "FP32",
    "FLOAT16": "FP16",
    "FLOAT32": "FP32",
    "FLOAT64": "FP64",
    "DOUBLE": "FP64",
    "HALF": "FP16",
    "BFLOAT16": "BF16",
    "BYTES": "STRING",
}

_Fault: TypeAlias = tuple[str, Fix | None]


def read_text(path: str | os.PathLike[str]) -> str:
    """A config file's text, with its line ends as they are."""
    try:
        with Path(path).open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
        check_size(len(raw))
        return decode_text(raw)
    except ConfigError as failure:
        raise ConfigError(failure.findings, path) from None
    except OSError as failure:
        raise ConfigError([error(f"cannot read the file: {failure.strerror}")], path) from failure
    except UnicodeDecodeError as failure:
        before = decode_text(failure.object[: failure.start], "replace")
        cause = f"it has the byte 0x{failure.object[failure.start]:02X}"
        message = f"the file is not {failure.encoding.upper()} text ({cause}); save it as UTF-8"
        raise ConfigError([error_at(before, len(before), message)], path) from None


def parse(text: str, file: object = "") -> ModelConfig:
    """The config that a text holds. Only syntax is checked; `validate` checks the rules."""
    try:
        return copy_of(_parsed(text))
    except ConfigError as failure:
        raise ConfigError(failure.findings, file) from None


@lru_cache(maxsize=8)  # one change of config reads the same three texts eight times
def _parsed(text: str) -> ModelConfig:
    try:
        findings = _schema_faults(text)
    except ConfigError as failure:
        findings = _missing_opener(text) or [_with_best_fix(text, f) for f in failure.findings]
    if findings:
        raise ConfigError(findings)
    plain = _SPACED_SIGN.sub(lambda match: match[1] or "-", text.removeprefix(BOM))
    try:
        return text_format.Parse(LINE_END.sub("\n", plain), ModelConfig())
    except text_format.ParseError as failure:
        cause = brief(str(failure).rpartition("': ")[2])
        finding = Finding("error", cause, "", failure.GetLine(), failure.GetColumn())
        raise ConfigError([finding]) from None


def _schema_faults(text: str) -> list[Finding]:
    faults = _block_faults(text, outline(text), ModelConfig.DESCRIPTOR, "")
    return list(islice(faults, MAX_SYNTAX_FINDINGS))


def _with_best_fix(text: str, finding: Finding) -> Finding:
    """Of the ways to balance the brackets, keep the first that leaves each field in its block."""
    if len(finding._fixes) < 2 and all(fix.certain for fix in finding._fixes):
        return finding
    best = finding._fixes[0]
    for fix in finding._fixes if len(text) <= _MAX_TRIED_CHARACTERS else ():
        try:
            faults = _schema_faults(splices.apply(text, list(fix.splices)))
        except ConfigError:
            continue
        if not any(_BELONGS in fault.message for fault in faults):
            return replace(finding, _fixes=[replace(fix, certain=True)])
        best = replace(best, certain=False) if fix is finding._fixes[0] else best
    return replace(finding, _fixes=[best])


def _missing_opener(text: str) -> list[Finding]:
    """If one closing bracket is left over, the place where its opener makes the text readable."""
    try:
        tokens = [each for each in tokenize(text) if each.kind != "comment"]
    except ConfigError:
        return []
    counts, tried = Counter(each.text for each in tokens), []
    for opener, closer in ("[]", "{}") if len(text) <= _MAX_TRIED_CHARACTERS else ():
        places = _opener_places(tokens, opener) if counts[closer] == counts[opener] + 1 else ()
        for token in islice(places, _MAX_TRIED_OPENERS):
            splice = Splice(token.end, token.end, f" {opener}")
            with suppress(ConfigError):
                faults = _schema_faults(splices.apply(text, [splice]))
                fix = Fix(f"add '{opener}' on line {position(text, token.start)[0]}", [splice])
                message = f"a '{opener}' is missing after '{brief(token.text)}'; add it"
                tried.append((len(faults), error_at(text, token.start, message, "", fix)))
    return [min(tried, key=itemgetter(0))[1]] if tried else []


def _opener_places(tokens: list[Token], opener: str) -> Iterator[Token]:
    """The tokens that the schema would let this opener follow, and that it does not follow."""
    fields = [field for _, field in _all_fields()]
    if opener == "[":
        names = {field.name for field in fields if is_repeated(field) and not is_map(field)}
    else:
        names = {field.name for field in fields if field.message_type is not None}
    for index, (token, following) in enumerate(pairwise(tokens)):
        name = tokens[index - 1] if token.text == ":" else token
        starts_field = following.kind == "word" and tokens[index + 2].text in (":", "[", "{")
        if opener == "[":
            fits = name.text in names and following.text not in (":", "[")
        else:
            starts_item = token.text == "[" or (token.text, tokens[index - 1].text) == (",", "}")
            fits = (name.text in names or starts_item) and (starts_field or following.text == "}")
        if fits:
            yield token


def unknown_field(name: str, block: Any, where: str) -> str:
    """Why `name` is no field of the message `block`, which is found at the path `where`."""
    message = f"unknown field '{brief(name)}'" + (f" in {where}" if where else "")
    if home := _home_of(name, block):
        parent = home.rpartition(".")[0]
        message += f"{_BELONGS} {f'inside {parent}' if parent else 'at the top level'}"
    if guess := nearest(name, block.fields_by_name):
        return f"{message}; did you mean '{guess}'?"
    return message if home else f"{message}; the fields here are {', '.join(block.fields_by_name)}"


def _home_of(name: str, block: Any) -> str | None:
    if name.removesuffix("s") in block.fields_by_name:
        return None  # `inputs` is a field of model_warmup, but far more often a slip for `input`
    return next((path for path, field in _all_fields() if field.name == name), None)


def _field_fix(text: str, written: Field, block: Value, descriptor: Any) -> Fix | None:
    """Respell an unknown field, or move a batching setting into its block."""
    home, fields = _home_of(written.name, descriptor), descriptor.fields_by_name
    words = [text[value.start : value.end] for value in written.values]
    is_top = descriptor is ModelConfig.DESCRIPTOR
    if is_top and home == f"dynamic_batching.{written.name}" and all(map(str.isdecimal, words)):
        numbers = [int(word[:20]) for word in words]
        value = numbers if written.name == "preferred_batch_size" or not numbers else numbers[0]
        erased = splices.erasing(text, written.start, written.end)
        # Moving it must not replace a value that the block has already.
        is_new = not any(
            inner.named(written.name)
            for outer in block.named("dynamic_batching")
            for inner in outer.values
        )
        return Fix("move it into dynamic_batching", erased, [(home, value)], is_new)
    if not (guess := nearest(written.name, fields)):
        return None
    is_free = is_repeated(fields[guess]) or not block.named(guess)
    certain = is_free and not home and is_typo(written.name, guess, fields)
    return respelling(written.start, written.start + len(written.name), guess, certain=certain)


def _all_fields() -> Iterator[tuple[str, Any]]:
    """Every field of the schema with its path, shallowest first."""
    queue = [("", ModelConfig.DESCRIPTOR)]
    for prefix, block in queue:
        for field in block.fields:
            yield prefix + field.name, field
            if field.message_type is not None:
                queue.append((f"{prefix}{field.name}.", field.message_type))


def _meant_choice(word: str, field: Any) -> tuple[str | None, bool]:
    """The enum value that a word stands for, and whether that is beyond doubt."""
    choices = list(field.enum_type.values_by_name)
    bare = word.strip("\"'").upper().removeprefix("TYPE_")
    endings = (f"_{bare}", f"_{_TYPE_ALIASES.get(bare)}")
    if named := [name for name in choices if f"_{name}".endswith(endings)]:
        return named[0], len(named) == 1
    guess = nearest(word, choices)
    return guess, bool(guess and is_typo(word, guess, choices))


def unknown_choice(word: str, field: Any) -> str:
    choices = [name for name in field.enum_type.values_by_name if name != "TYPE_INVALID"]
    guess, _ = _meant_choice(word, field)
    if guess == word.strip("\"'"):
        return f"write {guess} without quotes"
    message = f"{brief(word)} is not a valid {field.name}"
    return f"{message}; did you mean {guess}?" if guess else f"{message}; use {', '.join(choices)}"


def _block_faults(text: str, block: Value, descriptor: Any, where: str) -> Iterator[Finding]:
    given: dict[str, Field] = {}  # by name, or by the name of the choice that the field settles
    counts: dict[str, int] = {}
    for written in block.fields or ():
        path = f"{where}.{written.name}".removeprefix(".")
        field = descriptor.fields_by_name.get(written.name)
        if field is None:
            message = unknown_field(written.name, descriptor, where)
            fix = _field_fix(text, written, block, descriptor)
            yield error_at(text, written.start, message, path, fix)
            continue
        slot = (field.containing_oneof or field).name
        if fault := _clash(text, written, given.get(slot)) or _form_fault(text, written, field):
            yield error_at(text, written.start, fault[0], path, fault[1])
            continue
        for value in written.values:
            index = counts[field.name] = counts.get(field.name, -1) + 1
            value_path = f"{path}[{index}]" if is_repeated(field) else path
            if value.fields is not None:
                yield from _block_faults(text, value, field.message_type, value_path)
            elif fault := _scalar_fault(text, value, field):
                yield error_at(text, value.start, fault[0], value_path, fault[1])
        if not is_repeated(field) and not _is_blank(text, written.values[0], field):
            given[slot] = written


def _is_blank(text: str, value: Value, field: Any) -> bool:
    """Triton lets a field be given again if its first value was the default."""
    blanks = ["0", "false", '""', "''"]
    if field.enum_type is not None:
        blanks.append(field.enum_type.values_by_number[0].name)
    return not field.has_presence and text[value.start : value.end] in blanks


def _clash(text: str, written: Field, earlier: Field | None) -> _Fault | None:
    if earlier is None:
        return None
    line = position(text, earlier.start)[0]
    is_copy = text[written.start : written.end].split() == text[earlier.start : earlier.end].split()
    fix = Fix("remove this one", splices.erasing(text, written.start, written.end), (), is_copy)
    if earlier.name == written.name:
        return f"'{written.name}' is given twice, here and on line {line}; keep one", fix
    rival = f"'{earlier.name}' (line {line})"
    return f"'{written.name}' cannot be used together with {rival}; keep one", fix


def _form_fault(text: str, written: Field, field: Any) -> _Fault | None:
    name, is_block = written.name, field.message_type is not None
    after_name = written.start + len(name)
    fix = None
    if written.bracket is not None and not is_repeated(field):
        if len(written.values) == 1:
            [value] = written.values
            around = [(written.bracket, value.start), (value.end, written.end)]
            fix = Fix("drop the [ ]", [s for span in around for s in splices.erasing(text, *span)])
        kind = "block" if is_block else "value"
        return f"'{name}' takes one {kind}, not a list; drop the [ ]", fix
    if any((value.fields is not None) != is_block for value in written.values):
        if not is_block:
            return f"'{name}' takes a value, not a block in braces", None
        if name == "dynamic_batching" and text[after_name : written.end].lower() == ": true":
            fix = respelling(written.start, written.end, "dynamic_batching { }")
        return f"'{name}' is a block: write {name} {{ {_first_fields(field)} }}", fix
    if not is_block and not written.has_colon:
        fix = Fix("add the colon", [Splice(after_name, after_name, ":")])
        return f"a colon is missing after '{name}'", fix
    return None


def _first_fields(field: Any) -> str:
    return " ".join(f"{name}: ..." for name in list(field.message_type.fields_by_name)[:2])


def _scalar_fault(text: str, value: Value, field: Any) -> _Fault | None:
    def writing(new: str | None, certain: bool = True) -> Fix | None:
        return respelling(value.start, value.end, new, certain=certain) if new else None

    word = text[value.start : value.end]
    name, is_text = field.name, word[0] in "\"'"
    if field.cpp_type == field.CPPTYPE_STRING:
        if not is_text:
            return f"'{name}' takes text in quotes: write \"{brief(word)}\"", writing(f'"{word}"')
        if "\\" in _ESCAPE.sub("", word):
            return f"a backslash starts an escape in {brief(word)}; write \\\\ or /", None
        return None
    if field.enum_type is not None:
        if word in [*field.enum_type.values_by_name, *map(str, field.enum_type.values_by_number)]:
            return None
        return unknown_choice(word, field), writing(*_meant_choice(word, field))
    if _is_readable(word, field):
        return None
    if is_text and _is_readable(word[1:-1], field):
        return f"write {brief(word[1:-1])} without quotes", writing(word[1:-1])
    message = f"'{name}' takes {describe_type(field)}, not {brief(word)}"
    if name in ("dims", "shape"):
        fix = writing("-1", word in ("None", "null")) if word[0].isalpha() else None
        return f"{message}; -1 stands for any size", fix
    return message, None


def _is_readable(word: str, field: Any) -> bool:
    limits = INTEGER_RANGES.get(field.cpp_type)
    word = re.sub(r"^-[ \t]+", "-", word)
    try:
        if field.cpp_type == field.CPPTYPE_BOOL:
            text_format.ParseBool(word)
        elif limits is None:
            text_format.ParseFloat(word)
        else:
            text_format.ParseInteger(word, is_signed=limits[0] < 0, is_long=limits[-1] > 2**32)
    except ValueError:
        return False
    return True


def describe_type(field: Any) -> str:
    if limits := INTEGER_RANGES.get(field.cpp_type):
        low = "" if limits[0] else "from 0 "
        return f"a whole number {low}up to {limits[-1]}"
    words = {field.CPPTYPE_BOOL: "true or false", field.CPPTYPE_STRING: "text"}
    return words.get(field.cpp_type, "a number")
