"""PyTorch: `backend` serves a model, `programs` opens each kind of file, `cuda` uses a GPU."""
