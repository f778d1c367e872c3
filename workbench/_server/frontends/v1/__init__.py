"""TensorFlow Serving's REST API and simple_tensorflow_serving's, on the HTTP port."""
