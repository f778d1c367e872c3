"""Run an exported version as the server would."""

from workbench._models.adding.importers.tensorflow import FORMATS
from workbench._models.backends.base import ModelSource, Placement
from workbench._triton.config import parse


def serve(folder, exported, inputs):
    backend = FORMATS["onnx" if (exported.path / "model.onnx").exists() else "savedmodel"]()
    config = parse(folder.read_config())
    assert backend.platform == config.platform or backend.name == config.backend
    config.default_model_filename = config.default_model_filename or backend.filename
    source = ModelSource(folder.path, exported.version, config)
    return backend.load(source, Placement("m_0")).execute(inputs)
