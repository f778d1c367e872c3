"""TensorFlow: `savedmodel` is the backend, for SavedModels and for frozen graphs (`graphdef`)."""
