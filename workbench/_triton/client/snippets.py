"""A request written out as a command or a program that sends it again."""

import base64
import json
import math
import shlex
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from workbench._base.errors import RequestError
from workbench._triton.access import TOKEN_VARIABLE
from workbench._triton.casting import wire_tensors
from workbench._triton.client import http
from workbench._triton.client.client import Version, model_name, version_text
from workbench._triton.client.endpoint import Address, Endpoint
from workbench._triton.config.contract import Contract
from workbench._triton.tensors import Array, Tensors, datatype_of

_LINE_WIDTH = 96


def curl_start(
    endpoint: Endpoint, model: str, version: Version = None, route: str = "infer"
) -> str:
    """The command without its body."""
    address, access = endpoint.address("http"), endpoint.access
    words = ["curl", "-sS", "--noproxy", "*"]
    if address.tls and access.ca_file:
        words += ["--cacert", str(access.ca_file)]
    if address.tls and access.server_name:
        words += ["--connect-to", f"::{address.authority}"]
        address = replace(address, host=access.server_name)
    path = http.model_path(model_name(model), version_text(version))
    words.append(f"http{'s' * address.tls}://{address.authority}{address.prefix}{path}/{route}")
    bearer = f' -H "Authorization: Bearer ${TOKEN_VARIABLE}"' if access.token else ""
    return shlex.join(words) + bearer


def as_curl(
    endpoint: Endpoint, model: str, inputs: Mapping[str, object], version: Version = None
) -> str:
    """A shell command. The body comes from a quoted here-document, so any size and text is safe."""
    tensors = wire_tensors(inputs)
    curl = f"{curl_start(endpoint, model, version)} \\\n "
    if all(map(http.fits_json, tensors.values())):
        options = "-H 'Content-Type: application/json' --data-binary @-"
        return f"{curl} {options} <<'EOF'\n{_json_body(tensors)}\nEOF\n"
    headers, body = http.encode_request(tensors, binary=True)
    options = " ".join(f"-H '{name}: {value}'" for name, value in headers.items())
    return (
        f"{{ base64 --decode <<'EOF'\n{base64.encodebytes(body).decode()}EOF\n"
        f"}} | {curl} {options} \\\n  --data-binary @- --output -\n"
    )


def as_stream_curl(endpoint: Endpoint, model: Contract, inputs: Tensors, version: Version) -> str:
    """As `as_curl`, for a decoupled model."""
    try:
        _, body = http.encode_generate(model, inputs)
    except RequestError:
        return "# curl can stream only flat JSON, which cannot carry these inputs.\n"
    curl = curl_start(endpoint, model.model, version, "generate_stream")
    return f"{curl} \\\n  --no-buffer --data-binary @- <<'EOF'\n{body.decode()}\nEOF\n"


def as_python(
    endpoint: Endpoint,
    model: str,
    inputs: Mapping[str, object],
    version: Version = None,
    *,
    streams: bool = False,
) -> str:
    """A program that uses tritonclient and prints each output."""
    if streams and not endpoint.grpc_url:
        return "# tritonclient streams only over gRPC, and only the HTTP address is known.\n"
    address, tensors = endpoint.address("grpc" if streams else None), wire_tensors(inputs)
    model, number = model_name(model), version_text(version)
    if address.protocol == "http":
        outputs = 'name in [output["name"] for output in result.get_response()["outputs"]]'
    else:
        outputs = "name in [output.name for output in result.get_response().outputs]"
    has_bf16 = any(datatype_of(array.dtype) == "BF16" for array in tensors.values())
    standard, client = _python_client(address)
    lines = [
        *standard,
        *(["import ml_dtypes"] if has_bf16 else []),
        "import numpy as np",
        f"import tritonclient.{address.protocol} as triton",
        "",
        *client,
        "inputs = []",
        *(line for name, array in tensors.items() for line in _python_input(name, array)),
        "",
    ]
    request = f"{_string(model)}, inputs" + (number and f', model_version="{number}"')
    headers = ", headers=headers" if address.access.token else ""
    show = [f"for {outputs}:", "    print(name, result.as_numpy(name))"]
    if streams:
        lines += ["def show(result, error):", "    if error:", "        return print(error)"]
        lines += [*(f"    {line}" for line in show), "", f"client.start_stream(show{headers})"]
        lines += [f"client.async_stream_infer({request})", "client.stop_stream()"]
    else:
        lines += [f"result = client.infer({request}{headers})", *show]
    return "\n".join(lines) + "\n"


