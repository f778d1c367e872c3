"""`compare_answers`, and the kinds of model that it takes."""

import os
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from workbench._api.model import Model
from workbench._api.remote import RemoteModel
from workbench._base.errors import RequestError
from workbench._base.files import as_path
from workbench._base.jobs import Job
from workbench._base.ranges import whole_number
from workbench._debug import adapters
from workbench._debug.comparison import Comparison
from workbench._triton.client import version_number


def compare_answers(
    first: object,
    second: object,
    data: Mapping[str, Any] | Any,
    labels: Any = None,
    *,
    node_inputs: int = 16,
) -> Comparison:
    """Run two models on the same data, and return a `Comparison` of their answers.

    `first` and `second` are each a served or remote model, a `(model, version)` pair, a Keras
    model, the path of an ONNX file, or a function. `data` is an array whose first axis counts the
    inputs, a dict of such arrays, a data frame, a list of requests, or the path of perf_analyzer's
    input data. `labels` gives the right class of each input, to report both accuracies.
    For an ONNX model, `node_inputs` of the inputs are also run node by node, to find
    the first node that overflows or diverges; 0 skips that.
    """
    node_inputs = whole_number("node_inputs", node_inputs, 0, 10**9)
    with ExitStack() as cleanup:
        return Comparison(
            _adapter(first, cleanup), _adapter(second, cleanup), data, labels, node_inputs
        )


def _adapter(model: Any, cleanup: ExitStack) -> adapters.Adapter:
    model, version = model if isinstance(model, tuple) and len(model) == 2 else (model, None)
    version = version_number(version)
    if isinstance(model, Model):
        return _served_adapter(model, version, cleanup)
    if isinstance(model, RemoteModel):
        where = f" at {model._client.endpoint.address()}"
        return adapters.for_served(model._client, model.name, version, where)
    if version is not None:
        raise RequestError("only a served or remote model can be given as (model, version)")
    if isinstance(model, str | os.PathLike):
        return adapters.for_onnx(as_path(model))
    if isinstance(model, Job):
        model = model.result()
    keras = sys.modules.get("keras")  # if it was never imported, this is no Keras model
    if keras and isinstance(model, keras.Model):
        return adapters.for_keras(model, keras)
    if callable(model):
        return adapters.for_function(model)
    raise RequestError(
        f"cannot compare this {type(model).__name__}; give a served or remote model, "
        "a Keras model, the path of an ONNX file or a function"
    )


def _served_adapter(model: Model, version: int | None, cleanup: ExitStack) -> adapters.Adapter:
    model._wait_until_loaded()
    core, name, text = model._core, model.name, model.config_text
    is_only_stored = version not in model.versions and version in core.folder(name).versions()
    stored = core.plan(name, version, text) if version is not None and is_only_stored else None
    # A version that `version_policy` leaves out is loaded for the purpose, if it can run alone.
    if stored and stored.config.backend not in ("", "python", "function"):
        served, adapter = stored, adapters.for_stored(core, stored, text, cleanup)
    else:
        served = core.served(name, version)
        adapter = adapters.for_served(model._server._client, name, served.version)
    adapter.labels = served.labels
    if served.config.backend == "onnxruntime":
        file = served.source.file
        adapter.graph = file / "model.onnx" if file.is_dir() else file
    return adapter
