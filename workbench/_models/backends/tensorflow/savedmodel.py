"""TensorFlow SavedModels and frozen graphs, served from a graph session as Triton serves them."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

from workbench._base.errors import LoadError
from workbench._base.tensorflow import import_tensorflow
from workbench._models.backends.base import Autofill, Backend, Instance, ModelSource, Placement
from workbench._models.backends.parameters import count_parameter, outputs_to_fetch, text_parameter
from workbench._models.backends.tensorflow import graphdef, sessions
from workbench._models.backends.tensorflow import savedmodel_files as files
from workbench._models.backends.tensorflow.sessions import Call, SessionInstance
from workbench._triton.config import ModelConfig
from workbench._triton.config.completion import server_inputs
from workbench._triton.config.proto import copy_of
from workbench._triton.tensors import NamedSignature, Signature, TensorSpec

_FROZEN = "tensorflow_graphdef"
IN_VERSION_FOLDER = "."  # as the model's file name: TensorFlow Serving's layout


class SavedModelBackend(Backend):
    name = "tensorflow"
    platform = "tensorflow_savedmodel"
    filename = "model.savedmodel"
    other_files: ClassVar[Mapping[str, str]] = {
        "model.graphdef": _FROZEN,
        **dict.fromkeys(files.PROTO_FILES, platform),
    }
    cpu_instances = 2
    parameters = frozenset(
        {"TF_GRAPH_TAG", "TF_SIGNATURE_DEF", "TF_NUM_INTRA_THREADS", "TF_NUM_INTER_THREADS"}
    )

    def __init__(self) -> None:
        super().__init__()
        # The editor asks at each keystroke. Each file has its latest answer, with what gave it.
        self._keeps_state: dict[Path, tuple[Hashable, bool]] = {}

    @classmethod
    def fill_in(cls, config: ModelConfig, version_folder: Path) -> None:
        written = Path(config.default_model_filename)
        if written.suffix in (".pb", ".pbtxt") and written.name not in files.PROTO_FILES:
            config.platform = config.platform or _FROZEN
        super().fill_in(config, version_folder)
        if config.default_model_filename in files.PROTO_FILES:
            config.default_model_filename = IN_VERSION_FOLDER

    def complete(self, source: ModelSource, autofill: Autofill) -> ModelConfig:
        config = source.config
        if config.default_model_filename == IN_VERSION_FOLDER and not config.input:
            source = replace(source, config=_with_unknown_ranks(config, self.describe(source)))
        return super().complete(source, autofill)

    def signature_key(self, source: ModelSource) -> Hashable:
        if not is_frozen(source):
            return None
        config = source.config
        return tuple(_fed(config)), tuple(outputs_to_fetch(config)), config.max_batch_size > 0

    def describe(self, source: ModelSource) -> Signature:
        _thread_counts(source.config)  # so that a bad one shows while the config is edited
        if is_frozen(source):
            return _describe_frozen(source)
        return files.signature_of(read_signature(source)[1])

    def keeps_state(self, source: ModelSource) -> bool:
        config = source.config
        outputs = tuple(outputs_to_fetch(config)) if is_frozen(source) else None
        asked = (source.fingerprint, text_parameter(config, "TF_GRAPH_TAG"), outputs)
        known = self._keeps_state.get(source.file)
        if known is None or known[0] != asked:
            known = self._keeps_state[source.file] = asked, _changes_state(source)
        return known[1]

    def load(self, source: ModelSource, placement: Placement) -> Instance:
        tf = import_tensorflow()
        graph, config = tf.Graph(), source.config
        session = tf.compat.v1.Session(graph=graph, config=_session_config(config, placement))
        try:
            device = None if placement.gpu is None else f"/GPU:{placement.gpu}"
            with graph.as_default(), graph.device(device):
                load = _load_frozen if is_frozen(source) else _load_saved
                instance = SessionInstance(config, session, *load(source, session))
            instance.gpu = placement.gpu
            return instance
        except Exception as error:  # a damaged file raises anything from KeyError to DataLossError
            session.close()
            if isinstance(error, LoadError):
                raise
            raise LoadError(files.why_unloadable(source.file, error)) from error

    def gpus(self) -> Sequence[int]:
        return range(len(import_tensorflow().config.get_visible_devices("GPU")))


def _with_unknown_ranks(config: ModelConfig, signature: Signature) -> ModelConfig:
    """TensorFlow Serving needs no shapes, so its models must load without them.

    A config cannot say "any rank", and gets [-1]. The /v1 routes go by the signature.
    """
    if all(spec.shape is not None for spec in (*signature.inputs, *signature.outputs)):
        return config
    config = copy_of(config)
    for tensors, specs in ((config.input, signature.inputs), (config.output, signature.outputs)):
        for spec in () if tensors else specs:
            tensors.add(name=spec.name, dims=[-1] if spec.shape is None else [])
    return config


def read_signature(source: ModelSource) -> tuple[list[str], Any]:
    """The tags of the graph and the signature that the config selects."""
    tags, graph, key = _read_graph(source)
    return tags, graph.signature_def[key]


def _read_graph(source: ModelSource) -> tuple[list[str], Any, str]:
    """The tags, the MetaGraphDef and the signature's key."""
    tag, wanted = (
        text_parameter(source.config, key) for key in ("TF_GRAPH_TAG", "TF_SIGNATURE_DEF")
    )
    tags, graph = files.choose_graph(
        files.read_saved_model(source.file.resolve()).meta_graphs, tag or "serve"
    )
    return tags, graph, files.choose_signature(graph.signature_def, wanted)


