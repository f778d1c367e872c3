"""PyTorch: `programs` opens each kind of file, `instance` feeds it and `cuda` runs it on a GPU."""
