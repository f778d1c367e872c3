"""What a model may ask about the repository, and do to it."""

from workbench._models.backends.python.pb_utils import link
from workbench._models.backends.python.pb_utils.errors import TritonModelException


def get_model_dir() -> str:
    """The version folder that holds the model."""
    if link.current.model_dir is None:
        raise TritonModelException(
            "only a model that a server is running has a model directory; "
            "os.path.dirname(__file__) works everywhere"
        )
    return link.current.model_dir


def load_model(model_name: str, config: str = "", files: dict[str, bytes] | None = None) -> None:
    """`config` is JSON that replaces the stored config; `files` has keys like "file:1/model.py"."""
    contents = {str(name): bytes(content) for name, content in (files or {}).items()}
    link.current.ask("load_model", str(model_name), str(config or ""), contents)


def unload_model(model_name: str, unload_dependents: bool = False) -> None:
    link.current.ask("unload_model", str(model_name), bool(unload_dependents))


def is_model_ready(model_name: str, model_version: str = "") -> bool:
    version = int(model_version) if model_version != "" else -1
    return bool(link.current.ask("is_model_ready", str(model_name), version))
