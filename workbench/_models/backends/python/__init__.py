"""Triton's Python backend: an unchanged `model.py`, in one child process for each instance.

In the server:  backend -> instance -> process, with `services` answering what the model asks.
Between them:   `wire` is the plain data that crosses, and `channel` carries it.
In the child:   child -> runner -> the model, which imports `pb_utils`.

`runner` and `pb_utils` know nothing of processes; they reach the server through `pb_utils.link`.
What the child imports must stay light: NumPy, but neither gRPC nor the config's schema. It must
also run on Python 3.10 with NumPy 1, since `guest` starts it in a model's own environment.
"""
