"""Triton's Python backend: an unchanged `model.py`, in one child process for each instance.

In the server:  backend -> instance, with `services` answering what the model asks.
Between them:   `messages`, the plain data that crosses.
In the child:   stub -> the model, which imports `pb_utils`.

`stub.Runner` and `pb_utils` know nothing of processes. They reach the server through
`pb_utils.link`, so `in_process` can run a model in the kernel for the debugger.

What the child imports must stay light: NumPy, but neither gRPC nor the config's schema. It must
also run on Python 3.10 with NumPy 1, which a model's own environment may have.
"""