def _python_client(address: Address) -> tuple[list[str], list[str]]:
    """The lines that import from the standard library, and those that connect."""
    access, imports, lines = address.access, [], []
    arguments = [_string(address.authority + address.prefix), *["ssl=True"] * address.tls]
    if access.token:
        imports.append("import os")
        lines.append(f'headers = {{"authorization": "Bearer " + os.environ["{TOKEN_VARIABLE}"]}}')
    if address.tls and access.ca_file:
        trusted = _string(str(access.ca_file))
        if address.protocol == "grpc":
            arguments.append(f"root_certificates={trusted}")
            if access.server_name:
                name = _string(access.server_name)
                lines.append(f'options = [("grpc.ssl_target_name_override", {name})]')
                arguments.append("channel_args=options")
        else:
            imports.append("import ssl")
            flags = "ssl.VERIFY_X509_PARTIAL_CHAIN"
            lines.append(f'trust = {{"ca_certs": {trusted}, "verify_flags": {flags}}}')
            if access.server_name:
                lines.append(f'trust["server_hostname"] = {_string(access.server_name)}')
            arguments.append("ssl_options=trust")
    return imports, [*lines, f"client = triton.InferenceServerClient({', '.join(arguments)})"]


def _json_body(tensors: Tensors) -> str:
    def literal(item: Any) -> str:
        if isinstance(item, bytes):
            return json.dumps(item.decode())
        return _number(item).lower()

    described = []
    for name, array in tensors.items():
        opening = json.dumps(http.describe(name, array)).removesuffix("}")
        described.append(f'  {opening}, "data": [\n{_rows(array, literal)}\n  ]}}')
    return '{"inputs": [\n' + ",\n".join(described) + "\n]}"


def _python_input(name: str, array: Array) -> list[str]:
    def literal(item: Any) -> str:
        if isinstance(item, bytes):
            return repr(item)
        return _number(item) if math.isfinite(item) else f'float("{item}")'

    datatype, shape = datatype_of(array.dtype), list(array.shape)
    dtype = {"BYTES": "object", "BF16": "ml_dtypes.bfloat16"}.get(datatype, f"np.{array.dtype}")
    return [
        "",
        f"data = np.array([\n{_rows(array, literal)}\n], dtype={dtype}).reshape({shape})",
        f'inputs.append(triton.InferInput({_string(name)}, {shape}, "{datatype}"))',
        "inputs[-1].set_data_from_numpy(data)",
    ]


def _string(text: str) -> str:
    plain = text.isprintable() and not {'"', "\\"} & set(text)
    return f'"{text}"' if plain else repr(text)


def _number(item: Any) -> str:
    """The shortest decimal that reads back as the same value of its type."""
    text = str(item)
    return text if text == "-0.0" else text.removesuffix(".0")


def _rows(array: Array, literal: Callable[[Any], str]) -> str:
    """The values, indented. Each row of an image or a matrix starts a line."""
    sizes = [size for size in array.shape if size > 1]
    row_length = sizes[-1] if sizes else 1
    if len(sizes) > 2 and row_length <= 4:  # colour channels stay with their row
        row_length *= sizes[-2]
    lines: list[str] = []
    for index, text in enumerate(map(literal, array.flat)):
        if index % row_length == 0 or len(lines[-1]) + len(text) > _LINE_WIDTH:
            lines.append(f"    {text}")
        else:
            lines[-1] += f", {text}"
    return ",\n".join(lines)
