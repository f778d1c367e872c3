"""A served version as TensorFlow Serving's clients see it: as signatures, chosen by name."""

from dataclasses import dataclass

from workbench._base.errors import RequestError
from workbench._server.runtime.served import ServedVersion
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