def _changes_state(source: ModelSource) -> bool:
    if is_frozen(source):  # it has no variables, but may have tables
        names = outputs_to_fetch(source.config)
        return sessions.changes_state(graphdef.read_graph(source.file), names)
    graph = _read_graph(source)[1]
    return sessions.changes_state(graph.graph_def, files.served_outputs(graph.signature_def))


def _load_saved(source: ModelSource, session: Any) -> tuple[Call, dict[str, NamedSignature]]:
    tags, graph, key = _read_graph(source)
    definitions = graph.signature_def
    feeds = files.graph_names(sorted(definitions[key].inputs), definitions[key].inputs)
    fetches = files.graph_names(outputs_to_fetch(source.config), definitions[key].outputs)
    saved_model = import_tensorflow().compat.v1.saved_model
    saved_model.load(session, tags, str(source.file), clear_devices=True)
    every = files.served_outputs(definitions)
    sessions.refuse_unset(session, graph.graph_def, fetches.values(), every, source.file)
    return Call(session, feeds, fetches), files.named_signatures(definitions, key)


def is_frozen(source: ModelSource) -> bool:
    return source.config.platform == _FROZEN or source.file.suffix == ".graphdef"


def _fed(config: ModelConfig) -> list[str]:
    return [*(tensor.name for tensor in config.input), *server_inputs(config)]


def import_frozen(source: ModelSource, graph: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    graphdef.import_graph(graphdef.read_graph(source.file), source.file)
    return graphdef.find_ends(graph, _fed(source.config), outputs_to_fetch(source.config))


def _describe_frozen(source: ModelSource) -> Signature:
    with import_tensorflow().Graph().as_default() as graph:
        inputs, outputs = map(graphdef.specs_of, import_frozen(source, graph))
    if source.config.max_batch_size > 0:
        # Graphs were often frozen with a batch of 1 and still run more, so the config decides.
        return Signature(_any_batch(inputs), _any_batch(outputs))
    return Signature(inputs, outputs)


def _any_batch(specs: Sequence[TensorSpec]) -> tuple[TensorSpec, ...]:
    return tuple(replace(s, shape=(-1, *s.shape[1:])) if s.shape else s for s in specs)


def _load_frozen(source: ModelSource, session: Any) -> tuple[Call, dict[str, NamedSignature]]:
    feeds, fetches = (
        {name: tensor.name for name, tensor in tensors.items()}
        for tensors in import_frozen(source, session.graph)
    )
    session.run(graphdef.table_initializers(session.graph))
    return Call(session, feeds, fetches), {}


def _thread_counts(config: ModelConfig) -> tuple[int, int]:
    return (
        count_parameter(config, "TF_NUM_INTRA_THREADS"),
        count_parameter(config, "TF_NUM_INTER_THREADS"),
    )


def _session_config(config: ModelConfig, placement: Placement) -> Any:
    intra, inter = _thread_counts(config)
    tf = import_tensorflow()
    from tensorflow.python.eager import context

    return tf.compat.v1.ConfigProto(
        # TensorFlow refuses a session that numbers the GPUs otherwise than tf.config does.
        gpu_options=None if placement.gpu is None else context.context().config.gpu_options,
        intra_op_parallelism_threads=intra or placement.threads,
        inter_op_parallelism_threads=inter or -1,  # -1 runs the graph on the calling thread
        use_per_session_threads=bool(inter),
        allow_soft_placement=True,  # strings and tables have no GPU kernels
        device_count={"GPU": 0} if placement.gpu is None else {},
    )
