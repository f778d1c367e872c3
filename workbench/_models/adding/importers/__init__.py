"""Add a model that is not Keras's to a repository: `publishing` takes any `Arrival`."""
