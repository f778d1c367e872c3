"""A model as TensorFlow Serving's clients see it: its signatures, status and metadata."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from workbench._base.errors import NotFoundError, RequestError
from workbench._server.runtime.entry import ModelEntry, State, VersionState
from workbench._server.runtime.model_version import ServedVersion
from workbench._triton.config.findings import brief, quoted
from workbench._triton.tensors import NamedSignature, TensorSpec

METHOD = "tensorflow/serving/"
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


@dataclass(frozen=True)
class ServedSignature:
    served: ServedVersion
    name: str
    signature: NamedSignature  # in the model's own shapes, so without the config's `reshape`
    by_config: bool  # requests are checked against the config, as those of /v2 are


def signatures_of(served: ServedVersion) -> dict[str, ServedSignature]:
    """By name. The signature that the config describes comes first."""
    named = served.signatures()
    key = next((key for key, each in named.items() if each.configured), "serving_default")
    others = {
        name: ServedSignature(served, name, each, by_config=False) for name, each in named.items()
    }
    own, contract = named.get(key), served.contract
    any_rank = own and any(spec.shape is None for spec in (*own.inputs, *own.outputs))
    if any_rank and not contract.max_batch_size:  # which a config cannot say
        return {key: others[key], **others}
    signature = NamedSignature(
        tuple(tensor.model_spec for tensor in contract.inputs.values()),
        tuple(tensor.model_spec for tensor in contract.outputs.values()),
        own.method if own else f"{METHOD}predict",
        own.graph_inputs if own else {},
        own.graph_outputs if own else {},
        configured=True,
    )
    others.pop(key, None)
    return {key: ServedSignature(served, key, signature, by_config=True), **others}


def choose_signature(served: ServedVersion, name: object, verb: str = "predict") -> ServedSignature:
    """With no name, the config's signature, unless exactly one is made for this `verb`."""
    available = signatures_of(served)
    if name is None or name == "":
        made_for = [each for each in available.values() if each.signature.method == METHOD + verb]
        is_clear = len(made_for) == 1 and verb != "predict"
        return made_for[0] if is_clear else next(iter(available.values()))
    if not isinstance(name, str) or name not in available:
        raise RequestError(
            f"model '{served.contract.model}' has no signature '{brief(str(name))}'; "
            f"signature_name may be {quoted(available)}"
        )
    return available[name]


def status(entry: ModelEntry, version: int | None) -> Json:
    """TensorFlow Serving and simple_tensorflow_serving share this path; this answers both."""
    states = entry.version_states()
    if version is not None:
        if version not in states:
            raise NotFoundError(
                f"model '{entry.name}' has no version {version}; it has {list(states)}"
            )
        states = {version: states[version]}
    rows = [_version_status(number, state) for number, state in reversed(states.items())]
    versions = entry.served
    served = versions.get(max(versions, default=0) if version is None else version)
    return {"model_version_status": rows} | (_detail(served, list(versions)) if served else {})


def _version_status(version: int, status: VersionState) -> Json:
    fault = "" if status.unloaded else status.reason
    return {
        "version": str(version),
        "state": _STATES.get(status.state, str(status.state)),
        "status": {"error_code": "UNKNOWN" if fault else "OK", "error_message": fault},
    }


def _detail(served: ServedVersion, versions: Sequence[int]) -> Json:
    config, signature = served.config, choose_signature(served, None).signature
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
            "inputs": _tensor_infos(target.signature.inputs, target.signature.graph_inputs),
            "outputs": _tensor_infos(target.signature.outputs, target.signature.graph_outputs),
            "method_name": target.signature.method,
        }
        for name, target in signatures_of(served).items()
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
