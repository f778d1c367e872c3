"""Which /v1 path does what."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any
from urllib.parse import parse_qsl

from workbench._base.errors import NotFoundError, RequestError
from workbench._server.frontends.http_connection import Exchange, Handler, LoopBridge
from workbench._server.frontends.intake import Intake
from workbench._server.frontends.operations import Operations
from workbench._server.frontends.v1 import signatures
from workbench._server.frontends.v1.inference import V1Inference
from workbench._server.frontends.v1.signatures import METHOD, ServedSignature, choose_signature
from workbench._triton.protocol import json_values
from workbench._triton.protocol.v1 import clients, examples, images, predict, values

_MODEL = "/v1/models/(?P<name>[^/]+)(?:/versions/(?P<version>[0-9]{1,19}))?"
_COLON = "(?::|%3[Aa])"
_TEXT = b"Content-Type: text/plain; charset=utf-8\r\nX-Content-Type-Options: nosniff\r\n"
_HOST = re.compile(rb"([\w.-]+|\[[0-9A-Fa-f:.]+\])(:[0-9]{1,5})?")
# Of a request to simple_tensorflow_serving's `POST /`.
_FIELDS = {"model_name", "model_version", "signature_name", "data"}
_CODE_FIELDS = ("preprocess", "postprocess")
_Read = Callable[[Exchange, str, int | None], V1Inference]


class V1Routes:
    def __init__(self, operations: Operations, bridge: LoopBridge) -> None:
        self._runtime, self._options = operations.runtime, operations.options
        self._bridge = bridge
        self._run = partial(V1Inference, self._runtime, Intake(self._runtime), bridge)

    def table(self) -> list[tuple[str, str, Handler]]:
        def running(read: _Read) -> Handler:
            return lambda exchange, name, version: self._bridge.decode(
                exchange, partial(read, exchange, name, version), V1Inference.start
            )

        return [
            ("POST", f"{_MODEL}{_COLON}predict", running(self._predict)),
            ("POST", f"{_MODEL}{_COLON}classify", running(partial(self._on_examples, "classify"))),
            ("POST", f"{_MODEL}{_COLON}regress", running(partial(self._on_examples, "regress"))),
            ("GET", f"{_MODEL}/metadata", self._metadata),
            ("GET", f"{_MODEL}/gen_json", self._sample_json),
            ("GET", f"{_MODEL}/gen_client", self._sample_client),
            ("GET", f"{_MODEL}/?", self._status),
            ("GET", "/v1/models/?", self._models),
            ("GET", "/health", lambda exchange, *_: exchange.send(200, [b"healthy"], _TEXT)),
            ("POST", "/", self._simple),
        ]

    def _predict(self, exchange: Exchange, name: str, version: int | None) -> V1Inference:
        served = self._runtime.route(name, version)
        fields = predict.loads(exchange.body, self._options)
        target = choose_signature(served, fields.get("signature_name"))
        inputs = predict.decode(target.signature.inputs, fields, self._options)
        encode = predict.encode_rows if "instances" in fields else predict.encode_columns
        return self._run(exchange, target, version, inputs, encode)

    def _on_examples(
        self, verb: str, exchange: Exchange, name: str, version: int | None
    ) -> V1Inference:
        served = self._runtime.route(name, version)
        fields = json_values.loads(exchange.body, self._options, tensors=True)
        target = choose_signature(served, fields.get("signature_name"), verb)
        (rows, context), specs = examples.read(fields), target.signature.inputs
        made_for_examples = target.signature.method in (f"{METHOD}classify", f"{METHOD}regress")
        if made_for_examples and [spec.datatype for spec in specs] == ["BYTES"]:
            inputs = examples.as_serialized(specs[0], rows, context, self._options)
        else:
            inputs = examples.as_inputs(specs, rows, context, self._options)
        encode = partial(examples.encode_regression, len(rows))
        if verb == "classify":
            labels = served.plan.labels if target.by_config else {}
            encode = partial(examples.encode_classes, len(rows), labels)
        return self._run(exchange, target, version, inputs, encode)

    def _simple(self, exchange: Exchange, *_: object) -> None:
        content_type = exchange.headers.get(b"content-type", b"")
        if content_type.startswith(b"multipart/form-data"):
            read = partial(self._read_images, exchange, content_type)
            self._bridge.run(exchange, read, V1Inference.start)
        else:
            self._bridge.decode(exchange, partial(self._read_data, exchange), V1Inference.start)

    def _read_data(self, exchange: Exchange) -> V1Inference:
        fields = json_values.loads(exchange.body, self._options, tensors=True)
        target, version = self._named_in(fields)
        if "data" not in fields:
            raise RequestError("the request needs 'data': an object of the model's inputs by name")
        inputs = values.read_inputs(target.signature.inputs, fields["data"], self._options)
        _check_none_ignored(target, fields.keys() - _FIELDS - inputs.keys(), "inside 'data'")
        return self._run(exchange, target, version, inputs, values.write_all)

    def _read_images(self, exchange: Exchange, content_type: bytes) -> V1Inference:
        fields, files = images.read_form(content_type, exchange.body)
        target, version = self._named_in(fields)
        if "data" in fields:
            raise RequestError("a form takes only files; to send 'data', post JSON instead")
        inputs = images.decode(
            target.signature.inputs,
            files,
            fields.get("shape", ""),
            self._options,
            fields.get("channel_layout", "RGB"),
        )
        unread = fields.keys() - _FIELDS - {"shape", "channel_layout"}
        _check_none_ignored(target, unread, "as a file, or post JSON")
        return self._run(exchange, target, version, inputs, values.write_all)

    def _named_in(self, fields: dict[str, Any]) -> tuple[ServedSignature, int | None]:
        for field in _CODE_FIELDS:
            if fields.get(field) not in (None, False, "", "false", "False"):
                raise RequestError(
                    f"'{field}' is not supported, since it would run Python code that is stored in "
                    "the graph; leave it out, and do that step in the client or in an ensemble"
                )
        name, given = fields.get("model_name", "default"), fields.get("model_version")
        if not isinstance(name, str):
            raise RequestError(f"'model_name' must be a string, not {json_values.brief(name)}")
        text = "" if given is None else str(given)
        if not re.fullmatch("|-1|[0-9]{1,19}", text):
            raise RequestError(
                f"'model_version' must be a whole number, not {json_values.brief(given)}"
            )
        version = None if text in ("", "-1") else int(text)
        try:
            served = self._runtime.route(name[:300], version)
        except NotFoundError as error:  # it is the body that is wrong, not the path
            raise RequestError(f"{error}. Choose with 'model_name' and 'model_version'") from None
        return choose_signature(served, fields.get("signature_name")), version

    def _status(self, exchange: Exchange, name: str, version: int | None) -> None:
        if not any(
            each.name == name and (each.served or each.inactive) for each in self._runtime.tried()
        ):
            self._runtime.route(name, version)  # raises with the reason
        _send_json(exchange, signatures.status(self._runtime.entry(name), version))

    def _models(self, exchange: Exchange, *_: object) -> None:
        _send_json(exchange, [signatures.status(each, None) for each in self._runtime.serving()])

    def _metadata(self, exchange: Exchange, name: str, version: int | None) -> None:
        _send_json(exchange, signatures.metadata(self._runtime.route(name, version)))

    def _sample(self, exchange: Exchange, name: str, version: int | None) -> dict[str, Any]:
        signature = _query(exchange).get("signature_name")
        target = choose_signature(self._runtime.route(name, version), signature)
        request = {"model_name": name, "model_version": version, "signature_name": signature}
        given = {key: value for key, value in request.items() if value is not None}
        return given | {"data": clients.sample(target.signature.inputs)}

    def _sample_json(self, exchange: Exchange, name: str, version: int | None) -> None:
        _send_json(exchange, self._sample(exchange, name, version))

    def _sample_client(self, exchange: Exchange, name: str, version: int | None) -> None:
        request = self._sample(exchange, name, version)
        call = clients.Call(self._address(exchange), request, bool(self._options.token))
        self._bridge.run(
            exchange,
            partial(clients.program, _query(exchange).get("language", "bash"), call),
            lambda program: exchange.send(200, [program.encode()], _TEXT),
        )

    def _address(self, exchange: Exchange) -> str:
        """The address that the client called, which may be a proxy's or a tunnel's."""
        if not _HOST.fullmatch(host := exchange.headers.get(b"host", b"")):
            raise RequestError("the Host header must give the name and port that the client calls")
        listen = self._options.http
        secure = (listen and listen.tls) or exchange.headers.get(b"x-forwarded-proto") == b"https"
        return f"{'https' if secure else 'http'}://{host.decode()}/"


def _check_none_ignored(target: ServedSignature, unread: set[str], where: str) -> None:
    """An optional input that is sent in the wrong place would be left out with no error."""
    for spec in target.signature.inputs:
        if spec.name in unread:
            raise RequestError(f"'{spec.name}' is an input of the model, so send it {where}")


def _query(exchange: Exchange) -> dict[str, str]:
    return dict(parse_qsl(exchange.url.decode(errors="replace").partition("?")[2]))


def _send_json(exchange: Exchange, answer: object) -> None:
    exchange.send(200, [json_values.dumps(answer)])
