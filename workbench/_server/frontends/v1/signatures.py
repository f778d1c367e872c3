"""A served version as TensorFlow Serving's clients see it: as signatures, chosen by name."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from workbench._base.errors import NotFoundError, RequestError
from workbench._server.runtime import ModelEntry, State
from workbench._server.runtime.model_version import ServedVersion
from workbench._triton.config.contract import TensorConfig
from workbench._triton.config.findings import brief, quoted
from workbench._triton.tensors import NamedSignature, TensorSpec

METHOD = "tensorflow/serving/"


@dataclass(frozen=True)
class Offer:
    served: ServedVersion
    name: str
    signature: NamedSignature  # in the model's own shapes, so without the config's `reshape`
    by_config: bool  # requests are checked against the config, as those of /v2 are


def offers(served: ServedVersion) -> dict[str, Offer]:
    """The one that the config describes comes first."""
    named = served.signatures()
    key = next((key for key, each in named.items() if each.configured), "serving_default")
    others = {name: Offer(served, name, each, by_config=False) for name, each in named.items()}
    own, contract = named.get(key), served.contract
    any_rank = own and any(spec.shape is None for spec in (*own.inputs, *own.outputs))
    if any_rank and not contract.max_batch_size:  # which a config cannot say
        return {key: others[key], **others}
    signature = NamedSignature(
        tuple(map(_spec, contract.inputs.values())),
        tuple(map(_spec, contract.outputs.values())),
        own.method if own else f"{METHOD}predict",
        own.graph_inputs if own else {},
        own.graph_outputs if own else {},
        configured=True,
    )
    others.pop(key, None)
    return {key: Offer(served, key, signature, by_config=True), **others}


def _spec(port: TensorConfig) -> TensorSpec:
    return TensorSpec(port.name, port.datatype, port.model_shape, port.optional)


def choose(served: ServedVersion, name: object, verb: str = "predict") -> Offer:
    """With no name, the configured one, unless just one was made to classify or regress."""
    offered = offers(served)
    if name is None or name == "":
        made_for = [each for each in offered.values() if each.signature.method == METHOD + verb]
        is_clear = len(made_for) == 1 and verb != "predict"
        return made_for[0] if is_clear else next(iter(offered.values()))
    if not isinstance(name, str) or name not in offered:
        raise RequestError(
            f"model '{served.contract.model}' has no signature '{brief(str(name))}'; "
            f"signature_name may be {quoted(offered)}"
        )
    return offered[name]


Json = dict[str, Any]
_STATES = {State.READY: "AVAILABLE", State.UNAVAILABLE: "END"}
# The name and number of each type in TensorFlow's DataType.
_TYPES = {
    "FP32": ("DT_FLOAT", 1),
    "FP64": ("DT_DOUBLE", 2),
    "INT32": ("DT_INT32", 3),
    "UINT8": ("DT_UINT8", 4),
    "INT16": ("DT_INT16", 5),
    "INT8": ("DT_INT8", 6),
    "BYTES": ("DT_STRING", 7),
    "INT64": ("DT_INT64", 9),
    "BOOL": ("DT_BOOL", 10),
    "BF16": ("DT_BFLOAT16", 14),
    "UINT16": ("DT_UINT16", 17),
    "FP16": ("DT_HALF", 19),
    "UINT32": ("DT_UINT32", 22),
    "UINT64": ("DT_UINT64", 23),
}


def status(entry: ModelEntry, version: int | None) -> Json:
    """Both servers answer on one path, so this has the keys of both."""
    states = entry.version_states()
    if version is not None:
        if version not in states:
            raise NotFoundError(
                f"model '{entry.name}' has no version {version}; it has {list(states)}"
            )
        states = {version: states[version]}
    rows = [_version_status(number, *state) for number, state in reversed(states.items())]
    versions = entry.served
    served = versions.get(max(versions, default=0) if version is None else version)
    return {"model_version_status": rows} | (_detail(served, list(versions)) if served else {})


def _version_status(version: int, state: State, reason: str) -> Json:
    fault = "" if reason == "unloaded" else reason
    return {
        "version": str(version),
        "state": _STATES.get(state, str(state)),
        "status": {"error_code": "UNKNOWN" if fault else "OK", "error_message": fault},
    }


def _detail(served: ServedVersion, versions: Sequence[int]) -> Json:
    config, signature = served.config, choose(served, None).signature
    platform = config.backend or config.platform
    return {
        "model_name": config.name,
        # With --model_base_path, the versions are links into that folder.
        "model_base_path": str((served.plan.source.folder / str(served.version)).resolve().parent),
        "model_version_list": [str(number) for number in versions],
        "model_signature": {
            "inputs": list(map(_tensor_detail, signature.inputs)),
            "outputs": list(map(_tensor_detail, signature.outputs)),
        },
        "platform": "TensorFlow" if platform == "tensorflow" else platform,
    }


def _tensor_detail(spec: TensorSpec) -> Json:
    return {"name": spec.name, "dtype": _TYPES[spec.datatype][1], "shape": spec.shape or ()}


def metadata(served: ServedVersion) -> Json:
    signatures = {
        name: {
            "inputs": _tensor_infos(offer.signature.inputs, offer.signature.graph_inputs),
            "outputs": _tensor_infos(offer.signature.outputs, offer.signature.graph_outputs),
            "method_name": offer.signature.method,
        }
        for name, offer in offers(served).items()
    }
    spec = {"name": served.config.name, "signature_name": "", "version": str(served.version)}
    return {"model_spec": spec, "metadata": {"signature_def": {"signature_def": signatures}}}


def _tensor_infos(specs: Sequence[TensorSpec], graph_names: Mapping[str, str]) -> Json:
    return {
        spec.name: {
            "dtype": _TYPES[spec.datatype][0],
            "tensor_shape": {
                "dim": [{"size": str(size), "name": ""} for size in spec.shape or ()],
                "unknown_rank": spec.shape is None,
            },
            "name": graph_names.get(spec.name, spec.name),
        }
        for spec in specs
    }
