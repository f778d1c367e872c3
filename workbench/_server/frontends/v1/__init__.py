"""TensorFlow Serving's REST API and simple_tensorflow_serving's, on the HTTP port."""

from workbench._server.frontends.v1.routes import V1Routes

__all__ = ["V1Routes"]
