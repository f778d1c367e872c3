"""Export a Keras model into a model repository."""

from workbench._models.adding.exporter import Exported, export_keras

__all__ = ["Exported", "export_keras"]
