"""A sample request, and small programs that send it.

Names reach a program only inside its string literals, written as ASCII.
"""

import json
import math
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from workbench._base.errors import RequestError
from workbench._triton.access import TOKEN_VARIABLE as _TOKEN
from workbench._triton.samples import sample_shape
from workbench._triton.tensors import TensorSpec

_FREE_SIZE = 32  # enough for most convolutions
_MAX_ELEMENTS = 5_000_000


@dataclass(frozen=True)
class Call:
    url: str
    request: dict[str, Any]
    needs_token: bool


def sample(specs: Sequence[TensorSpec]) -> dict[str, Any]:
    """One row of zeros for each input."""
    data = {}
    for spec in specs:
        shape = sample_shape(spec, 1, _FREE_SIZE)
        if math.prod(shape) > _MAX_ELEMENTS:
            raise RequestError(f"input '{spec.name}' is too large to write out as a sample")
        value: Any = {"BYTES": "", "BOOL": False}.get(spec.datatype, 0)
        value = 0.0 if "F" in spec.datatype else value
        for size in reversed(shape):
            value = [value] * size
        data[spec.name] = value
    return data


def program(language: str, call: Call) -> str:
    if (write := _WRITERS.get(_ALIASES.get(language.lower(), language.lower()))) is None:
        raise RequestError(f"language must be one of {', '.join(_WRITERS)}, not {language!r:.60}")
    return write(call)


def _literal(value: object, write: Callable[[Any], str], indent: str = "") -> str:
    """An object with one line for each field, in the syntax of `write`."""
    if not isinstance(value, dict):
        return write(value)
    inner = indent + "    "
    lines = [f"{inner}{write(key)}: {_literal(item, write, inner)}" for key, item in value.items()]
    return "{\n" + ",\n".join(lines) + f"\n{indent}}}"


def _bash(call: Call) -> str:
    token = f' -H "Authorization: Bearer ${_TOKEN}"' * call.needs_token
    return f"""#!/bin/bash
curl -sS --noproxy '*' -w '\\n' {shlex.quote(call.url)} \\
  -H 'Content-Type: application/json'{token} --data-binary @- <<'EOF'
{_literal(call.request, json.dumps)}
EOF
"""


def _python(call: Call) -> str:
    token = f'headers["Authorization"] = "Bearer " + os.environ["{_TOKEN}"]\n' * call.needs_token
    imports = "import json\n" + "import os\n" * call.needs_token
    return f"""#!/usr/bin/env python3
{imports}import urllib.error
import urllib.request

url = {call.url!a}
body = {_literal(call.request, ascii)}
headers = {{"Content-Type": "application/json"}}
{token}
direct = urllib.request.build_opener(urllib.request.ProxyHandler({{}}))
try:
    with direct.open(urllib.request.Request(url, json.dumps(body).encode(), headers)) as reply:
        print(reply.read().decode())
except urllib.error.HTTPError as refusal:
    raise SystemExit(refusal.read().decode())
"""


def _javascript(call: Call) -> str:
    token = f'headers.Authorization = "Bearer " + process.env.{_TOKEN};\n' * call.needs_token
    # Written plainly, this one key would set the object's prototype.
    body = _literal(call.request, json.dumps).replace(' "__proto__": ', ' ["__proto__"]: ')
    return f"""// Node.js 18 or later.
const url = {json.dumps(call.url)};
const body = {body};
const headers = {{ "Content-Type": "application/json" }};
{token}
fetch(url, {{ method: "POST", headers, body: JSON.stringify(body) }})
    .then((reply) => reply.text())
    .then((text) => console.log(text));
"""


def _go(call: Call) -> str:
    token = f'\trequest.Header.Set("Authorization", "Bearer "+os.Getenv("{_TOKEN}"))\n'
    body = _literal(call.request, json.dumps).replace("`", "\\u0060")
    return f"""package main

import (
\t"fmt"
\t"io"
\t"net/http"
\t"os"
\t"strings"
)

const url = {json.dumps(call.url)}

const body = `{body}`

func main() {{
\trequest, err := http.NewRequest("POST", url, strings.NewReader(body))
\tcheck(err)
\trequest.Header.Set("Content-Type", "application/json")
{token * call.needs_token}\treply, err := http.DefaultClient.Do(request)
\tcheck(err)
\tdefer reply.Body.Close()
\ttext, err := io.ReadAll(reply.Body)
\tcheck(err)
\tfmt.Println(string(text))
}}

func check(err error) {{
\tif err != nil {{
\t\tfmt.Fprintln(os.Stderr, err)
\t\tos.Exit(1)
\t}}
}}
"""


_WRITERS = {"bash": _bash, "python": _python, "javascript": _javascript, "golang": _go}
_ALIASES = {"go": "golang", "js": "javascript"}
