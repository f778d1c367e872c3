"""The bodies of the /v1 routes: TensorFlow Serving's REST API and simple_tensorflow_serving's."""
